//! The HTTP endpoint for alarms and check-ins. The sender is identified by its tunnel, never by the body.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::{Method, Request, StatusCode};
use vsup_model::alarm::{AlarmEvent, INTAKE_PORT, Posted, Via};
use vsup_model::check_in;
use vsup_model::check_in::CheckIn;
use vsup_model::name::Label;
use vsup_rescue::alarm::INSTANCE_HEADER;

use super::enrolment::Branch;
use super::http::{Response, refuse, respond};
use super::policy::rate_limit::Sent;
use super::policy::record::MAX_UNKNOWN_ALARMS;
use super::{Shared, http, now, policy};
use crate::config::INTAKE_PATH;

const MAX_BODY_BYTES: usize = 64 << 10;
/// A branch's first packet may overtake charon's report of its tunnel.
const REPORT_LAG: Duration = Duration::from_secs(2);
const MAX_BRANCHES: usize = 200_000;

type Refused = (StatusCode, String);

pub async fn start(shared: &Rc<Shared>) -> Result<()> {
    let address = SocketAddr::new(shared.config.management_address, INTAKE_PORT);
    let bind = || {
        let socket = if address.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    let listener = bind().with_context(|| format!("cannot listen on {address}"))?;
    let known = shared.clone();
    let shared = shared.clone();
    let is_known = move |peer| known.branches.borrow().with_address(peer).is_some();
    tokio::task::spawn_local(http::serve(
        listener,
        is_known,
        async move |peer, request| -> Response {
            let answered = answer(&shared, peer, request).await;
            let response = answered.unwrap_or_else(|(status, why)| refuse(status, why));
            tracing::debug!(%peer, status = response.status().as_u16(), "answered at the intake");
            response
        },
    ));
    Ok(())
}

async fn answer(
    shared: &Shared,
    peer: IpAddr,
    request: Request<Incoming>,
) -> Result<Response, Refused> {
    let outside =
        || (StatusCode::FORBIDDEN, "alarms are taken only through a branch's tunnel".into());
    sender(shared, peer).await.ok_or_else(outside)?;
    let is_check_in = request.uri().path() == check_in::PATH;
    if request.uri().path() != INTAKE_PATH && !is_check_in {
        return Err((StatusCode::NOT_FOUND, format!("post to {INTAKE_PATH}")));
    }
    if request.method() != Method::POST {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
    }
    let too_large =
        || (StatusCode::PAYLOAD_TOO_LARGE, "the body exceeds the limit of 64 KiB".into());
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let instance = request.headers().get(INSTANCE_HEADER).and_then(|value| value.to_str().ok());
    let instance = instance.filter(|instance| instance.len() <= 128).map(String::from);
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
    let body = body.map_err(|error| {
        if error.is::<LengthLimitError>() { too_large() } else { invalid(error.to_string()) }
    })?;
    // Check again: the branch may have been revoked while it was sending the body.
    let sender = sender(shared, peer).await.ok_or_else(outside)?;
    let body = body.to_bytes();
    if !shared.rate_limit.borrow().allows(now().at, &sender) {
        return Err((StatusCode::TOO_MANY_REQUESTS, "this branch sends too much".into()));
    }
    let response = if is_check_in {
        let check_in: CheckIn = serde_json::from_slice(&body).map_err(invalid)?;
        shared.saw_request(&sender, instance.as_deref());
        let answer = shared.take_check_in(&sender, check_in.bounded());
        respond(
            StatusCode::OK,
            "application/json",
            serde_json::to_string(&answer).unwrap_or_default(),
        )
    } else {
        let posted: Posted = serde_json::from_slice(&body).map_err(invalid)?;
        take_event(shared, &sender, posted.bounded().map_err(invalid)?, instance)?;
        refuse(StatusCode::OK, "stored")
    };
    shared.alarms.stored().await.map(|()| response).map_err(unavailable)
}

fn take_event(
    shared: &Shared,
    sender: &Branch,
    Posted { event, output }: Posted,
    instance: Option<String>,
) -> Result<(), Refused> {
    let event = attributed(shared, sender, event)?;
    let alarms = &shared.alarms;
    if !alarms
        .table()
        .branches()
        .get(&event.branch)
        .is_none_or(|record| record.has_room_for(event.alarm))
    {
        return Err(invalid(format!(
            "a branch may have {MAX_UNKNOWN_ALARMS} alarms of unknown names"
        )));
    }
    let is_own = event.via.is_none();
    if is_own && event.drill {
        alarms.change(|cx, table| {
            policy::check_in::after_drill(cx, table, sender, &event, &alarms.alertmanagers)
        });
    }
    if alarms.take(Posted { event, output }).map_err(unavailable)? {
        shared.rate_limit.borrow_mut().charge(now().at, sender, Sent::Event);
    }
    shared.saw_request(sender, instance.as_deref());
    Ok(())
}

fn invalid(problem: impl ToString) -> Refused {
    (StatusCode::BAD_REQUEST, problem.to_string())
}

fn unavailable(error: anyhow::Error) -> Refused {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

/// The branch that owns this address, if it has a tunnel now. Replies to that address then go into
/// the tunnel, so nobody else can complete a connection from it.
async fn sender(shared: &Shared, peer: IpAddr) -> Option<Branch> {
    let mut connects = shared.connects.subscribe();
    let connected = async {
        loop {
            let branch = shared.branches.borrow().with_address(peer)?.clone();
            if shared.branches.borrow().is_connected(&branch) {
                return Some(branch);
            }
            connects.changed().await.ok()?;
        }
    };
    tokio::time::timeout(REPORT_LAG, connected).await.ok()?
}

fn attributed(shared: &Shared, sender: &Branch, event: AlarmEvent) -> Result<AlarmEvent, Refused> {
    let forbidden = |why: String| Err((StatusCode::FORBIDDEN, why));
    let is_former =
        |name: &Label| **name == event.branch && event.management_ip == Some(sender.management_ip);
    if event.branch == *sender.name || sender.former_names.iter().any(is_former) {
        if event.alarm.is_raised_by_controller() {
            return forbidden(format!("only a controller raises and clears {}", event.alarm));
        }
        if event.management_ip.is_some_and(|named| named != sender.management_ip) {
            return forbidden(format!("this tunnel's address is {}", sender.management_ip));
        }
        let is_renamed = event.branch != *sender.name;
        return Ok(AlarmEvent {
            text: if is_renamed { event.alarm.text(event.state, &sender.name) } else { event.text },
            branch: sender.name.to_string(),
            management_ip: Some(sender.management_ip),
            via: None,
            labels: sender.labels.clone(),
            ..event
        });
    }
    if !sender.hub {
        return forbidden(format!("this tunnel is {}'s", sender.name));
    }
    let table = shared.alarms.table();
    let known = table.branches().get(&event.branch);
    let hub = known.and_then(|record| record.newest()?.via.as_ref());
    if shared.branches.borrow().enrolment().get(&event.branch).is_some()
        || hub.is_some_and(|via| via.hub != *sender.name)
    {
        return forbidden("a branch of that name is enrolled here, or with another hub".into());
    }
    if known.is_none() && table.branches().len() >= MAX_BRANCHES {
        return forbidden("too many branches are relayed".into());
    }
    Ok(AlarmEvent {
        via: Some(Via { hub: sender.name.to_string(), address: sender.management_ip }),
        ..event
    })
}
