//! What the rules get at each step: the time, and a place for their actions and next deadline.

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

    /// Whether `moment` has come. If not, it becomes a deadline. All rules check time this way, so
    /// none can wait for something without being woken for it.
    pub fn reached(&mut self, moment: Moment) -> bool {
        if moment > self.now {
            self.wake_at(moment);
        }
        moment <= self.now
    }

    pub fn wake_at(&mut self, moment: Moment) {
        self.deadline = Some(self.deadline.map_or(moment, |other| other.min(moment)));
    }

    /// The id is random, because a counter could repeat itself after a failed write.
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
