//! Handles the console's forms, and the opening of its terminal.

use axum::body::Body;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};

use super::page::{Problem, redirect};
use super::routes::{Action, Order};
use super::{Visitor, access, branch_link, bulk, field, sign_in, terminal};
use crate::api::Service;
use crate::operations::mutes::Unmute;
use crate::operations::orders::{Acknowledge, Clear, Summon};
use crate::operations::pending::{Approve, Reject};
use crate::operations::{Actor, Error, ErrorKind, Operations};

const MAX_FORM_BYTES: usize = 8 << 10;

pub async fn take(
    service: &Service,
    visitor: Visitor,
    action: Action,
    request: Request<Incoming>,
) -> Result<axum::response::Response, Problem> {
    if !access::is_same_origin(service.operations.running_config(), request.headers()) {
        let text =
            "This request came from another site, so nothing was done. Use the branch's own page.";
        return Err(Problem::new(StatusCode::FORBIDDEN, text));
    }
    let query = request.uri().query().unwrap_or_default().to_owned();
    let name = field(query.as_bytes(), "name").unwrap_or_default();
    let response = match action {
        Action::OpenTerminal => return terminal::accept(service, visitor, name, request).await,
        Action::SignOut => sign_in::sign_out(service, visitor).await?,
        Action::Confirm => {
            let form = read_form(request).await?;
            let value = |key| field(&form, key).unwrap_or_default();
            sign_in::confirm(service, visitor, value("request"), &value("code")).await?
        }
        Action::Approve => {
            let form = read_form(request).await?;
            let value = |key| field(&form, key).unwrap_or_default();
            let approve = Approve {
                chassis_id: value("chassis_id"),
                name: value("name").trim().parse().map_err(Error::invalid)?,
                fingerprint: Some(value("fingerprint")),
                labels: Default::default(),
            };
            let approved =
                service.run(move |operations| operations.run(&visitor.actor, approve)).await?;
            redirect(&branch_link(&approved.output.branch))
        }
        Action::Reject => {
            let form = read_form(request).await?;
            let value = |key| field(&form, key).unwrap_or_default();
            let reject =
                Reject { chassis_id: value("chassis_id"), fingerprint: Some(value("fingerprint")) };
            service.run(move |operations| operations.run(&visitor.actor, reject)).await?;
            redirect("pending")
        }
        Action::Order(order) => {
            let form = read_form(request).await?;
            let link = branch_link(&name);
            let note = field(&form, "note").unwrap_or_default();
            let given =
                service.run(move |operations| give(operations, &visitor.actor, order, name, &form));
            given.await.map_err(|error| Problem::from(error).with_note(note))?;
            redirect(&link)
        }
        Action::OrderForMany => {
            let form = read_form(request).await?;
            let note = field(&form, "note").unwrap_or_default();
            let given = service
                .run(move |operations| Ok(bulk::give(operations, &visitor.actor, &query, &form)));
            redirect(&given.await?.map_err(|problem| problem.with_note(note))?)
        }
        Action::Unmute => {
            let id = field(&read_form(request).await?, "id").unwrap_or_default();
            service.run(move |operations| operations.run(&visitor.actor, Unmute { id })).await?;
            redirect("mutes")
        }
    };
    Ok(response.map(Body::new))
}

async fn read_form(request: Request<Incoming>) -> Result<hyper::body::Bytes, Problem> {
    let form = Limited::new(request.into_body(), MAX_FORM_BYTES).collect().await;
    let too_long =
        |_| Problem::new(StatusCode::BAD_REQUEST, "The form is too long. Shorten the note.");
    Ok(form.map_err(too_long)?.to_bytes())
}

fn give(
    operations: &Operations,
    actor: &Actor,
    order: Order,
    name: String,
    form: &[u8],
) -> Result<(), Error> {
    let value = |key| field(form, key).unwrap_or_default();
    match order {
        Order::Acknowledge => {
            operations.run(actor, Acknowledge { name, note: value("note") }).map(drop)
        }
        Order::Summon => {
            operations.run(actor, Summon { name, length: Some(value("for")) }).map(drop)
        }
        Order::Clear => {
            let alarm = value("alarm").parse().map_err(Error::invalid)?;
            match operations.run(actor, Clear { name, alarm: Some(alarm) }) {
                // A second tap, or a colleague, has cleared it already.
                Err(error) if error.kind == ErrorKind::Conflict => Ok(()),
                outcome => outcome.map(drop),
            }
        }
    }
}
