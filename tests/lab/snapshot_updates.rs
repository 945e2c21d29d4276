//! A check-in brings a new snapshot, and with it a new peer, address or key.

use nix::sys::signal::SIGTERM;
use serde_json::Value;

use crate::rig::*;

fn reconfigure(controller: &mut Controller, config: &str) {
    controller.end(SIGTERM);
    controller.configure(config);
    controller.start();
}

fn stored(branch: &Branch) -> Value {
    branch.json("snapshot show")
}

#[test]
fn a_new_snapshot_is_kept_only_after_it_has_opened_a_tunnel() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(Controller::CHECK_IN);
        let branch = controller.checked_in_by("A", Host::BRANCH);
        let before = stored(&branch);
        reconfigure(
            &mut controller,
            &(Controller::MAIN.replace("192.0.2.1", "192.0.2.9") + Controller::CHECK_IN),
        );
        controller.until_listed("A", |listed| listed["update_problem"].is_string());
        assert_eq!(stored(&branch), before);
        assert!(branch.status().warns("the offered snapshot was not kept"));

        controller.host.sh("ip addr add 192.0.2.9/24 dev wan0");
        until("the new address", || stored(&branch).to_string().contains("192.0.2.9"));
        controller.until_listed("A", |listed| listed["update_problem"].is_null());
    });
}

#[test]
fn a_controller_may_withdraw_a_login_key_but_adds_one_only_where_the_branch_allows_it() {
    lab(|| {
        let (mut controller, _switch) =
            Controller::main(&(operator_login() + Controller::CHECK_IN));
        let branch = controller.checked_in_by("A", Host::BRANCH);
        let other = sh(
            "ssh-keygen -qt ed25519 -N '' -f /run/lab/other; cut -d' ' -f1,2 /run/lab/other.pub",
        );
        let login = format!("login: {{keys: ['{}']}}\n", other.trim());
        reconfigure(&mut controller, &[Controller::MAIN, Controller::CHECK_IN, &login].concat());
        until("the withdrawal", || stored(&branch)["login"].is_null());
        branch.configure(&format!("login: controller\n{}", Branch::APP));
        branch.vsup("reload").succeeded();
        until("the new key", || stored(&branch)["login"].to_string().contains(other.trim()));
    });
}

#[test]
fn the_old_key_ends_once_every_controller_has_taken_the_new_one() {
    lab(|| {
        let (main, peer, switch) = Controller::pair(Controller::CHECK_IN);
        let old = main.enroll("A");
        main.export_to(&peer);
        let branch = main.checked_in_by("A", Host::BRANCH);
        let before = stored(&branch);
        main.vsup("rotate --all").succeeded();
        main.until_listed("A", |listed| {
            listed["update_problem"].is_string() && listed["rotating"] == true
        });
        assert_eq!(stored(&branch), before);

        main.export_to(&peer);
        for controller in [&main, &peer] {
            controller.until_listed("A", |listed| listed["rotating"] == false);
        }
        assert_ne!(stored(&branch), before);
        branch.crash("app", 4);
        assert_eq!(branch.tunnel_up().to_string(), "10.255.64.1");
        let mut thief = Branch::on(switch.host("thief", 101), Branch::APP);
        thief.import(&old);
        thief.start();
        assert_ne!(thief.vsup("drill").code, 0);
        assert!(
            !(main.alarm_log().concat() + &peer.alarm_log().concat())
                .contains("branch-auth-failed")
        );
    });
}
