//! A second WAN: check-ins prove it, and a metered one is spared.

use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::*;

const STANDBY: &str = "{interface: wan1, address: 203.0.113.7/24, gateway: 203.0.113.1}";
const WAN_FAILED: &str = "branch-wan-failed";

fn metered(budget: &str) -> String {
    STANDBY.replace('}', &format!(", metered: {budget}}}"))
}

fn checking_in(internet: &Internet, wans: &[&str]) -> RemoteSite {
    let site = RemoteSite::new(internet, "192.0.2.1", Controller::CHECK_IN, wans);
    site.controller.until_listed("B1", |listed| {
        let proven =
            listed["wans"].as_array().unwrap().iter().filter(|wan| wan["last_shell"].is_string());
        proven.count() == wans.len()
    });
    site
}

fn month_bytes(branch: &Branch) -> u64 {
    let wans = branch.status().0["wans"].clone();
    wans.as_array().unwrap().iter().find_map(|wan| wan["month_bytes"].as_u64()).unwrap()
}

#[test]
fn a_standby_that_stops_working_is_an_alarm_and_the_branch_stays_rescuable() {
    lab(|| {
        let internet = Internet::new();
        let site = checking_in(&internet, &[STATIC_WAN, STANDBY]);
        site.controller.hear("B1", 2);
        let flash = || sh("cd /run/lab/branch; find state log -printf '%p %C@ %s\\n'");
        let before = flash();
        site.controller.hear("B1", 4);
        assert_eq!(flash(), before);
        assert_eq!(site.controller.web("/branch?name=B1").matches("Gave a shell").count(), 2);

        internet.filter("iifname port1 drop");
        let listed: Value = until_ok("the alarm", 2 * TIMEOUT, || {
            let listed = site.controller.branches().remove(0);
            assert_eq!(listed["rescuable"], true, "{listed}");
            if listed["alarms"] == json!([WAN_FAILED]) { Ok(listed) } else { Err(listed) }
        });
        assert!(listed["cause"].as_str().unwrap().starts_with("wan1 has stopped working"));
        assert!(site.controller.web("/branch?name=B1").contains("Its last turn failed"));
        internet.heal();
        let lines = site.controller.alarm_lines(2);
        assert!(lines.iter().all(|line| line.contains(WAN_FAILED)), "{lines:?}");
    });
}

#[test]
fn check_ins_keep_to_a_budget_and_the_controller_expects_that_but_a_rescue_does_not_wait() {
    lab(|| {
        let internet = Internet::new();
        let billed = internet.count_bytes("port1");
        let mut site = checking_in(&internet, &[&metered("20MB")]);
        site.branch.recovered();
        let counted = month_bytes(&site.branch);
        assert!(counted.abs_diff(billed()) < counted / 20, "{counted} of {}", billed());
        assert!(site.branch.vsup("status").out.contains(" kB of 20 MB this month"));

        // Another branch's check-ins show that many intervals have passed.
        let neighbour = Host::new("neighbour");
        neighbour.wire("wan0", &internet.router, "port2");
        internet.router.sh("ip addr add 198.18.0.1/24 dev port2");
        neighbour.sh("ip addr add 198.18.0.7/24 dev wan0; ip route add default via 198.18.0.1");
        let _neighbour = site.controller.checked_in_by("B2", neighbour);
        site.controller.hear("B2", 8);
        assert_eq!(month_bytes(&site.branch), counted);
        let listed = &site.controller.branches()[0];
        assert_eq!((&listed["alarms"], &listed["rescuable"]), (&json!([]), &json!(true)));
        assert!(site.controller.web("/?state=rescuable").contains("name=B1"));

        internet.filter("iifname port1 meta l4proto udp drop");
        site.is_rescued();
        site.branch.leave_maintenance();
        let counted = month_bytes(&site.branch);
        assert!(counted.abs_diff(billed()) < counted / 5, "{counted} of {}", billed());
        site.branch.end(nix::sys::signal::SIGTERM);
        sh("rm -r /run/lab/branch/run");
        site.branch.start();
        assert!(month_bytes(&site.branch) >= counted);
        site.controller.until_listed("B1", |listed| {
            listed["wans"][0]["month_bytes"].as_u64() >= Some(counted)
        });
        assert!(site.controller.web("/branch?name=B1").contains(" kB of 20 MB this month"));
    });
}

#[test]
fn a_metered_wan_is_used_last_and_left_when_another_works() {
    lab(|| {
        let internet = Internet::new();
        let billed = internet.count_bytes("port1");
        let site = RemoteSite::over(&internet, &[&metered("1GB"), STATIC_WAN]);
        site.is_rescued();
        assert_eq!((site.branch.status().tunnel("wan"), billed()), ("wan0", 0));
        site.branch.leave_maintenance();

        internet.filter("iifname port0 drop");
        site.is_rescued();
        assert_eq!(site.branch.status().tunnel("wan"), "wan1");
        internet.heal();
        site.branch.until_within(Duration::from_secs(90), "the other WAN", |status| {
            (status.tunnel("state"), status.tunnel("wan")) == ("up", "wan0")
        });
        site.has_shell();
    });
}
