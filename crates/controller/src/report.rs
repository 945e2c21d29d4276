//! The description of a branch that the command line, the API and the console show.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::store::locked;
use vsup_model::alarm::{Ack, Alarm, Via, ssh_command};
use vsup_model::fallback::Upkeep;
use vsup_model::label::Labels;
use vsup_model::login::Server;
use vsup_model::offer;
use vsup_model::offer::{HeldSnapshot, LoginRules};
use vsup_model::route::Carrier;
use vsup_model::time::{Interval, WallTime};
use vsup_model::wan::{WanReport, usage};

use crate::branch_state::State;
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::policy::incident::IncidentId;
use crate::policy::ledger::{Expected, Ledger};
use crate::store::lists::Vantage;
use crate::store::members::Tunnel;
use crate::store::sql::Tx;
use crate::store::{branches, enrolment, ledgers, members};

/// What stands for the name of a hub that is outside the reader's scope.
pub const UNNAMED_HUB: &str = "a hub";

/// An operator's acknowledgement that they are handling an alarm.
#[derive(JsonSchema)]
#[schemars(rename = "Ack")]
#[expect(dead_code, reason = "it only describes the fields of `Ack`")]
struct AckSchema {
    who: String,
    time: String,
    note: String,
}

/// The state of one branch. Programs rely on the field names, so fields may be added but are never
/// renamed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BranchReport {
    pub branch: String,
    /// The branch keeps this id through every rename, replacement and revocation.
    pub id: String,
    pub chassis_id: String,
    #[schemars(with = "BTreeMap<String, String>")]
    pub labels: Labels,
    pub management_ip: Option<IpAddr>,
    /// Whether this is a hub, which has no rescue login.
    #[serde(default)]
    pub hub: bool,
    /// Each state that the branch is in.
    #[serde(default)]
    pub states: Vec<State>,
    /// The release that the box has last reported.
    #[serde(default)]
    pub release: Option<String>,
    /// The source address of the branch's last tunnel.
    #[serde(default)]
    pub last_address: Option<IpAddr>,
    /// Whether the branch has a tunnel now. For a branch behind a hub, whether the hub has one.
    pub connected: bool,
    /// The `address` of the controller that has the branch's tunnel, or its hub's tunnel.
    pub controller: Option<String>,
    /// The transport of the branch's tunnel, `udp` or `tls`, while the branch is connected.
    #[schemars(with = "Option<String>")]
    pub carrier: Option<Carrier>,
    /// The source address of the branch's tunnel: the branch's own, or that of its NAT or proxy.
    pub address: Option<IpAddr>,
    #[schemars(with = "Option<String>")]
    pub last_drill: Option<WallTime>,
    /// The time of the branch's last beat, check-in or new event.
    #[schemars(with = "Option<String>")]
    pub last_seen: Option<WallTime>,
    /// The time of its last beat. Null if the running controller has heard of none.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub last_beat: Option<WallTime>,
    /// Whether that beat said that the branch is healthy. Null once a beat is overdue.
    #[serde(default)]
    pub healthy: Option<bool>,
    /// The longest time from one beat to the next, as of the last check-in.
    #[serde(default)]
    pub heartbeat_seconds: Option<u64>,
    /// Why its beats get no answer, so that check-ins stand in for them.
    #[serde(default)]
    pub heartbeat_problem: Option<String>,
    /// Whether an operator could get a shell on the branch through its rescue tunnel. Null if
    /// unknown.
    pub rescuable: Option<bool>,
    /// Why the branch is not known to be rescuable.
    pub rescuable_reason: Option<String>,
    /// The version of vsup that the branch reported at its last check-in. `services` and
    /// `update_problem` come from the same check-in.
    pub version: Option<String>,
    pub services: Option<BTreeMap<String, String>>,
    pub update_problem: Option<String>,
    /// Whether the branch's snapshot has all the updates that this controller offers and that the
    /// branch is allowed to take. Null if the branch has not reported what its snapshot holds.
    pub snapshot_current: Option<bool>,
    /// The fingerprints of the SSH keys that the branch's rescue login accepts, as of its last
    /// check-in.
    pub login_keys: Option<BTreeSet<String>>,
    /// The box's rescue kit, as of its last check-in. `state` is `current`, `outdated` with a
    /// `problem`, `unchecked` or `off`.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub kit: Option<Upkeep>,
    /// The rescue in the box's initramfs, in the same form as `kit`.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub initramfs: Option<Upkeep>,
    /// The WANs of the box's snapshots, as of its last check-in.
    #[serde(default)]
    pub wans: Vec<WanState>,
    /// Whether the branch is listed by `enroll --join`, and its box has yet to join.
    pub awaited: bool,
    /// Whether a key rotation is under way: a new key was issued, and the old one still works.
    pub rotating: bool,
    /// Whether an operator has asked the branch to open its tunnel, and the branch has yet to pick
    /// up that request.
    pub summoned: bool,
    /// When the summons ends that the branch has picked up. Null if none is in force.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub summoned_until: Option<WallTime>,
    /// When the mute ends that is in force for the branch.
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub muted_until: Option<WallTime>,
    #[serde(default)]
    pub alarm_details: Vec<ActiveAlarm>,
    /// The active alarms, the most severe first. `cause`, `since` and `since_seconds` describe the
    /// first of them.
    #[schemars(with = "Vec<String>")]
    pub alarms: Vec<Alarm>,
    /// The first alarm's acknowledgement. Null while any alarm has none.
    #[schemars(with = "Option<AckSchema>")]
    pub ack: Option<Ack>,
    pub cause: Option<String>,
    #[schemars(with = "Option<String>")]
    pub since: Option<WallTime>,
    pub since_seconds: Option<u64>,
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub via: Option<Via>,
    /// The command that logs in to the branch from the NOC.
    pub ssh: Option<String>,
    /// The port and host key of the branch's rescue SSH server, once the branch has reported them.
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    pub login: Option<Server>,
    /// When the branch was revoked, or null while it is enrolled.
    #[schemars(with = "Option<String>")]
    pub revoked_at: Option<WallTime>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ActiveAlarm {
    #[schemars(with = "String")]
    pub alarm: Alarm,
    pub cause: String,
    /// When the alarm was raised. For a silent or cut-off branch, that is its last contact.
    #[schemars(with = "String")]
    pub since: WallTime,
    #[schemars(with = "Option<AckSchema>")]
    pub ack: Option<Ack>,
    #[schemars(with = "Option<String>")]
    pub incident: Option<IncidentId>,
    /// Whether a mute has kept the alarm from the consumers.
    pub muted: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WanState {
    pub wan: String,
    /// When a drill or a check-in over this WAN last gave a shell.
    #[schemars(with = "Option<String>")]
    pub last_shell: Option<WallTime>,
    /// Why the WAN's last turn failed, while another WAN worked.
    pub problem: Option<String>,
    /// For a metered WAN, its monthly budget, and vsup's bytes in the month of the last check-in.
    pub budget_bytes: Option<u64>,
    pub month_bytes: Option<u64>,
}

impl WanState {
    fn of(checked_in_at: WallTime, report: &WanReport) -> Self {
        let WanReport { wan, shell_seconds_ago, problem, budget_bytes, month_bytes } =
            report.clone();
        let last_shell = shell_seconds_ago.map(|age| checked_in_at.minus(Duration::from_secs(age)));
        Self { wan, last_shell, problem, budget_bytes, month_bytes }
    }

    pub fn usage(&self) -> Option<String> {
        usage(self.month_bytes, self.budget_bytes)
    }
}

/// The part of the snapshot update that the controller offers to every branch alike: a digest of
/// the controllers, and the login keys. It is computed once for a whole list of branches.
struct CommonOffer {
    controllers: u64,
    heartbeat: Option<Interval>,
    login_keys: Option<BTreeSet<String>>,
    login_rules: Option<LoginRules>,
}

impl CommonOffer {
    fn is_held(&self, held: &HeldSnapshot, expected: &Expected) -> bool {
        held.identity == expected.identity
            && held.controllers == self.controllers
            && held.heartbeat == self.heartbeat
            && expected.wans.is_none_or(|wans| held.has_taken_wans(wans))
            && self.login_keys.as_ref().is_none_or(|offered| held.has_taken_keys(offered))
            && self.login_rules.is_none_or(|offered| held.has_taken_rules(offered))
    }
}

impl BranchReport {
    /// The occasion at which the branch next hears of a summons.
    pub fn next_contact(&self) -> &'static str {
        let beats = self.heartbeat_seconds.is_some() && self.heartbeat_problem.is_none();
        if beats { "heartbeat" } else { "check-in" }
    }

    /// The alarm that describes the branch best: a cut-off branch is in maintenance too.
    pub fn leading_alarm(&self) -> Option<&ActiveAlarm> {
        let mut alarms = self.alarm_details.iter();
        alarms.find(|active| active.alarm == Alarm::CutOff).or(self.alarm_details.first())
    }

    /// A sort key: branches in maintenance first, then those with other alarms. Within an alarm,
    /// the longest-lasting comes first.
    pub fn urgency(&self) -> impl Ord + use<> {
        (self.alarms.is_empty(), self.alarms.first().copied(), self.since, self.via.is_some())
    }
}

