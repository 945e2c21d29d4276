//! The supervisor's clock: time since boot, plus the powered-on time of earlier boots.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::time::{Moment, Now};
use crate::sys::clock;

pub struct Clock {
    boot_id: String,
    at_boot: Moment,
}

/// Stored beside any [`Moment`], so that a later vsup can go on from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    boot_id: String,
    at_boot: Moment,
    now: Moment,
}

impl Reading {
    pub fn is_of_this_boot(&self) -> bool {
        self.boot_id == clock::boot_id()
    }
}

impl Clock {
    /// After a reboot, time goes on from the last reading: being powered off counts as zero.
    pub fn resume(last: Option<&Reading>) -> Self {
        let at_boot = last.map(|last| if last.is_of_this_boot() { last.at_boot } else { last.now });
        Self { boot_id: clock::boot_id(), at_boot: at_boot.unwrap_or_default() }
    }

    pub fn now(&self) -> Now {
        Now { at: self.moment(clock::since_boot()), wall: clock::wall() }
    }

    pub fn moment(&self, since_boot: Duration) -> Moment {
        self.at_boot + since_boot
    }

    pub fn since_boot(&self, moment: Moment) -> Duration {
        moment.since(self.at_boot)
    }

    pub fn reading(&self) -> Reading {
        Reading { boot_id: self.boot_id.clone(), at_boot: self.at_boot, now: self.now().at }
    }
}
