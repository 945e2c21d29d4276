//! `vsup drill` proves the rescue path, or names the step at which it breaks.

use crate::rig::*;

const NOT_READY: &str = "branch-rescue-not-ready";

#[track_caller]
fn assert_fails_at(branch: &Branch, step: &str, cause: &str) {
    let drill = branch.vsup("drill");
    let failed = drill.out.lines().find(|line| line.contains("FAILED")).unwrap_or_default();
    assert!(drill.code == 1 && failed.starts_with(step) && failed.contains(cause), "{drill:#?}");
    assert!(drill.out.ends_with(&format!("The drill failed at step {step}\n")), "{drill:#?}");
    assert!(branch.status().is_raised(NOT_READY));
}

#[test]
fn a_drill_passes_and_leaves_no_trace() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        let _dnsmasq = internet.serve("198.51.100.50");
        let before = network_state();
        let branch = Branch::with_snapshot(Branch::APP, &snapshot_over(&[DHCP_WAN]));
        let app = branch.running("app");

        let screen = branch.vsup("drill").succeeded();
        assert!(screen.matches(" ok").count() == 8 && screen.contains("passed"), "{screen}");
        assert_eq!(branch.recovered().pid("app"), Some(app));
        assert_eq!(network_state(), before);
        let posts = sink.posts();
        assert!(posts.len() == 1 && posts[0].json()["alarm"] != MAINTENANCE, "{posts:?}");

        branch.vsup("maintenance enter").succeeded();
        branch.vsup("drill").refused(1, "in maintenance");
    });
}

#[test]
fn a_drill_waits_for_a_dhcp_server_that_misses_the_first_round() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let branch = Branch::with_snapshot(Branch::APP, &snapshot_over(&[DHCP_WAN]));
        let mut drill = Process::start("drill", &mut branch.command("drill"));
        until("a failed round", || branch.vsup("events").out.contains("no DHCP lease"));
        let _dnsmasq = internet.serve("198.51.100.50");
        assert!(drill.wait(TIMEOUT).success());
    });
}

#[test]
fn a_drill_names_the_step_that_fails() {
    lab(|| {
        let (_responder, sink) = staging();
        let branch = Branch::started(Branch::APP);
        assert_fails_at(&branch, "snapshot", "snapshot");
        for (snapshot, step, cause) in [
            (snapshot_over(&["{interface: missing, address: dhcp}"]), "wan", "missing"),
            (SNAPSHOT.replace("192.0.2.1", CONTROLLER_NAME), "dns", "cannot resolve"),
            (SNAPSHOT.replace("192.0.2.1", "192.0.2.9"), "ike", "no answer"),
            (SNAPSHOT.replace(KEY, "a retired key"), "authentication", "refused"),
            (SNAPSHOT.replace("10.255.0.", "10.254.0."), "tunnel", "subnets"),
        ] {
            branch.import(&snapshot);
            assert_fails_at(&branch, step, cause);
        }
        sink.answer(500);
        branch.import(SNAPSHOT);
        assert_fails_at(&branch, "alarm", "500");

        sink.answer(204);
        branch.vsup("drill").succeeded();
        assert!(!branch.recovered().is_raised(NOT_READY));
    });
}

#[test]
fn drill_every_finds_a_rotated_key_and_its_repair() {
    lab(|| {
        let (responder, _sink) = staging();
        let config = "maintenance: {drill_every: 2s}";
        let branch = Branch::with_snapshot(&format!("{config}\n{}", Branch::APP), SNAPSHOT);
        let status = branch.until("a drill", |status| status.0["last_drill"].is_object());
        assert!(status.0["last_drill"]["failure"].is_null(), "{status:?}");
        assert!(status.0["countdowns"]["drill"].is_u64(), "{status:?}");

        responder.load(&Responder::sample().replace(KEY, "a newer key"));
        let failed = branch.until(NOT_READY, |status| status.is_raised(NOT_READY));
        assert_eq!(failed.0["last_drill"]["failure"]["step"], "authentication");
        responder.load(&Responder::sample());
        branch.until("the alarm to clear", |status| !status.is_raised(NOT_READY));
    });
}

#[test]
fn drills_among_check_ins_and_reloads_of_the_controller_all_pass_and_page_nobody() {
    lab(|| {
        let config = format!("{}{}check_in: 1s\n", Controller::MAIN, operator_login());
        let switch = Switch::new();
        let controller = Controller::started(switch.host("main", 1), &config);
        let branch = controller.checked_in_by("A", Host::BRANCH);
        for round in 0..12 {
            let mut drill = Process::start("drill", &mut branch.command("drill"));
            if round % 3 == 0 {
                controller.reload_with(&config);
            }
            assert!(drill.wait(TIMEOUT).success(), "{}", read("drill.out"));
        }
        assert!(!branch.vsup("events").succeeded().contains("raised"));
    });
}

#[test]
fn a_drill_tries_again_when_the_intake_fails_for_a_moment() {
    lab(|| {
        let (_responder, sink) = staging();
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        sink.answer(503);
        let mut drill = Process::start("drill", &mut branch.command("drill"));
        until("the first try", || sink.posts().iter().any(|post| post.body.contains(NOT_READY)));
        sink.answer(204);
        assert!(drill.wait(TIMEOUT).success(), "{}", read("drill.out"));
        assert!(!branch.vsup("events").succeeded().contains("raised"));
    });
}
