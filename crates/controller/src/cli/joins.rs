//! `vsup controller join-key`, `pending` and `approve`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use vsup_host::cli::out::{cell, or_dash, table};
use vsup_host::cli::{Session, out};
use vsup_host::sys::clock;
use vsup_model::label::Assignment;
use vsup_model::text::printable;

use super::args::JoinKeyCommand;
use super::client::Client;
use super::show;
use crate::operations::join_keys::{CreateJoinKey, ListJoinKeys, RevokeJoinKey};
use crate::operations::pending::{Approved, ListPending};

pub fn join_key(session: &Session, client: &Client, command: JoinKeyCommand) -> Result<()> {
    match command {
        JoinKeyCommand::Create { name, labels, expires, uses } => {
            let created =
                client.call(CreateJoinKey { name, labels: by_name(labels), expires, uses })?;
            out::make_private();
            let lost = "the key is made but not printed; revoke it, and make another";
            session.report(&created, |created| created.snapshot.clone()).context(lost)
        }
        JoinKeyCommand::List => list_keys(session, client),
        JoinKeyCommand::Revoke { name } => show(session, client, RevokeJoinKey { name }, |done| {
            format!("Revoked the join key {}", done.revoked)
        }),
    }
}

pub fn pending(session: &Session, client: &Client, rejected: bool) -> Result<()> {
    session.report(&client.call(ListPending { rejected })?.items, |boxes| {
        if boxes.is_empty() {
            return if rejected { "No box is rejected" } else { "No box waits to join" }.into();
        }
        let heading =
            ["CHASSIS", "MODEL", "MACS", "FROM", "FINGERPRINT", "JOIN KEY", "LAST ASKED", "NOTE"];
        let rows = boxes.iter().map(|waiting| {
            let text = |text: String| or_dash(Some(text).filter(|text| !text.is_empty()));
            [
                cell(&waiting.chassis_id),
                text(waiting.model.clone()),
                text(waiting.macs.join(",")),
                or_dash(waiting.address),
                cell(&waiting.fingerprint),
                cell(&waiting.join_key),
                cell(waiting.last_seen.plain()),
                cell(waiting.note()),
            ]
        });
        table([heading.map(cell)].into_iter().chain(rows))
    })
}

pub fn describe(Approved { branch, chassis_id, management_ip, replaced }: &Approved) -> String {
    let swap =
        replaced.as_ref().map(|old| format!(". The key of its earlier box, {old}, has ended"));
    printable(&format!(
        "{chassis_id} is now {branch}, at {management_ip}{}",
        swap.unwrap_or_default()
    ))
    .into_owned()
}

pub fn by_name(labels: Vec<Assignment>) -> BTreeMap<String, String> {
    labels.into_iter().map(|Assignment(name, value)| (name.to_string(), value)).collect()
}

fn list_keys(session: &Session, client: &Client) -> Result<()> {
    session.report(&client.call(ListJoinKeys {})?.items, |keys| {
        let heading = ["NAME", "LABELS", "STATE", "USED", "EXPIRES", "MADE BY"];
        let rows = keys.iter().map(|key| {
            [
                cell(&key.name),
                or_dash((!key.labels.selects_all()).then_some(&key.labels)),
                cell(key.why_closed(clock::wall()).unwrap_or("valid")),
                cell(
                    key.uses.map_or(key.used.to_string(), |uses| format!("{} of {uses}", key.used)),
                ),
                or_dash(key.expires_at.map(|time| time.plain())),
                cell(&key.created_by),
            ]
        });
        table([heading.map(cell)].into_iter().chain(rows))
    })
}
