//! The list of branches, for the command, the page and the metrics.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::enrolment::{Branch, Enrolment};
use crate::config::controller::ControllerConfig;
use crate::controller::policy::alarm_table::AlarmTable;
use crate::controller::policy::record::Record;
use crate::model::alarm::{Alarm, Via, ssh_command};
use crate::model::login::Server;
use crate::model::route::Carrier;
use crate::model::time::WallTime;
use crate::sys::clock;

/// Field names are a contract: add, never rename.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchReport {
    pub branch: String,
    pub chassis_id: String,
    pub management_ip: Option<IpAddr>,
    /// For a hub's branch, whether the hub is.
    pub connected: bool,
    /// `udp` or `tls`, while it is connected to this controller.
    pub carrier: Option<Carrier>,
    /// Where that tunnel comes from: the branch's own address, or that of its NAT or proxy.
    pub address: Option<IpAddr>,
    pub last_drill: Option<WallTime>,
    /// Of its last check-in or new event.
    pub last_seen: Option<WallTime>,
    /// Null where that cannot be known.
    pub rescuable: Option<bool>,
    /// Unless it is rescuable.
    pub rescuable_reason: Option<String>,
    /// These three are as of its last check-in.
    pub version: Option<String>,
    pub services: Option<BTreeMap<String, String>>,
    pub update_problem: Option<String>,
    /// It has a new key, and the old one has not ended yet.
    #[serde(default)]
    pub rotating: bool,
    /// It has yet to take a summons.
    #[serde(default)]
    pub summoned: bool,
    /// The gravest first. The next three fields are about that one.
    pub alarms: Vec<Alarm>,
    pub cause: Option<String>,
    pub since: Option<WallTime>,
    pub since_seconds: Option<u64>,
    pub via: Option<Via>,
    pub ssh: Option<String>,
    /// The rescue login, once the branch has reported it.
    pub login: Option<Server>,
}

/// Where a tunnel comes from, as far as that is known.
#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    pub carrier: Option<Carrier>,
    pub address: Option<IpAddr>,
}

/// As it was when the controller last ran.
pub fn offline(config: &ControllerConfig) -> Result<Vec<BranchReport>> {
    let store = super::store::open(config);
    Ok(of(config, &store.enrolment(config)?.0, &store.alarms()?.table, |_| None))
}

/// Those in maintenance first, then those with other alarms; among them, the longest first.
pub(super) fn of(
    config: &ControllerConfig,
    enrolment: &Enrolment,
    table: &AlarmTable,
    tunnel: impl Fn(&Branch) -> Option<Origin>,
) -> Vec<BranchReport> {
    let (now, quiet) = (clock::wall(), Record::default());
    let report = |name: &str,
                  chassis_id: &str,
                  management_ip: Option<IpAddr>,
                  via: Option<&Via>,
                  tunnel: Option<Origin>| {
        let record = table.branches().get(name).unwrap_or(&quiet);
        // Until a branch has called, it is taken to have the snapshot that `enroll` prints.
        let expected = config.login.as_ref().filter(|_| {
            record.last_seen.is_none()
                && record.newest().is_none_or(|it| it.alarm.is_raised_by_controller())
        });
        let port = record.login.as_ref().map(|it| it.port).or(expected.map(|it| it.port));
        let gravest = record.active().next();
        let (rescuable, rescuable_reason) = match via {
            Some(via) => (None, Some(format!("it checks in with its hub, {}", via.hub))),
            None => record.rescuable(now),
        };
        let check_in = record.check_in.as_ref().map(|(_, report)| report);
        BranchReport {
            last_seen: record.last_seen,
            rescuable,
            rescuable_reason,
            version: check_in.map(|it| it.version.clone()),
            services: check_in.map(|it| it.services.clone()),
            update_problem: check_in.and_then(|it| it.update_problem.clone()),
            rotating: enrolment.get(name).is_some_and(|it| it.next.is_some()),
            summoned: record.summons.is_some(),
            branch: name.to_owned(),
            chassis_id: chassis_id.to_owned(),
            management_ip,
            connected: tunnel.is_some(),
            carrier: tunnel.and_then(|it| it.carrier),
            address: tunnel.and_then(|it| it.address),
            last_drill: record.last_drill,
            alarms: record.active().map(|latest| latest.event.alarm).collect(),
            cause: gravest.map(|latest| latest.event.cause.summary()),
            since: gravest.map(|latest| latest.since),
            since_seconds: gravest.map(|latest| now.seconds_since(latest.since)),
            via: via.cloned(),
            ssh: management_ip.map(|address| ssh_command(address, via, port)),
            login: record.login.clone(),
        }
    };
    let own = enrolment
        .branches()
        .map(|it| report(&it.name, &it.chassis_id, Some(it.management_ip), None, tunnel(it)));
    let relayed = table.branches().values().filter_map(Record::newest).filter_map(|event| {
        let hub = enrolment
            .get(&event.via.as_ref()?.hub)
            .filter(|_| enrolment.get(&event.branch).is_none())?;
        let via = Via { hub: hub.name.to_string(), address: hub.management_ip };
        Some(report(
            &event.branch,
            &event.chassis_id,
            event.management_ip,
            Some(&via),
            tunnel(hub).map(|_| Origin::default()),
        ))
    });
    let mut reports: Vec<_> = own.chain(relayed).collect();
    reports.sort_by_key(|report| {
        (report.alarms.is_empty(), report.alarms.first().copied(), report.since)
    });
    reports
}
