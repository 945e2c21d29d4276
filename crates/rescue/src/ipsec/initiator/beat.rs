//! Sends one beat. It goes by the box's routes as they are, to addresses that are already known, so
//! it sets up no WAN, asks no DNS server and starts no process.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout, timeout_at};
use vsup_model::endpoint::{Host, HostPort};
use vsup_model::heartbeat::{Beat, Cookie, Key, PORT};
use vsup_model::route::{Route, Way};
use vsup_model::snapshot::ControllerKey;
use vsup_policy::beats::{Heard, Order, Origin, Outcome};
use vsup_policy::rounds::InitiatorReport;

use super::{Context, Initiator};
use crate::ipsec::carrier::{Candidate, Carrier, Transport};
use crate::wan::gauge::Gauge;
use crate::wan::path::Path;

/// How long a way has to itself before the next is tried too, unless answers have been slower.
const HEAD_START: Duration = Duration::from_millis(500);
const RESEND_AFTER: Duration = Duration::from_secs(2);
/// The bounds of the wait for an answer, once every way has been tried.
const SHORTEST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// After so many beats, the ways are tried in their usual order again. So branches return to their
/// first controller and to UDP.
const BEATS_ON_A_DETOUR: u32 = 10;
/// The most answers in a row that may turn a beat's cookie down.
const COOKIE_TRIES: u32 = 3;

#[derive(Default)]
pub struct Memory {
    cookies: BTreeMap<ControllerKey, Cookie>,
    /// The way that was last answered, and for how many more beats it comes first.
    winner: Option<(Target, u32)>,
    round_trip: Duration,
}

/// One way to one controller.
#[derive(Clone, PartialEq)]
struct Target {
    route: Route,
    remote: IpAddr,
    transport: Transport,
    way: Way,
}

type Gauges = std::cell::RefCell<BTreeMap<String, Rc<Gauge>>>;

impl Initiator {
    /// Sends the beat in the background. Its outcome comes as [`InitiatorReport::Beaten`].
    pub fn beat(&self, order: Order) {
        let context = self.context.clone();
        spawn_local(async move {
            let gauges = Gauges::default();
            let heard = context.race_beats(&order, &gauges).await;
            let bytes = gauges.take().into_iter().map(|(wan, gauge)| (wan, gauge.take_bytes()));
            let outcome = Outcome {
                heard: heard.map_err(|error| format!("{error:#}")),
                bytes: bytes.collect(),
            };
            context.report(InitiatorReport::Beaten(outcome.into()));
        });
    }
}

impl Context {
    async fn race_beats(&self, order: &Order, gauges: &Gauges) -> Result<Heard> {
        let key = Key::new(&order.snapshot.credential.secret());
        let mut targets = self.beat_targets(order);
        let head_start = HEAD_START.max(3 * self.beat_memory.borrow().round_trip);
        let favourite = self.beat_memory.borrow().winner.clone().filter(|(_, left)| *left > 0);
        if let Some(place) =
            targets.iter().position(|target| Some(target) == favourite.as_ref().map(|it| &it.0))
        {
            targets[..=place].rotate_right(1);
        }
        let mut failure = anyhow!("no controller's address is known");
        let mut tries = FuturesUnordered::new();
        for (place, target) in targets.iter().enumerate() {
            let key = &key;
            tries.push(async move { (target, self.beat_at(target, order, key, gauges).await) });
            let last_wait = (order.beat.every.0 / 2).clamp(SHORTEST_WAIT, LONGEST_WAIT);
            let is_last = place + 1 == targets.len();
            let end = Instant::now() + if is_last { last_wait.max(head_start) } else { head_start };
            while let Ok(Some((target, outcome))) = timeout_at(end, tries.next()).await {
                match outcome {
                    Ok(heard) => {
                        let left = favourite.filter(|(known, _)| known == target);
                        let left = left.map_or(BEATS_ON_A_DETOUR, |(_, left)| left - 1);
                        self.beat_memory.borrow_mut().winner = Some((target.clone(), left));
                        return Ok(heard);
                    }
                    Err(error) => failure = error,
                }
            }
        }
        if !tries.is_empty() {
            bail!("no controller answers its beats, on UDP port {PORT} or by TLS");
        }
        Err(failure)
    }

