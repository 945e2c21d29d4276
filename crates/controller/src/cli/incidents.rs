//! `vsup controller incidents`.

use anyhow::Result;
use vsup_host::cli::Session;
use vsup_host::cli::out::{Cell, Tone, cell, or_dash, table};

use super::client::Client;
use super::lists::status;
use crate::operations::incidents::{Incident, ListIncidents};
use crate::operations::lists::MAX_PAGE;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn list(session: &Session, client: &Client) -> Result<()> {
    let incidents =
        client.list(usize::MAX, |cursor| ListIncidents { limit: Some(MAX_PAGE), cursor })?;
    status(client)?;
    session.report(&incidents, |incidents| {
        if incidents.is_empty() {
            return "No alarm is active".into();
        }
        let rows = incidents.iter().map(|incident| {
            [
                cell(&incident.id),
                Cell::toned(incident.alarm, Tone::Bad),
                cell(incident.branches),
                cell(incident.acknowledged),
                cell(incident.muted),
                cell(incident.first.plain()),
                cell(chart(&incident.fell)),
                cell(&incident.cause),
                or_dash(Some(shared(incident)).filter(|shared| !shared.is_empty())),
            ]
        });
        let heading =
            ["ID", "ALARM", "BRANCHES", "ACKED", "MUTED", "FIRST", "FELL", "CAUSE", "THEY SHARE"];
        table([heading.map(cell)].into_iter().chain(rows))
    })
}

fn shared(incident: &Incident) -> String {
    if incident.branches == 1 {
        return format!("it is {}", incident.examples.concat());
    }
    let traits = incident.shared.iter().map(|it| {
        format!(
            "{} {} ({}, and {} of {} others)",
            it.kind, it.value, it.branches, it.others, it.of_others
        )
    });
    Vec::from_iter(traits).join("; ")
}

fn chart(fell: &[usize]) -> String {
    let most = fell.iter().copied().max().unwrap_or_default().max(1);
    fell.iter().map(|count| BARS[(count * (BARS.len() - 1)).div_ceil(most)]).collect()
}
