//! Stores the policy's state: in `RUN_DIR` for the next vsup, in `STATE_DIR` for the next boot.
//!
//! While `STATE_DIR` is not mounted, vsup cannot read the last boot's state. It runs on a
//! provisional state, which the stored state replaces after the mount. The exception is a branch
//! that enters maintenance mode before the mount: it raises an alarm, and must remember to clear
//! that alarm later. vsup then keeps the new state in place of the stored one, and stores it beside
//! the config until it can be written to `STATE_DIR`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_model::config::dirs::Dirs;
use vsup_model::name::ServiceName;
use vsup_model::status::Mode;
use vsup_model::time::Moment;
use vsup_policy::branch::{History, State, Supervisor};

use super::clock::{Clock, Reading};

const FORMAT: Format = Format { kind: "state", version: 1 };
/// How often the supervisor's clock is stored while a timer depends on it. After a power cut the
/// clock resumes from the stored reading, so a timer, such as a maintenance hold, runs at most this
/// much too long.
const CHECKPOINT_EVERY: Duration = Duration::from_secs(60);

type Histories = BTreeMap<ServiceName, History>;

#[derive(Serialize, Deserialize)]
struct Stored {
    clock: Reading,
    #[serde(rename = "memory")]
    state: State,
    /// Each service's history. Stored only in the `RUN_DIR` copy.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    services: Histories,
    /// True if vsup began with an empty state because `STATE_DIR` was not mounted. The state in
    /// `STATE_DIR` replaces such a state after the mount. This flag is stored only in the `RUN_DIR`
    /// copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    provisional: bool,
}

pub struct Restored {
    pub clock: Clock,
    pub state: State,
    pub services: Histories,
    /// A warning that says why the stored state could not be read, if it could not.
    pub problem: Option<String>,
}

/// A file for the state, and the thread that writes it.
struct StateFile {
    file: Sealed,
    writer: Writer,
}

pub struct StateStore {
    durable: StateFile,
    /// The copy of the state in `RUN_DIR`. It has a writer thread of its own, so that it stays
    /// current however slow the disk under `STATE_DIR` is.
    volatile: StateFile,
    /// The copy of the state that was stored beside the config while `STATE_DIR` was not mounted.
    /// It is deleted once `durable` has been written.
    superseded: Option<Sealed>,
    provisional: bool,
    on_disk: State,
    in_run_dir: (State, Histories),
    checkpoint_at: Option<Moment>,
    shut_down: bool,
}

impl StateStore {
    pub fn open(
        dirs: &Dirs,
        config: &Path,
        mounted: bool,
        is_own_beside_config: bool,
        writer: Writer,
    ) -> Result<(Self, Restored)> {
        let durable = if mounted { in_state_dir(dirs) } else { beside(config) };
        let superseded = if mounted && is_own_beside_config { Some(beside(config)) } else { None };
        let volatile = in_run_dir(dirs);
        let (on_disk, problem) = match durable.read::<Stored>() {
            Ok(stored) if mounted || is_own_beside_config => (stored, None),
            // Ignore the state stored beside the config, because it belongs to another box.
            Ok(_) => (None, None),
            Err(error) => (None, Some(format!("the stored state is lost: {error:#}"))),
        };
        let newer = superseded.as_ref().and_then(|file| file.read::<Stored>().ok().flatten());
        let in_run_dir = volatile.read::<Stored>().ok().flatten();
        let in_run_dir = in_run_dir.filter(|stored| stored.clock.is_of_this_boot());
        // Choose between the state in `RUN_DIR` and the state on the disk. Prefer the one in
        // `RUN_DIR`, unless it is only a stand-in for an unmounted `STATE_DIR`, or is older, as it
        // can be if `RUN_DIR` became read-only.
        let latest = match (in_run_dir.as_ref(), newer.as_ref().or(on_disk.as_ref())) {
            (Some(run), Some(disk))
                if !run.provisional && !disk.clock.is_later_in_the_same_boot(&run.clock) =>
            {
                Some(run)
            }
            (run, disk) => disk.or(run),
        };
        let restored = Restored {
            clock: Clock::resume(latest.map(|stored| &stored.clock)),
            state: latest.map(|stored| stored.state.clone()).unwrap_or_default(),
            services: in_run_dir.as_ref().map(|stored| stored.services.clone()).unwrap_or_default(),
            problem: if in_run_dir.is_none() { problem } else { None },
        };
        let state_store = Self {
            durable: StateFile { file: durable, writer },
            volatile: StateFile { file: volatile, writer: Writer::start("run-writer")? },
            superseded: if newer.is_some() { superseded } else { None },
            provisional: !mounted && latest.is_none_or(|stored| stored.provisional),
            on_disk: on_disk.map(|stored| stored.state).unwrap_or_default(),
            in_run_dir: (restored.state.clone(), restored.services.clone()),
            checkpoint_at: None,
            shut_down: false,
        };
        Ok((state_store, restored))
    }

