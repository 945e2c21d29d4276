//! While the first path gets no answer, probes the other paths at staggered times (RFC 8305).

use std::cell::RefCell;
use std::future::pending;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use vsup_model::route::{Route, Step};
use vsup_model::wan::Proxy;
use vsup_policy::rounds::Attempt;

use super::Context;
use super::path::Search;
use crate::ipsec::carrier::Candidate;
use crate::net::http::Unauthorized;

/// The delay between the starts of two probes: the Connection Attempt Delay of RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
/// The extra delay before probing a path that has answered and then failed more often than the path
/// that charon is dialling.
const HANDICAP: Duration = Duration::from_secs(3);
/// After this long with no answer, vsup applies the snapshot's settings even to WANs that another
/// program has configured.
const DOUBT_AFTER: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const PROBES_PER_ROUTE: usize = 64;

pub struct Race<'a> {
    context: &'a Context,
    attempt: &'a Attempt,
    began: Instant,
    /// Whether the race seeks a replacement for the present path. Such a race skips paths that have
    /// failed, and does not reconfigure the WANs under a tunnel.
    is_for_detour: bool,
    /// Why the first TLS probe on the attempt's main route failed. It is added to the attempt's
    /// error, because charon's log says nothing about TLS.
    pub tls_problem: RefCell<Option<String>>,
}

/// The state that all routes share during one race, to space out their probes and avoid duplicates.
struct Schedule {
    /// The earliest time at which the next probe may start. The routes wait for this lock in turn,
    /// so each gets its share of the probes.
    next_start: Mutex<Instant>,
    /// The candidates that are being probed. Two routes may have the same path to the same
    /// controller, which needs only one probe.
    probed: RefCell<Vec<Candidate>>,
    leaders_failures: usize,
}

impl<'a> Race<'a> {
    pub fn new(context: &'a Context, attempt: &'a Attempt) -> Self {
        let began = Instant::now();
        let tls_problem = RefCell::default();
        Self { context, attempt, began, is_for_detour: false, tls_problem }
    }

    pub fn for_detour(context: &'a Context, attempt: &'a Attempt) -> Self {
        Self { is_for_detour: true, ..Self::new(context, attempt) }
    }

    /// Returns the first candidate to answer. `dialled` is the candidate that charon is trying.
    pub async fn run(&self, dialled: Option<&Candidate>) -> (Route, Candidate) {
        let Attempt { route, rivals, .. } = self.attempt;
        let schedule = Schedule {
            next_start: Instant::now().into(),
            probed: Vec::from_iter(dialled.cloned()).into(),
            leaders_failures: dialled
                .map_or(0, |leader| self.context.setbacks.borrow().failures(route, leader)),
        };
        // Wait before the first probe, since most attempts get an answer in this time and need no
        // probe.
        sleep(STAGGER).await;
        let rivals = rivals.iter().map(|(after, route)| (*after, route));
        let mut entries = FuturesUnordered::new();
        for (after, route) in [(Duration::ZERO, route)].into_iter().chain(rivals) {
            for proxy in self.context.proxies(route).into_iter().map(Some).chain([None]) {
                entries.push(self.enter(&schedule, self.began + after, route, proxy));
            }
        }
        let doubting = async {
            sleep_until(self.began + DOUBT_AFTER).await;
            self.context.wans.report_timeout(|_| true);
            pending().await
        };
        tokio::select! {
            Some(winner) = entries.next() => winner,
            never = doubting, if !self.is_for_detour => never,
        }
    }

    async fn enter(
        &self,
        schedule: &Schedule,
        at: Instant,
        route: &Route,
        proxy: Option<&Proxy>,
    ) -> (Route, Candidate) {
        sleep_until(at).await;
        self.context.keep_wans(route, self.attempt);
        // List the route's candidate paths now, and again whenever the state of its WAN changes.
        let found = stream::unfold(async {}.boxed_local(), async |due| {
            due.await;
            let changed = route.wan.as_ref().and_then(|wan| self.context.wans.changed(wan));
            let found = match proxy {
                Some(proxy) => self.context.proxied_candidates(route, proxy).await,
                None => self.context.direct_candidates(route, Search::Thorough).await,
            };
            if let (Err(error), Some(proxy)) = (&found, proxy)
                && error.step == Step::Dns
            {
                self.note(route, format!("the proxy {proxy}: {}", error.cause));
            }
            let due = changed.map_or(pending().boxed_local(), FutureExt::boxed_local);
            Some((stream::iter(found.unwrap_or_default()), due))
        });
        let is_new = |candidate: &Candidate| {
            let is_left_out =
                self.is_for_detour && self.context.setbacks.borrow().failures(route, candidate) > 0;
            let is_new = !is_left_out && !schedule.probed.borrow().contains(candidate);
            if is_new {
                schedule.probed.borrow_mut().push(candidate.clone());
            }
            std::future::ready(is_new)
        };
        let started = found.flatten().filter(is_new).then(async |candidate| {
            let mut next_start = schedule.next_start.lock().await;
            sleep_until(*next_start).await;
            *next_start = Instant::now() + STAGGER;
            candidate
        });
        let probes = started.map(|candidate| self.probe(schedule, route, candidate));
        match std::pin::pin!(probes.buffer_unordered(PROBES_PER_ROUTE)).next().await {
            Some(winner) => (route.clone(), winner),
            None => pending().await,
        }
    }

    async fn probe(
        &self,
        schedule: &Schedule,
        route: &Route,
        mut candidate: Candidate,
    ) -> Candidate {
        if self.context.setbacks.borrow().failures(route, &candidate) > schedule.leaders_failures {
            sleep(HANDICAP).await;
        }
        loop {
            self.context.hold_back_rejections(&candidate).await;
            match candidate.probe(&self.context.gauge(route, Some(&candidate.path))).await {
                Ok(way) => {
                    candidate.path.first = way;
                    return candidate;
                }
                // Asking again would not help, and could lock the account.
                Err(error) if error.is::<Unauthorized>() => {
                    self.tls_problem.replace(Some(format!("{error:#}")));
                    return pending().await;
                }
                Err(error) => self.note(route, format!("{error:#}")),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    fn note(&self, route: &Route, problem: String) {
        if *route == self.attempt.route {
            self.tls_problem.borrow_mut().get_or_insert(problem);
        }
    }
}
