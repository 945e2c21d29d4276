//! Many branches, all played by one stock charon.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn};

use crate::rig::{Rig, WORK};
use crate::shell::{sh, until};
use crate::strongswan::Charon;
use crate::vici::{Event, Vici};

pub const CONTROLLER_ID: &str = "staging@example.net";
/// How many source addresses the branches share, as if behind carriers' NATs.
const ADDRESSES: usize = 50;
/// The pause before each retry, as on a branch. The last one repeats.
const PAUSES_MS: [u64; 3] = [0, 300, 2000];
/// Makes the stock charon call as a branch does: close an IKE SA that got no tunnel, start each
/// call afresh, and retransmit after a second.
const TUNING: &str = "ikesa_table_size = 1024\n ikesa_table_segments = 16
    close_ike_on_child_failure = yes\n reuse_ikesa = no
    retransmit_timeout = 1\n retransmit_base = 1.4\n retransmit_tries = 7";

fn auth_of(branch: usize) -> serde_yaml::Value {
    let snapshot = std::fs::read_to_string(format!("{WORK}/snapshots/B{branch}.yaml")).unwrap();
    serde_yaml::from_str::<serde_yaml::Value>(&snapshot).unwrap()["auth"].clone()
}

pub fn id_of(branch: usize) -> String {
    auth_of(branch)["id"].as_str().unwrap().into()
}

/// Writes `dir/swanctl.conf` with the credentials in these branches' snapshots, and returns its path.
pub fn swanctl_dir(rig: &Rig, dir: &str, connections: &str, branches: &[usize]) -> String {
    let mut secrets = String::new();
    for n in branches {
        let auth = auth_of(*n);
        if let Some(key) = auth["psk"].as_str().map(hex::encode) {
            secrets += &format!("ike-{n} {{\n id = b{n}@example.net\n secret = 0x{key}\n }}\n");
            continue;
        }
        for (file, field) in [
            (format!("x509/{n}"), "cert"),
            (format!("private/{n}"), "key"),
            ("x509ca/ca".into(), "ca"),
        ] {
            rig.write(&format!("{dir}/{file}.pem"), auth[field].as_str().unwrap());
        }
    }
    rig.write(&format!("{dir}/swanctl.conf"), format!("{connections}secrets {{\n{secrets}}}\n"))
}

/// Starts a charon that can call the controller as each of `branches`.
pub fn start(rig: &Rig, branches: &[usize]) -> Charon {
    start_for(rig, branches, CONTROLLER_ID)
}

pub fn start_for(rig: &Rig, branches: &[usize], responder: &str) -> Charon {
    sh(&format!("seq -f 'addr add 192.0.2.%g/24 dev wan0' 100 {} | ip -b -", 99 + ADDRESSES));
    start_from(rig, branches, responder, |n| Ipv4Addr::new(192, 0, 2, (100 + n % ADDRESSES) as u8))
}

/// Like [`start`], with a source address for each branch. Boxes that share a join key need one,
/// because charon gives the same lease to all calls of one identity from one address and port.
pub fn start_apart(rig: &Rig, branches: &[usize]) -> Charon {
    let source = |n: usize| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + n as u32);
    let commands: String =
        branches.iter().map(|n| format!("addr add {} dev wan0\n", source(*n))).collect();
    sh(&format!("ip -batch {}", rig.write("addresses", commands)));
    sh("ip -n far route add 198.18.0.0/15 via 192.0.2.2");
    start_from(rig, branches, CONTROLLER_ID, source)
}

fn start_from(
    rig: &Rig,
    branches: &[usize],
    responder: &str,
    source: fn(usize) -> Ipv4Addr,
) -> Charon {
    let auth = if auth_of(branches[0])["psk"].is_string() { "psk" } else { "pubkey" };
    let connection = |n: &usize| {
        let id = id_of(*n);
        format!(
            "c{n} {{
                local_addrs = {}\n remote_addrs = 192.0.2.1\n vips = 0.0.0.0\n mobike = no\n keyingtries = 0
                proposals = aes256gcm16-prfsha256-ecp256
                local {{\n auth = {auth}\n id = {id}\n }}
                remote {{\n auth = {auth}\n id = {responder}\n }}
                children {{\n c{n} {{\n remote_ts = 10.255.0.1/32\n }}\n }}
            }}\n",
            source(*n)
        )
    };
    let connections: String = branches.iter().map(connection).collect();
    let file = swanctl_dir(rig, "callers", &format!("connections {{\n{connections}}}\n"), branches);
    let charon = Charon::start(rig, "", "callers", TUNING);
    charon.swanctl(&format!("--load-all --file {file}"));
    charon
}

