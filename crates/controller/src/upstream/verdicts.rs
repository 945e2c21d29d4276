//! Tells the main controller whether each of a hub's branches is rescuable: all of them after each
//! of the hub's check-ins, and in between those that change.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep;
use vsup_host::sys::clock;
use vsup_model::hub::{PATH, Verdict, Verdicts};
use vsup_model::time::Interval;

use super::Tunnels;
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::policy::gate::is_healthy;
use crate::policy::ledger::Ledger;
use crate::responder::Gateway;
use crate::store::sql::Tx;
use crate::store::{branches, fleet, ledgers};

/// The intake takes 64 KiB.
const MAX_POST_BYTES: usize = 60_000;
/// The pause between two posts, which keeps the hub within its rate limit.
const PAUSE: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const BEFORE_ANY_REVISION: i64 = -1;

/// Runs for ever. `checked_in` is given the hub's interval at each of its check-ins.
pub(super) async fn report(
    gateway: &Gateway,
    tunnels: &Tunnels<'_>,
    mut checked_in: watch::Receiver<Option<Interval>>,
) {
    let mut changes = gateway.link.changes.subscribe();
    let mut told = BEFORE_ANY_REVISION;
    loop {
        tokio::select! {
            biased;
            _ = checked_in.changed() => told = BEFORE_ANY_REVISION,
            _ = changes.changed() => {}
        }
        let Some(interval) = *checked_in.borrow() else { continue };
        match tell_since(gateway, tunnels, told, interval).await {
            Ok(revision) => told = revision,
            Err(error) => {
                tracing::debug!("cannot report the hub's branches: {error:#}");
                changes.mark_changed();
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// Reports the branches that have changed after the store's `revision`. Returns its present one.
async fn tell_since(
    gateway: &Gateway,
    tunnels: &Tunnels<'_>,
    revision: i64,
    interval: Interval,
) -> Result<i64> {
    let changed = "revision > $1 AND secret IS NOT NULL";
    let read =
        move |tx: &Tx| Ok((branches::ids(tx, changed, revision)?, fleet::head(tx)?.revision));
    let (ids, present): (Vec<BranchId>, _) = gateway.link.query(read).await?;
    for page in ids.chunks(ledgers::PAGE).map(<[_]>::to_vec) {
        let ledgers = gateway.link.query(move |tx| ledgers::load(tx, &page)).await?;
        let verdicts = ledgers.into_iter().filter_map(|ledger| verdict_on(&gateway.config, ledger));
        let mut verdicts = verdicts.peekable();
        while verdicts.peek().is_some() {
            let mut bytes = 0;
            let mut fits = |verdict: &Verdict| {
                let is_first = bytes == 0;
                bytes += serde_json::to_vec(verdict).map_or(0, |json| json.len() + 1);
                is_first || bytes <= MAX_POST_BYTES
            };
            let branches = std::iter::from_fn(|| verdicts.next_if(&mut fits)).collect();
            let body = Verdicts { interval, branches };
            // A main controller of an earlier release refuses these, and that changes nothing.
            tunnels.post(async |intake| intake.deliver(PATH, &body).await).await?;
            sleep(PAUSE).await;
        }
    }
    Ok(present)
}

fn verdict_on(config: &ControllerConfig, ledger: Ledger) -> Option<Verdict> {
    let Ledger { subject, record, .. } = ledger;
    let (rescuable, reason) = record.rescuable(clock::wall(), config.check_in);
    let age = record.check_in.as_ref().map(|(time, _)| clock::wall().since(*time));
    Some(Verdict {
        branch: subject.name.parse().ok()?,
        chassis_id: subject.chassis_id.parse().ok()?,
        management_ip: subject.management_ip,
        labels: subject.labels,
        rescuable,
        reason,
        is_healthy: record.check_in.as_ref().map(|(_, report)| is_healthy(report)),
        checked_in_ms_ago: age.and_then(|age| age.as_millis().try_into().ok()),
        release: record.release,
        version: record.check_in.map(|(_, report)| report.version).unwrap_or_default(),
        last_seen: record.last_seen,
    })
}
