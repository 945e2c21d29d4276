//! The connection that a branch meets when charon has none of its own loaded.
//!
//! With leases, the branch gets its tunnel there. Without, it only proves who it is.
//!
//! A tunnel does not show which key opened it, but it keeps its connection's name. So the lobby
//! gets the next number whenever a key is withdrawn, and each key has the first number under which
//! no other key could prove its branch.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::requests::Requests;
use crate::model::snapshot::Controller;
use crate::store::sealed::{Format, Sealed};

const FORMAT: Format = Format { kind: "lobby", version: 1 };
const PREFIX: &str = "lobby-";

pub struct SharedConnection {
    file: Sealed,
    record: Record,
    /// The number that charon has, and whether with leases.
    loaded: Option<(u64, bool)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    number: u64,
    /// By the key's handle.
    valid_from: BTreeMap<String, u64>,
}

/// `None` for a branch's own connection.
pub fn number_of(connection: &str) -> Option<u64> {
    connection.strip_prefix(PREFIX)?.parse().ok()
}

impl SharedConnection {
    /// With the record lost, every tunnel that began here has to be opened anew.
    pub fn take_over<'a>(
        run_dir: &Path,
        keys: &Keys,
        loaded: impl Iterator<Item = &'a str>,
    ) -> Self {
        let file = Sealed::for_this_boot(FORMAT, &run_dir.join("lobby"));
        let mut record: Record = file.read().ok().flatten().unwrap_or_default();
        record.number = loaded.filter_map(number_of).fold(record.number, u64::max);
        let mut lobby = Self { file, record, loaded: None };
        // A record that could not be written does not tell of every withdrawal.
        lobby.follow(keys, true);
        lobby
    }

    /// charon must have lost all other keys by now.
    pub fn follow(&mut self, keys: &Keys, any_withdrawn: bool) {
        let Record { number, valid_from } = &mut self.record;
        *number += u64::from(any_withdrawn);
        valid_from.retain(|handle, _| keys.covers(handle));
        for handle in keys.handles() {
            valid_from.entry(handle.to_owned()).or_insert(*number);
        }
        if let Err(error) = self.file.write(&self.record) {
            tracing::warn!("{error:#}");
        }
    }

    /// Orders only what has changed.
    pub fn load(&mut self, own: &Controller, leases: bool, orders: &mut Requests) -> Result<()> {
        let number = self.record.number;
        let before = self.loaded.replace((number, leases));
        if before != self.loaded {
            orders.load_lobby(own, &format!("{PREFIX}{number}"), leases)?;
        }
        if let Some((old, _)) = before.filter(|(old, _)| *old != number) {
            orders.unload(&format!("{PREFIX}{old}"));
        }
        Ok(())
    }

    /// Whether a branch that came in under this number can only have proved the key `handle`.
    pub fn vouches_for(&self, number: u64, handle: &str) -> bool {
        self.record.valid_from.get(handle).is_some_and(|first| number >= *first)
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Record>();
}