pub fn of(
    tx: &Tx,
    config: &ControllerConfig,
    vantage: &Vantage,
    ids: &[BranchId],
) -> Result<Vec<BranchReport>> {
    of_ledgers(tx, config, vantage, &ledgers::load(tx, ids)?)
}

pub fn of_ledgers(
    tx: &Tx,
    config: &ControllerConfig,
    vantage: &Vantage,
    ledgers: &[Ledger],
) -> Result<Vec<BranchReport>> {
    let controllers = enrolment::common(tx)?.controllers(config, None);
    let offer = CommonOffer {
        controllers: offer::controllers_digest(&controllers, config.check_in),
        heartbeat: config.heartbeat,
        login_keys: config.login_keys(),
        login_rules: config.login_rules,
    };
    let caller = |ledger: &Ledger| ledger.subject.hub_id.unwrap_or(ledger.subject.id);
    let tunnels = members::tunnels(tx, &vantage.running, ledgers.iter().map(caller))?;
    let hubs = BTreeSet::from_iter(ledgers.iter().filter_map(|ledger| ledger.subject.hub_id));
    let mut hidden_hubs = branches::load(tx, &Vec::from_iter(hubs))?;
    hidden_hubs.retain(|hub| !vantage.scope.includes(&hub.labels));
    let report = |ledger: &Ledger| {
        let is_hidden = hidden_hubs.iter().any(|hub| Some(hub.id) == ledger.subject.hub_id);
        let unnamed = || Via { hub: UNNAMED_HUB.into(), address: Ipv4Addr::UNSPECIFIED.into() };
        let via = if is_hidden { Some(unnamed()) } else { ledger.subject.via.clone() };
        report(config, &offer, vantage, ledger, via, tunnels.get(&caller(ledger)))
    };
    Ok(ledgers.iter().map(report).collect())
}