/// Tries until the tunnel is up, as a branch does.
pub fn call(vici: &mut Vici, branch: usize) {
    until("a tunnel", || initiate(vici, branch, "60000"));
}

/// Has every branch call at once, and do `then`, with its address, as soon as its tunnel is up. Returns the number
/// of calls that it took.
pub fn call_all(charon: &Charon, branches: &[usize], then: fn(usize, Ipv4Addr)) -> usize {
    let vici = Mutex::new(Vici::to(charon));
    let mut events = Vici::to(charon);
    events.subscribe("child-updown");
    events.subscribe("ike-updown");
    // Waiting for a call blocks one of charon's threads and slows all other calls. So the timeout
    // is -1, which returns at once, and the events tell how each call ended.
    let place = &|branch: usize| assert!(initiate(&mut vici.lock().unwrap(), branch, "-1"));
    let mut refusals: HashMap<_, _> = branches.iter().map(|branch| (*branch, 0)).collect();
    let mut calls = branches.len();
    let deadline = Instant::now() + Duration::from_secs(900);
    std::thread::scope(|threads| {
        threads.spawn(|| branches.iter().copied().for_each(place));
        while !refusals.is_empty() {
            assert!(Instant::now() < deadline, "{} branches have no tunnel", refusals.len());
            let Event { name, up, connection, address } = events.event();
            let branch = connection[1..].parse().unwrap();
            match (name.as_str(), up, refusals.get_mut(&branch)) {
                ("child-updown", true, Some(_)) => {
                    refusals.remove(&branch);
                    threads.spawn(move || then(branch, address.unwrap()));
                }
                ("ike-updown", false, Some(count)) => {
                    let pause = Duration::from_millis(PAUSES_MS[(*count).min(PAUSES_MS.len() - 1)]);
                    *count += 1;
                    calls += 1;
                    threads.spawn(move || {
                        sleep(pause);
                        place(branch);
                    });
                }
                _ => {}
            }
        }
    });
    calls
}

fn initiate(vici: &mut Vici, branch: usize, timeout: &str) -> bool {
    let name = format!("c{branch}");
    vici.ask(
        "initiate",
        &[("child", &name), ("ike", &name), ("timeout", timeout), ("loglevel", "-1")],
    )
}

pub fn hang_up(vici: &mut Vici, branch: usize) {
    assert!(vici.ask("terminate", &[("ike", &format!("c{branch}")), ("timeout", "-1")]));
}

fn address_of(branch: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 0).to_bits() + branch as u32)
}

pub fn check_in(branch: usize) {
    let services: HashMap<_, _> = (0..20).map(|n| (format!("service{n}"), "running")).collect();
    let report = serde_json::json!({"version": "1", "interval": "15m", "services": services, "login": "proven"});
    let body = serde_json::json!({"report": report, "alarms": [], "epoch": "bench", "seq": 0, "is_trial": false});
    deliver(branch, "check-ins", &body);
}

pub fn raise(branch: usize) {
    let body = serde_json::json!({
        "id": format!("event-{branch}"), "epoch": "bench", "seq": 1,
        "alarm": "branch-in-maintenance-mode", "state": "raised", "severity": "critical",
        "branch": format!("B{branch}"), "chassis_id": format!("SN-{branch}"),
        "management_ip": address_of(branch), "time": "2026-01-05T03:12:44.120Z",
        "text": format!("Branch B{branch} is connected in maintenance mode"),
        "cause": {"service": "dataplane", "exit": "signal 9", "restarts": 4},
    });
    deliver(branch, "alarms", &body);
}

/// Posts through the branch's tunnel, until it is acknowledged.
fn deliver(branch: usize, path: &str, body: &serde_json::Value) {
    let acknowledged = |pause_ms| {
        sleep(Duration::from_millis(pause_ms));
        post(address_of(branch), path, &body.to_string()).is_ok_and(|answer| answer.is_some())
    };
    assert!(
        [0, 500, 1000, 2000, 4000, 8000].into_iter().any(acknowledged),
        "B{branch} was not heard"
    );
}

/// Returns the body of the answer, if its status is 200.
pub fn post(source: Ipv4Addr, path: &str, body: &str) -> io::Result<Option<String>> {
    let fd = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::bind(fd.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(source, 0)))?;
    socket::connect(fd.as_raw_fd(), &SockaddrIn::new(10, 255, 0, 1, 8470))?;
    let mut stream = TcpStream::from(fd);
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let head = format!("POST /v1/{path} HTTP/1.1\r\nhost: x\r\ncontent-length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let answer = io::read_to_string(stream)?;
    let body = answer.split_once("\r\n\r\n").map(|(_, body)| body.to_owned());
    Ok(body.filter(|_| answer.starts_with("HTTP/1.1 200")))
}
