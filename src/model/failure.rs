//! How processes end, and why services fail.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The kernel tells only a parent, and an adopted process has another one.
    Unknown,
}

impl Exit {
    pub fn from_wait_status(status: i32) -> Self {
        if libc::WIFSIGNALED(status) {
            Self::Signal(libc::WTERMSIG(status))
        } else {
            Self::Code(libc::WEXITSTATUS(status))
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Code(code) => write!(out, "exit {code}"),
            Self::Signal(signal) => write!(out, "signal {signal}"),
            Self::Unknown => out.write_str("exit status unknown"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    Exited(Exit),
    Spawn(String),
    Hook { hook: &'static str, cause: String },
    StartTimeout,
    Unhealthy(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Exited(exit) => exit.fmt(out),
            Self::Spawn(cause) => cause.fmt(out),
            Self::Hook { hook, cause } => write!(out, "{hook} failed: {cause}"),
            Self::StartTimeout => out.write_str("not ready within start_timeout"),
            Self::Unhealthy(cause) => write!(out, "health check failed: {cause}"),
        }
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
