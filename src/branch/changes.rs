//! Implements `vsup change`, which undoes an operator's edits unless they are confirmed in time.
//! Saves and restores the files, runs the undo command, and replies to the operator.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};
use vsup_host::ipc::Refusal;
use vsup_host::process::{Child, Launch};
use vsup_host::store::saved::Restored;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::change::{Change, listed};
use vsup_model::config::command::Command;
use vsup_model::config::texts;
use vsup_model::failure::Exit;
use vsup_model::time::brief;
use vsup_policy::branch::Event;
use vsup_policy::branch::change::{Done, Job, Restoration};

use super::change_store::{ChangeRecord, ChangeStore, Stage};
use super::protocol::Changed;
use super::{Daemon, Input, STORE_TIMEOUT, Shared};

const COMMAND: Format = Format { kind: "undo", version: 1 };
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const RESTORE_TRIES: u32 = 3;
const RESTORE_PAUSE: Duration = Duration::from_secs(2);
const FAILURES_TOLD: usize = 3;
const CLOSE_PAUSE: Duration = Duration::from_secs(30);

pub struct Changes {
    shared: Rc<Shared>,
    store: ChangeStore,
    config: PathBuf,
    record: RefCell<Option<Arc<ChangeRecord>>>,
    /// True if an earlier vsup process started the undo command, and ended before the undo was
    /// complete.
    was_cut_off: Cell<bool>,
    /// The undo command that an earlier vsup has started, if it still runs.
    adopted: RefCell<Option<Child>>,
    /// The result of the last save, confirmation or restore: its warnings, or why it failed.
    outcome: RefCell<Result<Vec<String>, String>>,
}

/// If an earlier vsup was interrupted while it put a change's saved files back, finishes that
/// restore and returns true. Call this before reading the config or starting a service, which would
/// otherwise see a mix of old and new files.
pub fn finish_restore(store: &ChangeStore) -> bool {
    let is_due = store.stage() == Some(Stage::Undoing) && store.ensure_thawed().is_ok();
    let Ok(Some(record)) = store.read() else { return false };
    if is_due {
        let _ = store.writable(|store| store.restore(&record));
    }
    is_due
}

impl Changes {
    /// Opens the change store. Also returns any change that an earlier vsup process left
    /// unfinished, and whether its undo has begun.
    pub fn open(shared: Rc<Shared>, config: &Path) -> (Rc<Self>, Option<(Change, bool)>) {
        let store = ChangeStore::new(&shared.dirs, config);
        let stage = store.stage();
        let record = store.read();
        shared.warn("change", record.as_ref().err().map(|error| format!("{error:#}")));
        let record = record.ok().flatten().map(Arc::new);
        let found =
            record.as_ref().map(|record| (record.change.clone(), stage != Some(Stage::Open)));
        let adopted = match command_file(&shared).read() {
            Ok(Some(identity)) if record.is_some() => Child::adopt(&shared.reaper, &identity),
            Ok(_) | Err(_) => None,
        };
        let changes = Self {
            adopted: adopted.into(),
            shared,
            store,
            config: config.to_owned(),
            record: record.into(),
            was_cut_off: (stage == Some(Stage::Restored)).into(),
            outcome: Ok(Vec::new()).into(),
        };
        (changes.into(), found)
    }

    pub fn start(self: Rc<Self>, job: Job) {
        spawn_local(async move {
            if job != Job::Look {
                // Wait for vsup's state, with its clock and any raised alarm, to reach the disk
                // first. Saving, confirming or undoing a change may be followed by a reboot.
                self.shared.writer.settled(STORE_TIMEOUT).await;
            }
            let record = self.record.borrow().clone();
            let done = match (job, record) {
                (Job::Save(change), _) => Done::Save(self.save(*change).await),
                (Job::Look, Some(record)) => Done::Look(self.look(record).await),
                (Job::Confirm, Some(record)) => Done::Confirm(self.confirm(record).await),
                (Job::Restore, Some(record)) => Done::Restore(self.restore(record).await),
                (Job::RunUndo, Some(record)) => Done::RunUndo(self.run_undo(&record).await),
                (Job::Close, _) => self.close().await,
                (_, None) => return,
            };
            self.shared.tell(Event::Change(done)).await;
        });
    }

