//! Decides when a config change is saved, confirmed and undone.

use vsup_model::alarm::Cause;
use vsup_model::change::{Baseline, Change, ChangeState, Detours, Plan, listed};
use vsup_model::journal::Kind;
use vsup_model::time::{Moment, brief};

use super::{Reachability, Supervisor};
use crate::branch::change::{Done, Job, Stage, Undo, Watch};
use crate::branch::{Action, Boot, ChangeOrder, Context};

const BY_OPERATOR: &str = "an operator asked for it";

impl Supervisor {
    /// Resumes a change that an earlier vsup process recorded on disk and did not finish.
    pub fn adopt_change(&mut self, now: Moment, mut change: Change, is_undoing: bool) {
        let changes = &mut self.state.changes;
        // Cap the deadline at `within` from now. vsup's clock restarts if its state file is lost,
        // which would put the stored deadline too far in the future.
        change.deadline = change.deadline.min(now + change.plan.within);
        let is_undo_recorded = changes.last.as_ref().is_some_and(|last| {
            last.began == change.began
                && matches!(last.state, ChangeState::Undone | ChangeState::UndoFailed)
        });
        if !is_undo_recorded {
            if !is_undoing {
                changes.stage = Stage::Open(change, Watch::default());
                return;
            }
            changes.end(&change, ChangeState::Undone, "its undo had begun".into());
        }
        changes.stage = Stage::Undoing(change, Undo::RestoreIsDue);
    }

    /// Whether vsup is still carrying out an operator's order to begin, confirm or undo a change.
    pub fn is_busy_with_change(&self) -> bool {
        !matches!(self.state.changes.stage, Stage::None | Stage::Open(..))
    }

    pub(super) fn order_change(
        &mut self,
        cx: &mut Context,
        order: ChangeOrder,
    ) -> Result<(), String> {
        let changes = &mut self.state.changes;
        match (order, changes.stage.clone()) {
            (ChangeOrder::Begin(plan), Stage::None) => {
                if plan.auto && !self.state.maintenance.is_on() {
                    changes.stage = Stage::Drilling(plan);
                    self.state.drills.start(cx.now);
                } else {
                    self.save(cx, plan, self.detours());
                }
            }
            (ChangeOrder::Confirm, Stage::Open(change, _)) => self.confirm(cx, change, BY_OPERATOR),
            (ChangeOrder::Undo, Stage::Open(change, _)) => {
                self.undo(cx, change, BY_OPERATOR.into())
            }
            (ChangeOrder::Confirm, Stage::Confirming(..))
            | (ChangeOrder::Undo, Stage::Undoing(..)) => {}
            (_, Stage::Undoing(..)) => return Err("the change is being undone".into()),
            (ChangeOrder::Begin(_), Stage::Open(..)) => {
                return Err("a change is open; confirm or undo it first".into());
            }
            (_, Stage::Drilling(_) | Stage::Saving(_) | Stage::Confirming(..)) => {
                return Err("another `vsup change` is at work".into());
            }
            (ChangeOrder::Confirm | ChangeOrder::Undo, Stage::None) => {
                let last = changes.last.as_ref().map(|last| {
                    let why = last.reason.as_deref().unwrap_or_default();
                    match last.state {
                        ChangeState::UndoFailed => format!("; the last one's undo failed: {why}"),
                        state => format!("; the last one was {state}: {why}"),
                    }
                });
                return Err(format!("no change is open{}", last.unwrap_or_default()));
            }
        }
        Ok(())
    }

    pub(super) fn follow_change(&mut self, cx: &mut Context) {
        match &mut self.state.changes.stage {
            Stage::Undoing(_, step @ Undo::RestoreIsDue) => {
                *step = Undo::Restoring;
                cx.act(Action::Change(Job::Restore));
            }
            Stage::Undoing(_, step @ Undo::AwaitingBoot) if self.boot != Boot::Waiting => {
                *step = Undo::Running;
                cx.act(Action::Change(Job::RunUndo));
            }
            Stage::Open(change, watch) => {
                let change = change.clone();
                let mut watch = std::mem::take(watch);
                let entered = self.state.maintenance.entered.as_ref();
                if let Some(entered) = entered
                    && Some(entered.at) != change.maintenance
                {
                    let why = format!("the branch entered maintenance: {}", entered.cause.reason);
                    return self.undo(cx, change, why);
                }
                if change.plan.auto
                    && let Some(why) = self.reason_to_confirm(cx, &change, &mut watch)
                {
                    return self.confirm(cx, change, why);
                }
                if cx.reached(watch.last_moment(change.deadline)) {
                    let mut why =
                        format!("it was not confirmed within {}", brief(change.plan.within));
                    if let Some(awaited) = watch.awaited {
                        why.push_str(&format!("; {awaited}"));
                    }
                    return self.undo(cx, change, why);
                }
                self.state.changes.stage = Stage::Open(change, watch);
            }
            Stage::None | Stage::Drilling(_) | Stage::Saving(_) | Stage::Confirming(..) => {}
            Stage::Undoing(..) => {}
        }
    }

