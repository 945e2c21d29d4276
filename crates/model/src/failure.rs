//! How processes end, and why services fail.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exit {
    #[error("exit {0}")]
    Code(i32),
    #[error("signal {0}")]
    Signal(i32),
    #[error("signal {0}, core dumped")]
    Dumped(i32),
    /// The exit status is unknown. An earlier vsup started the process, so this vsup is not its
    /// parent, and only a parent can read the status.
    #[error("exit status unknown")]
    Unknown,
}

impl Exit {
    pub fn from_wait_status(status: i32) -> Self {
        if libc::WIFSIGNALED(status) && libc::WCOREDUMP(status) {
            Self::Dumped(libc::WTERMSIG(status))
        } else if libc::WIFSIGNALED(status) {
            Self::Signal(libc::WTERMSIG(status))
        } else {
            Self::Code(libc::WEXITSTATUS(status))
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Exited(Exit),
    #[error("{0}")]
    Spawn(String),
    #[error("{hook} failed: {cause}")]
    Hook { hook: &'static str, cause: String },
    #[error("not ready within start_timeout")]
    StartTimeout,
    #[error("health check failed: {0}")]
    Unhealthy(String),
    #[error("killed by the OOM killer")]
    OutOfMemory,
    /// The service exited with 137, as a shell does when its child is killed, after the OOM killer
    /// had killed the named process.
    #[error("exit 137, after the OOM killer took {0}")]
    ChildOutOfMemory(String),
    #[error("its watchdog ran out")]
    Watchdog,
    #[error("said STOPPING=1, and did not exit")]
    StuckStopping,
    /// All of a systemd unit's processes have ended, although systemd shows the unit as active.
    /// That happens when the daemon of an init script dies.
    #[error("its last process has ended")]
    NoProcessLeft,
    /// A unit's failure that no exit status explains, in systemd's own words.
    #[error("{0}")]
    Unit(String),
}

impl Failure {
    /// Whether vsup itself declared the failure, while the process or unit was still active.
    pub fn is_verdict(&self) -> bool {
        matches!(self, Self::StartTimeout | Self::Unhealthy(_) | Self::NoProcessLeft)
    }
}

/// The result of one run of a probe, such as a service's health check.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// The service answered, but said that it cannot serve requests. A restart would not help.
    Degraded(String),
    Miss(String),
}
