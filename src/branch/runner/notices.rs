//! Handles the messages, such as `READY=1` and `WATCHDOG=1`, that a service sends to vsup through
//! systemd's sd_notify protocol.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use vsup_host::process::notify::Listener;
use vsup_host::process::{Child, Identity};
use vsup_model::failure::{Exit, Failure};
use vsup_model::notice::{MAX_EXTENSION, Notice};
use vsup_policy::branch::ServiceEvent;

use super::Ending;
use super::record::Stage;
use super::watcher::Watcher;

/// The most queued sd_notify messages to read after the main process exits. A socket queues fewer
/// than this, so the limit only stops a sender that keeps adding more.
const MAX_WAITING: usize = 1024;

/// The times by which a supervised daemon must send its next watchdog message, or must have exited.
struct Deadlines {
    period: Option<Duration>,
    watchdog: Option<Instant>,
    /// After `STOPPING=1`: when the daemon sent it, and the deadline for the daemon's exit.
    exit: Option<(Instant, Instant)>,
}

impl Watcher {
    /// Handles sd_notify messages until the main process ends. Replaces `main` if the daemon sends
    /// a new `MAINPID=`.
    pub(super) async fn follow_notices(
        &self,
        listener: &Listener,
        main: &mut Child,
        stage: &Cell<Option<Stage>>,
    ) -> Result<Exit, Ending> {
        let mut due = Deadlines { period: self.spec.watchdog(), watchdog: None, exit: None };
        // The watchdog starts once the daemon is ready. Until then, start_timeout applies.
        let is_starting = || self.spec.notifies() && stage.get() == Some(Stage::Starting);
        if !is_starting() {
            due.feed_watchdog();
        }
        loop {
            let deadline = due.exit.map(|(_, at)| at).or(due.watchdog);
            let (exit, notices) = tokio::select! {
                biased;
                // A forking daemon sends its child's pid in `MAINPID=` just before it exits. Read
                // the queued messages, so that this exit is not taken for a crash.
                exit = main.wait() => (Some(exit), self.queued_notices(listener)),
                notices = listener.next(|sender| self.trusts(sender)) => (None, notices),
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                    let failure = match due.exit {
                        Some(_) => Failure::StuckStopping,
                        None => Failure::Watchdog,
                    };
                    return Err(Ending::Failed(failure));
                }
            };
            let pid_before = main.pid();
            for notice in notices {
                match &notice {
                    Notice::MainPid(pid) if *pid != main.pid() => {
                        self.switch_main(*pid, main, stage).await
                    }
                    Notice::Ready => {
                        self.answered.notify_one();
                        due.feed_watchdog();
                    }
                    Notice::Alive if due.watchdog.is_some() => due.feed_watchdog(),
                    Notice::WatchdogPeriod(period) => {
                        due.period = if period.is_zero() { None } else { Some(*period) };
                        if !is_starting() || due.watchdog.is_some() {
                            due.feed_watchdog();
                        }
                    }
                    Notice::WatchdogTrigger => return Err(Ending::Failed(Failure::Watchdog)),
                    Notice::Stopping => {
                        let now = Instant::now();
                        due.exit.get_or_insert((now, now + self.spec.stop.timeout.0));
                    }
                    Notice::Extend(by) => due.extend(*by),
                    Notice::MainPid(_) | Notice::Alive | Notice::Status(_) | Notice::Reloading => {}
                }
                if notice != Notice::Alive {
                    self.report(ServiceEvent::Notified(notice)).await;
                }
            }
            if let Some(exit) = exit
                && main.pid() == pid_before
            {
                return Ok(exit);
            }
        }
    }

    fn queued_notices(&self, listener: &Listener) -> Vec<Notice> {
        let messages = std::iter::from_fn(|| listener.receive(|sender| self.trusts(sender)).ok());
        messages.take(MAX_WAITING).flatten().collect()
    }

    /// Takes `pid` as the main process. vsup sends signals to the main process, so a pid from
    /// outside the service is ignored.
    async fn switch_main(&self, pid: i32, main: &mut Child, stage: &Cell<Option<Stage>>) {
        let Some(identity) = Identity::of(pid) else { return };
        if !self.tree.members().contains(&pid) {
            return;
        }
        let Some(named) = Child::adopt(&self.shared.reaper, &identity) else { return };
        *main = named;
        self.main.set(Some(pid));
        if let Some(stage) = stage.get() {
            self.record(stage);
        }
        self.report(ServiceEvent::Spawned(pid)).await;
    }
}

impl Deadlines {
    fn feed_watchdog(&mut self) {
        self.watchdog = self.period.and_then(|period| Instant::now().checked_add(period));
    }

    fn extend(&mut self, by: Duration) {
        let asked = Instant::now() + by;
        self.watchdog = self.watchdog.map(|at| at.max(asked));
        self.exit = self.exit.map(|(since, at)| (since, at.max(asked.min(since + MAX_EXTENSION))));
    }
}
