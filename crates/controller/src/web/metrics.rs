//! The `/metrics` page, which reports on the controller and its branches in Prometheus's text
//! format.

use anyhow::Result;
use hyper::StatusCode;
use prometheus::TextEncoder;
use prometheus::proto::{Gauge, LabelPair, Metric, MetricFamily, MetricType};
use vsup_model::alarm::Alarm;
use vsup_policy::alarm_queue::ConsumerKey;

use super::page::{Frame, Problem};
use crate::branch_state::State;
use crate::config::{ControllerConfig, UPSTREAM};
use crate::http::{Response, respond};
use crate::operations::{Call, Error, mutes};
use crate::store::lists::{Gauges, Selection, Vantage};
use crate::store::sql::Tx;
use crate::store::{deliveries, lists};

/// Up to so many branches have series of their own, unless the request names another number.
const MOST_BRANCHES: u32 = 10_000;

pub fn render(call: &mut Call, frame: &Frame, most: Option<String>) -> Result<Response, Problem> {
    let most = most.map_or(Ok(MOST_BRANCHES), |most| most.parse()).map_err(|_| {
        Problem::new(StatusCode::BAD_REQUEST, "`branches` must be a number, such as 50000.")
    })? as usize;
    let config = call.running_config();
    let link = call.link();
    let sees_whole_fleet = call.actor.sees_whole_fleet();
    let stored = call.view(|tx, vantage| {
        let listed = lists::count(tx, vantage, &Selection::default())?;
        let mut families = totals(tx, vantage, config, listed)?;
        let raised = lists::raised(tx, vantage, most)?;
        let active = raised.iter().map(|raise| {
            sample(&[("branch", &raise.name), ("alarm", &raise.alarm.to_string())], 1)
        });
        families.push(gauge("alarm_active", "1 for each alarm that is raised.", active));
        if listed <= most {
            families.extend(of_each_branch(&lists::gauges(tx, vantage)?));
        }
        if vantage.scope.is_whole_fleet() {
            families.extend(of_the_controller(tx, config, vantage)?);
        }
        Ok(families)
    });
    // A store that cannot be read is a fault that Prometheus must learn of.
    let faults = frame.warnings.len().max(usize::from(stored.is_err()));
    let mut families = if sees_whole_fleet { stored.unwrap_or_default() } else { stored? };
    if sees_whole_fleet {
        families.push(total("controller_warnings", "Faults of the controller itself.", faults));
        families.extend(link.into_iter().flat_map(|link| link.metrics.gather()));
    }
    families.retain(|family| !family.get_metric().is_empty());
    let text = TextEncoder::new().encode_to_string(&families).map_err(Error::invalid)?;
    Ok(respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text))
}

fn totals(
    tx: &Tx,
    vantage: &Vantage,
    config: &ControllerConfig,
    listed: usize,
) -> Result<Vec<MetricFamily>> {
    let count_enrolled = || lists::count_enrolled_in(tx, &vantage.scope);
    let enrolled =
        vantage.tallies.count(format!("enrolled {:?}", vantage.scope), count_enrolled)?;
    let connected = lists::count_tunnels(tx, vantage, &config.own.address.to_string())?;
    let raised = lists::count_raised(tx, vantage)?;
    let with = |alarm: Alarm| {
        raised.iter().find(|raised| raised.alarm == alarm).map_or(0, |raised| raised.branches)
    };
    let alarms =
        Alarm::KNOWN.map(|alarm| sample(&[("alarm", &alarm.to_string())], with(alarm) as i64));
    let ready = lists::count(tx, vantage, &Selection::in_state(State::Rescuable))?;
    let not_ready = lists::count(tx, vantage, &Selection::in_state(State::NotRescuable))?;
    let unknown = listed.saturating_sub(ready + not_ready);
    let verdicts = [("yes", ready), ("no", not_ready), ("unknown", unknown)]
        .map(|(verdict, count)| sample(&[("rescuable", verdict)], count as i64));
    Ok(vec![
        total("enrolled_branches", "Branches enrolled here.", enrolled),
        total("connected_branches", "Branches with a tunnel to here.", connected),
        total("maintenance_branches", "Branches in maintenance mode.", with(Alarm::Maintenance)),
        gauge("alarms", "Branches that have this alarm.", alarms),
        gauge("branches", "Branches by whether they could be rescued.", verdicts),
    ])
}

fn of_each_branch(branches: &[Gauges]) -> [MetricFamily; 4] {
    let each = |value: fn(&Gauges) -> Option<i64>| {
        let of = move |branch: &Gauges| Some(sample(&[("branch", &branch.name)], value(branch)?));
        branches.iter().filter_map(of)
    };
    let versions = branches
        .iter()
        .filter(|branch| !branch.version.is_empty())
        .map(|branch| sample(&[("branch", &branch.name), ("version", &branch.version)], 1));
    [
        gauge(
            "last_drill_timestamp_seconds",
            "When a branch's last drill got through.",
            each(|branch| Some(branch.last_drill?.unix_seconds())),
        ),
        gauge(
            "last_seen_timestamp_seconds",
            "When a branch last checked in or sent a new event.",
            each(|branch| Some(branch.last_seen?.unix_seconds())),
        ),
        gauge(
            "rescuable",
            "1 if a rescue is proven, 0 if it would fail; absent if unknown.",
            each(|branch| branch.rescuable),
        ),
        gauge("branch_info", "The version that a branch last reported.", versions),
    ]
}

fn of_the_controller(
    tx: &Tx,
    config: &ControllerConfig,
    vantage: &Vantage,
) -> Result<[MetricFamily; 2]> {
    let consumers = config.alarms.iter().map(|consumer| (consumer.key(), consumer.label.as_str()));
    let upstream = config.upstream.as_ref().map(|_| (UPSTREAM.to_owned(), UPSTREAM));
    let mut undelivered = Vec::new();
    for (key, label) in consumers.chain(upstream) {
        let count = deliveries::count(tx, &ConsumerKey(key))?;
        undelivered.push(sample(&[("consumer", label)], count as i64));
    }
    Ok([
        total(
            "mutes",
            "Mutes that are in force.",
            mutes::visible(tx, vantage)?.iter().filter(|mute| mute.in_force).count(),
        ),
        gauge("undelivered_events", "Events that a consumer has yet to accept.", undelivered),
    ])
}

fn total(name: &str, help: &str, count: usize) -> MetricFamily {
    gauge(name, help, [sample(&[], count as i64)])
}

fn gauge(name: &str, help: &str, samples: impl IntoIterator<Item = Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(format!("vsup_{name}"));
    family.set_help(help.into());
    family.set_field_type(MetricType::GAUGE);
    family.set_metric(samples.into_iter().collect());
    family
}

fn sample(labels: &[(&str, &str)], value: i64) -> Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    let mut gauge = Gauge::default();
    gauge.set_value(value as f64);
    let mut metric = Metric::from_gauge(gauge);
    metric.set_label(labels.iter().map(pair).collect());
    metric
}
