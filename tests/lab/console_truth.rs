//! What the console says of a branch, and of the controller, is so.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::bad_release::{event, hear};
use crate::console::made_up_fleet;
use crate::rig::*;

/// The text of a page's `main`, without its tags.
fn text(controller: &Controller, page: &str) -> String {
    let html = controller.web(page);
    let main = html.split_once("<main").unwrap().1.split('<');
    let words = String::from_iter(main.filter_map(|tag| Some(tag.split_once('>')?.1)));
    Vec::from_iter(words.split_whitespace()).join(" ").replace("&#39;", "'")
}

#[track_caller]
fn until_said(controller: &Controller, page: &str, wanted: &str) -> String {
    until("the console", || controller.host.sh("ss -Hltn").contains(":8471 "));
    until_ok(wanted, TIMEOUT, || {
        let said = text(controller, page);
        if said.contains(wanted) { Ok(said) } else { Err(said) }
    })
}

fn tell(name: &str, signs: impl IntoIterator<Item = serde_json::Value>) {
    let signs = signs.into_iter().map(|sign| (name.to_owned(), sign, 0));
    hear(&path("main/controller.yaml"), signs.collect()).unwrap();
}

#[test]
fn each_row_has_the_branchs_present_state() {
    lab(|| {
        let (controller, _switch) = made_up_fleet("", 10);
        let name = "Birchbrook-001";
        tell(name, [event(name, MAINTENANCE, "raised", 1)]);
        controller.vsup(&format!("ack {name}")).succeeded();
        until_said(&controller, "/?q=brook-001", "✓");
        tell(name, [event(name, "branch-cut-off", "raised", 2)]);
        let row = text(&controller, "/?q=brook-001");
        assert!(row.contains("Cut off for") && !row.contains('✓'), "{row}");

        // Its last check-in was 3 hours ago, and its alarm came 45 minutes later.
        until_said(&controller, "/branch?name=Maplebridge-007", "Silent for 3h");

        let name = "Cedarfield-002";
        tell(name, [event(name, "branch-rescue-not-ready", "raised", 1)]);
        until_said(&controller, &format!("/branch?name={name}"), "RescuableNo");
        let lists = ["rescuable", "not-rescuable"]
            .map(|state| text(&controller, &format!("/?state={state}")));
        assert_eq!(lists.map(|list| list.contains(name)), [false, true]);
        assert!(
            controller.web("/metrics").contains(&format!("vsup_rescuable{{branch=\"{name}\"}} 0"))
        );
    });
}

#[test]
fn a_full_disk_and_a_broken_store_show_in_the_banner_and_the_metric() {
    lab(|| {
        let disk = Disk::at("main");
        let (mut controller, _switch) = Controller::main("");
        controller.enroll("A");
        let faults = |controller: &Controller| {
            let metrics = controller.web("/metrics");
            metrics
                .lines()
                .find_map(|line| line.strip_prefix("vsup_controller_warnings "))
                .unwrap()
                .to_owned()
        };
        until_said(&controller, "/", "Branches 1");
        assert_eq!(faults(&controller), "0");
        disk.fill();
        until_said(&controller, "/", "/run/lab/main/state is full");
        assert_ne!(faults(&controller), "0");
        disk.make_room();
        until("no fault", || faults(&controller) == "0");

        controller.end(SIGTERM);
        write("main/state/store.sqlite", "not a database");
        controller.start();
        until_said(&controller, "/", "the store was damaged");
        assert_ne!(faults(&controller), "0");
        sh("rm /run/lab/main/state/store.sqlite.damaged");
        until("no fault", || faults(&controller) == "0");
    });
}

