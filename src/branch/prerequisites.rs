//! Checks that the branch has what it needs to open a rescue tunnel: a snapshot (its stored keys
//! and controller addresses) and charon (strongSwan's IKE daemon).

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use vsup_host::ipc::server::Reply;
use vsup_host::store::off_loop;
use vsup_model::config::Tunnel;
use vsup_model::join::BoxKey;
use vsup_model::name::SnapshotName;
use vsup_model::route::Step;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_model::status::Mode;
use vsup_model::time::Moment;
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::branch::{AttemptId, Consumer, Event, Prerequisites, Update};
use vsup_rescue::alarm::Notifier;
use vsup_rescue::ipsec::program::Program;
use vsup_rescue::snapshot::{Snapshots, Store};

use super::{BoxFiles, Daemon, Input, joined, upkeep};

/// How often vsup looks again for a missing snapshot or a missing charon (the IKE daemon) while in
/// maintenance mode. An operator may install either at any time.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

pub struct Found {
    stored: Result<Snapshots>,
    charon: Result<()>,
    fallbacks: upkeep::Stored,
    /// True if the snapshots are for a different box from the one that wrote vsup's stored state.
    pub is_another_box: bool,
}

impl Found {
    pub fn new(stored: Result<Snapshots>, files: &BoxFiles, tunnel: &Tunnel) -> Self {
        let is_another_box = stored.as_ref().is_ok_and(|stored| files.are_foreign(stored));
        Self {
            stored,
            charon: Program::find(tunnel).map(drop),
            fallbacks: files.fallbacks(),
            is_another_box,
        }
    }
}

#[derive(Default)]
pub struct Checked {
    pub snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub notifiers: BTreeMap<ConsumerKey, Rc<Notifier>>,
    /// The start time of the check that produced these results.
    pub began: Option<Instant>,
    /// The names of the snapshots whose copy in `STATE_DIR` conflicts with their copy beside the
    /// config. vsup tries both copies, and keeps the one that opens a tunnel.
    rivalries: Vec<SnapshotName>,
    /// The last tunnel attempt that was used to decide which copy of a snapshot works.
    proof: Option<AttemptId>,
    is_anything_missing: bool,
    pub has_kit: bool,
    in_maintenance: bool,
    pub deadline: Option<Moment>,
    /// The task that looks at the hardware, once after each start or reload.
    pub identifying: Option<tokio::task::JoinHandle<()>>,
    /// The key for the next rotation. It is only in memory until a controller has certified it.
    next_key: Option<BoxKey>,
}

impl Daemon {
    pub(super) fn box_files(&self) -> BoxFiles {
        BoxFiles::new(&self.shared.dirs, &self.configs.path)
    }

    pub(super) fn check_prerequisites(&self, reply: Option<Reply>) {
        self.check_prerequisites_after(Store::write_back, reply);
    }

    pub(super) fn keep_proven_snapshot(&mut self) {
        let Some(tunnel) = self.supervisor.tunnel() else { return };
        if !self.checked.rivalries.contains(&tunnel.route.name) {
            return;
        }
        if self.checked.proof == Some(tunnel.id) {
            return;
        }
        self.checked.proof = Some(tunnel.id);
        let route = tunnel.route.clone();
        let keep = move |store: &Store| store.keep_proven(&route.name, &route.snapshot);
        self.check_prerequisites_after(keep, None);
    }

    fn check_prerequisites_after(
        &self,
        write: impl FnOnce(&Store) -> Result<()> + Send + 'static,
        reply: Option<Reply>,
    ) {
        let shared = self.shared.clone();
        let began = Instant::now();
        let store = self.snapshot_store.clone();
        let files = self.box_files();
        let tunnel = self.config.tunnel.clone();
        let look = move || Ok(Found::new(write(&store).and(store.load()), &files, &tunnel));
        tokio::task::spawn_local(async move {
            match off_loop(look).await {
                Ok(found) => shared.send(Input::Found(began, Box::new(found), reply)).await,
                Err(error) => tracing::warn!("cannot read the snapshots: {error:#}"),
            }
        });
    }

    pub(super) fn store_snapshot(&self, Update { name, base, snapshot, .. }: Update) {
        let shared = self.shared.clone();
        let store = self.snapshot_store.clone();
        let files = self.box_files();
        let tunnel = self.config.tunnel.clone();
        tokio::task::spawn_local(async move {
            let stored = off_loop(move || {
                files.note_update(&base, &snapshot)?;
                store.update(&name, &base, &snapshot)?;
                let began = Instant::now();
                let stored = store.load();
                if let Ok(stored) = &stored
                    && let Err(error) = files.note_owner(stored)
                {
                    tracing::warn!("{error:#}");
                }
                Ok((began, Found::new(stored, &files, &tunnel)))
            });
            let outcome = match stored.await {
                Ok((began, found)) => {
                    shared.send(Input::Found(began, Box::new(found), None)).await;
                    Ok(())
                }
                Err(error) => Err(format!("{error:#}")),
            };
            shared.tell(Event::SnapshotStored(outcome)).await;
        });
    }

