//! The console's audit log, with its search.

use askama::Template;
use hyper::StatusCode;

use super::page::{Frame, Problem, render};
use super::{field, link};
use crate::enrolment::audit::AuditEntry;
use crate::http::Response;
use crate::operations::lists::find;
use crate::operations::{Call, Role};
use crate::store::audit::{Filter, latest};

const ROWS: usize = 200;

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage<'a> {
    frame: &'a Frame,
    search: String,
    /// The name and the id of the one branch whose entries are shown.
    branch: Option<(String, String)>,
    entries: Vec<AuditEntry>,
    /// The link to the page of earlier entries.
    earlier: Option<String>,
}

pub fn page(call: &mut Call, frame: &Frame, query: &str) -> Result<Response, Problem> {
    let parameter = |name| field(query.as_bytes(), name).filter(|value| !value.is_empty());
    let search = parameter("q").unwrap_or_default();
    let before = parameter("before").map(|id| id.parse()).transpose().map_err(|_| {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "The link is damaged. Start again from the audit log.",
        )
    })?;
    let actor = call.actor;
    let (branch, mut rows) = call.view(|tx, vantage| {
        let ledger =
            parameter("branch").map(|name| find(tx, actor, &name, Role::Viewer)).transpose()?;
        let branch = ledger.map(|ledger| (ledger.subject.name, ledger.subject.id.to_string()));
        let id = branch.as_ref().map(|(_, id)| id.as_str());
        let filter = Filter { branch: id, search: &search, since: None, before };
        let rows = latest(tx, &vantage.scope, &filter, ROWS + 1)?;
        Ok((branch, rows))
    })?;
    let has_more = rows.len() > ROWS;
    rows.truncate(ROWS);
    let earlier = rows.last().filter(|_| has_more).map(|last| {
        let id = branch.as_ref().map_or("", |(_, id)| id);
        link("audit", &[("q", &search), ("branch", id), ("before", &last.id.to_string())])
    });
    let entries = rows.into_iter().map(|row| row.entry).collect();
    Ok(render(StatusCode::OK, &AuditPage { frame, search, branch, entries, earlier }))
}
