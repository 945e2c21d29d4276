//! The page. It has no script and no outside asset, and refreshes itself.

use std::time::Duration;

use crate::controller::report::BranchReport;
use crate::model::alarm::Alarm;
use crate::model::text::printable;
use crate::model::time::brief;
use crate::sys::clock;

const STYLE: &str = include_str!("page.css");
/// Branches with an alarm are always shown.
const MAX_QUIET_ROWS: usize = 1000;

pub fn render(controller: &str, branches: &[BranchReport], warnings: &[String]) -> String {
    let warnings: String =
        warnings.iter().map(|it| format!("<p class=warning>Warning: {}</p>", html(it))).collect();
    let count = |wanted: fn(&BranchReport) -> bool| branches.iter().filter(|it| wanted(it)).count();
    let headline = match count(|it| it.alarms.contains(&Alarm::Maintenance)) {
        0 => "No branch is in maintenance".to_owned(),
        1 => "1 branch is in maintenance".to_owned(),
        several => format!("{several} branches are in maintenance"),
    };
    let shown = count(|it| !it.alarms.is_empty()) + MAX_QUIET_ROWS;
    let rows: String = branches.iter().take(shown).map(row).collect();
    let remark = match branches.len() {
        0 => "<p>No branch is enrolled. Run <code>vsup controller enroll</code>.</p>".to_owned(),
        all if all > shown => format!("<p>{} more with no alarm are in the JSON.</p>", all - shown),
        _ => String::new(),
    };
    format!(
        "<!doctype html>
<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>
<meta http-equiv=refresh content=15>
<title>{headline} - vsup</title><style>{STYLE}</style>
<h1>{headline}</h1>
<p>{controller} &middot; {all} known, {connected} connected &middot; as of {now} &middot;
<a href=branches.json>JSON</a> &middot; <a href=metrics>metrics</a></p>
{warnings}<main><table>
<thead><tr><th>Branch<th>State<th>For<th>Cause<th>Tunnel<th>Log in<th>Last drill</thead>
<tbody>
{rows}</tbody></table></main>
{remark}</html>
",
        controller = html(controller),
        all = branches.len(),
        connected = count(|it| it.connected),
        now = clock::wall().plain(),
    )
}

fn row(branch: &BranchReport) -> String {
    let (class, state) = match branch.alarms.first() {
        Some(Alarm::Maintenance) => ("bad", "maintenance"),
        Some(Alarm::RescueFailed) => ("bad", "rescue failed"),
        Some(Alarm::CutOff) => ("bad", "cut off"),
        Some(Alarm::Silent) => ("bad", "silent"),
        Some(Alarm::Duplicate) => ("wary", "duplicate"),
        Some(Alarm::AuthFailed) => ("wary", "wrong key"),
        Some(Alarm::Unknown(_)) => ("wary", "alarm"),
        Some(Alarm::RescueNotReady) => ("wary", "rescue not ready"),
        Some(Alarm::RolledBack) => ("wary", "rolled back"),
        None => ("quiet", "no alarm"),
    };
    let tunnel = match (&branch.via, branch.connected) {
        (Some(via), true) => format!("through {}", html(&via.hub)),
        (Some(via), false) => format!("{} is not connected", html(&via.hub)),
        (None, true) => "connected".to_owned(),
        (None, false) if class == "bad" => "<span class=state>not connected</span>".to_owned(),
        (None, false) => "not connected".to_owned(),
    };
    let age = |seconds| brief(Duration::from_secs(seconds));
    format!(
        "<tr class={class}><th scope=row>{}<small>{}</small><td class=state>{state}<td>{}\
         <td class=cause>{}<td>{tunnel}<td><code>{}</code><td>{}\n",
        html(&branch.branch),
        html(&branch.chassis_id),
        branch.since_seconds.map(age).unwrap_or_default(),
        html(branch.cause.as_deref().unwrap_or_default()),
        html(branch.ssh.as_deref().unwrap_or_default()),
        branch
            .last_drill
            .map_or("never".into(), |time| age(clock::wall().seconds_since(time)) + " ago"),
    )
}

fn html(text: &str) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;"), ("'", "&#39;")];
    entities
        .iter()
        .fold(printable(text).into_owned(), |text, (plain, entity)| text.replace(plain, entity))
}
