//! The certificate authority that charon trusts, and the certificates that charon must refuse.
//!
//! Only an enrolled identity gets an address, so other identities get no tunnel even without a
//! revocation list. But each such caller holds one of charon's few threads for 15 s, waiting for an
//! address. To free those threads, charon gets a revocation list of the identities that were most
//! recently withdrawn, or that most recently called without being enrolled.

use super::{Context, Request};
use crate::enrolment::authority::Authority;
use crate::policy::branch_table::BranchTable;

/// The most identities on the revocation list. The list must fit in one VICI value of 64 KiB, and
/// an entry has up to 28 bytes.
const MAX_REFUSED: usize = 2000;

pub struct Certificates {
    authority: Option<Authority>,
    /// The identities on the revocation list, in lower case, with the most recently added last.
    refused: Vec<String>,
    list_number: u64,
}

impl Certificates {
    /// `refused` holds the identities that the previous controller process had on charon's
    /// revocation list.
    pub fn new(refused: Vec<String>) -> Self {
        Self { authority: None, refused, list_number: 0 }
    }

    pub fn are_in_use(&self) -> bool {
        self.authority.is_some()
    }

    pub fn refused(&self) -> &[String] {
        &self.refused
    }

    /// Adds the identities in `more` to the revocation list, and removes any identity that has
    /// since been enrolled. Returns whether the list has changed.
    pub fn follow(&mut self, cx: &mut Context, table: &BranchTable, mut more: Vec<String>) -> bool {
        let authority = &table.common().authority;
        let is_new = *authority != self.authority;
        self.authority.clone_from(authority);
        let Some(authority) = authority else { return false };
        if is_new {
            cx.act(Request::LoadAuthority(authority.clone()));
        }
        let before = self.refused.clone();
        more.truncate(MAX_REFUSED);
        self.refused.extend(more.into_iter().filter(|id| !before.contains(id)));
        self.refused.retain(|id| table.with_id(id).is_none() && !table.is_join_key(id));
        self.refused.drain(..self.refused.len().saturating_sub(MAX_REFUSED));
        if is_new || self.refused != before {
            // Number the revocation list by the time since boot, so that the number also exceeds
            // that of a list which an earlier controller process loaded.
            self.list_number = cx.now.0.max(self.list_number + 1);
            cx.act(Request::LoadRevocations {
                ids: self.refused.clone(),
                number: self.list_number,
            });
        }
        self.refused != before
    }
}
