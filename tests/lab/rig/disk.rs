//! Real ext4 disks that fill up, turn read-only and lose power, and hosts that lose power.

use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::signal::SIGKILL;
use nix::unistd::Pid;

use super::{DIR, Host, finish, sh, until, write};

/// An ext4 disk on a loop device. The device is freed when the disk is unmounted, at the latest
/// with the lab's namespaces.
pub struct Disk {
    mount: String,
}

pub struct Frozen(std::sync::mpsc::Sender<()>, Option<std::thread::JoinHandle<()>>);

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = self.0.send(());
        let _ = self.1.take().map(std::thread::JoinHandle::join);
    }
}

impl Disk {
    /// Makes a disk, and mounts it on the lab's directory `name`.
    pub fn at(name: &str) -> Self {
        let mount = format!("{DIR}/{name}");
        sh(&format!(
            "mkdir -p {mount}; truncate -s 48M {mount}.img; mkfs.ext4 -q -b 4096 -m 0 {mount}.img
             mount -o loop {mount}.img {mount}"
        ));
        Self { mount }
    }

    pub fn sync(&self) {
        sh(&format!("sync -f {}", self.mount));
    }

    /// EXT4_IOC_SHUTDOWN with no flush: whatever is not yet on the device is lost.
    pub fn cut_power(disks: &[&Self]) {
        let cut = |Self { mount }: &&Self| format!("xfs_io -x -c shutdown {mount}\n");
        sh(&disks.iter().map(cut).collect::<String>());
    }

    pub fn power_on(&self) {
        let mount = &self.mount;
        let mut umount = Host::BRANCH.command("umount");
        umount.arg(mount);
        until("the disk to be let go", || finish(&mut umount).code == 0);
        sh(&format!("mount -o loop {mount}.img {mount}"));
    }

    pub fn fill(&self) {
        // One file cannot take all the space: a sync gives back blocks that were only reserved, and
        // ext4 refuses the last block to a file that would need another for its list of extents. So
        // add files until no block is free.
        until("the disk to be full", || {
            let free = sh(&format!(
                "cd {}; ! dd if=/dev/zero of=filler-{} bs=4k; sync -f .; stat -f -c %a .",
                self.mount,
                fastrand::u64(..)
            ));
            free.trim() == "0"
        });
    }

    /// Freezes the disk, so that writers wait until the result is dropped. A lab with a frozen disk
    /// could never end, so a timer thaws the disk too.
    pub fn freeze(&self) -> Frozen {
        let disk = std::fs::File::open(&self.mount).unwrap();
        let mut thaw = Host::BRANCH.command("fsfreeze");
        thaw.arg("--unfreeze");
        thaw.arg(format!("/proc/{}/fd/{}", std::process::id(), disk.as_raw_fd()));
        sh(&format!("fsfreeze --freeze {}", self.mount));
        let (frozen, dropped) = std::sync::mpsc::channel::<()>();
        let thawing = std::thread::spawn(move || {
            let _ = dropped.recv_timeout(Duration::from_secs(300));
            finish(&mut thaw).succeeded();
            drop(disk);
        });
        Frozen(frozen, Some(thawing))
    }

    pub fn make_room(&self) {
        sh(&format!("cd {}; rm filler-*; sync -f .", self.mount));
    }

    /// A remount is refused while files are open, so a read-only view covers the disk.
    pub fn turn_read_only(&self) {
        sh(&format!("mount --bind -o ro {0} {0}", self.mount));
    }

    /// Makes files refuse writes even from a process that has them open, or take writes again.
    pub fn lock(&self, files: &str, is_locked: bool) {
        sh(&format!("cd {}; chattr {}i {files}", self.mount, if is_locked { '+' } else { '-' }));
    }

    pub fn turn_writable(&self) {
        sh(&format!("umount --lazy {}", self.mount));
    }
}

/// Processes that start from now on find themselves in another boot, though with the same uptime.
pub fn new_boot_id() {
    let file = write("boot_id", format!("{:032x}\n", fastrand::u128(..)));
    let target = "/proc/sys/kernel/random/boot_id";
    sh(&format!("cmp -s {0} {target} || mount --bind {0} {target}", file.display()));
}

/// For hosts with a namespace of their own.
impl Host {
    /// The host's processes. charon, and at moments vsup, is in a rescue namespace and not in the
    /// host's. So these two are found by the config's path in their environment.
    pub fn pids(&self) -> Vec<i32> {
        let configured = "grep -lszE ^[A-Z]+_CONF[IG]*=$dir/ /proc/[0-9]*/environ | cut -d/ -f3";
        sh(&format!("dir={DIR}/{0}; (ip netns pids {0}; {configured}) | sort -nu", self.name))
            .lines()
            .map(|pid| pid.parse().unwrap())
            .collect()
    }

    pub fn kill_all(hosts: &[Self]) {
        for pid in hosts.iter().flat_map(Self::pids).collect::<Vec<_>>() {
            // The process may have ended by itself, so a failed kill is ignored.
            let _ = nix::sys::signal::kill(Pid::from_raw(pid), SIGKILL);
        }
    }

    /// Leaves no process, and nothing in the kernel but the host's own address.
    pub fn power_off(&self) {
        until("every process to end", || {
            Self::kill_all(&[*self]);
            self.pids().is_empty()
        });
        let mut flush = self.command("sh");
        flush.arg("-ec").arg("ip xfrm state flush || true; ip xfrm policy flush || true
            ip -o link | grep -o ' vsup[a-z0-9-]*@' | tr -d @ | xargs -rn1 ip link delete
            ip addr flush to 10.0.0.0/8
            ip rule | while IFS=: read -r priority rule; do
                case $priority in 2??) ip rule del priority $priority; ip route flush table ${rule##* } || true;; esac
            done");
        // The flush fails if a dead charon's TUN device goes away under it, so it is retried.
        until("the kernel to be clean", || finish(&mut flush).code == 0);
    }
}
