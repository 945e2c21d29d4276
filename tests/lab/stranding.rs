//! Changes to a controller's config that would cut branches off.

use nix::sys::signal::{SIGHUP, SIGTERM};

use crate::members::{check, log_of};
use crate::rig::*;

fn with_new_id() -> String {
    Controller::MAIN.replace("staging@", "other@")
}

fn with_new_intake() -> String {
    Controller::MAIN.replace("10.255.0.1", "10.255.0.2")
}

/// Asserts that both `check` and a reload refuse the config.
#[track_caller]
fn assert_refused(controller: &Controller, config: &str, why: &str) {
    controller.configure(config);
    check(controller).refused(78, why);
    signal(controller.pid(), SIGHUP);
    until("the refusal in `branches`", || {
        let warnings = controller.vsup("branches").err;
        warnings.lines().any(|line| line.contains("reload was refused") && line.contains(why))
    });
}

#[track_caller]
fn assert_drill_passes(branch: &Branch) {
    until_ok("a drill to pass", TIMEOUT, || {
        let drill = branch.vsup("drill");
        if drill.code == 0 { Ok(()) } else { Err(drill) }
    });
}

fn healthy_branch(snapshot: &str) -> Branch {
    let branch = Branch::with_snapshot(Branch::APP, snapshot);
    assert_drill_passes(&branch);
    branch
}

fn move_state_dir(controller: &Controller, from: &str, to: &str) {
    let file = format!("{}/controller.yaml", controller.host.name);
    write(&file, read(&file).replace(&format!("/{from}\n"), &format!("/{to}\n")));
}

#[test]
fn a_new_id_or_management_address_is_refused_by_check_a_reload_and_a_restart() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let snapshot = controller.enroll("B1");
        controller.enroll("B2");
        let branch = healthy_branch(&snapshot);
        for (config, why) in [
            (
                with_new_id(),
                "`id` from staging@example.net to other@example.net cuts off 2 branches",
            ),
            (with_new_intake(), "`management.address` from 10.255.0.1 to 10.255.0.2 cuts off 2"),
        ] {
            assert_refused(&controller, &config, why);
            controller.end(SIGTERM);
            check(&controller).refused(78, why);
            controller.start();
            assert!(controller.web("/metrics").contains("vsup_controller_warnings 1"));
            assert!(controller.vsup("branches").err.contains(why));
            until("the refusal in the log", || log_of(&controller).contains("config is refused"));
            assert_drill_passes(&branch);
            assert_eq!(controller.enroll("B1"), snapshot);

            controller.reload_with(Controller::MAIN);
            assert_eq!(controller.vsup("branches").err, "");
        }
    });
}

#[test]
fn a_change_is_free_until_a_branch_is_enrolled_even_if_no_controller_has_run() {
    lab(|| {
        let controller = Controller::new(Switch::new().host("main", 1), Controller::MAIN);
        controller.enroll("GONE");
        controller.vsup("revoke GONE").succeeded();
        controller.configure(&with_new_id());
        check(&controller).succeeded();
        assert!(controller.enroll("B1").contains("other@example.net"));
        check(&controller).succeeded();
        controller.configure(Controller::MAIN);
        check(&controller).refused(78, "to staging@example.net cuts off 1 branch;");
    });
}

#[test]
fn an_accepted_change_takes_effect_and_can_be_taken_back_until_a_branch_has_followed() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = healthy_branch(&controller.enroll("B1"));
        let accept = || {
            controller.configure(&with_new_id());
            assert!(controller.vsup("accept-config").succeeded().contains("cuts off 1 branch"));
        };
        accept();
        let mistyped = Controller::MAIN.replace("staging@", "ohter@");
        assert_refused(&controller, &mistyped, "to ohter@example.net cuts off 1 branch");
        controller.reload_with(&with_new_id());
        assert_ne!(branch.vsup("drill").code, 0);
        controller.reload_with(Controller::MAIN);
        assert_drill_passes(&branch);
        assert_refused(&controller, &with_new_id(), "to other@example.net cuts off 1 branch");

        accept();
        let snapshot = controller.enroll("B1");
        controller.reload_with(&with_new_id());
        branch.import(&snapshot);
        assert_drill_passes(&branch);
        assert_refused(&controller, Controller::MAIN, "to staging@example.net cuts off 1 branch");
    });
}

#[test]
fn an_accepted_id_can_be_taken_back_although_a_branch_checks_in_over_its_old_tunnel() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let _branch = controller.called_by("B1", Host::BRANCH);
        let changed = with_new_id() + Controller::CHECK_IN;
        controller.configure(&changed);
        controller.vsup("accept-config").succeeded();
        controller.reload_with(&changed);
        controller.hear("B1", 2);
        controller.reload_with(&[Controller::MAIN, Controller::CHECK_IN].concat());
    });
}

