//! The operations that let an operator log in to a branch. `crate::logins` makes the connection.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::timeout;
use vsup_host::store::locked;
use vsup_model::alarm::Alarm;
use vsup_model::time::{WallTime, brief};
use vsup_rescue::login::grant::SigningKey;

use super::call::Keys;
use super::lists::find;
use super::orders::Summon;
use super::{Actor, Call, Error, Method, Operation, Reach, Role};
use crate::config::ControllerConfig;
use crate::enrolment::{Branch, BranchId};
use crate::logins::way::{LastLeg, Member, Way};
use crate::logins::{SSH_PORT, channel};
use crate::policy::ledger::{Ledger, Timing};
use crate::policy::record::INTERVALS;
use crate::policy::signs::Outcome;
use crate::store::arrivals::{Arrival, Content};
use crate::store::branches::Enrolled;
use crate::store::lists::Vantage;
use crate::store::logins::LoginNews;
use crate::store::members::Tunnel;
use crate::store::outbox::Entry;
use crate::store::scope::Scope;
use crate::store::sql::Tx;
use crate::store::{arrivals, audit, branches, enrolment, fleet, members};

/// How long a branch that is summoned for a login keeps its tunnel. An open login keeps it longer.
const SUMMONS: &str = "15m";
/// How long a slow box may keep a tunnel that is only for a drill and a check-in.
const ROUTINE_TUNNEL: Duration = Duration::from_secs(20);
/// How long after its admission a box may take to hear of that, and to check in.
const FIRST_CHECK_IN: Duration = Duration::from_secs(120);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Gets a branch ready for a login, and summons it if it has no tunnel. Repeat this until the
/// answer says that the branch is ready.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PrepareLogin {
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Prepared {
    pub is_ready: bool,
    /// If the branch has been summoned, a sentence that says how long it will take to call.
    pub notice: Option<String>,
}

/// Opens a WebSocket whose binary messages carry one SSH connection to the branch's rescue login.
/// If the branch takes operators, the SSH server asks for no key. A text message is a notice for
/// the operator.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogIn {
    pub name: String,
}

/// Records the start, the progress or the end of a login that the caller has opened.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NoteLogin {
    #[schemars(skip)]
    pub news: LoginNews,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Noted {}

impl Operation for PrepareLogin {
    type Output = Prepared;
    const NAME: &str = "prepare_login";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/prepare-login");

    fn run(self, call: &mut Call) -> Result<Prepared, Error> {
        let actor = call.actor;
        let name = &self.name;
        // A tunnel that has just opened may still wait to be stored.
        if let Some(link) = call.link() {
            let _ = Handle::current().block_on(timeout(FLUSH_TIMEOUT, link.flush()));
        }
        let (ledger, tunnel, pulse, now) = call.view(|tx, vantage| {
            let (ledger, tunnel) = locate(tx, vantage, actor, name)?;
            let pulse = locked(&vantage.pulses).get(ledger.subject.id);
            Ok((ledger, tunnel, pulse, vantage.now))
        })?;
        let record = &ledger.record;
        let checks_in = call.running_config().check_in.is_some();
        let has_lasting_tunnel = tunnel.as_ref().is_some_and(|it| !may_be_closing(it.since, now));
        if checks_in
            && !has_lasting_tunnel
            && call.view(|tx, _| has_just_joined(tx, &ledger, now))?
        {
            let notice = format!("{name} has yet to check in; a new box does so within a minute");
            return Ok(Prepared { is_ready: false, notice: Some(notice) });
        }
        if let Some(tunnel) = tunnel {
            let checked_in = record.check_in.as_ref().map(|(time, _)| *time);
            let is_summoned = record.summoned_until > Some(now) && checked_in >= Some(tunnel.since);
            let is_of_hub = ledger.subject.hub_id.is_some();
            let is_held = is_summoned || is_of_hub || record.raised(Alarm::Maintenance).is_some();
            let is_closing = !is_held && checked_in.is_some() && may_be_closing(tunnel.since, now);
            return Ok(Prepared { is_ready: !is_closing, notice: None });
        }
        let beat = pulse.filter(|pulse| {
            record.heartbeat().is_some() && pulse.is_beat() && !pulse.is_overdue(crate::now().at)
        });
        let (occasion, wait) = match beat {
            Some(beat) => ("heartbeat", (beat.at + beat.every()).since(crate::now().at)),
            None => {
                let wait = until_next_check_in(&ledger, now);
                ("check-in", wait.map_err(|why| no_tunnel(call, name, &why))?)
            }
        };
        if record.summons.is_none_or(|summons| summons.seconds == 0) {
            let summon = Summon { name: name.clone(), length: Some(SUMMONS.into()) };
            summon.run(call).map_err(|error| {
                no_tunnel(call, name, &format!("it cannot be summoned: {error}"))
            })?;
        }
        let notice = format!(
            "{} has no tunnel, so it is summoned. It calls at its next {occasion}, within {}",
            ledger.subject.name,
            brief(Duration::from_secs(wait.as_secs() + 1))
        );
        Ok(Prepared { is_ready: false, notice: Some(notice) })
    }
}

