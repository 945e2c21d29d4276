//! Three controllers that share a million branches in PostgreSQL, all of which beat.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{SIGKILL, SIGTERM, kill};
use nix::unistd::Pid;
use vsup_controller::enrolment::authority::Authority;
use vsup_model::heartbeat::{Key, PORT};

use crate::beaters::{self, Controls, EVERY};
use crate::database::{in_namespace, servers};
use crate::postgres::{Cluster, PASSWORD};
use crate::rig::{Rig, TINY, VSUP, WORK};
use crate::shell::{command, sh, start, timed, until};
use crate::table::{Table, Target, figure, median_ms, verdict};
use crate::usage::{cpu_seconds, pss_mib};
use crate::vici::Vici;
use crate::{callers, console, crowd, strongswan};

const FLEET: usize = 1_000_000;
const MUTED: usize = 1000;
const ALARMS: usize = 21;
/// The first branches are enrolled by command. They raise the alarms, and the last is a real box.
const REAL: usize = 2 * ALARMS + 1;
/// Each controller's network namespace and address.
const HOSTS: [(&str, &str); 3] =
    [("far", "192.0.2.1"), ("next", "198.51.100.1"), ("third", "203.0.113.1")];
const PAGES: [(&str, &str); 7] = [
    ("the first screen", ""),
    ("the silent ones", "?state=silent"),
    ("a label", "?label=customer%3Dc7"),
    ("a search", "?q=m999999"),
    ("one branch", "branch?name=M999999"),
    ("the API's branches with a label", "api/v1/branches?label=customer%3Dc7"),
    ("`/metrics`", "metrics"),
];

struct Fleet {
    database: Cluster,
    pids: Vec<Pid>,
}

pub fn beating(rig: &Rig, table: &mut Table) {
    let mut fleet = Fleet::set_up(rig, table);
    let keys = fleet.keys();
    let callers: Vec<_> = (1..REAL).collect();
    let mut vici = Vici::to(&callers::start(rig, &callers));
    let mut alarms = |callers: &[usize]| {
        let time = |branch: &usize| {
            sleep(Duration::from_millis(200));
            timed(|| {
                callers::call(&mut vici, *branch);
                callers::raise(*branch);
            })
        };
        median_ms(callers.iter().map(time))
    };
    let idle = ("with no beats", alarms(&callers[..ALARMS]));

    let controls = Controls::default();
    let addresses = HOSTS.map(|(_, address)| SocketAddr::new(address.parse().unwrap(), PORT));
    std::thread::scope(|threads| {
        threads.spawn(|| beaters::play(keys, &addresses, &controls));
        let _ends_the_beats = EndOfBeats(&controls);
        // The first beat of each branch takes two datagrams.
        sleep(EVERY + Duration::from_secs(5));
        fleet.measure_a_minute(table, &controls);

        start_box(rig);
        controls.muted.store(MUTED, Relaxed);
        let muted_at = Instant::now();
        let measure = "A million: a tunnel and its alarm meanwhile, median ms";
        table.beside(measure, alarms(&callers[ALARMS..]), idle, Target::AtMost(2.));
        until("the silent", || {
            sleep(Duration::from_secs(1));
            fleet.silent("TRUE") >= MUTED
        });
        let beats = muted_at.elapsed().div_duration_f64(EVERY);
        let holds = beats <= 4. && fleet.falsely_silent() == 0;
        row(
            table,
            "1,000 stop, until all are reported, beats",
            beats,
            ("within 4, and no other", holds),
        );
        summon(table);
        lists(table);

        // The first to start is the leader.
        in_namespace(HOSTS[0].0).into_iter().for_each(|pid| kill(pid, SIGKILL).unwrap());
        sleep(EVERY * 7 / 2);
        let others = fleet.falsely_silent();
        row(table, "others reported after the leader is killed", others as f64, ("0", others == 0));
    });
    kill(fleet.pids[1], SIGTERM).unwrap();
    until("its end", || in_namespace(HOSTS[1].0).is_empty());
    let seconds = timed(|| fleet.start(1)).as_secs_f64();
    row(table, "a controller's start, s", seconds, ("under 10", seconds < 10.));
}

/// Ends the beats even if a measurement panics.
struct EndOfBeats<'a>(&'a Controls);

impl Drop for EndOfBeats<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

fn row(table: &mut Table, measure: &str, value: f64, (bound, holds): (&str, bool)) {
    let target = if bound.is_empty() { String::new() } else { verdict(bound, holds) };
    table.row([&format!("A million: {measure}"), &figure(value), "", "", &target]);
}

