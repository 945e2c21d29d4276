//! A tunnel that was up, and what can happen to it.

use nix::sys::signal::{SIGKILL, SIGSTOP, Signal};

use crate::rig::*;

fn charon_is_replaced_after(harm: Signal) {
    let (responder, _sink) = staging();
    let before = network_state();
    let branch = Branch::in_maintenance(SNAPSHOT);
    branch.tunnel_up();
    let first = branch.charon_pid();
    let rules = sh("ip rule");

    signal(first, harm);
    until("the loss to be seen", || branch.vsup("events").out.contains("tunnel lost"));
    let address = branch.tunnel_up();
    assert!(!is_alive(first));
    assert_eq!(pids_of("charon-systemd"), [branch.charon_pid()]);
    assert_eq!(addresses_in("10.255."), [address.to_string()]);
    assert_eq!(sh("ip rule").lines().count(), rules.lines().count());
    responder.host.connect_to_branch(address);
    assert_eq!(branch.status().failures(), 0);

    branch.leave_maintenance();
    assert_eq!(network_state(), before);
}

#[test]
fn a_dead_charon_is_replaced() {
    lab(|| charon_is_replaced_after(SIGKILL));
}

#[test]
fn a_hung_charon_is_replaced() {
    lab(|| charon_is_replaced_after(SIGSTOP));
}

#[test]
fn a_changed_management_ip_is_announced_and_the_old_one_is_gone() {
    lab(|| {
        let (responder, sink) = staging();
        let branch = Branch::in_maintenance(SNAPSHOT);
        let first = sink.got(MAINTENANCE, "raised").json();

        let host = responder.host;
        responder.stop();
        let _responder = Responder::with(&host, &Responder::sample().replace("255.1.", "255.2."));
        let second =
            sink.got_one("the new address", |event| event["management_ip"] == "10.255.2.1");
        assert_eq!([&second.json()["alarm"], &second.json()["state"]], [MAINTENANCE, "raised"]);
        assert_ne!(second.json()["id"], first["id"]);
        assert_eq!(branch.tunnel_up(), second.from);
        assert_eq!(addresses_in("10.255."), ["10.255.2.1"]);
        assert!(!network_state().contains("10.255.1."));
        assert!(sink.posts().iter().all(|post| post.json()["state"] == "raised"));
    });
}

#[test]
fn vsup_tunnel_shows_the_security_associations_and_no_key() {
    lab(|| {
        let (_responder, sink) = staging();
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        let report = branch.json("tunnel");
        assert!(report["state"] == "off" && report["sa"].is_null(), "{report}");

        branch.vsup("maintenance enter").succeeded();
        let address = sink.got(MAINTENANCE, "raised").from.to_string();
        let screen = branch.vsup("tunnel").succeeded();
        for part in [&address, "staging@example.net at 192.0.2.1", "AES", "10.255.0.0/24"] {
            assert!(screen.contains(part) && !screen.contains(KEY), "{part}: {screen}");
        }
        let sa = &branch.json("tunnel")["sa"];
        assert!(sa["bytes_in"].as_u64() > Some(0) && sa["bytes_out"].as_u64() > Some(0), "{sa}");
    });
}
