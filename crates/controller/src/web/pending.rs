//! The console's list of the boxes that ask to join.

use askama::Template;
use hyper::StatusCode;

use super::page::{Frame, Problem, render};
use crate::http::Response;
use crate::operations::pending::{ListPending, PendingBox};
use crate::operations::{Actor, Operations, Role};

const MAX_ROWS: usize = 100;

#[derive(Template)]
#[template(path = "pending.html")]
struct PendingPage<'a> {
    frame: &'a Frame,
    /// How many boxes match, of which `boxes` has the first.
    count: usize,
    boxes: Vec<PendingBox>,
    search: &'a str,
    rejected: bool,
    may_approve: bool,
}

pub fn page(
    operations: &Operations,
    actor: &Actor,
    frame: &Frame,
    search: &str,
    rejected: bool,
) -> Result<Response, Problem> {
    let mut boxes = operations.run(actor, ListPending { rejected })?.output.items;
    let wanted = search.trim().to_lowercase();
    boxes.retain(|waiting| {
        let mut words =
            [&waiting.chassis_id, &waiting.fingerprint].into_iter().chain(&waiting.macs);
        words.any(|word| word.to_lowercase().contains(&wanted))
    });
    let count = boxes.len();
    boxes.truncate(MAX_ROWS);
    let may_approve = !actor.scope(Role::Admin).is_empty();
    Ok(render(StatusCode::OK, &PendingPage { frame, count, boxes, search, rejected, may_approve }))
}
