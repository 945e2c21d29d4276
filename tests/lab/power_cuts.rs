//! Real power cuts, at random moments, under a branch and its controller.
//!
//! `VSUP_POWER_CUTS` sets their number, and `VSUP_SEED` repeats the moments of an earlier run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::intake::{as_vsup, event};
use crate::rig::*;

const ADDRESS: &str = "10.255.64.1";

#[test]
fn the_rig_loses_what_was_not_synced() {
    lab(|| {
        let disk = Disk::at("disk");
        std::fs::File::open(write("disk/synced", "kept")).unwrap().sync_all().unwrap();
        write("disk/unsynced", "lost");
        Disk::cut_power(&[&disk]);
        disk.power_on();
        assert_eq!([read("disk/synced"), read("disk/unsynced")], ["kept", ""]);
    });
}

/// All that vsup has said is stored.
#[derive(Default)]
struct Acknowledged {
    imports: u64,
    /// By the snapshot's name, the import that it holds at least.
    snapshots: BTreeMap<String, u64>,
    /// What each enrolment printed.
    enrolments: Vec<String>,
    alarms: u64,
    orders: u64,
    /// `None` while an order is unanswered, since the mode is then unknown.
    in_maintenance: Option<bool>,
}

struct Site {
    branch: Branch,
    controller: Controller,
    host: Host,
    snapshot: String,
    disks: [Disk; 2],
}

impl Site {
    /// Does everything at once, until the power fails.
    fn work_until_cut(&self, rng: &mut Rng, acknowledged: &mut Acknowledged) {
        let Self { branch, controller, host, snapshot, disks } = self;
        let Acknowledged { imports, snapshots, enrolments, alarms, orders, in_maintenance } =
            acknowledged;
        let powered = AtomicBool::new(true);
        let keep_on = |mut rng: Rng, longest_pause: u64, step: &mut dyn FnMut()| {
            while powered.load(Ordering::SeqCst) {
                step();
                sleep(Duration::from_millis(rng.u64(..longest_pause)));
            }
        };
        let mut import = || {
            let number = *imports + 1;
            let name = format!("spare{}", *imports % 3);
            write("spare.yaml", snapshot.replace("SN-A", &format!("SN-{number}")));
            if branch.vsup(&format!("snapshot import {DIR}/spare.yaml --name {name}")).code == 0 {
                snapshots.insert(name, number);
                *imports = number;
            }
        };
        let mut enrol = || {
            let ran =
                controller.vsup(&format!("enroll B{0} --chassis-id SN-{0}", enrolments.len()));
            if ran.code == 0 {
                enrolments.push(ran.out);
            }
        };
        // An alarm that got no answer is sent again, also after the cut.
        let mut alarm = || {
            let state = if alarms.is_multiple_of(2) { "raised" } else { "cleared" };
            let body = event("A", ADDRESS, *alarms + 1, state).to_string();
            let mut curl = std::process::Command::new("curl");
            curl.args(["-sf", "--noproxy", "*", "--interface", ADDRESS, "-m", "0.5", "-d", &body]);
            curl.arg("http://10.255.0.1:8470/v1/alarms");
            *alarms += u64::from(as_vsup(host, || finish(&mut curl)).code == 0);
        };
        let mut order = || {
            let enter = in_maintenance.take() != Some(true);
            let order = if enter { "maintenance enter" } else { "maintenance leave --force" };
            *in_maintenance = (branch.vsup(order).code == 0).then_some(enter);
            *orders += u64::from(in_maintenance.is_some());
        };
        let steps: [(u64, &mut (dyn FnMut() + Send)); 4] =
            [(100, &mut import), (200, &mut enrol), (20, &mut alarm), (500, &mut order)];
        std::thread::scope(|scope| {
            for (pause, step) in steps {
                let rng = rng.fork();
                scope.spawn(move || keep_on(rng, pause, step));
            }
            sleep(Duration::from_millis(rng.u64(..1000)));
            // Kill the processes first, since in a real power cut none outlives its disk to see a
            // write fail.
            let killed = std::panic::catch_unwind(|| Host::kill_all(&[*host, controller.host]));
            powered.store(false, Ordering::SeqCst);
            killed.unwrap();
            Disk::cut_power(&disks.each_ref());
        });
    }

