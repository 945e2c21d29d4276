//! What all pages share, and the two that need little else.

use std::fmt;
use std::time::Duration;

use askama::Template;
use askama::filters::{Escaper, Html};
use hyper::StatusCode;
use vsup_host::store::off_loop;
use vsup_host::sys::clock;
use vsup_model::text::printable;
use vsup_model::time::{WallTime, brief};

use super::branch_link;
use crate::Shared;
use crate::enrolment::audit::Audit;
use crate::http::{Response, refuse, respond};

const AUDIT_ROWS: u64 = 200;

/// Escapes HTML, and what could reorder the text around it.
#[derive(Clone, Copy, Default)]
pub struct Printable;

impl Escaper for Printable {
    fn write_escaped_str<W: fmt::Write>(&self, out: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(out, &printable(text))
    }
}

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
    pub fn new(shared: &Shared, user: Option<String>) -> Self {
        Self {
            controller: shared.config.own.id.to_string(),
            tenant: Some(shared.config.tenant.clone()).filter(|tenant| tenant != "default"),
            user,
            warnings: shared.warnings.all(),
            now: clock::wall(),
        }
    }

    /// The age of `time` in its largest unit alone, so that it changes seldom.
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

    pub fn of_store(error: anyhow::Error) -> Self {
        let text = format!(
            "The store cannot be read: {error:#}. Look at the controller's disk, and try again."
        );
        Self::new(StatusCode::SERVICE_UNAVAILABLE, text)
    }

    pub fn page(&self, frame: &Frame) -> Response {
        render(self.status, &ProblemPage { frame, problem: self })
    }
}

pub async fn audit(shared: &Shared, frame: &Frame) -> Result<Response, Problem> {
    let store = shared.readable_store();
    let entries =
        off_loop(move || store.audit(None, AUDIT_ROWS)).await.map_err(Problem::of_store)?;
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
