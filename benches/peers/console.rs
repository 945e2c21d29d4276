//! The console's pages and the API's lists, with a large fleet.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};

use crate::made_up_fleet::make_up;
use crate::rig::{CONFIG, Rig, VSUP};
use crate::shell::{sh, timed, until};
use crate::table::{Table, Target, figure, median_ms, verdict};
use crate::usage::{pss_mib, supervisor_processes};
use crate::vici::Vici;
use crate::{callers, crowd, strongswan};

const FLEET: usize = 50_000;
const PAGES: [(&str, &str); 8] = [
    ("the first screen", ""),
    ("a search", "?q=willow+bank+49"),
    ("three filters", "?state=rescuable&label=region%3Dnorth&version=0.1.0"),
    ("sorted by version, page 900", "?sort=-version&page=900"),
    ("one branch", "branch?name=Hazelgate-060"),
    ("the audit log", "audit"),
    ("the API's branches with a label", "api/v1/branches?label=region%3Dnorth"),
    ("the API's audit log", "api/v1/audit"),
];
const VIEWERS: u32 = 100;
/// How often an open page asks again.
const REFRESH: Duration = Duration::from_secs(3);
const TURNS: usize = 3;
const ALARMS_A_TURN: usize = 20;

pub fn each_page(rig: &Rig, table: &mut Table) {
    let token = start_large_controller(rig, 0);
    for (name, page) in PAGES {
        let size = get(page, &token) as f64 / 1000.;
        let time = median_ms((0..21).map(|_| timed(|| _ = get(page, &token))));
        let measure = format!("A list at 50,000, {name}, median ms");
        let verdict = verdict("under 30 ms and 200 kB", time < 30. && size < 200.);
        table.row([&measure, &figure(time), &format!("{} kB", figure(size)), "", &verdict]);
    }
    let memory = pss_mib(&supervisor_processes());
    let verdict = verdict("under 150", memory < 150.);
    table.row([
        "The controller and charon after those lists, MiB",
        &figure(memory),
        "",
        "",
        &verdict,
    ]);
}

pub fn alarm_among_viewers(rig: &Rig, table: &mut Table) {
    let callers: Vec<_> = (1..=2 * TURNS * ALARMS_A_TURN).collect();
    let token = start_large_controller(rig, callers.len());
    let charon = callers::start(rig, &callers);
    let mut vici = Vici::to(&charon);
    let mut callers = callers.into_iter();
    let mut alarms = || {
        let time = |branch| {
            sleep(Duration::from_millis(200));
            timed(|| {
                callers::call(&mut vici, branch);
                callers::raise(branch);
            })
        };
        callers.by_ref().take(ALARMS_A_TURN).map(time).collect::<Vec<_>>()
    };
    let mut idle = Vec::new();
    let mut watched = Vec::new();
    for _ in 0..TURNS {
        idle.extend(alarms());
        let is_over = AtomicBool::new(false);
        let view = |viewer: u32| {
            sleep(REFRESH / VIEWERS * viewer);
            while !is_over.load(Ordering::Relaxed) {
                get("", &token);
                sleep(REFRESH);
            }
        };
        std::thread::scope(|threads| {
            for viewer in 0..VIEWERS {
                threads.spawn(move || view(viewer));
            }
            watched.extend(alarms());
            is_over.store(true, Ordering::Relaxed);
        });
    }
    let idle = ("with no viewer", median_ms(idle));
    let measure = "A tunnel and its alarm while 100 viewers poll 50,000, median ms";
    table.beside(measure, median_ms(watched), idle, Target::AtMost(1.1));
}

/// Starts a controller with the made-up fleet, and with B1 and so on for `callers`. Returns a
/// viewer's token.
fn start_large_controller(rig: &Rig, callers: usize) -> String {
    let settings = format!("{}check_in: 15m\n", crowd::CERTIFICATES);
    crowd::enrol(rig, callers.max(1), &settings);
    make_up(CONFIG.as_ref(), FLEET).unwrap();
    strongswan::wire();
    crowd::start_controller();
    let controller = format!("{} {VSUP} --config {CONFIG} controller", strongswan::FAR);
    let token = sh(&format!("{controller} token create bench --role viewer"));
    until("the day's backup", || {
        !sh("find /var/lib/vsup-controller -name 'daily-*.sqlite'").is_empty()
    });
    token.trim().into()
}

/// Asks from the controller's own host, and returns the size of the answer.
pub fn get(page: &str, token: &str) -> usize {
    let connect = || {
        setns(std::fs::File::open("/run/netns/far").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        TcpStream::connect("127.0.0.1:8471").unwrap()
    };
    let mut stream = std::thread::scope(|threads| threads.spawn(connect).join().unwrap());
    let headers =
        format!("host: 127.0.0.1:8471\r\nauthorization: Bearer {token}\r\nconnection: close");
    stream.write_all(format!("GET /{page} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{page}: {answer}");
    answer.len()
}