    /// Stores the supervisor's state in the background, if it has changed or the stored clock
    /// reading is due for an update.
    pub fn keep(&mut self, supervisor: &Supervisor, clock: &Clock) {
        let state = supervisor.state();
        let services = supervisor.histories();
        let now = clock.now().at;
        self.provisional &= supervisor.mode() == Mode::Normal;
        let (kept, kept_services) = &self.in_run_dir;
        if !state.is_stored_as(kept) || !state.has_same_counts(kept) || services != *kept_services {
            self.write_volatile(state, services, clock);
        }
        if !state.is_stored_as(&self.on_disk) || self.checkpoint_at.is_some_and(|at| at <= now) {
            self.write_durable(state, clock);
        }
        let next = self.checkpoint_at.unwrap_or(now + CHECKPOINT_EVERY);
        self.checkpoint_at = state.is_timing().then_some(next);
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.checkpoint_at
    }

    /// Marks an orderly shutdown, so that the next vsup starts each service without its restart
    /// backoff. A service that an operator stopped stays stopped.
    pub fn forget_backoff(&mut self) {
        self.shut_down = true;
    }

    pub async fn flush(&mut self, supervisor: &Supervisor, clock: &Clock, limit: Duration) {
        self.provisional &= supervisor.mode() == Mode::Normal;
        let state = supervisor.state();
        let mut services = supervisor.histories();
        if self.shut_down {
            for history in services.values_mut() {
                history.retry_at = None;
                history.streak = 0;
            }
        }
        self.write_volatile(state, services, clock);
        self.write_durable(state, clock);
        self.volatile.writer.settled(limit).await;
        self.durable.writer.settled(limit).await;
    }

    pub fn problems(&self) -> Vec<String> {
        [self.durable.writer.problems(), self.volatile.writer.problems()].concat()
    }

    fn write_volatile(&mut self, state: &State, services: Histories, clock: &Clock) {
        self.in_run_dir = (state.clone(), services.clone());
        let stored = Stored {
            clock: clock.reading(),
            state: state.clone(),
            services,
            provisional: self.provisional,
        };
        let file = self.volatile.file.clone();
        // Delete the `RUN_DIR` copy if it cannot be updated. The next vsup prefers this copy to the
        // one on the disk, so a stale copy is worse than none.
        self.volatile.writer.submit("state", move || {
            let written = file.write(&stored);
            if written.is_err() {
                let _ = file.remove();
            }
            written
        });
    }

    fn write_durable(&mut self, state: &State, clock: &Clock) {
        self.on_disk = state.clone();
        self.checkpoint_at = None;
        if self.provisional {
            return;
        }
        let stored = Stored {
            clock: clock.reading(),
            state: state.clone(),
            services: Histories::new(),
            provisional: false,
        };
        let file = self.durable.file.clone();
        let superseded = self.superseded.clone();
        self.durable.writer.submit("state", move || {
            file.write(&stored)?;
            if let Some(superseded) = &superseded {
                superseded.remove()?;
            }
            Ok(())
        });
    }
}

pub fn beside(config: &Path) -> Sealed {
    Sealed::durable(FORMAT, &Dirs::beside(config, "state"))
}

pub fn forget_in_state_dir(dirs: &Dirs) -> Result<()> {
    forget(&in_state_dir(dirs))
}

pub fn forget_in_run_dir(dirs: &Dirs) -> Result<()> {
    forget(&in_run_dir(dirs))
}

/// Resets the policy's state in `file`. The stored clock and the services' histories are kept,
/// because the deadline of an unconfirmed `vsup change` and the running services still depend on
/// them.
fn forget(file: &Sealed) -> Result<()> {
    let Ok(Some(stored)) = file.read::<Stored>() else { return Ok(()) };
    file.write(&Stored { state: State::default(), ..stored }).or_else(|_| file.remove())
}

fn in_state_dir(dirs: &Dirs) -> Sealed {
    Sealed::durable(FORMAT, &dirs.state.join("state"))
}

fn in_run_dir(dirs: &Dirs) -> Sealed {
    Sealed::for_this_boot(FORMAT, &dirs.run.join("state"))
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Stored);
}
