//! A hub's own beats and check-ins, and its word on its branches.

use nix::sys::signal::{SIGSTOP, SIGTERM};
use serde_json::json;

use crate::heartbeats::BEATING;
use crate::rig::*;
use crate::several_controllers::HUB;

fn main_and_hub(hub_settings: &str) -> (Controller, Controller, Switch) {
    let (main, switch) = Controller::main(BEATING);
    write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
    let hub = Controller::started(switch.host("hub", 3), &format!("{HUB}{hub_settings}"));
    main.until_listed("HUB1", |listed| listed["healthy"] == true);
    (main, hub, switch)
}

#[test]
fn the_main_controller_knows_whether_a_hubs_branches_are_rescuable_until_the_hub_is_silent() {
    lab(|| {
        let (main, hub, _switch) = main_and_hub(&(operator_login() + BEATING));
        hub.enroll("SHELVED");
        let branch = hub.checked_in_by("SPOKE", Host::BRANCH);
        let listed = main.until_listed("SPOKE", |listed| listed["rescuable"] == true);
        assert_eq!([&listed["via"]["hub"], &listed["version"]], ["HUB1", vsup_model::VERSION]);
        main.until_listed("SHELVED", |listed| {
            listed["rescuable_reason"] == "it has never checked in"
        });
        assert!(main.web("/?state=rescuable").contains("SPOKE"));
        main.vsup("summon SPOKE").refused(1, "would not hear the summons");

        signal(branch.pid(), SIGSTOP);
        main.until_listed("SPOKE", |listed| listed["rescuable"] == false);
        signal(branch.pid(), nix::sys::signal::SIGCONT);
        main.until_listed("SPOKE", |listed| listed["rescuable"] == true);
        signal(hub.pid(), SIGSTOP);
        main.until_listed("HUB1", |listed| listed["alarms"] == json!(["branch-silent"]));
        main.until_listed("SPOKE", |listed| listed["rescuable"].is_null());
    });
}

#[test]
fn a_hub_gets_a_new_key_which_outlasts_a_restart_and_an_edit_of_its_file() {
    lab(|| {
        let (main, mut hub, _switch) = main_and_hub("");
        main.vsup("rotate HUB1").succeeded();
        main.until_listed("HUB1", |listed| listed["rotating"] == false);
        main.history_with("HUB1", "the old one has ended");
        assert_has_sample("upstream.1", read("hub/state/upstream.a"));

        hub.end(SIGTERM);
        write("hub.yaml", read("hub.yaml").replace("check_in: 1h", "check_in: 2h"));
        hub.start();
        let _branch = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}

#[test]
fn a_hub_goes_back_to_its_snapshot_if_an_offered_one_gives_no_tunnel() {
    lab(|| {
        let (main, hub, _switch) = main_and_hub("");
        main.reload_with(&(Controller::MAIN.replace("192.0.2.1", "192.0.2.9") + BEATING));
        let listed = main.until_listed("HUB1", |listed| listed["update_problem"].is_string());
        assert!(listed["update_problem"].as_str().unwrap().contains("192.0.2.9"), "{listed}");
        let _branch = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}
