//! Stops a run of a service. Every step has a time limit, and SIGKILL ends whatever remains.

use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::time::{Instant, sleep_until};
use vsup_model::config::command::Command;
use vsup_model::config::service::Kill;
use vsup_model::notice::{MAX_EXTENSION, Notice};

use super::record::Stage;
use super::watcher::Watcher;
use super::{Ending, Run, record};

/// The minimum time that a stop hook gets. A `stop.timeout` of zero means an immediate SIGKILL, but
/// `post_stop` must still be able to run.
const SHORTEST_HOOK: Duration = Duration::from_secs(1);

impl Run {
    pub(super) async fn shut_down(&mut self, ending: &Ending) {
        let service = self.service.clone();
        let spec = self.spec.clone();
        let stop = &spec.stop;
        let whole_tree = spec.stop.kill == Kill::All;
        // Prepare the user, environment and other launch settings that the stop hooks need. A run
        // taken over from an earlier vsup may be stopped before it has prepared them.
        if self.stage.is_some() && self.launch.is_none() {
            let _ = self.prepare().await;
        }
        let mut killer = self.tree.killer(self.main.as_ref().map(|main| main.pid()));
        let mut deadline = Instant::now();
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        let was_up = match self.stage {
            _ if self.main.is_some() => true,
            Some(Stage::Ready { .. }) => true,
            Some(Stage::Stopping) => whole_tree && !self.tree.members().is_empty(),
            Some(Stage::Preparing | Stage::Starting | Stage::Answered) | None => false,
        };
        let alive = self.main.as_mut().is_some_and(|main| main.is_running());
        // Skip the graceful stop if the service crashed. Its remaining processes are killed at
        // once, because the restart needs their ports.
        if was_up && (alive || matches!(ending, Ending::Stopped)) {
            deadline += stop.timeout.0;
            self.record(Stage::Stopping);
            self.run_hook("stop.command", &stop.command, left(deadline)).await;
            if whole_tree {
                let main =
                    self.main.as_mut().and_then(|main| main.is_running().then(|| main.pid()));
                killer.signal_all(main, stop.signal.0);
            } else if let Some(main) = &mut self.main {
                main.signal(stop.signal.0);
                main.signal(Signal::SIGCONT);
            }
        }
        if alive && !self.await_main(&mut deadline).await {
            tracing::warn!("{} did not stop within its timeout, and was killed", service.name);
        }
        self.main = None;
        if whole_tree {
            killer.empty_by(deadline).await;
        }
        if spec.post_stop.is_some() {
            self.run_hook("post_stop", &spec.post_stop, stop.timeout.0.max(SHORTEST_HOOK)).await;
            if whole_tree {
                killer.empty_by(Instant::now()).await;
            }
        }
        record::remove(&self.shared, &service.name);
    }

    /// Waits for the main process, and returns whether it exited by `deadline`. The daemon may
    /// extend `deadline` through sd_notify.
    async fn await_main(&mut self, deadline: &mut Instant) -> bool {
        let watcher = Watcher::new(self);
        let latest = *deadline + MAX_EXTENSION;
        let Some(main) = &mut self.main else { return true };
        loop {
            let said = async {
                let Some(listener) = &self.notify else { return std::future::pending().await };
                listener.next(|sender| watcher.trusts(sender)).await
            };
            let notices = tokio::select! {
                biased;
                _ = main.wait() => return true,
                () = sleep_until(*deadline) => break,
                notices = said => notices,
            };
            for notice in notices {
                if let Notice::Extend(by) = notice {
                    *deadline = (Instant::now() + by).clamp(*deadline, latest);
                }
            }
        }
        main.kill().await;
        false
    }

    async fn run_hook(&self, hook: &str, command: &Option<Command>, limit: Duration) {
        let Some(command) = command else { return };
        let Some(launch) = Watcher::new(self).launch() else { return };
        if let Err(error) = launch.succeed(&self.shared.reaper, command, limit).await {
            tracing::warn!("{hook} of {} failed: {error:#}", self.service.name);
        }
    }
}
