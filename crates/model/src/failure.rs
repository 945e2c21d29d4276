//! How processes end, and why services fail.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exit {
    #[error("exit {0}")]
    Code(i32),
    #[error("signal {0}")]
    Signal(i32),
    #[error("signal {0}, core dumped")]
    Dumped(i32),
    /// Only a parent learns the exit status, and vsup is not the parent of an adopted process.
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
    /// A shell's status for a child that was killed.
    #[error("exit 137, after the OOM killer took {0}")]
    ChildOutOfMemory(String),
    #[error("its watchdog ran out")]
    Watchdog,
    #[error("said STOPPING=1, and did not exit")]
    StuckStopping,
    /// An init script's unit stays active when its daemon dies.
    #[error("its last process has ended")]
    NoProcessLeft,
    /// In systemd's words, where no exit status tells it.
    #[error("{0}")]
    Unit(String),
}

impl Failure {
    /// Whether vsup has judged so by itself, about something that still runs.
    pub fn is_verdict(&self) -> bool {
        matches!(self, Self::StartTimeout | Self::Unhealthy(_) | Self::NoProcessLeft)
    }
}

/// What one probe found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    /// Alive, but saying that it cannot serve. A restart would not help.
    Degraded(String),
    Miss(String),
}
