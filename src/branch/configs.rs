//! Reloads the branch's config. Also stores copies of the config in use and of the last valid one,
//! for the next vsup process to fall back on.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use vsup_host::ipc::Refusal;
use vsup_host::ipc::server::Reply;
use vsup_host::process::Launch;
use vsup_host::store::atomic::{Durability, PUBLIC};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::{atomic, off_loop};
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::texts::Texts;
use vsup_policy::branch::Event;

use super::{Daemon, Input, Shared, joined};
use crate::branch::protocol::Reloaded;
use crate::probe::Prober;

const FORMAT: Format = Format { kind: "config", version: 2 };

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    /// Only the main config file, as stored by format version 1, which had no `services.d`.
    Main(String),
    All(Texts),
}

fn read_stored(file: &Sealed) -> Option<Texts> {
    Some(match file.read().ok()?? {
        Stored::Main(text) => text.into(),
        Stored::All(texts) => texts,
    })
}

/// Returns the stored text of the config with which the running services were started, or else that
/// of the last valid config.
pub fn last_used_texts(dirs: &Dirs) -> Option<Texts> {
    Configs::new(Path::new(""), dirs).last_texts()
}

pub struct Loaded {
    pub config: Config,
    pub texts: Texts,
}

impl Loaded {
    pub fn read(path: &Path) -> Result<Self, InvalidFile> {
        let texts = Texts::read(path)?;
        Ok(Self { config: Config::from_texts(path, &texts)?, texts })
    }
}

pub struct Configs {
    pub path: PathBuf,
    /// A copy, in `RUN_DIR`, of the config with which the running services were started.
    /// `last_good` alone would not do, because it is in `STATE_DIR`, which may be unwritable.
    in_use: Sealed,
    last_good: Sealed,
    /// When the latest completed reload began. The result of a reload that began earlier is out of
    /// date, and is discarded.
    reloaded_at: Instant,
}

impl Configs {
    pub fn new(path: &Path, dirs: &Dirs) -> Self {
        Self {
            path: path.to_owned(),
            in_use: Sealed::for_this_boot(FORMAT, &dirs.run.join("config")),
            last_good: Sealed::durable(FORMAT, &dirs.state.join("config")),
            reloaded_at: Instant::now(),
        }
    }

    /// Returns the config that vsup last ran with. `None` if no valid one is stored, or if its text
    /// equals `known`.
    pub fn last_other_than(&self, known: Option<&Texts>) -> Option<Config> {
        let texts = self.last_texts()?;
        if Some(&texts) == known {
            return None;
        }
        Config::from_texts(&self.path, &texts).ok()
    }

    fn last_texts(&self) -> Option<Texts> {
        read_stored(&self.in_use).or_else(|| read_stored(&self.last_good))
    }

    pub fn keep(&self, shared: &Shared, texts: Texts) {
        if self.in_use.write(&texts).is_err() {
            let _ = self.in_use.remove();
        }
        let file = self.last_good.clone();
        let path = self.path.clone();
        let dirs = shared.dirs.clone();
        shared.writer.submit("config", move || {
            note_dirs(&path, &dirs);
            if read_stored(&file).as_ref() == Some(&texts) {
                return Ok(());
            }
            atomic::make_dir(&dirs.state, 0o700, Durability::PowerCut)?;
            file.write(&texts)
        });
    }
}

/// Records vsup's state, run and log directories in a file beside the config, so that vsup still
/// finds them if the config is later emptied by accident. Errors are ignored: if the config's
/// directory is read-only, the config cannot be emptied either.
fn note_dirs(config: &Path, dirs: &Dirs) {
    let note = Dirs::note_path(config);
    if *dirs == Dirs::branch() {
        let _ = atomic::remove_if_present(&note);
    } else if Dirs::last_used(config).as_ref() != Some(dirs)
        && let Ok(json) = dirs.as_note()
    {
        let _ = atomic::replace(&note, &json, PUBLIC, Durability::PowerCut);
    }
}

