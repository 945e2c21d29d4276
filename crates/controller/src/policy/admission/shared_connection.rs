//! The connection that a branch meets when charon has none of its own loaded.
//!
//! With leases, the branch gets its tunnel there. Without, it only proves who it is.
//!
//! A tunnel does not show which key opened it, but it keeps its connection's name. So this one
//! gets the next number whenever a key is withdrawn, and each key has the first number under which
//! no other key could prove its branch.
//!
//! Certificates have a connection beside it. That needs no numbers, since no identity has had two.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::{Context, Request};
use crate::config::Auth;

const PREFIX: &str = "lobby-";
pub const FOR_CERTIFICATES: &str = "certificates";

pub struct SharedConnection {
    record: SharedConnectionRecord,
    /// The connections that charon has, and whether with leases.
    loaded: Vec<(String, Auth, bool)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SharedConnectionRecord {
    number: u64,
    /// By the key's handle.
    valid_from: BTreeMap<Arc<str>, u64>,
    /// The identities on charon's revocation list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) refused: Vec<String>,
}

pub fn is_shared(connection: &str) -> bool {
    connection == FOR_CERTIFICATES || number_of(connection).is_some()
}

/// `None` unless it is the one for keys.
pub fn number_of(connection: &str) -> Option<u64> {
    connection.strip_prefix(PREFIX)?.parse().ok()
}

impl SharedConnection {
    /// With the record lost, every tunnel that began here has to be opened anew.
    pub fn attach(keys: &Keys, mut record: SharedConnectionRecord, loaded: &[String]) -> Self {
        record.number = loaded.iter().filter_map(|it| number_of(it)).fold(record.number, u64::max);
        record.valid_from.retain(|handle, _| keys.covers(handle));
        // A record that could not be written does not tell of every withdrawal.
        record.number += 1;
        let mut shared = Self { record, loaded: Vec::new() };
        shared.follow(&[], keys.handles());
        shared
    }

    /// charon must have lost the withdrawn keys by now.
    pub fn follow<'a>(&mut self, withdrawn: &[String], new: impl Iterator<Item = &'a str>) {
        let SharedConnectionRecord { number, valid_from, .. } = &mut self.record;
        *number += u64::from(!withdrawn.is_empty());
        withdrawn.iter().for_each(|handle| _ = valid_from.remove(handle.as_str()));
        new.for_each(|handle| _ = valid_from.entry(handle.into()).or_insert(*number));
    }

    pub fn record(&self, refused: &[String]) -> SharedConnectionRecord {
        SharedConnectionRecord { refused: refused.to_vec(), ..self.record.clone() }
    }

    pub fn load(&mut self, cx: &mut Context, kinds: impl Iterator<Item = Auth>, leases: bool) {
        let wanted = kinds.map(|auth| match auth {
            Auth::Psk => (format!("{PREFIX}{}", self.record.number), auth, leases),
            Auth::Certificate => (FOR_CERTIFICATES.to_owned(), auth, leases),
        });
        let before = std::mem::replace(&mut self.loaded, wanted.collect());
        for (name, auth, leases) in self.loaded.iter().filter(|it| !before.contains(it)).cloned() {
            cx.act(Request::LoadShared { name, auth, leases });
        }
        for (name, ..) in before.into_iter().filter(|(name, ..)| !self.has_loaded(name)) {
            cx.act(Request::UnloadConnection(name));
        }
    }

    pub fn has_loaded(&self, name: &str) -> bool {
        self.loaded.iter().any(|(loaded, ..)| loaded == name)
    }

    /// Whether a branch that came in under this number can only have proved the key `handle`.
    pub fn vouches_for(&self, number: u64, handle: &str) -> bool {
        self.record.valid_from.get(handle).is_some_and(|first| number >= *first)
    }
}
