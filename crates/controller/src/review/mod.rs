//! Periodically reviews the fleet for branches that are silent, cut off or locked out, and raises
//! their alarms. If controllers share a database, only one of them runs the review.

mod chores;

use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use vsup_host::store::locked;
use vsup_model::alarm::Alarm;
use vsup_model::time::Now;
use vsup_policy::context::Context;

use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::link::Standing;
use crate::policy::ledger::Ledger;
use crate::policy::many_silent;
use crate::policy::presence::{Finding, MANY_BRANCHES, Presence, may_be_many};
use crate::policy::pulses::Pulses;
use crate::policy::record::INTERVALS;
use crate::responder::{Gateway, RESPONDER};
use crate::store::branches::BranchRow;
use crate::store::sql::{Database, Tx};
use crate::store::{branches, ledgers, members};
use crate::udp_port::Others;
use crate::{blocking, now};

const HANDED_OVER: &str = "presence";
const HANDED_OVER_PULSES: &str = "pulses";
/// After a review that took longer than its period, the reviewer rests so many times as long.
const REST: u32 = 2;

pub struct Reviewer {
    config: Arc<ControllerConfig>,
    presence: Arc<Mutex<Presence>>,
    pulses: Arc<Mutex<Pulses>>,
}

/// The result of one review of the fleet for silent branches.
#[derive(Default)]
pub struct Reviewed {
    /// The branches that this controller has not heard from in time. The other controllers are
    /// asked whether they have heard from them.
    pub missed: Vec<BranchId>,
    pub has_changed: bool,
}

/// One review of the whole fleet.
pub struct Review<'a> {
    pub config: &'a ControllerConfig,
    pub presence: &'a mut Presence,
    pub pulses: &'a Mutex<Pulses>,
    /// The addresses of the running controllers. Only a tunnel to one of them counts as open.
    pub running: &'a [String],
    pub now: Now,
}

impl Reviewer {
    /// Starts the periodic review. After a reload, resumes the timers that measure each branch's
    /// silence, which [`Self::hand_over`] has saved. Otherwise, starts those timers from zero.
    pub fn start(gateway: &Rc<Gateway>, others: Others) -> Self {
        let config = gateway.config.clone();
        let take = |name| {
            let path = config.dirs.run.join(name);
            std::fs::read(&path).and_then(|bytes| std::fs::remove_file(&path).map(|()| bytes)).ok()
        };
        let mut presence = Presence::new(now().at, &config);
        if let Some(earlier) = take(HANDED_OVER).and_then(|json| serde_json::from_slice(&json).ok())
        {
            presence = presence.after(earlier);
        }
        let pulses = gateway.link.pulses.clone();
        locked(&pulses).hear_bytes(&take(HANDED_OVER_PULSES).unwrap_or_default());
        let presence = Arc::new(Mutex::new(presence));
        tokio::task::spawn_local(chores::run(gateway.clone(), others.gossip()));
        tokio::task::spawn_local(review_for_ever(gateway.clone(), presence.clone(), others));
        Self { config, presence, pulses }
    }

    /// Saves the silence timers for the process that a reload starts. Otherwise frequent reloads
    /// would keep a silent branch from being noticed.
    pub async fn hand_over(&self) {
        let presence = self.presence.clone();
        let pulses = locked(&self.pulses).to_bytes();
        let run_dir = self.config.dirs.run.clone();
        let write = move || {
            std::fs::write(run_dir.join(HANDED_OVER_PULSES), pulses)?;
            Ok(std::fs::write(run_dir.join(HANDED_OVER), serde_json::to_vec(&*locked(&presence))?)?)
        };
        if let Err(error) = vsup_host::store::off_loop(write).await {
            tracing::warn!("silence will be timed anew: {error:#}");
        }
    }
}