impl Daemon {
    pub(super) fn reload(&self, reply: Option<Reply>) {
        let shared = self.shared.clone();
        let path = self.configs.path.clone();
        let began = Instant::now();
        spawn_local(async move {
            let loaded = off_loop(move || Ok(Box::new(Loaded::read(&path)?))).await;
            let loaded = loaded.map_err(|error| format!("{error:#}"));
            shared.send(Input::Loaded(began, loaded, reply)).await;
        });
    }

    pub(super) fn reloaded(
        &mut self,
        began: Instant,
        loaded: Result<Box<Loaded>, String>,
        reply: Option<Reply>,
    ) {
        if began < self.configs.reloaded_at {
            let answer = loaded.map(|_| Reloaded::default()).map_err(Refusal::InvalidFile);
            if let Some(reply) = reply {
                reply.send(answer);
            }
            return;
        }
        self.configs.reloaded_at = began;
        let loaded = loaded.and_then(|loaded| {
            if loaded.config.dirs == self.shared.dirs {
                return Ok(loaded);
            }
            let path = self.configs.path.display();
            Err(format!(
                "{path}: state_dir, run_dir and log_dir change only when vsup is restarted"
            ))
        });
        let refusal =
            loaded.as_ref().err().map(|why| format!("the last reload was refused: {why}"));
        self.shared.warn("reload", refusal);
        let answer = loaded.map(|loaded| {
            let (event, changes) = self.apply(*loaded);
            self.shared.warn("config", None);
            self.handle(vec![event]);
            self.check_prerequisites(None);
            changes
        });
        if let Some(reply) = reply {
            reply.send(answer.map_err(Refusal::InvalidFile));
        }
    }

    pub(super) fn apply(&mut self, loaded: Loaded) -> (Event, Reloaded) {
        let old = std::mem::replace(&mut self.config, loaded.config);
        let changes = changes(&old, &self.config);
        self.shared.warn("removed", joined(&changes.warnings));
        // Have the next check of the prerequisites read the serial again.
        self.checked.identifying.take().inspect(|earlier| earlier.abort());
        if old.maintenance.reachable != self.config.maintenance.reachable {
            self.watch_reachable();
        }
        if old.reserved_memory != self.config.reserved_memory {
            self.reserve_room();
        }
        self.initiator.configure(self.config.tunnel.clone());
        self.watch_units();
        self.configs.keep(&self.shared, loaded.texts);
        (Event::Configured(Box::new(self.config.clone())), changes)
    }

    /// Limits the services through cgroups, so that they leave enough resources for the rescue
    /// tunnel and login. A failure is only logged, because the limits are on by default and many
    /// containers have no cgroup controllers.
    pub(super) fn reserve_room(&self) {
        let cgroups =
            self.shared.cgroups.as_ref().context("there is no writable cgroup2 hierarchy");
        if let Err(error) =
            cgroups.and_then(|cgroups| cgroups.reserve_room(self.config.reserved_memory))
        {
            tracing::info!("cannot reserve room for a rescue: {error:#}");
        }
    }

    pub(super) fn watch_reachable(&mut self) {
        if let Some(task) = self.reachable.take() {
            task.abort();
        }
        let Some(check) = self.config.maintenance.reachable.clone() else { return };
        let shared = Rc::clone(&self.shared);
        self.reachable = Some(spawn_local(async move {
            let prober = Prober { reaper: &shared.reaper, launch: &Launch::default() };
            prober.repeat(&check, async |health| shared.tell(Event::Reachable(health)).await).await;
        }));
    }
}

fn changes(old: &Config, new: &Config) -> Reloaded {
    let mut changes = Reloaded::default();
    for service in &new.services {
        match old.services.iter().find(|before| before.name == service.name) {
            None => changes.added.push(service.name.to_string()),
            Some(before) if before.run() != service.run() => {
                let was_unit = before.run().is_none();
                let names = if was_unit { &mut changes.added } else { &mut changes.restarted };
                names.push(service.name.to_string())
            }
            Some(_) => {}
        }
    }
    for before in &old.services {
        if !new.services.iter().any(|service| service.name == before.name) {
            changes.removed.push(before.name.to_string());
            if before.critical {
                let warning =
                    format!("the critical service {} is gone from the config", before.name);
                changes.warnings.push(warning);
            }
        }
    }
    changes
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Stored);
}
