//! Sends each entry of the audit log to the syslog server that `audit_syslog` names. In a fleet,
//! the leader does this. The database remembers the last entry sent, so none is skipped.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{sleep, timeout};
use vsup_model::config::consumers::Syslog;
use vsup_rescue::alarm::syslog::{self, Message};

use crate::blocking;
use crate::enrolment::audit::Audit;
use crate::link::Link;
use crate::store::audit;

const BATCH: usize = 100;
const PAUSE: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// The syslog facility "log audit", and the severity "notice".
const PRIORITY: u8 = 13 * 8 + 5;

pub async fn run(link: Link, server: Syslog) {
    let mut standing = link.standing.subscribe();
    let mut changes = link.changes.subscribe();
    while standing.wait_for(|standing| standing.leads && standing.has_database()).await.is_ok() {
        changes.mark_unchanged();
        let sent = send_batch(&link, &server).await;
        let failure = sent.as_ref().err();
        let warning =
            failure.map(|error| format!("the audit log does not reach {server}: {error:#}"));
        link.warnings.set("audit_syslog", warning);
        match sent {
            Ok(BATCH) => {}
            Ok(_) => {
                let _ = changes.changed().await;
                sleep(PAUSE).await;
            }
            Err(_) => sleep(RETRY_AFTER).await,
        }
    }
}

/// Sends the next entries, and returns how many there were.
async fn send_batch(link: &Link, server: &Syslog) -> Result<usize> {
    let rows = link.query(|tx| audit::unsent(tx, BATCH)).await?;
    let Some(last_id) = rows.last().map(|row| row.id) else { return Ok(0) };
    let messages: Vec<_> = rows.into_iter().map(|row| message(row.entry.audit)).collect();
    timeout(SEND_TIMEOUT, syslog::send_all(server, &messages)).await??;
    let store = link.store.clone();
    blocking(move || store.database.write(|tx| audit::note_sent(tx, last_id))).await?;
    Ok(messages.len())
}

fn message(Audit { time, who, branch, what }: Audit) -> Message {
    let text = if branch.is_empty() {
        format!("{who}: {what}")
    } else {
        format!("{who}: {branch}: {what}")
    };
    let elements = syslog::element(syslog::OWN_ELEMENT, &[("who", who), ("branch", branch)]);
    Message { priority: PRIORITY, time, kind: "audit".into(), elements, text }
}
