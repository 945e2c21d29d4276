//! Spreadsheets as staff save them, and what else can go wrong with an enrolment.

use serde_json::{Value, json};

use crate::rig::*;

fn sheet(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/lab/data/sheets/{name}.csv", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn text(name: &str) -> String {
    String::from_utf8(sheet(name)).unwrap()
}

fn empty_controller() -> Controller {
    sh("rm -rf /run/lab/branch /run/lab/out");
    Controller::new(Host::BRANCH, Controller::MAIN)
}

fn enrol(controller: &Controller, sheet: impl AsRef<[u8]>, flags: &str) -> Ran {
    write("all.csv", sheet);
    controller.vsup(format!("enroll --csv /run/lab/all.csv --out /run/lab/out {flags}").trim())
}

/// Enrols the sheet on an empty controller, and returns the snapshots without their keys.
#[track_caller]
fn enrolled_from(sheet: impl AsRef<[u8]>, flags: &str) -> String {
    enrol(&empty_controller(), sheet, flags).succeeded();
    sh("cd /run/lab/out; grep -v psk: *")
}

#[test]
fn each_way_of_writing_a_sheet_reads_as_the_clean_one() {
    lab(|| {
        let clean = enrolled_from(sheet("clean"), "");
        let with_wans = enrolled_from(sheet("clean-wans"), "");
        assert!(clean.contains("branch: Mühlbach") && with_wans.contains("203.0.113.6/30"));
        let files = [
            "heading-repeated",
            "street-address",
            "everyday-headings",
            "title-row",
            "empty-rows",
            "note-on-two-lines",
        ];
        let others = [
            text("clean").replace('ü', "u\u{308}"),
            text("clean").replace("branch,chassis_id", "Site,S/N").replace(',', ";"),
            text("note-on-two-lines").replace("then second", "then left, and up, second"),
        ];
        for saved in files.map(text).into_iter().chain(others) {
            assert_eq!(enrolled_from(&saved, ""), clean, "{saved}");
        }
        let one = enrolled_from(
            "branch,chassis_id,interface,address,vlan,gateway,dns\nA,SN1,wan0,198.51.100.7/24,7,198.51.100.1,192.0.2.1 192.0.2.2",
            "",
        );
        let everyday = "Branch #,Name,Chassis,Serial #,Interface,Static IP,Subnet,VLAN No,Next hop,DNS1,DNS2\n\
                        101,A,M750,SN1,wan0,198.51.100.7,255.255.255.0,7,198.51.100.1,192.0.2.1,192.0.2.2";
        assert_eq!(enrolled_from(everyday, ""), one);
        assert_eq!(enrolled_from(sheet("windows-1252"), "--encoding windows-1252"), clean);
        let others = [
            text("vlan-na").replace("N/A", "untagged").replace("dhcp,", "DHCP,none"),
            text("clean-wans").replace("/24", "/255.255.255.0"),
            text("netmask-column")
                .replace("netmask", "Prefix Length")
                .replace("255.255.255.0", "24"),
        ];
        for saved in ["vlan-na", "vlan-dash", "netmask-column"].map(text).into_iter().chain(others)
        {
            assert_eq!(enrolled_from(&saved, ""), with_wans, "{saved}");
        }
    });
}

