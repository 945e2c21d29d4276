//! What a stock responder may ask of a branch that has the default proposals.

use crate::rig::*;

/// `ike` and `child` are added to the sample's connection. Returns once `line` is in the
/// responder's log `times` times, with the branch's one tunnel still there.
#[track_caller]
fn outlasts(ike: &str, child: &str, line: &str, times: usize) {
    let host = controller_host();
    let config = Responder::sample().replace("version = 2", &format!("version = 2\n{ike}"));
    let responder =
        Responder::with(&host, &config.replace("local_ts", &format!("{child}\nlocal_ts")));
    let _sink = Sink::start(&host, "10.255.0.1:8470");
    let branch = Branch::in_maintenance(SNAPSHOT);
    let address = branch.tunnel_up();
    let charon = branch.charon_pid();
    until(line, || read("controller-charon.out").matches(line).count() >= times);
    responder.host.connect_to_branch(address);
    assert_eq!(branch.charon_pid(), charon, "{}", branch.vsup("events").out);
}

#[test]
fn pfs_with_group_14_at_each_rekeying() {
    let child =
        "esp_proposals = aes256-sha256-modp2048\nrekey_time = 3s\nlife_time = 8s\nrand_time = 0s";
    lab(|| outlasts("", child, "ESP:AES_CBC_256/HMAC_SHA2_256_128/MODP_2048", 3));
}

#[test]
fn pfs_with_another_group_and_an_aead_cipher() {
    let child =
        "esp_proposals = aes128gcm16-ecp384\nrekey_time = 3s\nlife_time = 8s\nrand_time = 0s";
    lab(|| outlasts("", child, "ESP:AES_GCM_16_128/ECP_384", 3));
}

#[test]
fn a_group_other_than_the_first_and_new_ike_keys() {
    let ike = "proposals = aes256-sha512-ecp521\nrekey_time = 3s\nover_time = 5s\nrand_time = 0s";
    lab(|| outlasts(ike, "", "rekeyed between", 3));
}

#[test]
fn reauthentication() {
    let ike = "reauth_time = 4s\nover_time = 2s\nrand_time = 0s";
    lab(|| outlasts(ike, "", "established between", 4));
}

#[test]
fn a_redirection_and_a_deleted_child() {
    lab(|| {
        let (responder, _sink) = staging();
        let branch = Branch::in_maintenance(SNAPSHOT);
        let address = branch.tunnel_up();
        let charon = branch.charon_pid();
        responder.swanctl(&["--redirect", "--ike", "staging", "--gateway", "192.0.2.9"]);
        until("the refusal", || {
            read("controller-charon.out").contains("does not support IKE redirection")
        });
        responder.host.connect_to_branch(address);

        responder.swanctl(&["--terminate", "--child", "management"]).succeeded();
        until("the loss to be seen", || !is_alive(charon));
        responder.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn a_cookie() {
    lab(|| {
        let (responder, _sink) = staging();
        // Three unfinished handshakes from one address make charon ask for a cookie.
        responder
            .host
            .sh("nft 'add table ip lab; add chain ip lab in { type filter hook input priority 0; }
                                add rule ip lab in udp dport 4500 @th,240,8 35 drop'");
        let branch = Branch::in_maintenance(SNAPSHOT);
        for count in 1..=3 {
            until("a handshake", || responder.sas().matches("state=CONNECTING").count() >= count);
            kill(branch.charon_pid());
        }
        responder.host.sh("nft flush ruleset");
        responder.host.connect_to_branch(branch.tunnel_up());
        let log = read("branch/log/charon.log");
        assert!(
            log.matches("initiating IKE_SA").count() > log.matches("loaded plugins").count(),
            "{log}"
        );
    });
}
