//! Logs: vsup's own, the journal, and what services print.

pub mod diagnostics;
pub mod logs;
pub mod output;
pub mod rotation;
pub mod staging;
pub mod warnings;

/// The path of a log's current file.
pub type LogFile = std::sync::Arc<std::path::Path>;