fn controller(index: usize, arguments: &str) -> String {
    let (host, _) = HOSTS[index];
    format!(
        "nsenter --net=/run/netns/{host} {VSUP} --config {WORK}/{host}.yaml controller {arguments}"
    )
}

impl Fleet {
    fn set_up(rig: &Rig, table: &mut Table) -> Self {
        strongswan::wire();
        sh("echo 1 >/proc/sys/net/ipv4/ip_forward; ip -n far route add default via 192.0.2.2");
        for (link, (host, address)) in ["lan0", "lan1"].iter().zip(&HOSTS[1..]) {
            let gateway = format!("{}2", &address[..address.len() - 1]);
            sh(&format!(
                "ip netns add {host}; ip link add {link} up type veth peer eth0 netns {host}
                ip addr add {gateway}/24 dev {link}; ip -n {host} link set lo up
                ip -n {host} link set eth0 up; ip -n {host} addr add {address}/24 dev eth0
                ip -n {host} route add default via {gateway}"
            ));
        }
        let mut database = Cluster::new(&Path::new(WORK).join("database"), &["env"]);
        database.stop();
        database.start("--shared_buffers=4GB --max_wal_size=16GB");
        let settings = format!(
            "{}check_in: 4h\nheartbeat: 1m\nlogin: {{operators: true}}\n\
             database: postgres://vsup:{PASSWORD}@192.0.2.2/vsup?sslmode=disable\n",
            crowd::CERTIFICATES
        );
        crowd::enrol(rig, REAL, &settings);
        let seconds = timed(|| _ = database.sql(include_str!("million.sql"))).as_secs_f64();
        eprintln!("enrolled in {seconds:.0} s");
        database.sql("VACUUM ANALYZE");
        database.sql("CHECKPOINT");
        for (host, address) in HOSTS {
            let dirs = format!(
                "state_dir: {WORK}/{host}/state\nlog_dir: {WORK}/{host}/log\nrun_dir: /run/vsup-{host}\n"
            );
            rig.write(
                &format!("{host}.yaml"),
                crowd::SETTINGS.replace("192.0.2.1", address) + &settings + &dirs,
            );
            // The day's backup would take a core from the measurements.
            for day in ["today", "tomorrow"] {
                let date = sh(&format!("date -u -d {day} +%F"));
                rig.write(&format!("{host}/state/backups/daily-{}.sqlite", date.trim()), "");
            }
        }
        let mut fleet = Self { database, pids: vec![Pid::this(); HOSTS.len()] };
        let seconds = timed(|| fleet.start(0)).as_secs_f64();
        row(table, "a new member's first start, which fills its cache, s", seconds, ("", true));
        let cache = format!("{WORK}/far/state/cache.sqlite");
        let megabytes = std::fs::metadata(&cache).unwrap().len() as f64 / 1e6;
        row(table, "the cache, MB", megabytes, ("", true));
        row(
            table,
            "the database, MB",
            fleet.number("SELECT pg_database_size('vsup')") / 1e6,
            ("", true),
        );
        // Stopped, the first leaves a cache that the others can start from.
        kill(fleet.pids[0], SIGTERM).unwrap();
        until("its end", || in_namespace(HOSTS[0].0).is_empty());
        sh(&format!("for host in next third; do cp {cache} {WORK}/$host/state; done; sync"));
        (0..HOSTS.len()).for_each(|index| fleet.start(index));
        fleet
    }

    /// Returns once the controller's charon takes branches, and it has its database.
    fn start(&mut self, index: usize) {
        let (host, _) = HOSTS[index];
        let log = format!("{WORK}/{host}/log/charon.log");
        let loads = || {
            std::fs::read_to_string(&log)
                .unwrap_or_default()
                .matches("added vici connection")
                .count()
        };
        let before = loads();
        self.pids[index] = start(&mut command(&controller(index, "run")));
        until("its charon", || {
            sleep(Duration::from_millis(20));
            loads() > before
        });
        until("its database", || {
            command(&controller(index, "members")).status().unwrap().success()
        });
    }

    /// The made-up branches' keys for their beats, in the order of their ids.
    fn keys(&self) -> Vec<Key> {
        let authority = self.database.sql("SELECT authority FROM vsup.fleet");
        let authority: Authority = serde_json::from_str(&authority).unwrap();
        let key = |number| {
            let identity = format!("m{number}+0a1b2c3d@example.net").parse().unwrap();
            Key::new(authority.secret_for(&identity).unwrap().reveal())
        };
        (1..=FLEET).map(key).collect()
    }

