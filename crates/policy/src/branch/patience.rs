//! Decides whether a failed drill or check-in is tried again, so that a brief fault does not raise
//! an alarm.

use std::time::Duration;

use vsup_model::route::{NO_ANSWER, Step, StepError};
use vsup_model::time::Moment;

const PAUSE: Duration = Duration::from_secs(2);
/// How long after its first failure a drill or check-in may still be retried. This is longer than a
/// controller's reload, and lets a slow failure be retried once.
const LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patience {
    first_failure: Option<Moment>,
}

impl Patience {
    /// When to retry after this failure. `None` means that the failure is final.
    pub fn retry_at(&mut self, now: Moment, failure: &StepError) -> Option<Moment> {
        let first_failure = *self.first_failure.get_or_insert(now);
        // Do not retry a failure before the IKE step, because such a fault is on the box itself. Do
        // not retry if no controller answered either, because every route has already been tried.
        let may_pass = failure.step >= Step::Ike && !failure.cause.contains(NO_ANSWER);
        (may_pass && now < first_failure + LIMIT).then_some(now + PAUSE)
    }
}
