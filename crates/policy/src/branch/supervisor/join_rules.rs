//! Gets a box from a shared image its own snapshot: asks with the join snapshot, waits to be
//! admitted, proves the new snapshot by a drill, and only then stores it.
//!
//! Joining has its own [`Rounds`], so no alarm and no check-in ever takes a join tunnel for the
//! branch's. The two share one initiator, and only one of them uses it at a time.

use std::sync::Arc;
use std::time::Duration;

use vsup_model::config::LoginKeys;
use vsup_model::join::{Answer, Application, BoxKey, Hardware, JoinStatus};
use vsup_model::journal::Kind;
use vsup_model::login::Login;
use vsup_model::name::{Label, SnapshotName};
use vsup_model::offer::Offer;
use vsup_model::route::{Step, StepError};
use vsup_model::snapshot::{ControllerKey, Origin, Snapshot};
use vsup_model::time::{Interval, Moment};

use super::Supervisor;
use crate::branch::alarms::Alarms;
use crate::branch::call::{Call, Progress};
use crate::branch::services::Owners;
use crate::branch::{Action, Boot, Context, JoinEvent};
use crate::rounds::{Access, AttemptId, Rounds, Want};

/// The ids of joining's attempts start here, far above those of the branch's own.
const FIRST_ATTEMPT: AttemptId = AttemptId(1 << 48);
/// A waiting box asks again after a tenth of the time that it has waited, within these limits.
const ASK_AGAIN_SOONEST: Duration = Duration::from_secs(1);
const ASK_AGAIN_LATEST: Duration = Duration::from_secs(30);
const AFTER_REFUSAL: Duration = Duration::from_secs(300);
/// The longest that joining keeps a box from calling with its own snapshot, and the least time
/// between two such turns.
const TURN: Duration = Duration::from_secs(30);
const SHUT_OUT_FOR: Duration = Duration::from_secs(3600);
const FIRST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Joining {
    pub rounds: Rounds,
    /// `None` until the hardware has been looked at.
    hardware: Option<Result<Hardware, String>>,
    key: Option<BoxKey>,
    stage: Stage,
    /// The latest answer or setback, in words.
    news: Option<String>,
    setbacks: u32,
    /// Set while the controller does not take the join key. A moved disk then calls as before.
    shut_out_until: Option<Moment>,
    /// Set while a box whose own key is refused may ask to join, even in a rescue.
    turn_until: Option<Moment>,
    next_turn: Moment,
}

#[derive(Debug)]
enum Stage {
    Idle,
    Pausing {
        until: Moment,
    },
    LoadingKey,
    /// `awaited` is the tunnel through which a question is under way.
    Asking {
        since: Moment,
        next: Moment,
        awaited: Option<AttemptId>,
    },
    Drilling {
        snapshot: Arc<Snapshot>,
        call: Call,
    },
    Storing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need<'a> {
    None,
    /// The box has joined, and is yet to learn whether it is still the same hardware.
    Unknown,
    /// The box has only a join snapshot.
    New,
    /// The disk holds this branch's snapshot, which was made for other hardware.
    Moved(&'a Label),
    /// The controller refuses the box's own key, as after a restore from before the box joined.
    LockedOut,
}

impl Default for Joining {
    fn default() -> Self {
        Self {
            rounds: Rounds::numbered_from(FIRST_ATTEMPT),
            hardware: None,
            key: None,
            stage: Stage::Idle,
            news: None,
            setbacks: 0,
            shut_out_until: None,
            next_turn: Moment(0),
            turn_until: None,
        }
    }
}

impl Joining {
    pub fn owns(id: AttemptId) -> bool {
        id.0 >= FIRST_ATTEMPT.0
    }

    pub fn call(&mut self) -> Option<&mut Call> {
        let Stage::Drilling { call, .. } = &mut self.stage else { return None };
        Some(call)
    }

    fn end_turn(&mut self, now: Moment) {
        if self.turn_until.take().is_some() {
            self.next_turn = now + TURN;
        }
    }

    fn note(&mut self, cx: &mut Context, news: String) {
        if self.news.as_ref() != Some(&news) {
            cx.record(Kind::Mode, format!("to join, this box waits for {news}"));
        }
        self.news = Some(news);
    }

    fn pause_after(&mut self, cx: &mut Context, setback: String) {
        self.note(cx, setback);
        let pause = crate::backoff::wait(FIRST_PAUSE, self.setbacks, AFTER_REFUSAL, cx.rng);
        self.setbacks = self.setbacks.saturating_add(1);
        self.stage = Stage::Pausing { until: cx.now + pause };
    }
}

impl Supervisor {
    pub(super) fn need_to_join(&self) -> Need<'_> {
        if self.prerequisites.join_snapshot.is_none() {
            return Need::None;
        }
        let Some((_, own)) = self.prerequisites.snapshots.first() else { return Need::New };
        match (&own.origin, &self.joining.hardware) {
            (Origin::Joined(_), None) => Need::Unknown,
            (Origin::Joined(then), Some(Ok(now)))
                if !then.is_same_box(now) && self.joining.shut_out_until.is_none() =>
            {
                Need::Moved(&own.branch)
            }
            (Origin::Joined(_), Some(Ok(_))) if self.joining.turn_until.is_some() => {
                Need::LockedOut
            }
            _ => Need::None,
        }
    }