#[test]
fn a_summons_shows_while_it_is_in_force_and_the_strip_blames_no_branch_for_a_downtime() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(Controller::CHECK_IN);
        let _branch = controller.checked_in_by("A", Host::BRANCH);
        let page = "/branch?name=A";
        controller.vsup("summon A --for 2h").succeeded();
        until_said(&controller, page, "It is summoned until");
        controller.vsup("summon A --for 0s").succeeded();
        let said = text(&controller, page);
        assert!(!said.contains("It is summoned") && !said.contains("for 0s"), "{said}");
        assert!(
            said.contains("ended the summons") && said.contains("calls from 192.0.2.100"),
            "{said}"
        );
        controller.until_listed("A", |listed| {
            listed["summoned_until"].is_null() && listed["connected"] == false
        });

        let missed = |said: &str| {
            said.split(" missed")
                .next()
                .unwrap()
                .rsplit(' ')
                .next()
                .unwrap()
                .parse::<u32>()
                .unwrap()
        };
        let before = missed(&text(&controller, page));
        controller.end(SIGTERM);
        let ended = std::time::Instant::now();
        until("a downtime of five intervals", || ended.elapsed().as_secs() >= 10);
        controller.start();
        let said = until_said(&controller, page, "controller down");
        assert!(missed(&said) <= before + 1, "{said}");
    });
}

#[test]
fn a_hub_is_seen_and_offers_no_login_and_its_branchs_last_lines_are_said_to_be_there() {
    lab(|| {
        let (main, switch) = Controller::main("");
        write("hub.yaml", main.vsup("enroll HUB --chassis-id SN-HUB --hub").succeeded());
        let config = "id: hub@example.net\naddress: 192.0.2.2\nupstream: /run/lab/hub.yaml
management: {address: 10.254.0.1, pool: 10.254.64.0/18}\n";
        let hub = Controller::started(switch.host("hub", 2), config);
        let said = until_said(&main, "/branch?name=HUB", "Hub, connected");
        assert!(
            !said.contains("Never") && !said.contains("Log in") && !said.contains("ssh"),
            "{said}"
        );
        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert!(
            !until_said(&main, "/branch?name=SPOKE", "history on its hub").contains("send_output")
        );
    });
}

#[test]
fn the_advice_after_the_first_enrolment_follows_the_config() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll("A");
        until_said(&controller, "/", "so set check_in");
        until_said(&controller, "/branch?name=A", "config has no check_in");
        controller.reload_with(&format!(
            "{}check_in: 1h\nlogin: {{operators: true}}\n",
            Controller::MAIN
        ));
        until_said(
            &controller,
            "/",
            "1 is unproven. A box proves its rescue at its first check-in, once it has its snapshot",
        );
        until_said(&controller, "/branch?name=A", "None has come yet");
    });
}

#[test]
fn last_lines_show_once_without_colour_codes_however_long_the_history() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let config = r#"restart: {delay: 20ms}
release: 2.10
maintenance: {send_output: true}
services:
  app: {command: 'printf "\033[1;31mno such device\033[0m\n"; exit 3'}"#;
        let mut branch = Branch::with_snapshot(config, &controller.enroll("A"));
        let page = "/branch?name=A";
        until_said(&controller, page, "last lines no such device");
        assert_eq!(controller.branches()[0]["release"], "2.10");
        assert!(controller.vsup("history A").succeeded().contains("| no such device\n"));
        branch.end(nix::sys::signal::SIGKILL);

        let mut raise = event("A", MAINTENANCE, "raised", 1);
        raise["event"]["posted"]["output"] = json!(["out of memory"]);
        raise["event"]["posted"]["cause"] = json!({"service": "app", "exit": "exit 3"});
        tell("A", [raise.clone()]);
        controller.vsup("clear A").succeeded();
        tell("A", [raise]);
        assert_eq!(text(&controller, page).matches("out of memory").count(), 1);
        let states = ["raised", "cleared"].into_iter().cycle();
        tell(
            "A",
            states.zip(2..300).map(|(state, seq)| event("A", "branch-wan-failed", state, seq)),
        );
        assert!(text(&controller, page).contains("last lines out of memory"));
    });
}
