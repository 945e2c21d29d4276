//! What all the console's pages share, and the error page.

use std::fmt;
use std::time::Duration;

use askama::Template;
use askama::filters::{Escaper, Html};
use hyper::StatusCode;
use hyper::header::{HeaderValue, LOCATION};
use vsup_host::sys::clock;
use vsup_model::text::printable;
use vsup_model::time::{WallTime, brief};

use super::{branch_link, link_for_branch, sign_in};
use crate::api::Service;
use crate::config::ControllerConfig;
use crate::http::{Response, refuse, respond};
use crate::operations::{Actor, Error, ErrorKind, Role};
use crate::report::BranchReport;
use crate::store::scope::Scope;

/// The templates' escaper. It escapes HTML, and also unprintable characters, such as the Unicode
/// direction marks that could reorder the text around them.
#[derive(Clone, Copy, Default)]
pub struct Printable;

impl Escaper for Printable {
    fn write_escaped_str<W: fmt::Write>(&self, out: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(out, &printable(text))
    }
}

#[derive(Clone, Default)]
pub struct Frame {
    pub controller: String,
    pub tenant: Option<String>,
    /// The visitor's name. `None` for a stranger, who is told nothing of this controller.
    pub who: Option<String>,
    pub roles: String,
    /// Whether the visitor is an operator of any branch.
    pub may_act: bool,
    pub sees_whole_fleet: bool,
    pub has_session: bool,
    /// The branches on which the visitor can open a terminal, if their boxes take operators.
    terminals: Option<Scope>,
    /// The controller's `url`, if a command line can sign in there.
    pub url: Option<String>,
    /// Where a stranger can sign in.
    pub sign_in: Option<String>,
    pub warnings: Vec<String>,
    pub now: WallTime,
}

pub struct Problem {
    status: StatusCode,
    /// What went wrong, and what to do.
    text: String,
    /// What the visitor had typed into the form that failed.
    note: String,
}

#[derive(Template)]
#[template(path = "message.html")]
struct MessagePage<'a> {
    frame: &'a Frame,
    title: &'a str,
    text: &'a str,
    note: &'a str,
}

impl Frame {
    /// The page's warnings are at first the controller's faults in memory, which need no query.
    /// The error page shows those, because the store may be what has failed.
    pub fn new(service: &Service, actor: &Actor) -> Self {
        let config = service.operations.running_config();
        let link = service.operations.link().filter(|_| actor.sees_whole_fleet());
        let operated = actor.scope(Role::Operator);
        Self {
            controller: config.own.id.to_string(),
            tenant: Some(config.tenant.clone()).filter(|tenant| tenant != "default"),
            who: Some(actor.who.clone()),
            roles: Vec::from_iter(actor.rights.iter().map(ToString::to_string)).join("; "),
            may_act: !operated.is_empty(),
            sees_whole_fleet: actor.sees_whole_fleet(),
            has_session: actor.person.is_some() && actor.token_hash.is_some(),
            terminals: Some(operated),
            url: config
                .url
                .as_ref()
                .filter(|_| config.operators.is_some())
                .map(|url| url.written.clone()),
            sign_in: None,
            warnings: link.map(|link| link.warnings.all()).unwrap_or_default(),
            now: clock::wall(),
        }
    }

    pub fn for_stranger(config: &ControllerConfig) -> Self {
        Self { sign_in: sign_in::link(config, ""), now: clock::wall(), ..Self::default() }
    }

    pub fn offers_terminal(&self, branch: &BranchReport) -> bool {
        branch.revoked_at.is_none()
            && branch.login.as_ref().is_some_and(|server| server.operators)
            && self.terminals.as_ref().is_some_and(|scope| scope.includes(&branch.labels))
    }

    /// Formats the age of `time` in only its largest unit, such as hours without the minutes, so
    /// that the text seldom changes when the page refreshes.
    pub fn age(&self, time: &WallTime) -> String {
        let age = brief(Duration::from_secs(self.now.seconds_since(*time)));
        age.split(' ').next().unwrap_or_default().to_owned()
    }

    /// Formats `time` to the second, with its date unless that is today's.
    pub fn exact(&self, time: &WallTime) -> String {
        let today = self.now.plain();
        let today = today.split_inclusive('T').next().unwrap_or_default();
        time.plain().trim_start_matches(today).trim_end_matches('Z').replace('T', " ")
    }

    pub fn link(&self, branch: &str) -> String {
        branch_link(branch)
    }

    pub fn link_to(&self, page: &str, branch: &str) -> String {
        link_for_branch(page, branch)
    }
}

impl Problem {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, text: text.into(), note: String::new() }
    }

    pub fn with_note(self, note: String) -> Self {
        Self { note, ..self }
    }

    pub fn page(&self, frame: &Frame) -> Response {
        let title = self.status.canonical_reason().unwrap_or_default();
        render(self.status, &MessagePage { frame, title, text: &self.text, note: &self.note })
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = StatusCode::from_u16(error.kind.status().0).unwrap_or_default();
        if error.kind == ErrorKind::Unavailable {
            let advice = "Look at the controller's database and disk, and try again";
            return Self::new(status, format!("The store cannot be used: {error}. {advice}."));
        }
        Self::new(status, format!("That did not work: {error}."))
    }
}

pub fn message(frame: &Frame, title: &str, text: &str) -> Response {
    render(StatusCode::OK, &MessagePage { frame, title, text, note: "" })
}

pub fn redirect(link: &str) -> Response {
    let mut response = refuse(StatusCode::SEE_OTHER, "see the location");
    response.headers_mut().extend(HeaderValue::try_from(link).map(|link| (LOCATION, link)));
    response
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