    /// The key for the next rotation. A moved disk offers none, or it would end the original's key.
    pub(super) fn next_key(&self) -> Option<&BoxKey> {
        let (_, own) = self.prerequisites.snapshots.first()?;
        let is_moved = match (&own.origin, &self.joining.hardware) {
            (Origin::Joined(then), Some(Ok(now))) => !then.is_same_box(now),
            _ => false,
        };
        self.prerequisites.next_key.as_ref().filter(|_| !is_moved)
    }

    /// Why no drill can be run, while the stored snapshot may be in use on another box.
    pub(super) fn why_moved_disk_keeps_quiet(&self) -> Option<StepError> {
        let Need::Moved(branch) = self.need_to_join() else { return None };
        let why = format!("this disk has come from {branch}'s box, and waits to be approved");
        Some(Step::Snapshot.failed(why))
    }

    /// The login of the snapshot that is being drilled.
    pub(super) fn login_on_trial(&self) -> Option<&Login> {
        self.login_keys
            .of(&self.joining.rounds.up()?.route.snapshot)
            .filter(|_| matches!(self.joining.stage, Stage::Drilling { .. }))
    }

    pub(super) fn join_status(&self) -> Option<JoinStatus> {
        let is_knocking = self.joining.next_turn > Moment(0) && self.joining.news.is_some();
        if matches!(self.need_to_join(), Need::None | Need::Unknown) && !is_knocking {
            return None;
        }
        let joining = &self.joining;
        let application = self.application();
        let waiting_for = match (&joining.hardware, joining.rounds.error(), &joining.news) {
            (Some(Err(why)), ..) => format!("its serial: {why}"),
            (_, Some(error), _) => format!("a tunnel: {error}"),
            (_, None, Some(news)) => news.clone(),
            (_, None, None) => "the controller's answer".into(),
        };
        Some(JoinStatus {
            waiting_for,
            chassis_id: application.as_ref().and_then(Application::chassis_id),
            fingerprint: application.as_ref().map(|application| application.key.fingerprint()),
            disk_of: application.and_then(|application| application.disk_of),
        })
    }

    pub(super) fn take_join_event(&mut self, cx: &mut Context, event: JoinEvent) {
        let joining = &mut self.joining;
        match (event, &joining.stage) {
            (JoinEvent::Identified(Err(_)), _) if matches!(joining.hardware, Some(Ok(_))) => {}
            (JoinEvent::Identified(hardware), _) => {
                // The key belongs to the hardware that it was loaded for.
                if joining.hardware.as_ref() != Some(&hardware) && joining.call().is_none() {
                    joining.key = None;
                    joining.stage = Stage::Idle;
                }
                joining.hardware = Some(hardware);
            }
            (JoinEvent::KeyLoaded(Ok(key)), Stage::LoadingKey) => {
                joining.key = Some(key);
                joining.stage = Stage::Idle;
            }
            (JoinEvent::KeyLoaded(Err(why)), Stage::LoadingKey) => {
                joining.pause_after(cx, format!("a disk on which to keep its key: {why}"));
            }
            (JoinEvent::Answered(id, answer), &Stage::Asking { since, awaited, .. })
                if awaited == Some(id) =>
            {
                self.take_answer(cx, since, answer);
            }
            (JoinEvent::Stored(Ok(())), _) => {
                cx.record(Kind::Mode, "joined the fleet");
                joining.stage = Stage::Idle;
                joining.key = None;
                joining.news = None;
                joining.end_turn(cx.now);
                self.state.drills.last = None;
                self.state.check_ins.due = Some(cx.now);
            }
            (JoinEvent::Stored(Err(why)), _) => {
                joining.pause_after(cx, format!("a disk on which to keep its snapshot: {why}"));
            }
            (JoinEvent::KeyLoaded(_) | JoinEvent::Answered(..), _) => {}
        }
    }

    /// Gives joining a turn if the controller refuses the key of a box that has joined. An approval
    /// or a restore may have ended that key, and only joining brings another.
    pub(super) fn share_initiator(&mut self, cx: &mut Context) {
        let is_locked_out = self.is_locked_out();
        let joining = &mut self.joining;
        joining.shut_out_until.take_if(|end| cx.reached(*end));
        if joining.turn_until.is_some_and(|end| cx.reached(end)) {
            joining.end_turn(cx.now);
        }
        if self.rounds.is_up() {
            joining.news = None;
        }
        if is_locked_out && joining.turn_until.is_none() && cx.reached(joining.next_turn) {
            joining.turn_until = Some(cx.now + TURN);
            joining.shut_out_until = None;
            joining.stage = Stage::Idle;
        }
    }

