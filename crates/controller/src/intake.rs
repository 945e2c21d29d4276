//! The HTTP endpoint at which branches post alarms and check-ins. The sender is identified by the
//! tunnel that a request came through, never by the request body.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::HeaderValue;
use hyper::{Method, Request, StatusCode};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use vsup_host::store::locked;
use vsup_model::alarm::{Alarm, AlarmState, INTAKE_PORT, KEPT_HEADER, Posted};
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::login_report::{LOGINS_PATH, RECORDINGS_PATH};
use vsup_model::name::Label;
use vsup_model::offer::Offer;
use vsup_model::snapshot::Identity;
use vsup_model::text::fingerprint;
use vsup_model::{check_in, hub, join};
use vsup_rescue::alarm::INSTANCE_HEADER;

use crate::config::{ControllerConfig, INTAKE_PATH};
use crate::enrolment::audit::ITSELF;
use crate::enrolment::{Branch, BranchId, Enrolment};
use crate::http::{Response, Security, refuse, respond};
use crate::join_intake::JoinIntake;
use crate::link::{Link, Recorded};
use crate::logins::intake::LoginIntake;
use crate::policy::rate_limit::{RateLimit, Sent};
use crate::policy::signs::{Caller, Outcome, Refusal, Sign};
use crate::responder::Gateway;
use crate::roster::Roster;
use crate::store::arrivals::Content;
use crate::store::enrolment::Subset;
use crate::store::{enrolment, ledgers};
use crate::{blocking, http, now};

const MAX_BODY_BYTES: usize = 64 << 10;
/// How long a request waits for charon to report the sender's tunnel. A branch's first request can
/// arrive before that report does.
const REPORT_LAG: Duration = Duration::from_secs(2);
/// How long a request waits for its event to be written to disk. This is shorter than the branch's
/// own timeout, so that the branch receives the error instead of timing out.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(8);

pub type Refused = (StatusCode, String);

struct Intake {
    gateway: Rc<Gateway>,
    link: Link,
    roster: Rc<Roster>,
    rate_limit: RefCell<RateLimit>,
    /// The branches that have started to use a new key, and whose old key is yet to be withdrawn.
    /// Each has its name and the IKE identity of its new key.
    rotated: RefCell<BTreeMap<BranchId, (Label, Identity)>>,
    has_rotated: Notify,
    logins: LoginIntake,
    joins: JoinIntake,
}

pub fn start(gateway: &Rc<Gateway>) -> Result<()> {
    let Gateway { link, roster, .. } = &**gateway;
    let address = SocketAddr::new(link.store.config.management_address, INTAKE_PORT);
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
    let intake = Rc::new(Intake {
        gateway: gateway.clone(),
        link: link.clone(),
        roster: roster.clone(),
        rate_limit: RateLimit::for_events().into(),
        rotated: RefCell::default(),
        has_rotated: Notify::new(),
        logins: LoginIntake::new(link.clone()),
        joins: JoinIntake::new(gateway.clone()),
    });
    spawn_local(intake.clone().finish_rotations());
    let roster = roster.clone();
    let is_known = move |peer| {
        let branches = roster.branches.borrow();
        branches.with_address(peer).is_some() || branches.joiner_at(peer).is_some()
    };
    spawn_local(http::serve(
        listener,
        is_known,
        || Security::Plain,
        async move |caller, request| -> Response {
            let peer = caller.peer.ip();
            let kind = kind_of(request.uri().path());
            let began = tokio::time::Instant::now();
            let answered = intake.answer(peer, request).await;
            let response = answered.unwrap_or_else(|(status, why)| refuse(status, why));
            intake.link.metrics.answered(kind, response.status(), began.elapsed());
            tracing::debug!(%peer, status = response.status().as_u16(), "answered at the intake");
            response
        },
    ));
    Ok(())
}

