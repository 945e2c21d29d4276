//! The *payload*: the files that vsup keeps ready in `STATE_DIR/initramfs`, for its hook to copy into
//! each initramfs that is built, together with the kit.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vsup_host::store::atomic::{self, Durability, PUBLIC};
use vsup_model::config::dirs::Dirs;
use vsup_model::config::{LoginKeys, Tunnel};
use vsup_model::fallback::BootCredential;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::{Origin, Snapshot};
use vsup_model::text::fingerprint;
use vsup_rescue::kit::{INITRAMFS_HOME, Kit, SUMS};
use vsup_rescue::snapshot::Store;
use vsup_rescue::wan::memory::{Memory, MemoryFile};

use super::image::Tool;
use super::{count, drivers, early, keys};

const SCRIPTS: [(&str, &str); 7] = [
    ("common", include_str!("../../packaging/boot/common")),
    ("initramfs-tools-build", include_str!("../../packaging/boot/initramfs-tools-build")),
    ("initramfs-tools-mount", include_str!("../../packaging/boot/initramfs-tools-mount")),
    ("dracut-build", include_str!("../../packaging/boot/dracut-build")),
    ("dracut-start", include_str!("../../packaging/boot/dracut-start")),
    ("dracut-mount", include_str!("../../packaging/boot/dracut-mount")),
    ("dracut-mounted.service", include_str!("../../packaging/boot/dracut-mounted.service")),
];

pub struct Payload {
    snapshots: Vec<Snapshot>,
    memory: Memory,
    host_key: Vec<u8>,
    /// The other files, by their paths in the payload.
    texts: Vec<(String, String)>,
    kit_sums: String,
    /// An image that another tool has built does not show that this one's hook works.
    tool: Option<Tool>,
}

pub fn dir(state_dir: &Path) -> PathBuf {
    state_dir.join("initramfs")
}

/// The branch's snapshot that the initramfs's are made from, with the login that the config allows.
pub fn base_snapshot(dirs: &Dirs, config: &Path, login: LoginKeys) -> Result<Snapshot> {
    let stored = Store::new(&dirs.state, config).load()?;
    ensure!(stored.own().next().is_some(), "the box has no snapshot");
    let base = stored.own().find(|(_, snapshot)| snapshot.check_in.is_some());
    let (_, base) = base.context(
        "the initramfs gets its key at a check-in; set `check_in` on the controller, and import the snapshot again",
    )?;
    Ok(Snapshot { login: login.of(base).cloned(), ..Snapshot::clone(base) })
}

impl Payload {
    pub fn gather(dirs: &Dirs, base: &Snapshot, tunnel: &Tunnel) -> Result<Self> {
        let mut given = keys::read(&dirs.state);
        let mut snapshots = Vec::new();
        for controller in &base.controllers {
            let Some(BootCredential { id, credential }) = given.remove(&controller.key()) else {
                continue;
            };
            if snapshots.iter().all(|known: &Snapshot| known.id != id) {
                let origin = Origin::Enrolled;
                snapshots.push(Snapshot {
                    id,
                    credential,
                    check_in: None,
                    heartbeat: None,
                    imported: None,
                    origin,
                    ..base.clone()
                });
            }
        }
        ensure!(
            !snapshots.is_empty(),
            "no controller has given it a key; are they all upgraded, and is their database up?"
        );
        let kit_sums = fs::read_to_string(Kit::kept(&dirs.state).dir.join(SUMS));
        let lines = |modules: BTreeSet<String>| {
            String::from_iter(modules.into_iter().map(|name| name + "\n"))
        };
        // A modem that comes and goes must not have the image built each time.
        let mut modules = drivers::for_network();
        let earlier = fs::read_to_string(dir(&dirs.state).join("home").join(early::MODULES));
        modules.extend(earlier.unwrap_or_default().lines().map(String::from));
        let mut texts = Vec::from(SCRIPTS.map(|(name, text)| (name.to_owned(), text.to_owned())));
        texts.extend([
            ("home/vsup.yaml".into(), config_text(tunnel)?),
            (format!("home/{}", early::MODULES), lines(modules)),
            ("home/early-modules".into(), lines(drivers::for_safeguards())),
            (
                format!("home/{}", count::PLACE),
                serde_json::to_string(&count::Place::of(&dirs.state)?)?,
            ),
        ]);
        Ok(Self {
            snapshots,
            memory: MemoryFile::new(&dirs.state, None).read(),
            host_key: fs::read(dirs.state.join("host-key.a")).unwrap_or_default(),
            texts,
            kit_sums: kit_sums.ok().context("there is no rescue kit to put in it")?,
            tool: Tool::find().ok(),
        })
    }

    /// The name of an empty file by which an initramfs shows that it has this very payload.
    pub fn version(&self) -> Result<String> {
        let memory = self.memory.lasting_part();
        let rest = (&self.snapshots, memory, &self.texts, &self.kit_sums, self.tool);
        Ok(format!("{}-{:016x}", self.keys_version()?, fingerprint(serde_json::to_vec(&rest)?)))
    }

    /// The start of [`Self::version`], which stands for the box's keys and for who may log in.
    pub fn keys_version(&self) -> Result<String> {
        let keys =
            Vec::from_iter(self.snapshots.iter().map(|snapshot| (&snapshot.id, &snapshot.login)));
        Ok(format!("vsup-{:016x}", fingerprint(serde_json::to_vec(&(keys, &self.host_key))?)))
    }

    /// Writes the payload, unless the stored one has the same version.
    pub fn store(&self, state_dir: &Path) -> Result<()> {
        let version = format!("home/{}", self.version()?);
        if dir(state_dir).join(&version).exists() {
            return Ok(());
        }
        let draft = atomic::with_suffix(&dir(state_dir), ".new");
        let state = draft.join("home/state");
        atomic::remove_dir_if_present(&draft)?;
        atomic::make_dir(&draft, 0o700, Durability::ThisBoot)?;
        fs::create_dir_all(&state)?;
        let store = Store::new(&state, &draft.join("home/vsup.yaml"));
        for (index, snapshot) in self.snapshots.iter().enumerate() {
            let name: SnapshotName =
                format!("INITRAMFS-{index}").parse().map_err(anyhow::Error::msg)?;
            store.save(&name, snapshot)?;
        }
        MemoryFile::new(&state, None).write(&self.memory)?;
        for name in ["host-key.a", "names.a"] {
            vsup_host::store::if_present(fs::copy(state_dir.join(name), state.join(name)))?;
        }
        for (path, text) in self.texts.iter().chain([&(version, String::new())]) {
            atomic::replace(&draft.join(path), text.as_bytes(), PUBLIC, Durability::ThisBoot)?;
        }
        atomic::replace_dir(&draft, &dir(state_dir))
    }
}

fn config_text(tunnel: &Tunnel) -> Result<String> {
    let tunnel = serde_json::to_string(&Tunnel { charon: None, ..tunnel.clone() })?;
    Ok(format!(
        "state_dir: {INITRAMFS_HOME}/state\nlog_dir: {INITRAMFS_HOME}/log\nrun_dir: {}\n\
         tunnel: {tunnel}\nservices: {{}}\n",
        early::RUN_DIR
    ))
}
