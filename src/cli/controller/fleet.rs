//! The commands about the controllers that share a database.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::{ask, change, who};
use crate::cli::Session;
use crate::cli::out::{self, cell, table};
use crate::config::controller::ControllerConfig;
use crate::controller::Request;
use crate::controller::store::postgres::Postgres;
use crate::controller::store::{Scope, Store};
use crate::model::endpoint::Host;

#[derive(Serialize)]
struct Member {
    address: String,
    id: String,
    /// To the database.
    connected: bool,
}

fn database(config: &ControllerConfig) -> Result<Postgres> {
    Postgres::new(config).context("the config names no `database`")
}

pub fn members(session: &Session, config: &ControllerConfig) -> Result<()> {
    let store = database(config)?;
    store.refresh()?;
    let running = store.running_controllers()?;
    let members = store.replica.whole()?.common.members.into_iter().map(|(address, it)| Member {
        connected: running.contains(&address),
        id: it.controller.id.to_string(),
        address,
    });
    session.report(&members.collect::<Vec<_>>(), |members| {
        let rows = members.iter().map(|it| {
            [cell(&it.address), cell(&it.id), cell(if it.connected { "yes" } else { "no" })]
        });
        table([["ADDRESS", "ID", "CONNECTED"].map(cell)].into_iter().chain(rows))
    })
}

pub fn retire(session: &Session, config: &ControllerConfig, address: &Host) -> Result<()> {
    let address = address.to_string();
    ensure!(
        !database(config)?.running_controllers()?.contains(&address),
        "{address} is running; stop it first"
    );
    change(config, Scope::Only(&[], None), |enrolment| {
        let member = enrolment.common.members.remove(&address);
        member.with_context(|| {
            format!("{address} is no member; `vsup controller members` lists them")
        })
    })?;
    session.report(&json!({ "retired": address }), |_| {
        format!("Retired {address}; each branch hears of it at its next check-in")
    })
}

pub fn migrate(session: &Session, config: &ControllerConfig) -> Result<()> {
    let store = database(config)?;
    super::require_current_format(config, &store)?;
    out::warnings(&store.migrate(&who())?);
    let enrolled = store.replica.whole()?.branches().len();
    let is_running = ask::<Vec<String>>(config, Request::Warnings).is_ok();
    let next =
        if is_running { "; reload the controller, if it has not read `database` yet" } else { "" };
    session.report(&json!({ "enrolled": enrolled }), |_| {
        format!("Moved; the database has {enrolled} branches{next}")
    })
}
