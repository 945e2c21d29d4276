//! Boxes from one image: one from its start to "rescuable", and 2,000 at once.

use std::fs;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{SIGTERM, kill};
use serde_json::{Value, json};
use vsup_model::join::{Application, BoxKey, Hardware};

use crate::rig::{CONFIG, Rig, TINY, VSUP, WORK};
use crate::shell::{sh, timed, until};
use crate::strongswan::wire;
use crate::table::{Table, figure, median_ms, verdict};
use crate::{callers, crowd};

const SAMPLES: usize = 11;
const CROWD: usize = 2000;
const SETTINGS: &str = "check_in: 15m\nlogin: {operators: true}\n";

/// Starts a controller on which the serials SN-1 and so on are listed. Returns the join snapshot.
fn start_controller(rig: &Rig, count: usize) -> String {
    wire();
    rig.write("vsup.yaml", format!("{}{SETTINGS}", crowd::SETTINGS));
    let rows: String = (1..=count).map(|n| format!("B{n},SN-{n}\n")).collect();
    let csv = rig.write("all.csv", format!("branch,chassis_id\n{rows}"));
    sh(&format!("{VSUP} controller enroll --csv {csv} --join --config {CONFIG}"));
    let image = sh(&format!("{VSUP} controller join-key create image --config {CONFIG}"));
    crowd::start_controller();
    image
}

fn count_rescuable() -> usize {
    let listed = sh(&format!("{VSUP} controller branches --json --config {CONFIG}"));
    let listed: Vec<Value> = serde_json::from_str(&listed).unwrap();
    listed.iter().filter(|branch| branch["rescuable"] == true).count()
}

pub fn start_to_rescuable(rig: &Rig, table: &mut Table) {
    let image = rig.write("image.yaml", start_controller(rig, SAMPLES));
    let join = |n: usize| {
        sh(&format!("rm -rf /run/vsup /var/lib/vsup {WORK}/.box.yaml.*"));
        let settings = format!(
            "chassis_id: SN-{n}\ntunnel: {{esp: userspace}}\nservices: {{s0: {{command: [{TINY}]}}}}"
        );
        let config = rig.write("box.yaml", settings);
        sh(&format!("{VSUP} snapshot import {image} --config {config}"));
        let mut vsup = None;
        let time = timed(|| {
            vsup = Some(crate::shell::start(&mut crate::shell::command(&format!(
                "{VSUP} run --config {config}"
            ))));
            until("the box to be rescuable", || {
                sleep(Duration::from_millis(20));
                count_rescuable() == n
            });
        });
        kill(vsup.unwrap(), SIGTERM).unwrap();
        nix::sys::wait::waitpid(vsup, None).unwrap();
        time
    };
    let time = median_ms((1..=SAMPLES).map(join));
    let measure = "A listed box, from vsup's start to rescuable, median ms";
    table.row([measure, &figure(time), "", "", &verdict("under 3000", time < 3000.)]);
}

pub fn all_at_once(rig: &Rig, table: &mut Table) {
    let image = start_controller(rig, CROWD);
    let boxes = Vec::from_iter(1..=CROWD);
    for n in &boxes {
        rig.write(&format!("snapshots/B{n}.yaml"), &image);
    }
    let charon = callers::start_apart(rig, &boxes);
    let admitted = timed(|| _ = callers::call_all(&charon, &boxes, ask_until_admitted));
    kill(charon.pid, SIGTERM).unwrap();
    nix::sys::wait::waitpid(charon.pid, None).unwrap();

    sh("ip address flush dev wan0; ip address add 192.0.2.2/24 dev wan0");
    let charon = callers::start(rig, &boxes);
    let checked_in = timed(|| _ = callers::call_all(&charon, &boxes, |n, _| callers::check_in(n)));
    let lost = CROWD - count_rescuable();
    let measure = "2,000 listed boxes ask to join at once, until all are admitted, s";
    let beside =
        format!("then all check in with their own keys {}", figure(checked_in.as_secs_f64()));
    table.row([
        measure,
        &figure(admitted.as_secs_f64()),
        &beside,
        "",
        &verdict("none lost", lost == 0),
    ]);
}

/// Asks as a box does, and writes the credential that it gets as the box's snapshot.
fn ask_until_admitted(n: usize, source: Ipv4Addr) {
    let key = BoxKey::random().unwrap();
    let hardware = Hardware { serial: format!("SN-{n}").parse().ok(), ..Hardware::default() };
    let application = json!(key.sign(&Application { hardware, key: key.public(), disk_of: None }));
    let ask = |tries: u64| {
        sleep(Duration::from_secs(tries.min(1)));
        let answer = callers::post(source, "joins", &application.to_string()).ok()??;
        serde_json::from_str::<Value>(&answer).ok()?.get("admitted").cloned()
    };
    let offer = (0..100).find_map(ask).unwrap_or_else(|| panic!("SN-{n} was not admitted"));
    let certified = &offer["credential"]["own_key"]["certified"];
    let auth = json!({
        "id": offer["id"],
        "cert": certified["cert"],
        "key": key.as_pem().unwrap().reveal(),
        "ca": certified["authorities"][0],
    });
    fs::write(format!("{WORK}/snapshots/B{n}.yaml"), json!({ "auth": auth }).to_string()).unwrap();
}
