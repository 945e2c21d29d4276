//! Who the console takes a visitor for: by a real provider, by a proxy's word, or for nobody.

use std::io::Write;
use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use crate::audited_logins::until_session;
use crate::rig::*;

fn console(path: &str) -> String {
    format!("{NOC_URL}/{path}")
}

fn noc() -> (Controller, Provider, Host, Switch) {
    let (controller, switch) = Controller::main(&noc_config());
    let provider = Provider::start(&switch.host("server", 50));
    (controller, provider, switch.host("laptop", 60), switch)
}

#[test]
fn a_wrong_issuer_audience_nonce_or_state_gets_nothing() {
    lab(|| {
        let (controller, provider, laptop, _switch) = noc();
        let is_known = |visitor: &Visitor| visitor.get(&console("branches.json")).status == 200;
        let an_hour_ago = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - 3600;
        for (claims, cause) in [
            (json!({"iss": "https://id.example.org"}), "issuer"),
            (json!({"aud": "another-client"}), "audience"),
            (json!({"nonce": "of-another-sign-in"}), "nonce"),
            (json!({"exp": an_hour_ago}), "expired"),
            (json!({"email_verified": false}), "has not verified"),
        ] {
            provider.falsify(claims);
            let visitor = Visitor::new(laptop);
            visitor.get(&visitor.callback_for("ann+noc")).refused(401, cause);
            assert!(!is_known(&visitor));
        }

        // A token that is signed again, but true, passes. So each refusal above was for its claim.
        provider.falsify(json!({}));
        let ann = Visitor::new(laptop);
        let callback = ann.callback_for("ann+noc");
        ann.get(&callback.replace("state=", "state=x")).refused(401, "begun no such sign-in");
        let stranger = Visitor::new(laptop);
        let strangers_callback = stranger.callback_for("eve");
        stranger.get(&callback).refused(401, "begun no such sign-in");
        stranger.get(&strangers_callback).refused(403, "Your groups are: none");
        assert!(!is_known(&ann) && !is_known(&stranger));
        assert!(!controller.vsup("audit").succeeded().contains("signed in"));

        assert_eq!(ann.get(&callback).location, console(""));
        assert!(is_known(&ann));
        ann.get(&callback).refused(401, "You are not signed in");
        // PKCE ties a code to the browser that asked for it.
        let second = ann.callback_for("ann+noc");
        let stolen = second.split_once("&state=").unwrap().0;
        let own = stranger.callback_for("eve");
        let state = own.split_once("&state=").unwrap().1;
        stranger.get(&format!("{stolen}&state={state}")).refused(401, "invalid_grant");
        assert!(!is_known(&stranger));

        assert_eq!(ann.post(&console("signout"), "").status, 200);
        assert!(!is_known(&ann));
    });
}

#[test]
fn a_host_with_no_browser_signs_in_by_a_link_and_a_code() {
    lab(|| {
        let (controller, _provider, host, _switch) = noc();
        controller.vsup("enroll A --chassis-id 1 --label customer=Bank").succeeded();
        controller.enroll("OTHER");
        let laptop = Laptop::new(host, "bob");
        let (mut waiting, request, code) = laptop.begin_sign_in();
        let confirm = |visitor: &Visitor, code: &str| {
            visitor.post(&console("confirm"), &format!("request={request}&code={code}"))
        };
        confirm(&Visitor::new(host), &code).refused(401, "Sign in first");
        let bob = Visitor::signed_in(host, "bob+bank");
        confirm(&bob, "1234-5678").refused(400, "not the code");
        assert_eq!(confirm(&bob, &code).status, 200);
        assert!(waiting.wait(TIMEOUT).success());

        let identity = laptop.vsup("whoami").succeeded();
        assert!(
            identity.contains("bob@example.net") && identity.contains("customer=bank"),
            "{identity}"
        );
        let listed = laptop.vsup("branches").succeeded();
        assert!(listed.contains("\nA ") && !listed.contains("OTHER"), "{listed}");
        laptop.vsup("revoke A").refused(77, "admin");
        assert_eq!(sh("stat -c %a /run/lab/bob/.config/vsup/session"), "600\n");

        let session = read("bob/.config/vsup/session");
        laptop.vsup("signout").succeeded();
        write("bob/.config/vsup/session", session);
        laptop.vsup("branches").refused(77, "signin");
    });
}

