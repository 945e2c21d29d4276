//! Tracks which box owns the stored files, so that a box cloned from a disk image does not keep the
//! identity of the original.
//!
//! `STATE_DIR` and the config's directory each record their owner, because either may be copied or
//! rolled back without the other. The snapshot that vsup tries first says which box this is. If
//! that box is not a directory's recorded owner, vsup deletes its box-specific files there. The new
//! owner is recorded last, so a power cut only makes vsup repeat the deletion.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::store::atomic::with_suffix;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::{lock, mounts};
use vsup_model::config::dirs::Dirs;
use vsup_model::snapshot::Snapshot;
use vsup_model::text::fingerprint;
use vsup_rescue::snapshot::{Snapshots, secret_key};

use super::state_store;

const FORMAT: Format = Format { kind: "owner", version: 1 };
/// The files in `STATE_DIR` that a tunnel creates: the login's host key, the logins that no
/// controller has heard of, the remembered WANs and the cached DNS answers.
const TUNNEL_FILES: [&str; 4] = ["host-key", "login-reports", "paths", "names"];

/// The stored files that are particular to one box, such as its state and its host key.
#[derive(Clone)]
pub struct BoxFiles {
    dirs: Dirs,
    config: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    StateDir,
    BesideConfig,
}

/// The box that the stored files belong to, as the identities from its snapshots. An empty list
/// means that the owner is unknown, so the files count as another box's whichever snapshot is
/// imported.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Owner {
    identities: Vec<BoxIdentity>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct BoxIdentity {
    chassis_id: String,
    branch: String,
    /// Sixteen bits of the hash of the box's secret key: enough to tell two keys apart, but too few
    /// to help in guessing the key.
    key_check: u16,
}

impl BoxFiles {
    pub fn new(dirs: &Dirs, config: &Path) -> Self {
        Self { dirs: dirs.clone(), config: config.to_owned() }
    }

    pub fn fallbacks(&self) -> super::upkeep::Stored {
        super::upkeep::Stored::read(&self.dirs.state, &self.config)
    }

    /// Whether the state in use and the `stored` snapshots belong to different boxes.
    pub fn are_foreign(&self, stored: &Snapshots) -> bool {
        self.is_foreign(self.places()[0], stored)
    }

    /// Whether the files that vsup keeps in the config's directory belong to this box. They may
    /// belong to another box if that directory is read-only, because vsup could not delete them.
    pub fn are_own_beside_config(&self, stored: &Snapshots) -> bool {
        let Some(first) = identifying_snapshot(stored) else { return true };
        self.owner(Place::BesideConfig).is_some_and(|owner| owner.has(first))
    }

    /// Records the owner of the stored files if none is recorded yet. Updates the record if the
    /// same box has a new name or key.
    pub fn note_owner(&self, stored: &Snapshots) -> Result<()> {
        self.in_each_place(|place| {
            let before = self.owner(place);
            let owner = match (before.clone(), identifying_snapshot(stored)) {
                (Some(owner), Some(first)) if owner.has(first) => owner.following(stored),
                (None, Some(_)) => Owner::of(stored),
                (None, None) if stored.damaged.is_empty() && self.has_had_tunnel(place) => {
                    Owner::default()
                }
                (Some(_), _) | (None, None) => return Ok(()),
            };
            if before.as_ref() == Some(&owner) { Ok(()) } else { self.record(place).write(&owner) }
        })
    }

    /// Records the snapshot `new`, which a controller has sent to replace `base`, as one more
    /// identity of the box that owns the stored files. Such an update is always for the same box,
    /// even if it changes both the chassis id and the key.
    pub fn note_update(&self, base: &Snapshot, new: &Snapshot) -> Result<()> {
        self.in_each_place(|place| {
            let owner = self.owner(place).filter(|owner| owner.has(base) && !owner.has(new));
            let Some(mut owner) = owner else { return Ok(()) };
            owner.identities.push(BoxIdentity::of(new));
            self.record(place).write(&owner)
        })
    }

    /// Makes the box of `joined` the owner of the stored files, if it has had no identity before.
    /// What it has learned while joining, such as which WAN works, is then kept.
    pub fn claim_if_unowned(&self, joined: &Snapshot) -> Result<()> {
        self.in_each_place(|place| {
            if self.owner(place).is_some_and(|owner| !owner.identities.is_empty()) {
                return Ok(());
            }
            self.record(place).write(&Owner { identities: vec![BoxIdentity::of(joined)] })
        })
    }

    /// Deletes another box's files while no vsup is running. The recorded owner is left unchanged,
    /// so that the next vsup notices the mismatch and ends the other box's processes.
    pub fn forget_foreign(&self, stored: &Snapshots) -> Result<()> {
        self.in_each_place(|place| {
            if !self.is_foreign(place, stored) {
                return Ok(());
            }
            self.forget(place)
        })
    }

