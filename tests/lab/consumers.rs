//! Real Alertmanager and rsyslog, and webhooks.

use std::process::Command;

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::rig::*;

/// Starts an Alertmanager that notifies the pager at 127.0.0.1:9000. An alert that has no end time
/// of its own is resolved after a second.
pub fn alertmanager(host: &Host, port: u16, cluster: &str) -> Process {
    let config = "global: {resolve_timeout: 1s}
route: {receiver: pager, group_by: ['...'], group_wait: 0s, group_interval: 1s}
receivers: [{name: pager, webhook_configs: [{url: 'http://127.0.0.1:9000/', send_resolved: true}]}]";
    let arguments = format!(
        "--config.file={} --storage.path={DIR}/am{port} --web.listen-address=127.0.0.1:{port} {cluster}",
        write("alertmanager.yaml", config).display()
    );
    let process = Process::start(
        &format!("am{port}"),
        host.command("prometheus-alertmanager").args(arguments.split(' ')),
    );
    until("Alertmanager", || {
        host.sh(&format!("curl -s --noproxy '*' 127.0.0.1:{port}/-/ready || true")) == "OK"
    });
    process
}

fn pages(pager: &Sink) -> Vec<Value> {
    pager.posts().iter().map(|post| post.json()["status"].clone()).collect()
}

#[test]
fn alertmanager_fires_once_with_the_address_and_resolves_only_on_recovery() {
    lab(|| {
        // Two members of the list are dead or missing, and delay nothing.
        let members = "[http://127.0.0.1:9, http://127.0.0.1:9094, http://127.0.0.1:9093]";
        let (controller, _switch) = Controller::main(&format!(
            "alarms: [{{alertmanager: {members}, labels: {{team: noc}}}}]\n"
        ));
        let _hung =
            controller.host.within(|| std::net::TcpListener::bind("127.0.0.1:9094")).unwrap();
        let pager = Sink::start(&controller.host, "127.0.0.1:9000");
        let _alertmanager = alertmanager(&controller.host, 9093, "--cluster.listen-address=");
        let mut branch = controller.called_by("BRANCH1", Host::BRANCH);
        let alert =
            &pager.got_one("the page", |page| page["status"] == "firing").json()["alerts"][0];
        assert_eq!(
            alert["labels"],
            json!({"alertname": MAINTENANCE, "branch": "BRANCH1", "severity": "critical", "team": "noc"})
        );
        assert_eq!(
            [&alert["annotations"]["management_ip"], &alert["annotations"]["ssh"]],
            ["10.255.64.1", "ssh 10.255.64.1"]
        );
        assert!(alert["annotations"]["description"].as_str().unwrap().contains("app, signal 9"));

        branch.end(SIGTERM);
        controller.until_listed("BRANCH1", |listed| listed["connected"] == false);
        let held = controller.host.sh("curl -s --noproxy '*' 127.0.0.1:9093/api/v2/alerts");
        assert!(held.contains("\"endsAt\":\"2200-"), "{held}");
        branch.start();
        branch.running("app");
        branch.vsup("maintenance leave").succeeded();
        pager.got_one("the resolution", |page| page["status"] == "resolved");
        assert_eq!(pages(&pager), ["firing", "resolved"]);
    });
}

#[test]
fn an_alertmanager_cluster_merges_what_a_branch_and_a_controller_send() {
    lab(|| {
        let (controller, _switch) =
            Controller::main("alarms: [{alertmanager: http://127.0.0.1:9093}]\n");
        let pager = Sink::start(&controller.host, "127.0.0.1:9000");
        let member = |own, other| {
            format!(
                "--cluster.listen-address=127.0.0.1:{own} --cluster.peer=127.0.0.1:{other} --cluster.peer-timeout=4s --cluster.gossip-interval=50ms"
            )
        };
        let _cluster = [
            alertmanager(&controller.host, 9093, &member(9193, 9194)),
            alertmanager(&controller.host, 9094, &member(9194, 9193)),
        ];
        let _port = Process::start(
            "port",
            controller
                .host
                .command("socat")
                .args(["TCP-LISTEN:9094,bind=192.0.2.1,fork", "TCP:127.0.0.1:9094"]),
        );
        let config = format!("alarms: [{{alertmanager: http://192.0.2.1:9094}}]\n{}", Branch::APP);
        let branch = Branch::with_snapshot(&config, &controller.enroll("BRANCH1"));
        branch.crash("app", 4);
        pager.got_one("the page", |page| page["status"] == "firing");
        // Wait until each member has had its turn to page, so that a duplicate page would have
        // come.
        for port in [9093, 9094] {
            until("each member to have decided", || {
                let metrics =
                    controller.host.sh(&format!("curl -s --noproxy '*' 127.0.0.1:{port}/metrics"));
                metrics.lines().any(|line| {
                    line.starts_with("alertmanager_nflog_queries_total") && !line.ends_with(" 0")
                })
            });
        }
        assert_eq!(pages(&pager), ["firing"]);
    });
}

