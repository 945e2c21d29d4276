//! Infers from a unit's properties what has happened to it, above all whether it failed or was
//! stopped on request.
//!
//! systemd signals every state that a unit passes through. A requested stop or restart appears as a
//! new job while the unit's result is still `success`. Stopping a unit that is not up changes no
//! state, and appears only as a job that succeeds without running the unit.

use std::time::Duration;

use vsup_model::failure::{Exit, Failure};
use vsup_model::unit::{UnitReport, UnitState};

use super::bus::Update;

/// The most failures that vsup reports for the restarts that systemd made while vsup was
/// disconnected from it. Reporting more would only lengthen vsup's journal of events.
const MAX_MISSED: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    State(UnitReport),
    Failed(Failure),
    /// systemd is stopping the unit because the named unit has gone down.
    FellWith(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Start,
    Stop,
}

#[derive(Clone, Debug, Default)]
struct Properties {
    active_state: String,
    sub_state: String,
    active_since: Duration,
    invocation: String,
    job: u32,
    service_type: String,
    result: String,
    main_pid: u32,
    exit_code: i32,
    exit_status: i32,
    restarts: u32,
    has_false_condition: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Activating,
    Active,
    Deactivating,
    AutoRestart,
    /// The unit is down, but systemd has a job queued for it.
    Queued,
    Down,
}

/// How the unit's latest run has ended, or `Running` if it has not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Outcome {
    Running,
    /// The run ended cleanly, and vsup has seen no stop job, so it is not yet known whether the
    /// unit exited by itself. A requested restart looks the same if systemd merged it into the job
    /// that started the unit.
    Undecided,
    Stopped,
    Done,
    Skipped,
    Failed,
    /// vsup stopped the run itself, or did not see how it ended.
    #[default]
    Ended,
}

#[derive(Default)]
pub struct Tracker {
    now: Properties,
    /// The unit's properties at the last call of `judge`.
    before: Option<Properties>,
    /// systemd's invocation id of the run that `outcome` describes.
    invocation: String,
    outcome: Outcome,
    /// The id of the job that started or last reloaded the run. It is kept so that this job is not
    /// mistaken for a stop request.
    start_job: u32,
    /// The start or stop that vsup itself has asked systemd for, until its result is known.
    own_job: Option<Job>,
    /// True if the connection to systemd was lost since `before` was recorded, so that state
    /// changes may have been missed.
    has_gap: bool,
    /// The id of a systemd job that appeared while the unit was not up, and has not started the
    /// unit. Stopping such a unit changes no state, so this job is the only sign of a stop request.
    job_while_down: Option<u32>,
    /// True if the job in `job_while_down` succeeded without starting the unit. That job was
    /// therefore a stop, or a start that systemd skipped because one of the unit's conditions was
    /// false.
    has_ended_job: bool,
    /// True from when systemd loads the unit until its properties next arrive. systemd sends no
    /// properties for the first job of a newly loaded unit, so that job is noted from the `JobNew`
    /// signal instead.
    is_just_loaded: bool,
    /// The name of a unit that has gone down and that this one depends on, as with `BindsTo=`.
    /// systemd will stop this unit as a result.
    partner: Option<String>,
    /// True once the current run has been in systemd's sub-state `running`, which shows that it had
    /// long-lived processes.
    has_run_daemon: bool,
    told: Option<UnitReport>,
}

impl Properties {
    fn phase(&self) -> Phase {
        match &*self.active_state {
            _ if self.sub_state.contains("auto-restart") => Phase::AutoRestart,
            "activating" => Phase::Activating,
            "active" | "reloading" | "refreshing" => Phase::Active,
            "deactivating" => Phase::Deactivating,
            _ if self.job != 0 => Phase::Queued,
            _ => Phase::Down,
        }
    }

    fn is_up(&self) -> bool {
        matches!(self.phase(), Phase::Activating | Phase::Active)
    }

    fn is_clean(&self) -> bool {
        self.result == "success"
    }

    fn is_oneshot(&self) -> bool {
        self.service_type == "oneshot"
    }

    fn active(&self, age: Duration) -> UnitState {
        UnitState::Active { age, has_exited: self.sub_state == "exited" }
    }

