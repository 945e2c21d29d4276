//! Every stored file survives damage, and those of earlier releases still open.

use std::collections::BTreeSet;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

/// Nothing listens at this webhook's address, so every alarm stays undelivered.
const CONSUMER: &str = "alarms: [{webhook: 'http://127.0.0.1:9/alarms'}]\n";
const HUB: &str = "id: hub@example.net\naddress: 192.0.2.3\nupstream: /run/lab/hub.yaml\n\
                   management: {address: 10.254.0.1, pool: 10.254.64.0/24}\n";
const GUARD: &str = "    guard: [{file: /run/lab/peers, on_bad: restore}]\n";
const CERTIFIED: &str = "branch: SPOKE
chassis_id: SN-SPOKE
auth: {id: spoke@example.net, cert: spoke.pem, key: spoke.key, ca: ca.pem}
controllers:
  - {address: staging.example.net, port: 4500, id: staging@example.net, subnets: [10.255.0.0/24]}
wans:
  - {interface: wan8, vlan: 7, address: 198.51.100.7/24, gateway: 198.51.100.1}
  - {interface: wan9, address: dhcp}
";

/// A branch in maintenance behind a hub, with something in every file that vsup stores.
struct Scene {
    main: Controller,
    hub: Controller,
    branch: Branch,
    host: Host,
}