    /// Whether a box that has joined is refused where it has joined. A peer's refusal does not
    /// count, since a peer learns of the box only with the next export.
    fn is_locked_out(&self) -> bool {
        let own = self.prerequisites.snapshots.first().filter(|(_, own)| own.has_joined());
        let Some(((_, own), (_, image))) = own.zip(self.prerequisites.join_snapshot.as_ref())
        else {
            return false;
        };
        let admits = |key: ControllerKey| image.controllers.iter().any(|it| it.key() == key);
        // After a change of address, the image no longer tells which controllers are peers.
        let can_tell = own.controllers.iter().any(|controller| admits(controller.key()));
        self.rounds.round_failure().is_some_and(|error| error.step == Step::Authentication)
            && (!can_tell || self.rounds.refusing_controllers().any(admits))
    }

    /// Whether the branch's own tunnel must leave the initiator to joining.
    pub(super) fn yields_to_joining(&self) -> bool {
        self.joining.rounds.access().is_some() || self.is_join_due()
    }

    pub(super) fn is_join_due(&self) -> bool {
        match self.need_to_join() {
            Need::New | Need::LockedOut => true,
            // A rescue with the snapshot that the disk has comes first.
            Need::Moved(_) => {
                let is_in_use = self.state.maintenance.is_on() || self.rounds.is_up();
                !is_in_use || self.joining.turn_until.is_some()
            }
            Need::None | Need::Unknown => false,
        }
    }

    pub(super) fn join(&mut self, cx: &mut Context, owners: Owners) {
        let is_free = self.rounds.access().is_none() && self.boot != Boot::Waiting;
        let wanted = if self.is_join_due() && is_free { self.advance_join(cx) } else { None };
        // In maintenance, joining gets the turns on the WAN that a rescue would.
        let access = match owners {
            _ if self.state.maintenance.is_on() && wanted.is_some() => self.turn.access(cx, owners),
            Owners::None | Owners::Down { due: false, .. } => Some(Access::Wans),
            Owners::Down { .. } | Owners::Busy | Owners::Ready { .. } => Some(Access::HostRoutes),
        };
        let Some((wanted, access)) = wanted.zip(access) else {
            if matches!(self.joining.stage, Stage::Asking { .. } | Stage::Drilling { .. }) {
                self.joining.stage = Stage::Idle;
            }
            return self.joining.rounds.close(cx);
        };
        let want = Want { any_port: self.any_port, ..Want::any(access) };
        let rounds = &mut self.joining.rounds;
        let is_outdated = rounds.up().is_some_and(|tunnel| tunnel.route.snapshot != wanted.1);
        rounds.set_snapshots(cx.now, &[wanted]);
        // Go straight on to the next tunnel, so that the WAN stays set up.
        if is_outdated {
            rounds.give_way(cx);
        }
        rounds.settle(cx, Some(&want));
    }

    /// Takes the next step. Returns the snapshot with which a tunnel is now wanted.
    fn advance_join(&mut self, cx: &mut Context) -> Option<(SnapshotName, Arc<Snapshot>)> {
        let join_snapshot = self.prerequisites.join_snapshot.clone()?;
        let hardware = self.joining.hardware.clone()?.ok()?;
        let application = self.application();
        let joining = &mut self.joining;
        if matches!(joining.stage, Stage::Pausing { until } if cx.reached(until)) {
            joining.stage = Stage::Idle;
        }
        if matches!(joining.stage, Stage::Idle) {
            joining.rounds.restart_round(cx.now);
            joining.stage = Stage::Asking { since: cx.now, next: cx.now, awaited: None };
            if joining.key.is_none() {
                cx.act(Action::LoadJoinKey(hardware));
                joining.stage = Stage::LoadingKey;
            }
        }
        match &mut joining.stage {
            Stage::Asking { next, awaited, .. } => {
                let failure = joining.rounds.round_failure();
                if failure.is_some_and(|error| error.step == Step::Authentication) {
                    joining.shut_out_until = Some(cx.now + SHUT_OUT_FOR);
                    joining.end_turn(cx.now);
                    return Some(join_snapshot);
                }
                let tunnel = joining.rounds.up().filter(|up| up.route.snapshot == join_snapshot.1);
                if let Some(tunnel) = tunnel.filter(|tunnel| *awaited != Some(tunnel.id))
                    && cx.reached(*next)
                {
                    *awaited = Some(tunnel.id);
                    cx.act(Action::AskToJoin(tunnel.id, joining.key.as_ref()?.sign(&application?)));
                }
                Some(join_snapshot)
            }
            Stage::Drilling { .. } => self.advance_drill(cx),
            Stage::Idle | Stage::Pausing { .. } | Stage::LoadingKey | Stage::Storing => None,
        }
    }

