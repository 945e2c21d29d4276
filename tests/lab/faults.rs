//! The faults of docs/faults.md, alone and in pairs. Each case ends in a shell.
//!
//! `VSUP_FAULTS` is `all`, `singles`, or one case as `a,b`. Without it, `VSUP_SEED` draws a few pairs.

use std::time::Duration;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGSTOP};
use serde_json::json;

use crate::bad_paths::{NO_ESP, NO_UDP, reject};
use crate::broken_box::*;
use crate::rig::*;

const DRAWN_PAIRS: usize = 4;
/// A branch finds a controller's charon dead only by its liveness checks.
const RESCUE_WITHIN: Duration = Duration::from_secs(150);

enum Strike {
    Script(&'static str),
    Act(fn(&mut Site)),
    /// Nothing breaks: the faults after this one strike a rescue that is under way.
    Rescue,
}
use Strike::{Act, Rescue, Script};

/// The faults. The two of a pair strike in the order of this list.
const FAULTS: [(&str, Strike); 44] = [
    ("dns-dead", Act(Site::lose_dns)),
    ("first-controller-dead", Act(Site::list_a_dead_controller_first)),
    ("cable-moved", Act(Site::move_cable)),
    ("ipv6-only", Act(Site::lose_ipv4)),
    ("proxy-needs-password", Act(Site::require_proxy)),
    ("port-needs-802.1x", Act(Site::close_port)),
    (
        "misleading-rule",
        Script(
            "ip route add default via 198.51.100.9 table 7; ip rule add priority 2 iif lo lookup 7",
        ),
    ),
    ("input-dropped", Script(DROP_INPUT)),
    ("output-dropped", Script(DROP_OUTPUT)),
    ("firewall-rejects", Act(|_| reject("tcp reset"))),
    ("blackhole-rule", Script(BLACKHOLE_RULE)),
    ("default-route-lost", Script("ip route delete default")),
    ("address-lost", Script("ip addr flush dev wan0")),
    ("link-down", Script("ip link set wan0 down")),
    ("udp-blocked", Act(|site| site.internet.filter(NO_UDP))),
    ("esp-dropped", Act(|site| site.internet.filter(NO_ESP))),
    ("charon-systemd-lost", Script("mount --bind /dev/null /usr/sbin/charon-systemd")),
    ("sshd-damaged", Script(DAMAGED_SSHD)),
    ("pam-damaged", Script(DAMAGED_PAM)),
    ("accounts-broken", Script(BROKEN_ACCOUNTS)),
    ("config-emptied", Script(": >/run/lab/branch/vsup.yaml")),
    ("state-damaged", Script("find /run/lab/branch/state -name '*.a' -exec truncate -s 9 {} +")),
    ("state-deleted", Script("rm -r /run/lab/branch/state/*")),
    ("run-dir-deleted", Act(|_| delete("branch/run", "processes/app.run"))),
    ("disk-full", Act(|site| site.disk.fill())),
    ("disk-frozen", Act(|site| site.frozen = Some(site.disk.freeze()))),
    ("disk-read-only", Act(|site| site.disk.turn_read_only())),
    ("vsup-killed", Act(|site| site.branch.kill_and_start())),
    ("controller-store-damaged", Script("truncate -s 5000 /run/lab/controller/state/store.sqlite")),
    ("controller-state-deleted", Act(|_| delete("controller/state/*", "store.sqlite"))),
    ("controller-run-dir-deleted", Act(|_| delete("controller/run", "responder"))),
    ("controller-disk-full", Act(|site| site.controller_disk.fill())),
    ("", Rescue),
    ("vsup-killed-in-rescue", Act(|site| site.branch.kill_and_start())),
    ("vsup-upgraded", Act(Site::upgrade)),
    ("charon-killed", Act(|site| kill(site.branch.charon_pid()))),
    ("charon-hung", Act(Site::stop_charon)),
    ("relay-killed", Act(|_| kill_named("vsup-relay"))),
    ("acceptor-killed", Act(|_| kill_named("vsup-login"))),
    ("link-flapped", Script("ip link set wan0 down; ip link set wan0 up")),
    ("controller-killed", Act(Site::restart_controller)),
    ("controller-reloaded", Act(|site| signal(site.controller.pid(), SIGHUP))),
    ("controller-charon-killed", Act(Site::kill_controllers_charon)),
    ("controller-rebooted", Act(Site::reboot_controller)),
];

struct Site {
    /// The first field, so that the disk thaws before any process is waited for.
    frozen: Option<Frozen>,
    branch: Branch,
    controller: Controller,
    snapshot: String,
    internet: Internet,
    /// The router's dnsmasq, and the options that the faults have given it.
    dnsmasq: (Option<Process>, String),
    gear: Vec<Process>,
    disk: Disk,
    controller_disk: Disk,
}

impl Site {
    fn new() -> Self {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        let disk = Disk::at("branch/state");
        let controller_disk = Disk::at("controller/state");
        let config = format!("{}{}tls_port: 443\n", Controller::MAIN, operator_login());
        let controller = Controller::started(internet.controller, &config);
        let snapshot = controller.enroll("B1") + &format!("wans: [{STATIC_WAN}]");
        let branch = Branch::with_snapshot(Branch::APP, &snapshot);
        branch.running("app");
        until("the stored config", || path("branch/state/config.b").exists());
        own_etc();
        sh("nft add table inet box");
        Self {
            frozen: None,
            branch,
            controller,
            snapshot,
            internet,
            dnsmasq: (None, format!("--bind-dynamic --host-record={CONTROLLER_NAME},192.0.2.1")),
            gear: Vec::new(),
            disk,
            controller_disk,
        }
    }

