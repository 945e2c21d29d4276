//! Keeps the rescue kit and the initramfs current, each time that the policy asks for that.

pub mod job;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use job::{Outcome, Task, UpkeepJob};
use nix::sys::signal::SIGKILL;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use vsup_host::process::helper::Helper;
use vsup_model::fallback::{BootCredential, BootRequest, Fallbacks, Upkeep};
use vsup_model::snapshot::ControllerKey;
use vsup_policy::branch::KitEvent;
use vsup_rescue::kit::{Kit, Programs};

use super::{Daemon, Shared};
use crate::boot::keys::{self, BootKeys};

const JOB_TIMEOUT: Duration = Duration::from_secs(1800);
/// How long after a failed build of the initramfs the next may start. Each build writes to flash.
const REBUILD_AFTER: Duration = Duration::from_secs(6 * 3600);
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Keeper {
    shared: Rc<Shared>,
    pub programs: Rc<Programs>,
    /// What to do at the next check. `None` until the policy has asked for one.
    wanted: RefCell<Option<Wanted>>,
    is_due: Notify,
    proof: RefCell<Option<oneshot::Sender<Result<(), String>>>>,
    reported: RefCell<Fallbacks>,
    /// `None` unless `vsup boot enable` is in force.
    boot_keys: RefCell<Option<BootKeys>>,
    /// Whether a controller has answered a request for the initramfs's key, since vsup started.
    has_asked: Cell<bool>,
    /// Whether the policy lets the box's files be copied now.
    may_copy: Cell<bool>,
    failed_build: RefCell<Option<(Instant, String)>>,
}

#[derive(Clone)]
struct Wanted {
    job: UpkeepJob,
    has_kit: bool,
}

/// What the disk says of the kit and the initramfs.
pub struct Stored {
    kit: Option<Kit>,
    boot_keys: Option<BootKeys>,
}

impl Stored {
    pub fn read(state_dir: &Path, config: &Path) -> Self {
        let boot_keys = crate::boot::is_enabled(config).then(|| keys::read(state_dir));
        Self { kit: Some(Kit::kept(state_dir)).filter(Kit::exists), boot_keys }
    }

    pub fn has_kit(&self) -> bool {
        self.kit.is_some()
    }
}

impl Keeper {
    pub(super) fn start(shared: Rc<Shared>) -> Rc<Self> {
        let keeper = Rc::new(Self {
            shared,
            programs: Rc::default(),
            wanted: RefCell::default(),
            is_due: Notify::new(),
            proof: RefCell::default(),
            reported: RefCell::default(),
            boot_keys: RefCell::default(),
            has_asked: Cell::new(false),
            may_copy: Cell::new(false),
            failed_build: RefCell::default(),
        });
        spawn_local(keeper.clone().serve());
        spawn_local(keeper.clone().report_fallbacks());
        keeper
    }

    /// Takes in what is on the disk, and whether the config wants a kit.
    pub fn configure(&self, stored: Stored, has_kit: bool) -> KitEvent {
        let is_kit_missing = stored.kit.is_none();
        self.programs.set_spare(stored.kit.filter(|_| has_kit));
        let is_enabled = stored.boot_keys.is_some();
        // The keys in memory are newer than the file, while its write is under way.
        let known = self.boot_keys.take().filter(|_| is_enabled);
        self.has_asked.set(self.has_asked.get() && known.is_some());
        self.boot_keys.replace(known.or(stored.boot_keys));
        let Fallbacks { kit, initramfs } = &mut *self.reported.borrow_mut();
        if is_kit_missing && *kit == Upkeep::Current {
            *kit = Upkeep::outdated("it is missing");
        }
        for (upkeep, is_on) in [(&mut *kit, has_kit), (&mut *initramfs, is_enabled)] {
            if !is_on {
                *upkeep = Upkeep::Off;
            } else if *upkeep == Upkeep::Off {
                *upkeep = Upkeep::Unchecked;
            }
        }
        KitEvent::Checked(Fallbacks { kit: kit.clone(), initramfs: initramfs.clone() })
    }

    /// Forgets what is known of the initramfs, so that it is built at once if need be.
    pub fn start_over(&self) {
        self.failed_build.take();
        self.reported.borrow_mut().initramfs = Upkeep::Off;
    }

    pub fn is_boot_enabled(&self) -> bool {
        self.boot_keys.borrow().is_some()
    }

    pub fn kit_tried(&self, outcome: Result<(), String>) {
        if let Some(waiting) = self.proof.take() {
            let _ = waiting.send(outcome);
        }
    }

    pub fn boot_request(&self, controller: &ControllerKey) -> Option<BootRequest> {
        let keys = self.boot_keys.borrow();
        Some(BootRequest { held: keys.as_ref()?.get(controller).map(|held| held.id.clone()) })
    }

    /// Takes a controller's answer to a [`BootRequest`].
    pub fn take_boot_key(&self, controller: ControllerKey, given: Option<Box<BootCredential>>) {
        self.has_asked.set(true);
        let mut keys = self.boot_keys.borrow_mut();
        let Some((keys, given)) = keys.as_mut().zip(given) else { return };
        keys.insert(controller, *given);
        let file = keys::file(&self.shared.dirs.state);
        let keys = keys.clone();
        self.shared.writer.submit("boot-keys", move || file.write(&keys));
    }

