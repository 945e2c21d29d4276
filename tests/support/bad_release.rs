//! A made-up bad release, in a made-up fleet.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use vsup_controller::operations::Operations;
use vsup_controller::policy::ledger::Timing;
use vsup_controller::store::arrivals::{Arrival, Content};
use vsup_controller::store::{arrivals, enrolment};

use crate::made_up_fleet::{is_silent, name};

pub const RELEASE: &str = "edge 2.4.0";

/// Has the dataplane crash on `count` branches, over 12 minutes. Returns their names.
pub fn roll_out(config: &Path, count: usize) -> Result<Vec<String>> {
    let ring = (1..).filter(|n| n % 16 == 3 && n % 61 != 0 && !is_silent(*n));
    let names = Vec::from_iter(ring.take(count).map(name));
    // The sum of three spreads looks like a wave.
    let age = |n: u64| 60 + n * 37 % 240 + n * 101 % 239 + n * 59 % 233;
    let signs = names.iter().zip(0..).map(|(name, n)| (name.clone(), crash(name), age(n)));
    hear(config, signs.collect()).map(|()| names)
}

pub fn crash(branch: &str) -> Value {
    let mut sign = event(branch, "branch-in-maintenance-mode", "raised", 2);
    let posted = &mut sign["event"]["posted"];
    posted["release"] = RELEASE.into();
    posted["cause"] = json!({
        "service": "dataplane", "exit": "exit 1", "restarts": 4,
        "reason": "4 failures in 15m; the last: dataplane, exit 1",
    });
    sign
}

pub fn event(branch: &str, alarm: &str, state: &str, seq: u64) -> Value {
    json!({"event": {"posted": {
        "id": format!("made-up-{seq}"), "epoch": "made-up", "seq": seq, "alarm": alarm, "state": state,
        "severity": "critical", "branch": branch, "chassis_id": "made-up", "text": "",
        "time": vsup_host::sys::clock::wall(),
    }}})
}

/// Applies each sign as if its branch had given it so many seconds ago.
pub fn hear(config: &Path, signs: Vec<(String, Value, u64)>) -> Result<()> {
    let operations = Operations::in_own_process(config)?;
    let store = operations.store();
    let enrolled = store.database.read(enrolment::whole)?;
    let mut all = Vec::new();
    for (name, sign, seconds) in signs {
        let branch = enrolled.get(&name).context("it is not enrolled")?;
        let arrival = Arrival::now(Content::sign(branch, serde_json::from_value(sign)?));
        all.push(Arrival { time: arrival.time.minus(Duration::from_secs(seconds)), ..arrival });
    }
    store.database.write(|tx| arrivals::apply(tx, &store.config, &all, Timing::Fresh))?;
    store.fill_cache()
}
