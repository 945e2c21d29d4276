//! How many new events and check-ins each branch may send.

use std::collections::HashMap;
use std::time::Duration;

use vsup_model::time::Moment;

use crate::enrolment::{Branch, BranchId};

const BURST: Duration = Duration::from_secs(120);
const COST: Duration = Duration::from_secs(1);
/// What one event from a hub costs against its rate limit. The cost is low because a hub relays
/// events for many branches, and already limits the rate of each.
const COST_TO_A_HUB: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Sent {
    Event,
    CheckIn,
}

/// A rate limit for each branch. Each message has a cost in time, and the map holds the moment at
/// which a branch's costs will be paid off. A branch that owes `BURST` or more is refused.
#[derive(Default)]
pub struct RateLimit(HashMap<BranchId, Moment>);

impl RateLimit {
    pub fn allows(&self, now: Moment, sender: &Branch) -> bool {
        self.0.get(&sender.id).is_none_or(|paid| paid.since(now) < BURST)
    }

    pub fn charge(&mut self, now: Moment, sender: &Branch, sent: Sent) {
        let paid = self.0.entry(sender.id).or_default();
        *paid = now.max(*paid)
            + match sent {
                Sent::Event if sender.hub => COST_TO_A_HUB,
                Sent::Event => COST,
                Sent::CheckIn => COST / 4,
            };
    }
}