    fn edit_snapshot(&mut self, from: &str, to: &str) {
        assert!(self.snapshot.contains(from), "{}", self.snapshot);
        self.snapshot = self.snapshot.replace(from, to);
        self.branch.import(&self.snapshot);
    }

    fn serve(&mut self, more_options: &str) {
        let (dnsmasq, options) = &mut self.dnsmasq;
        options.push_str(more_options);
        *dnsmasq = None;
        *dnsmasq = Some(self.internet.dnsmasq(options));
    }

    fn lose_dns(&mut self) {
        self.edit_snapshot("address: 192.0.2.1", &format!("address: {CONTROLLER_NAME}"));
        self.serve("");
        self.branch.vsup("drill").succeeded();
        self.branch.recovered();
        self.internet.add_rule(
            "filter hook input priority filter",
            "own",
            "iifname != lo udp dport 53 drop",
        );
    }

    fn list_a_dead_controller_first(&mut self) {
        let dead = "- {address: 192.0.2.9, id: dead@example.net, subnets: [10.254.0.0/24]}";
        self.edit_snapshot("controllers:", &format!("controllers:\n{dead}"));
        self.internet.filter("ip daddr 192.0.2.9 drop");
    }

    fn move_cable(&mut self) {
        self.branch.configure(&format!("tunnel: {{any_port: true}}\n{}", Branch::APP));
        self.branch.vsup("reload").succeeded();
        until("the stored config", || read("branch/state/config.b").contains("any_port"));
        self.serve(" --dhcp-range=203.0.113.50,203.0.113.50,1h");
        self.internet.filter("iifname port0 drop");
    }

    fn lose_ipv4(&mut self) {
        self.edit_snapshot(STATIC_WAN, DHCP_WAN);
        self.serve(&format!(" {DHCPV6} {DNS64}"));
        self.gear.push(self.internet.start_nat64());
    }

    fn require_proxy(&mut self) {
        self.edit_snapshot("interface: wan0", &format!("interface: wan0, {PROXY}"));
        self.gear.push(self.internet.start_proxy(&format!("BasicAuth ann {PROXY_PASSWORD}")));
    }

    fn close_port(&mut self) {
        self.edit_snapshot("interface: wan0", &format!("interface: wan0, {SUPPLICANT}"));
        self.gear.extend(self.internet.start_authenticator());
    }

    fn stop_charon(&mut self) {
        // Another fault may have just ended charon, so wait until its successor carries a shell.
        self.until_shell();
        signal(self.branch.charon_pid(), SIGSTOP);
    }

    fn upgrade(&mut self) {
        let ran = self.branch.vsup("upgrade");
        let is_refused = self.frozen.is_some() || read("branch/vsup.yaml").is_empty();
        assert_eq!(ran.code != 0, is_refused, "{ran:?}");
    }

    fn restart_controller(&mut self) {
        self.controller.end(SIGKILL);
        self.controller.start();
    }