    fn failure(&self) -> Failure {
        let exit = match self.exit_code {
            libc::CLD_EXITED => Some(Exit::Code(self.exit_status)),
            libc::CLD_KILLED => Some(Exit::Signal(self.exit_status)),
            libc::CLD_DUMPED => Some(Exit::Dumped(self.exit_status)),
            _ => None,
        };
        match (&*self.result, exit) {
            ("oom-kill", _) => Failure::OutOfMemory,
            ("watchdog", _) => Failure::Watchdog,
            ("success" | "exit-code" | "signal" | "core-dump", Some(exit)) => Failure::Exited(exit),
            ("success", None) => Failure::Exited(Exit::Unknown),
            (result, _) => Failure::Unit(format!("systemd's result is {result}")),
        }
    }
}

impl Tracker {
    pub fn update(&mut self, update: Update) {
        fn set<T>(field: &mut T, value: Option<T>) {
            if let Some(value) = value {
                *field = value;
            }
        }
        let now = &mut self.now;
        set(&mut now.active_state, update.active_state);
        set(&mut now.sub_state, update.sub_state);
        let since = update.active_enter_timestamp_monotonic.map(Duration::from_micros);
        set(&mut now.active_since, since);
        set(&mut now.invocation, update.invocation_id.map(hex::encode));
        set(&mut now.job, update.job.map(|(id, _)| id));
        set(&mut now.service_type, update.service_type);
        set(&mut now.result, update.result);
        set(&mut now.main_pid, update.main_pid);
        set(&mut now.exit_code, update.exec_main_code);
        set(&mut now.exit_status, update.exec_main_status);
        set(&mut now.restarts, update.restarts);
        let condition = update.condition_result.zip(update.condition_timestamp_monotonic);
        let is_false = condition.map(|(holds, checked_at)| !holds && checked_at != 0);
        set(&mut now.has_false_condition, is_false);
        self.is_just_loaded = false;
    }

    pub fn lose_signals(&mut self) {
        self.has_gap = true;
        self.job_while_down = None;
        self.partner = None;
    }

    /// Whether the tracker has an initial state for the unit, and has lost no signal since. If so,
    /// signals alone keep it up to date.
    pub fn is_following(&self) -> bool {
        self.before.is_some() && !self.has_gap
    }

    /// Whether the state that the tracker last reported for the unit is still current. False after
    /// a failure, or after vsup has asked for a start or stop, until the tracker reports the new
    /// state.
    pub fn is_settled(&self) -> bool {
        self.told.is_some()
    }

    pub fn loaded(&mut self) {
        self.is_just_loaded = true;
    }

    pub fn job_began(&mut self, job: u32) {
        if self.is_just_loaded && !self.now.is_up() {
            self.job_while_down = Some(job);
        }
    }

    /// Handles the end of a systemd job. Ignores every job but `job_while_down`, the one seen while
    /// the unit was not up. Otherwise a `try-restart` of a stopped unit, which succeeds without
    /// doing anything and never appears in the unit's properties, would be taken for a stop
    /// request.
    pub fn job_ended(&mut self, job: u32, result: &str) {
        if self.job_while_down.take_if(|noted| *noted == job).is_none() {
            return;
        }
        let came_with_partner = self.partner.take().is_some();
        match result {
            "done" => self.has_ended_job = !came_with_partner,
            "canceled" => {}
            // A job that fails after stopping the unit was a restart, whose start failed because of
            // a dependency or systemd's start limit. The unit is therefore not stopped on purpose.
            _ if self.outcome == Outcome::Stopped => {
                self.outcome = Outcome::Ended;
            }
            _ => {}
        }
    }

    pub fn partner_fell(&mut self, partner: String) {
        if !self.is_down() {
            self.partner = Some(partner);
        }
    }

    /// Whether the unit is down, and systemd is not about to start it.
    pub fn is_down(&self) -> bool {
        !self.now.is_up() && self.now.phase() != Phase::AutoRestart
    }

    pub fn start_was_refused(&mut self) {
        self.outcome = Outcome::Ended;
        self.told = None;
    }

