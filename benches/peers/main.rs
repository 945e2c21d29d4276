//! vsup beside its peers, in one run and one table. `make bench` runs it, and
//! `docs/performance.md` gives the method.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a benchmark fails by panicking")]

mod beaters;
mod bytes;
mod callers;
mod certificates;
mod check_ins;
mod console;
mod crowd;
mod database;
mod endurance;
mod growth;
mod joining;
#[path = "../../tests/support/made_up_fleet.rs"]
mod made_up_fleet;
mod million;
#[path = "../../tests/support/postgres.rs"]
mod postgres;
mod rescue;
mod rig;
mod shell;
mod strongswan;
mod supervising;
mod supervisors;
mod table;
mod usage;
mod vici;

use rig::Rig;
use table::Table;

type Part = (&'static str, fn(&Rig, &mut Table));

const PARTS: [Part; 31] = [
    ("restart", supervising::restart),
    ("idle", supervising::idle),
    ("start", supervising::start_many),
    ("status", supervising::status),
    ("logs", supervising::logs),
    ("alarm", rescue::fourth_kill_to_alarm),
    ("units", rescue::fourth_kill_of_a_unit),
    ("shell", rescue::fourth_kill_to_shell),
    ("laptop", rescue::shell_over_the_api),
    ("carriers", rescue::each_carrier),
    ("handshake", crowd::handshake),
    ("crowd", crowd::with_keys),
    ("certificates", certificates::few_and_many),
    ("certified-crowd", crowd::with_certificates),
    ("join", joining::start_to_rescuable),
    ("joining-crowd", joining::all_at_once),
    ("database", database::shared_fleet),
    ("check-ins", check_ins::at_their_rate),
    ("million", million::beating),
    ("storm", crowd::storm),
    ("enroll", growth::one_more),
    ("console", console::each_page),
    ("viewers", console::alarm_among_viewers),
    ("services", growth::services),
    ("enrolled", growth::enrolled),
    ("vendor", growth::vendor_configuration),
    ("restarts", endurance::many_restarts),
    ("flash", endurance::flash_wear),
    ("bytes", bytes::of_a_check_in),
    ("idle-bytes", bytes::of_an_idle_hour),
    ("size", growth::binary_size),
];

/// Arguments: the binary, a scratch directory on a real disk, and any parts to limit the run to.
fn main() {
    // The benchmark ends every process that it can see, and mounts over the machine's directories.
    // So it refuses to run outside its own namespaces.
    let isolated =
        std::env::var_os("VSUP_BENCH").is_some() && std::os::unix::process::parent_id() == 1;
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (true, [binary, scratch, only @ ..]) = (isolated, &arguments[..]) else {
        panic!("this runs only in its own namespaces; use `make bench`")
    };
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = only.iter().find(|wanted| !names.contains(&wanted.as_str())) {
        panic!("there is no part `{unknown}`; choose from {}", names.join(" "));
    }
    let rig = Rig::new(binary, scratch);
    let mut table = Table::default();
    for (name, part) in PARTS {
        if only.is_empty() || only.iter().any(|wanted| wanted == name) {
            eprintln!("measuring: {name}");
            part(&rig, &mut table);
            rig.reset();
        }
    }
    println!("\n{}\n\n{table}", usage::machine());
}
