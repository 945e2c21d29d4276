//! The commands that print a list.

use anyhow::Result;
use vsup_host::cli::Session;
use vsup_host::cli::out::{Cell, Tone, cell, or_dash, seconds, table};
use vsup_host::sys::clock;
use vsup_model::text::printable;

use super::client::Client;
use super::order_args::Filters;
use crate::operations::lists::{GetStatus, ListAudit, ListBranches, ListHistory, MAX_PAGE, Status};
use crate::operations::members::ListMembers;
use crate::operations::sessions::ListSessions;
use crate::operations::target::Target;
use crate::operations::tokens::ListTokens;
use crate::report::BranchReport;

/// Fetches the controller's status, and prints its faults as warnings.
pub fn status(client: &Client) -> Result<Status> {
    let status = client.call(GetStatus {})?;
    client
        .warn(Vec::from_iter((!status.is_running).then(|| "the controller is not running".into())));
    client.warn(status.faults.clone());
    Ok(status)
}

/// The branches that match, those in maintenance first.
pub fn all_branches(
    client: &Client,
    filters: &Filters,
    revoked: bool,
) -> Result<Vec<BranchReport>> {
    let Target { label, state, incident, q, release, version, .. } = filters.target();
    let limit = Some(MAX_PAGE);
    let first =
        ListBranches { label, state, incident, q, release, version, revoked, limit, cursor: None };
    let page = |cursor| ListBranches { cursor, ..first.clone() };
    let mut branches = client.list(usize::MAX, page)?;
    branches.sort_by_cached_key(BranchReport::urgency);
    Ok(branches)
}

pub fn branches(
    session: &Session,
    client: &Client,
    filters: &Filters,
    revoked: bool,
) -> Result<()> {
    let branches = all_branches(client, filters, revoked)?;
    let is_member = status(client)?.is_member;
    if branches.is_empty() && *filters != Filters::default() {
        client.warn(vec!["no branch matches these options".into()]);
    }
    session.report(&branches, |branches| {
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
            let mut alarms =
                Vec::from_iter(branch.alarms.iter().map(ToString::to_string)).join(", ");
            if branch.alarm_details.iter().any(|active| active.muted) {
                alarms += " (muted)";
            }
            let controller = branch.controller.as_ref().filter(|_| is_member);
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
                or_dash(branch.ack.as_ref()),
                or_dash(
                    branch
                        .cause
                        .as_ref()
                        .or(branch.rescuable_reason.as_ref())
                        .or(branch.update_problem.as_ref())
                        .or(branch.heartbeat_problem.as_ref()),
                ),
            ]
        });
        table(std::iter::once(heading.map(cell)).chain(rows))
    })
}

pub fn history(session: &Session, client: &Client, name: String) -> Result<()> {
    let history = client.call(ListHistory { name: name.clone() })?.items;
    session.report(&history, |history| {
        if history.is_empty() {
            return format!("{} has not called yet", printable(&name));
        }
        table(history.iter().flat_map(|past| {
            let output = past.output.iter().map(|line| [cell(""), cell(format!("| {line}"))]);
            [[cell(past.time.plain()), cell(&past.text)]].into_iter().chain(output)
        }))
    })
}

pub fn audit(
    session: &Session,
    client: &Client,
    filter: ListAudit,
    count: Option<usize>,
) -> Result<()> {
    let count = count.unwrap_or(usize::MAX);
    let limit = Some(count.clamp(1, MAX_PAGE));
    let mut entries = client.list(count, |cursor| ListAudit { limit, cursor, ..filter.clone() })?;
    entries.reverse();
    session.report(&entries, |entries| {
        let rows = entries.iter().map(|entry| {
            [
                cell(entry.time.plain()),
                cell(&entry.who),
                or_dash(Some(&entry.branch).filter(|name| !name.is_empty())),
                cell(&entry.what),
            ]
        });
        table([["TIME", "WHO", "BRANCH", "WHAT"].map(cell)].into_iter().chain(rows))
    })
}

pub fn sessions(
    session: &Session,
    client: &Client,
    branch: Option<String>,
    count: Option<usize>,
) -> Result<()> {
    let count = count.unwrap_or(usize::MAX);
    let limit = Some(count.clamp(1, MAX_PAGE));
    let mut logins =
        client.list(count, |cursor| ListSessions { branch: branch.clone(), limit, cursor })?;
    logins.reverse();
    session.report(&logins, |logins| {
        let rows = logins.iter().map(|login| {
            let recording = match (&login.recording_problem, login.recorded_bytes) {
                (Some(problem), _) => Cell::toned(format!("incomplete: {problem}"), Tone::Wary),
                (None, 0) => cell("-"),
                (None, _) => cell("yes"),
            };
            [
                cell(&login.id),
                cell(login.started_at.plain()),
                cell(&login.branch),
                cell(&login.who),
                cell(&login.from),
                cell(login.length()),
                recording,
            ]
        });
        let heading = ["ID", "STARTED", "BRANCH", "WHO", "FROM", "LASTED", "RECORDED"];
        table([heading.map(cell)].into_iter().chain(rows))
    })
}

pub fn members(session: &Session, client: &Client) -> Result<()> {
    session.report(&client.call(ListMembers {})?.items, |members| {
        let rows = members.iter().map(|member| {
            let connected = if member.connected { "yes" } else { "no" };
            let differences = Some(member.differs_in.join(", ")).filter(|keys| !keys.is_empty());
            [cell(&member.address), cell(&member.id), cell(connected), or_dash(differences)]
        });
        table([["ADDRESS", "ID", "CONNECTED", "DIFFERS IN"].map(cell)].into_iter().chain(rows))
    })
}

pub fn tokens(session: &Session, client: &Client) -> Result<()> {
    session.report(&client.call(ListTokens {})?.items, |tokens| {
        let rows = tokens.iter().map(|token| {
            let state = match token.revoked_at {
                Some(_) => "revoked",
                None if token.is_valid(clock::wall()) => "valid",
                None => "expired",
            };
            [
                cell(&token.name),
                cell(token.role),
                or_dash((!token.labels.selects_all()).then_some(&token.labels)),
                cell(state),
                cell(token.expires_at.plain()),
                cell(&token.created_by),
            ]
        });
        table(
            [["NAME", "ROLE", "LABELS", "STATE", "EXPIRES", "MADE BY"].map(cell)]
                .into_iter()
                .chain(rows),
        )
    })
}