impl Scene {
    fn new() -> Self {
        // The samples are to hold nothing of the machine that wrote them.
        new_boot_id();
        write("peers", "peer 192.0.2.7;\n");
        write("hosts", "127.0.0.1 localhost\n192.0.2.1 staging.example.net\n");
        sh("cd /run/lab; hostname spoke; mount --bind hosts /etc/hosts
            valid='--dateform %F --not-before 2020-01-01 --not-after 2099-01-01'
            for name in ca spoke; do pki --gen --type ecdsa --outform pem >$name.key; done
            pki --self --ca --in ca.key --dn CN=Lab $valid --outform pem >ca.pem
            pki --issue --cacert ca.pem --cakey ca.key --type priv --in spoke.key --dn CN=spoke \
                --san spoke@example.net $valid --outform pem >spoke.pem");
        let (main, switch) = Controller::main(CONSUMER);
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        main.enroll("DIRECT");
        main.enroll("GONE");
        main.vsup("revoke GONE").succeeded();
        let hub = Controller::started(switch.host("hub", 3), &(operator_login() + HUB));

        let host = switch.host("spoke", 101);
        let app = Branch::APP.replace("restart: {", "restart: {reset_after: 200ms, ");
        let mut branch = Branch::on(host, &format!("{CONSUMER}{app}{GUARD}"));
        branch.import(&hub.enroll("SPOKE"));
        branch.start();
        until("a drill to pass", || branch.vsup("drill").code == 0);
        until("the good copy", || files("spoke/state/guarded").len() == 2);
        branch.crash("app", 4);
        branch.running("app");
        branch.vsup("maintenance hold 2h").succeeded();
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        finish(&mut hub.ssh("SPOKE", "true")).succeeded();
        until("the list of logins", || path("spoke/run/logins.b").exists());
        until("the login's report, which removes its files", || {
            !files("spoke/state").iter().any(|file| file.contains("login-reports"))
        });
        write("certified.yaml", CERTIFIED);
        branch.vsup("snapshot import /run/lab/certified.yaml --name spare").succeeded();
        until("the name", || path("spoke/state/names.b").exists());
        branch.until("delivery to the hub", |status| status.undelivered() == 1);
        Self { main, hub, branch, host }
    }
}

fn files(directory: &str) -> Vec<String> {
    let found = format!("cd {DIR}; find {directory} -type f ! -name '*.new' 2>/dev/null || true");
    // A listing may miss a file that is being replaced.
    let listings = (0..3).map(|_| sh(&found)).collect::<String>();
    listings.lines().map(String::from).collect::<BTreeSet<_>>().into_iter().collect()
}

type Damage = fn(&mut Vec<u8>);

/// Each file under `directory`, with each way to damage it.
fn damages(directory: &str) -> Vec<(String, Damage)> {
    let ways: [Damage; 3] = [
        |bytes| bytes.truncate(bytes.len() * 2 / 3),
        Vec::clear,
        |bytes| match bytes.iter().rposition(u8::is_ascii_digit) {
            // Still valid JSON, so only a checksum can tell.
            Some(digit) => bytes[digit] ^= 1,
            None => bytes.push(b'x'),
        },
    ];
    let files = files(directory);
    assert!(files.len() >= 4, "{files:?}");
    files.into_iter().flat_map(|file| ways.map(|way| (file.clone(), way))).collect()
}

fn inflict(file: &str, damage: Damage) {
    println!("damaging {file}");
    let mut bytes = std::fs::read(path(file)).unwrap();
    damage(&mut bytes);
    write(file, bytes);
}

fn reboot(host: Host) {
    host.power_off();
    sh(&format!("rm -r {DIR}/{}/run", host.name));
}

fn lasting_state(branch: &Branch) -> Value {
    let status = branch.status();
    let Status(all) = &status;
    assert!(all["countdowns"]["hold"].as_u64() > Some(6000), "{status:?}");
    assert!(!status.warns("lost") && !status.warns("damaged"), "{status:?}");
    let raised = status.is_raised(MAINTENANCE);
    json!([all["mode"], all["since"], all["reason"], all["last_drill"], status.failures(), raised])
}

fn lasting_list(controller: &Controller) -> Vec<Value> {
    let fields = ["branch", "management_ip", "alarms", "last_drill", "via", "cause"];
    controller.branches().iter().map(|listed| json!(fields.map(|field| &listed[field]))).collect()
}

#[test]
fn a_branch_loses_nothing_to_a_damaged_file_in_its_state_dir() {
    lab(|| {
        let Scene { mut branch, host, main: _main, hub: _hub } = Scene::new();
        let fixed = || sh("cd /run/lab/spoke/state; cat config.? names.? snapshots/* guarded/*");
        let state = lasting_state(&branch);
        let stored = fixed();
        for (file, damage) in damages("spoke/state") {
            branch.end(SIGKILL);
            reboot(host);
            inflict(&file, damage);
            // The stored config and the good copy are read only when they are needed.
            write("spoke/vsup.yaml", "");
            write("peers", "");
            branch.start();
            assert_eq!(lasting_state(&branch), state);
            branch.running("app");
            assert_eq!(read("peers"), "peer 192.0.2.7;\n");
            until("the file to be healed", || fixed() == stored);
            branch.tunnel_up();
        }
    });
}

#[test]
fn a_branch_loses_no_process_to_a_damaged_file_in_its_run_dir() {
    lab(|| {
        let Scene { mut branch, host, hub, main: _main } = Scene::new();
        let state = lasting_state(&branch);
        let app = branch.running("app");
        let charon = branch.charon_pid();
        for (file, damage) in damages("spoke/run spoke/.vsup.yaml.dirs") {
            branch.end(SIGKILL);
            inflict(&file, damage);
            branch.start();
            branch.tunnel_up();
            assert_eq!((branch.running("app"), branch.charon_pid()), (app, charon));
            assert_eq!(
                (lasting_state(&branch), branch.status().restarts("app")),
                (state.clone(), 4)
            );
        }
        assert_eq!(hub.branches()[0]["connected"], true);
        assert!(branch.end(SIGTERM).success());
        assert_eq!(host.pids(), [0; 0]);
        let network = host.sh("ip addr; ip rule");
        assert!(!network.contains("10.254") && !network.contains("lookup 847"), "{network}");
    });
}

#[test]
fn a_controller_loses_nothing_to_a_damaged_file() {
    lab(|| {
        let Scene { mut hub, mut branch, main: _main, .. } = Scene::new();
        // A running branch would re-send its alarm, and hide a loss.
        branch.end(SIGKILL);
        let stored =
            |hub: &Controller| (lasting_list(hub), hub.vsup("export").succeeded(), hub.alarm_log());
        let charons = |hub: &Controller| {
            let is_charon = |pid: &i32| read(&format!("/proc/{pid}/comm")).starts_with("charon");
            hub.host.pids().into_iter().filter(is_charon).collect::<Vec<_>>()
        };
        let before = stored(&hub);
        let running = charons(&hub);
        assert_eq!(running.len(), 2);
        for (file, damage) in damages("hub/run") {
            hub.end(SIGKILL);
            inflict(&file, damage);
            hub.start();
            hub.until_listed("SPOKE", |listed| listed["connected"] == true);
            assert_eq!((stored(&hub), charons(&hub)), (before.clone(), running.clone()));
        }
        for (file, damage) in damages("hub/state") {
            hub.end(SIGKILL);
            reboot(hub.host);
            inflict(&file, damage);
            hub.start();
            assert_eq!(stored(&hub), before);
        }
    });
}

/// If `VSUP_ADD_SAMPLES` is set, this test adds the samples that are missing.
#[test]
fn every_file_that_vsup_stores_has_a_version_and_a_sample() {
    lab(|| {
        let _scene = Scene::new();
        let mut stored = Vec::new();
        for file in files("main/state spoke/state spoke/run hub/run") {
            let text = read(&file);
            let remark = match file.as_str() {
                "spoke/run/state" => ".run",
                "spoke/state/snapshots/spare.a" => ".certificate",
                copy if copy.ends_with(".b") => continue,
                store if store.contains(".sqlite") => continue,
                _ => "",
            };
            match text.split(' ').collect::<Vec<_>>()[..] {
                ["vsup", kind, version, ..] => {
                    stored.push((format!("{kind}.{version}{remark}"), text))
                }
                _ => assert!(file.ends_with(".conf") || text.is_empty(), "{file} has no version"),
            }
        }
        for (kind, file) in [("events", "log/events.jsonl"), ("dirs", ".vsup.yaml.dirs")] {
            let text = read(&format!("spoke/{file}"));
            let first: Value = text.lines().next().unwrap().parse().unwrap();
            stored.push((format!("{kind}.{}", first["version"].as_u64().unwrap()), text));
        }
        for (name, text) in &stored {
            assert_has_sample(name, text);
        }
        let names: BTreeSet<_> = stored.iter().map(|(name, _)| name).collect();
        assert!(names.len() >= 17, "only {names:?}");
    });
}

#[test]
fn both_daemons_start_from_the_first_releases_files() {
    lab(|| {
        for (name, file) in [
            ("dirs.1", "spoke/.vsup.yaml.dirs"),
            ("config.1", "spoke/state/config.a"),
            ("state.1", "spoke/state/state.a"),
            ("snapshot.1", "spoke/state/snapshots/BRANCH-POSTSTAGING.a"),
            ("snapshot.1.certificate", "spoke/state/snapshots/spare.a"),
            ("events.1", "spoke/log/events.jsonl"),
            ("enrolment.1", "main/state/enrolment.a"),
            ("board.1", "main/state/board.a"),
        ] {
            write(file, std::fs::read(sample(name)).unwrap());
        }
        let (main, switch) = Controller::main(CONSUMER);
        let spoke = main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!((&spoke["via"]["hub"], main.branches().len()), (&json!("HUB1"), 3));

        let host = switch.host("spoke", 101);
        let mut branch = Branch::on(host, "");
        write("spoke/vsup.yaml", "");
        // Run vsup as on a machine that has just booted. The real uptime would count against the
        // stored hold.
        let uptime = sh("cut -d. -f1 /proc/uptime");
        let run = format!(
            "--time --boottime=-{} --fork --kill-child vsup run --config {DIR}/spoke/vsup.yaml",
            uptime.trim()
        );
        branch.start_as(host.command("unshare").args(run.split(' ')));
        branch.running("app");
        let status = branch.status();
        assert!(status.in_maintenance() && status.is_raised(MAINTENANCE), "{status:?}");
        assert_eq!((status.failures(), status.undelivered()), (4, 1));
        assert_eq!(lasting_state(&branch)[3]["alarm_tested"], true);
        assert!(branch.vsup("snapshot show spare").succeeded().contains("staging.example.net"));
        branch.journal_with("drill passed");
    });
}

#[test]
fn the_controllers_store_has_a_version_and_a_sample() {
    lab(|| {
        let (controller, _switch) = Controller::main(&[CONSUMER, Controller::CHECK_IN].concat());
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        branch.crash("app", 4);
        controller.until_listed("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
        branch.end(SIGTERM);
        controller.enroll("GONE");
        for command in ["revoke GONE", "summon A", "rotate A", "backup /run/lab/backup"] {
            controller.vsup(command).succeeded();
        }
        let backup = std::fs::read(path("backup")).unwrap();
        // Byte 63 of SQLite's header is the low byte of `user_version`.
        assert_has_sample(&format!("store.{}", backup[63]), backup);
    });
}
