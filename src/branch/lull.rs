//! A short pause in logging and bookkeeping while a service is being started. Their threads would
//! otherwise take the processors from it, for a quarter of the time that a restart takes.

use std::time::Duration;

use crate::model::journal::{Entry, Kind};
use crate::model::time::Moment;

const LENGTH: Duration = Duration::from_millis(3);

#[derive(Default)]
pub struct Lull {
    /// Further starts do not move it.
    pub until: Option<Moment>,
    unlogged: Vec<(Kind, String)>,
}

impl Lull {
    pub fn begin(&mut self, now: Moment) {
        self.until.get_or_insert(now + LENGTH);
    }

    pub fn hold(&mut self, entry: &Entry) {
        self.unlogged.push((entry.kind, entry.text.clone()));
    }

    /// Logs what was held back, and says whether there was any.
    pub fn end(&mut self) -> bool {
        self.until = None;
        for (kind, text) in &self.unlogged {
            match kind {
                Kind::Failure | Kind::Guard => tracing::warn!("{text}"),
                Kind::Mode | Kind::Tunnel | Kind::Alarm | Kind::Drill | Kind::Operator => {
                    tracing::info!("{text}");
                }
            }
        }
        !std::mem::take(&mut self.unlogged).is_empty()
    }
}
