//! Tracks which pre-shared keys are loaded in charon.
//!
//! charon compares each new key with every loaded key, so loading tens of thousands takes minutes.
//! The controller therefore loads keys between other work, and moves the key of a branch that calls
//! to the front of the queue.
//!
//! charon cannot list more than 26,000 keys. So while charon has exactly the right keys, the
//! controller stores their checksum in charon, for a restarted controller to compare.

use std::collections::{BTreeMap, HashSet};
use std::net::Ipv6Addr;

use vsup_model::text::fingerprint;

use super::{Action, Context, Request};
use crate::config::Auth;
use crate::enrolment::Branch;
use crate::policy::branch_table::{BranchTable, Change};

/// How many keys are loaded into charon in one go after the enrolment changes, and so before the
/// `enroll` command returns. Any further keys are loaded between other work.
pub const LOADED_AT_ONCE: usize = 256;

#[derive(Default)]
pub struct Keys {
    /// The [`handle`] of every key that is loaded in charon or waits in `backlog`.
    handles: HashSet<String>,
    /// The keys that are yet to be loaded, by identity in lower case.
    backlog: BTreeMap<String, Branch>,
    /// The checksum of the set of keys: the XOR of the fingerprints of all `handles`.
    sum: u64,
    has_checksum: bool,
    is_loading: bool,
}

/// The name under which a branch's key is loaded in charon. It is a hash of the key, the identity
/// and the management IP, so an entry in charon under any other name is outdated.
pub fn handle(branch: &Branch) -> String {
    let address = branch.management_ip.to_string();
    let all = [branch.key.reveal(), branch.identity.as_bytes(), address.as_bytes()].concat();
    format!("b{:016x}", fingerprint(all))
}

/// The branch's credentials, keeping only those that use a pre-shared key.
pub fn callers(branch: &Branch) -> impl Iterator<Item = Branch> + use<> {
    branch.all_credentials().filter(|caller| caller.auth() == Auth::Psk)
}

pub fn all_callers(table: &BranchTable) -> impl Iterator<Item = Branch> {
    table.with_pre_shared_keys().flat_map(|branch| callers(&branch))
}

impl Keys {
    /// Starts tracking the keys of a new or already running charon. Keeps charon's keys if its
    /// stored `checksum` matches the enrolled keys, and otherwise clears them and queues them all
    /// for loading. That is harmless, since established tunnels do not need the keys.
    pub fn attach(cx: &mut Context, table: &BranchTable, checksum: Option<Ipv6Addr>) -> Self {
        let callers = || all_callers(table);
        let mut keys =
            Self { handles: callers().map(|caller| handle(&caller)).collect(), ..Self::default() };
        keys.sum = keys.handles.iter().fold(0, |sum, handle| sum ^ fingerprint(handle));
        keys.has_checksum = checksum == Some(keys.checksum());
        if !keys.has_checksum {
            cx.act(Request::SetKeyChecksum(None));
            cx.act(Request::ClearKeys);
            keys.backlog =
                callers().map(|caller| (caller.identity.to_lowercase(), caller)).collect();
        }
        keys
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    pub fn handles(&self) -> impl Iterator<Item = &str> {
        self.handles.iter().map(String::as_str)
    }

    pub fn covers(&self, handle: &str) -> bool {
        self.handles.contains(handle)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Unloads the keys that are no longer enrolled, and queues the new ones. Returns the handles
    /// of both.
    pub fn apply(
        &mut self,
        cx: &mut Context,
        table: &BranchTable,
        changes: &[Change],
    ) -> (Vec<String>, Vec<String>) {
        let present = changes.iter().filter_map(|(id, _)| table.get(*id));
        let wanted: BTreeMap<_, _> = present
            .flat_map(|branch| callers(&branch))
            .map(|caller| (handle(&caller), caller))
            .collect();
        self.has_checksum = false;
        cx.act(Request::SetKeyChecksum(None));
        let mut outdated = Vec::new();
        let mut new = Vec::new();
        for branch in changes.iter().filter_map(|(_, before)| before.as_deref()).flat_map(callers) {
            let name = handle(&branch);
            if !wanted.contains_key(&name) && self.handles.remove(&name) {
                self.backlog.remove(&branch.identity.to_lowercase());
                cx.act(Request::UnloadKey(name.clone()));
                outdated.push(name);
            }
        }
        for (name, branch) in wanted {
            if self.handles.insert(name.clone()) {
                self.backlog.insert(branch.identity.to_lowercase(), branch);
                new.push(name);
            }
        }
        self.sum = outdated.iter().chain(&new).fold(self.sum, |sum, name| sum ^ fingerprint(name));
        (outdated, new)
    }

    /// Loads the key for `id` ahead of the backlog. `id` is not authenticated, but a false claim
    /// changes only the order in which keys are loaded.
    pub fn load_first(&mut self, cx: &mut Context, id: &str) {
        if let Some(branch) = self.backlog.remove(&id.to_lowercase()) {
            cx.act(Request::LoadKey(branch));
        }
        self.load(cx, 0);
    }

    pub fn load(&mut self, cx: &mut Context, most: usize) {
        for _ in 0..most {
            let Some((_, branch)) = self.backlog.pop_first() else { break };
            cx.act(Request::LoadKey(branch));
        }
        let left = self.backlog.len();
        if left == 0 && !self.has_checksum {
            self.has_checksum = true;
            cx.act(Request::SetKeyChecksum(Some(self.checksum())));
        }
        let was_loading = self.is_loading;
        self.is_loading = left > 0;
        if self.is_loading != was_loading {
            cx.act(Action::Info(match left {
                0 => format!("charon has all {} keys", self.count()),
                _ => format!("loading {left} more keys into charon"),
            }));
        }
    }

    /// Encodes the checksum of the keys as an IPv6 address in the discard prefix, so that it can be
    /// stored in charon as the address of an unused pool.
    fn checksum(&self) -> Ipv6Addr {
        Ipv6Addr::from_bits(0x100 << 112 | u128::from(self.sum))
    }
}