    /// Lists the ways to try, so that many controllers do not delay a second transport, or the
    /// reverse.
    fn beat_targets(&self, order: &Order) -> Vec<Target> {
        let mut ranked = Vec::new();
        let controllers = order.snapshot.controllers.iter();
        for (place, controller) in controllers.filter(|it| it.alarm_url.is_some()).enumerate() {
            let route = Route {
                name: order.name.clone(),
                snapshot: order.snapshot.clone(),
                controller: controller.clone(),
                wan: None,
            };
            let reached = self.memory.borrow().controllers.get(&controller.key()).copied();
            let remote =
                reached.map(|reached| reached.address).or(self.known_address(&controller.address));
            let mut transports = vec![(remote, Transport::Udp(PORT))];
            if let Some(port) = controller.tls_port {
                let server = HostPort { host: controller.address.clone(), port: port.get() };
                let tls = |proxy| Transport::Tls { controller: server.clone(), proxy };
                transports.push((remote, tls(None)));
                for proxy in order.snapshot.wans.iter().filter_map(|wan| wan.proxy.clone()) {
                    transports.push((self.known_address(&proxy.address.host), tls(Some(proxy))));
                }
            }
            let mut rank = place;
            for (remote, transport) in transports {
                let Some(remote) = remote else { continue };
                for way in [Way::Box, Way::Beside] {
                    let transport = transport.clone();
                    ranked.push((rank, Target { route: route.clone(), remote, transport, way }));
                    rank += 1;
                }
            }
        }
        // Among equals, another controller comes before another transport.
        ranked.reverse();
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, target)| target).collect()
    }

    fn known_address(&self, host: &Host) -> Option<IpAddr> {
        match host {
            Host::Address(address) => Some(*address),
            Host::Name(name) => self.resolver.known(name).first().copied(),
        }
    }

    async fn beat_at(
        &self,
        target: &Target,
        order: &Order,
        key: &Key,
        gauges: &Gauges,
    ) -> Result<Heard> {
        let path = self.network.chosen_path(target.remote).await?;
        let wan = self.wan_name(&target.route, Some(&path));
        let every = order.every(&wan, matches!(target.transport, Transport::Tls { .. }));
        let gauge = gauges.borrow_mut().entry(wan).or_default().clone();
        // With a next hop, the carrier opens a packet socket too.
        let next_hop = path.next_hop.filter(|_| target.way == Way::Beside);
        let candidate = Candidate {
            path: Path { next_hop, first: target.way, ..path },
            transport: target.transport.clone(),
        };
        let mut carrier = Box::pin(Carrier::open(&candidate, &gauge)).await?;
        let controller = target.route.controller.key();
        for _ in 0..COOKIE_TRIES {
            let cookie = self.beat_memory.borrow().cookies.get(&controller).copied();
            let beat = Beat { every, cookie: cookie.unwrap_or_default(), ..order.beat };
            let sealed = key.seal_beat(&beat).context("cannot get random bytes")?;
            let asked = Instant::now();
            let mut wait = RESEND_AFTER;
            carrier.send(PORT, &sealed);
            let answer = loop {
                match timeout(wait, carrier.receive()).await {
                    Ok(received) => match key.open_answer(&sealed, &received?.1) {
                        Some(answer) => break answer,
                        None => continue,
                    },
                    Err(_) => carrier.send(PORT, &sealed),
                }
                wait *= 2;
            };
            let mut memory = self.beat_memory.borrow_mut();
            memory.cookies.insert(controller.clone(), answer.cookie);
            memory.round_trip = asked.elapsed().min(RESEND_AFTER);
            if answer.advice.is_some() {
                let gateway = path.next_hop.map(|hop| hop.address);
                let origin = Origin { address: path.local, gateway };
                let carrier = target.transport.shown(carrier.way());
                return Ok(Heard { controller, carrier, origin, every, answer });
            }
        }
        bail!("the controller counts no beat; does a second box have this key?")
    }
}
