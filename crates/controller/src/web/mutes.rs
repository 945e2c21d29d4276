//! The console's list of mutes.

use askama::Template;
use hyper::StatusCode;

use super::page::{Frame, Problem, number, render};
use crate::http::Response;
use crate::operations::mutes::{ListMutes, MuteReport};
use crate::operations::{Actor, Operations};

#[derive(Template)]
#[template(path = "mutes.html")]
struct MutesPage<'a> {
    frame: &'a Frame,
    mutes: Vec<MuteReport>,
}

pub fn page(operations: &Operations, actor: &Actor, frame: &Frame) -> Result<Response, Problem> {
    let mutes = operations.run(actor, ListMutes {})?.output.items;
    Ok(render(StatusCode::OK, &MutesPage { frame, mutes }))
}