    /// Runs `work` on the change store in another thread, and waits for it with no time limit.
    /// After a timeout `work` could still be writing, and would collide with the next step of the
    /// change.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ChangeStore) -> Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let store = self.store.clone();
        let done = spawn_blocking(move || work(&store)).await.map_err(|error| error.to_string())?;
        done.map_err(|error| format!("{error:#}"))
    }

    /// Like `on_disk`, but works even if `STATE_DIR` is mounted read-only. Used for the steps that
    /// end a change.
    async fn on_writable_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ChangeStore) -> Result<T> + Send + 'static,
    ) -> Result<T, String> {
        self.on_disk(|store| store.writable(work)).await
    }

    async fn save(&self, change: Change) -> Result<(), String> {
        let lacks_drill = change.plan.auto && change.baseline.tunnel.is_none();
        let saved = self.on_disk(|store| store.save(change)).await;
        self.note_outcome(saved.map(|(record, mut warnings)| {
            self.record.replace(Some(record.into()));
            self.was_cut_off.set(false);
            self.shared.warn("change", None);
            if lacks_drill {
                let warning =
                    "a drill does not pass now, so --auto cannot compare the tunnel afterwards";
                warnings.push(warning.into());
            }
            warnings
        }))
    }

    async fn look(&self, record: Arc<ChangeRecord>) -> Option<u64> {
        let before = record.saved.stamp;
        let stamp = self.on_disk(move |store| record.saved.stamp(&store.exempt())).await;
        stamp.ok().filter(|stamp| *stamp != before)
    }

    async fn confirm(&self, record: Arc<ChangeRecord>) -> Result<(), String> {
        let confirmed = self.on_writable_disk(move |store| store.confirm(&record)).await;
        if confirmed.is_ok() {
            self.record.take();
        }
        self.note_outcome(confirmed.map(|()| Vec::new()))
    }

    async fn restore(&self, record: Arc<ChangeRecord>) -> Restoration {
        let mut restored = Restored::default();
        for tried in 0..RESTORE_TRIES {
            sleep(RESTORE_PAUSE * tried).await;
            let record = record.clone();
            let earlier = std::mem::take(&mut restored);
            let outcome = self.on_writable_disk(move |store| store.restore(&record)).await;
            restored = outcome
                .unwrap_or_else(|error| Restored { failures: vec![error], ..Restored::default() });
            restored.unkept.extend(earlier.unkept);
            restored.set_aside.extend(earlier.set_aside);
            if restored.failures.is_empty() {
                break;
            }
        }
        let rejected = self.store.rejected_by(&record).join("new");
        tracing::info!("any rejected files are in {}", rejected.display());
        let config = self.config.clone();
        let has_failed = !restored.failures.is_empty();
        let last_steps = self.on_writable_disk(move |store| {
            let config_paths = [texts::services_d(&config), config];
            let has_config = config_paths.iter().any(|path| record.saved.covers(path));
            let copies = if has_failed { store.keep_copies(&record).ok() } else { None };
            Ok((has_config, copies))
        });
        let (has_config, copies) = last_steps.await.unwrap_or_default();
        if has_config {
            self.shared.send(Input::HangUp).await;
        }
        let _ = self.note_outcome(Ok(Vec::new()));
        Restoration { is_whole: !has_failed, problem: problem_of(&restored, copies) }
    }

    async fn run_undo(&self, record: &ChangeRecord) -> Option<String> {
        if let Some(child) = self.adopted.take() {
            return self.await_command(child).await.err().map(command_failed);
        }
        let is_first = !self.was_cut_off.get();
        let runs = self.on_writable_disk(move |store| Ok(store.begin_command(is_first))).await;
        let line = record.change.plan.undo.as_ref()?;
        if runs == Ok(false) {
            return Some("the undo command was cut off twice, and is not run again".into());
        }
        self.run(line).await.err().map(command_failed)
    }

    /// Runs the operator's undo command `line` in a shell, and waits for it. Background processes
    /// that the command starts, such as a DHCP client, are left running.
    async fn run(&self, line: &str) -> Result<()> {
        let mut launch = Launch::default();
        launch.output = self.shared.output.for_helper("undo");
        let command = Command::new("/bin/sh", &["-c", line]);
        let (child, executed) = launch.spawn(&self.shared.reaper, &command)?;
        if let Some(identity) = child.identity()
            && let Err(error) = command_file(&self.shared).write(&identity)
        {
            tracing::warn!("{error:#}");
        }
        timeout(COMMAND_TIMEOUT, executed).await.unwrap_or(Ok(()))?;
        self.await_command(child).await
    }

    async fn await_command(&self, mut child: Child) -> Result<()> {
        let _output = self.shared.output.for_helper("undo");
        let ended = timeout(COMMAND_TIMEOUT, child.wait()).await;
        let _ = command_file(&self.shared).remove();
        match ended {
            Ok(Exit::Code(0) | Exit::Unknown) => Ok(()),
            Ok(exit) => bail!("{exit}; see `vsup logs undo`"),
            Err(_) => {
                child.kill_group();
                Err(anyhow!("killed after {}", brief(COMMAND_TIMEOUT)))
            }
        }
    }

    /// Ends an undone change by deleting its stored record, and retries until that works. If the
    /// record stayed on the disk, the next vsup would find it and undo the change again.
    async fn close(&self) -> Done {
        while let Err(error) = self.on_writable_disk(ChangeStore::drop_record).await {
            self.shared.warn("change", Some(format!("the undo cannot be ended: {error}")));
            sleep(CLOSE_PAUSE).await;
        }
        self.shared.warn("change", None);
        self.record.take();
        Done::Close
    }

    fn note_outcome(&self, outcome: Result<Vec<String>, String>) -> Result<(), String> {
        self.outcome.borrow_mut().clone_from(&outcome);
        outcome.map(drop)
    }
}

