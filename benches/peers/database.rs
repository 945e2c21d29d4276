//! Two controllers that share 50,000 branches in PostgreSQL.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use nix::unistd::Pid;

use crate::check_ins::check_in;
use crate::postgres::{Cluster, PASSWORD};
use crate::rig::{CONFIG, Rig, VSUP, WORK};
use crate::shell::{command, sh, start, timed, until};
use crate::table::{Table, figure, median_ms, verdict};
use crate::usage::{cpu_seconds, others, pss_mib};
use crate::{callers, crowd, strongswan};

const FLEET: usize = 50_000;
const CALLING: usize = 600;
const GAP: Duration = Duration::from_millis(50);
const NEXT: &str = "nsenter --net=/run/netns/next";

pub fn shared_fleet(rig: &Rig, table: &mut Table) {
    let mut row = |measure: &str, value: f64, target: &str| {
        table.row([&format!("50,000 in PostgreSQL: {measure}"), &figure(value), "", "", target]);
    };
    strongswan::wire();
    sh("ip netns add next; ip link add lan0 up type veth peer eth0 netns next
        ip addr add 198.51.100.2/24 dev lan0; ip -n next link set lo up
        ip -n next link set eth0 up; ip -n next addr add 198.51.100.1/24 dev eth0
        ip -n next route add default via 198.51.100.2");
    let database = Cluster::new(&Path::new(WORK).join("database"), &["env"]);
    let number = |select: &str| database.sql(select).parse::<f64>().unwrap();
    let settings = format!(
        "{}check_in: 15m\ndatabase: postgres://vsup:{PASSWORD}@192.0.2.2/vsup?sslmode=disable\n",
        crowd::CERTIFICATES
    );
    row("`enroll --csv`, s", timed(|| crowd::enrol(rig, FLEET, &settings)).as_secs_f64(), "");
    crowd::start_controller();
    let calling: Vec<_> = (1..=CALLING).collect();
    let charon = callers::start(rig, &calling);
    calling.iter().for_each(|branch| check_in(&charon, *branch));
    // Copy one status to every other branch, as if the whole fleet had checked in.
    database.sql(
        "INSERT INTO vsup.statuses
         SELECT (jsonb_populate_record(one, jsonb_build_object('branch_id', id))).*
         FROM vsup.branches, (SELECT * FROM vsup.statuses LIMIT 1) AS first,
             LATERAL (SELECT ROW(first.*)::vsup.statuses AS one) AS typed
         ON CONFLICT DO NOTHING",
    );

    let dirs = format!(
        "state_dir: {WORK}/next/state\nlog_dir: {WORK}/next/log\nrun_dir: /run/vsup-next\n"
    );
    let config = rig.write(
        "next.yaml",
        crowd::SETTINGS.replace("192.0.2.1", "198.51.100.1") + &settings + &dirs,
    );
    let next = format!("{NEXT} {VSUP} --config {config} controller");
    let joining = timed(|| {
        start(&mut command(&format!("{next} run")));
        until("it to join", || {
            let said = sh(&format!("{next} branches --label none=none 2>&1"));
            !said.contains("not running") && !said.contains("works alone")
        });
    });
    row("a new controller's start until it has all, s", joining.as_secs_f64(), "");
    sleep(Duration::from_secs(10));

    let groups = [in_namespace("far"), in_namespace("next")];
    let cpu = || [cpu_seconds(&groups[0]), cpu_seconds(&groups[1]), cpu_seconds(&servers())];
    let wal = || number("SELECT pg_current_wal_lsn() - '0/0'");
    let wal_before = wal();
    let before = cpu();
    std::thread::scope(|threads| {
        for branch in &calling {
            threads.spawn(|| check_in(&charon, *branch));
            sleep(GAP);
        }
    });
    let after = cpu();
    let written = wal() - wal_before;
    for (at, who) in
        ["its controller and charon", "each other controller", "the database"].iter().enumerate()
    {
        row(
            &format!("a check-in costs {who}, ms"),
            (after[at] - before[at]) * 1000. / CALLING as f64,
            "",
        );
    }
    row("a check-in's write-ahead log, kB", written / 1000. / CALLING as f64, "");
    row("the database, MB", number("SELECT pg_database_size('vsup')") / 1e6, "");
    let memory = pss_mib(&groups[1]);
    row("a controller's memory with charon, MiB", memory, &verdict("under 150", memory < 150.));

    let log = || std::fs::read_to_string(format!("{WORK}/next/log/charon.log")).unwrap();
    let revoke = |branch: usize| {
        let lists = log().matches("loaded certificate").count();
        timed(|| {
            sh(&format!(
                "{} {VSUP} --config {CONFIG} controller revoke B{branch}",
                strongswan::FAR
            ));
            until("the other's charon", || log().matches("loaded certificate").count() > lists);
        })
    };
    let time = median_ms((1..=21).map(revoke));
    row(
        "`revoke` until another controller's charon has it, median ms",
        time,
        &verdict("within 1000", time < 1000.),
    );
}

pub fn in_namespace(name: &str) -> Vec<Pid> {
    sh(&format!("ip netns pids {name}"))
        .lines()
        .map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect()
}

pub fn servers() -> Vec<Pid> {
    let is_server = |pid: &Pid| {
        std::fs::read_link(format!("/proc/{pid}/exe"))
            .is_ok_and(|program| program.ends_with("postgres"))
    };
    others().into_iter().filter(is_server).collect()
}
