//! Limits how often a change in the network, such as a new link, may make services and the tunnel
//! retry at once instead of waiting out their backoff.

use std::collections::VecDeque;
use std::time::Duration;

use vsup_model::time::Moment;

use crate::context::Context;

const PER_MINUTE: usize = 5;

#[derive(Debug, Default)]
pub struct RetryLimiter {
    granted: VecDeque<Moment>,
    pending: bool,
}

impl RetryLimiter {
    pub fn ask(&mut self) {
        self.pending = true;
    }

    /// Whether a network change that was noted with `ask` may now end the backoffs. A change beyond
    /// the limit per minute is delayed, not dropped, because it may be the one that fixes the
    /// network.
    pub fn take<A>(&mut self, cx: &mut Context<A>) -> bool {
        if !self.pending {
            return false;
        }
        if self.granted.len() == PER_MINUTE {
            let oldest = self.granted.front().copied().unwrap_or_default();
            if !cx.reached(oldest + Duration::from_secs(60)) {
                return false;
            }
            self.granted.pop_front();
        }
        self.granted.push_back(cx.now);
        self.pending = false;
        true
    }
}
