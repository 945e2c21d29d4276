//! The connection that a branch meets when charon has none of its own loaded.
//!
//! With leases, the branch gets its tunnel there. Without, it only proves who it is.
//!
//! A tunnel does not show which key opened it, but it keeps its connection's name. So this one
//! gets the next number whenever a key is withdrawn, and each key has the first number under which
//! no other key could prove its branch.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::{Action, Context, Request};

const PREFIX: &str = "lobby-";

pub struct SharedConnection {
    record: Record,
    /// The number that charon has, and whether with leases.
    loaded: Option<(u64, bool)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    number: u64,
    /// By the key's handle.
    valid_from: BTreeMap<Arc<str>, u64>,
}

/// `None` for a branch's own connection.
pub fn number_of(connection: &str) -> Option<u64> {
    connection.strip_prefix(PREFIX)?.parse().ok()
}

impl SharedConnection {
    /// With the record lost, every tunnel that began here has to be opened anew.
    pub fn attach(cx: &mut Context, keys: &Keys, mut record: Record, loaded: &[String]) -> Self {
        record.number = loaded.iter().filter_map(|it| number_of(it)).fold(record.number, u64::max);
        record.valid_from.retain(|handle, _| keys.covers(handle));
        // A record that could not be written does not tell of every withdrawal.
        record.number += 1;
        let mut shared = Self { record, loaded: None };
        shared.follow(cx, &[], keys.handles());
        shared
    }

    /// charon must have lost the withdrawn keys by now.
    pub fn follow<'a>(
        &mut self,
        cx: &mut Context,
        withdrawn: &[String],
        new: impl Iterator<Item = &'a str>,
    ) {
        let Record { number, valid_from } = &mut self.record;
        *number += u64::from(!withdrawn.is_empty());
        withdrawn.iter().for_each(|handle| _ = valid_from.remove(handle.as_str()));
        new.for_each(|handle| _ = valid_from.entry(handle.into()).or_insert(*number));
        cx.act(Action::Store(self.record.clone()));
    }

    pub fn load(&mut self, cx: &mut Context, leases: bool) {
        let number = self.record.number;
        let before = self.loaded.replace((number, leases));
        if before != self.loaded {
            cx.act(Request::LoadShared { name: format!("{PREFIX}{number}"), leases });
        }
        if let Some((old, _)) = before.filter(|(old, _)| *old != number) {
            cx.act(Request::UnloadConnection(format!("{PREFIX}{old}")));
        }
    }

    /// Whether a branch that came in under this number can only have proved the key `handle`.
    pub fn vouches_for(&self, number: u64, handle: &str) -> bool {
        self.record.valid_from.get(handle).is_some_and(|first| number >= *first)
    }
}