fn report(
    config: &ControllerConfig,
    offer: &CommonOffer,
    vantage: &Vantage,
    ledger: &Ledger,
    via: Option<Via>,
    tunnel: Option<&Tunnel>,
) -> BranchReport {
    let Ledger { subject, record, .. } = ledger;
    let now = vantage.now;
    let present = crate::now().at;
    let pulse = locked(&vantage.pulses).get(subject.id).filter(|_| record.heartbeat().is_some());
    let beat = pulse.filter(|pulse| pulse.is_beat());
    let last_beat = beat.map(|beat| now.minus(present.since(beat.at)));
    // Until a branch has called, assume that its login port is the one in this controller's config,
    // which `enroll` puts in the snapshot.
    let has_called = record.last_seen.is_some()
        || record.active().any(|latest| !latest.event.alarm.is_raised_by_controller());
    let assumed = config.login.as_ref().filter(|_| !has_called);
    let port = record.login.as_ref().map(|server| server.port).or(assumed.map(|login| login.port));
    let gravest = record.active().next();
    let own_tunnel = tunnel.filter(|_| via.is_none());
    let is_awaited = subject.expected.as_ref().is_some_and(|expected| expected.is_awaited);
    let has_obstacle = record.is_rescuable(now, config.check_in) == Some(false);
    let (rescuable, rescuable_reason) = match (&via, subject.revoked_at) {
        (_, Some(time)) => (Some(false), Some(format!("it was revoked at {}", time.plain()))),
        (Some(via), None) if record.check_in.is_none() && !has_obstacle => {
            (None, Some(format!("it checks in with its hub, {}", via.hub)))
        }
        (None, None) if subject.is_hub && !has_obstacle => {
            (None, Some("a hub has no rescue login".into()))
        }
        (None, None) if is_awaited && !has_obstacle => {
            (None, Some("its box has not joined yet".into()))
        }
        (_, None) => record.rescuable(now, config.check_in),
    };
    let check_in = record.check_in.as_ref().map(|(_, report)| report);
    let version = check_in.map(|report| report.version.clone()).filter(|it| !it.is_empty());
    // Of a hub's branch, the hub reports only the version and the verdict.
    let check_in = check_in.filter(|_| via.is_none());
    let held = check_in.and_then(|report| report.snapshot.as_ref()).zip(subject.expected.as_ref());
    let reachable_at =
        subject.management_ip.filter(|_| subject.revoked_at.is_none() && !subject.is_hub);
    // A hub whose main controller has no `check_in` only keeps its tunnel, and relays.
    let hub_seen = own_tunnel.map_or(record.heard_at.max(record.got_in_at), |_| now);
    let hub_seen = Some(hub_seen)
        .filter(|time| subject.is_hub && record.check_in.is_none() && *time > WallTime(0));
    let since = gravest.map(|latest| ledger.fell_at(latest));
    let details = record.active().map(|latest| ActiveAlarm {
        alarm: latest.event.alarm,
        cause: latest.event.cause.summary(),
        since: ledger.fell_at(latest),
        ack: latest.ack.clone(),
        incident: latest.incident.clone(),
        muted: latest.is_muted,
    });
    let mut report = BranchReport {
        hub: subject.is_hub,
        states: Vec::new(),
        release: record.release.clone(),
        last_address: record.addresses.front().copied(),
        summoned_until: record.summoned_until.filter(|until| *until > now),
        muted_until: ledger.longest_mute(now).map(|mute| mute.ends_at),
        alarm_details: details.collect(),
        id: subject.id.to_string(),
        snapshot_current: held.map(|(held, expected)| offer.is_held(held, expected)),
        login_keys: held.map(|(held, _)| held.login_keys.clone()),
        last_seen: record.last_seen.max(last_beat).max(hub_seen),
        last_beat,
        healthy: beat.filter(|beat| !beat.is_overdue(present)).and_then(|beat| beat.is_healthy()),
        heartbeat_seconds: record.heartbeat().map(|every| every.0.as_secs()),
        heartbeat_problem: check_in.and_then(|report| report.heartbeat_problem.clone()),
        rescuable,
        rescuable_reason,
        version,
        services: check_in.map(|report| report.services.clone()),
        update_problem: check_in.and_then(|report| report.update_problem.clone()),
        kit: check_in.map(|report| report.fallbacks.kit.clone()),
        initramfs: check_in.map(|report| report.fallbacks.initramfs.clone()),
        wans: record
            .check_in
            .iter()
            .flat_map(|(time, report)| report.wans.iter().map(|wan| WanState::of(*time, wan)))
            .collect(),
        awaited: is_awaited,
        rotating: subject.expected.as_ref().is_some_and(|expected| expected.is_rotating),
        summoned: record.summons.is_some_and(|summons| summons.seconds > 0),
        branch: subject.name.clone(),
        chassis_id: subject.chassis_id.clone(),
        labels: subject.labels.clone(),
        management_ip: subject.management_ip,
        connected: tunnel.is_some(),
        controller: tunnel.map(|tunnel| tunnel.member.clone()),
        carrier: own_tunnel.and_then(|tunnel| tunnel.carrier),
        address: own_tunnel.and_then(|tunnel| tunnel.address),
        last_drill: record.last_drill,
        alarms: record.active().map(|latest| latest.event.alarm).collect(),
        ack: gravest.filter(|_| record.is_acknowledged()).and_then(|latest| latest.ack.clone()),
        cause: gravest.map(|latest| latest.event.cause.summary()),
        since,
        since_seconds: since.map(|since| now.seconds_since(since)),
        ssh: reachable_at.map(|address| {
            let through_controller = config.login_command(&subject.name, via.is_some());
            through_controller.unwrap_or_else(|| ssh_command(address, port))
        }),
        via,
        login: record.login.clone(),
        revoked_at: subject.revoked_at,
    };
    report.states =
        State::all().iter().copied().filter(|state| state.holds(&report, record)).collect();
    report
}
