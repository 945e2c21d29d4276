//! Reads what a running controller keeps in memory, or what has changed of that.

use std::collections::HashMap;
use std::sync::mpsc;

use anyhow::{Context, Result};
use serde::Deserialize;
use vsup_model::check_in::Summons;
use vsup_rescue::login::grant::SigningKey;

use super::branches::{BranchRow, Enrolled};
use super::fleet::Position;
use super::sql::Tx;
use super::{branches, enrolment, fleet, ledgers};
use crate::enrolment::{BranchId, Common};
use crate::policy::packed::{Packed, key_of};

/// The enrolled branches that have changed since the revision of the database that the reader last
/// saw.
#[derive(Default)]
pub struct Delta {
    pub position: Position,
    /// Whether `live` lists every branch, not only the changed ones. If so, the reader must forget
    /// any branch that is not in the list.
    pub is_whole: bool,
    pub live: Vec<Packed>,
    pub revoked: Vec<BranchId>,
    /// The withdrawn keys of both, each as the hash of its identity.
    pub old_keys: Vec<(u64, BranchId)>,
    pub common: Common,
    /// The id of every summons that waits.
    pub summonses: HashMap<BranchId, u64>,
    pub channel_key: Option<SigningKey>,
}

#[derive(Deserialize)]
struct Summoned {
    branch_id: BranchId,
    summons: Summons,
}

pub fn since(tx: &Tx, seen: Option<Position>) -> Result<Delta> {
    let summoned: Vec<Summoned> =
        tx.select("SELECT branch_id, summons FROM statuses WHERE summons IS NOT NULL", ())?;
    let mut delta = Delta {
        position: fleet::head(tx)?,
        is_whole: !seen.map_or(Ok(false), |seen| fleet::has_had(tx, seen))?,
        common: enrolment::common(tx)?,
        summonses: summoned.into_iter().map(|row| (row.branch_id, row.summons.id)).collect(),
        channel_key: fleet::channel_key(tx)?,
        ..Delta::default()
    };
    let Some(seen) = seen.filter(|_| !delta.is_whole) else { return delta.with_all(tx) };
    let changed = "revision > $1 AND enrolled_revision > $1 AND kind = 'enrolled'";
    for page in branches::ids(tx, changed, seen.revision)?.chunks(ledgers::PAGE) {
        delta.add(branches::load(tx, page)?)?;
    }
    Ok(delta)
}

impl Delta {
    /// Adds every branch. One thread packs a page while this one reads the next.
    fn with_all(mut self, tx: &Tx) -> Result<Self> {
        let (pages, unpacked) = mpsc::sync_channel(2);
        let pack = move || unpacked.into_iter().try_for_each(|page| self.add(page)).map(|()| self);
        std::thread::scope(|threads| {
            let packer = std::thread::Builder::new().spawn_scoped(threads, pack)?;
            // If the packer has failed, its own error is returned below.
            branches::for_each_page(tx, move |page| drop(pages.send(page)))?;
            packer.join().ok().context("cannot read the branches")?
        })
    }

    fn add(&mut self, rows: Vec<BranchRow>) -> Result<()> {
        for row in rows.into_iter().filter(|row| row.kind.is_enrolled()) {
            self.old_keys.extend(row.old_keys.iter().map(|key| (key_of(&key.id), row.id)));
            match row.into_enrolled()? {
                Enrolled::Live(branch) => self.live.push(Packed::of(&branch, &self.common)),
                Enrolled::Revoked(branch) => self.revoked.push(branch.id),
            }
        }
        Ok(())
    }
}
