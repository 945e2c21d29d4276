//! `enroll`, `export` and `import`, with no controller running.

use serde_json::{Value, json};

use crate::rig::*;

const ENROL_ALL: &str = "enroll --csv /run/lab/all.csv --out /run/lab/out";

fn names(controller: &Controller) -> Vec<Value> {
    controller.branches().iter().map(|listed| listed["branch"].clone()).collect()
}

#[test]
fn enrolling_again_prints_the_same_snapshot() {
    lab(|| {
        let controller = Controller::new(Host::BRANCH, Controller::MAIN);
        let first = controller.vsup("enroll BRANCH1 --chassis-id 0042").succeeded();
        assert_ne!(
            controller.enroll("BRANCH2").lines().find(|line| line.contains("psk")),
            first.lines().find(|line| line.contains("psk"))
        );
        assert_eq!(controller.vsup("enroll BRANCH1 --chassis-id 0042").succeeded(), first);
        assert_eq!(controller.vsup("enroll BRANCH1").succeeded(), first);
        controller.vsup("enroll BRANCH3").refused(64, "needs --chassis-id");
        controller.vsup("enroll branch1 --chassis-id 9").refused(1, "only in case");
        controller.vsup("enroll BRANCH3 --chassis-id 0042").refused(1, "which BRANCH1 has");

        let branch = Branch::new(Branch::APP);
        branch.import(&first);
        assert_eq!(branch.json("snapshot show")["chassis_id"], "0042");
        assert!(
            sh("vsup check --config /run/lab/branch/controller.yaml")
                .contains("valid, for a controller")
        );
        let as_json: serde_json::Value = serde_yaml::from_str(Controller::MAIN).unwrap();
        for text in [format!("{as_json:#}"), Controller::MAIN.replace('\n', "\r")] {
            let checked = sh(&format!("vsup check --config {}", write("saved", text).display()));
            assert!(checked.contains("valid, for a controller"), "{checked}");
        }
    });
}

#[test]
fn a_spreadsheet_enrols_the_same_however_it_was_saved() {
    lab(|| {
        let controller = Controller::new(Host::BRANCH, Controller::MAIN);
        let branch = Branch::new(Branch::APP);
        let plain = shipped("config/branches.csv");
        write("all.csv", &plain);
        assert!(
            controller
                .vsup(&format!("{ENROL_ALL} --dry-run"))
                .succeeded()
                .contains("Would enrol 3 new")
        );
        assert!(!path("out").exists() && !path("branch/state").exists());
        controller.vsup(ENROL_ALL).succeeded();
        let snapshots = sh("cd /run/lab/out; stat -c '%a %n' *; cat *");
        branch.import(&read("out/BRANCH2.yaml"));
        let wan = json!({"interface": "wan0", "vlan": 111, "address": "198.51.100.7/24", "gateway": "198.51.100.1", "dns": ["198.51.100.1"]});
        assert_eq!(
            branch.json("snapshot show")["wans"],
            json!([wan, {"interface": "wan1", "pppoe": {"user": "branch2@example.net", "password": "********"}}])
        );

        let utf16 = format!("\u{feff}{}", plain.replace(',', "\t"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for saved in [
            format!("\u{feff}{},,,\r\n", plain.replace('\n', "\r\n")).into_bytes(),
            format!("sep=;\n{}", plain.replace(',', ";").replace("0044", "\"=\"\"0044\"\"\""))
                .into_bytes(),
            plain
                .replace("branch,chassis_id", "Branch ,\"Chassis ID\"")
                .replace('\n', "\r")
                .into_bytes(),
            format!("Branches, autumn\n\n{}", plain.replace(",111,", ",111.00,")).into_bytes(),
            utf16,
        ] {
            // A branch keeps its WANs if their columns go unread, so they are taken away first.
            write("all.csv", "branch,chassis_id,wan_interface\nBRANCH2,SN-0043,\n");
            controller.vsup(ENROL_ALL).succeeded();
            assert!(!read("out/BRANCH2.yaml").contains("wan0"));
            sh("rm /run/lab/out/*");

            write("all.csv", saved);
            assert!(controller.vsup(ENROL_ALL).succeeded().contains("0 new, and 3 again"));
            assert_eq!(sh("cd /run/lab/out; stat -c '%a %n' *; cat *"), snapshots);
        }
        write("all.csv", format!("```csv\n{plain}```\n"));
        controller.vsup(ENROL_ALL).refused(78, "row 1: this is a Markdown fence");
    });
}

#[test]
fn every_bad_row_is_reported_before_anything_is_written() {
    lab(|| {
        let controller = Controller::new(Host::BRANCH, &Controller::MAIN.replace("/18", "/30"));
        controller.enroll("OLD");
        write(
            "all.csv",
            "branch,chassis_id,vlan\nA,sn-old\n\na,2\nB,SN-OLD\nC,1.23457E+11\nD,\nE,5,7\nF,6\nG,7,,x\nH,8\n",
        );
        let ran = controller.vsup(ENROL_ALL);
        for problem in [
            "row 2: duplicate chassis id sn-old, which OLD has",
            "row 4: duplicate branch a, first in row 2",
            "row 5: duplicate chassis id SN-OLD, first in row 2",
            "row 6: chassis_id: the spreadsheet has rounded it",
            "row 7: chassis_id: the value is empty",
            "row 8: `7` is for a WAN that has no interface",
            "row 11: the pool 10.255.64.0/30 is full",
            "row 10: it has more cells",
        ] {
            assert!(ran.err.contains(problem), "{problem}: {ran:#?}");
        }
        ran.refused(78, "nothing was enrolled");
        assert!(!path("out").exists() && names(&controller) == ["OLD"]);
    });
}

#[test]
fn an_import_brings_branches_and_revocations_and_loses_nothing() {
    lab(|| {
        let [a, b] = ["a", "b"].map(|name| Controller::new(Host::new(name), Controller::MAIN));
        let kept = a.enroll("KEPT");
        a.enroll("REVOKED");
        b.enroll("ONLY-B");
        a.vsup("export /run/lab/old").succeeded();
        assert!(b.vsup("import /run/lab/old").err.contains("ONLY-B now has 10.255.64.3"));
        assert_eq!(b.enroll("KEPT"), kept);

        a.vsup("revoke REVOKED").succeeded();
        let export = a.vsup("export").succeeded();
        write("cut", &export[..export.len() - 20]);
        b.vsup("import /run/lab/cut").refused(78, "cut short");
        write("new", export.replace('\n', "\r\n"));
        for file in ["new", "old"] {
            b.vsup(&format!("import /run/lab/{file}")).succeeded();
            assert_eq!(names(&b), ["KEPT", "ONLY-B"]);
        }
    });
}

/// A daemon that read first would miss what a command stores between the reading and the listening.
#[test]
fn both_daemons_listen_for_changes_before_they_read_what_is_stored() {
    lab(|| {
        let controller = Controller::new(Host::new("main"), Controller::MAIN);
        let branch = Branch::new(Branch::APP);
        branch.import(&controller.enroll("BRANCH1"));
        for (name, stored, mut run) in [
            ("main", "state", controller.command("run")),
            ("branch", "state/snapshots", branch.command("run")),
        ] {
            let being_written = std::fs::File::open(path(&format!("{name}/{stored}"))).unwrap();
            being_written.lock().unwrap();
            let _daemon = Process::start(name, &mut run);
            // A daemon waits longer than this for the lock.
            until_ok("the socket", std::time::Duration::from_secs(14), || {
                std::os::unix::net::UnixStream::connect(path(&format!("{name}/run/control")))
            });
        }
    });
}