impl Intake {
    async fn answer(&self, peer: IpAddr, request: Request<Incoming>) -> Result<Response, Refused> {
        if self.config().join_pool().contains(&peer) {
            return self.answer_joiner(peer, request).await;
        }
        let outside = || forbidden("alarms are taken only through a branch's tunnel");
        let caller = self.sender(peer).await.ok_or_else(outside)?;
        let had_boot_tunnel = self.roster.branches.borrow().has_boot_tunnel(&caller);
        let path = request.uri().path().to_owned();
        if ![INTAKE_PATH, check_in::PATH, hub::PATH, LOGINS_PATH, RECORDINGS_PATH].contains(&&*path)
        {
            return Err((StatusCode::NOT_FOUND, format!("post to {INTAKE_PATH}")));
        }
        if request.method() != Method::POST {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "use POST".into()));
        }
        let instance = request.headers().get(INSTANCE_HEADER).and_then(|value| value.to_str().ok());
        let instance = instance.filter(|instance| instance.len() <= 128).map(String::from);
        let body = read_body(request).await?;
        // Otherwise a controller that is still starting would answer as if its database were away.
        self.link.settled_standing().await;
        // Check again: the branch may have been revoked while it was sending the body.
        let sender = self.sender(peer).await.ok_or_else(outside)?;
        if path == LOGINS_PATH {
            self.logins.take_report(&sender, &body).await?;
            return Ok(refuse(StatusCode::OK, "stored"));
        }
        if path == RECORDINGS_PATH {
            return Ok(in_json(&self.logins.take_piece(&sender, &body).await?));
        }
        if !self.rate_limit.borrow().allows(now().at, &sender) {
            return Err((StatusCode::TOO_MANY_REQUESTS, "this branch sends too much".into()));
        }
        self.roster.last_requests.borrow_mut().insert(sender.id, now().at);
        let caller = instance.and_then(|instance| self.caller(&sender, instance));
        if path == check_in::PATH {
            let check_in: CheckIn = serde_json::from_slice(&body).map_err(invalid)?;
            self.refuse_boot_key(&sender, had_boot_tunnel).await?;
            let answer = self.take_check_in(&sender, check_in.bounded(), caller).await?;
            // The answer may hold a key, so look again at whose tunnel it would go into.
            self.refuse_boot_key(&sender, false).await?;
            return Ok(in_json(&answer));
        }
        if path == hub::PATH {
            if !sender.hub {
                return Err(forbidden(format!("{} is no hub", sender.name)));
            }
            let verdicts: hub::Verdicts = serde_json::from_slice(&body).map_err(invalid)?;
            self.rate_limit.borrow_mut().charge(now().at, &sender, Sent::CheckIn);
            self.record(&sender, Sign::Verdicts(verdicts.bounded())).await?;
            return Ok(refuse(StatusCode::OK, "stored"));
        }
        let posted: Posted = serde_json::from_slice(&body).map_err(invalid)?;
        let event = &posted.event;
        let is_rescue = (event.alarm, event.state, event.drill)
            == (Alarm::Maintenance, AlarmState::Raised, false);
        if !is_rescue {
            self.refuse_boot_key(&sender, had_boot_tunnel).await?;
        }
        let sign = attributed(&sender, posted.bounded().map_err(invalid)?, caller)?;
        let mut response = refuse(StatusCode::OK, "stored");
        let outcome = self.record(&sender, sign).await?;
        if is_rescue && outcome.is_news {
            self.gateway.load.borrow_mut().note_rescue(now().at);
        }
        if outcome.is_kept {
            response.headers_mut().insert(KEPT_HEADER, HeaderValue::from(1));
        }
        Ok(response)
    }

    async fn answer_joiner(
        &self,
        peer: IpAddr,
        request: Request<Incoming>,
    ) -> Result<Response, Refused> {
        if (request.method(), request.uri().path()) != (&Method::POST, join::PATH) {
            return Err(forbidden(format!("a join tunnel may only post to {}", join::PATH)));
        }
        if self.joins.is_too_soon(peer) {
            return Ok(in_json(&join::Answer::Waiting("its turn".into())));
        }
        let mut connects = self.roster.connects.subscribe();
        let is_reported = |(): &()| self.roster.branches.borrow().joiner_at(peer).is_some();
        let _ = tokio::time::timeout(REPORT_LAG, connects.wait_for(is_reported)).await;
        let body = read_body(request).await?;
        self.link.settled_standing().await;
        let joiner = self.roster.branches.borrow().joiner_at(peer).cloned();
        let joiner = joiner.ok_or_else(|| forbidden("boxes join only through a join tunnel"))?;
        Ok(in_json(&self.joins.answer(joiner, &body).await?))
    }

    /// Returns the branch whose management IP is `peer`, if that branch has a tunnel now. This
    /// proves who sent a request: replies to the address go into the tunnel, so nobody else can
    /// complete a TCP connection from it.
    async fn sender(&self, peer: IpAddr) -> Option<Branch> {
        let mut connects = self.roster.connects.subscribe();
        let connected = async {
            loop {
                let branch = self.roster.branches.borrow().with_address(peer)?;
                if self.roster.branches.borrow().is_connected(&branch) {
                    return Some(branch);
                }
                connects.changed().await.ok()?;
            }
        };
        tokio::time::timeout(REPORT_LAG, connected).await.ok()?
    }

    /// Fails if the request may have come from an initramfs, through a tunnel of the boot key.
    async fn refuse_boot_key(&self, sender: &Branch, had_boot_tunnel: bool) -> Result<(), Refused> {
        if sender.boot.is_none() {
            return Ok(());
        }
        self.roster.catch_up_with_charon().await.map_err(unavailable)?;
        let branches = self.roster.branches.borrow();
        if had_boot_tunnel || branches.has_boot_tunnel(sender) || !branches.is_connected(sender) {
            return Err(forbidden(format!("an initramfs may only raise {}", Alarm::Maintenance)));
        }
        Ok(())
    }

    fn caller(&self, sender: &Branch, instance: String) -> Option<Caller> {
        let (number, _) = self.roster.branches.borrow().newest_tunnel(sender)?;
        let tunnel = fingerprint(format!("{} {number}", self.config().own.address));
        Some(Caller { instance, tunnel: tunnel.cast_signed() })
    }

    /// Stores an event or a check-in from `sender`, and returns once it is on disk.
    async fn record(&self, sender: &Branch, sign: Sign) -> Result<Outcome, Refused> {
        let deadline = tokio::time::Instant::now() + COMMIT_TIMEOUT;
        let is_event = matches!(sign, Sign::Event { .. } | Sign::Relayed { .. });
        let recorded = self.link.record(Content::sign(sender, sign)).await;
        let Recorded { outcome, ticket } = recorded.map_err(unavailable)?;
        match outcome.refusal {
            Some(refusal @ Refusal::TooManyAlarms) => return Err(invalid(refusal)),
            Some(refusal) => return Err(forbidden(refusal)),
            None => {}
        }
        if is_event && outcome.is_news {
            self.rate_limit.borrow_mut().charge(now().at, sender, Sent::Event);
        }
        ticket.on_disk(deadline - tokio::time::Instant::now()).await.map_err(unavailable)?;
        Ok(outcome)
    }

    async fn take_check_in(
        &self,
        branch: &Branch,
        check_in: CheckIn,
        caller: Option<Caller>,
    ) -> Result<Answer, Refused> {
        self.rate_limit.borrow_mut().charge(now().at, branch, Sent::CheckIn);
        if let Some(every) = check_in.report.heartbeat.filter(|_| !check_in.is_trial) {
            let has_beats = check_in.report.heartbeat_problem.is_none();
            locked(&self.link.pulses).check_in(branch.id, now().at, every, has_beats);
        }
        let has_tunnel = |id: &str| self.roster.branches.borrow().tunnels_of(id).next().is_some();
        if let Some(identity) =
            branch.moved_to(&check_in, has_tunnel).filter(|_| !check_in.is_trial)
        {
            self.rotated.borrow_mut().insert(branch.id, (branch.name.clone(), identity.clone()));
            self.has_rotated.notify_one();
        }
        let with_new_keys = self.with_new_keys(branch, &check_in).await;
        let current = with_new_keys.as_ref().unwrap_or(branch);
        let offer = (!check_in.is_trial).then(|| self.offer(current, &check_in)).flatten();
        let snapshot = offer.and_then(|offer| serde_json::to_value(offer).ok());
        let boot = current.boot_credential_for(self.roster.branches.borrow().common(), &check_in);
        let fleet_tag = || self.roster.branches.borrow().common().offer_tag(self.config());
        let is_tagged = self.config().heartbeat.is_some() && self.is_up_to_date();
        let fetched = is_tagged.then(|| current.offer_tag(self.config(), fleet_tag()));
        let Outcome { summons, .. } =
            self.record(branch, Sign::CheckIn { check_in, caller }).await?;
        Ok(Answer { summons, snapshot, boot: boot.map(Box::new), fetched })
    }

    /// Stores the key that the box has made for its rotation, and makes or ends its boot
    /// key. Returns the branch with them. If that fails, the box asks again at its next check-in.
    async fn with_new_keys(&self, branch: &Branch, check_in: &CheckIn) -> Option<Branch> {
        let next_key = branch.next_key_in(check_in);
        let boot_key = branch.boot_key_change(check_in);
        if (next_key.is_none() && boot_key.is_none()) || !self.link.standing.borrow().has_database()
        {
            return None;
        }
        let store = self.link.store.clone();
        let known = branch.clone();
        let stored = blocking(move || {
            let subset = Subset::Only(&[&known.name], None);
            let take = |all: &mut Enrolment| {
                if let Some(is_wanted) = boot_key {
                    all.set_boot_key(&store.config, &known, is_wanted)?;
                }
                next_key.map_or(Ok(()), |key| all.take_next_key(&store.config, &known, key))
            };
            store.database.write(|tx| enrolment::change(tx, &store.config, ITSELF, subset, take))
        });
        let stored = async { stored.await.and(self.link.catch_up().await) }.await;
        stored.inspect_err(|error| tracing::warn!("cannot take a new key: {error:#}")).ok()?;
        // If the box has been replaced meanwhile, the keys are its successor's.
        let current = self.roster.branches.borrow().get(branch.id);
        current.filter(|current| current.replaced_at == branch.replaced_at)
    }

    fn offer(&self, branch: &Branch, check_in: &CheckIn) -> Option<Offer> {
        let branches = self.roster.branches.borrow();
        let tunnel_id = branch.identities().max_by_key(|id| branches.tunnels_of(id).max())?;
        let offer = branch.offer(self.config(), branches.common(), check_in, tunnel_id)?;
        Some(if self.is_up_to_date() { offer } else { offer.without_controllers_and_wans() })
    }

    fn is_up_to_date(&self) -> bool {
        self.config().database.is_none() || self.link.standing.borrow().has_database()
    }

    /// Runs for ever, and withdraws the old key of each branch that has checked in with its new
    /// key.
    async fn finish_rotations(self: Rc<Self>) {
        loop {
            self.has_rotated.notified().await;
            let rotated = self.rotated.take();
            // Without the database, leave the old keys in place. Each branch's next check-in queues
            // that branch here again.
            if self.link.standing.borrow().has_database() {
                let store = self.link.store.clone();
                let finished = blocking(move || {
                    store.database.write(|tx| end_old_keys(tx, &store.config, &rotated))
                });
                let finished = async { finished.await.and(self.link.catch_up().await) }.await;
                finished.unwrap_or_else(|error| tracing::warn!("cannot end an old key: {error:#}"));
            }
            // Each withdrawal of keys makes charon list all its tunnels, so pause to let several
            // branches be handled in one batch.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn config(&self) -> &ControllerConfig {
        &self.link.store.config
    }
}