    fn boot(&mut self) {
        self.branch.end(SIGKILL);
        self.controller.end(SIGKILL);
        [self.host, self.controller.host].iter().for_each(Host::power_off);
        self.disks.iter().for_each(Disk::power_on);
        new_boot_id();
        self.controller.start();
        self.branch.start();
    }

    fn assert_nothing_is_lost(&self, acknowledged: &Acknowledged) {
        let Self { branch, controller, .. } = self;
        let status = branch.status();
        assert!(!status.warns("lost") && !status.warns("damaged"), "{status:?}");
        assert!(
            acknowledged.in_maintenance.is_none_or(|ordered| ordered == status.in_maintenance())
        );
        for (name, import) in &acknowledged.snapshots {
            let shown = branch.json(&format!("snapshot show {name}"));
            let held: u64 = shown["chassis_id"].as_str().unwrap()[3..].parse().unwrap();
            assert!(held >= *import, "{name} holds import {held}, not {import}");
        }

        // Whichever raise reached the controller, the branch must still know to clear it.
        if status.in_maintenance() {
            branch.vsup("maintenance leave --force").succeeded();
        }
        branch.recovered();
        let listed = controller.branches();
        let own = listed.iter().find(|entry| entry["branch"] == "A").unwrap();
        assert!(!own["alarms"].as_array().unwrap().contains(&json!(MAINTENANCE)), "{own}");

        let names: BTreeSet<_> =
            listed.iter().map(|entry| entry["branch"].as_str().unwrap()).collect();
        for number in 0..acknowledged.enrolments.len() {
            assert!(names.contains(&*format!("B{number}")), "B{number} is no longer enrolled");
        }
        if let Some((number, printed)) = acknowledged.enrolments.iter().enumerate().next_back() {
            assert_eq!(controller.vsup(&format!("enroll B{number}")).succeeded(), *printed);
        }

        let log = controller.alarm_log();
        let mut ids = BTreeSet::new();
        for line in &log {
            assert!(line.matches(" alarmLog, ").count() == 1 && line.ends_with('"'), "{line}");
            let id = line.split_once("eventId=").unwrap().1.split(',').next().unwrap();
            assert!(ids.insert(id), "{id} is logged twice");
        }
        for number in 1..=acknowledged.alarms {
            assert!(ids.contains(&*format!("event-{number}")), "alarm {number} is not logged");
        }
    }
}

#[test]
fn power_cuts_lose_nothing_that_was_acknowledged() {
    lab(|| {
        let seed = setting("VSUP_SEED").unwrap_or_else(|| fastrand::u64(..));
        let mut rng = Rng::with_seed(seed);
        let cuts = setting("VSUP_POWER_CUTS").unwrap_or(6);
        println!("VSUP_SEED={seed}");
        let disks = [Disk::at("a"), Disk::at("main")];
        let (controller, switch) = Controller::main("");
        let host = switch.host("a", 101);
        let snapshot = controller.enroll("A");
        let mut branch = Branch::on(host, Branch::APP);
        disks.iter().for_each(Disk::sync);
        branch.import(&snapshot);
        branch.start();

        let mut site = Site { branch, controller, host, snapshot, disks };
        let mut done = Acknowledged::default();
        let mut cut = 0;
        // On a slow machine, the first cuts may come before there is anything to lose.
        while cut < cuts || [done.imports, done.alarms, done.enrolments.len() as u64].contains(&0) {
            cut += 1;
            assert!(cut < cuts + 60, "too little is acknowledged between the cuts");
            done.in_maintenance = Some(false);
            if rng.bool() {
                site.branch.vsup("maintenance enter").succeeded();
                site.branch.tunnel_up();
                done.in_maintenance = Some(true);
            }
            site.work_until_cut(&mut rng, &mut done);
            site.boot();
            site.assert_nothing_is_lost(&done);
        }
        let Acknowledged { imports, enrolments, alarms, orders, .. } = done;
        println!(
            "{cut} cuts kept {imports} imports, {} enrolments, {alarms} alarms and {orders} orders",
            enrolments.len()
        );
    });
}
