//! Takes what a box reports of its rescue logins, and the pieces of their recordings.

use std::cell::RefCell;
use std::time::Duration;

use hyper::StatusCode;
use vsup_host::sys::clock;
use vsup_model::login_report::{CastEvent, LoginReport, Piece, Received};

use crate::enrolment::Branch;
use crate::intake::{Refused, invalid, unavailable};
use crate::link::Link;
use crate::policy::rate_limit::{RateLimit, Sent};
use crate::store::arrivals::Content;
use crate::store::logins::{Entrance, LoginNews, Visitor};
use crate::store::recordings;
use crate::{blocking, now};

const COMMIT_TIMEOUT: Duration = Duration::from_secs(8);
/// The longest that a box may say that a login has lasted, or how long ago it started.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
const MAX_TEXT_CHARS: usize = 300;

pub struct LoginIntake {
    link: Link,
    /// Logins have a limit of their own, so that a run of Ansible delays no alarm.
    rate_limit: RefCell<RateLimit>,
}

impl LoginIntake {
    pub fn new(link: Link) -> Self {
        Self { link, rate_limit: RateLimit::for_logins().into() }
    }

    pub async fn take_report(&self, sender: &Branch, body: &[u8]) -> Result<(), Refused> {
        self.charge(sender, Sent::LoginDetail)?;
        let report: LoginReport = serde_json::from_slice(body).map_err(invalid)?;
        let has_key = report.key.is_some();
        let recorded = self.link.record(Content::Login(news(sender, report).into())).await;
        let recorded = recorded.map_err(unavailable)?;
        if recorded.outcome.is_news {
            let sent = if has_key { Sent::LoginWithKey } else { Sent::Event };
            self.rate_limit.borrow_mut().charge(now().at, sender, sent);
        }
        recorded.ticket.on_disk(COMMIT_TIMEOUT).await.map_err(unavailable)
    }

    /// Stores a piece of a recording. Without the database, the box keeps the piece and tries again.
    pub async fn take_piece(&self, sender: &Branch, body: &[u8]) -> Result<Received, Refused> {
        self.charge(sender, Sent::LoginDetail)?;
        let piece: Piece = serde_json::from_slice(body).map_err(invalid)?;
        let is_event =
            |line| serde_json::from_str::<CastEvent>(line).is_ok_and(|event| event.0 >= 0.);
        if !piece.lines.ends_with('\n') || !piece.lines.lines().all(is_event) {
            return Err(invalid("it is no asciicast"));
        }
        if !self.link.standing.borrow().has_database() {
            return Err((StatusCode::SERVICE_UNAVAILABLE, "the database is away".into()));
        }
        let store = self.link.store.clone();
        let branch = sender.id;
        let appended = blocking(move || {
            store.database.write(|tx| recordings::append(tx, branch, &piece, clock::wall()))
        });
        match appended.await.map_err(unavailable)? {
            Ok(bytes) => Ok(Received { bytes }),
            Err(limit) => Err((StatusCode::PAYLOAD_TOO_LARGE, limit.to_string())),
        }
    }

    fn charge(&self, sender: &Branch, sent: Sent) -> Result<(), Refused> {
        let mut rate_limit = self.rate_limit.borrow_mut();
        if !rate_limit.allows(now().at, sender) {
            return Err((
                StatusCode::TOO_MANY_REQUESTS,
                "this branch reports too many logins".into(),
            ));
        }
        rate_limit.charge(now().at, sender, sent);
        Ok(())
    }
}

fn news(sender: &Branch, report: LoginReport) -> LoginNews {
    let now = clock::wall();
    let bounded = |ms| Duration::from_millis(ms).min(LONGEST);
    let lasted = bounded(report.lasted_ms);
    // Go by the box's clock only if the box has rebooted since the login, and the time could be true.
    let started_at = match report.started_ms_ago {
        Some(ms) => now.minus(bounded(ms)),
        None if (now.minus(LONGEST)..now.minus(lasted)).contains(&report.started) => report.started,
        None => now.minus(lasted),
    };
    // The name starts with a word of the controller's, so that a box cannot pose as an operator.
    let visitor = report.key.map(|key| Visitor {
        entrance: Entrance::Key,
        who: format!("key {key:.MAX_TEXT_CHARS$}"),
        origin: report.from.to_string(),
    });
    LoginNews {
        id: report.id,
        branch: sender.id,
        visitor,
        started_at,
        lasted_ms: lasted.min(now.since(started_at)).as_millis().try_into().unwrap_or_default(),
        has_ended: report.has_ended,
        recording_problem: report.recording_problem.map(|why| format!("{why:.MAX_TEXT_CHARS$}")),
    }
}
