//! Runs each test again inside its own mount, network, pid and cgroup namespaces. The test has no
//! route out, and every process that it starts ends with it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{DIR, sh};

const INSIDE: &str = "VSUP_LAB";
const FINISHED: &str = "the story ran to its end";

pub fn lab(story: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_none() {
        return isolate(std::thread::current().name().unwrap(), "");
    }
    set_up_mounts();
    let _logs = ShowLogsOnFailure;
    story();
    println!("{FINISHED}");
}

/// Each case has a lab of its own. All are run, whichever fail.
pub fn labs(cases: impl FnOnce() -> Vec<String>, story: impl FnOnce(&str)) {
    if let Ok(case) = std::env::var(INSIDE) {
        return lab(|| story(&case));
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let cases = cases();
    let next = AtomicUsize::new(0);
    let failed = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() + 2 {
            scope.spawn(|| {
                while let Some(case) = cases.get(next.fetch_add(1, Ordering::SeqCst)) {
                    if std::panic::catch_unwind(|| isolate(&name, case)).is_err() {
                        failed.lock().unwrap().push(case);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(
        failed.is_empty() && !cases.is_empty(),
        "of {} cases, these failed: {failed:?}",
        cases.len()
    );
    println!("all {} cases passed", cases.len());
}

fn isolate(name: &str, case: &str) {
    assert!(nix::unistd::geteuid().is_root(), "the lab needs root; `make test` uses sudo");
    let cgroup = own_cgroup().map(|own| own.join(format!("vsup-lab-{:x}", fastrand::u64(..))));
    let cgroup = cgroup.filter(|cgroup| std::fs::create_dir(cgroup).is_ok());
    // The inner shell stays as pid 1, to reap orphans.
    let script = r#"[ -z "$CGROUP" ] || echo $$ >"$CGROUP/cgroup.procs"
        exec timeout -s KILL "${VSUP_LAB_SECONDS:-600}" \
            unshare --mount --net --uts --cgroup --pid --fork --mount-proc \
            --kill-child bash -c '"$@"; exit' init "$@""#;
    let output = Command::new("sh")
        .args(["-c", script, "lab"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", name, "--include-ignored", "--nocapture"])
        .env(INSIDE, case)
        .env("CGROUP", cgroup.clone().unwrap_or_default())
        .env("PATH", format!("{DIR}/bin:/usr/sbin:/usr/bin:/sbin:/bin"))
        .env("RUST_BACKTRACE", "0")
        .stdin(Stdio::null())
        .output()
        .unwrap();
    if let Some(cgroup) = &cgroup {
        remove_cgroup(cgroup);
    }
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("running 1 test"), "cannot make the lab's namespaces: {said}");
    assert!(output.status.success() && said.contains(FINISHED), "{said}");
    print!("{said}");
}

fn own_cgroup() -> Option<PathBuf> {
    let membership = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    Some(mounts.iter().find(|mount| mount.join("cgroup.controllers").exists())?.join(own))
}

fn remove_cgroup(cgroup: &Path) {
    let entries = std::fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.filter(|entry| entry.path().is_dir()).for_each(|entry| remove_cgroup(&entry.path()));
    let _ = std::fs::remove_dir(cgroup);
}

fn set_up_mounts() {
    let has_cgroup = std::env::var_os("CGROUP").is_some_and(|path| !path.is_empty());
    let cgroups = if has_cgroup { "mount -t cgroup2 none /sys/fs/cgroup" } else { "" };
    // The binaries are bound into the lab so that every user can reach them. `vsup` is linked to, so
    // that a test can replace it.
    sh(&format!(
        "mount -t tmpfs -o mode=755 lab /run; mkdir -p {DIR}/bin; cd {DIR}
         touch built-vsup; mount --bind '{}' built-vsup; ln -s ../built-vsup bin/vsup
         touch vsup-controller; mount --bind '{}' vsup-controller
         echo 'nameserver 127.0.0.1' >resolv.conf
         [ -L /etc/resolv.conf ] || mount --bind resolv.conf /etc/resolv.conf
         mount -t tmpfs none /sys/fs/cgroup; {cgroups}
         ip link set lo up",
        env!("CARGO_BIN_EXE_vsup"),
        env!("CARGO_BIN_EXE_vsup-controller"),
    ));
}

struct ShowLogsOnFailure;

impl Drop for ShowLogsOnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = format!("tail -v -n 25 {DIR}/*.out {DIR}/*/log/charon.log | cut -c-300 >&2");
            let _ = Command::new("sh").args(["-c", &logs]).status();
        }
    }
}
