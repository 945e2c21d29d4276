//! How many new events, check-ins and logins each branch may send.

use std::collections::HashMap;
use std::time::Duration;

use vsup_model::time::Moment;

use crate::enrolment::{Branch, BranchId};

const BURST: Duration = Duration::from_secs(120);
/// The burst for logins: about 120 with a key, each of which is charged at its start and its end.
const BURST_OF_LOGINS: Duration = Duration::from_secs(3600);
/// The cost of an audit entry for a login with a key. It is high so that a stolen box needs weeks
/// to push other entries out of the audit log.
const COST_OF_A_LOGIN: Duration = Duration::from_secs(15);
const COST: Duration = Duration::from_secs(1);
/// What one event from a hub costs against its rate limit. The cost is low because a hub relays
/// events for many branches, and already limits the rate of each.
const COST_TO_A_HUB: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Sent {
    Event,
    CheckIn,
    LoginWithKey,
    /// A login's report that has no news, or a piece of its recording.
    LoginDetail,
}

/// A rate limit for each branch. Each message has a cost in time, and the map holds the moment at
/// which a branch's costs will be paid off. A branch that owes `burst` or more is refused.
pub struct RateLimit {
    paid_off: HashMap<BranchId, Moment>,
    burst: Duration,
}

impl RateLimit {
    pub fn for_events() -> Self {
        Self { paid_off: HashMap::new(), burst: BURST }
    }

    pub fn for_logins() -> Self {
        Self { paid_off: HashMap::new(), burst: BURST_OF_LOGINS }
    }

    pub fn allows(&self, now: Moment, sender: &Branch) -> bool {
        self.paid_off.get(&sender.id).is_none_or(|paid| paid.since(now) < self.burst)
    }

    pub fn charge(&mut self, now: Moment, sender: &Branch, sent: Sent) {
        let paid = self.paid_off.entry(sender.id).or_default();
        *paid = now.max(*paid)
            + match sent {
                Sent::Event if sender.hub => COST_TO_A_HUB,
                Sent::Event => COST,
                Sent::CheckIn => COST / 4,
                Sent::LoginWithKey => COST_OF_A_LOGIN,
                Sent::LoginDetail => COST / 10,
            };
    }
}
