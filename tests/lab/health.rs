//! Health probes against real servers.

use nix::sys::signal::SIGSTOP;

use crate::rig::*;

/// SIPp answers each OPTIONS with this status, in compact and folded headers.
fn sipp(name: &str, port: u16, transport: &str, status: &str) -> String {
    let scenario = format!(
        r#"<?xml version="1.0"?>
<scenario name="options">
  <recv request="OPTIONS"/>
  <send><![CDATA[
SIP/2.0 {status}
[last_Via:]
[last_From:]
[last_To:];tag=1
[last_Call-ID:]
[last_CSeq:]
s: a folded
\x20subject
l: 0

]]></send>
</scenario>"#
    );
    let scenario = write(&format!("{name}.xml"), scenario).display().to_string();
    let mode = &transport[..1];
    let uri = format!("sip:127.0.0.1:{port};transport={transport}");
    format!(
        "  {name}:
    command: [sipp, -sf, {scenario}, -i, 127.0.0.1, -p, {port}, -t, {mode}1, -nostdin, -max_socket, 100, -mp, 1{port}]
    directory: {DIR}
    ready: {{sip: '{uri}'}}
    health: {{sip: '{uri}', every: 100ms, timeout: 2s, failures: 2}}
    stop: {{timeout: 200ms}}
"
    )
}

#[test]
fn a_hung_sip_server_is_restarted_and_healthy_ones_are_left_alone() {
    lab(|| {
        let services = [
            sipp("udp", 5060, "udp", "200 OK"),
            sipp("tcp", 5070, "tcp", "200 OK"),
            sipp("picky", 5080, "udp", "404 Not Here"),
            // A 503 is alive, but not ready.
            sipp("busy", 5090, "tcp", "503 Service Unavailable").replace("ready:", "# ready:"),
        ];
        let branch = Branch::started(&format!("services:\n{}", services.concat()));
        let healthy = ["picky", "busy"].map(|name| branch.running(name));
        for name in ["udp", "tcp"] {
            let hung = branch.running(name);
            signal(hung, SIGSTOP);
            let status = branch.until("a new server", |status| {
                status.state(name) == "running" && status.pid(name) != Some(hung)
            });
            assert!(status.last_exit(name).starts_with("health check failed") && !is_alive(hung));
        }
        let status = branch.status();
        assert_eq!(
            (status.failures(), ["picky", "busy"].map(|name| branch.running(name))),
            (2, healthy)
        );
        assert_eq!(status.service("busy")["note"], "degraded: SIP 503");
    });
}

#[test]
fn fewer_misses_in_a_row_than_failures_kill_nothing() {
    lab(|| {
        // Two misses, one pass, and so on, until the file `broken` exists.
        let branch = Branch::started(
            "services:
  app:
    command: [sleep, '600']
    directory: /run/lab
    restart: {delay: 1h}
    health: {exec: 'echo >>probes; ! test -e broken && test $(($(wc -l <probes) % 3)) = 0', every: 20ms, timeout: 20s}
",
        );
        let pid = branch.running("app");
        until("several rounds of misses", || read("probes").len() > 12);
        assert_eq!((branch.running("app"), branch.status().failures()), (pid, 0));
        write("broken", "");
        let status = branch.until("the kills", |status| {
            status.restarts("app") == 2 && status.state("app") == "backoff"
        });
        assert_eq!(
            (status.failures(), status.last_exit("app")),
            (2, "health check failed: exit 1")
        );
    });
}

#[test]
fn http_tcp_and_hung_exec_probes_each_find_their_fault() {
    lab(|| {
        let server = Sink::start(&Host::BRANCH, "127.0.0.1:8080");
        let listener = std::net::TcpListener::bind("127.0.0.1:8081").unwrap();
        let branch = Branch::started(
            "restart: {delay: 1h}
services:
  http: {command: [sleep, '600'], health: {http: 'http://127.0.0.1:8080/up?token=hush', every: 50ms}}
  tcp: {command: [sleep, '600'], health: {tcp: 'localhost:8081', every: 300ms}}
  exec: {command: [sleep, '600'], health: {exec: [tail, -f, /dev/null], every: 50ms, timeout: 50ms}}
",
        );
        until("some probes", || server.posts().len() > 5);
        let status = branch.status();
        assert_eq!([status.restarts("http"), status.restarts("tcp")], [0, 0]);
        server.answer(500);
        drop(listener);
        for (name, cause) in
            [("http", "/up answered 500"), ("tcp", "cannot connect"), ("exec", "50ms")]
        {
            branch.until(cause, |status| {
                status.last_exit(name).contains(cause) && status.restarts(name) == 2
            });
        }
        until("the hung probes to be killed", || pids_of("tail").is_empty());
        assert!(!read("branch.out").contains("hush"));
    });
}