/// Describes what went wrong in a restore, if anything. If some old files could not be put back,
/// `copies` is the directory to which they were moved.
fn problem_of(restored: &Restored, copies: Option<PathBuf>) -> Option<String> {
    let Restored { failures, new_mounts, unkept, set_aside } = restored;
    let mut problems = Vec::new();
    if !failures.is_empty() {
        let told = failures[..failures.len().min(FAILURES_TOLD)].join("; ");
        problems.push(format!("{} could not be put back: {told}", failures.len()));
    }
    problems.extend(copies.map(|dir| format!("the old files are in {}", dir.display())));
    if !new_mounts.is_empty() {
        problems.push(format!("what was mounted at {} is left alone", listed(new_mounts)));
    }
    if !set_aside.is_empty() {
        problems.push(format!("what was too large to copy is kept as {}", listed(set_aside)));
    }
    if !unkept.is_empty() {
        problems.push(format!("{} of the rejected files could not be kept", unkept.len()));
    }
    (!problems.is_empty()).then(|| problems.join("; "))
}

fn command_file(shared: &Shared) -> Sealed {
    Sealed::for_this_boot(COMMAND, &shared.dirs.run.join("undo"))
}

fn command_failed(error: anyhow::Error) -> String {
    format!("the undo command failed: {error:#}")
}

impl Daemon {
    pub(super) fn answer_change_orders(&mut self) {
        if self.awaiting_change.is_empty() || self.supervisor.is_busy_with_change() {
            return;
        }
        let change = self.supervisor.status(self.clock.now()).change;
        let answer = self.changes.outcome.borrow().clone().map_err(Refusal::Failed);
        let answer = answer.map(|mut warnings| {
            let is_open_with_auto =
                change.as_ref().is_some_and(|change| change.auto && change.seconds_left.is_some());
            if is_open_with_auto && self.config.maintenance.reachable.is_none() {
                let warning =
                    "with no `reachable` probe, --auto undoes the change if no controller answers";
                warnings.push(warning.into());
            }
            Changed { change, warnings }
        });
        for reply in self.awaiting_change.drain(..) {
            reply.send(answer.clone());
        }
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(COMMAND, vsup_host::process::Identity);
}