/// The result holds keys, so the API uses it to connect and never sends it to the caller.
impl Operation for LogIn {
    type Output = Way;
    const NAME: &str = "log_in";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::WebSocket, "branches/{name}/login");

    fn run(self, call: &mut Call) -> Result<Way, Error> {
        let actor = call.actor;
        let config = call.running_config();
        let way = call.view(|tx, vantage| {
            let (ledger, tunnel) = locate(tx, vantage, actor, &self.name)?;
            tunnel
                .map(|tunnel| {
                    way_to(tx, config, ledger, Some(&tunnel.member), actor.scope(Self::ROLE))
                })
                .transpose()
        })?;
        way.ok_or_else(|| no_tunnel(call, &self.name, "`vsup controller ssh` summons it"))
    }
}

impl Operation for NoteLogin {
    type Output = Noted;
    const NAME: &str = "note_login";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Local, "");

    fn run(self, call: &mut Call) -> Result<Noted, Error> {
        let content = Content::Login(self.news.into());
        if let Some(link) = call.link() {
            Handle::current().block_on(link.record(content))?;
            return Ok(Noted {});
        }
        let arrival = [Arrival::now(content)];
        let config = call.running_config();
        if call.write(|tx| arrivals::apply(tx, config, &arrival, Timing::Fresh)).is_ok() {
            return call.settle(Keys::Unchanged).map(|()| Noted {});
        }
        call.store()
            .outbox
            .add(&arrival.map(|arrival| Entry::new(arrival, &Outcome::default())))?;
        Ok(Noted {})
    }
}

/// Finds the branch, and its own tunnel or that of its hub.
fn locate(
    tx: &Tx,
    vantage: &Vantage,
    actor: &Actor,
    name: &str,
) -> anyhow::Result<(Ledger, Option<Tunnel>)> {
    let ledger = find(tx, actor, name, Role::Operator)?;
    if ledger.subject.revoked_at.is_some() {
        bail!(Error::conflict(format!("there is no branch {name} any more; it was revoked")));
    }
    let caller = ledger.subject.hub_id.unwrap_or(ledger.subject.id);
    let tunnel = members::tunnels(tx, &vantage.running, [caller].into_iter())?.remove(&caller);
    Ok((ledger, tunnel))
}

/// Whether a healthy branch's tunnel, up `since` then, may be there only for a drill or a check-in.
fn may_be_closing(since: WallTime, now: WallTime) -> bool {
    // A tunnel that seems to be from the future is at a member whose clock is ahead.
    since <= now && now < since + ROUTINE_TUNNEL
}

/// Whether the branch's box has yet to call with its new snapshot, and may have been admitted
/// lately. Only the audit log has the time of that.
fn has_just_joined(tx: &Tx, ledger: &Ledger, now: WallTime) -> anyhow::Result<bool> {
    let Ledger { subject, record, .. } = ledger;
    let has_key = subject.expected.as_ref().is_some_and(|expected| !expected.is_awaited);
    let has_called = record.check_in.is_some() || record.raised(Alarm::Maintenance).is_some();
    if has_called || !has_key || !enrolled(tx, subject.id)?.joins() {
        return Ok(false);
    }
    let since = Some(now.minus(FIRST_CHECK_IN));
    let lately = audit::Filter { branch: Some(&subject.name), since, ..Default::default() };
    Ok(!audit::latest(tx, &Scope::whole_fleet(), &lately, 1)?.is_empty())
}

