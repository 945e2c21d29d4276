//! Tells the controller of each rescue login, and sends it the login's recording as it grows.
//!
//! A login is kept in `STATE_DIR` until a controller has heard of its end. So a login is audited
//! even if no controller was running at the time, or the box has rebooted since.

use std::cell::RefCell;
use std::io::{Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use vsup_host::process::Identity;
use vsup_host::store::blocking::one_at_a_time;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_host::store::{atomic, if_present};
use vsup_host::sys::clock;
use vsup_model::config::dirs::Dirs;
use vsup_model::endpoint::HttpUrl;
use vsup_model::login_report::{
    LOGINS_PATH, LoginId, LoginReport, Piece, RECORDINGS_PATH, Received,
};

use super::recording::spool_file;
use crate::alarm::{Intake, Reception};
use crate::wan::rescue_namespace::RescueNamespace;

const FORMAT: Format = Format { kind: "login-reports", version: 1 };
/// The most logins that wait for a controller. Past that, the oldest that has ended is only in the journal.
const MAX_PENDING: usize = 200;
const POLL_EVERY: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const REPEAT_EVERY: Duration = Duration::from_secs(60);
/// How long after a login's end its shells may still write to the spool file.
const LAST_OUTPUT: Duration = Duration::from_millis(600);
/// The size of a piece. It is above that of the longest line, and even with every byte escaped it
/// is within the size limit of a request.
const PIECE_BYTES: u64 = 28 << 10;

/// The way to the controller's intake, while a tunnel is up.
#[derive(Clone)]
pub struct Uplink {
    pub url: HttpUrl,
    pub source: IpAddr,
    pub rescue: Option<Rc<RescueNamespace>>,
}

pub struct Reports {
    pending: RefCell<Vec<Pending>>,
    uplink: watch::Sender<Option<Uplink>>,
    changed: Notify,
    file: Sealed,
    writer: Writer,
    pub spool: PathBuf,
}

/// A login of which a controller has yet to hear all.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    report: LoginReport,
    sshd: Option<Identity>,
    boot_id: String,
    /// When the login started, as the time since that boot.
    started: Duration,
    /// Whether a part of the recording may still be unsent.
    is_recording: bool,
    #[serde(skip)]
    sent_bytes: u64,
    /// When a controller last took `report`. It is `None` again once the report has news.
    #[serde(skip)]
    told_at: Option<Duration>,
}

impl Pending {
    pub fn new(
        id: LoginId,
        from: IpAddr,
        key: Option<String>,
        sshd: Option<Identity>,
        started: Duration,
        is_recording: bool,
    ) -> Self {
        let report = LoginReport {
            id,
            from,
            key,
            started: clock::wall().minus(clock::since_boot().saturating_sub(started)),
            started_ms_ago: None,
            lasted_ms: 0,
            has_ended: false,
            recording_problem: None,
        };
        let boot_id = clock::boot_id();
        Self { report, sshd, boot_id, started, is_recording, sent_bytes: 0, told_at: None }
    }

    fn age(&self) -> Duration {
        clock::since_boot().saturating_sub(self.started)
    }

    fn note_problem(&mut self, problem: String) {
        if self.report.recording_problem.is_none() {
            self.report.recording_problem = Some(problem);
            self.told_at = None;
        }
    }

    fn end(&mut self) {
        self.report.has_ended = true;
        self.told_at = None;
    }

    /// Brings the report up to date. Returns whether the login was found to have ended.
    fn look(&mut self) -> bool {
        let is_this_boot = self.boot_id == clock::boot_id();
        self.report.started_ms_ago = is_this_boot.then(|| millis(self.age()));
        if !is_this_boot && std::mem::take(&mut self.is_recording) {
            self.note_problem("the box rebooted, so its end may be missing".into());
        }
        if self.report.has_ended {
            return false;
        }
        if self.sshd.as_ref().is_some_and(Identity::is_alive) {
            self.report.lasted_ms = millis(self.age());
            return false;
        }
        self.end();
        true
    }

