//! Spawns, reaps and kills child processes and their descendants.

pub mod accounts;
mod cgroup;
mod child;
pub mod env_file;
pub mod helper;
mod launch;
pub mod notify;
mod own;
mod reaper;
mod reserve;
mod tree;

pub use cgroup::Cgroups;
pub use child::{Child, Identity};
pub use launch::{Launch, PATH, find_program};
pub use own::{SignalRequest, Signals, installed_path, protect_from_oom_killer, re_execute};
pub use reaper::Reaper;
pub use tree::Tree;
