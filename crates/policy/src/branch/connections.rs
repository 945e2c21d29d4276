//! Tracks the connections that are open through the tunnel, so that the tunnel is not closed while
//! an operator is logged in.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use vsup_model::time::Moment;

use super::{Action, Context};

/// The longest that one connection keeps the tunnel open.
const LONGEST: Duration = Duration::from_secs(12 * 3600);
/// How long a list of open connections is used before a new one is requested.
const FRESH: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Connections {
    asked: bool,
    listed_at: Option<Moment>,
    /// Each open connection, with the time that it was first seen.
    open: BTreeMap<u64, Moment>,
}

impl Connections {
    pub fn listed(&mut self, now: Moment, open: Vec<u64>) {
        if std::mem::take(&mut self.asked) {
            let since = |id| (id, self.open.get(&id).copied().unwrap_or(now));
            self.open = open.into_iter().map(since).collect();
            self.listed_at = Some(now);
        }
    }

    /// Whether the tunnel must stay open for a connection to `address`. Returns true until an
    /// up-to-date list of connections shows otherwise.
    pub fn protect(&mut self, cx: &mut Context, address: IpAddr) -> bool {
        if self.listed_at.is_some_and(|at| !cx.reached(at + FRESH)) {
            return self.until().is_some_and(|end| !cx.reached(end));
        }
        if !std::mem::replace(&mut self.asked, true) {
            cx.act(Action::ListConnections(address));
        }
        true
    }

    pub fn until(&self) -> Option<Moment> {
        self.open.values().max().map(|since| *since + LONGEST)
    }
}