    fn is_done(&self) -> bool {
        self.report.has_ended && self.told_at.is_some() && !self.is_recording
    }
}

impl Reports {
    pub fn start(dirs: &Dirs, writer: Writer) -> Rc<Self> {
        let file = Sealed::durable(FORMAT, &dirs.state.join("login-reports"));
        let reports = Rc::new(Self {
            pending: RefCell::new(file.read().ok().flatten().unwrap_or_default()),
            uplink: watch::Sender::new(None),
            changed: Notify::new(),
            file,
            writer,
            spool: dirs.run.join("recordings"),
        });
        tokio::task::spawn_local(reports.clone().run());
        reports
    }

    pub fn set_uplink(&self, uplink: Option<Uplink>) {
        self.uplink.send_if_modified(|known| {
            let essence = |uplink: &Option<Uplink>| {
                let Uplink { url, source, rescue } = uplink.as_ref()?;
                Some((url.clone(), *source, rescue.as_ref().map(Rc::as_ptr)))
            };
            let is_new = essence(known) != essence(&uplink);
            *known = uplink;
            is_new
        });
    }

    pub fn add(&self, login: Pending) {
        let mut pending = self.pending.borrow_mut();
        if pending.len() == MAX_PENDING {
            let oldest_ended = pending.iter().position(|login| login.report.has_ended);
            let dropped = pending.remove(oldest_ended.unwrap_or(0)).report.id;
            tracing::warn!("no controller will hear of the login {dropped}; too many are waiting");
            self.delete_spool_file(&dropped);
        }
        pending.push(login);
        drop(pending);
        self.save();
    }

    pub fn note_end(&self, id: &LoginId, lasted: Duration) {
        self.with(id, |login| {
            login.report.lasted_ms = millis(lasted);
            login.end();
        });
        self.save();
    }

    pub fn note_recording_problem(&self, id: &LoginId, problem: String) {
        self.with(id, |login| login.note_problem(problem));
        self.save();
    }

    /// Forgets all logins, when the box takes another branch's identity.
    pub fn forget(&self) {
        for login in self.pending.take() {
            self.delete_spool_file(&login.report.id);
            self.save();
        }
    }

    /// Stores how long each open login has lasted, before vsup exits.
    pub fn finish(&self) {
        if !self.pending.borrow().is_empty() {
            self.save();
        }
    }

    async fn run(self: Rc<Self>) {
        let mut uplinks = self.uplink.subscribe();
        loop {
            let uplink = uplinks.borrow_and_update().clone();
            let step = async {
                self.look();
                let has_open = self.pending.borrow().iter().any(|login| !login.report.has_ended);
                let is_idle = self.pending.borrow().is_empty() || (uplink.is_none() && !has_open);
                let went_well = match &uplink {
                    Some(uplink) => self.send_all(uplink).await,
                    None => false,
                };
                tokio::select! {
                    () = self.changed.notified() => {}
                    () = sleep(if went_well { POLL_EVERY } else { RETRY_AFTER }), if !is_idle => {}
                }
            };
            tokio::select! {
                () = step => {}
                _ = uplinks.changed() => {}
            }
        }
    }

    fn look(&self) {
        let mut pending = self.pending.borrow_mut();
        let count = pending.len();
        for done in pending.extract_if(.., |login| login.is_done()) {
            // A later shell of the login may have made the file again, after the controller refused it.
            self.delete_spool_file(&done.report.id);
        }
        let mut has_changed = pending.len() != count;
        for login in pending.iter_mut() {
            has_changed |= login.look();
        }
        drop(pending);
        if has_changed {
            self.save();
        }
    }

    /// Sends what is due of each login. Returns whether the controller took all of it.
    async fn send_all(&self, uplink: &Uplink) -> bool {
        let namespace = uplink.rescue.as_ref().map(|rescue| &rescue.namespace);
        let intake = Intake { url: &uplink.url, source: uplink.source, namespace };
        let ids: Vec<_> =
            self.pending.borrow().iter().map(|login| login.report.id.clone()).collect();
        for id in &ids {
            if let Err(error) = self.send_report(&intake, id).await {
                tracing::debug!("cannot report a login: {error:#}");
                return false;
            }
        }
        for id in &ids {
            if let Err(error) = self.send_recording(&intake, id).await {
                tracing::debug!("cannot send a recording: {error:#}");
                return false;
            }
        }
        true
    }

