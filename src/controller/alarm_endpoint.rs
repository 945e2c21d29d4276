//! The HTTP endpoint for alarms. The sender is identified by its tunnel, never by the body.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::{Method, Request, StatusCode};

use super::Shared;
use super::enrolment::Branch;
use super::http::{self, Response, refuse};
use crate::config::controller::{INTAKE_PATH, INTAKE_PORT};
use crate::model::alarm::{AlarmEvent, Via};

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
    let (known, shared) = (shared.clone(), shared.clone());
    let is_known = move |peer| known.branches.borrow().with_address(peer).is_some();
    tokio::task::spawn_local(http::serve(
        listener,
        is_known,
        async move |peer, request| -> Response {
            match take(&shared, peer, request).await {
                Ok(()) => refuse(StatusCode::OK, "stored"),
                Err((status, why)) => refuse(status, why),
            }
        },
    ));
    Ok(())
}

async fn take(shared: &Shared, peer: IpAddr, request: Request<Incoming>) -> Result<(), Refused> {
    let outside =
        || (StatusCode::FORBIDDEN, "alarms are taken only through a branch's tunnel".into());
    sender(shared, peer).await.ok_or_else(outside)?;
    if request.uri().path() != INTAKE_PATH {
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
    let invalid = |problem: String| (StatusCode::BAD_REQUEST, problem);
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
    let body = body.map_err(|it| {
        if it.is::<LengthLimitError>() { too_large() } else { invalid(it.to_string()) }
    })?;
    let event: AlarmEvent =
        serde_json::from_slice(&body.to_bytes()).map_err(|it| invalid(it.to_string()))?;
    // Check again: the branch may have been revoked while it was sending the body.
    let sender = sender(shared, peer).await.ok_or_else(outside)?;
    let event = attributed(shared, &sender, event.bounded().map_err(|it| invalid(it.into()))?)?;
    shared
        .alarms
        .take(event)
        .await
        .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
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
    if event.branch == *sender.name {
        if event.management_ip.is_some_and(|named| named != sender.management_ip) {
            return forbidden(format!("this tunnel's address is {}", sender.management_ip));
        }
        return Ok(AlarmEvent { management_ip: Some(sender.management_ip), via: None, ..event });
    }
    if !sender.hub {
        return forbidden(format!("this tunnel is {}'s", sender.name));
    }
    let table = shared.alarms.table();
    let known = table.branches().get(&event.branch);
    let hub = known.and_then(|record| record.newest()?.via.as_ref());
    if shared.branches.borrow().enrolment().get(&event.branch).is_some()
        || hub.is_some_and(|it| it.hub != *sender.name)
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
