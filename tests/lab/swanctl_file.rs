//! The written swanctl.conf, as stock strongSwan reads it.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::rig::*;

/// Has vsup bring the tunnel up, then has stock strongSwan do the same from vsup's file alone.
/// Returns the responder's view of each.
fn by_vsup_then_by_file(responder: &Responder, snapshot: &str) -> [String; 2] {
    let mut branch = Branch::with_snapshot(Branch::APP, snapshot);
    branch.crash("app", 4);
    responder.host.connect_to_branch(branch.tunnel_up());
    let by_vsup = responder.sas();
    let file = write("copy/swanctl.conf", read("branch/run/swanctl/swanctl.conf"));
    branch.end(SIGTERM);
    until("vsup's tunnel to close", || responder.leases().is_empty());

    let stock = Responder::unloaded(&Host::BRANCH);
    stock.load_file(&file);
    until("the tunnel from the file", || stock.sas().contains("INSTALLED"));
    responder.host.connect_to_branch(responder.leases()[0]);
    assert_eq!(
        stock.swanctl(&["--list-conns", "--raw"]).succeeded().matches("list-conn event").count(),
        1
    );
    [by_vsup, responder.sas()]
}

#[test]
fn stock_swanctl_brings_up_the_same_tunnel_from_the_written_file() {
    lab(|| {
        let (responder, _sink) = staging();
        let [by_vsup, by_file] = by_vsup_then_by_file(&responder, SNAPSHOT).map(|sas| {
            let lasting =
                ["-id=", "-host=", "-vips=", "-ts=", "-alg=", "keysize=", "dh-group=", "encap="];
            let fields = sas
                .split([' ', '{', '}'])
                .filter(|field| lasting.iter().any(|key| field.contains(key)));
            fields.map(String::from).collect::<Vec<_>>()
        });
        assert!(by_vsup.contains(&"remote-id=branch1@example.net".into()), "{by_vsup:?}");
        assert_eq!(by_vsup, by_file);
    });
}

#[test]
fn text_from_a_snapshot_stays_text() {
    lab(|| {
        let (responder, sink) = staging();
        let id = "a\"b\\ #c} } include /run/lab/x \\n ${y} %s {@example.net";
        let key = "0x41 \"#}\\\n'é";
        let branch = "B\"1}\n\u{1b}[2J$(x)";
        let hex_key = format!("0x{}", hex::encode(key));
        let sample = Responder::sample().replace("id = branch1@example.net", "");
        responder.load(&sample.replace(&format!("\"{KEY}\""), &hex_key));
        let snapshot = SNAPSHOT
            .replace("branch1@example.net", &json!(id).to_string())
            .replace(KEY, &json!(key).to_string())
            .replace("BRANCH1", &json!(branch).to_string());

        let [by_vsup, by_file] = by_vsup_then_by_file(&responder, &snapshot).map(|sas| {
            let id = sas.split_once("remote-id=").unwrap().1;
            id.split_once("@example.net").unwrap().0.to_owned()
        });
        assert!(
            by_vsup.starts_with("a\"b\\ #c}") && by_vsup.contains("include /run/lab/x"),
            "{by_vsup}"
        );
        assert_eq!(by_vsup, by_file);
        assert_eq!(sink.got(MAINTENANCE, "raised").json()["branch"], branch);
    });
}
