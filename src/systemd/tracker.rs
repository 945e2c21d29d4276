//! Tells from a unit's properties what has happened to it: above all, a failure from a stop.
//!
//! systemd sends every state that a unit passes through. A stop or a restart that someone asked for
//! shows as a new job, while the unit's result is still `success`.

use std::time::Duration;

use super::bus::Update;
use crate::model::failure::{Exit, Failure};
use crate::model::unit::{UnitReport, UnitState};

/// More would change nothing but the length of the journal.
const MAX_MISSED: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    State(UnitReport),
    Failed(Failure),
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
    is_oneshot: bool,
    result: String,
    main_pid: u32,
    exit_code: i32,
    exit_status: i32,
    restarts: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Activating,
    Active,
    Deactivating,
    AutoRestart,
    /// Down, with a job.
    Queued,
    Down,
}

/// How the latest run has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Outcome {
    Running,
    /// Cleanly and unasked, so far. A restart that is merged into the start's job looks the same.
    Undecided,
    Stopped,
    Done,
    Failed,
    /// By vsup, or in a way that was not seen.
    #[default]
    Ended,
}

#[derive(Default)]
pub struct Tracker {
    now: Properties,
    /// As last judged.
    before: Option<Properties>,
    /// The run that `outcome` is about.
    invocation: String,
    outcome: Outcome,
    /// The job that started or last reloaded the run, which is no request to end it.
    start_job: u32,
    /// vsup's own job, until its result is known.
    own_job: Option<Job>,
    /// Signals may have been lost since `before`.
    has_gap: bool,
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

    fn failure(&self) -> Failure {
        let exit = match self.exit_code {
            libc::CLD_EXITED => Some(Exit::Code(self.exit_status)),
            libc::CLD_KILLED | libc::CLD_DUMPED => Some(Exit::Signal(self.exit_status)),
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
        set(&mut now.is_oneshot, update.service_type.map(|kind| kind == "oneshot"));
        set(&mut now.result, update.result);
        set(&mut now.main_pid, update.main_pid);
        set(&mut now.exit_code, update.exec_main_code);
        set(&mut now.exit_status, update.exec_main_status);
        set(&mut now.restarts, update.restarts);
    }

    pub fn lose_signals(&mut self) {
        self.has_gap = true;
    }

    /// Whether it is down, and systemd is not about to start it.
    pub fn is_down(&self) -> bool {
        !self.now.is_up() && self.now.phase() != Phase::AutoRestart
    }

    /// The next judgement reports the state even if it is the same.
    pub fn tell_again(&mut self) {
        self.told = None;
    }

    /// systemd has accepted the job. The next update must be newer than that.
    pub fn queued(&mut self, job: Job) {
        (self.own_job, self.told) = (Some(job), None);
        if job == Job::Stop || self.outcome != Outcome::Running {
            self.outcome = Outcome::Ended;
        }
    }

    /// `monotonic` is the time on systemd's clock.
    pub fn judge(&mut self, monotonic: Duration) -> Vec<Change> {
        let (now, mut changes) = (self.now.clone(), Vec::new());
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
        // A start that fails before its first process is never seen as activating.
        let is_new = now.invocation != self.invocation && !now.invocation.is_empty();
        if (now.is_up() && self.outcome != Outcome::Running)
            || (is_new && (now.is_up() || !now.is_clean()))
        {
            self.begin_run(&mut changes);
        }
        if now.active_state == "reloading" {
            self.start_job = now.job;
        }
        self.judge_end(&before, has_gap, &mut changes);
        let state = match (now.phase(), self.outcome) {
            (Phase::Activating, _) => UnitState::Activating,
            (Phase::Active, _) => UnitState::Active { age: Duration::ZERO },
            (Phase::AutoRestart, _) => UnitState::AutoRestart,
            (_, Outcome::Undecided) | (Phase::Queued, _) => return changes,
            (Phase::Deactivating, _) => UnitState::Deactivating,
            (Phase::Down, Outcome::Done) => UnitState::Done,
            (Phase::Down, Outcome::Stopped) if now.result != "start-limit-hit" => {
                UnitState::Stopped
            }
            (Phase::Down, _) => UnitState::Inactive,
        };
        self.tell(state, &mut changes);
        changes
    }

    /// What happened before vsup looked is not counted.
    fn at_first_sight(&mut self, monotonic: Duration, changes: &mut Vec<Change>) {
        let now = &self.now;
        (self.invocation, self.start_job) = (now.invocation.clone(), now.job);
        let state;
        (state, self.outcome) = match now.phase() {
            Phase::Activating => (UnitState::Activating, Outcome::Running),
            Phase::Active => {
                let age = monotonic.saturating_sub(now.active_since);
                (UnitState::Active { age }, Outcome::Running)
            }
            Phase::Deactivating => (UnitState::Deactivating, Outcome::Ended),
            Phase::AutoRestart => (UnitState::AutoRestart, Outcome::Failed),
            Phase::Queued => (UnitState::Activating, Outcome::Ended),
            Phase::Down if now.is_oneshot && now.is_clean() && now.exit_code != 0 => {
                (UnitState::Done, Outcome::Done)
            }
            Phase::Down => (UnitState::Inactive, Outcome::Ended),
        };
        self.tell(state, changes);
    }

    fn judge_end(&mut self, before: &Properties, has_gap: bool, changes: &mut Vec<Change>) {
        let now = self.now.clone();
        if self.outcome == Outcome::Running && !now.is_up() {
            let is_asked = [before.job, now.job].iter().any(|it| ![0, self.start_job].contains(it));
            match (now.is_clean(), has_gap, is_asked) {
                (false, ..) => self.fail(now.failure(), changes),
                (true, true, _) => self.outcome = Outcome::Ended,
                (true, false, true) => self.outcome = Outcome::Stopped,
                (true, false, false) => self.outcome = Outcome::Undecided,
            }
        }
        match (now.phase(), self.outcome) {
            (Phase::Down, Outcome::Undecided) if now.is_oneshot && now.is_clean() => {
                self.outcome = Outcome::Done;
            }
            (Phase::Down | Phase::AutoRestart, Outcome::Undecided) => {
                self.fail(now.failure(), changes);
            }
            (Phase::Down, _) if self.own_job == Some(Job::Start) => {
                let why = "systemd did not start it; a condition or a dependency has failed";
                self.fail(Failure::Unit(why.into()), changes);
            }
            // A restart that systemd gives up on ends in `failed` instead.
            (Phase::Down, _)
                if before.phase() == Phase::AutoRestart
                    && now.active_state == "inactive"
                    && !has_gap =>
            {
                self.outcome = Outcome::Stopped;
            }
            _ => {}
        }
    }

    fn begin_run(&mut self, changes: &mut Vec<Change>) {
        self.invocation.clone_from(&self.now.invocation);
        (self.outcome, self.start_job) = (Outcome::Running, self.now.job);
        (self.own_job, self.told) = (None, None);
        self.tell(UnitState::Activating, changes);
    }

    fn fail(&mut self, failure: Failure, changes: &mut Vec<Change>) {
        (self.outcome, self.own_job, self.told) = (Outcome::Failed, None, None);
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
