//! The times of recent service failures, which count towards entering maintenance mode.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::config::MAX_RESTARTS;
use vsup_model::time::Moment;

use super::Context;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window(VecDeque<Moment>);

impl Window {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn count_within(&self, now: Moment, width: Duration) -> usize {
        self.0.iter().filter(|failure| now.since(**failure) < width).count()
    }

    pub fn add(&mut self, cx: &mut Context, width: Duration) {
        self.slide(cx, width);
        if self.0.len() == MAX_RESTARTS {
            self.0.pop_front();
        }
        self.0.push_back(cx.now);
    }

    /// Drops the failures that are at least `width` old.
    pub fn slide(&mut self, cx: &mut Context, width: Duration) {
        while self.0.front().is_some_and(|oldest| cx.reached(*oldest + width)) {
            self.0.pop_front();
        }
    }
}
