//! WANs that need a command, or a password.

use std::time::Duration;

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::rig::*;

/// A modem whose link is the cable, and which notes each command in `modem`.
const MODEM: &str = "up: 'echo up >>/run/lab/modem; ip -n router link set port0 up', \
                     down: 'echo down >>/run/lab/modem; ip -n router link set port0 down'";

fn with(wan: &str, more: &str) -> String {
    wan.replace('}', &format!(", {more}}}"))
}

fn modem_log() -> String {
    read("modem").trim().replace('\n', " ")
}

#[test]
fn the_manuals_802_1x_recipe_opens_the_port_and_its_supplicant_outlives_vsup() {
    lab(|| {
        let internet = Internet::new();
        sh("ip link set wan0 up");
        let _dhcp = internet.dnsmasq("--bind-dynamic --dhcp-range=198.51.100.50,198.51.100.50");
        let _switch = internet.start_authenticator();
        let mut site = RemoteSite::over(&internet, &[&with(DHCP_WAN, SUPPLICANT)]);
        site.is_rescued();
        let supplicant = pids_of("wpa_supplicant");
        assert_eq!(supplicant.len(), 1);
        site.branch.kill_and_start();
        site.has_shell();
        assert_eq!(pids_of("wpa_supplicant"), supplicant);
        site.branch.leave_maintenance();
        assert_eq!(pids_of("wpa_supplicant"), [0; 0]);
    });
}

#[test]
fn a_link_that_stays_dead_is_taken_down_and_up_again() {
    lab(|| {
        let internet = Internet::new();
        internet.router.sh("ip link set port0 down");
        internet.filter("drop");
        let heals = MODEM.replace("echo down", "ip netns exec router nft flush ruleset; echo down");
        let site = RemoteSite::over(&internet, &[&with(STATIC_WAN, &heals)]);
        site.branch.crash("app", 4);
        site.has_alarm_within(Duration::from_secs(70));
        assert_eq!(modem_log(), "up down up");
        site.branch.leave_maintenance();
        assert_eq!(modem_log(), "up down up down");
    });
}

#[test]
fn a_link_that_the_box_uses_is_never_taken_down_under_it() {
    lab(|| {
        let internet = Internet::new();
        internet.router.sh("ip link set port0 down");
        let site = RemoteSite::over(&internet, &[&with(STATIC_WAN, MODEM)]);
        site.is_rescued();
        internet.configure_wan0("198.51.100.8");
        site.branch.leave_maintenance();
        assert_eq!(modem_log(), "up");

        site.branch.drill();
        internet.filter("drop");
        assert_eq!(site.branch.vsup("drill").code, 1);
        site.branch.until("the end of the drill", |status| status.tunnel("state") == "off");
        assert_eq!(modem_log(), "up");
    });
}

#[test]
fn an_up_that_loses_a_race_with_the_box_does_not_take_the_link_down() {
    lab(|| {
        let internet = Internet::new();
        let connect = "ip link set wan0 up; ip addr add 198.51.100.8/24 dev wan0; exit 1";
        let commands = format!("up: '{connect}', down: 'echo down >>/run/lab/modem'");
        let site = RemoteSite::over(&internet, &[&with(STATIC_WAN, &commands)]);
        internet.filter("drop");
        assert_eq!(site.branch.vsup("drill").code, 1);
        site.branch.until("the end of the drill", |status| status.tunnel("state") == "off");
        assert_eq!(modem_log(), "");
    });
}

fn assert_change_that_breaks_the_link_is_noticed(internet: &Internet, site: &RemoteSite) {
    write("modem.conf", "good");
    site.branch.vsup("change begin --auto --within 60s /run/lab/modem.conf").succeeded();
    write("modem.conf", "bad");
    internet.router.sh("ip link set port0 down");
    site.branch
        .until("the verdict", |status| format!("{status:?}").contains("had to bring wan0 up"));
}

#[test]
fn a_change_after_which_vsup_has_to_dial_is_not_confirmed() {
    lab(|| {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        let site = RemoteSite::over(&internet, &[&with(STATIC_WAN, MODEM)]);
        assert_change_that_breaks_the_link_is_noticed(&internet, &site);
    });
}

