//! Adds entries to the journal in their order. A unit's failure first waits for its last lines.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep_until, timeout};

use super::Shared;
use crate::model::journal::Entry;
use crate::systemd::journal;

/// journald reads a unit's last output meanwhile, and the rescue has the processor.
const DELAY: Duration = Duration::from_millis(250);
/// Counted from the failure, so that a crash loop builds up no backlog.
const LIMIT: Duration = Duration::from_secs(5);

pub struct Recorder {
    shared: Rc<Shared>,
    last: Option<JoinHandle<()>>,
}

impl Recorder {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, last: None }
    }

    pub fn record(&mut self, mut entry: Entry) {
        let earlier = self.last.take().filter(|task| !task.is_finished());
        if earlier.is_none() && entry.invocation.is_none() {
            return self.shared.output.record(entry);
        }
        let (shared, began) = (self.shared.clone(), Instant::now());
        self.last = Some(spawn_local(async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            if let Some(invocation) = entry.invocation.as_ref().filter(|_| began.elapsed() < LIMIT)
            {
                sleep_until(began + DELAY).await;
                let left = LIMIT.saturating_sub(began.elapsed());
                entry.last_lines = journal::last_lines(&shared.reaper, invocation, left).await;
            }
            shared.output.record(entry);
        }));
    }

    pub async fn flush(&mut self) {
        if let Some(last) = self.last.take() {
            let _ = timeout(LIMIT, last).await;
        }
    }
}
