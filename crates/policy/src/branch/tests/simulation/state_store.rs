//! Stores the policy's state when, and only when, the daemon would.

use std::collections::BTreeMap;
use std::time::Duration;

use vsup_model::name::ServiceName;
use vsup_model::time::Moment;

use crate::branch::{History, State, Supervisor};

const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct StateStore {
    pub in_run_dir: State,
    pub histories: BTreeMap<ServiceName, History>,
    pub checkpoint_at: Option<Moment>,
    /// What a boot finds, with the clock's reading.
    on_disk: (State, Moment),
    /// A failed write, which is retried until the disk works or vsup ends.
    unwritten: Option<(State, Moment)>,
}

impl StateStore {
    pub fn keep(&mut self, supervisor: &Supervisor, now: Moment, disk_works: bool) {
        let state = supervisor.state();
        let histories = supervisor.histories();
        if !state.is_stored_as(&self.in_run_dir)
            || !state.has_same_counts(&self.in_run_dir)
            || histories != self.histories
        {
            self.in_run_dir = state.clone();
            self.histories = histories;
        }
        let (submitted, _) = self.unwritten.as_ref().unwrap_or(&self.on_disk);
        if !state.is_stored_as(submitted) || self.checkpoint_at.is_some_and(|at| at <= now) {
            self.unwritten = Some((state.clone(), now));
            self.checkpoint_at = None;
        }
        if disk_works && let Some(written) = self.unwritten.take() {
            self.on_disk = written;
        }
        let next = self.checkpoint_at.unwrap_or(now + CHECKPOINT_EVERY);
        self.checkpoint_at = state.is_timing().then_some(next);
    }

    /// Stores what the daemon stores after an orderly stop.
    pub fn flush(&mut self, supervisor: &Supervisor, now: Moment, disk_works: bool) {
        self.checkpoint_at = Some(now);
        self.keep(supervisor, now, disk_works);
        for history in self.histories.values_mut() {
            history.retry_at = None;
            history.streak = 0;
        }
    }

    pub fn vsup_ended(&mut self) {
        self.unwritten = None;
        self.checkpoint_at = None;
    }

    /// Returns the reading that the clock goes on from.
    pub fn reboot(&mut self) -> Moment {
        self.in_run_dir = self.on_disk.0.clone();
        self.histories.clear();
        self.on_disk.1
    }
}
