//! The list of branches, for the command, the page and the metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::alarm::{Alarm, Via, ssh_command};
use vsup_model::label::Labels;
use vsup_model::login::Server;
use vsup_model::offer;
use vsup_model::offer::HeldSnapshot;
use vsup_model::route::Carrier;
use vsup_model::time::WallTime;

use super::enrolment::{Branch, Enrolment};
use super::store::Store;
use crate::config::ControllerConfig;
use crate::policy::alarm_table::AlarmTable;
use crate::policy::record::{Ack, BranchRecord, Latest};

/// Field names are a contract: add, never rename.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchReport {
    pub branch: String,
    pub chassis_id: String,
    pub labels: Labels,
    pub management_ip: Option<IpAddr>,
    /// Whether the branch has a tunnel, or for a hub's branch, whether the hub has.
    pub connected: bool,
    /// The `address` of the controller that has that tunnel.
    pub controller: Option<String>,
    /// `udp` or `tls`, while it is connected.
    pub carrier: Option<Carrier>,
    /// Where that tunnel comes from: the branch's own address, or that of its NAT or proxy.
    pub address: Option<IpAddr>,
    pub last_drill: Option<WallTime>,
    /// The time of the branch's last check-in or new event.
    pub last_seen: Option<WallTime>,
    /// Whether a rescue would end in a shell. Null where that cannot be known.
    pub rescuable: Option<bool>,
    /// Why the branch is not known to be rescuable.
    pub rescuable_reason: Option<String>,
    /// `version`, `services` and `update_problem` are as of the branch's last check-in.
    pub version: Option<String>,
    pub services: Option<BTreeMap<String, String>>,
    pub update_problem: Option<String>,
    /// Whether the branch has taken all that it may of what this controller offers now. Null if it
    /// has not said what it holds.
    pub snapshot_current: Option<bool>,
    /// The fingerprints of the keys that its rescue login accepts, as of its last check-in.
    pub login_keys: Option<BTreeSet<String>>,
    /// The branch has a new key, and the old one has not ended yet.
    pub rotating: bool,
    /// The branch has yet to take a summons.
    pub summoned: bool,
    /// The active alarms, the gravest first. The next four fields are about the gravest.
    pub alarms: Vec<Alarm>,
    pub ack: Option<Ack>,
    pub cause: Option<String>,
    pub since: Option<WallTime>,
    pub since_seconds: Option<u64>,
    pub via: Option<Via>,
    pub ssh: Option<String>,
    /// The rescue login, once the branch has reported it.
    pub login: Option<Server>,
}

/// Where a tunnel comes from, as far as that is known.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub carrier: Option<Carrier>,
    pub address: Option<IpAddr>,
}

/// All that the list is made from.
pub(super) struct Fleet<'a> {
    pub config: &'a ControllerConfig,
    pub enrolment: &'a Enrolment,
    pub table: &'a AlarmTable,
    /// Finds a branch's tunnel, and the address of the controller that has it.
    pub tunnel: &'a dyn Fn(&Branch) -> Option<(String, Origin)>,
    pub now: WallTime,
}

/// One branch, with nothing copied. A page looks at all of them, and shows a few.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
    pub name: &'a str,
    pub chassis_id: &'a str,
    pub labels: &'a Labels,
    pub management_ip: Option<IpAddr>,
    pub record: &'a BranchRecord,
    /// The branch whose tunnel leads to this one: itself, or its hub.
    caller: &'a Branch,
    is_relayed: bool,
}

/// The part of an offer that is the same for every branch, worked out once for a list.
struct CommonOffer {
    controllers: u64,
    login_keys: Option<BTreeSet<String>>,
}

impl CommonOffer {
    fn is_held(&self, held: &HeldSnapshot, branch: &Branch) -> bool {
        let id = branch.ids().last().unwrap_or(&branch.id);
        held.identity == offer::identity_digest(&branch.name, &branch.chassis_id, id)
            && held.controllers == self.controllers
            && (branch.wans.is_empty() || held.wans == offer::wans_digest(&branch.wans))
            && self.login_keys.as_ref().is_none_or(|offered| held.has_taken_keys(offered))
    }
}

/// The list from the store alone, as it was when the controller last ran.
pub fn offline(
    config: &ControllerConfig,
    store: &(dyn Store + 'static),
) -> Result<Vec<BranchReport>> {
    let enrolment = &store.enrolment(config)?.0;
    let table = &store.alarms()?.table;
    Ok(Fleet { config, enrolment, table, tunnel: &|_| None, now: clock::wall() }.reports())
}

impl<'a> Listed<'a> {
    pub fn gravest(&self) -> Option<&'a Latest> {
        self.record.active().next()
    }

    pub fn version(&self) -> Option<&'a str> {
        self.record.check_in.as_ref().map(|(_, report)| &*report.version)
    }

    /// A sort key: branches in maintenance first, then those with other alarms. Within an alarm,
    /// the longest-lasting comes first.
    pub fn urgency(&self) -> impl Ord + use<> {
        let gravest = self.gravest().map(|latest| (latest.event.alarm, latest.since));
        (gravest.is_none(), gravest)
    }
}

