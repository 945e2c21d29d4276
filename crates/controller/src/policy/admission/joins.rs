//! The connections on which boxes ask to join: one for each join key, which many boxes use at once.

use std::collections::BTreeSet;

use super::{Context, IkeSa, Request};
use crate::policy::branch_table::BranchTable;

const PREFIX: &str = "join-";
/// Past this many join tunnels, each new one ends the oldest. A listed box needs its own only briefly.
const MAX_TUNNELS: usize = 10_000;

#[derive(Default)]
pub struct JoinConnections {
    /// The identities of the join keys whose connections are loaded in charon.
    loaded: BTreeSet<String>,
}

pub fn connection_name(identity: &str) -> String {
    format!("{PREFIX}{:016x}", vsup_model::text::fingerprint(identity))
}

pub fn is_for_joining(connection: &str) -> bool {
    connection.starts_with(PREFIX)
}

impl JoinConnections {
    /// Loads and unloads connections to match the join keys. Returns the identities that have ended.
    pub fn follow(&mut self, cx: &mut Context, table: &BranchTable) -> Vec<String> {
        let wanted = &table.common().join_keys;
        let ended: Vec<_> = self.loaded.difference(wanted).cloned().collect();
        for identity in &ended {
            cx.act(Request::UnloadConnection(connection_name(identity)));
        }
        for identity in wanted.difference(&self.loaded) {
            cx.act(Request::LoadJoinConnection(identity.clone()));
        }
        self.loaded.clone_from(wanted);
        ended
    }

    pub fn has_loaded(&self, connection: &str) -> bool {
        self.loaded.iter().any(|identity| connection_name(identity) == connection)
    }

    /// Records a join tunnel, or ends it if its key has been revoked.
    pub fn opened(&self, cx: &mut Context, table: &mut BranchTable, sa: &IkeSa) {
        if self.loaded.contains(&sa.remote_id) {
            table.joiner_came(sa);
            if let Some(oldest) = table.take_joiner_beyond(MAX_TUNNELS) {
                cx.act(Request::Terminate(oldest));
            }
            cx.act(super::Action::JoinerConnected);
        } else {
            cx.act(Request::Terminate(sa.number));
        }
    }
}