async fn read_body(request: Request<Incoming>) -> Result<hyper::body::Bytes, Refused> {
    let too_large =
        || (StatusCode::PAYLOAD_TOO_LARGE, "the body exceeds the limit of 64 KiB".into());
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
    let body = body
        .map_err(|error| if error.is::<LengthLimitError>() { too_large() } else { invalid(error) });
    Ok(body?.to_bytes())
}

fn end_old_keys(
    tx: &crate::store::sql::Tx,
    config: &ControllerConfig,
    rotated: &BTreeMap<BranchId, (Label, Identity)>,
) -> Result<()> {
    let names: Vec<&str> = rotated.values().map(|(name, _)| &**name).collect();
    let (ended, _) =
        enrolment::change(tx, config, ITSELF, Subset::Only(&names, None), |enrolment| {
            let ended = rotated
                .iter()
                .filter(|(_, (name, identity))| enrolment.finish_rotation(name, identity));
            Ok(ended.map(|(id, _)| *id).collect::<Vec<_>>())
        })?;
    let note = "has its new key; the old one has ended";
    ledgers::change(tx, config, &ended, |cx, ledger| ledger.note(cx.wall, note)).map(drop)
}

/// Decides whether a posted event is the sender's own, or is relayed by a hub for one of its
/// branches. Refuses an event that the sender is not allowed to post.
fn attributed(sender: &Branch, posted: Posted, caller: Option<Caller>) -> Result<Sign, Refused> {
    let event = &posted.event;
    let is_former =
        |name: &Label| **name == event.branch && event.management_ip == Some(sender.management_ip);
    if event.branch != *sender.name && !sender.former_names.iter().any(is_former) {
        if !sender.hub {
            return Err(forbidden(format!("this tunnel is {}'s", sender.name)));
        }
        return Ok(Sign::Relayed { posted, caller });
    }
    if event.alarm.is_raised_by_controller() {
        return Err(forbidden(format!("only a controller raises and clears {}", event.alarm)));
    }
    if event.management_ip.is_some_and(|named| named != sender.management_ip) {
        return Err(forbidden(format!("this tunnel's address is {}", sender.management_ip)));
    }
    Ok(Sign::Event { posted, caller })
}

/// Names a request in the metrics. A branch chooses the path, so that cannot be a label.
fn kind_of(path: &str) -> &'static str {
    match path {
        INTAKE_PATH => "alarm",
        check_in::PATH | hub::PATH => "check-in",
        join::PATH => "join",
        LOGINS_PATH | RECORDINGS_PATH => "login",
        _ => "other",
    }
}

pub fn invalid(problem: impl ToString) -> Refused {
    (StatusCode::BAD_REQUEST, problem.to_string())
}

fn in_json(answer: &impl serde::Serialize) -> Response {
    respond(StatusCode::OK, "application/json", serde_json::to_string(answer).unwrap_or_default())
}

fn forbidden(why: impl ToString) -> Refused {
    (StatusCode::FORBIDDEN, why.to_string())
}

pub fn unavailable(error: anyhow::Error) -> Refused {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}
