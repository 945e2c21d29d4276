//! `/metrics`, and the alert rules that are shipped for it.

use crate::rig::*;

#[test]
fn promtool_accepts_the_page_and_the_rules_which_name_only_what_the_page_has() {
    lab(|| {
        let settings = "alarms: [{webhook: 'http://127.0.0.1:9/'}]\ncheck_in: 4h\nheartbeat: 1s\n";
        let (controller, _switch) = Controller::main(settings);
        let _branch = controller.called_by("A", Host::BRANCH);
        let page = until_ok("a beat and a failed delivery", TIMEOUT, || {
            let page = controller.web("/metrics");
            let lines = [
                "vsup_intake_requests_total{kind=\"alarm\",status=\"200\"} ",
                "vsup_intake_request_seconds_count{kind=\"alarm\"} ",
                ",outcome=\"failed\"} ",
                "vsup_beats_total{carrier=\"udp\",",
            ];
            if lines.iter().all(|line| page.contains(line)) { Ok(page) } else { Err(page) }
        });
        assert!(!page.contains("vsup_store_write_seconds_count 0\n"), "{page}");
        write("page", &page);
        sh("promtool check metrics </run/lab/page");
        let project = env!("CARGO_MANIFEST_DIR");
        sh(&format!("promtool test rules {project}/tests/prometheus/rules_test.yaml"));
        let rules = shipped("config/prometheus.rules");
        let words = rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for name in words.filter(|word| word.starts_with("vsup_")) {
            assert!(page.contains(&format!("\n{name}")), "{name} is not in {page}");
        }
    });
}

#[test]
fn a_fleet_beyond_the_limit_has_whole_totals_and_few_series() {
    lab(|| {
        let fleet = Fleet::start(1, "");
        let controller = &fleet.controllers[0];
        let _first = controller.called_by("A", Host::BRANCH);
        let _second = controller.called_by("B", fleet.switch.host("other", 101));
        until("both alarms", || controller.web("/metrics").contains("maintenance_branches 2\n"));
        for (most, with_alarm, seen) in [(2, 2, 2), (1, 1, 0)] {
            let page = controller.web(&format!("/metrics?branches={most}"));
            assert!(page.contains("vsup_alarms{alarm=\"branch-in-maintenance-mode\"} 2\n"));
            assert!(page.contains("vsup_branches{rescuable=\"unknown\"} 2\n"), "{page}");
            let series = |name: &str| page.matches(&format!("\nvsup_{name}{{")).count();
            let counts = (series("alarm_active"), series("last_seen_timestamp_seconds"));
            assert_eq!(counts, (with_alarm, seen), "{page}");
        }
    });
}
