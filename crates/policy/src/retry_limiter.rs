//! Limits how often a change in the network may cut backoff short.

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

    /// Whether backoff may be cut short now. A network change over the limit is delayed, not
    /// dropped, because it may be the one that matters.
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