async fn review_for_ever(gateway: Rc<Gateway>, presence: Arc<Mutex<Presence>>, others: Others) {
    let link = &gateway.link;
    let period = locked(&presence).period();
    let mut last_epoch = None;
    let mut knows_who_beats = false;
    loop {
        tokio::time::sleep(period).await;
        let standing = link.settled_standing().await;
        let judges = judges(&gateway, &standing);
        // When the controller has just switched to a new local copy of the store, that copy lacks
        // the latest routine check-ins. Healthy branches would seem silent, so the timers restart.
        let has_switched = last_epoch.replace(standing.epoch) != Some(standing.epoch);
        let has_new_copy = has_switched && standing.is_alone();
        knows_who_beats &= judges && !has_switched;
        if !judges || has_new_copy || !is_listening(&gateway) {
            locked(&presence).restart_silence_timers(now().at);
            continue;
        }
        if !others.are_all_heard() {
            locked(&presence).restart_beat_timers(now().at);
        }
        let store = link.store.clone();
        let pulses = link.pulses.clone();
        let reviewing = presence.clone();
        let is_first = !std::mem::replace(&mut knows_who_beats, true);
        let began = Instant::now();
        let reviewed = blocking(move || {
            let presence = &mut *locked(&reviewing);
            let running = &standing.running;
            let review =
                Review { config: &store.config, presence, pulses: &pulses, running, now: now() };
            let reviewed = standing.source().and_then(|source| {
                if is_first { review.run_first(source) } else { review.run(source) }
            });
            presence.end(now());
            reviewed
        });
        match reviewed.await {
            Ok(Reviewed { missed, has_changed }) => {
                if has_changed {
                    link.log_and_deliver().await;
                }
                others.ask(missed);
            }
            Err(error) => {
                knows_who_beats = false;
                link.report(&error);
            }
        }
        if began.elapsed() > period.max(Duration::from_secs(1)) && !is_first {
            tokio::time::sleep(began.elapsed() * REST).await;
            locked(&presence).end(now());
        }
    }
}

/// Only the fleet's leader decides that a branch is silent, since it sees every controller's
/// check-ins in the database. A standalone controller gets all the check-ins itself, so it may
/// decide even while it runs on its local copy.
fn judges(gateway: &Gateway, standing: &Standing) -> bool {
    standing.leads || (standing.is_alone() && gateway.config.database.is_none())
}

fn is_listening(gateway: &Gateway) -> bool {
    gateway.warnings.first_on(|topic| topic == RESPONDER).is_none()
}

