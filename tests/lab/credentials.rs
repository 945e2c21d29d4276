//! Keys for each direction, and certificates.

use crate::rig::*;

const NOT_READY: &str = "branch-rescue-not-ready";
const CURRENT: &str = "--lifetime 365";
const EXPIRED: &str = "--dateform %F --not-before 2020-01-01 --not-after 2021-01-01";

/// Returns the far side, and the branch's snapshot. The validities are options for `pki --issue`.
fn certified(kind: &str, branch: &str, controller: &str) -> (Responder, Sink, String) {
    certified_by("", kind, branch, controller)
}

/// `authority` are options for `pki --self`.
fn certified_by(
    authority: &str,
    kind: &str,
    branch: &str,
    controller: &str,
) -> (Responder, Sink, String) {
    sh(&format!(
        "mkdir -p {DIR}/controller-charon; cd {DIR}/controller-charon; mkdir x509 x509ca private
         key() {{ pki --gen --type {kind} --outform pem; }}
         issue() {{
             key >$2; name=$1; file=$2; shift 2
             pki --issue --cacert x509ca/ca.pem --cakey ../ca.key --type priv --in $file \
                 --dn CN=$name --san $name@example.net --outform pem \"$@\"
         }}
         key >../ca.key; pki --self --ca --in ../ca.key --dn CN=Lab {authority} --outform pem >x509ca/ca.pem
         issue staging private/staging.pem {controller} >x509/staging.pem
         issue branch1 ../branch.key {branch} >../branch.pem"
    ));
    let host = controller_host();
    let responder = Responder::with(&host, &Responder::sample().replace("= psk", "= pubkey"));
    let files = format!(
        "cert: {DIR}/branch.pem\n  key: {DIR}/branch.key\n  ca: {DIR}/controller-charon/x509ca/ca.pem"
    );
    let snapshot = SNAPSHOT.replace(&format!("psk: {KEY}"), &files);
    (responder, Sink::start(&host, "10.255.0.1:8470"), snapshot)
}

fn call_home_with(kind: &str) {
    let (responder, sink, snapshot) = certified(kind, CURRENT, CURRENT);
    let branch = Branch::with_snapshot(Branch::APP, &snapshot);
    sh("rm /run/lab/branch.pem /run/lab/branch.key");
    branch.crash("app", 4);
    sink.got(MAINTENANCE, "raised");
    responder.host.connect_to_branch(branch.tunnel_up());
    assert!(!branch.status().is_raised(NOT_READY));
}

#[test]
fn an_rsa_certificate_opens_the_tunnel() {
    lab(|| call_home_with("rsa"));
}

#[test]
fn an_ecdsa_certificate_opens_the_tunnel() {
    lab(|| call_home_with("ecdsa"));
}

#[test]
fn when_the_branchs_certificate_has_expired_status_names_the_clock() {
    lab(|| {
        let (_responder, _sink, snapshot) = certified("ecdsa", EXPIRED, CURRENT);
        let branch = Branch::in_maintenance(&snapshot);
        let status = branch.blocked_by("the clock says");
        assert!(status.tunnel("error").contains("2021"), "{status:?}");
        assert!(status.is_raised(NOT_READY));
    });
}

#[test]
fn when_the_controllers_certificate_has_expired_status_names_the_clock() {
    lab(|| {
        let (_responder, _sink, snapshot) = certified("ecdsa", CURRENT, EXPIRED);
        let status = Branch::in_maintenance(&snapshot).blocked_by("the clock says");
        assert!(status.tunnel("error").contains("2021"), "{status:?}");
    });
}

#[test]
fn a_certificate_about_to_expire_is_announced_while_it_still_works() {
    lab(|| {
        let (_responder, sink, snapshot) = certified("ecdsa", "--lifetime 2", CURRENT);
        let branch = Branch::with_snapshot(Branch::APP, &snapshot);
        branch.until(NOT_READY, |status| status.is_raised(NOT_READY));
        assert!(branch.vsup("check").err.contains("valid only until"));
        branch.vsup("drill").succeeded();
        let alarm = sink.got(NOT_READY, "raised").json();
        assert!(alarm["cause"]["reason"].as_str().unwrap().contains("valid only until"), "{alarm}");

        branch.import(SNAPSHOT);
        branch.until("the alarm to clear", |status| !status.is_raised(NOT_READY));
    });
}

#[test]
fn each_direction_may_have_its_own_key() {
    lab(|| {
        let host = controller_host();
        let own_key = "secrets {\n ike-own {\n id-own = staging@example.net
            id-peer = branch1@example.net\n secret = \"the key of the controller\"\n }";
        let _responder = Responder::with(&host, &Responder::sample().replace("secrets {", own_key));
        let sink = Sink::start(&host, "10.255.0.1:8470");
        let branch = Branch::in_maintenance(SNAPSHOT);
        branch.blocked_by("the controller's key is not the snapshot's");

        branch.import(&format!("{SNAPSHOT}    remote_psk: the key of the controller\n"));
        sink.got(MAINTENANCE, "raised");
    });
}

const WITH_A_LIST: &str = "--lifetime 365 --crl http://192.0.2.1:8080/lab.crl";

#[test]
fn a_revoked_controller_is_refused_even_once_its_list_is_out_of_reach() {
    lab(|| {
        let (responder, _sink, snapshot) = certified("ecdsa", CURRENT, WITH_A_LIST);
        let publish = |revoked: &str| {
            sh(&format!(
                "cd {DIR}/controller-charon; mkdir -p ../www
                pki --signcrl --cacert x509ca/ca.pem --cakey ../ca.key {revoked} >../www/lab.crl"
            ))
        };
        publish("");
        let mut httpd = responder.host.command("busybox");
        let server =
            Process::start("httpd", httpd.args("httpd -f -p 8080 -h /run/lab/www".split(' ')));
        until("the server", || responder.host.sh("ss -Hltn").contains(":8080 "));
        let mut branch = Branch::with_snapshot(Branch::APP, &snapshot);
        branch.drill();

        publish("--cert x509/staging.pem");
        branch.vsup("maintenance enter").succeeded();
        branch.blocked_by("the controller's certificate has been revoked");
        drop(server);
        branch.end(nix::sys::signal::SIGTERM);
        branch.start();
        branch.blocked_by("the controller's certificate has been revoked");
        assert_has_sample("crls.1", read("branch/state/crls.a"));
    });
}

#[test]
fn a_list_that_cannot_be_fetched_does_not_block_the_rescue() {
    lab(|| {
        let (responder, sink, snapshot) = certified("ecdsa", CURRENT, WITH_A_LIST);
        let _never_answers =
            responder.host.within(|| std::net::TcpListener::bind("192.0.2.1:8080")).unwrap();
        let branch = Branch::in_maintenance(&snapshot);
        let asked = std::time::Instant::now();
        assert_within(5., asked, sink.got(MAINTENANCE, "raised").at);
        branch.until("a warning", |status| status.warns("cannot fetch the revocation list"));
        responder.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn a_controller_beyond_its_authoritys_name_constraints_is_refused() {
    lab(|| {
        let excluded = "--nc-excluded staging@example.net";
        let (_responder, _sink, snapshot) = certified_by(excluded, "ecdsa", CURRENT, CURRENT);
        Branch::in_maintenance(&snapshot).blocked_by("breaks its authority's constraints");
    });
}