/// The longest that the branch should take to check in. Fails with the reason if it will not.
fn until_next_check_in(ledger: &Ledger, now: WallTime) -> Result<Duration, String> {
    if ledger.subject.via.is_some() {
        return Err("its hub has none".into());
    }
    if ledger.subject.expected.as_ref().is_some_and(|expected| expected.is_awaited) {
        return Err("its box has not joined yet".into());
    }
    let (time, report) = ledger.record.check_in.as_ref().ok_or(
        "it has not checked in here, so it cannot be summoned. It opens one in maintenance mode",
    )?;
    let interval = report.interval.0;
    let heard_at = ledger.record.heard_at.max(*time);
    if ledger.record.lost().is_some()
        || now > heard_at + (interval * INTERVALS).max(Duration::from_secs(60))
    {
        return Err(format!("it has not been heard since {}", heard_at.plain()));
    }
    let interval = report.heartbeat.map_or(interval, |every| every.0);
    let due = *time + interval;
    Ok(if now < due { due.since(now) } else { interval })
}

fn no_tunnel(call: &Call, name: &str, why: &str) -> Error {
    let is_member = call.running_config().database.is_some();
    let is_alone = is_member && call.link().is_none_or(|link| link.standing.borrow().is_alone());
    let hint =
        if is_alone { ". A controller that works alone sees no other's tunnels" } else { "" };
    Error::conflict(format!("{name} has no tunnel now; {why}{hint}"))
}

/// Works out how to reach the branch of `ledger`. `holder` is the address of the member that has
/// its tunnel, if that may be another than this controller. `scope` is the operator's.
pub fn way_to(
    tx: &Tx,
    config: &ControllerConfig,
    ledger: Ledger,
    holder: Option<&str>,
    scope: Scope,
) -> anyhow::Result<Way> {
    let Ledger { subject, record, .. } = ledger;
    let unknown = || Error::conflict(format!("the address of {} is not known", subject.name));
    let address = subject.management_ip.ok_or_else(unknown)?;
    let caller = enrolled(tx, subject.hub_id.unwrap_or(subject.id))?;
    let credentials = caller.credentials(config, &enrolment::common(tx)?)?;
    let last_leg = match &record.login {
        _ if subject.hub_id.is_some() => LastLeg::Hub {
            hub: caller.management_ip,
            keys: credentials.iter().map(channel::key_of_hub).collect(),
            branch: address,
            scope,
        },
        Some(server) if server.operators && config.lets_operators_in() => LastLeg::Granted {
            address: SocketAddr::new(address, server.port.get()),
            keys: credentials.iter().map(SigningKey::for_grants).collect(),
        },
        Some(server) => LastLeg::Plain(SocketAddr::new(address, server.port.get())),
        None => LastLeg::Plain(SocketAddr::new(address, SSH_PORT)),
    };
    let member = match holder.filter(|holder| *holder != config.own.address.to_string()) {
        None => None,
        Some(holder) => Some(Member {
            host: holder.parse().map_err(anyhow::Error::msg)?,
            key: fleet::channel_key(tx)?.context("the members have no key yet; try again")?,
        }),
    };
    Ok(Way {
        branch_id: subject.id,
        branch: subject.name,
        server: record.login,
        replaced_at: subject.replaced_at,
        source: config.management_address,
        member,
        last_leg,
    })
}

fn enrolled(tx: &Tx, id: BranchId) -> anyhow::Result<Branch> {
    match branches::load(tx, &[id])?.pop().map(|row| row.into_enrolled()).transpose()? {
        Some(Enrolled::Live(branch)) => Ok(branch),
        Some(Enrolled::Revoked(_)) | None => bail!(Error::conflict("its hub was revoked")),
    }
}

#[test]
fn a_login_waits_out_the_tunnel_of_a_slow_check_in() {
    let start = vsup_host::sys::clock::wall();
    let at = |seconds| start + Duration::from_secs(seconds);
    assert!(may_be_closing(at(100), at(115)), "a slow box is still closing it");
    assert!(!may_be_closing(at(100), at(121)), "it has outlasted a drill and a check-in");
    assert!(!may_be_closing(at(100), at(99)), "its member's clock is ahead");
}
