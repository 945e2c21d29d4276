//! Protects an operator who is logged in over the tunnel.

use std::net::IpAddr;
use std::time::Duration;

use super::Action;
use super::Context;
use crate::model::time::Moment;

const LONGEST: Duration = Duration::from_secs(12 * 3600);
/// How long a count may be relied on.
const FRESH: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Connections {
    asked: bool,
    counted: Option<(Moment, usize)>,
    protected_since: Option<Moment>,
}

impl Connections {
    pub fn counted(&mut self, now: Moment, open: usize) {
        if std::mem::take(&mut self.asked) {
            self.counted = Some((now, open));
            self.protected_since = (open > 0).then(|| self.protected_since.unwrap_or(now));
        }
    }

    /// Whether the tunnel at `address` must stay. It does until a fresh count says otherwise.
    pub fn protect(&mut self, cx: &mut Context, address: IpAddr) -> bool {
        if self.until().is_some_and(|end| cx.reached(end)) {
            return false;
        }
        if let Some((at, open)) = self.counted
            && !cx.reached(at + FRESH)
        {
            return open > 0;
        }
        if !std::mem::replace(&mut self.asked, true) {
            cx.act(Action::CountConnections(address));
        }
        true
    }

    pub fn until(&self) -> Option<Moment> {
        self.protected_since.map(|since| since + LONGEST)
    }
}