#[test]
fn a_sheet_gives_pppoe_and_a_budget_and_no_error_or_audit_entry_shows_a_password() {
    lab(|| {
        let controller = empty_controller();
        let sheet = |address: &str, user: &str, password: &str| {
            format!(
                "Site,Serial,Interface,IP,PPPoE Username,PPPoE Password,WAN2 Interface,WAN2 Metered\n\
                 A,SN1,wan0,{address},{user},{password},wwan0,20 MB\n"
            )
        };
        for password in ["#what?", "none", "0042", "=x(1)"] {
            enrol(&controller, sheet("PPPoE", "a@example.net", password), "").succeeded();
            let snapshot: Value = serde_yaml::from_str(&read("out/A.yaml")).unwrap();
            let pppoe = json!({"interface": "wan0", "pppoe": {"user": "a@example.net", "password": password}});
            let modem = json!({"interface": "wwan0", "address": "dhcp", "metered": "20MB"});
            assert_eq!(snapshot["wans"], json!([pppoe, modem]));
        }
        let audit = controller.vsup("audit").succeeded();
        assert!(audit.contains("has a new WAN password") && !audit.contains("what?"), "{audit}");
        for (address, user, password, cause) in [
            ("", "", "hunter2", "a PPPoE password, but no user"),
            ("", "ann", "", "the password is empty"),
            ("pppoe", "", "", "give its user and password"),
            ("dhcp", "ann", "hunter2", "the provider gives the address"),
            ("", "ann", "1.2E+11", "the spreadsheet has rounded it"),
            ("", "ann", "********", "its password is masked"),
        ] {
            let refused = enrol(&controller, sheet(address, user, password), "");
            assert!(refused.err.contains(cause) && !refused.err.contains("hunter2"), "{refused:?}");
        }
        let unclosed =
            "branch,chassis_id,interface,pppoe_user,pppoe_password\nA,SN1,wan0,ann,\"x,\n";
        let tiny = sheet("", "", "").replace("20 MB", "20 kB");
        let spilled = "branch,chassis_id,interface,pppoe_user,pppoe_password,vlan\n\
                       A,SN1,wan0,ann,my,hunter2\n";
        for (sheet, cause) in
            [(unclosed, "is never closed"), (&tiny, "write 1MB or more"), (spilled, "quote it")]
        {
            let refused = enrol(&controller, sheet, "");
            assert!(refused.code != 0 && refused.err.contains(cause), "{refused:?}");
            assert!(!refused.err.contains("hunter2"), "{refused:?}");
        }
    });
}

#[test]
fn a_sheet_that_could_be_misread_is_refused_at_its_row() {
    lab(|| {
        let controller = empty_controller();
        let mut cases = vec![
            (sheet("stray-quote"), "row 3: a quote".to_owned()),
            (sheet("ditto-mark"), "row 3: a quote".into()),
            (
                b"notes,branch,chassis_id\nx,A,SN-1\n\",B,SN-2\n\",C,SN-3\n".into(),
                "row 3: a quote".into(),
            ),
            (
                sheet("name-nfc-and-nfd"),
                "row 6: duplicate branch Mu\u{308}hlbach, first in row 3".into(),
            ),
            (
                sheet("windows-1252"),
                "\"CSV UTF-8\", or name its encoding, as in --encoding windows-1252".into(),
            ),
            (
                (text("clean") + "chassis_id,branch\nSN-9,Z\n").into(),
                "row 6: this heading differs".into(),
            ),
            (
                text("vlan-na").replace("wan0", "TBD").into(),
                "row 2: interface: `TBD` is a placeholder".into(),
            ),
            (
                text("netmask-column").replace(".7,", ".7/25,").into(),
                "row 2: 198.51.100.7/25 does not fit".into(),
            ),
            (
                b"Site,Serial,Notes\nA,FOC 112,\"\nC,FOC 113,\"\nD,FOC 114,y\n".into(),
                "row 2: a quote".into(),
            ),
            (b"Site,Serial,Notes\nA,SN1,\"big\nB\nC\n".into(), "row 2: a quote".into()),
            (
                b"Site,Serial,Notes\nSpringfield, IL,SN1,\n".into(),
                "row 2: it has more cells".into(),
            ),
            (
                b"Site,Serial\nA,SN1\nTotal branches:,1\n".into(),
                "row 3: this looks like a total".into(),
            ),
            (b"Store,Name,Serial\nA,Contact,SN1\n".into(), "two columns for one thing".into()),
            (
                b"Site,Serial\nA,1.23e+11\n".into(),
                "row 2: Serial: the spreadsheet has rounded".into(),
            ),
            (
                b"Site,Serial,Interface,Fixed\nA,SN1,wan0,198.51.100.7\n".into(),
                "row 2: Fixed: is 198.51.100.7 the WAN's".into(),
            ),
            (sheet("serial-lookup-failed"), "row 4: chassis_id: `#N/A`".into()),
        ];
        for placeholder in [
            "TBD",
            "t.b.c.",
            "n/a",
            "?",
            "-",
            "xxxx",
            "0",
            "#REF!",
            "Pending",
            "same as above",
            "TBD2",
            "TBD - ask 4711",
            "Not yet assigned",
            "SN-????",
            "SN-XXXX",
            "Serial",
        ] {
            cases.push((
                text("serial-tbd").replace("TBD", placeholder).into(),
                format!("row 4: chassis_id: `{placeholder}`"),
            ));
        }
        for (saved, cause) in cases {
            enrol(&controller, saved, "").refused(78, &cause);
            assert!(!path("out").exists() && controller.branches().is_empty());
        }
    });
}

