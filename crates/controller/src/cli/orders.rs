//! `ack`, `clear`, `summon`, `mute` and `unmute`. For many branches, each shows the count first.

use std::io::IsTerminal;

use anyhow::{Result, bail, ensure};
use vsup_host::cli::out::{Cell, Tone, cell, or_dash, table};
use vsup_host::cli::{Misuse, Session, out};
use vsup_model::alarm::Alarm;
use vsup_model::text::printable;
use vsup_model::time::brief;

use super::client::Client;
use super::order_args::{self, Many};
use super::show;
use crate::operations::bulk::{AcknowledgeMany, ClearMany, Counted, SummonMany};
use crate::operations::mutes::{CreateMute, ListMutes};
use crate::operations::orders::{Acknowledge, Clear, Summon};

pub fn ack(session: &Session, client: &Client, arguments: order_args::Ack) -> Result<()> {
    let order_args::Ack { branch, words, note, many } = arguments;
    let note = note.unwrap_or(words.join(" "));
    if let Some(name) = branch.clone().filter(|_| !many.is_used()) {
        // The note is shown, since a second name would be taken for one.
        let noted = format!(" of {name}, with the note: {note}");
        let noted = if note.is_empty() { "".into() } else { printable(&noted) };
        return session.report(&client.call(Acknowledge { name, note })?, |done| {
            done.acknowledged.iter().map(|alarm| format!("Acknowledged {alarm}{noted}\n")).collect()
        });
    }
    refuse_name_with_filters(&branch, &many, "; give a note as --note TEXT")?;
    let order = AcknowledgeMany { target: many.target(branch), note, dry_run: true, as_of: None };
    let counted = client.call(order.clone())?;
    if !goes_ahead(session, &many, "acknowledge the alarms of", &counted)? {
        return Ok(());
    }
    let order = AcknowledgeMany { dry_run: false, as_of: Some(counted.as_of), ..order };
    show(session, client, order, |done| format!("Acknowledged the alarms of {}", branches(done)))
}

pub fn clear(session: &Session, client: &Client, arguments: order_args::Clear) -> Result<()> {
    let order_args::Clear { branch, of_branch, alarm, many } = arguments;
    let alarm = alarm.or(of_branch);
    if let Some(unknown @ Alarm::Unknown(_)) = alarm {
        let known = Alarm::KNOWN.map(|alarm| alarm.to_string()).join(", ");
        out::warnings(&[format!("this release has no alarm {unknown}; it has {known}")]);
    }
    if let Some(name) = branch.clone().filter(|_| !many.is_used()) {
        return session.report(&client.call(Clear { name, alarm })?, |done| {
            done.cleared.iter().map(|alarm| format!("Cleared {alarm}\n")).collect()
        });
    }
    refuse_name_with_filters(&branch, &many, "; give an alarm as --alarm ALARM")?;
    let order = ClearMany { target: many.target(branch), alarm, dry_run: true, as_of: None };
    let counted = client.call(order.clone())?;
    if !goes_ahead(session, &many, "clear the alarms of", &counted)? {
        return Ok(());
    }
    let order = ClearMany { dry_run: false, as_of: Some(counted.as_of), ..order };
    show(session, client, order, |done| format!("Cleared the alarms of {}", branches(done)))
}

pub fn summon(session: &Session, client: &Client, arguments: order_args::Summon) -> Result<()> {
    let order_args::Summon { branch, length: span, many } = arguments;
    let length = Some(format!("{}ms", span.0.as_millis()));
    let (verb, effect) = match span.0.is_zero() {
        true => ("end the summons of", "closes its tunnel".to_owned()),
        false => ("summon", format!("keeps its tunnel open for {}", brief(span.0))),
    };
    let outcome = |who: &str| format!("At its next heartbeat or check-in, {who} {effect}");
    if let Some(name) = branch.clone().filter(|_| !many.is_used()) {
        return show(session, client, Summon { name, length }, |done| outcome(&done.summoned));
    }
    refuse_name_with_filters(&branch, &many, "")?;
    let order = SummonMany { target: many.target(branch), length, dry_run: true };
    if !goes_ahead(session, &many, verb, &client.call(order.clone())?)? {
        return Ok(());
    }
    let order = SummonMany { dry_run: false, ..order };
    show(session, client, order, |done| outcome(&format!("each of {}", branches(done))))
}

pub fn mute(session: &Session, client: &Client, arguments: order_args::Mute) -> Result<()> {
    let order_args::Mute { names, length, from, note, many } = arguments;
    let order = CreateMute { target: many.target(names), length, from, note, dry_run: true };
    let rehearsed = client.call(order.clone())?;
    if many.is_used() && !goes_ahead(session, &many, "mute", &rehearsed.counted)? {
        return Ok(());
    }
    show(session, client, CreateMute { dry_run: false, ..order }, |done| {
        format!(
            "Muted {} from {} to {}; `vsup controller unmute {}` ends that",
            branches(&done.counted),
            done.from.plain(),
            done.until.plain(),
            done.id.as_deref().unwrap_or_default()
        )
    })
}

pub fn mutes(session: &Session, client: &Client) -> Result<()> {
    session.report(&client.call(ListMutes {})?.items, |mutes| {
        if mutes.is_empty() {
            return "No mutes to show".into();
        }
        let rows = mutes.iter().map(|mute| {
            [
                cell(&mute.id),
                if mute.in_force { Cell::toned("in force", Tone::Wary) } else { cell("planned") },
                cell(mute.from.plain()),
                cell(mute.until.plain()),
                cell(mute.branches),
                cell(&mute.target),
                cell(&mute.who),
                or_dash(Some(&mute.note).filter(|note| !note.is_empty())),
            ]
        });
        let heading = ["ID", "STATE", "FROM", "UNTIL", "BRANCHES", "CHOSEN BY", "WHO", "NOTE"];
        table([heading.map(cell)].into_iter().chain(rows))
    })
}

fn refuse_name_with_filters(branch: &Option<String>, many: &Many, advice: &str) -> Result<()> {
    let has_filters = many.all || many.filters != Default::default();
    match (branch, has_filters) {
        (Some(name), true) => {
            bail!(Misuse(format!("give the branch {name} or filters, not both{advice}")))
        }
        (None, false) => {
            bail!(Misuse("name a branch, or choose some by --incident, --label or --state".into()))
        }
        (Some(_), false) | (None, true) => Ok(()),
    }
}

/// Shows the count, and on a terminal asks whether to go on. A dry run ends with the count.
fn goes_ahead(session: &Session, many: &Many, verb: &str, counted: &Counted) -> Result<bool> {
    let names = if counted.count == 0 { String::new() } else { format!(": {}", counted.names()) };
    let whom = printable(&format!("{}{names}", branches(counted))).into_owned();
    if many.dry_run {
        return session.report(counted, |_| format!("This would {verb} {whom}")).map(|()| false);
    }
    // The operation says why there is nothing to do.
    if counted.count == 0 {
        return Ok(true);
    }
    out::problem(&format!("This will {verb} {whom}"));
    if many.yes || !(std::io::stdin().is_terminal() && std::io::stderr().is_terminal()) {
        return Ok(true);
    }
    out::problem("Go ahead? [y/N]");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was done");
    Ok(true)
}

fn branches(counted: &Counted) -> String {
    format!("{} {}", counted.count, if counted.count == 1 { "branch" } else { "branches" })
}