    fn measure_a_minute(&self, table: &mut Table, controls: &Controls) {
        sh("nft 'add table ip bench; add counter ip bench beats
            add chain ip bench in { type filter hook input priority 0; udp sport 8470 counter name beats; }
            add chain ip bench out { type filter hook output priority 0; udp dport 8470 counter name beats; }'");
        sleep(Duration::from_secs(1));
        let counter = sh("nft list counter ip bench beats; nft delete table ip bench");
        let count = |unit: &str| {
            let mut words = counter.split_whitespace().skip_while(|word| *word != unit);
            words.nth(1).unwrap().parse::<f64>().unwrap()
        };
        let bytes = 2. * count("bytes") / count("packets");
        row(table, "a beat and its answer, bytes of IP", bytes, ("within 300", bytes <= 300.));

        let groups = HOSTS.map(|(host, _)| in_namespace(host));
        let cpu = || groups.each_ref().map(|group| cpu_seconds(group));
        let wal = || self.number("SELECT pg_current_wal_lsn() - '0/0'");
        let cpu_before = cpu();
        let database_before = cpu_seconds(&servers());
        let wal_before = wal();
        let counted_before = controls.counted.load(Relaxed);
        let seconds = timed(|| sleep(EVERY)).as_secs_f64();
        let rate = (controls.counted.load(Relaxed) - counted_before) as f64 / seconds;
        let used = cpu().into_iter().zip(cpu_before).map(|(after, before)| after - before);
        let cores = used.fold(0., f64::max) / seconds;
        let memory = groups.iter().map(|group| pss_mib(group)).fold(0., f64::max);
        let is_full_rate = rate > 0.99 * FLEET as f64 / EVERY.as_secs_f64();
        row(table, "beats answered in a second", rate, ("all", is_full_rate));
        row(table, "the busiest of three controllers, cores", cores, ("under 0.25", cores < 0.25));
        row(table, "the largest, with charon, MiB", memory, ("under 1024", memory < 1024.));
        let database = (cpu_seconds(&servers()) - database_before) / seconds;
        row(table, "the database, cores", database, ("", true));
        row(table, "its write-ahead log in a minute, kB", (wal() - wal_before) / 1000., ("", true));
    }

    fn number(&self, select: &str) -> f64 {
        self.database.sql(select).parse().unwrap()
    }

    /// How many of the branches that meet `condition` have ever been reported silent.
    fn silent(&self, condition: &str) -> usize {
        self.number(&format!(
            "SELECT count(*) FROM vsup.alarms JOIN vsup.branches ON id = branch_id
             WHERE alarm = 'branch-silent' AND {condition}"
        )) as usize
    }

    fn falsely_silent(&self) -> usize {
        self.silent(&format!("(name NOT LIKE 'M%' OR substr(name, 2)::int > {MUTED})"))
    }
}

fn start_box(rig: &Rig) {
    let name = format!("B{REAL}");
    let config = rig
        .write("box.yaml", format!("rescue_kit: false\nservices:\n  s0: {{command: [{TINY}]}}\n"));
    let snapshot = rig.write(
        "snapshot.yaml",
        sh(&controller(0, &format!("enroll {name} --chassis-id SN-{REAL}"))),
    );
    sh(&format!("{VSUP} snapshot import {snapshot} --config {config}"));
    start(&mut command(&format!("{VSUP} run --config {config}")));
}

/// Times a login to the real box while it has no tunnel, from just after one of its beats.
fn summon(table: &mut Table) {
    let status = || {
        sleep(Duration::from_millis(100));
        let status = sh(&format!("{VSUP} status --json --config {WORK}/box.yaml || true"));
        serde_json::from_str::<serde_json::Value>(&status).unwrap_or_default()
    };
    until("its check-in", || {
        let status = status();
        status["last_drill"].is_object() && status["tunnel"]["state"] == "off"
    });
    until("its next beat", || status()["heartbeat"]["answered_seconds_ago"] == 0);
    let login = controller(0, &format!("ssh B{REAL} -F none id -u"));
    let seconds = timed(|| assert_eq!(sh(&login), "0\n")).as_secs_f64();
    let most = EVERY.as_secs_f64() + 1.;
    row(
        table,
        "a summons just after a beat, until a shell, s",
        seconds,
        ("within 61", seconds <= most),
    );
}

fn lists(table: &mut Table) {
    let token = sh(&controller(0, "token create bench --role viewer"));
    for (name, page) in PAGES {
        let times = Vec::from_iter((0..11).map(|_| timed(|| _ = console::get(page, token.trim()))));
        let first = format!("the first request {}", figure(median_ms([times[0]])));
        let time = median_ms(times);
        let measure = format!("A million: {name}, median ms");
        table.row([&measure, &figure(time), &first, "", &verdict("under 100", time < 100.)]);
    }
}
