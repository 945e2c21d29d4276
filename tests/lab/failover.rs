//! A branch with any working path calls home.

use std::cell::Cell;
use std::time::Duration;

use nix::sys::signal::SIGTERM;

use crate::rig::*;

const RESCUE_FAILED: &str = "branch-rescue-failed";

#[test]
fn a_rotated_key_in_the_first_snapshot_fails_over() {
    lab(|| {
        let (_responder, sink) = staging();
        let branch = Branch::with_snapshot(Branch::APP, &SNAPSHOT.replace(KEY, "a retired key"));
        let file = write("prestaging.yaml", SNAPSHOT);
        let import = format!("snapshot import {} --name BRANCH-PRESTAGING", file.display());
        branch.vsup(&import).succeeded();
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");
        assert_eq!(branch.status().tunnel("snapshot"), "BRANCH-PRESTAGING");
        branch.journal_with("authentication failed");
    });
}

#[test]
fn with_dns_dead_the_last_answer_stands_even_after_a_restart() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let snapshot = snapshot_over(&[STATIC_WAN]).replace("192.0.2.1", CONTROLLER_NAME);
        let mut branch = Branch::in_maintenance(&snapshot);
        branch.blocked_by("cannot resolve staging.example.net");

        let dnsmasq = internet.serve("198.51.100.50");
        branch.tunnel_up();
        drop(dnsmasq);
        assert!(branch.end(SIGTERM).success());
        sh("rm -r /run/lab/branch/run");
        branch.start();
        branch.tunnel_up();
        assert_eq!(branch.status().tunnel("controller"), CONTROLLER_NAME);
    });
}

#[test]
fn a_blackout_longer_than_every_timer_heals() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        sink.got(MAINTENANCE, "raised");

        internet.filter("drop");
        let longest_backoff = Cell::new(0);
        let cut_off = branch.until_within(Duration::from_secs(200), RESCUE_FAILED, |status| {
            // A listing takes time, and may see one charon end and the next begin.
            let charons = pids_of("charon-systemd");
            assert!(charons.iter().filter(|pid| is_alive(**pid)).count() <= 1, "{charons:?}");
            let backoff = status.0["tunnel"]["retry_in_seconds"].as_u64().unwrap_or(0);
            longest_backoff.set(longest_backoff.get().max(backoff));
            std::thread::sleep(Duration::from_millis(300));
            status.is_raised(RESCUE_FAILED)
        });
        assert!((2..=60).contains(&longest_backoff.get()), "{longest_backoff:?}");
        assert!(cut_off.is_raised(MAINTENANCE) && cut_off.tunnel("management_ip").is_empty());
        assert!(cut_off.tunnel("error").contains("no answer"), "{cut_off:?}");

        internet.heal();
        responder.host.connect_to_branch(branch.tunnel_up());
        until("the alarm to be sent again", || sink.posts().len() > 1);
        assert!(!branch.status().is_raised(RESCUE_FAILED));
        branch.journal_with("fell silent");
        assert_eq!((responder.leases().len(), addresses_in("10.255.").len()), (1, 1));
    });
}
