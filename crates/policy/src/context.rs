//! The context that a state machine gets at each step. It gives the current time, and collects the
//! actions to perform and the time of the next wake-up.

use std::convert::Infallible;

use vsup_model::journal::{Entry, Kind};
use vsup_model::time::{Moment, Now, WallTime};

pub struct Context<'a, Action = Infallible> {
    pub now: Moment,
    pub wall: WallTime,
    pub rng: &'a mut fastrand::Rng,
    pub actions: Vec<Action>,
    pub deadline: Option<Moment>,
}

impl<'a, Action> Context<'a, Action> {
    pub fn new(now: Now, rng: &'a mut fastrand::Rng) -> Self {
        Self { now: now.at, wall: now.wall, rng, actions: Vec::new(), deadline: None }
    }

    /// Whether `moment` has passed. If not, schedules a wake-up for it. Every rule checks the time
    /// through this method, so no rule can wait without a wake-up.
    pub fn reached(&mut self, moment: Moment) -> bool {
        if moment > self.now {
            self.wake_at(moment);
        }
        moment <= self.now
    }

    pub fn wake_at(&mut self, moment: Moment) {
        self.deadline = Some(self.deadline.map_or(moment, |other| other.min(moment)));
    }

    /// Returns a new id for an alarm event. Ids are random, because a stored counter could repeat
    /// after a failed disk write.
    pub fn new_event_id(&mut self) -> String {
        format!("{:032x}", self.rng.u128(..))
    }

    pub fn act(&mut self, action: impl Into<Action>) {
        self.actions.push(action.into());
    }

    pub fn record(&mut self, kind: Kind, text: impl Into<String>)
    where
        Action: From<Entry>,
    {
        self.act(Entry::new(self.wall, kind, text));
    }
}
