//! Manages one cgroup for each service, beneath vsup's own cgroup.

use std::cell::Cell;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_model::config::limits::{Amount, TreeLimit};
use vsup_model::text::fingerprint;

use super::reserve;

/// The child cgroup that vsup moves itself into, because a cgroup that enables controllers for its
/// children may hold no process.
const OWN_LEAF: &str = "vsup-supervisor";
/// The script that vsup's systemd unit runs as `ExecStopPost`. It turns off the cgroup controllers
/// that vsup enabled, so that systemd can start vsup again.
const RELEASE_SCRIPT: &str = "/usr/lib/vsup/release-cgroup";
const CPU_PERIOD_MICROS: u64 = 100_000;
const LIMITS: [(TreeLimit, &str, &str); 3] = [
    (TreeLimit::MemoryBytes, "memory", "memory.max"),
    (TreeLimit::Pids, "pids", "pids.max"),
    (TreeLimit::CpuPercent, "cpu", "cpu.max"),
];

pub struct Cgroups {
    own: PathBuf,
    services: PathBuf,
    /// Whether a cgroup controller is enabled for the services. If not, there are no old limits to
    /// remove.
    has_controllers: Cell<bool>,
}

impl Cgroups {
    /// Creates the services' parent cgroup beneath vsup's own. Returns `None` if there is no
    /// cgroup2 hierarchy that vsup may write to.
    pub fn find(run_dir: &Path) -> Option<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let path = path.strip_suffix(OWN_LEAF).unwrap_or(path);
        let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
        let mount = mounts.iter().find(|mount| mount.join("cgroup.controllers").exists())?;
        let own = mount.join(path);
        // Check for write access to vsup's own `cgroup.procs`, which is needed to start a child in
        // another cgroup.
        fs::OpenOptions::new().write(true).open(own.join("cgroup.procs")).ok()?;
        let instance = fingerprint(run_dir.as_os_str().as_encoded_bytes()) as u32;
        let services = own.join(format!("vsup-{instance:08x}"));
        fs::create_dir_all(&services).ok()?;
        let enabled = fs::read_to_string(services.join("cgroup.subtree_control")).ok()?;
        Some(Self { own, services, has_controllers: Cell::new(!enabled.trim().is_empty()) })
    }

    /// The name of a service's cgroup. The suffix stops a service named `cpu.max`, say, from
    /// clashing with the kernel's files.
    pub fn name_of(service: &str) -> String {
        format!("{service}.tree")
    }

    pub(super) fn path_of(&self, service: &str) -> PathBuf {
        self.services.join(Self::name_of(service))
    }

    /// Sets `limits` on a service's cgroup, and removes any limit that `limits` does not name.
    pub fn limit(&self, service: &str, limits: &[(TreeLimit, Amount)]) -> Result<()> {
        if limits.is_empty() && !self.has_controllers.get() {
            return Ok(());
        }
        self.has_controllers.set(true);
        let cgroup = self.path_of(service);
        for (kind, controller, file) in LIMITS {
            let file = cgroup.join(file);
            let amount = match limits.iter().find(|(limited, _)| *limited == kind) {
                Some((_, amount)) => *amount,
                None if file.exists() => Amount::Unlimited,
                None => continue,
            };
            if !file.exists() {
                self.enable(controller, &[&self.own, &self.services])?;
            }
            let value = match (kind, amount) {
                (_, Amount::Unlimited) => "max".to_owned(),
                (TreeLimit::CpuPercent, Amount::Of(percent)) => {
                    format!("{} {CPU_PERIOD_MICROS}", percent * CPU_PERIOD_MICROS / 100)
                }
                (TreeLimit::MemoryBytes | TreeLimit::Pids, Amount::Of(number)) => {
                    number.to_string()
                }
            };
            fs::write(&file, value).with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(())
    }

    /// Keeps enough resources free for a rescue tunnel and login: protects the memory of vsup and
    /// its helpers, and limits the services' combined resources. No cgroup controller is enabled
    /// for individual services, so starting one is no slower. Applies every setting that it can,
    /// and returns the first failure.
    pub fn reserve_room(&self, reserved_bytes: Option<u64>) -> Result<()> {
        // Under systemd, enable controllers only if the release script will run when vsup stops.
        // systemd cannot restart vsup in a cgroup whose controllers were left on.
        let in_unit = self.own.extension().is_some_and(|kind| kind == "service");
        let released = self.own.ends_with("vsup.service") && Path::new(RELEASE_SCRIPT).exists();
        anyhow::ensure!(!in_unit || released, "vsup does not run in its package's unit");
        let mut outcome = Ok(());
        for (controller, file, value) in reserve::services_limits(&self.own, reserved_bytes) {
            let file = self.services.join(file);
            let set = || {
                let value = value.with_context(|| format!("the box's {controller} is unknown"))?;
                if !file.exists() {
                    self.enable(controller, &[&self.own])?;
                }
                let value = match value {
                    Amount::Unlimited => "max".to_owned(),
                    Amount::Of(number) => number.to_string(),
                };
                fs::write(&file, value).with_context(|| format!("cannot write {}", file.display()))
            };
            outcome = outcome.and(set());
        }
        let protection = self.own.join(OWN_LEAF).join("memory.min");
        let protected = fs::write(&protection, reserve::PROTECTED_BYTES.to_string());
        outcome.and(protected.with_context(|| format!("cannot write {}", protection.display())))
    }

    /// Removes the services' cgroups and their parent, except those that still hold a process.
    pub fn remove(&self) {
        for entry in fs::read_dir(&self.services).into_iter().flatten().flatten() {
            let _ = fs::remove_dir(entry.path());
        }
        let _ = fs::remove_dir(&self.services);
    }

    /// Enables `controller` for the child cgroups of each of `parents`.
    fn enable(&self, controller: &str, parents: &[&Path]) -> Result<()> {
        let enable = || {
            let offered = fs::read_to_string(self.own.join("cgroup.controllers"))?;
            let offered = offered.split_whitespace().any(|name| name == controller);
            anyhow::ensure!(offered, "vsup's own cgroup does not offer it");
            self.move_to_leaf()?;
            for cgroup in parents {
                fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}"))?;
            }
            Ok(())
        };
        enable().with_context(|| format!("cannot enable the {controller} controller"))
    }

    fn move_to_leaf(&self) -> std::io::Result<()> {
        let leaf = self.own.join(OWN_LEAF);
        fs::create_dir_all(&leaf)?;
        for pid in members(&self.own, 0) {
            let child = crate::sys::proc::stat(pid).map(|stat| stat.parent as u32);
            if [Some(pid as u32), child].contains(&Some(std::process::id())) {
                let _ = fs::write(leaf.join("cgroup.procs"), pid.to_string());
            }
        }
        Ok(())
    }
}

/// Whether the cgroup and its descendants hold no process. Reading `cgroup.events` is faster than
/// listing members at every level.
pub fn is_empty(cgroup: &Path) -> bool {
    let mut start = [0; 11];
    let read = fs::File::open(cgroup.join("cgroup.events"))
        .and_then(|mut events| events.read_exact(&mut start));
    read.is_ok() && start == *b"populated 0"
}

/// The processes in a cgroup, and in those up to `depth` levels beneath it.
pub fn members(cgroup: &Path, depth: usize) -> Vec<i32> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    // Drop pid 0, which stands for a process in another pid namespace. Passing 0 to `kill` would
    // signal vsup's own process group.
    let mut pids: Vec<i32> = listed.lines().flat_map(str::parse).filter(|pid| *pid > 0).collect();
    if let Some(depth) = depth.checked_sub(1) {
        let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            pids.extend(members(&entry.path(), depth));
        }
    }
    pids
}
