//! What all the console's pages share, and two simple pages: the error page and the audit log.

use std::fmt;
use std::time::Duration;

use askama::Template;
use askama::filters::{Escaper, Html};
use hyper::StatusCode;
use vsup_host::sys::clock;
use vsup_model::text::printable;
use vsup_model::time::{WallTime, brief};

use super::branch_link;
use crate::api::Service;
use crate::config::ControllerConfig;
use crate::enrolment::audit::Audit;
use crate::http::{Response, refuse, respond};
use crate::operations::{Call, Error};
use crate::store::audit::{Filter, latest};

const AUDIT_ROWS: usize = 200;

/// The templates' escaper. It escapes HTML, and also unprintable characters, such as the Unicode
/// direction marks that could reorder the text around them.
#[derive(Clone, Copy, Default)]
pub struct Printable;

impl Escaper for Printable {
    fn write_escaped_str<W: fmt::Write>(&self, out: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(out, &printable(text))
    }
}

#[derive(Clone)]
pub struct Frame {
    pub controller: String,
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub warnings: Vec<String>,
    pub now: WallTime,
}

pub struct Problem {
    status: StatusCode,
    /// What went wrong, and what to do.
    text: String,
}

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage<'a> {
    frame: &'a Frame,
    problem: &'a Problem,
}

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage<'a> {
    frame: &'a Frame,
    entries: Vec<Audit>,
}

impl Frame {
    pub fn new(config: &ControllerConfig, user: Option<String>) -> Self {
        Self {
            controller: config.own.id.to_string(),
            tenant: Some(config.tenant.clone()).filter(|tenant| tenant != "default"),
            user,
            warnings: Vec::new(),
            now: clock::wall(),
        }
    }

    /// Fills in the page's warnings from the controller's faults in memory, without querying the
    /// store. The error page uses this, because the store may be what has failed.
    pub fn with_faults_of(self, service: &Service) -> Self {
        Self {
            warnings: service.operations.link().map(|link| link.warnings.all()).unwrap_or_default(),
            ..self
        }
    }

    /// Formats the age of `time` in only its largest unit, such as hours without the minutes, so
    /// that the text seldom changes when the page refreshes.
    pub fn age(&self, time: &WallTime) -> String {
        let age = brief(Duration::from_secs(self.now.seconds_since(*time)));
        age.split(' ').next().unwrap_or_default().to_owned()
    }

    pub fn link(&self, branch: &str) -> String {
        branch_link(branch)
    }
}

impl Problem {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into() }
    }

    pub fn page(&self, frame: &Frame) -> Response {
        render(self.status, &ProblemPage { frame, problem: self })
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let text = format!(
            "The store cannot be read: {error}. Look at the controller's disk, and try again."
        );
        Self::new(StatusCode::SERVICE_UNAVAILABLE, text)
    }
}

pub fn audit(call: &mut Call, frame: &Frame) -> Result<Response, Problem> {
    let rows = call.view(|tx, _| latest(tx, &Filter::default(), AUDIT_ROWS))?;
    let entries = rows.into_iter().map(|row| row.entry.audit).collect();
    Ok(render(StatusCode::OK, &AuditPage { frame, entries }))
}

pub fn render(status: StatusCode, page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => respond(status, "text/html; charset=utf-8", html),
        Err(error) => refuse(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

/// A number with commas between its thousands.
pub fn number(count: &usize) -> String {
    match count / 1000 {
        0 => count.to_string(),
        thousands => format!("{},{:03}", number(&thousands), count % 1000),
    }
}
