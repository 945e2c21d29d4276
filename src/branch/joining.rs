//! Carries out the steps of joining a fleet, and keeps the key with which the box applies.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use vsup_host::store::atomic::{self, Durability};
use vsup_host::store::blocking::off_loop;
use vsup_host::store::mounts;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::join::{self, BoxKey, Hardware, SignedApplication};
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;
use vsup_policy::branch::{AttemptId, Event, JoinEvent};
use vsup_policy::rounds::Tunnel;
use vsup_rescue::alarm::{Intake, Reception};

use super::prerequisites::Found;
use super::{Daemon, Input, hardware};

const FORMAT: Format = Format { kind: "application", version: 1 };
const IDENTIFY_AGAIN_AFTER: Duration = Duration::from_secs(5);

/// The key with which this box has asked to join. It is stored before it is first sent, so that a
/// box which loses power after its admission asks again as the same box.
#[derive(Serialize, Deserialize)]
struct Applicant {
    hardware: Hardware,
    key: BoxKey,
}

pub fn application_file(state_dir: &Path) -> Sealed {
    Sealed::durable(FORMAT, &state_dir.join("application")).not_held()
}

impl Daemon {
    /// Looks at the hardware in the background, until that succeeds.
    pub(super) fn identify_hardware(&mut self) {
        if self.checked.identifying.is_some() {
            return;
        }
        let shared = self.shared.clone();
        let source = self.config.chassis_id.clone();
        let looking = spawn_local(async move {
            let tell = |found| shared.tell(JoinEvent::Identified(found).into());
            let hardware = loop {
                match hardware::identify(source.clone(), &shared.reaper).await {
                    Ok(hardware) => break hardware,
                    Err(error) => tell(Err(in_words(error))).await,
                };
                tokio::time::sleep(IDENTIFY_AGAIN_AFTER).await;
            };
            tell(Ok(hardware.clone())).await;
            if hardware.macs.is_empty()
                && let Some(macs) = hardware::wait_for_macs().await
            {
                tell(Ok(Hardware { macs, ..hardware })).await;
            }
        });
        self.checked.identifying = Some(looking);
    }

    pub(super) fn load_join_key(&self, hardware: Hardware) {
        let shared = self.shared.clone();
        let state_dir = shared.dirs.state.clone();
        spawn_local(async move {
            let key = off_loop(move || load_or_make_key(&state_dir, hardware)).await;
            shared.tell(JoinEvent::KeyLoaded(key.map_err(in_words)).into()).await;
        });
    }

    pub(super) fn ask_to_join(&self, id: AttemptId, application: SignedApplication) {
        let Some((url, source)) = self.supervisor.tunnel().and_then(Tunnel::intake) else { return };
        let shared = self.shared.clone();
        let rescue = self.initiator.namespace();
        let asking = self.initiator.through_tunnel(async move {
            let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
            match (Intake { url: &url, source, namespace })
                .deliver(join::PATH, &application)
                .await?
            {
                Reception::Taken(answer) => {
                    serde_json::from_slice(&answer).ok().context("cannot read the answer")
                }
                Reception::Refused(why) => bail!("the controller has refused the request: {why}"),
            }
        });
        spawn_local(async move {
            if let Some(answer) = asking.await {
                shared.tell(JoinEvent::Answered(id, answer.map_err(in_words)).into()).await;
            }
        });
    }

    pub(super) fn store_joined(&self, snapshot: Arc<Snapshot>) {
        let shared = self.shared.clone();
        let store = self.snapshot_store.clone();
        let files = self.box_files();
        let tunnel = self.config.tunnel.clone();
        let state_dir = shared.dirs.state.clone();
        let write = move || {
            require_mounted(&state_dir)?;
            let name: SnapshotName =
                SnapshotName::POSTSTAGING.parse().map_err(anyhow::Error::msg)?;
            let stored = store.load()?;
            let is_outranked = stored.own().any(|(_, own)| !own.has_joined());
            ensure!(!is_outranked, "an operator has imported a snapshot meanwhile");
            files.claim_if_unowned(&snapshot)?;
            store.save(&name, &snapshot)?;
            // The key is in the snapshot now. If this copy stays, a rotation still ends it.
            let _ = application_file(&state_dir).remove();
            Ok((Instant::now(), Found::new(store.load(), &files, &tunnel)))
        };
        spawn_local(async move {
            let outcome = match off_loop(write).await {
                Ok((began, found)) => {
                    shared.send(Input::Found(began, Box::new(found), None)).await;
                    Ok(())
                }
                Err(error) => Err(in_words(error)),
            };
            shared.tell(Event::from(JoinEvent::Stored(outcome))).await;
        });
    }
}

/// A key that was made on other hardware is not used, since every clone of that disk has it.
fn load_or_make_key(state_dir: &Path, hardware: Hardware) -> Result<BoxKey> {
    require_mounted(state_dir)?;
    let file = application_file(state_dir);
    let stored = file.read::<Applicant>().ok().flatten();
    if let Some(stored) = stored.filter(|stored| stored.hardware.is_same_box(&hardware)) {
        return Ok(stored.key);
    }
    let key = BoxKey::random().map_err(anyhow::Error::msg)?;
    atomic::make_dir(state_dir, 0o700, Durability::PowerCut)?;
    file.write(&Applicant { hardware, key: key.clone() })?;
    Ok(key)
}

fn require_mounted(state_dir: &Path) -> Result<()> {
    match mounts::missing_for(state_dir) {
        Some(point) => bail!("{} is not mounted", point.display()),
        None => Ok(()),
    }
}

fn in_words(error: anyhow::Error) -> String {
    format!("{error:#}")
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Applicant);
}