#[test]
fn rsyslog_parses_the_message_from_udp_tcp_and_the_local_socket() {
    lab(|| {
        let (_responder, _sink) = staging();
        let config = r#"
            module(load="imudp") module(load="imtcp") module(load="imuxsock" SysSock.Use="off") module(load="mmpstrucdata")
            input(type="imudp" address="127.0.0.1" port="514")
            input(type="imtcp" address="127.0.0.1" port="601")
            input(type="imuxsock" socket="/run/lab/log" useSpecialParser="off")
            template(name="fields" type="string"
                string="%inputname% %protocol-version% %pri-text% %app-name% %msgid%\t%$!rfc5424-sd%\t%msg%\n")
            if $app-name == "vsup" then {
                action(type="mmpstrucdata" sd_name.lowercase="off")
                action(type="omfile" file="/run/lab/parsed" template="fields")
            }"#;
        write("rsyslog.conf", config);
        // Run a copy of rsyslogd, since Ubuntu confines the installed one to the system's files.
        sh("cp /usr/sbin/rsyslogd /run/lab/bin");
        let _rsyslog = Process::start(
            "rsyslog",
            Command::new("rsyslogd").args(["-n", "-iNONE", "-f", "/run/lab/rsyslog.conf"]),
        );
        until("rsyslog", || {
            sh("ss -lntu").matches("127.0.0.1:").count() == 2 && path("log").exists()
        });
        let alarms = "alarms: [{syslog: 'udp://127.0.0.1'}, {syslog: 'tcp://127.0.0.1:601'}, {syslog: /run/lab/log}]\n";
        let branch = Branch::with_snapshot(
            &format!("{alarms}{}", Branch::APP),
            &SNAPSHOT.replace("SN-0042", r#"'a"]\b'"#),
        );
        branch.crash("app", 4);
        let address = branch.tunnel_up();
        branch.vsup("maintenance leave --force").succeeded();
        until("six messages", || read("parsed").lines().count() == 6);

        for input in ["imudp", "imtcp", "imuxsock"] {
            let parsed = read("parsed");
            let lines = parsed.lines().filter(|line| line.starts_with(input));
            assert_eq!(lines.clone().count(), 2, "{parsed}");
            for (line, (level, severity)) in
                lines.zip([("alert", "critical"), ("notice", "cleared")])
            {
                let [header, data, text] = line.split('\t').collect::<Vec<_>>()[..] else {
                    panic!("{line}")
                };
                assert_eq!(header, format!("{input} 1 daemon.{level} vsup {MAINTENANCE}"));
                let data: Value = serde_json::from_str(data).unwrap();
                assert_eq!(
                    data["alarm"],
                    json!({"resource": "BRANCH1", "probableCause": "softwareError", "perceivedSeverity": severity})
                );
                assert_eq!(
                    [&data["vsup@32473"]["management_ip"], &data["vsup@32473"]["chassis_id"]],
                    [&address.to_string(), r#"a"]\b"#]
                );
                assert!(text.starts_with("Branch BRANCH1 "), "{text}");
            }
        }
    });
}

#[test]
fn a_webhook_is_signed_anew_for_each_try_and_trusts_only_its_ca() {
    lab(|| {
        sh("cd /run/lab; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            for ca in ca other; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
            openssl req -x509 $key -subj /CN=noc -CA ca.pem -CAkey ca.key -keyout noc.key -out noc.pem \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
        let sink = Sink::answering(&Host::BRANCH, "127.0.0.1:8080", 503);
        let tls = "OPENSSL-LISTEN:8443,fork,reuseaddr,verify=0,cert=/run/lab/noc.pem,key=/run/lab/noc.key";
        let _tls = Process::start("tls", Command::new("socat").args([tls, "TCP:127.0.0.1:8080"]));
        let config = format!(
            "alarms:
  - {{webhook: 'https://127.0.0.1:8443/hush', ca: {DIR}/ca.pem, secret: whsec_a2V5IQ==, headers: {{X-Token: hush}}, labels: {{site: east}}}}
  - {{webhook: 'https://127.0.0.1:8443/hush2', ca: {DIR}/other.pem}}
{}",
            Branch::APP
        );
        // A branch that has no snapshot raises an alarm at once.
        let branch = Branch::started(&config);
        until("a later try", || sink.posts().len() > 2);
        sink.answer(200);
        let accepted = sink.got("branch-rescue-not-ready", "raised");
        let first = sink.posts().remove(0);
        assert!(accepted.headers["webhook-timestamp"] > first.headers["webhook-timestamp"]);
        for post in [&first, &accepted] {
            assert_eq!(
                [&post.headers["webhook-id"], &post.headers["x-token"]],
                [first.json()["id"].as_str().unwrap(), "hush"]
            );
            write(
                "signed",
                format!(
                    "{}.{}.{}",
                    post.headers["webhook-id"], post.headers["webhook-timestamp"], post.body
                ),
            );
            let signature =
                sh("openssl dgst -sha256 -hmac 'key!' -binary /run/lab/signed | base64");
            assert_eq!(post.headers["webhook-signature"], format!("v1,{}", signature.trim()));
        }
        assert_eq!(accepted.json()["labels"], json!({"site": "east"}));

        let status = branch.until("only the other one to lag", |status| status.undelivered() == 1);
        assert!(
            status.0["alarms"]["queues"][0]["error"].as_str().unwrap().contains("certificate"),
            "{status:?}"
        );
        assert!(
            !format!("{status:?}{}{}", read("branch.out"), read("branch/run/state"))
                .contains("hush")
        );
    });
}
