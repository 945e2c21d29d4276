//! The `/metrics` page, which reports on the controller and its branches in Prometheus's text
//! format.

use std::fmt::Write;

use hyper::StatusCode;
use vsup_model::alarm::Alarm;
use vsup_policy::alarm_queue::ConsumerKey;

use super::page::{Frame, Problem};
use crate::config::UPSTREAM;
use crate::http::{Response, respond};
use crate::operations::Call;
use crate::store::lists::Gauges;
use crate::store::{deliveries, lists};

/// The samples of one metric. Each has its labels as text, braces included, and its value.
type Samples = Vec<(String, i64)>;

pub fn render(call: &mut Call, frame: &Frame) -> Result<Response, Problem> {
    let config = call.running_config();
    let text = call.view(|tx, vantage| {
        let mut text = String::new();
        let mut gauge = |name: &str, help: &str, samples: Samples| {
            let _ = writeln!(text, "# HELP vsup_{name} {help}\n# TYPE vsup_{name} gauge");
            for (labels, value) in samples {
                let _ = writeln!(text, "vsup_{name}{labels} {value}");
            }
        };
        let total = |count: usize| vec![(String::new(), count as i64)];
        gauge(
            "enrolled_branches",
            "Branches enrolled here.",
            total(lists::count_enrolled_in(tx, &vantage.scope)?),
        );
        let connected = lists::count_tunnels(tx, vantage, &config.own.address.to_string())?;
        gauge("connected_branches", "Branches with a tunnel to here.", total(connected));

        let raised = lists::raised(tx, vantage)?;
        let in_maintenance = raised.iter().filter(|raise| raise.alarm == Alarm::Maintenance);
        gauge(
            "maintenance_branches",
            "Branches in maintenance mode.",
            total(in_maintenance.count()),
        );
        let active = raised.iter().map(|raise| {
            (format!("{{branch={},alarm=\"{}\"}}", quoted(&raise.branch), raise.alarm), 1)
        });
        gauge("alarm_active", "1 for each alarm that is raised.", active.collect());

        let branches = lists::gauges(tx, vantage)?;
        let each = |value: fn(&Gauges) -> Option<i64>| {
            let sample = |branch: &Gauges| {
                Some((format!("{{branch={}}}", quoted(&branch.name)), value(branch)?))
            };
            branches.iter().filter_map(sample).collect()
        };
        gauge(
            "last_drill_timestamp_seconds",
            "When a branch's last drill got through.",
            each(|branch| Some(branch.last_drill?.unix_seconds())),
        );
        gauge(
            "last_seen_timestamp_seconds",
            "When a branch last checked in or sent a new event.",
            each(|branch| Some(branch.last_seen?.unix_seconds())),
        );
        gauge(
            "rescuable",
            "1 if a rescue is proven, 0 if it would fail; absent if unknown.",
            each(|branch| branch.rescuable),
        );
        let versions = branches.iter().filter(|branch| !branch.version.is_empty()).map(|branch| {
            (format!("{{branch={},version={}}}", quoted(&branch.name), quoted(&branch.version)), 1)
        });
        gauge("branch_info", "The version that a branch last reported.", versions.collect());

        if !vantage.scope.is_whole_fleet() {
            return Ok(text);
        }
        gauge(
            "controller_warnings",
            "Faults of the controller itself.",
            total(frame.warnings.len()),
        );
        let consumers =
            config.alarms.iter().map(|consumer| (consumer.key(), consumer.label.as_str()));
        let mut undelivered = Vec::new();
        for (key, label) in
            consumers.chain(config.upstream.as_ref().map(|_| (UPSTREAM.to_owned(), UPSTREAM)))
        {
            let count = deliveries::count(tx, &ConsumerKey(key))?;
            undelivered.push((format!("{{consumer={}}}", quoted(label)), count as i64));
        }
        gauge("undelivered_events", "Events that a consumer has yet to accept.", undelivered);
        Ok(text)
    })?;
    Ok(respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text))
}

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