#[test]
fn changes_that_leave_the_branches_their_tunnel_are_not_refused() {
    lab(|| {
        let with_subnets =
            |subnets| Controller::MAIN.replace("/18", &format!("/18, subnets: {subnets}"));
        let first = with_subnets("[10.255.0.0/24, 10.254.0.0/24]") + "tls_port: 443\n";
        let switch = Switch::new();
        let controller = Controller::started(switch.host("main", 1), &first);
        let branch = healthy_branch(&controller.enroll("B1"));
        controller.host.sh("ip addr add 192.0.2.9/24 dev wan0");
        controller.configure(&first.replace("192.0.2.1", "192.0.2.9"));
        let early = controller.vsup("join-key create early");
        assert!(early.err.contains("gives branches the old ones; reload it"), "{early:?}");
        for config in [
            with_subnets("[10.253.0.0/24]") + "tls_port: 8443\n",
            Controller::MAIN.replace("64.0/18", "128.0/24") + "auth: certificate\n",
            Controller::MAIN.replace("192.0.2.1", "192.0.2.9"),
        ] {
            controller.configure(&config);
            check(&controller).succeeded();
            controller.reload_with(&config);
            assert_drill_passes(&branch);
        }
        until("the warning", || {
            log_of(&controller).contains("192.0.2.1 may be in the snapshots of 1")
        });
    });
}

#[test]
fn a_new_address_is_refused_once_the_host_has_lost_the_old_one() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        controller.enroll("B1");
        controller.host.sh("ip addr del 192.0.2.1/24 dev wan0; ip addr add 192.0.2.9/24 dev wan0");
        let config = Controller::MAIN.replace("192.0.2.1", "192.0.2.9") + Controller::CHECK_IN;
        assert_refused(&controller, &config, "to 192.0.2.9 cuts off 1 branch");
        // No branch knows this peer, so it is no way home.
        assert_refused(&controller, &format!("{config}peers: [192.0.2.2]\n"), "cuts off 1 branch");
        controller.host.sh("ip addr add 192.0.2.1/24 dev wan0");
        controller.reload_with(&config);
    });
}

#[test]
fn a_new_tls_port_counts_only_the_branches_that_come_by_tls() {
    lab(|| {
        let (mut controller, switch) = Controller::main("tls_port: 443\n");
        controller.host.sh(
            "nft 'add table ip site; add chain ip site in { type filter hook input priority 0; }
                                 add rule ip site in ip saddr 192.0.2.100 meta l4proto udp drop'",
        );
        let _by_udp = controller.called_by("B2", switch.host("other", 101));
        let by_tls = healthy_branch(&controller.enroll("B1"));
        let moved = format!("{}tls_port: 8443\n", Controller::MAIN);
        assert_refused(&controller, &moved, "from 443 to 8443 cuts off 1 branch that");
        controller.end(SIGTERM);
        controller.configure(Controller::MAIN);
        check(&controller).refused(78, "from 443 to none cuts off 1 branch that");
        controller.start();
        assert_drill_passes(&by_tls);
    });
}

#[test]
fn a_state_dir_is_refused_unless_it_has_the_branches_or_that_is_accepted() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let branch = healthy_branch(&controller.enroll("B1"));
        controller.end(SIGTERM);
        move_state_dir(&controller, "state", "moved");
        check(&controller).refused(78, "main/moved cuts off 1 branch");
        controller.start();
        assert!(controller.vsup("branches").err.contains("main/moved cuts off 1 branch"));
        assert_drill_passes(&branch);

        controller.end(SIGTERM);
        sh("cp -a /run/lab/main/state /run/lab/main/moved");
        check(&controller).succeeded();
        controller.start();
        assert_drill_passes(&branch);

        controller.end(SIGTERM);
        move_state_dir(&controller, "moved", "empty");
        assert!(controller.vsup("accept-config").succeeded().contains("cuts off 1 branch"));
        controller.start();
        assert_eq!(controller.branches().len(), 0);
    });
}

#[test]
fn a_member_may_lose_its_copy_but_not_its_id_and_an_empty_database_cuts_nobody_off() {
    lab(|| {
        let mut fleet = Fleet::start(1, "");
        let member = &mut fleet.controllers[0];
        let branch = healthy_branch(&member.enroll("B1"));
        member.end(SIGTERM);
        move_state_dir(member, "state", "moved");
        check(member).succeeded();

        // A new machine takes its place.
        sh("rm -r /run/lab/one");
        member.configure(&Fleet::config(1, "").replace("staging@", "other@"));
        check(member).refused(78, "to other@example.net cuts off 1 branch");
        member.start();
        assert_drill_passes(&branch);

        fleet.database.sql("CREATE DATABASE empty OWNER vsup");
        let config = Fleet::config(1, "").replace("192.0.2.50/vsup", "192.0.2.50/empty");
        member.reload_with(&config);
        assert!(check(member).err.contains("the database lacks 1 branch"));
        member.until_alone();
        assert_drill_passes(&branch);
    });
}

#[test]
fn a_store_of_the_last_release_is_guarded_from_its_first_start() {
    lab(|| {
        write("main/state/store.a.sqlite", std::fs::read(sample("store.2")).unwrap());
        let mut controller = Controller::new(Switch::new().host("main", 1), Controller::MAIN);
        assert_eq!(check(&controller).err, "");
        controller.start();
        assert_refused(&controller, &with_new_id(), "to other@example.net cuts off 1 branch");
    });
}