    /// Records that systemd has accepted a start or stop job from vsup. The properties next passed
    /// to `update` must have been read after systemd accepted the job, or the job would seem to
    /// have ended already.
    pub fn queued(&mut self, job: Job) {
        self.own_job = Some(job);
        self.told = None;
        if job == Job::Stop || self.outcome != Outcome::Running {
            self.outcome = Outcome::Ended;
        }
    }

    /// Returns what has happened to the unit since the last call. `monotonic` is the time on
    /// systemd's clock. `may_exit` is true if the unit is started on demand, so that a clean exit
    /// is no failure.
    pub fn judge(&mut self, monotonic: Duration, may_exit: bool) -> Vec<Change> {
        let now = self.now.clone();
        let mut changes = Vec::new();
        let has_gap = std::mem::take(&mut self.has_gap);
        let Some(before) = self.before.replace(now.clone()) else {
            self.at_first_sight(monotonic, &mut changes);
            return changes;
        };
        if self.own_job == Some(Job::Stop) {
            self.invocation.clone_from(&now.invocation);
            if now.job != 0 {
                return changes;
            }
            self.own_job = None;
            self.job_while_down = None;
            self.has_ended_job = false;
            self.tell(UnitState::Inactive, &mut changes);
        }
        if has_gap {
            let known = u32::from(self.outcome == Outcome::Failed);
            for _ in known..now.restarts.saturating_sub(before.restarts).min(MAX_MISSED) {
                self.begin_run(&mut changes);
                self.fail(Failure::Exited(Exit::Unknown), &mut changes);
                self.invocation.clear();
            }
        }
        // Detect a new run by its invocation id, because a start that fails before its first
        // process is never seen as activating.
        let is_new_invocation = now.invocation != self.invocation && !now.invocation.is_empty();
        let is_dead_daemon =
            self.outcome == Outcome::Failed && now.sub_state == "exited" && !is_new_invocation;
        let has_come_up = now.is_up() && self.outcome != Outcome::Running && !is_dead_daemon;
        let is_new_run = is_new_invocation && (now.is_up() || !now.is_clean());
        if has_come_up || is_new_run {
            self.begin_run(&mut changes);
        }
        if now.active_state == "reloading" {
            self.start_job = now.job;
        }
        self.judge_daemon(&mut changes);
        self.judge_end(&before, has_gap, &mut changes);
        self.judge_while_down(may_exit, &mut changes);
        let state = match (now.phase(), self.outcome) {
            (Phase::Activating, _) => UnitState::Activating,
            // vsup has counted the run as failed, but systemd still shows the unit as active.
            // Report no state, because the policy will have the unit stopped.
            (Phase::Active, Outcome::Failed) => return changes,
            (Phase::Active, _) => now.active(Duration::ZERO),
            (Phase::AutoRestart | Phase::Down, Outcome::Done) => UnitState::Done,
            (Phase::AutoRestart, _) => UnitState::AutoRestart,
            (_, Outcome::Undecided) | (Phase::Queued, _) => return changes,
            (Phase::Deactivating, _) => UnitState::Deactivating,
            (Phase::Down, Outcome::Skipped) => UnitState::Skipped,
            (Phase::Down, Outcome::Stopped) => UnitState::Stopped,
            (Phase::Down, _) => UnitState::Inactive,
        };
        self.tell(state, &mut changes);
        changes
    }

    /// Sets the initial state when vsup first reads the unit. Earlier failures are not counted.
    fn at_first_sight(&mut self, monotonic: Duration, changes: &mut Vec<Change>) {
        let now = &self.now;
        self.invocation = now.invocation.clone();
        self.start_job = now.job;
        self.has_run_daemon = now.sub_state == "running";
        let (state, outcome) = match now.phase() {
            Phase::Activating => (UnitState::Activating, Outcome::Running),
            Phase::Active => {
                let age = monotonic.saturating_sub(now.active_since);
                (now.active(age), Outcome::Running)
            }
            Phase::Deactivating => (UnitState::Deactivating, Outcome::Ended),
            Phase::AutoRestart => (UnitState::AutoRestart, Outcome::Failed),
            Phase::Queued => (UnitState::Activating, Outcome::Ended),
            Phase::Down if now.is_oneshot() && now.is_clean() && now.exit_code != 0 => {
                (UnitState::Done, Outcome::Done)
            }
            Phase::Down => (UnitState::Inactive, Outcome::Ended),
        };
        self.outcome = outcome;
        self.tell(state, changes);
    }