    async fn send_report(&self, intake: &Intake<'_>, id: &LoginId) -> Result<()> {
        let due = self.with(id, |login| {
            login.look();
            let is_stale = |told_at| told_at + REPEAT_EVERY <= clock::since_boot();
            let is_due = login.told_at.is_none_or(|at| !login.report.has_ended && is_stale(at));
            is_due.then(|| login.report.clone())
        });
        let Some(report) = due.flatten() else { return Ok(()) };
        // A controller that refuses the report will never take it, so count it as told too.
        intake.deliver(LOGINS_PATH, &report).await?;
        self.with(id, |login| {
            let has_no_news = login.report.has_ended == report.has_ended
                && login.report.recording_problem == report.recording_problem;
            login.told_at = has_no_news.then(clock::since_boot);
        });
        Ok(())
    }

    async fn send_recording(&self, intake: &Intake<'_>, id: &LoginId) -> Result<()> {
        let path = spool_file(&self.spool, id);
        let progress = |login: &mut Pending| {
            let quiet_from = Duration::from_millis(login.report.lasted_ms) + LAST_OUTPUT;
            let is_complete = login.report.has_ended && login.age() > quiet_from;
            login.is_recording.then_some((login.sent_bytes, is_complete))
        };
        while let Some((offset, is_complete)) = self.with(id, progress).flatten() {
            let file = path.clone();
            let lines =
                one_at_a_time(FORMAT.kind.into(), move || read_lines(&file, offset)).await?;
            let problem = match lines {
                None if offset > 0 => Some("its file on the box was deleted".into()),
                Some(lines) if !lines.is_empty() => {
                    let piece = Piece { id: id.clone(), offset, lines };
                    match intake.deliver(RECORDINGS_PATH, &piece).await? {
                        Reception::Refused(why) => {
                            Some(format!("the controller refused it: {why}"))
                        }
                        Reception::Taken(answer) => match serde_json::from_slice(&answer) {
                            Ok(Received { bytes }) if bytes != offset => {
                                self.with(id, |login| login.sent_bytes = bytes);
                                continue;
                            }
                            Ok(_) | Err(_) => Some("the controller does not keep it".into()),
                        },
                    }
                }
                _ if is_complete => None,
                _ => return Ok(()),
            };
            self.with(id, |login| {
                login.is_recording = false;
                if let Some(problem) = problem {
                    login.note_problem(problem);
                }
            });
            let file = path.clone();
            one_at_a_time(FORMAT.kind.into(), move || Ok(atomic::remove_if_present(&file)?))
                .await?;
        }
        Ok(())
    }

    fn delete_spool_file(&self, id: &LoginId) {
        let file = spool_file(&self.spool, id);
        tokio::task::spawn_blocking(move || atomic::remove_if_present(&file));
    }

    fn with<T>(&self, id: &LoginId, change: impl FnOnce(&mut Pending) -> T) -> Option<T> {
        self.pending.borrow_mut().iter_mut().find(|login| login.report.id == *id).map(change)
    }

    fn save(&self) {
        let pending = self.pending.borrow().clone();
        let file = self.file.clone();
        let write = move || if pending.is_empty() { file.remove() } else { file.write(&pending) };
        self.writer.submit(FORMAT.kind, write);
        self.changed.notify_one();
    }
}

/// Reads the next whole lines of a spool file. Returns `None` if there is no such file.
fn read_lines(path: &Path, offset: u64) -> Result<Option<String>> {
    let Some(mut file) = if_present(std::fs::File::open(path))? else { return Ok(None) };
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::new();
    file.take(PIECE_BYTES).read_to_end(&mut bytes)?;
    bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Vec<Pending>);
}