impl<'a> Fleet<'a> {
    /// The enrolled branches by name, and then the branches of hubs.
    pub fn listed(&self) -> impl Iterator<Item = Listed<'a>> {
        let relayed = self.table.branches().values().filter_map(|record| self.relayed(record));
        self.enrolment.branches().map(|branch| self.enrolled(branch)).chain(relayed)
    }

    pub fn find(&self, name: &str) -> Option<Listed<'a>> {
        let enrolled = self.enrolment.get(name).map(|branch| self.enrolled(branch));
        enrolled.or_else(|| self.relayed(self.table.branches().get(name)?))
    }

    pub fn is_connected(&self, branch: &Listed) -> bool {
        (self.tunnel)(branch.caller).is_some()
    }

    pub fn is_rescuable(&self, branch: &Listed) -> Option<bool> {
        branch.record.is_rescuable(self.now, self.config.check_in)
    }

    pub fn reports(&self) -> Vec<BranchReport> {
        let mut listed: Vec<_> = self.listed().collect();
        listed.sort_by_cached_key(Listed::urgency);
        let Some(first) = listed.first() else { return Vec::new() };
        let offer = self.common_offer(first.caller);
        listed.iter().map(|branch| self.report_against(&offer, branch)).collect()
    }

    pub fn report(&self, branch: &Listed) -> BranchReport {
        self.report_against(&self.common_offer(branch.caller), branch)
    }

    /// Branches differ only in the order of their controllers, so any one will do.
    fn common_offer(&self, branch: &Branch) -> CommonOffer {
        let controllers = branch.controllers(self.config, &self.enrolment.common);
        CommonOffer {
            controllers: offer::controllers_digest(&controllers, self.config.check_in),
            login_keys: match &self.config.login {
                Some(login) => Some(login.keys.fingerprints()),
                None => self.config.withdraws_all_keys.then(BTreeSet::new),
            },
        }
    }

    fn report_against(&self, offer: &CommonOffer, branch: &Listed) -> BranchReport {
        let Listed { name, chassis_id, labels, management_ip, record, caller, is_relayed } =
            *branch;
        let via =
            is_relayed.then(|| Via { hub: caller.name.to_string(), address: caller.management_ip });
        // Until a branch has called, it is taken to have the snapshot that `enroll` prints.
        let has_called = record.last_seen.is_some()
            || record.newest().is_some_and(|event| !event.alarm.is_raised_by_controller());
        let expected = if has_called { None } else { self.config.login.as_ref() };
        let port =
            record.login.as_ref().map(|server| server.port).or(expected.map(|login| login.port));
        let gravest = branch.gravest();
        let (controller, tunnel) = (self.tunnel)(caller).unzip();
        let origin = tunnel.filter(|_| !is_relayed).unwrap_or_default();
        let (rescuable, rescuable_reason) = match &via {
            Some(via) => (None, Some(format!("it checks in with its hub, {}", via.hub))),
            None => record.rescuable(self.now, self.config.check_in),
        };
        let check_in = record.check_in.as_ref().map(|(_, report)| report);
        let held = check_in.and_then(|report| report.snapshot.as_ref()).filter(|_| !is_relayed);
        BranchReport {
            snapshot_current: held.map(|held| offer.is_held(held, caller)),
            login_keys: held.map(|held| held.login_keys.clone()),
            last_seen: record.last_seen,
            rescuable,
            rescuable_reason,
            version: branch.version().map(String::from),
            services: check_in.map(|report| report.services.clone()),
            update_problem: check_in.and_then(|report| report.update_problem.clone()),
            rotating: !is_relayed && caller.next.is_some(),
            summoned: record.summons.is_some(),
            branch: name.to_owned(),
            chassis_id: chassis_id.to_owned(),
            labels: labels.clone(),
            management_ip,
            connected: tunnel.is_some(),
            controller,
            carrier: origin.carrier,
            address: origin.address,
            last_drill: record.last_drill,
            alarms: record.active().map(|latest| latest.event.alarm).collect(),
            ack: gravest.and_then(|latest| latest.ack.clone()),
            cause: gravest.map(|latest| latest.event.cause.summary()),
            since: gravest.map(|latest| latest.since),
            since_seconds: gravest.map(|latest| self.now.seconds_since(latest.since)),
            ssh: management_ip.map(|address| ssh_command(address, via.as_ref(), port)),
            via,
            login: record.login.clone(),
        }
    }

    fn enrolled(&self, branch: &'a Branch) -> Listed<'a> {
        static QUIET: LazyLock<BranchRecord> = LazyLock::new(BranchRecord::default);
        Listed {
            name: &branch.name,
            chassis_id: &branch.chassis_id,
            labels: &branch.labels,
            management_ip: Some(branch.management_ip),
            record: self.table.branches().get(&*branch.name).unwrap_or(&QUIET),
            caller: branch,
            is_relayed: false,
        }
    }

    fn relayed(&self, record: &'a BranchRecord) -> Option<Listed<'a>> {
        let event = record.newest()?;
        let hub = self.enrolment.get(&event.via.as_ref()?.hub);
        Some(Listed {
            name: &event.branch,
            chassis_id: &event.chassis_id,
            labels: &event.labels,
            management_ip: event.management_ip,
            record,
            caller: hub.filter(|_| self.enrolment.get(&event.branch).is_none())?,
            is_relayed: true,
        })
    }
}
