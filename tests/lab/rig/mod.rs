//! The lab. A test's own network namespace is the branch; other hosts get named namespaces.

mod appliance;
mod branch;
mod browser;
mod caller;
mod controller;
mod disk;
mod fleet;
mod host;
mod internet;
mod isolation;
mod login;
mod machines;
mod noc;
mod orders;
#[path = "../../support/postgres.rs"]
mod postgres;
mod provider;
mod provider_gear;
mod responder;
mod sink;
mod site;
mod systemd;

use std::fmt::Debug;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use appliance::Appliance;
pub use branch::{Branch, Status};
pub use browser::Browser;
pub use caller::{Caller, LOCAL_URL};
pub use controller::{Controller, Switch};
pub use disk::{Disk, Frozen, new_boot_id};
pub use fleet::Fleet;
pub use host::{Host, Process, Ran, finish, sh};
pub use internet::{CONTROLLER_NAME, DHCP_WAN, Internet, STATIC_WAN, addresses_in, snapshot_over};
pub use isolation::{lab, labs};
pub use login::{Login, OPERATOR, operator_login, own_etc, unsigned_request};
pub use machines::{BOOT_TIME, TARGET, machine_lan, plug_in};
pub use noc::{Laptop, NOC_URL, Reply, Visitor, certify, install_emulator, noc_config};
pub use postgres::{Cluster, PASSWORD};
pub use provider::Provider;
pub use provider_gear::{DHCPV6, DNS64, NAT64, PROXY, PROXY_PASSWORD, SUPPLICANT};
pub use responder::{KEY, Responder, SNAPSHOT};
pub use sink::{Post, Sink};
pub use site::RemoteSite;
pub use systemd::Systemd;

/// A tmpfs that only this test sees.
pub const DIR: &str = "/run/lab";
/// The limit on a wait. A wait ends with its event, so only a failing test pays for a generous
/// limit.
pub const TIMEOUT: Duration = Duration::from_secs(40);
pub const MAINTENANCE: &str = "branch-in-maintenance-mode";

pub fn path(name: &str) -> PathBuf {
    Path::new(DIR).join(name)
}

pub fn write(name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = path(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap();
    path
}

/// Empty if the file is not there.
pub fn read(name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path(name)).unwrap_or_default()).into_owned()
}

/// A number from the environment, with which a run is repeated or made longer.
pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

pub fn shipped(name: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap()
}

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(name)
}

/// Asserts that `tests/formats` has the sample `name`. If the sample is missing and
/// `VSUP_ADD_SAMPLES` is set, `text` becomes the sample.
#[track_caller]
pub fn assert_has_sample(name: &str, text: impl AsRef<[u8]>) {
    if std::env::var_os("VSUP_ADD_SAMPLES").is_some() && !sample(name).exists() {
        std::fs::write(sample(name), text).unwrap();
    }
    assert!(sample(name).exists(), "run this with VSUP_ADD_SAMPLES=1 to add {name}");
}

#[track_caller]
pub fn assert_within(seconds: f64, since: Instant, until: Instant) {
    let took = until - since;
    assert!(took.as_secs_f64() < seconds, "it took {took:?}");
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_ok(what, TIMEOUT, || if holds() { Ok(()) } else { Err("not so") });
}

/// Calls `look` until it gives `Ok`. On timeout, the panic shows the last thing seen.
#[track_caller]
pub fn until_ok<T, Seen: Debug>(
    what: &str,
    limit: Duration,
    mut look: impl FnMut() -> Result<T, Seen>,
) -> T {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(5);
    loop {
        match look() {
            Ok(found) => return found,
            Err(seen) => {
                assert!(Instant::now() < deadline, "timed out waiting for {what}: {seen:#?}")
            }
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

pub fn signal(pid: i32, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal).unwrap();
}

pub fn kill(pid: i32) {
    signal(pid, nix::sys::signal::SIGKILL);
}

pub fn is_alive(pid: i32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

/// The live processes of this name on the branch, or in its rescue namespace.
pub fn pids_of(name: &str) -> Vec<i32> {
    let hosts: Vec<_> = std::fs::read_dir("/run/netns").into_iter().flatten().flatten().collect();
    let network = |path: &Path| path.metadata().map(|metadata| metadata.ino()).ok();
    let is_on_another_host = |pid: i32| {
        let own = network(format!("/proc/{pid}/ns/net").as_ref());
        let variables = environment_of(pid);
        // Another host's charon is in that host's rescue namespace, but has its files there.
        hosts.iter().any(|host| {
            network(&host.path()) == own
                || variables.contains(&format!("{DIR}/{}/", host.file_name().display()))
        })
    };
    let pids = std::fs::read_dir("/proc").unwrap().flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name)
            && !is_on_another_host(*pid)
            && is_alive(*pid)
    })
    .collect()
}

fn environment_of(pid: i32) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/environ")).unwrap_or_default()
}

/// All of the branch's network that vsup could change, less what the kernel adds by itself.
pub fn network_state() -> String {
    sh("ip -br link | awk '{print $1, $2}'; ip -o addr | awk '{print $2, $4}' | grep -v fe80
        ip -4 route show table all; ip -6 route show table all | grep -v -e fe80 -e ff00
        ip -4 rule; ip -6 rule; ip xfrm state; ip xfrm policy")
}

/// A controller at 192.0.2.1, one cable away from the branch's `wan0`, with 10.255.0.1 behind it.
pub fn controller_host() -> Host {
    let host = Host::new("controller");
    Host::BRANCH.wire("wan0", &host, "eth0");
    host.sh("ip addr add 192.0.2.1/24 dev eth0; ip addr add 10.255.0.1/32 dev lo");
    sh("ip addr add 192.0.2.2/24 dev wan0");
    until("the link", || sh("ip -br link show wan0").contains(" UP "));
    host
}

/// The usual far side: stock strongSwan, and something that takes alarms.
pub fn staging() -> (Responder, Sink) {
    let host = controller_host();
    (Responder::start(&host), Sink::start(&host, "10.255.0.1:8470"))
}
