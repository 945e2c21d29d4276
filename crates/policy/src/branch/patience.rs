//! A drill or a check-in that fails is tried again before anyone is paged.

use std::time::Duration;

use vsup_model::route::{NO_ANSWER, Step, StepError};
use vsup_model::time::Moment;

const PAUSE: Duration = Duration::from_secs(2);
/// How long after the first failure another try may be granted. The limit outlasts a controller's
/// reload, and gives a slow failure one more try.
const LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Patience {
    first_failure: Option<Moment>,
}

impl Patience {
    /// When to try again after this failure. `None` means that the failure stands.
    pub fn retry_at(&mut self, now: Moment, failure: &StepError) -> Option<Moment> {
        let first_failure = *self.first_failure.get_or_insert(now);
        // Two failures are not worth a retry: a step before IKE, which is the box's own, and
        // silence, since a silent controller has had a whole round of calls.
        let may_pass = failure.step >= Step::Ike && !failure.cause.contains(NO_ANSWER);
        (may_pass && now < first_failure + LIMIT).then_some(now + PAUSE)
    }
}