    pub(super) fn recheck_prerequisites(&mut self) {
        let now = self.clock.now().at;
        let in_maintenance = self.supervisor.mode() == Mode::Maintenance;
        let has_entered = in_maintenance && !self.checked.in_maintenance;
        let is_due = self.checked.deadline.take_if(|at| *at <= now).is_some();
        if is_due || has_entered {
            self.check_prerequisites(None);
        }
        self.checked.in_maintenance = in_maintenance;
        let next = self.checked.deadline.unwrap_or(now + RECHECK_EVERY);
        self.checked.deadline =
            (in_maintenance && self.checked.is_anything_missing).then_some(next);
    }

    pub(super) fn apply_prerequisites(&mut self, found: Found) -> [Event; 2] {
        self.checked.has_kit = found.fallbacks.has_kit();
        let fallbacks = self.keeper.configure(found.fallbacks, self.config.rescue_kit);
        let charon = if self.keeper.programs.spare().is_some() { Ok(()) } else { found.charon };
        // Hold on to the snapshots that were read earlier. They stay in use if the disk has since
        // failed or their files have been damaged.
        let known = std::mem::take(&mut self.checked.snapshots);
        let (snapshots, problems) = match found.stored {
            Err(error) => (known, vec![format!("{error:#}")]),
            Ok(Snapshots { mut usable, rivals, damaged, warnings }) => {
                self.shared.warn("snapshot copies", joined(&warnings));
                for (name, snapshot) in known {
                    if damaged.iter().any(|(damaged_name, _)| *damaged_name == name) {
                        usable.push((name, snapshot));
                    }
                }
                self.checked.rivalries = rivals.iter().map(|(name, _)| name.clone()).collect();
                usable.extend(rivals);
                let describe = |(name, why)| format!("snapshot {name} is damaged: {why}");
                (usable, damaged.into_iter().map(describe).collect())
            }
        };
        let problems = joined(&problems);
        let (for_joining, own): (Vec<_>, Vec<_>) =
            snapshots.iter().cloned().partition(|(_, snapshot)| snapshot.is_for_joining());
        let join_snapshot = for_joining.into_iter().next();
        if join_snapshot.is_some() || own.iter().any(|(_, snapshot)| snapshot.has_joined()) {
            self.identify_hardware();
        }
        let missing = match (own.is_empty(), &problems, charon) {
            (true, None, _) if join_snapshot.is_some() => {
                Some(Step::Snapshot.failed("this box has not joined the fleet yet"))
            }
            (true, None, _) => {
                Some(Step::Snapshot.failed("no snapshot; run `vsup snapshot import FILE`"))
            }
            (true, Some(why), _) => {
                Some(Step::Snapshot.failed(format!("no usable snapshot: {why}")))
            }
            (false, _, charon) => charon.err().map(|error| Step::Charon.failed(error)),
        };
        let mut warnings = Vec::new();
        // If no snapshot is usable, `missing` already reports the problems, so do not repeat them.
        if !snapshots.is_empty() {
            warnings.extend(problems);
        }
        for (_, snapshot) in &snapshots {
            warnings.extend(vsup_model::config::snapshot_rules::warnings(snapshot));
        }
        self.shared.warn("snapshots", joined(&warnings));
        self.initiator.learn(snapshots.iter().map(|(_, snapshot)| &**snapshot));
        self.checked.snapshots = snapshots;
        self.checked.is_anything_missing =
            missing.is_some() && (join_snapshot.is_none() || !own.is_empty());
        let hostname =
            nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        // Rebuild the clients that deliver alarms each time, so that a reload also re-reads the
        // `ca` file of each alarm consumer.
        let mut notifiers = BTreeMap::new();
        let mut consumers = Vec::new();
        for consumer in &self.config.alarms {
            let key = ConsumerKey(consumer.key());
            notifiers.insert(key.clone(), Rc::new(Notifier::new(consumer.clone())));
            consumers.push(Consumer {
                key,
                label: consumer.label.clone(),
                needs_resends: consumer.needs_resends(),
            });
        }
        self.checked.notifiers = notifiers;
        let next_key = self.next_key(&own);
        let prerequisites =
            Prerequisites { snapshots: own, join_snapshot, next_key, missing, hostname, consumers };
        [Event::Prerequisites(prerequisites), fallbacks.into()]
    }

    /// A key that no snapshot has yet, if the box makes its own keys.
    fn next_key(&mut self, snapshots: &[(SnapshotName, Arc<Snapshot>)]) -> Option<BoxKey> {
        let (_, joined) = snapshots.iter().find(|(_, snapshot)| snapshot.has_joined())?;
        let is_unused = |key: &BoxKey| match &joined.credential {
            Credential::Certificate(own) => key.as_pem().is_ok_and(|pem| pem != own.key),
            Credential::Psk(_) => true,
        };
        let unused = self.checked.next_key.take().filter(is_unused);
        self.checked.next_key = unused.or_else(|| BoxKey::random().ok());
        self.checked.next_key.clone()
    }
}
