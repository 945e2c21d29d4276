//! A hub's beats and check-ins. A hub checks in through the tunnel that it has, and tries an offered
//! snapshot by opening that tunnel anew.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use vsup_model::alarm::Alarm;
use vsup_model::check_in::{Answer, CheckIn, HealthReport};
use vsup_model::endpoint::Subnet;
use vsup_model::journal::Kind;
use vsup_model::login::LoginState;
use vsup_model::offer::{HeldSnapshot, Offer, OfferTag};
use vsup_model::snapshot::{Controller, ControllerKey, Snapshot};
use vsup_model::time::{Interval, Moment};

use super::{Action, Upstream};
use crate::beats::{Fetched, Situation};
use crate::rounds::AttemptId;

type Context<'a> = crate::context::Context<'a, Action>;

const RETRY_AFTER: Duration = Duration::from_secs(10);
/// A trial closes the hub's tunnel, so a snapshot that has failed one waits so long for the next.
const BETWEEN_TRIALS: Duration = Duration::from_secs(600);
/// The longest interval that a hub keeps, so that a mistaken `check_in` can be corrected.
const LONGEST: Interval = Interval(Duration::from_secs(4 * 3600));

#[derive(Default)]
pub struct CheckIns {
    pub due: Moment,
    /// The tunnel through which an answer is awaited.
    asking: Option<AttemptId>,
    update: Update,
    update_problem: Option<String>,
    /// The last snapshot that has failed its trial, and when it may be tried again.
    rejected: Option<(Arc<Snapshot>, Moment)>,
    held_offer: Option<OfferTag>,
    summons: Option<u64>,
}

#[derive(Default)]
enum Update {
    #[default]
    None,
    /// An offer has come while someone may be logged in through the tunnel.
    Waiting,
    /// The controllers that have yet to be tried with the snapshot, the present one first.
    OnTrial(Arc<Snapshot>, VecDeque<ControllerKey>),
    Storing(Arc<Snapshot>),
}

impl CheckIns {
    pub fn controller_on_trial(&self) -> Option<&ControllerKey> {
        match &self.update {
            Update::OnTrial(_, controllers) => controllers.front(),
            Update::None | Update::Waiting | Update::Storing(_) => None,
        }
    }
}

/// Leaves out the controllers that a hub with these management networks cannot use.
pub fn for_hub(mut snapshot: Snapshot, own: &[Subnet]) -> Result<Snapshot, &'static str> {
    let clashes = |controller: &Controller| {
        let overlaps =
            |one: &Subnet, other: &Subnet| one.0.contains(&other.0) || other.0.contains(&one.0);
        controller.subnets.iter().any(|subnet| own.iter().any(|own| overlaps(own, subnet)))
    };
    if snapshot.controllers.first().is_some_and(clashes) {
        return Err("its subnets overlap this hub's management addresses; give the hub its own");
    }
    snapshot
        .controllers
        .retain(|controller| controller.alarm_url.is_some() && !clashes(controller));
    if snapshot.controllers.is_empty() {
        return Err("its controller has no alarm_url");
    }
    Ok(snapshot)
}

impl Upstream {
    /// The longest time from one check-in to the next, if the hub checks in.
    pub fn interval(&self) -> Option<Interval> {
        Some(self.snapshot.as_ref()?.1.check_in?.min(LONGEST))
    }

    pub(super) fn beat(&mut self, cx: &mut Context) {
        let now = cx.now;
        let is_cut_off = cx.now > self.check_ins.due + super::ONE_WAY_AFTER;
        let situation = || Situation {
            is_healthy: self.is_healthy,
            is_check_in_due: self.check_ins.due <= now,
            failing_step: self.rounds.round_failure().filter(|_| is_cut_off).map(|it| it.step),
            has_own_routes: false,
            summons: self.check_ins.summons,
            budgets: Default::default(),
        };
        if let Some(order) = self.beats.settle(cx, self.snapshot.as_ref(), situation) {
            cx.act(Action::Beat(order.into()));
        }
    }