    fn kill_controllers_charon(&mut self) {
        let is_charon = |pid: &i32| {
            std::fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| name.starts_with("charon"))
        };
        kill(until_ok("its charon", TIMEOUT, || {
            self.controller.host.pids().into_iter().find(is_charon).ok_or("none")
        }));
    }

    fn reboot_controller(&mut self) {
        self.controller.end(SIGKILL);
        self.controller.host.power_off();
        sh("rm -r /run/lab/controller/run");
        self.controller.start();
    }

    fn until_shell(&self) {
        until_ok("a shell", RESCUE_WITHIN, || {
            let mut ssh =
                self.controller.command(&format!("ssh B1 {OPERATOR} -o ConnectTimeout=5"));
            ssh.arg("echo $EUID");
            let ran = finish(&mut with_sound_etc(ssh));
            if ran.out == "0\n" { Ok(()) } else { Err((ran, self.branch.vsup("status").out)) }
        });
    }
}

/// Deletes `dir`, and waits until `witness`, a file within it, has been written back.
fn delete(dir: &str, witness: &str) {
    sh(&format!("rm -r {DIR}/{dir}"));
    let witness = path(dir.trim_end_matches("/*")).join(witness);
    until("the files to be written back", || witness.exists());
}

fn kill_named(name: &str) {
    // The process may end by itself after another fault, so a failed kill is ignored.
    let pid = until_ok(name, TIMEOUT, || pids_of(name).pop().ok_or("none"));
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), SIGKILL);
}

fn names() -> Vec<&'static str> {
    FAULTS.iter().map(|(name, _)| *name).filter(|name| !name.is_empty()).collect()
}

fn cases() -> Vec<String> {
    let names = names();
    let singles = names.iter().map(|name| name.to_string());
    let later = |at: usize| names[at + 1..].iter().map(move |second| (at, second));
    let pairs =
        (0..names.len()).flat_map(later).map(|(at, second)| format!("{},{second}", names[at]));
    match std::env::var("VSUP_FAULTS").as_deref() {
        Ok("all") => singles.chain(pairs).collect(),
        Ok("singles") => singles.collect(),
        Ok(cases) => cases.split(' ').map(String::from).collect(),
        Err(_) => {
            let seed = setting("VSUP_SEED").unwrap_or_else(|| fastrand::u64(..));
            println!("VSUP_SEED={seed}");
            fastrand::Rng::with_seed(seed).choose_multiple(pairs, DRAWN_PAIRS)
        }
    }
}

#[test]
fn a_shell_follows_each_case() {
    labs(cases, |case| {
        println!("faults: {case}");
        let chosen: Vec<_> = case.split(',').collect();
        assert!(chosen.iter().all(|name| names().contains(name)), "the faults are {:?}", names());
        let mut site = Site::new();
        for (_, strike) in
            FAULTS.iter().filter(|(name, _)| name.is_empty() || chosen.contains(name))
        {
            match strike {
                Script(script) => _ = sh(script),
                Act(act) => act(&mut site),
                Rescue => {
                    site.branch.crash("app", 4);
                    until_ok("the alarm", RESCUE_WITHIN, || {
                        let is_raised =
                            site.controller.branches()[0]["alarms"] == json!([MAINTENANCE]);
                        if is_raised { Ok(()) } else { Err(site.branch.status()) }
                    });
                    site.until_shell();
                }
            }
        }
        site.until_shell();
        site.branch.crash("app", 1);
        site.branch.running("app");
        assert_eq!(pids_of("sleep").len(), 1);
    });
}

#[test]
fn the_manual_lists_these_faults() {
    let manual = shipped("docs/faults.md");
    let table = manual.lines().take_while(|line| !line.starts_with("## "));
    let listed = table.filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(listed.collect::<Vec<_>>(), names());
    let sources = sh(&format!("cat {}/tests/lab/*.rs", env!("CARGO_MANIFEST_DIR")));
    for test in manual.split('`').filter_map(|quoted| quoted.strip_prefix("ONLY=")) {
        let module = test.strip_suffix("::").map(|module| format!("mod {module};"));
        let wanted = module.unwrap_or(format!("fn {test}"));
        assert!(sources.contains(&wanted), "there is no test {test}");
    }
}
