//! Tells whether an operator is at work on the box, so that it is not booted on or rebooted under them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use vsup_host::ipc::client;
use vsup_model::status::Status;
use vsup_rescue::login;

use crate::branch::protocol::Request;

/// How long a forgotten login can hold the box up.
const LONGEST: Duration = Duration::from_secs(12 * 3600);
/// How long a login counts after its end, for the controller to get its report and its recording.
const GRACE: Duration = Duration::from_secs(3);
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
pub const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Attendance {
    run_dir: PathBuf,
    began: Instant,
    last_seen: Option<Instant>,
}

impl Attendance {
    pub fn at(run_dir: &Path) -> Self {
        Self { run_dir: run_dir.into(), began: Instant::now(), last_seen: None }
    }

    /// Whether someone is logged in, or has set a hold with `vsup maintenance hold`.
    pub fn is_attended(&mut self) -> bool {
        let status = || client::ask::<Status>(&self.run_dir, &Request::Status, STATUS_TIMEOUT);
        if login::is_anyone_in(&self.run_dir)
            || status().is_ok_and(|status| status.countdowns.hold.is_some())
        {
            self.last_seen = Some(Instant::now());
        }
        self.began.elapsed() < LONGEST && self.last_seen.is_some_and(|seen| seen.elapsed() < GRACE)
    }

    pub fn wait_until_over(mut self) {
        while self.is_attended() {
            std::thread::sleep(LOOK_EVERY);
        }
    }
}