#[test]
fn a_change_whose_damage_vsup_mends_under_an_open_tunnel_is_not_confirmed() {
    lab(|| {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        let site = RemoteSite::over(&internet, &[&with(STATIC_WAN, MODEM)]);
        site.is_rescued();
        assert_change_that_breaks_the_link_is_noticed(&internet, &site);
    });
}

#[test]
fn an_up_that_fails_is_named_with_its_last_line() {
    lab(|| {
        let internet = Internet::new();
        internet.router.sh("ip link set port0 down");
        let site = RemoteSite::over(&internet, &[&with(DHCP_WAN, "up: 'echo no SIM; exit 3'")]);
        site.branch.vsup("maintenance enter").succeeded();
        site.branch.blocked_by("no SIM");

        site.branch.import(&site.snapshot.replace("'echo no SIM; exit 3'", "[no-such-program]"));
        let checked = site.branch.vsup("check --json").succeeded();
        assert!(checked.contains("wan0: no-such-program is missing"), "{checked}");
        site.branch.blocked_by("cannot run no-such-program");

        write("plain.yaml", site.snapshot.replace(", up: 'echo no SIM; exit 3'", ""));
        let imported = site.branch.vsup(&format!("snapshot import {DIR}/plain.yaml"));
        assert!(imported.err.contains("wan0 loses its `up`"), "{imported:?}");
    });
}

#[test]
fn an_offer_changes_a_wan_but_leaves_the_boxs_commands() {
    lab(|| {
        let internet = Internet::new();
        let modem =
            with("{interface: wan1, address: 203.0.113.7/24, gateway: 203.0.113.1}", "up: 'true'");
        let wans = [&with(STATIC_WAN, MODEM), &modem[..]];
        let site = RemoteSite::new(&internet, "192.0.2.1", Controller::CHECK_IN, &wans);
        let wan =
            "--interface wan0 --address 198.51.100.8/24 --gateway 198.51.100.1 --metered 900GB";
        site.controller.vsup(&format!("enroll B1 --chassis-id SN-B1 {wan}")).succeeded();
        site.controller.until_listed("B1", |listed| {
            listed["snapshot_current"] == true && listed["wans"][0]["budget_bytes"].is_number()
        });
        let kept = &site.branch.json("snapshot show")["wans"];
        assert_eq!(
            (&kept[0]["address"], &kept[0]["up"][0]),
            (&json!("198.51.100.8/24"), &json!("/bin/sh"))
        );
        assert_eq!(kept[1]["up"], json!(["/bin/sh", "-c", "true"]));
    });
}

#[test]
fn a_proxy_gets_its_password_and_nothing_else_does() {
    lab(|| {
        let internet = Internet::new();
        let _proxy = internet.start_proxy(&format!("BasicAuth ann {PROXY_PASSWORD}"));
        let mut site = RemoteSite::over(&internet, &[&with(STATIC_WAN, PROXY)]);
        site.is_rescued();
        assert_eq!(site.branch.status().tunnel("proxy"), "198.51.100.1:3128");
        site.branch.end(SIGKILL);
        site.branch.start();
        site.has_shell();
        site.branch.vsup("bundle /run/lab/bundle.tar.gz").succeeded();
        let shown = ["status --json", "tunnel --json", "events", "snapshot show", "check"];
        let shown = shown.map(|command| site.branch.vsup(command).out).concat()
            + &sh(
                "cd /run/lab; tar -xOzf bundle.tar.gz; ps -eo args; cat *.out branch/state/paths* branch/.vsup.yaml.paths",
            );
        assert!(shown.contains("ann:********@") && !shown.contains(PROXY_PASSWORD), "{shown}");

        site.branch.leave_maintenance();
        for (account, cause) in [
            ("", "407 Proxy Authentication Required: it wants a password"),
            ("ann:wrong@", "it has refused the user or password"),
        ] {
            site.branch.import(&site.snapshot.replace(&format!("ann:{PROXY_PASSWORD}@"), account));
            let drill = site.branch.vsup("drill");
            assert!(drill.out.contains(cause), "{drill:?}");
        }
    });
}
