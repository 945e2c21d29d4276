//! Sends vsup's own `tracing` messages to standard error and a log file, without blocking on
//! either.

use std::fmt;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use vsup_model::text::printable;

use super::LogFile;
use super::logs::Logs;
use crate::sys::clock;

const QUEUED_LINES: usize = 256;
const LEVEL_VARIABLE: &str = "VSUP_LOG";

enum Message {
    Line(Vec<u8>),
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
                    Message::Line(line) => _ = std::io::stderr().write_all(&line),
                    Message::Flush(done) => _ = done.send(()),
                }
            }
        })?;
        let diagnostics = Self { stderr, logs, file };
        let level = wanted_level();
        // Log only events from vsup's own crates, because libraries log URLs, which may hold
        // secrets.
        let own_crates = Targets::new().with_target("vsup", level.unwrap_or(LevelFilter::INFO));
        let writer = diagnostics.clone();
        let lines = tracing_subscriber::fmt::layer()
            .event_format(OneLine)
            .with_writer(move || writer.clone());
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(own_crates).with(lines),
        )?;
        if level.is_none() {
            tracing::warn!(
                "{LEVEL_VARIABLE} is none of error, warn, info and debug, so info is used"
            );
        }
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

fn wanted_level() -> Option<LevelFilter> {
    match std::env::var(LEVEL_VARIABLE).unwrap_or_default().to_lowercase().as_str() {
        "error" => Some(LevelFilter::ERROR),
        "warn" => Some(LevelFilter::WARN),
        "info" | "" => Some(LevelFilter::INFO),
        "debug" => Some(LevelFilter::DEBUG),
        _ => None,
    }
}

/// Sends each log line to the log file and to standard error. The `tracing` subscriber passes one
/// whole line to each `write` call.
impl Write for Diagnostics {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.logs.append(&self.file, line);
        let _ = self.stderr.try_send(Message::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Formats an event as `TIME LEVEL span{fields}: message fields`, always on one line, so that
/// user-supplied text cannot forge a log line.
struct OneLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for OneLine {
    fn format_event(
        &self,
        context: &FmtContext<S, DefaultFields>,
        mut out: Writer,
        event: &Event,
    ) -> fmt::Result {
        let mut text = String::new();
        let mut writer = Writer::new(&mut text);
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(fields) = span.extensions().get::<FormattedFields<DefaultFields>>() {
                write!(writer, "{}{{{fields}}}: ", span.name())?;
            }
        }
        context.format_fields(writer, event)?;
        writeln!(out, "{} {} {}", clock::wall(), event.metadata().level(), printable(&text))
    }
}