    /// Deletes another box's files, and records this box as the owner. Call this at startup, before
    /// any of the files is read.
    pub fn take_over(&self, stored: &Snapshots) -> Result<()> {
        self.in_each_place(|place| {
            if !self.is_foreign(place, stored) {
                return Ok(());
            }
            self.forget(place)?;
            self.record(place).write(&Owner::of(stored))
        })?;
        self.note_owner(stored)
    }

    /// Deletes this box's files and the record of their owner, so that the next imported snapshot
    /// starts with no history.
    pub fn reset(&self) -> Result<()> {
        self.in_each_place(|place| {
            self.record(place).write(&Owner::default())?;
            self.forget(place)
        })
    }

    fn forget(&self, place: Place) -> Result<()> {
        if place == self.places()[0] {
            // Ignore errors in `RUN_DIR`, so that the host key is deleted even if `RUN_DIR` is not
            // writable.
            let _ = state_store::forget_in_run_dir(&self.dirs);
            let _ = std::fs::remove_dir_all(self.dirs.run.join("swanctl"));
        }
        match place {
            Place::StateDir => {
                for name in TUNNEL_FILES {
                    Sealed::durable(FORMAT, &self.dirs.state.join(name)).remove()?;
                }
                super::joining::application_file(&self.dirs.state).remove()?;
                crate::boot::setup::forget_keys(&self.dirs.state)?;
                state_store::forget_in_state_dir(&self.dirs)
            }
            Place::BesideConfig => {
                Sealed::single(FORMAT, &Dirs::beside(&self.config, "paths")).remove()?;
                state_store::beside(&self.config).remove()
            }
        }
    }

    /// Runs `work` for each directory that holds box-specific files. Only an error in the directory
    /// that holds the state is returned, because the other directory may be read-only.
    fn in_each_place(&self, work: impl Fn(Place) -> Result<()>) -> Result<()> {
        let _lock = lock::directory(&self.dirs.state);
        let outcomes: Vec<_> = self.places().iter().copied().map(work).collect();
        outcomes.into_iter().next().unwrap_or(Ok(()))
    }

    /// The directories that hold box-specific files, starting with the one that holds the state.
    fn places(&self) -> &'static [Place] {
        match mounts::missing_for(&self.dirs.state) {
            None => &[Place::StateDir, Place::BesideConfig],
            Some(_) => &[Place::BesideConfig],
        }
    }

    fn is_foreign(&self, place: Place, stored: &Snapshots) -> bool {
        let Some(owner) = self.owner(place) else { return false };
        identifying_snapshot(stored).is_some_and(|first| !owner.has(first))
    }

    fn has_had_tunnel(&self, place: Place) -> bool {
        match place {
            Place::StateDir => {
                let exists = |name| with_suffix(&self.dirs.state.join(name), ".a").exists();
                TUNNEL_FILES.into_iter().any(exists)
            }
            Place::BesideConfig => Dirs::beside(&self.config, "paths").exists(),
        }
    }

    fn owner(&self, place: Place) -> Option<Owner> {
        self.record(place).read().ok().flatten()
    }

    fn record(&self, place: Place) -> Sealed {
        match place {
            Place::StateDir => Sealed::durable(FORMAT, &self.dirs.state.join("owner")),
            Place::BesideConfig => Sealed::single(FORMAT, &Dirs::beside(&self.config, "owner")),
        }
    }
}

/// Returns the snapshot that vsup tries first, which is the one that says which box this is. `None`
/// if that snapshot is damaged, or if there is no snapshot.
fn identifying_snapshot(stored: &Snapshots) -> Option<&Snapshot> {
    let (name, snapshot) = stored.own().next()?;
    let is_outranked = stored.damaged.iter().any(|(damaged, _)| damaged.rank() < name.rank());
    (!is_outranked).then_some(snapshot)
}

impl Owner {
    fn of(stored: &Snapshots) -> Self {
        let identities = stored.own().map(|(_, snapshot)| BoxIdentity::of(snapshot));
        Self { identities: identities.collect() }
    }

    fn has(&self, snapshot: &Snapshot) -> bool {
        let identity = BoxIdentity::of(snapshot);
        self.identities.iter().any(|known| known.is_same_box(&identity))
    }

    fn following(mut self, stored: &Snapshots) -> Self {
        let present = Self::of(stored).identities;
        for known in &mut self.identities {
            if let Some(later) = present.iter().find(|identity| identity.is_same_box(known)) {
                known.clone_from(later);
            }
        }
        self
    }
}

impl BoxIdentity {
    fn of(snapshot: &Snapshot) -> Self {
        Self {
            chassis_id: snapshot.chassis_id.to_lowercase(),
            branch: snapshot.branch.to_lowercase(),
            key_check: fingerprint(secret_key(snapshot)) as u16,
        }
    }

    /// Two identities are the same box if the chassis id matches, as after a rename or a key
    /// rotation, or if the name and key match, as after a correction of the chassis id.
    fn is_same_box(&self, other: &Self) -> bool {
        self.chassis_id == other.chassis_id
            || (self.branch == other.branch && self.key_check == other.key_check)
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Owner);
}