    pub(super) fn change_job_done(&mut self, cx: &mut Context, done: Done) {
        let changes = &mut self.state.changes;
        changes.stage = match (std::mem::take(&mut changes.stage), done) {
            (Stage::Saving(_), Done::Save(Err(_))) => Stage::None,
            (Stage::Saving(change), Done::Save(Ok(()))) => {
                let paths = listed(&change.plan.paths);
                let within = brief(change.plan.within);
                cx.record(Kind::Change, format!("saved {paths}, for an undo in {within}"));
                Stage::Open(change, Watch::default())
            }
            (Stage::Open(change, mut watch), Done::Look(stamp)) => {
                watch.looked(cx.now, stamp);
                Stage::Open(change, watch)
            }
            (Stage::Confirming(change, _), Done::Confirm(Err(error))) => {
                let mut watch = Watch::default();
                watch.fail(cx.now, error);
                Stage::Open(change, watch)
            }
            (Stage::Confirming(change, why), Done::Confirm(Ok(()))) => {
                cx.record(Kind::Change, format!("confirmed the change: {why}"));
                changes.end(&change, ChangeState::Confirmed, why.into());
                Stage::None
            }
            (Stage::Undoing(change, Undo::Restoring), Done::Restore(restoration)) => {
                if !restoration.is_whole
                    && let Some(last) = &mut changes.last
                {
                    last.state = ChangeState::UndoFailed;
                }
                let next = Stage::Undoing(change, Undo::AwaitingBoot);
                return self.tell_of_undo(cx, next, restoration.problem);
            }
            (Stage::Undoing(change, Undo::Running), Done::RunUndo(problem)) => {
                self.tell_of_undo(cx, Stage::Undoing(change, Undo::Closing), problem);
                if !self.is_shutting_down() {
                    self.after_undo(cx);
                }
                return cx.act(Action::Change(Job::Close));
            }
            (Stage::Undoing(_, Undo::Closing), Done::Close) => Stage::None,
            (stage, _) => stage,
        };
    }

    pub(super) fn save(&mut self, cx: &mut Context, plan: Plan, tunnel: Option<Detours>) {
        let skipped = self.services.critical().filter(|service| service.is_skipped());
        let change = Change {
            deadline: cx.now + plan.within,
            plan,
            began: cx.wall,
            maintenance: self.state.maintenance.entered.as_ref().map(|entered| entered.at),
            baseline: Baseline {
                unready: self
                    .services
                    .unready_critical()
                    .map(|service| service.spec.name.clone())
                    .collect(),
                skipped: skipped.map(|service| service.spec.name.clone()).collect(),
                reachable: !matches!(self.reachability, Reachability::Failing { .. }),
                tunnel,
            },
        };
        cx.act(Action::Change(Job::Save(change.clone().into())));
        self.state.changes.stage = Stage::Saving(change);
    }

    pub(super) fn confirm(&mut self, cx: &mut Context, change: Change, why: &'static str) {
        cx.act(Action::Change(Job::Confirm));
        self.state.changes.stage = Stage::Confirming(change, why);
    }

    fn undo(&mut self, cx: &mut Context, change: Change, why: String) {
        cx.record(Kind::Change, format!("undoing the change: {why}"));
        self.state.changes.end(&change, ChangeState::Undone, why);
        cx.act(Action::Change(Job::Restore));
        self.state.changes.stage = Stage::Undoing(change, Undo::Restoring);
    }

    /// Moves the change to stage `next` and reports its undo. The alarm is raised before the undo
    /// command runs, because the command may reboot the box, and again if the command fails.
    fn tell_of_undo(&mut self, cx: &mut Context, next: Stage, problem: Option<String>) {
        let changes = &mut self.state.changes;
        changes.stage = next;
        let Some(last) = &mut changes.last else { return };
        if let Some(problem) = problem {
            cx.record(Kind::Change, &problem);
            last.problem = match last.problem.take() {
                Some(earlier) if !problem.contains(&earlier) => {
                    Some(format!("{earlier}; {problem}"))
                }
                Some(_) | None => Some(problem),
            };
        }
        let mut reason =
            format!("undid the change of {} to {}", last.began.plain(), listed(&last.paths));
        if let Some(why) = &last.reason {
            reason.push_str(&format!(": {why}"));
        }
        if let Some(problem) = &last.problem {
            reason.push_str(&format!("; but {problem}"));
        }
        changes.rolled_back(cx.now, Cause::because(reason));
    }

    fn after_undo(&mut self, cx: &mut Context) {
        for name in self.services.failing() {
            let _ = self.services.order_restart(&name);
        }
        self.rounds.end_backoff(cx.now);
        // If the last drill failed, the undone change may have been the cause. Run a new drill,
        // because only a passing drill clears the failed drill's alarm.
        let has_failed =
            self.state.drills.last.as_ref().is_some_and(|report| report.failure.is_some());
        if has_failed && !self.state.maintenance.is_on() {
            self.state.drills.start(cx.now);
        }
    }
}
