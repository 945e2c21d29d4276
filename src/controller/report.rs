//! The list of branches, for the command, the page and the metrics.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::enrolment::{Branch, Enrolment};
use super::store::enrolment::Store;
use crate::config::controller::ControllerConfig;
use crate::controller::policy::alarm_table::{AlarmTable, Record};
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

/// As it was when the controller last ran.
pub fn offline(config: &ControllerConfig) -> Result<Vec<BranchReport>> {
    Ok(of(
        config,
        &Store::read(config)?.enrolment,
        &super::alarm_intake::stored_table(&config.dirs)?,
        |_| false,
    ))
}

/// Those in maintenance first, then those with other alarms; among them, the longest first.
pub(super) fn of(
    config: &ControllerConfig,
    enrolment: &Enrolment,
    table: &AlarmTable,
    connected: impl Fn(&Branch) -> bool,
) -> Vec<BranchReport> {
    let (now, quiet) = (clock::wall(), Record::default());
    let report = |name: &str,
                  chassis_id: &str,
                  management_ip: Option<IpAddr>,
                  via: Option<&Via>,
                  connected| {
        let record = table.branches().get(name).unwrap_or(&quiet);
        // Until a branch has called, it is taken to have the snapshot that `enroll` prints.
        let expected = config.login.as_ref().filter(|_| !table.branches().contains_key(name));
        let port = record.login.as_ref().map(|it| it.port).or(expected.map(|it| it.port));
        let gravest = record.active().next();
        BranchReport {
            branch: name.to_owned(),
            chassis_id: chassis_id.to_owned(),
            management_ip,
            connected,
            carrier: None,
            address: None,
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
        .map(|it| report(&it.name, &it.chassis_id, Some(it.management_ip), None, connected(it)));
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
            connected(hub),
        ))
    });
    let mut reports: Vec<_> = own.chain(relayed).collect();
    reports.sort_by_key(|report| {
        (report.alarms.is_empty(), report.alarms.first().copied(), report.since)
    });
    reports
}
