//! The commands about the controllers that share a database.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use vsup_host::cli::out::{cell, or_dash, table};
use vsup_host::cli::{Session, out};
use vsup_host::ipc::client;
use vsup_model::endpoint::Host;

use super::{ask, change, who};
use crate::Request;
use crate::config::ControllerConfig;
use crate::fleet::agreement;
use crate::store::postgres::Postgres;
use crate::store::{Scope, Store};

#[derive(Serialize)]
struct Member {
    address: String,
    id: String,
    /// Whether the member is connected to the database.
    connected: bool,
    /// The keys of its config that must be as in this one, and are not.
    differs_in: Vec<String>,
}

fn database(config: &ControllerConfig) -> Result<Postgres> {
    Postgres::new(config).context("the config names no `database`")
}

pub fn members(session: &Session, config: &ControllerConfig) -> Result<()> {
    let store = database(config)?;
    store.refresh()?;
    let running = store.running_controllers()?;
    let common = store.replica.common()?;
    out::warnings(&agreement::warnings(config, &common));
    let members = common.members.into_iter().map(|(address, member)| Member {
        connected: running.contains(&address),
        id: member.controller.id.to_string(),
        differs_in: agreement::differences(config, &member)
            .into_iter()
            .map(|(key, ..)| key)
            .collect(),
        address,
    });
    session.report(&members.collect::<Vec<_>>(), |members| {
        let rows = members.iter().map(|member| {
            let connected = if member.connected { "yes" } else { "no" };
            let differences = Some(member.differs_in.join(", ")).filter(|keys| !keys.is_empty());
            [cell(&member.address), cell(&member.id), cell(connected), or_dash(differences)]
        });
        table([["ADDRESS", "ID", "CONNECTED", "DIFFERS IN"].map(cell)].into_iter().chain(rows))
    })
}

/// Warns of members whose settings differ, unless the controller runs and so gives those warnings
/// itself.
pub fn warn_of_differences_if_stopped(config: &ControllerConfig) -> Result<()> {
    if let Some(store) = Postgres::new(config)
        && client::connect(&config.dirs.run).is_err()
    {
        out::warnings(&agreement::warnings(config, &store.replica.common()?));
    }
    Ok(())
}

pub fn retire(session: &Session, config: &ControllerConfig, address: &Host) -> Result<()> {
    let is_peer = config.peers.iter().any(|peer| peer.address == *address);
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
    if is_peer {
        out::warnings(&[format!(
            "{address} stays in the snapshots until it is out of `peers` too"
        )]);
    }
    session.report(&json!({ "retired": address }), |_| {
        format!("Retired {address}; each branch hears of it at its next check-in")
    })
}

pub fn migrate(session: &Session, config: &ControllerConfig) -> Result<()> {
    let store = database(config)?;
    out::warnings(&store.migrate(&who())?);
    let enrolled = store.replica.whole()?.branches().len();
    let is_running = ask::<Vec<String>>(config, Request::Warnings).is_ok();
    let next =
        if is_running { "; reload the controller, if it has not read `database` yet" } else { "" };
    session.report(&json!({ "enrolled": enrolled }), |_| {
        format!("Moved; the database has {enrolled} branches{next}")
    })
}
