//! Decides when the rescue kit is checked and proven, and what the alarms say while it is in use.

use std::mem::discriminant;
use std::time::Duration;

use vsup_model::alarm::Cause;
use vsup_model::fallback::{Fallbacks, Upkeep};
use vsup_model::journal::Kind;
use vsup_model::login::Trial;
use vsup_model::time::Moment;

use super::Supervisor;
use crate::branch::call::{Call, Progress};
use crate::branch::{Action, Boot, Context, KitEvent};

/// How long drills and check-ins wait for the tunnel of a kit's drill to close. They would otherwise
/// take that tunnel, and test the kit's charon in place of the box's.
const CLOSE_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Kit {
    pub fallbacks: Fallbacks,
    proof: Proof,
    pub in_use: Option<String>,
    pub stands_in: Option<String>,
    recheck: Recheck,
}

/// The drill of a new kit.
#[derive(Debug, Default)]
enum Proof {
    #[default]
    None,
    Due,
    Calling(Call),
    Closing {
        until: Moment,
    },
}

/// The drill that follows a rescue from the kit, to see whether the box's programs were mended.
#[derive(Debug, Default, PartialEq, Eq)]
enum Recheck {
    #[default]
    None,
    Due,
    Running,
}

impl Kit {
    pub fn call(&mut self) -> Option<&mut Call> {
        let Proof::Calling(call) = &mut self.proof else { return None };
        Some(call)
    }

    pub fn wants_tunnel(&self) -> bool {
        matches!(self.proof, Proof::Calling(_))
    }

    pub fn has_tunnel(&self) -> bool {
        matches!(self.proof, Proof::Calling(_) | Proof::Closing { .. })
    }

    /// The reason for `branch-rescue-not-ready`, unless the maintenance alarm already gives it.
    pub fn warning(&self) -> Option<String> {
        let why = self.in_use.as_ref().filter(|_| self.recheck == Recheck::None)?;
        Some(format!("the rescue works only from the kit: {why}"))
    }

    pub fn added_to(&self, mut cause: Cause) -> Cause {
        if let Some(why) = &self.in_use {
            cause.reason += &format!("; the rescue runs from the kit: {why}");
        }
        cause
    }
}

impl Supervisor {
    /// Whether the tunnel and the login must run from the new kit that is being proven.
    pub fn is_proving_kit(&self) -> bool {
        self.kit.wants_tunnel()
    }

    pub(super) fn take_kit_event(&mut self, cx: &mut Context, event: KitEvent) {
        match event {
            KitEvent::Drafted => {
                self.kit.proof = Proof::Due;
                self.kit.fallbacks.kit = Upkeep::outdated("a new copy waits for its drill");
            }
            KitEvent::Checked(new) => {
                if new.kit == Upkeep::Off {
                    self.kit.in_use = None;
                }
                let old = std::mem::replace(&mut self.kit.fallbacks, new.clone());
                for (name, old, new) in
                    [("rescue kit", old.kit, new.kit), ("initramfs", old.initramfs, new.initramfs)]
                {
                    if discriminant(&old) == discriminant(&new) || new == Upkeep::Unchecked {
                        continue;
                    }
                    self.state.check_ins.due = Some(cx.now);
                    if old.problem().or(new.problem()).is_some() {
                        cx.record(Kind::Drill, format!("the {name} is {new}"));
                    }
                }
            }
            KitEvent::InUse(why) => {
                if let (None, Some(why)) = (&self.kit.in_use, &why) {
                    cx.record(Kind::Tunnel, format!("the rescue runs from the kit: {why}"));
                }
                self.kit.in_use = why;
            }
            KitEvent::StandsIn(why) => {
                self.state.maintenance.enter_or_explain(cx, Cause::because(&why));
                self.kit.stands_in = Some(why);
            }
        }
    }

    /// The box's files are copied only while all is well, and no open change may take them back.
    pub fn may_copy_system(&self) -> bool {
        self.kit.in_use.is_none()
            && !self.state.maintenance.is_on()
            && self.state.changes.deadline().is_none()
    }

    /// Call this when a drill or a check-in has passed.
    pub(super) fn drill_passed(&mut self, cx: &mut Context) {
        if self.may_copy_system() {
            cx.act(Action::CheckFallbacks);
        }
    }

    pub(super) fn prove_kit(&mut self, cx: &mut Context) {
        let in_maintenance = self.state.maintenance.is_on();
        let is_idle = self.rounds.access().is_none()
            && !self.state.drills.is_running()
            && self.state.check_ins.cycle.is_none();
        self.recheck_box(cx, is_idle);
        let may_start = is_idle && self.may_copy_system() && self.boot == Boot::Finished;
        match &mut self.kit.proof {
            Proof::Due if may_start => {
                self.kit.proof = Proof::Calling(Call::drill(cx.now));
                self.rounds.forget_failures();
                self.rounds.restart_round(cx.now);
                self.state.alarms.retry_now();
                self.prove_kit(cx);
            }
            // A rescue must not wait for an attempt with programs that are not proven.
            Proof::Calling(_) if in_maintenance => {
                self.kit.proof = Proof::Due;
                self.rounds.close(cx);
            }
            Proof::Calling(call) => {
                let why_no_tunnel =
                    self.prerequisites.missing.clone().or(self.rounds.round_failure());
                let failure =
                    match call.advance(cx, self.rounds.up(), why_no_tunnel, &mut self.state.alarms)
                    {
                        Progress::Pending | Progress::CheckInIsDue => return,
                        Progress::Done => call.login.as_ref().and_then(Trial::failure),
                        Progress::Failed(failure) => Some(failure),
                    };
                let failure = failure.map(|error| {
                    format!(
                        "the drill of a new copy failed at step {}: {}",
                        error.step, error.cause
                    )
                });
                cx.act(Action::KitTried(failure.map_or(Ok(()), Err)));
                self.kit.proof = Proof::Closing { until: cx.now + CLOSE_WAIT };
            }
            Proof::Closing { until } if self.rounds.access().is_none() || cx.reached(*until) => {
                self.kit.proof = Proof::None;
                cx.wake_at(cx.now);
            }
            Proof::None | Proof::Due | Proof::Closing { .. } => {}
        }
    }

    fn recheck_box(&mut self, cx: &mut Context, is_idle: bool) {
        let kit = &mut self.kit;
        if self.state.maintenance.is_on() {
            kit.recheck = if kit.in_use.is_some() { Recheck::Due } else { Recheck::None };
        } else if kit.recheck == Recheck::Due && is_idle {
            kit.recheck = Recheck::Running;
            self.state.drills.start(cx.now);
            cx.wake_at(cx.now);
        } else if kit.recheck == Recheck::Running && !self.state.drills.is_running() {
            kit.recheck = Recheck::None;
            cx.wake_at(cx.now);
        }
    }
}
