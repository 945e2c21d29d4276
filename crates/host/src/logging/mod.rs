//! Logging: vsup's own log, the journal of events, and the captured output of services.

pub mod diagnostics;
pub mod logs;
pub mod output;
pub mod rotation;
pub mod staging;
pub mod warnings;

/// The path of a log's current file.
pub type LogFile = std::sync::Arc<std::path::Path>;
