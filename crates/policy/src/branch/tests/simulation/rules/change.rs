//! When a change must be undone, and when it may be undone or confirmed.

use vsup_model::change::Change;
use vsup_model::name::ServiceName;
use vsup_model::time::Moment;

use super::{Facts, MINUTE, Rule, Verdict, require};
use crate::branch::ChangeOrder;
use crate::branch::change::{Done, Job};

#[derive(Default)]
pub struct Changes {
    stage: Stage,
    change: Option<Change>,
    ordered: Option<ChangeOrder>,
    /// The critical services that were not ready when the change was saved.
    excused: Vec<ServiceName>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    None,
    Beginning,
    Open,
    Confirming,
    Undoing,
}

impl Changes {
    pub fn vsup_started(&mut self, now: Moment, record: Option<(Change, bool)>) {
        let Some((change, is_undoing)) = record else {
            self.stage = Stage::None;
            self.change = None;
            return;
        };
        let deadline = change.deadline.min(now + change.plan.within);
        self.stage = if is_undoing { Stage::Undoing } else { Stage::Open };
        self.change = Some(Change { deadline, ..change });
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::None
    }

    /// Says whether the order must be accepted.
    pub fn order(&mut self, order: &ChangeOrder) -> bool {
        match (order, self.stage) {
            (ChangeOrder::Begin(_), Stage::None) => self.stage = Stage::Beginning,
            (ChangeOrder::Confirm | ChangeOrder::Undo, Stage::Open) => {
                self.ordered = Some(order.clone())
            }
            (ChangeOrder::Confirm, Stage::Confirming) | (ChangeOrder::Undo, Stage::Undoing) => {}
            _ => return false,
        }
        true
    }

    pub fn hear(&mut self, done: &Done) {
        match done {
            Done::Save(Ok(())) | Done::Confirm(Err(_)) => self.stage = Stage::Open,
            Done::Save(Err(_)) | Done::Confirm(Ok(())) | Done::Close => self.stage = Stage::None,
            Done::Look(_) | Done::Restore(_) | Done::RunUndo(_) => {}
        }
    }

    pub fn see(&mut self, facts: Facts, unready: Vec<ServiceName>, job: &Job) -> Verdict {
        match (job, &self.change) {
            (Job::Save(change), _) => {
                self.change = Some((**change).clone());
                self.excused = unready;
            }
            (Job::Confirm, Some(change)) => {
                let works = unready.iter().all(|name| self.excused.contains(name))
                    && !(facts.reachable_fails && change.baseline.reachable);
                let is_due = self.ordered.take() == Some(ChangeOrder::Confirm)
                    || (change.plan.auto && works);
                require!(
                    is_due && self.is_open(),
                    Rule::ConfirmedForAReason,
                    "{unready:?} are unready"
                );
                self.stage = Stage::Confirming;
            }
            (Job::Restore, Some(change)) => {
                let is_due = self.ordered.take() == Some(ChangeOrder::Undo)
                    || self.stage == Stage::Undoing
                    || change.deadline <= facts.now
                    || has_entered(facts, change);
                require!(is_due, Rule::UndoneForAReason, "it has until {:?}", change.deadline);
                self.stage = Stage::Undoing;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn review(&self, facts: Facts) -> Verdict {
        if self.is_open()
            && !facts.shutting_down
            && let Some(change) = &self.change
        {
            let last = change.deadline + 2 * MINUTE * change.plan.auto.into();
            let is_late = last <= facts.now || has_entered(facts, change) || self.ordered.is_some();
            require!(!is_late, Rule::UndoneInTime, "it had until {last:?}");
        }
        Ok(())
    }
}

fn has_entered(facts: Facts, change: &Change) -> bool {
    facts.entered_at.is_some_and(|at| Some(at) != change.maintenance)
}