#[test]
fn a_later_run_moves_no_serial_revives_no_branch_and_says_what_it_does() {
    lab(|| {
        let controller = empty_controller();
        enrol(&controller, sheet("clean"), "").succeeded();
        let before = controller.vsup("export").succeeded();
        enrol(&controller, sheet("serials-shifted"), "")
            .refused(78, "row 3: chassis id SN-0042 has moved from Northgate");
        assert_eq!(controller.vsup("export").succeeded(), before);

        controller.vsup("revoke Riverside").succeeded();
        controller.enroll("Unlisted");
        enrol(&controller, text("revoked-still-listed").replace("SN-0045", "SN-0099"), "")
            .refused(78, "row 5: Oldtown is the box SN-0045");
        let ran = enrol(&controller, text("revoked-still-listed"), "");
        assert!(ran.err.contains("row 4: Riverside stays revoked"), "{ran:?}");
        let said = ran.succeeded();
        for part in [
            "Enrolled 1 new, and 3 again: 0 changed, 3 unchanged",
            "1 enrolled that the file does not list, and 1 revoked",
        ] {
            assert!(said.contains(part), "{said}");
        }
        assert!(!controller.branches().iter().any(|listed| listed["branch"] == "Riverside"));

        let edited = controller.vsup("enroll Oldtown --chassis-id SN-0099").succeeded();
        assert_ne!(controller.vsup("replace Oldtown --chassis-id SN-0099").succeeded(), edited);
        controller.vsup("replace Oldtown --chassis-id TBD").refused(64, "is a placeholder");

        controller.vsup("enroll Riverside --chassis-id SN-0044").succeeded();
        controller.vsup("replace Northgate --chassis-id SN-0100").succeeded();
        enrol(&controller, sheet("clean"), "")
            .refused(78, "row 2: the box SN-0042 was replaced by SN-0100");
    });
}

#[test]
fn the_last_copies_of_the_keys_survive_a_lost_store_and_restore_it() {
    lab(|| {
        let controller = empty_controller();
        controller.enroll("First");
        enrol(&controller, sheet("clean-wans"), "").succeeded();
        let snapshots = sh("rm -r /run/lab/branch/state; cat /run/lab/out/*");
        enrol(&controller, sheet("clean-wans"), "")
            .refused(1, "`vsup controller import /run/lab/out`");
        assert_eq!((sh("cat /run/lab/out/*"), controller.branches()), (snapshots.clone(), vec![]));
        controller.vsup("import /run/lab/out").succeeded();
        assert!(
            enrol(&controller, sheet("clean-wans"), "")
                .succeeded()
                .contains("0 changed, 3 unchanged")
        );
        assert_eq!(sh("cat /run/lab/out/*"), snapshots);
    });
}

#[test]
fn a_renamed_branch_keeps_its_snapshot_and_its_identity_through_a_lost_store() {
    lab(|| {
        let controller = empty_controller();
        enrol(&controller, "branch,chassis_id\nOld,1", "").succeeded();
        controller.vsup("rename Old New").succeeded();
        enrol(&controller, "branch,chassis_id\nOld,2", "").refused(1, "the branch that is now New");
        enrol(&controller, "branch,chassis_id\nNew,1", "").succeeded();
        sh("rm -r /run/lab/branch/state /run/lab/out/Old.yaml");
        controller.enroll("New");
        assert!(controller.vsup("import /run/lab/out").err.contains("New had another key here"));
        assert!(!controller.enroll("Old").contains("id: old@"));
    });
}

#[test]
fn labels_and_a_wan_come_from_columns_or_from_flags() {
    lab(|| {
        let controller = empty_controller();
        enrol(&controller, "branch,chassis_id,label_region,Label Customer\nA,1,NA,Example Bank\nB,2,-,Example Bank\n", "").succeeded();
        let flags = "--label region=NA --interface wan0 --vlan 7 --address 198.51.100.7/24 --gateway 198.51.100.1";
        let snapshot =
            controller.vsup(&format!("enroll C --chassis-id 3 {flags} --json")).succeeded();
        let wan = json!([{"interface": "wan0", "vlan": 7, "address": "198.51.100.7/24", "gateway": "198.51.100.1"}]);
        assert_eq!(snapshot.parse::<Value>().unwrap()["wans"], wan);
        controller.vsup("enroll A --label customer=").succeeded();
        let listed: Vec<Value> =
            serde_json::from_str(&controller.vsup("branches --label region=NA --json").succeeded())
                .unwrap();
        let listed: Vec<_> =
            listed.iter().map(|entry| json!([entry["branch"], entry["labels"]])).collect();
        assert_eq!(json!(listed), json!([["A", {"region": "NA"}], ["C", {"region": "NA"}]]));
        let mistyped = controller.vsup("branches --label regoin=NA");
        assert!(mistyped.code == 0 && mistyped.err.contains("no branch matches"), "{mistyped:?}");
        controller.vsup("enroll A --label branch=x").refused(64, "sets the label");
    });
}

