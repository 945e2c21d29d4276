//! The leader's periodic work on the logins: ends those of which nothing is heard any more, and
//! deletes the recordings and rows that are past their limits.

use std::time::Duration;

use anyhow::Result;
use vsup_host::sys::clock;

use crate::blocking;
use crate::link::Link;
use crate::store::{Store, logins, recordings};

const EVERY: Duration = Duration::from_secs(5 * 60);

pub async fn run(link: Link) {
    let mut standing = link.standing.subscribe();
    while standing.wait_for(|standing| standing.leads && standing.has_database()).await.is_ok() {
        let store = link.store.clone();
        if let Err(error) = blocking(move || tidy(&store, clock::wall())).await {
            tracing::warn!("cannot delete old recordings: {error:#}");
        }
        tokio::time::sleep(EVERY).await;
    }
}

pub fn tidy(store: &Store, now: vsup_model::time::WallTime) -> Result<()> {
    let (unheard, expired) =
        store.database.read(|tx| Ok((logins::unheard(tx, now)?, recordings::expired(tx, now)?)))?;
    // Delete one recording at a time, so that no alarm waits for a long transaction.
    for recording in expired {
        store.database.write(|tx| recordings::delete(tx, &[recording]))?;
    }
    store.database.write(|tx| {
        if !unheard.is_empty() {
            logins::end_unheard(tx, &store.config, now)?;
        }
        logins::delete_oldest(tx)
    })
}