    pub(super) fn check_in(&mut self, cx: &mut Context) {
        let Some(interval) = self.interval() else { return };
        let tunnel = self.rounds.up().map(|tunnel| tunnel.id);
        if self.check_ins.asking.take_if(|asking| Some(*asking) != tunnel).is_some() {
            self.check_in_failed(cx, "the tunnel was lost".into());
        }
        let is_trial = self.check_ins.controller_on_trial().is_some();
        let Some(tunnel) = self.rounds.up().map(|tunnel| tunnel.id) else {
            match self.rounds.round_failure() {
                Some(failure) if is_trial => self.check_in_failed(cx, failure.cause),
                Some(_) => {}
                // The time without a tunnel is counted from `due`.
                None => self.check_ins.due = self.check_ins.due.min(cx.now),
            }
            return;
        };
        if matches!(self.check_ins.update, Update::Waiting) && !self.relays_a_rescue() {
            self.check_ins.update = Update::None;
            self.check_ins.due = cx.now;
        }
        if self.check_ins.asking.is_some() || matches!(self.check_ins.update, Update::Storing(_)) {
            return;
        }
        if !is_trial {
            if !self.beats.allows_check_in(cx, self.check_ins.due, interval) {
                return;
            }
            self.beats.check_in_began();
            let wait = self.beats.check_in_interval(interval).0;
            self.check_ins.due = cx.now + wait.mul_f64(0.8 + 0.2 * cx.rng.f64());
        }
        self.check_ins.asking = Some(tunnel);
        cx.act(Action::CheckIn(tunnel, self.report(interval, is_trial).into()));
    }

    pub(super) fn answered(
        &mut self,
        cx: &mut Context,
        id: AttemptId,
        answer: Result<Answer, String>,
    ) {
        if self.check_ins.asking.take_if(|asking| *asking == id).is_none() {
            return;
        }
        let answer = match answer {
            Ok(answer) => answer,
            Err(why) => return self.check_in_failed(cx, why),
        };
        if let Update::OnTrial(snapshot, controllers) = &mut self.check_ins.update {
            controllers.pop_front();
            if !controllers.is_empty() && has_new_key(&self.snapshot, snapshot) {
                return self.reconnect(cx);
            }
            cx.act(Action::Store(snapshot.clone()));
            self.check_ins.update = Update::Storing(snapshot.clone());
            return;
        }
        // A hub's tunnel is always open, so it only has to say that it has heard the summons.
        if let Some(summons) = answer.summons.filter(|new| Some(new.id) != self.check_ins.summons) {
            self.check_ins.summons = Some(summons.id);
            self.check_ins.due = cx.now;
        }
        let fetched = Fetched { offer: answer.fetched, summons: self.check_ins.summons };
        self.beats.check_in_passed(cx.now, fetched);
        if let Some(offer) = answer.snapshot {
            let problem = self.take_offer(cx, offer).err();
            if problem.is_some() || self.check_ins.rejected.is_none() {
                self.note_update(cx, problem.map(String::from));
            }
        }
    }

    pub(super) fn stored(&mut self, cx: &mut Context, outcome: Result<(), String>) {
        if let Err(why) = outcome {
            return self.end_trial(cx, why);
        }
        let Update::Storing(snapshot) = std::mem::take(&mut self.check_ins.update) else { return };
        self.snapshot = self.snapshot.take().map(|(name, _)| (name, snapshot));
        cx.record(Kind::Drill, "kept the snapshot that the main controller offered");
        self.note_update(cx, None);
        // The main controller ends an old key once it hears that the new one is stored.
        self.check_ins.due = cx.now;
    }

    fn check_in_failed(&mut self, cx: &mut Context, why: String) {
        let Update::OnTrial(snapshot, controllers) = &mut self.check_ins.update else {
            self.beats.check_in_failed(cx.now, None);
            self.check_ins.due = self.check_ins.due.min(cx.now + RETRY_AFTER);
            return;
        };
        controllers.pop_front();
        if controllers.is_empty() || has_new_key(&self.snapshot, snapshot) {
            return self.end_trial(cx, why);
        }
        self.reconnect(cx);
    }

