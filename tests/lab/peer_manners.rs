//! What alarm consumers, resolvers and SIP servers may do, by their own standards.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::time::Instant;

use crate::consumers::alertmanager;
use crate::rig::*;

const NOT_READY: &str = "branch-rescue-not-ready";

#[test]
fn a_clear_ends_the_alert_behind_a_proxy_whose_clock_is_ahead() {
    lab(|| {
        let pager = Sink::start(&Host::BRANCH, "127.0.0.1:9000");
        let _alertmanager = alertmanager(&Host::BRANCH, 9093, "--cluster.listen-address=");
        let config = "daemon off; master_process off; pid /run/lab/nginx.pid; events {}
            http { access_log off; server { listen 127.0.0.1:9095; location / { proxy_pass http://127.0.0.1:9093; } } }";
        sh("mount -t tmpfs none /var/lib/nginx");
        let mut nginx = Host::BRANCH.command("nginx");
        nginx.args(["-e", "stderr", "-c"]).arg(write("nginx.conf", config));
        let library = sh("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
        let _proxy = Process::start(
            "nginx",
            nginx.envs([("LD_PRELOAD", library.trim()), ("FAKETIME", "+1h")]),
        );
        let branch = Branch::started(&format!(
            "alarms: [{{alertmanager: http://127.0.0.1:9095}}]\n{}",
            Branch::APP
        ));
        pager.got_one("the page", |page| page["status"] == "firing");
        branch.import(SNAPSHOT);
        pager.got_one("the resolution", |page| page["status"] == "resolved");
    });
}

#[test]
fn journald_parses_what_goes_to_its_socket() {
    lab(|| {
        let _systemd = Systemd::start(&[]);
        sh("ln -s /run/systemd/journal/dev-log /run/lab/log");
        let _branch =
            Branch::started(&format!("alarms: [{{syslog: /run/lab/log}}]\n{}", Branch::APP));
        let entry = until_ok("the entry", TIMEOUT, || {
            sh("journalctl -q -t vsup -o json").parse::<serde_json::Value>()
        });
        let message = entry["MESSAGE"].as_str().unwrap();
        assert!(message.starts_with("Branch ") && message.contains(NOT_READY), "{entry}");
        assert_eq!([&entry["PRIORITY"], &entry["SYSLOG_FACILITY"]], ["2", "3"]);
    });
}

#[test]
fn syslog_goes_on_to_a_names_second_address() {
    lab(|| {
        // The name's first address, ::1, refuses UDP and never answers TCP.
        sh("printf '::1 logs\\n127.0.0.1 logs\\n' >/run/lab/hosts; mount --bind /run/lab/hosts /etc/hosts
            nft 'add table ip6 lab; add chain ip6 lab input { type filter hook input priority 0; }
                 add rule ip6 lab input tcp dport 601 drop'");
        let udp = UdpSocket::bind("127.0.0.1:514").unwrap();
        let tcp = TcpListener::bind("127.0.0.1:601").unwrap();
        let branch = Branch::started(&format!(
            "alarms: [{{syslog: 'udp://logs'}}, {{syslog: 'tcp://logs'}}]\n{}",
            Branch::APP
        ));
        branch.until("delivery", |status| status.is_raised(NOT_READY) && status.undelivered() == 0);
        let mut datagram = [0; 1024];
        let mut stream = String::new();
        udp.recv(&mut datagram).unwrap();
        tcp.accept().unwrap().0.read_to_string(&mut stream).unwrap();
        assert!(
            String::from_utf8_lossy(&datagram).contains(NOT_READY) && stream.contains(NOT_READY)
        );
    });
}

#[test]
fn a_webhook_is_left_alone_for_as_long_as_it_asks_and_its_secret_needs_no_padding() {
    lab(|| {
        let listener = TcpListener::bind("127.0.0.1:8000").unwrap();
        listener.set_nonblocking(true).unwrap();
        let _branch = Branch::started(&format!(
            "alarms: [{{webhook: 'http://127.0.0.1:8000/', secret: whsec_a2V5IQ}}]\n{}",
            Branch::APP
        ));
        let dated =
            "Date: Mon, 05 Jan 2026 03:00:00 GMT\r\nRetry-After: Mon, 05 Jan 2026 03:00:03 GMT";
        let tries = ["Retry-After: 3", dated, "Retry-After: 3"].map(|headers| {
            let (mut stream, _) = until_ok("a try", TIMEOUT, || listener.accept());
            assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
            let at = Instant::now();
            write!(
                stream,
                "HTTP/1.1 429 Slow\r\n{headers}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            )
            .unwrap();
            (at, stream)
        });
        assert!(tries.windows(2).all(|pair| (pair[1].0 - pair[0].0).as_millis() > 2990));
    });
}

#[test]
fn a_sip_probe_waits_for_the_final_answer_from_whichever_port() {
    lab(|| {
        let [server, other_port] =
            ["127.0.0.1:5060", "127.0.0.1:0"].map(|address| UdpSocket::bind(address).unwrap());
        std::thread::spawn(move || {
            let mut request = [0; 1024];
            while let Ok((length, from)) = server.recv_from(&mut request) {
                let headers =
                    std::str::from_utf8(&request[..length]).unwrap().split_once('\n').unwrap().1;
                for (socket, status) in [(&server, "100 Trying"), (&other_port, "503 Busy")] {
                    socket
                        .send_to(format!("SIP/2.0 {status}\r\n{headers}").as_bytes(), from)
                        .unwrap();
                }
            }
        });
        let service = |port| {
            format!(
                "{{command: sleep 600, health: {{sip: 'sip:127.0.0.1:{port}', every: 100ms, timeout: 5m}}}}"
            )
        };
        let branch = Branch::started(&format!(
            "services: {{busy: {}, gone: {}}}",
            service(5060),
            service(5070)
        ));
        branch.until("the final answer", |status| {
            status.service("busy")["note"] == "degraded: SIP 503"
        });
        branch.until("the closed port", |status| status.last_exit("gone").contains("refused"));
    });
}

#[test]
fn metrics_name_each_series_once() {
    lab(|| {
        let (controller, _switch) = Controller::main(
            "alarms: [{alertmanager: [http://127.0.0.1:9/a, http://127.0.0.1:9/b]}]\n",
        );
        let metrics = controller.web("/metrics");
        let series = metrics.lines().filter(|line| line.starts_with("vsup_undelivered_events"));
        assert_eq!(series.collect::<std::collections::HashSet<_>>().len(), 2, "{metrics}");
    });
}
