//! Prometheus's text format.

use std::fmt::Write;

use vsup_model::alarm::Alarm;
use vsup_policy::alarm_queue::ConsumerKey;

use crate::Shared;
use crate::alarm_intake::UPSTREAM;
use crate::report::BranchReport;

pub fn render(shared: &Shared) -> String {
    let branches = shared.report();
    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, i64)>| {
        let _ = writeln!(text, "# HELP vsup_{name} {help}\n# TYPE vsup_{name} gauge");
        for (labels, value) in samples {
            let _ = writeln!(text, "vsup_{name}{labels} {value}");
        }
    };
    let total = |count: usize| vec![(String::new(), count as i64)];
    gauge(
        "controller_warnings",
        "Faults of the controller itself.",
        total(shared.warnings.all().len()),
    );
    let here = Some(shared.config.own.address.to_string());
    let own = || branches.iter().filter(|branch| branch.via.is_none());
    gauge("enrolled_branches", "Branches enrolled here.", total(own().count()));
    gauge(
        "connected_branches",
        "Branches with a tunnel to here.",
        total(own().filter(|branch| branch.controller == here).count()),
    );
    let in_maintenance =
        branches.iter().filter(|branch| branch.alarms.contains(&Alarm::Maintenance));
    gauge("maintenance_branches", "Branches in maintenance mode.", total(in_maintenance.count()));

    let active = branches.iter().flat_map(|branch| {
        branch
            .alarms
            .iter()
            .map(|alarm| (format!("{{branch={},alarm=\"{alarm}\"}}", quoted(&branch.branch)), 1))
    });
    gauge("alarm_active", "1 for each alarm that is raised.", active.collect());
    let drills = branches.iter().filter_map(|branch| {
        Some((format!("{{branch={}}}", quoted(&branch.branch)), branch.last_drill?.unix_seconds()))
    });
    gauge(
        "last_drill_timestamp_seconds",
        "When a branch's last drill got through.",
        drills.collect(),
    );

    let each = |value: fn(&BranchReport) -> Option<i64>| {
        branches
            .iter()
            .filter_map(|branch| {
                Some((format!("{{branch={}}}", quoted(&branch.branch)), value(branch)?))
            })
            .collect()
    };
    gauge(
        "last_seen_timestamp_seconds",
        "When a branch last checked in or sent a new event.",
        each(|branch| Some(branch.last_seen?.unix_seconds())),
    );
    gauge(
        "rescuable",
        "1 if a rescue is proven, 0 if it would fail; absent if unknown.",
        each(|branch| branch.rescuable.map(i64::from)),
    );
    let versions = branches.iter().filter_map(|branch| {
        Some((
            format!(
                "{{branch={},version={}}}",
                quoted(&branch.branch),
                quoted(branch.version.as_ref()?)
            ),
            1,
        ))
    });
    gauge("branch_info", "The version that a branch last reported.", versions.collect());

    let consumers =
        shared.config.alarms.iter().map(|consumer| (consumer.key(), consumer.label.as_str()));
    let consumers =
        consumers.chain(shared.config.upstream.as_ref().map(|_| (UPSTREAM.to_owned(), UPSTREAM)));
    let undelivered = consumers.map(|(key, label)| {
        (
            format!("{{consumer={}}}", quoted(label)),
            shared.alarms.table().undelivered(&ConsumerKey(key)) as i64,
        )
    });
    gauge("undelivered_events", "Events that a consumer has yet to accept.", undelivered.collect());
    text
}

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