    fn take_answer(&mut self, cx: &mut Context, since: Moment, answer: Result<Answer, String>) {
        let pause = (cx.now.since(since) / 10).clamp(ASK_AGAIN_SOONEST, ASK_AGAIN_LATEST);
        self.joining.stage = Stage::Asking { since, next: cx.now + pause, awaited: None };
        if matches!(answer, Ok(Answer::Admitted(_))) {
            self.joining.turn_until = self.joining.turn_until.map(|_| cx.now + TURN);
        } else if self.joining.turn_until.is_some() {
            self.joining.end_turn(cx.now);
            // The next turn follows the next refusal of the box's own key, so try that key soon.
            let pause = if matches!(answer, Ok(Answer::Refused(_))) { AFTER_REFUSAL } else { TURN };
            self.state.check_ins.due = Some(cx.now + pause);
        }
        match answer {
            Err(why) => self.joining.rounds.give_up(cx, Step::Alarm.failed(why)),
            Ok(Answer::Waiting(what)) => self.joining.note(cx, what),
            Ok(Answer::Refused(why)) => {
                self.joining.note(cx, why);
                self.joining.stage = Stage::Pausing { until: cx.now + AFTER_REFUSAL };
            }
            Ok(Answer::Admitted(offer)) => match self.admitted_snapshot(offer) {
                Ok(snapshot) => {
                    cx.record(Kind::Mode, format!("admitted as {}", snapshot.branch));
                    let call = Call::check_in(cx.now);
                    self.joining.rounds.forget_failures();
                    self.joining.stage = Stage::Drilling { snapshot: snapshot.into(), call };
                }
                Err(why) => {
                    self.joining.pause_after(cx, format!("a snapshot that it can use: {why}"))
                }
            },
        }
    }

    /// The join snapshot stands for what an operator has imported, so its `login` limits the offer.
    fn admitted_snapshot(&self, offer: serde_json::Value) -> Result<Snapshot, &'static str> {
        let offer: Offer =
            serde_json::from_value(offer).map_err(|_| "this release cannot read it")?;
        let (_, base) =
            self.prerequisites.join_snapshot.as_ref().ok_or("the join snapshot is gone")?;
        let hardware = self.application().ok_or("the hardware has changed")?.hardware;
        let with_login = base.with_offered_login(&offer, self.login_keys == LoginKeys::Controller);
        let snapshot = with_login.with_offered_tunnel(offer, self.joining.key.as_ref())?;
        Ok(Snapshot { origin: Origin::Joined(hardware), ..snapshot })
    }

    fn advance_drill(&mut self, cx: &mut Context) -> Option<(SnapshotName, Arc<Snapshot>)> {
        let Joining { rounds, stage: Stage::Drilling { snapshot, call }, .. } = &mut self.joining
        else {
            return None;
        };
        let snapshot = snapshot.clone();
        let tunnel = rounds.up().filter(|tunnel| tunnel.route.snapshot == snapshot);
        let progress = call.advance(cx, tunnel, rounds.round_failure(), &mut Alarms::default());
        let login = call.login.clone();
        match (progress, login.as_ref().and_then(|login| login.failure())) {
            (Progress::Pending, _) => {}
            (Progress::CheckInIsDue, failure) => {
                let tunnel = self.joining.rounds.up()?;
                // The branch counts as rescuable only from its first check-in with the snapshot
                // stored. But the controller must hear of a failure, or if no check-in will follow.
                let is_trial = failure.is_none() && snapshot.check_in.is_some();
                let interval = snapshot.check_in.unwrap_or(Interval(AFTER_REFUSAL));
                let report = self.report(cx, tunnel, &login?, interval, is_trial);
                cx.act(Action::CheckIn(tunnel.id, report.into()));
            }
            (Progress::Failed(error), _) | (Progress::Done, Some(error)) => {
                let StepError { step, cause, .. } = error;
                self.joining
                    .pause_after(cx, format!("a drill that passes; step {step} failed: {cause}"));
                return None;
            }
            (Progress::Done, None) => {
                cx.act(Action::StoreJoined(snapshot));
                self.joining.stage = Stage::Storing;
                return None;
            }
        }
        Some((SnapshotName::POSTSTAGING.parse().ok()?, snapshot))
    }

    fn application(&self) -> Option<Application> {
        let disk_of = self.prerequisites.snapshots.first().map(|(_, own)| own.branch.clone());
        let hardware = self.joining.hardware.clone()?.ok()?;
        Some(Application { hardware, key: self.joining.key.as_ref()?.public(), disk_of })
    }
}