    async fn report_fallbacks(self: Rc<Self>) {
        loop {
            let changed = self.programs.changed();
            if let Some(why) = self.programs.why_on_kit() {
                self.shared.tell(KitEvent::InUse(Some(why)).into()).await;
            }
            changed.await;
        }
    }

    async fn serve(self: Rc<Self>) {
        loop {
            self.is_due.notified().await;
            let Some(Wanted { job, has_kit }) = self.wanted.take() else { continue };
            if has_kit {
                let kit = self.refresh_kit(&job).await;
                self.report(|all| &mut all.kit, kit).await;
            } else if let Outcome::Failed(why) = self.run(&job, Task::RemoveKit).await {
                tracing::warn!("cannot remove the rescue kit: {why}");
            }
            if self.is_boot_enabled() && self.has_asked.get() {
                let initramfs = self.refresh_initramfs(&job).await;
                self.report(|all| &mut all.initramfs, initramfs).await;
            }
        }
    }

    /// Tells the policy of a result, unless that part has been turned off meanwhile.
    async fn report(&self, part: impl FnOnce(&mut Fallbacks) -> &mut Upkeep, found: Upkeep) {
        let mut all = self.reported.borrow().clone();
        let known = part(&mut all);
        if *known != Upkeep::Off {
            *known = found;
        }
        self.reported.replace(all.clone());
        self.shared.tell(KitEvent::Checked(all).into()).await;
    }

    async fn refresh_kit(&self, job: &UpkeepJob) -> Upkeep {
        let mut outcome = self.run(job, Task::CheckKit).await;
        if let Outcome::Differs = outcome {
            let (sender, tried) = oneshot::channel();
            self.proof.replace(Some(sender));
            self.shared.tell(KitEvent::Drafted.into()).await;
            outcome = match tried.await {
                Ok(Ok(())) => self.run(job, Task::KeepDraft).await,
                Ok(Err(why)) => Outcome::Failed(why),
                Err(_) => Outcome::Differs,
            };
        }
        if matches!(outcome, Outcome::Done) && self.reported.borrow().kit != Upkeep::Off {
            self.programs.set_spare(Some(Kit::kept(&job.dirs.state)));
        }
        outcome.into()
    }

    async fn refresh_initramfs(&self, job: &UpkeepJob) -> Upkeep {
        self.shared.writer.settled(STORE_TIMEOUT).await;
        let checked = self.run(job, Task::CheckInitramfs).await;
        let Outcome::Differs = checked else { return checked.into() };
        if let Some((_, why)) =
            self.failed_build.borrow().as_ref().filter(|(at, _)| at.elapsed() < REBUILD_AFTER)
        {
            return Upkeep::outdated(why);
        }
        if !self.may_copy.get() {
            return Upkeep::outdated("it is built once all is well, and no change is open");
        }
        tracing::info!("building the initramfs");
        let built = self.run(job, Task::BuildInitramfs).await;
        if let Outcome::Failed(why) = &built {
            self.failed_build.replace(Some((Instant::now(), why.clone())));
        }
        built.into()
    }

    async fn run(&self, job: &UpkeepJob, task: Task) -> Outcome {
        let running = async {
            let job = UpkeepJob { task, ..job.clone() };
            let mut helper = Helper::spawn(&self.shared.reaper, &job, File::open("/")?)?;
            let report = tokio::time::timeout(JOB_TIMEOUT, helper.next_report()).await;
            if report.is_err() {
                helper.process.kill_group();
            }
            helper.end(SIGKILL).await;
            report?
        };
        running.await.unwrap_or_else(|error: anyhow::Error| Outcome::Failed(format!("{error:#}")))
    }
}

impl From<Outcome> for Upkeep {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Done => Self::Current,
            Outcome::Differs => Self::outdated("it differs from the box"),
            Outcome::Failed(problem) | Outcome::PutOff(problem) => Self::Outdated { problem },
        }
    }
}

impl Daemon {
    pub(super) fn check_fallbacks(&self) {
        let has_kit = self.config.rescue_kit;
        if !has_kit && !self.checked.has_kit && !self.keeper.is_boot_enabled() {
            return;
        }
        let job = UpkeepJob {
            config: self.configs.path.clone(),
            dirs: self.shared.dirs.clone(),
            tunnel: self.config.tunnel.clone(),
            login: self.config.login,
            task: Task::CheckKit,
        };
        self.keeper.wanted.replace(Some(Wanted { job, has_kit }));
        self.keeper.is_due.notify_one();
    }

    /// Has the tunnel and the login run from a new kit while the policy proves it, and from the kit
    /// alone in an initramfs. Also tells the keeper whether it may build.
    pub(super) fn choose_programs(&self) {
        let state = &self.shared.dirs.state;
        let only = if self.is_in_initramfs() {
            Some(Kit::kept(state))
        } else {
            self.supervisor.is_proving_kit().then(|| Kit::draft(state))
        };
        self.keeper.programs.insist_on(only);
        self.keeper.may_copy.set(self.supervisor.may_copy_system());
    }
}
