//! Fills an empty controller with made-up branches, for the demo, the lab and the benchmark.
//!
//! The branches are enrolled by the controller's own operation. Their check-ins and alarms go through
//! the code that applies a real branch's, with times in the past.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use vsup_controller::enrolment::Branch;
use vsup_controller::operations::sheet::EnrollSheet;
use vsup_controller::operations::{Actor, Operations};
use vsup_controller::policy::ledger::Timing;
use vsup_controller::store::arrivals::{Arrival, Content};
use vsup_controller::store::{arrivals, enrolment, ledgers};
use vsup_model::alarm::Alarm;
use vsup_model::time::WallTime;

const TREES: [&str; 11] =
    ["Alder", "Birch", "Cedar", "Elm", "Fern", "Hazel", "Larch", "Maple", "Oak", "Rowan", "Willow"];
const ENDS: [&str; 7] = ["bridge", "brook", "field", "ford", "gate", "haven", "hill"];
const REGIONS: [&str; 4] = ["north", "east", "south", "west"];
const CUSTOMERS: [&str; 3] = ["Example Bank", "Sample Retail", "Specimen Clinics"];
const INTERVAL_SECONDS: u64 = 900;
/// Only this many branches get a day of check-ins. Each other branch gets its last.
const WITH_A_PAST: usize = 120;

pub fn make_up(config: &Path, count: usize) -> Result<()> {
    let row = |n: usize| {
        format!("{},SN-{},{},{}\n", name(n), 100_000 + n, CUSTOMERS[n % 3], REGIONS[n % 4])
    };
    let csv = "branch,chassis_id,label_customer,label_region\n".to_owned()
        + &String::from_iter((1..=count).map(row));
    let operations = Operations::in_own_process(config)?;
    let sheet = EnrollSheet {
        csv,
        file_name: String::new(),
        dry_run: false,
        join: false,
        columns: Default::default(),
        out: None,
    };
    operations.run(&Actor::root("the demo".into()), sheet)?;

    let store = operations.store();
    let now = vsup_host::sys::clock::wall();
    let enrolled = store.database.read(enrolment::whole)?;
    let branch = |n: usize| enrolled.get(&name(n)).context("it is not enrolled");
    let calling: Vec<_> = (1..=count).filter(|n| n % 61 != 0).collect();
    store.database.write(|tx| {
        for page in calling.chunks(ledgers::PAGE) {
            let signs = page.iter().map(|n| signs_of(*n, branch(*n)?, now));
            arrivals::apply(
                tx,
                &store.config,
                &signs.collect::<Result<Vec<_>>>()?.concat(),
                Timing::Fresh,
            )?;
        }
        for n in calling.iter().filter(|n| is_silent(**n)) {
            ledgers::change(tx, &store.config, &[branch(*n)?.id], |cx, ledger| {
                cx.wall = ledger.record.heard_at + Duration::from_secs(3 * INTERVAL_SECONDS);
                let reason = "it has missed 3 check-ins, due every 15m";
                ledger.raise(cx, Alarm::Silent, reason.into(), false);
            })?;
        }
        // These alarms were never raised, so no log and no consumer is to get them.
        tx.execute("DELETE FROM deliveries", ())
    })?;
    store.fill_cache()
}

pub fn name(n: usize) -> String {
    format!("{}{}-{n:03}", TREES[n % 11], ENDS[n % 7])
}

pub fn is_silent(n: usize) -> bool {
    n % 401 == 7
}

fn signs_of(n: usize, branch: &Branch, now: WallTime) -> Result<Vec<Arrival>> {
    let ago = |seconds: u64| now.minus(Duration::from_secs(seconds));
    let arrival = |seconds, sign: Value| -> Result<Arrival> {
        let content = Content::sign(branch, serde_json::from_value(sign)?);
        Ok(Arrival { time: ago(seconds), ..Arrival::now(content) })
    };
    let last = n as u64 * 37 % 800 + if is_silent(n) { 11_000 } else { 0 };
    let is_rolled_back = n % 997 == 12;
    let mut signs = Vec::new();
    for age in
        (0..if n <= WITH_A_PAST { 100 } else { 1 }).map(|back| last + back * INTERVAL_SECONDS).rev()
    {
        let is_blocked = n % 509 == 20 && age < 19_000;
        let report = json!({
            "version": if n.is_multiple_of(9) { "0.0.9" } else { "0.1.0" },
            "interval": "15m",
            "release": "edge 2.3.0",
            "login": if is_blocked { "blocked" } else { "proven" },
            "problem": is_blocked.then_some("the rescue login fails: sshd is not installed"),
            "services": {"dataplane": "running", "frr": "running"},
        });
        let check_in = json!({"report": report, "alarms": [], "epoch": "made-up", "seq": 0, "is_trial": false});
        let is_missed = n.is_multiple_of(5) && (47_000..52_000).contains(&age);
        if !is_missed {
            signs.push(arrival(age, json!({"check_in": {"check_in": check_in}}))?);
        }
    }
    if is_rolled_back {
        let posted = json!({
            "id": format!("made-up-{n}"), "epoch": "made-up", "seq": 1, "alarm": Alarm::RolledBack,
            "state": "raised", "severity": "major", "branch": branch.name, "chassis_id": branch.chassis_id,
            "time": ago(last), "text": "",
            "cause": {"reason": "undid the change to /etc/netplan: it was not confirmed within 10m"},
        });
        signs.push(arrival(last, json!({"event": {"posted": posted}}))?);
    }
    Ok(signs)
}
