//! The commands that only read: `branches`, `history` and `audit`.

use anyhow::{Result, bail};
use vsup_host::cli::out::{Cell, Tone, cell, or_dash, seconds, table};
use vsup_host::cli::{Session, out};
use vsup_host::ipc::client::Unanswered;
use vsup_model::label::Assignment;
use vsup_model::text::printable;

use super::ask;
use crate::config::ControllerConfig;
use crate::report::BranchReport;
use crate::{Request, report, store};

pub fn all_branches(config: &ControllerConfig) -> Result<Vec<BranchReport>> {
    match ask(config, Request::Branches) {
        Err(error) if error.is::<Unanswered>() => {
            out::warnings(&["the controller is not running".into()]);
            report::offline(config, &*super::refreshed(config))
        }
        answered => {
            out::warnings(&ask::<Vec<String>>(config, Request::Warnings).unwrap_or_default());
            answered
        }
    }
}

pub fn branches(session: &Session, config: &ControllerConfig, labels: &[Assignment]) -> Result<()> {
    let mut branches = all_branches(config)?;
    branches.retain(|branch| labels.iter().all(|label| label.holds_for(&branch.labels)));
    session.report(&branches, |branches: &Vec<BranchReport>| {
        let heading = [
            "BRANCH",
            "CHASSIS",
            "LOG IN",
            "CONNECTED",
            "LAST SEEN",
            "VERSION",
            "RESCUABLE",
            "SNAPSHOT",
            "KEYS",
            "LAST DRILL",
            "ALARMS",
            "FOR",
            "ACK",
            "CAUSE",
        ];
        let rows = branches.iter().map(|branch| {
            let alarms =
                branch.alarms.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let controller = branch.controller.as_ref().filter(|_| config.database.is_some());
            let at = controller.map(|address| format!(" to {address}")).unwrap_or_default();
            [
                cell(&branch.branch),
                cell(&branch.chassis_id),
                or_dash(branch.ssh.as_ref()),
                cell(match branch.carrier.zip(branch.address) {
                    Some((carrier, address)) => format!("yes{at}, {carrier} from {address}"),
                    None if branch.connected => format!("yes{at}"),
                    None => "no".into(),
                }),
                or_dash(branch.last_seen.map(|time| time.plain())),
                or_dash(branch.version.as_ref()),
                match branch.rescuable {
                    Some(true) => Cell::toned("yes", Tone::Good),
                    Some(false) => Cell::toned("no", Tone::Bad),
                    None => cell("unknown"),
                },
                match branch.snapshot_current {
                    Some(true) => cell("current"),
                    Some(false) => Cell::toned("outdated", Tone::Wary),
                    None => cell("-"),
                },
                or_dash(branch.login_keys.as_ref().map(|keys| keys.len())),
                or_dash(branch.last_drill.map(|time| time.plain())),
                if alarms.is_empty() { cell("-") } else { Cell::toned(alarms, Tone::Bad) },
                or_dash(branch.since_seconds.map(seconds)),
                or_dash(branch.ack.as_ref().map(|ack| {
                    format!("{}: {}", ack.who, ack.note).trim_end_matches(": ").to_owned()
                })),
                or_dash(
                    branch
                        .cause
                        .as_ref()
                        .or(branch.rescuable_reason.as_ref())
                        .or(branch.update_problem.as_ref()),
                ),
            ]
        });
        table(std::iter::once(heading.map(cell)).chain(rows))
    })
}

pub fn history(session: &Session, config: &ControllerConfig, name: &str) -> Result<()> {
    let store = store::open(config);
    store.refresh()?;
    let enrolled = store.enrolment(config)?.0.get(name).map(|branch| branch.name.to_string());
    // A hub's branch has a history too.
    let name = enrolled.as_deref().unwrap_or(name);
    let history = store.history(name)?;
    if enrolled.is_none() && history.is_empty() {
        bail!("{} is not enrolled", printable(name));
    }
    session.report(&history, |history| {
        if history.is_empty() {
            return format!("{} has not called yet", printable(name));
        }
        table(history.iter().flat_map(|past| {
            let output = past.output.iter().map(|line| [cell(""), cell(format!("| {line}"))]);
            [[cell(past.time.plain()), cell(&past.text)]].into_iter().chain(output)
        }))
    })
}

pub fn audit(
    session: &Session,
    config: &ControllerConfig,
    branch: Option<&str>,
    count: Option<u64>,
) -> Result<()> {
    let entries = store::open(config).audit(branch, count.unwrap_or(u64::MAX))?;
    session.report(&entries, |entries| {
        let rows = entries.iter().map(|entry| {
            [cell(entry.time.plain()), cell(&entry.who), cell(&entry.branch), cell(&entry.what)]
        });
        table([["TIME", "WHO", "BRANCH", "WHAT"].map(cell)].into_iter().chain(rows))
    })
}