    /// Reports a failure if a `Type=forking` unit has lost all its processes. systemd may know no
    /// main process for such a unit, and then shows it as `exited` instead of failed.
    fn judge_daemon(&mut self, changes: &mut Vec<Change>) {
        let now = &self.now;
        self.has_run_daemon |= now.sub_state == "running";
        let has_died = self.has_run_daemon && now.sub_state == "exited";
        if has_died && now.service_type == "forking" && self.outcome == Outcome::Running {
            self.fail(Failure::NoProcessLeft, changes);
        }
    }

    /// If the unit has just gone down, decides how its run ended: for example, whether it failed,
    /// was stopped on request, or was stopped together with another unit.
    fn judge_end(&mut self, before: &Properties, has_gap: bool, changes: &mut Vec<Change>) {
        let now = self.now.clone();
        if self.outcome != Outcome::Running || now.is_up() {
            return;
        }
        let is_asked = [before.job, now.job].iter().any(|job| ![0, self.start_job].contains(job));
        if now.result == "exec-condition" {
            self.outcome = Outcome::Skipped;
        } else if !now.is_clean() {
            self.fail(now.failure(), changes);
        } else if has_gap {
            self.outcome = Outcome::Ended;
        } else if !is_asked {
            self.outcome = Outcome::Undecided;
        } else if let Some(partner) = self.partner.clone() {
            self.outcome = Outcome::Failed;
            self.told = None;
            changes.push(Change::FellWith(partner));
        } else {
            self.outcome = Outcome::Stopped;
        }
    }

    /// Decides why a unit that is not up is down: systemd skipped its start, it finished its work,
    /// it was stopped on request, or it failed. Appends any failure to `changes`.
    fn judge_while_down(&mut self, may_exit: bool, changes: &mut Vec<Change>) {
        let now = self.now.clone();
        if !now.is_up() && ![0, self.start_job].contains(&now.job) {
            self.job_while_down = Some(now.job);
        }
        let is_down = now.phase() == Phase::Down;
        let has_ended_job = is_down && std::mem::take(&mut self.has_ended_job);
        let was_to_start = is_down && self.own_job == Some(Job::Start);
        let has_ended = is_down || now.phase() == Phase::AutoRestart;
        if (has_ended_job || was_to_start) && now.has_false_condition {
            self.outcome = Outcome::Skipped;
            self.own_job = None;
        } else if has_ended && self.outcome == Outcome::Undecided && !has_ended_job {
            let is_exit_expected = may_exit || (is_down && now.is_oneshot());
            if now.is_clean() && is_exit_expected {
                self.outcome = Outcome::Done;
            } else {
                self.fail(now.failure(), changes);
            }
        } else if has_ended_job && self.outcome != Outcome::Skipped {
            self.outcome = Outcome::Stopped;
            self.own_job = None;
        } else if was_to_start {
            let why = "systemd did not start it; a dependency or an assertion has failed";
            self.fail(Failure::Unit(why.into()), changes);
        }
    }

    fn begin_run(&mut self, changes: &mut Vec<Change>) {
        self.invocation.clone_from(&self.now.invocation);
        self.outcome = Outcome::Running;
        self.start_job = self.now.job;
        self.own_job = None;
        self.told = None;
        self.job_while_down = None;
        self.has_ended_job = false;
        self.has_run_daemon = false;
        self.partner = None;
        self.tell(UnitState::Activating, changes);
    }

    fn fail(&mut self, failure: Failure, changes: &mut Vec<Change>) {
        self.outcome = Outcome::Failed;
        self.own_job = None;
        self.told = None;
        changes.push(Change::Failed(failure));
    }

    fn tell(&mut self, state: UnitState, changes: &mut Vec<Change>) {
        let report = UnitReport {
            state,
            pid: i32::try_from(self.now.main_pid).ok().filter(|pid| *pid > 0),
            invocation: Some(self.invocation.clone()).filter(|id| !id.is_empty()),
        };
        if self.told.as_ref() != Some(&report) {
            changes.push(Change::State(self.told.insert(report).clone()));
        }
    }
}
