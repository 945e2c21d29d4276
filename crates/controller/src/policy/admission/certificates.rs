//! The authority that charon trusts, and the certificates that it is to refuse.
//!
//! Only an enrolled identity gets an address, so no list is needed to keep the others out. But charon
//! waits 15 s for an address that never comes, and has few threads. So it gets a revocation list of
//! those that were last withdrawn, or last called.

use super::{Context, Request};
use crate::enrolment::authority::Authority;
use crate::policy::branch_table::BranchTable;

/// A VICI value holds 64 KiB, and an entry has up to 28 bytes.
const MAX_REFUSED: usize = 2000;

pub struct Certificates {
    authority: Option<Authority>,
    /// Identities in lower case, the latest last.
    refused: Vec<String>,
    list_number: u64,
}

impl Certificates {
    /// `refused` is what an earlier controller had listed.
    pub fn new(refused: Vec<String>) -> Self {
        Self { authority: None, refused, list_number: 0 }
    }

    pub fn are_in_use(&self) -> bool {
        self.authority.is_some()
    }

    pub fn refused(&self) -> &[String] {
        &self.refused
    }

    /// Refuses `more`, and takes back any identity that has been enrolled since it was refused.
    /// Says whether the list has changed.
    pub fn follow(&mut self, cx: &mut Context, table: &BranchTable, mut more: Vec<String>) -> bool {
        let authority = &table.enrolment().common.authority;
        let is_new = *authority != self.authority;
        self.authority.clone_from(authority);
        let Some(authority) = authority else { return false };
        if is_new {
            cx.act(Request::LoadAuthority(authority.clone()));
        }
        let before = self.refused.clone();
        more.truncate(MAX_REFUSED);
        self.refused.extend(more.into_iter().filter(|id| !before.contains(id)));
        self.refused.retain(|id| table.with_id(id).is_none());
        self.refused.drain(..self.refused.len().saturating_sub(MAX_REFUSED));
        if is_new || self.refused != before {
            // The time since boot, so that it also exceeds the number of an earlier controller's list.
            self.list_number = cx.now.0.max(self.list_number + 1);
            cx.act(Request::LoadRevocations {
                ids: self.refused.clone(),
                number: self.list_number,
            });
        }
        self.refused != before
    }
}