#[test]
fn every_command_fails_when_its_output_cannot_be_written() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let branch = controller.checked_in_by("A", Host::BRANCH);
        branch.crash("app", 4);
        controller.until_listed("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
        write("all.csv", sheet("clean"));
        let of_controller = "enroll B --chassis-id B|enroll --csv /run/lab/all.csv --out /run/lab/out|branches|inventory|\
            history A|audit|export|backup /run/lab/backup|ack A|summon A|clear A|rename B C|rotate C|\
            replace C --chassis-id C|revoke C|import /run/lab/out";
        let of_branch = "--help|--version|status|status app|check|snapshot list|snapshot show|snapshot render|logs vsup|\
            logs vsup -f|events|tunnel|reload|restart app|maintenance release|change status|bundle -";
        let commands = of_controller.split('|').map(|arguments| controller.command(arguments));
        for mut command in
            commands.chain(of_branch.split('|').map(|arguments| branch.command(arguments)))
        {
            let ran = command.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
            let said = String::from_utf8_lossy(&ran.stderr);
            assert!(
                ran.status.code() == Some(1) && said.contains("No space left"),
                "{command:?}: {ran:?}"
            );
        }
    });
}

#[test]
fn the_largest_sheets_fit_in_a_gibibyte_and_a_huge_name_is_not_echoed() {
    lab(|| {
        let controller = empty_controller();
        let rows =
            |row: &str| format!("branch,chassis_id\n{}", row.repeat(((64 << 20) - 32) / row.len()));
        for (saved, cause) in [
            (rows("a,b\n"), "the limit is 200000 branches"),
            (rows("a\n"), "row 2: chassis_id: the value is empty"),
            (rows(","), "row 2: it is longer than the limit"),
            (rows("\"\n\",,,,,,,"), "row 2: it is longer than the limit"),
            (rows("a"), "row 2: it is longer than the limit"),
            (
                format!("branch,chassis_id\n{},1", "a".repeat(60_000)),
                "row 2: branch: the value is longer",
            ),
        ] {
            write("all.csv", saved);
            let mut capped = Host::BRANCH.command("prlimit");
            capped.args([
                "--as=1073741824",
                "vsup",
                "controller",
                "--config",
                "/run/lab/branch/controller.yaml",
            ]);
            let ran = finish(capped.args(["enroll", "--csv", "/run/lab/all.csv", "--dry-run"]));
            assert!(ran.err.len() < 20_000, "{cause}");
            ran.refused(78, cause);
        }
        for command in ["enroll", "revoke", "history"] {
            let ran = controller.vsup(&format!("{command} {}", "a".repeat(100_000)));
            assert!(ran.code != 0 && ran.err.len() < 2100, "{command}");
        }
    });
}

#[test]
fn a_long_enrolment_shows_its_progress_on_a_terminal_alone() {
    lab(|| {
        enrol(&empty_controller(), "branch,chassis_id\nB1,SN-1\n", "").succeeded();
        // Two of the files in `out` are pipes, which are slow to read on any machine.
        sh("cd /run/lab; mkfifo out/slow.yaml out/slower.yaml");
        let slowly = |command: &str| {
            sh(&format!(
                "cd /run/lab; for pipe in out/slow*; do sleep 0.2 >$pipe & done; {command}"
            ))
        };
        let command = "vsup controller --config /run/lab/branch/controller.yaml enroll --csv all.csv --out out";
        assert_eq!(slowly(&format!("{command} 2>&1 >listed")), "");
        let shown = slowly(&format!("script -qec '{command} >listed' /dev/null"));
        assert!(shown.contains("\rChecking the snapshots that are there: "), "{shown}");
        assert!(shown.contains(" of 3"), "{shown}");
    });
}