#[test]
fn a_session_holds_on_every_member_and_without_the_provider_until_it_expires() {
    lab(|| {
        let config = noc_config();
        let fleet = Fleet::start(2, &config);
        let provider = Provider::start(&fleet.server);
        let ann = Visitor::signed_in(fleet.server, "ann+noc");
        let jar = sh("grep -h 192.0.2.1 /run/lab/cookies-*");
        let cookie: Vec<_> = jar.split_whitespace().rev().take(2).collect();
        assert!(jar.starts_with("#HttpOnly_") && jar.contains("\tTRUE\t"), "{jar}");
        let cookie = format!("Cookie: {}={}", cookie[1], cookie[0]);
        let on_second =
            Visitor::new(fleet.server).send("https://192.0.2.2:8443/", &["-H", &cookie]);
        assert!(on_second.page.contains("ann@example.net"), "{on_second:#?}");

        let brief = config.replace("  roles:", "  session: 3s\n  roles:");
        fleet.controllers[0].reload_with(&Fleet::config(1, &brief));
        until("the console", || fleet.controllers[0].host.sh("ss -Hltn").contains(":8443 "));
        let bob = Visitor::signed_in(fleet.server, "bob+noc");
        until("the session to expire", || bob.get(&console("")).status == 401);
        assert!(fleet.controllers[1].vsup("audit").out.contains("bob@example.net"));

        drop(provider);
        bob.get(&console("signin")).refused(502, "identity provider cannot be used");
        assert_eq!(ann.get(&console("")).status, 200);
    });
}

#[test]
fn a_renewed_certificate_is_served_at_once_and_half_a_renewal_keeps_the_old_one() {
    lab(|| {
        let (controller, _switch) = Controller::main(&noc_config());
        until("the console", || controller.host.sh("ss -Hltn").contains(":8443 "));
        let subject = || {
            sh(
                "openssl s_client -connect 192.0.2.1:8443 </dev/null 2>/dev/null | openssl x509 -noout -subject",
            )
        };
        assert!(subject().ends_with("web\n"));
        certify("renewed", "IP:192.0.2.1");
        sh("cp /run/lab/renewed.pem /run/lab/web.pem");
        assert!(subject().ends_with("web\n"));
        until("the warning", || {
            controller.vsup("branches").err.contains("does not go with the key")
        });
        sh("cp /run/lab/renewed.key /run/lab/web.key");
        assert!(subject().ends_with("renewed\n"));
        until("no warning", || controller.vsup("branches").err.is_empty());
    });
}

#[test]
fn a_proxys_user_gets_a_role_by_the_rules_and_a_local_user_cannot_claim_one() {
    lab(|| {
        let (controller, _switch) = Controller::main(
            "web_proxy: {user_header: X-User, groups_header: X-Groups, accounts: www-data}
operators: {roles: [{group: bank, role: viewer, labels: {customer: bank}}]}\n",
        );
        controller.vsup("enroll OWN --chassis-id 1 --label customer=bank").succeeded();
        controller.enroll("OTHER");
        until("the console", || controller.host.sh("ss -Hltn").contains(":8471 "));
        let list = |account: &str, groups: &str| {
            controller.host.sh(&format!(
                "setpriv --reuid {account} curl -s --noproxy '*' -w ' %{{http_code}}' \
                 -H 'X-User: ann' -H 'X-Groups: {groups}' {LOCAL_URL}/branches.json"
            ))
        };
        let listed = list("www-data", "staff, bank");
        assert!(listed.contains("OWN") && !listed.contains("OTHER"), "{listed}");
        assert!(list("www-data", "staff").ends_with(" 403"));
        assert!(list("nobody", "bank").ends_with(" 401"));
    });
}

#[test]
fn the_terminal_of_a_proxys_user_ends_with_their_sessions() {
    lab(|| {
        let (controller, _switch) = Controller::main(
            "web_proxy: {user_header: X-User}\nlogin: {operators: true}
operators: {roles: [{user: ann, role: operator}]}\n",
        );
        let _branch = controller.called_by("B1", Host::BRANCH);
        let mut socket = controller.host.within(|| TcpStream::connect("127.0.0.1:8471")).unwrap();
        let request = "GET /terminal.ws?name=B1 HTTP/1.1\nHost: localhost\nOrigin: http://localhost\n\
                       X-User: ann\nConnection: upgrade\nUpgrade: websocket\nSec-WebSocket-Version: 13\n\
                       Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\n\n";
        socket.write_all(request.replace('\n', "\r\n").as_bytes()).unwrap();
        until_session(&controller, |login| login["who"] == "ann");
        controller.vsup("signout --user ann").succeeded();
        until_session(&controller, |login| login["ended_at"].is_string());
    });
}

#[test]
fn init_writes_a_config_that_ends_in_a_recorded_shell_with_no_key() {
    lab(|| {
        let switch = Switch::new();
        let mut controller = Controller::new(switch.host("main", 1), "");
        sh("rm /run/lab/main/controller.yaml");
        controller.vsup("init --address 192.0.2.1").succeeded();
        controller.vsup("init --address 192.0.2.2").refused(1, "exists already");
        let written = read("main/controller.yaml");
        controller.configure(&format!("{written}web: 0.0.0.0:443\n"));
        controller.vsup("run").refused(78, "`tls_port` has this port");
        controller.configure(&written);
        controller.start();
        let _branch = controller.called_by("B1", Host::BRANCH);
        assert_eq!(controller.vsup("ssh B1 -F none -o BatchMode=yes id -u").succeeded(), "0\n");
        until_session(&controller, |login| login["recorded_bytes"] != 0);
    });
}
