//! The thread that reads the services' output FIFOs. It reads once from each FIFO in turn, so one
//! noisy service cannot starve the others.

use std::fs::File;
use std::io::Read;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::EventFd;
use vsup_model::journal::{Entry, Kind};

use super::lines::Lines;
use crate::logging::LogFile;
use crate::logging::logs::Logs;
use crate::store::locked;
use crate::sys::clock;

const INBOX: u64 = u64::MAX;
/// The size of the read buffer. It equals the capacity of a FIFO, so one read empties the FIFO.
const READ_BYTES: usize = 64 << 10;

/// How long a service must be silent before its unfinished line (one with no newline yet) is logged
/// anyway. Such a line may say why the service hangs.
const OPEN_LINE_MILLIS: u16 = 1000;

pub enum Request {
    Capture(File, LogFile),
    BeginRun(LogFile),
    Record(Entry, Option<LogFile>, tokio::sync::oneshot::Sender<Vec<String>>),
    Subscribe(Subscription),
    Pause(SyncSender<()>),
    Resume,
}

pub struct Subscription {
    pub log: LogFile,
    pub is_wanted: fn(&str) -> bool,
    pub lines: tokio::sync::mpsc::Sender<String>,
}

pub struct Inbox {
    pub queue: Mutex<Vec<Request>>,
    pub wake: EventFd,
}

pub struct Reader {
    inbox: Arc<Inbox>,
    epoll: Epoll,
    logs: Logs,
    journal: LogFile,
    sources: Vec<Source>,
    subscription: Option<Subscription>,
    paused: bool,
    read: Vec<u8>,
    stamped: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Take {
    NewOutput,
    /// Reads nothing new from the FIFO, and logs only the buffered line that has no newline yet.
    OpenLine,
    All,
}

struct Source {
    fifo: File,
    log: LogFile,
    lines: Lines,
    /// When this FIFO was last read.
    read_at: Instant,
}

impl Reader {
    pub fn new(inbox: Arc<Inbox>, logs: Logs, journal: LogFile) -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&inbox.wake, EpollEvent::new(EpollFlags::EPOLLIN, INBOX))?;
        Ok(Self {
            inbox,
            epoll,
            logs,
            journal,
            sources: Vec::new(),
            subscription: None,
            paused: false,
            read: Vec::new(),
            stamped: Vec::new(),
        })
    }

    pub fn serve(mut self, interval: Duration) {
        let mut events = [EpollEvent::empty(); 32];
        loop {
            if self.paused {
                let inbox = std::os::fd::AsFd::as_fd(&self.inbox.wake);
                let _ = nix::poll::poll(
                    &mut [PollFd::new(inbox, PollFlags::POLLIN)],
                    PollTimeout::NONE,
                );
                self.answer();
                continue;
            }
            let timeout = self.end_open_lines();
            let count = self.epoll.wait(&mut events, timeout).unwrap_or_default();
            for event in events.iter().take(count) {
                // Handle requests before reading, so that a failed run's last lines are not
                // attributed to the next run.
                if event.data() == INBOX || !locked(&self.inbox.queue).is_empty() {
                    self.answer();
                }
                if event.data() != INBOX && !self.paused {
                    self.forward(event.data() as usize, Take::NewOutput);
                }
            }
            std::thread::sleep(interval);
        }
    }

    /// Logs the unterminated lines that have waited long enough. Returns the poll timeout for the
    /// next check.
    fn end_open_lines(&mut self) -> PollTimeout {
        let mut timeout = PollTimeout::NONE;
        for at in 0..self.sources.len() {
            let source = &self.sources[at];
            if !source.lines.has_open_line() {
                continue;
            }
            if source.read_at.elapsed().as_millis() >= OPEN_LINE_MILLIS.into() {
                self.forward(at, Take::OpenLine);
            } else {
                timeout = OPEN_LINE_MILLIS.into();
            }
        }
        timeout
    }

    fn answer(&mut self) {
        let _ = self.inbox.wake.read();
        let requests = std::mem::take(&mut *locked(&self.inbox.queue));
        for request in requests {
            match request {
                Request::Capture(fifo, log) => {
                    let at = self.sources.len();
                    let event = EpollEvent::new(EpollFlags::EPOLLIN, at as u64);
                    if let Err(error) = self.epoll.add(&fifo, event) {
                        tracing::warn!("cannot capture {}: {error}", log.display());
                    }
                    self.sources.push(Source {
                        fifo,
                        log,
                        lines: Lines::default(),
                        read_at: Instant::now(),
                    });
                }
                Request::BeginRun(log) => drop(self.take_tail(&log)),
                Request::Record(entry, log, lines) => _ = lines.send(self.record(entry, log)),
                Request::Subscribe(subscription) => self.subscription = Some(subscription),
                Request::Pause(done) => {
                    for source in 0..self.sources.len() {
                        self.forward(source, Take::All);
                    }
                    self.paused = true;
                    let _ = done.send(());
                }
                Request::Resume => self.paused = false,
            }
        }
    }

    fn take_tail(&mut self, log: &LogFile) -> Vec<String> {
        let Some(at) = self.sources.iter().rposition(|source| source.log == *log) else {
            return Vec::new();
        };
        self.forward(at, Take::OpenLine);
        self.sources.get_mut(at).map(|source| source.lines.take_tail()).unwrap_or_default()
    }

    fn record(&mut self, mut entry: Entry, log: Option<LogFile>) -> Vec<String> {
        if entry.kind == Kind::Failure
            && let Some(log) = log
        {
            if entry.invocation.is_none() {
                entry.last_lines = self.take_tail(&log);
            }
            self.logs.note_failure(log);
        }
        if let Ok(mut line) = serde_json::to_vec(&entry) {
            line.push(b'\n');
            self.logs.append(&self.journal, &line);
            // Write the entry to disk at once, unless it is of a kind that a crash loop repeats at
            // every restart. Those may be delayed to reduce disk wear.
            if !matches!(entry.kind, Kind::Failure | Kind::Guard | Kind::Tunnel) {
                self.logs.write_through(&self.journal);
            }
        }
        entry.last_lines
    }

    fn forward(&mut self, source: usize, take: Take) {
        let Some(source) = self.sources.get_mut(source) else { return };
        self.read.resize(READ_BYTES, 0);
        let count = match take {
            Take::NewOutput | Take::All => source.fifo.read(&mut self.read).unwrap_or_default(),
            Take::OpenLine => 0,
        };
        source.read_at = Instant::now();
        let stamp = format!("{} ", clock::wall());
        self.stamped.clear();
        source.lines.feed(&self.read[..count], stamp.as_bytes(), &mut self.stamped);
        if take != Take::NewOutput {
            source.lines.finish(stamp.as_bytes(), &mut self.stamped);
        }
        if let Some(subscription) = &self.subscription
            && subscription.log == source.log
        {
            let text = String::from_utf8_lossy(&self.stamped);
            let lines = text.lines().filter_map(|line| line.strip_prefix(&stamp));
            for line in lines.filter(|line| (subscription.is_wanted)(line)) {
                let _ = subscription.lines.try_send(line.to_owned());
            }
        }
        if !self.stamped.is_empty() {
            self.logs.wait_for_room(&source.log);
            self.logs.append(&source.log, &self.stamped);
        }
    }
}
