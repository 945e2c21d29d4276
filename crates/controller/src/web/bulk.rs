//! The console's orders for many branches: a page that shows the count, and the form on it.

use askama::Template;
use hyper::StatusCode;
use vsup_model::time::WallTime;

use super::page::{Frame, Problem, number, render};
use super::view::View;
use super::{branch_link, field};
use crate::http::Response;
use crate::operations::bulk::{AcknowledgeMany, ClearMany, Counted, SummonMany};
use crate::operations::mutes::CreateMute;
use crate::operations::orders::MAX_NOTE_CHARS;
use crate::operations::target::Target;
use crate::operations::{Actor, Error, ErrorKind, Operations};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Acknowledge,
    Mute,
    Summon,
    Clear,
}

/// An order as its URL gives it: for the branches of a view, or for one branch.
struct Request {
    kind: Kind,
    view: View,
    branch: Option<String>,
}

#[derive(Template)]
#[template(path = "order.html")]
struct OrderPage<'a> {
    frame: &'a Frame,
    request: Request,
    query: &'a str,
    counted: Counted,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Acknowledge, Self::Mute, Self::Summon, Self::Clear];

    /// The order's name in a URL.
    pub fn key(&self) -> &'static str {
        self.words().0
    }

    pub fn verb(&self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Acknowledge => ("ack", "Acknowledge", "Acknowledged"),
            Self::Mute => ("mute", "Mute", "Muted"),
            Self::Summon => ("summon", "Summon", "Sent the order to"),
            Self::Clear => ("clear", "Clear", "Cleared"),
        }
    }

    fn named(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.key() == key)
    }
}

/// Shows how many branches the order is for, and asks.
pub fn ask(
    operations: &Operations,
    actor: &Actor,
    frame: &Frame,
    query: &str,
) -> Result<Response, Problem> {
    let request = Request::parse(query)?;
    let counted = request.run(operations, actor, b"for=1h", true)?;
    Ok(render(StatusCode::OK, &OrderPage { frame, request, query, counted }))
}

/// Gives the order, and returns the page to go on to.
pub fn give(
    operations: &Operations,
    actor: &Actor,
    query: &str,
    form: &[u8],
) -> Result<String, Problem> {
    let request = Request::parse(query)?;
    let count = match request.run(operations, actor, form, false) {
        // A second tap, or a colleague, has left nothing to do.
        Err(error) if error.kind == ErrorKind::Conflict && request.kind != Kind::Mute => 0,
        outcome => outcome?.count,
    };
    Ok(format!("{}&did={}&count={count}", request.origin(), request.kind.key()))
}

/// What the order has done that has led to the page with this `query`.
pub fn outcome(query: &str) -> Option<String> {
    let (.., done) = Kind::named(&field(query.as_bytes(), "did")?)?.words();
    Some(match field(query.as_bytes(), "count")?.parse().ok()? {
        0 => "Nothing was left to do.".into(),
        count => format!("{done} {}.", branches(&count)),
    })
}

pub fn branches(count: &usize) -> String {
    format!("{} {}", number(count), if *count == 1 { "branch" } else { "branches" })
}

impl Request {
    fn parse(query: &str) -> Result<Self, Problem> {
        let kind = field(query.as_bytes(), "do").and_then(|key| Kind::named(&key));
        let no_order = "The link names no order. Choose branches in the list, and use its buttons.";
        let kind = kind.ok_or_else(|| Problem::new(StatusCode::BAD_REQUEST, no_order))?;
        Ok(Self { kind, view: View::parse(query)?, branch: field(query.as_bytes(), "name") })
    }

    /// The page on which the order was begun.
    fn origin(&self) -> String {
        self.branch.as_deref().map_or_else(|| format!("./{}", self.view.at_page(0)), branch_link)
    }

    fn run(
        &self,
        operations: &Operations,
        actor: &Actor,
        form: &[u8],
        dry_run: bool,
    ) -> Result<Counted, Error> {
        let target = Target {
            names: Vec::from_iter(self.branch.clone()),
            ..Target::from(&self.view.selection)
        };
        let given = |key| field(form, key).filter(|value| !value.is_empty());
        let time = |text: Option<String>| text.map(|text| text.parse::<WallTime>()).transpose();
        let as_of = time(given("as_of")).map_err(Error::invalid)?;
        let note = given("note").unwrap_or_default();
        let length = given("for");
        Ok(match self.kind {
            Kind::Acknowledge => {
                operations.run(actor, AcknowledgeMany { target, note, dry_run, as_of })?.output
            }
            Kind::Clear => {
                operations.run(actor, ClearMany { target, alarm: None, dry_run, as_of })?.output
            }
            Kind::Summon => operations.run(actor, SummonMany { target, length, dry_run })?.output,
            Kind::Mute => {
                // The browser's field for a time has no seconds and no zone.
                let from = time(given("from").map(|minute| format!("{minute}:00Z")));
                let from =
                    from.map_err(|_| Error::invalid("write the start as 2027-01-05T22:00"))?;
                let length = length.unwrap_or_default();
                operations
                    .run(actor, CreateMute { target, length, from, note, dry_run })?
                    .output
                    .counted
            }
        })
    }
}