impl Review<'_> {
    /// Like [`Self::run`], for a controller that has just begun to judge, and may not have heard of
    /// every branch that should beat.
    pub fn run_first(self, database: &Database) -> Result<Reviewed> {
        let expect = |page: Vec<ledgers::Beating>| {
            let mut pulses = locked(self.pulses);
            for row in page {
                let every = Duration::from_secs(row.heartbeat_seconds);
                pulses.expect(row.branch_id, self.now.at, every);
            }
        };
        locked(self.pulses).begin_expecting();
        database.read(|tx| ledgers::for_each_beating(tx, expect))?;
        locked(self.pulses).end_expecting();
        self.run(database)
    }

    /// Examines the branches in a transaction that only reads, so that no alarm waits for a large
    /// review. Those that need a change are then examined again, in a transaction that writes.
    pub fn run(mut self, database: &Database) -> Result<Reviewed> {
        // One group alarm is raised when many branches are silent at once. With a shared database,
        // one controller may have to clear the alarm that another raised, so all use the same name.
        let owner = if self.config.database.is_some() { "the fleet" } else { &*self.config.own.id };
        let many = BranchRow::unenrolled(None, &format!("{MANY_BRANCHES}{owner}"));
        let many_id = many.id;
        let recent = self.presence.begin(self.now);
        let mut findings = Vec::new();
        let mut changing = Vec::new();
        let (checking_in, group) = database.read(|tx| {
            let mut ids = ledgers::to_review(tx, recent)?;
            if !self.presence.has_just_begun(self.now.at) {
                // One missed beat matters only as a reason to ask the peers.
                let missed = if self.config.peers.is_empty() { INTERVALS - 1 } else { 1 };
                ids.extend(locked(self.pulses).overdue(self.now.at, missed));
            }
            ids.sort();
            ids.dedup();
            for page in ids.chunks(ledgers::PAGE) {
                for (ledger, finding) in self.examine(tx, page)? {
                    if !finding.has_heartbeat {
                        locked(self.pulses).excuse(ledger.subject.id, self.now.at);
                    }
                    changing.extend(
                        (ledger.has_changed() || finding.silence.is_some() || finding.is_due())
                            .then_some(ledger.subject.id),
                    );
                    findings.push((ledger.subject.id, finding));
                }
            }
            let group = ledgers::load(tx, &[many_id])?.pop();
            let needs_count = may_be_many(findings.iter().map(|(_, finding)| finding));
            Ok((if needs_count { ledgers::count_checking_in(tx)? } else { 0 }, group))
        })?;
        let was_raised =
            group.as_ref().is_some_and(|group| group.record.raised(Alarm::Silent).is_some());
        let all = findings.iter().map(|(_, finding)| finding);
        let conclusion = self.presence.conclude(self.now.at, all, checking_in, was_raised);
        let ids_where = |holds: fn(&Finding) -> bool| {
            findings.iter().filter(move |(_, finding)| holds(finding)).map(|(id, _)| *id)
        };
        if conclusion.ends_many {
            changing.extend(ids_where(|finding| finding.is_withheld));
        }
        changing.sort();
        changing.dedup();

        let changes_many = group.map_or(conclusion.reason_for_many.is_some(), |mut group| {
            self.decide(|cx| many_silent::follow(cx, &mut group, &conclusion));
            group.has_changed()
        });
        if changes_many {
            database.write(|tx| {
                if ledgers::load(tx, &[many_id])?.is_empty() {
                    branches::save(tx, vec![many])?;
                }
                let mut group = ledgers::load(tx, &[many_id])?;
                for ledger in &mut group {
                    self.decide(|cx| many_silent::follow(cx, ledger, &conclusion));
                }
                ledgers::save(tx, self.config, group)
            })?;
        }
        for page in changing.chunks(ledgers::PAGE) {
            database.write(|tx| {
                let mut examined = Vec::new();
                for (mut ledger, finding) in self.examine(tx, page)? {
                    let is_withheld = conclusion.are_together && !finding.is_muted;
                    if let Some(why) = finding.silence {
                        self.note_silence(tx, &mut ledger)?;
                        self.decide(|cx| ledger.raise(cx, Alarm::Silent, why, is_withheld));
                    }
                    if finding.has_outlasted_mute {
                        ledger.send_outlasting(self.now.wall, Alarm::Silent, is_withheld);
                    }
                    if conclusion.ends_many && !finding.is_muted {
                        ledger.release(self.now.wall, Alarm::Silent);
                    }
                    examined.push(ledger);
                }
                ledgers::save(tx, self.config, examined)
            })?;
        }
        let missed = ids_where(|finding| finding.is_missed).collect();
        Ok(Reviewed { missed, has_changed: changes_many || !changing.is_empty() })
    }

    fn examine(&mut self, tx: &Tx, ids: &[BranchId]) -> Result<Vec<(Ledger, Finding)>> {
        let tunnels = members::tunnels(tx, self.running, ids.iter().copied())?;
        let mut rng = fastrand::Rng::new();
        let cx = &mut Context::new(self.now, &mut rng);
        let examine = |mut ledger: Ledger| {
            let is_connected = tunnels.contains_key(&ledger.subject.id);
            let pulse = locked(self.pulses).get(ledger.subject.id);
            let finding = self.presence.examine(cx, &mut ledger, is_connected, pulse);
            (ledger, finding)
        };
        Ok(ledgers::load(tx, ids)?.into_iter().map(examine).collect())
    }

    /// Stores the time of a silent branch's last beat. If it is a hub, forgets its verdicts on its
    /// branches, which it gives again when it is back.
    fn note_silence(&self, tx: &Tx, ledger: &mut Ledger) -> Result<()> {
        let pulse = locked(self.pulses).get(ledger.subject.id).filter(|pulse| pulse.is_beat());
        let last_beat = pulse.map(|pulse| self.now.wall.minus(self.now.at.since(pulse.at)));
        ledger.record.last_seen = ledger.record.last_seen.max(last_beat);
        let relayed = branches::ids(tx, "hub_id = $1", ledger.subject.id)?;
        ledgers::change(tx, self.config, &relayed, |_, ledger| ledger.record.check_in = None)
            .map(drop)
    }

    fn decide(&self, policy: impl FnOnce(&mut Context)) {
        policy(&mut Context::new(self.now, &mut fastrand::Rng::new()));
    }
}
