//! The shared connection: what charon uses for a branch whose own connection is not loaded.
//!
//! If charon can get DHCP leases, the branch gets its tunnel on the shared connection. Otherwise
//! the branch only authenticates there.
//!
//! charon does not report which key opened a tunnel, but does report the connection's name. The
//! name therefore holds a number, which goes up whenever a key is withdrawn. For each key, the
//! controller records the first number under which no other key could authenticate that branch.
//!
//! Certificates use a second shared connection. Its name needs no number, since a certificate's
//! identity never has two keys.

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
    /// The shared connections loaded in charon: each one's name, its kind of authentication, and
    /// whether it uses DHCP leases.
    loaded: Vec<(String, Auth, bool)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SharedConnectionRecord {
    number: u64,
    /// For each key's handle, the first connection number under which only that key could
    /// authenticate its branch.
    valid_from: BTreeMap<Arc<str>, u64>,
    /// The identities on charon's revocation list.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) refused: Vec<String>,
}

pub fn is_shared(connection: &str) -> bool {
    connection == FOR_CERTIFICATES || number_of(connection).is_some()
}

/// Parses the number out of the name of a shared connection for pre-shared keys. Returns `None` for
/// the name of any other connection.
pub fn number_of(connection: &str) -> Option<u64> {
    connection.strip_prefix(PREFIX)?.parse().ok()
}

impl SharedConnection {
    /// Resumes from the record that an earlier session stored. `loaded` names the connections that
    /// charon has now. If the record was lost, nothing shows which key opened a tunnel on a shared
    /// connection, so every such tunnel has to be opened anew.
    pub fn attach(keys: &Keys, mut record: SharedConnectionRecord, loaded: &[String]) -> Self {
        record.number =
            loaded.iter().filter_map(|name| number_of(name)).fold(record.number, u64::max);
        record.valid_from.retain(|handle, _| keys.covers(handle));
        // Move on to a new connection number, as after a withdrawal of a key. The stored record may
        // lack a withdrawal, if writing the record failed.
        record.number += 1;
        let mut shared = Self { record, loaded: Vec::new() };
        shared.follow(&[], keys.handles());
        shared
    }

    /// Records withdrawn and new keys. The withdrawn keys must already be unloaded from charon.
    pub fn follow<'a>(&mut self, withdrawn: &[String], new: impl Iterator<Item = &'a str>) {
        let SharedConnectionRecord { number, valid_from, .. } = &mut self.record;
        *number += u64::from(!withdrawn.is_empty());
        for handle in withdrawn {
            valid_from.remove(handle.as_str());
        }
        for handle in new {
            valid_from.entry(handle.into()).or_insert(*number);
        }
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
        for (name, auth, leases) in
            self.loaded.iter().filter(|connection| !before.contains(connection)).cloned()
        {
            cx.act(Request::LoadShared { name, auth, leases });
        }
        for (name, ..) in before.into_iter().filter(|(name, ..)| !self.has_loaded(name)) {
            cx.act(Request::UnloadConnection(name));
        }
    }

    pub fn has_loaded(&self, name: &str) -> bool {
        self.loaded.iter().any(|(loaded, ..)| loaded == name)
    }

    /// Whether a tunnel on the shared connection with this `number` can only have been
    /// authenticated by the key `handle`.
    pub fn vouches_for(&self, number: u64, handle: &str) -> bool {
        self.record.valid_from.get(handle).is_some_and(|first| number >= *first)
    }
}
