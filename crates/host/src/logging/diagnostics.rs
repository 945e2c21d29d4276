//! Where `tracing` goes: to standard error and a log file, without ever blocking on either.

use std::fmt::{self, Write as _};
use std::io::Write;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::{Event, Level, Metadata, Subscriber, field, span};

use super::logs::{LogFile, Logs};
use crate::model::text::printable;
use crate::sys::clock;

const QUEUED_LINES: usize = 256;

enum Message {
    Line(String),
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct Diagnostics {
    stderr: SyncSender<Message>,
    logs: Logs,
    file: LogFile,
}

impl Diagnostics {
    pub fn install(logs: Logs, file: LogFile) -> anyhow::Result<Self> {
        let (stderr, messages) = mpsc::sync_channel(QUEUED_LINES);
        crate::sys::spawn_thread("stderr", move || {
            for message in messages {
                match message {
                    Message::Line(line) => _ = std::io::stderr().write_all(line.as_bytes()),
                    Message::Flush(done) => _ = done.send(()),
                }
            }
        })?;
        let diagnostics = Self { stderr, logs, file };
        tracing::subscriber::set_global_default(diagnostics.clone())?;
        Ok(diagnostics)
    }

    pub fn flush(&self, limit: Duration) {
        self.logs.flush(limit);
        let (done, flushed) = mpsc::sync_channel(1);
        if self.stderr.try_send(Message::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(limit);
        }
    }
}

impl Subscriber for Diagnostics {
    /// Libraries log URLs, which may hold secrets.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event()
            && *metadata.level() <= Level::INFO
            && metadata.target().starts_with("vsup")
    }

    fn event(&self, event: &Event) {
        let mut text = String::new();
        event.record(&mut |_: &field::Field, value: &dyn fmt::Debug| _ = write!(text, "{value:?}"));
        let level = event.metadata().level();
        let line = format!("{} {level} {}\n", clock::wall(), printable(&text));
        self.logs.append(&self.file, line.as_bytes());
        let _ = self.stderr.try_send(Message::Line(line));
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