    fn take_offer(
        &mut self,
        cx: &mut Context,
        offer: serde_json::Value,
    ) -> Result<(), &'static str> {
        let Some((name, base)) = self.snapshot.clone() else { return Ok(()) };
        self.check_ins.held_offer = None;
        // The parser's error may quote a key.
        let offer: Offer =
            serde_json::from_value(offer).map_err(|_| "this release cannot read it")?;
        let tag = offer.tag;
        let offered = for_hub(base.with_offered_tunnel(offer, None)?, &self.own_networks)?;
        if offered == *base {
            self.check_ins.held_offer = tag;
            self.check_ins.rejected = None;
            return Ok(());
        }
        // The end of a failed trial opens a tunnel, whose check-in brings the same offer.
        if let Some((rejected, until)) = &self.check_ins.rejected
            && **rejected == offered
            && cx.now < *until
        {
            self.beats.offer_failed(cx.now);
            return Ok(());
        }
        self.check_ins.rejected = None;
        if self.relays_a_rescue() {
            self.check_ins.update = Update::Waiting;
            return Err("it is tried once no branch of the hub is in maintenance");
        }
        let offered = Arc::new(offered);
        self.rounds.set_snapshots(cx.now, &[(name, offered.clone())]);
        let mut controllers = VecDeque::from(self.rounds.controllers());
        // A trial of a new key ends at the controller that has offered it, which then hears of it.
        let offering = self.controller().filter(|_| has_new_key(&self.snapshot, &offered));
        controllers.make_contiguous().sort_by_key(|key| Some(key) == offering.as_ref());
        self.check_ins.update = Update::OnTrial(offered, controllers);
        self.reconnect(cx);
        Ok(())
    }

    /// Goes back to the stored snapshot.
    fn end_trial(&mut self, cx: &mut Context, why: String) {
        if let Update::OnTrial(snapshot, _) | Update::Storing(snapshot) =
            std::mem::take(&mut self.check_ins.update)
        {
            self.check_ins.rejected = Some((snapshot, cx.now + BETWEEN_TRIALS));
        }
        self.note_update(cx, Some(why));
        self.rounds.set_snapshots(cx.now, self.snapshot.as_slice());
        self.reconnect(cx);
    }

    fn reconnect(&mut self, cx: &mut Context) {
        self.rounds.give_way(cx);
        self.rounds.forget_failures();
        self.rounds.restart_round(cx.now);
    }

    fn note_update(&mut self, cx: &mut Context, problem: Option<String>) {
        if let (None, Some(why)) = (&self.check_ins.update_problem, &problem) {
            cx.record(Kind::Drill, format!("the offered snapshot was not kept: {why}"));
        }
        self.check_ins.update_problem = problem;
    }

    fn relays_a_rescue(&self) -> bool {
        self.raised
            .iter()
            .any(|((.., alarm), clear)| *alarm == Alarm::Maintenance && clear.is_none())
    }

    fn report(&self, interval: Interval, is_trial: bool) -> CheckIn {
        let snapshot = self.snapshot.as_ref().map(|(_, snapshot)| &**snapshot);
        let report = HealthReport {
            problem: Some("a hub has no rescue login".into()),
            update_problem: self.check_ins.update_problem.clone(),
            snapshot: snapshot.map(HeldSnapshot::without_login),
            heartbeat: self.beats.promise(self.beats.check_in_interval(interval)),
            heartbeat_problem: self.beats.problem(),
            ..HealthReport::bare(vsup_model::VERSION.into(), interval, LoginState::Unproven)
        };
        CheckIn {
            report,
            login: None,
            failed_drill: None,
            alarms: Vec::new(),
            epoch: String::new(),
            seq: 0,
            summons: self.check_ins.summons,
            stored_id: snapshot.map(|snapshot| snapshot.id.clone()),
            is_trial,
            next_key: None,
            boot: None,
            held_offer: self.check_ins.held_offer,
        }
    }
}

/// Whether every controller must accept `offered`, because the stored key is to be withdrawn.
fn has_new_key<Name>(stored: &Option<(Name, Arc<Snapshot>)>, offered: &Snapshot) -> bool {
    stored.as_ref().is_some_and(|(_, stored)| !stored.has_key_of(offered))
}
