//! A drill or a check-in that fails is tried again before anyone is paged.

use std::time::Duration;

use vsup_model::route::{NO_ANSWER, Step, StepError};
use vsup_model::time::Moment;

const PAUSE: Duration = Duration::from_secs(2);
/// From the first failure. It outlasts a controller's reload, and gives a slow failure one more try.
const LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patience {
    first_failure: Option<Moment>,
}

impl Patience {
    /// When to try again after this failure. With `None`, the failure stands.
    pub fn retry_at(&mut self, now: Moment, failure: &StepError) -> Option<Moment> {
        let first_failure = *self.first_failure.get_or_insert(now);
        // The steps before IKE are the box's own. A silent controller has had a whole round of calls.
        let may_pass = failure.step >= Step::Ike && !failure.cause.contains(NO_ANSWER);
        (may_pass && now < first_failure + LIMIT).then_some(now + PAUSE)
    }
}
