//! What a daemon needs of its host: processes, durable files, logs, a control socket, a terminal.

pub mod cli;
pub mod ipc;
pub mod logging;
pub mod process;
pub mod store;
pub mod sys;
