//! Tracks all the processes of one service (its tree), even those that fork, detach or clear their
//! environment.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getsid};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use vsup_model::config::service::Service;
use vsup_model::text::fingerprint;

use super::cgroup;
use super::cgroup::Cgroups;
use super::child::AFTER_SIGKILL;
use crate::sys::proc;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tree {
    Cgroup(PathBuf),
    /// The fallback without cgroups: the service's processes are marked with a unique soft
    /// `RLIMIT_LOCKS` value, so that vsup can tell which service an orphan belongs to. Every
    /// descendant inherits that limit, and Linux has not enforced it since 2.4.
    Marked(u64),
}

impl Tree {
    pub fn new(cgroups: Option<&Cgroups>, run_dir: &Path, service: &str) -> Self {
        let cgroup = cgroups.map(|cgroups| cgroups.path_of(service));
        match cgroup.filter(|cgroup| std::fs::create_dir_all(cgroup).is_ok()) {
            Some(cgroup) => Self::Cgroup(cgroup),
            None => Self::Marked(mark_of(run_dir, service)),
        }
    }

    /// Finds the services that still have processes started by an earlier vsup, and returns each
    /// such service with its process tree.
    pub fn left_over<'a>(
        cgroups: Option<&Cgroups>,
        run_dir: &Path,
        services: impl Iterator<Item = &'a Arc<Service>>,
    ) -> Vec<(&'a Arc<Service>, Self)> {
        let marks: HashSet<u64> = match cgroups {
            Some(_) => HashSet::new(),
            None => proc::all_pids().filter_map(proc::file_lock_limit).collect(),
        };
        let likely = |service: &str| match cgroups {
            Some(cgroups) => {
                Some(cgroups.path_of(service)).filter(|path| path.exists()).map(Self::Cgroup)
            }
            None => marks.get(&mark_of(run_dir, service)).copied().map(Self::Marked),
        };
        let trees = services.filter_map(|service| Some((service, likely(&service.name)?)));
        trees.filter(|(_, tree)| !tree.members().is_empty()).collect()
    }

    pub fn members(&self) -> Vec<i32> {
        let mut pids = match self {
            Self::Cgroup(path) if cgroup::is_empty(path) => Vec::new(),
            Self::Cgroup(path) => cgroup::members(path, 16),
            Self::Marked(mark) => proc::all_pids()
                .filter(|pid| proc::file_lock_limit(*pid) == Some(*mark))
                .filter(|pid| proc::stat(*pid).is_some_and(|stat| !stat.zombie))
                .collect(),
        };
        pids.retain(|pid| u32::try_from(*pid) != Ok(std::process::id()));
        pids
    }

    /// Returns a [`Killer`] for this tree. `main` is the pid of the service's main process, which
    /// must be running or have only just ended.
    pub fn killer(&self, main: Option<i32>) -> Killer {
        Killer { tree: self.clone(), sessions: main.into_iter().collect() }
    }
}

fn mark_of(run_dir: &Path, service: &str) -> u64 {
    let name = fingerprint(run_dir.join(service).as_os_str().as_encoded_bytes());
    // Make the mark large, but small enough for an rlimit value on this architecture.
    (name as usize >> 2 | 1 << (usize::BITS - 2)) as u64
}

/// Signals and kills all the processes of one service.
pub struct Killer {
    tree: Tree,
    /// The session ids of the service's processes. Without cgroups, vsup recognises a service's
    /// processes by their `RLIMIT_LOCKS` value, but `su` and `runuser` reset that limit. A process
    /// that they start is recognised by its session, or its parent's, instead.
    sessions: HashSet<i32>,
}

impl Killer {
    fn members(&mut self) -> Vec<i32> {
        let mut members = self.tree.members();
        if let Tree::Cgroup(_) = self.tree {
            return members;
        }
        let session = |pid| getsid(Some(Pid::from_raw(pid))).map_or(0, Pid::as_raw);
        members.extend(proc::all_pids().filter(|pid| self.sessions.contains(&session(*pid))));
        let mut found = HashSet::new();
        while let Some(pid) = members.pop() {
            // Never count vsup itself as a member, even if it was started from a service's shell.
            if u32::try_from(pid) != Ok(std::process::id()) && found.insert(pid) {
                members.extend(proc::children(pid));
            }
        }
        // Keep only the sessions that still have a member, because an empty session's id may be
        // reused.
        self.sessions = found
            .iter()
            .map(|pid| session(*pid))
            .filter(|id| ![0, session(0)].contains(id))
            .collect();
        found.into_iter().filter(|pid| proc::stat(*pid).is_some_and(|stat| !stat.zombie)).collect()
    }

    /// Signals the processes that the service has now, so none that it starts to clean up. `main`
    /// comes first, or it might see its children end, and exit before it has got the signal.
    pub fn signal_all(&mut self, main: Option<i32>, signal: Signal) {
        let others = self.members().into_iter().filter(|pid| Some(*pid) != main);
        for pid in main.into_iter().chain(others) {
            let _ = kill(Pid::from_raw(pid), signal);
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
    }

    /// Waits until `deadline` for the service's processes to exit, then kills those that remain.
    pub async fn empty_by(&mut self, deadline: Instant) {
        let give_up = deadline.max(Instant::now()) + AFTER_SIGKILL;
        let mut pause = Duration::from_millis(1);
        loop {
            let members = self.members();
            let now = Instant::now();
            if members.is_empty() {
                return;
            }
            if now >= give_up {
                return tracing::warn!("processes {members:?} outlive SIGKILL; going on");
            }
            if now >= deadline {
                for pid in members {
                    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(32));
        }
    }
}
