//! Handles a narrow path, meaning one that drops the tunnel's full-size packets. The tunnel moves
//! to another path, and uses small packets until one is found.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use vsup_model::login::Trial;
use vsup_model::route::Route;
use vsup_policy::rounds::Attempt;

use super::race::Race;
use super::setbacks::Setback;
use super::{Context, Initiator, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::packet_probe;
use crate::ipsec::packet_probe::Finding;
use crate::net::tunnel_end::TunnelEnd;
use crate::wan::netlink::PacketSize;

pub const DROPS_FULL_SIZE: &str = "the path drops full-size packets";
const WARNING: &str = "narrow path";
/// In a rescue, how long to wait before testing a new tunnel with full-size packets, so that the
/// alarm is sent first.
const ALARMS_HEAD_START: Duration = Duration::from_millis(500);
const PROBE_EVERY: Duration = Duration::from_secs(60);
const RETRY_UNKNOWN_AFTER: Duration = Duration::from_secs(10);
const DETOUR_SEARCH: Duration = Duration::from_secs(5);

/// Another way to open the tunnel, which has answered a probe and should replace the present one: a
/// controller and a WAN, with the address and the carrier by which that controller answered.
pub struct Detour(pub Route, pub Candidate);

/// Whether the current tunnel's path is narrow, meaning that it drops full-size packets.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum PathVerdict {
    #[default]
    Pending,
    NotNarrow,
    /// The path drops full-size packets, and no other path has answered.
    Narrow,
}

impl Initiator {
    /// Runs `trial`, a test login, unless the tunnel's path drops the full-size packets that a
    /// shell needs; in that case, yields a failure. The test login cannot detect this itself,
    /// because it runs on the box and does not cross the path.
    pub fn unless_narrow<T: Future<Output = Trial>>(
        &self,
        trial: T,
    ) -> impl Future<Output = Trial> + use<T> {
        let context = self.context.clone();
        async move {
            match context.path_verdict().await {
                PathVerdict::Narrow => Trial::Failed(no_better_path()),
                PathVerdict::Pending | PathVerdict::NotNarrow => trial.await,
            }
        }
    }
}

impl Context {
    /// Waits for the first result of probing the present tunnel with full-size packets.
    pub(super) async fn path_verdict(&self) -> PathVerdict {
        let mut verdicts = self.verdict.subscribe();
        let verdict = verdicts.wait_for(|verdict| *verdict != PathVerdict::Pending).await;
        verdict.map_or(PathVerdict::Pending, |verdict| *verdict)
    }

    /// Keeps testing whether the tunnel's path carries full-size packets. Returns only if it does
    /// not and another path has answered, to which the tunnel should move.
    pub(super) async fn watch_path(
        &self,
        attempt: &Attempt,
        record: &TunnelRecord,
        address: IpAddr,
    ) -> Detour {
        if !attempt.proves_path_first {
            sleep(ALARMS_HEAD_START).await;
        }
        loop {
            self.until_packets_are_dropped(&record.route, address).await;
            let candidate = record.candidate.as_ref();
            self.setbacks.borrow_mut().note(&record.route, candidate, Setback::Narrow);
            if let Some(detour) = self.while_narrow(attempt, &record.route, address).await {
                return detour;
            }
            self.program.warnings.set(WARNING, None);
            self.verdict.send_replace(PathVerdict::NotNarrow);
        }
    }

    /// Uses small packets while the current path drops full-size ones, and looks for an
    /// alternative. Returns another path once one answers, or `None` once the current path carries
    /// full-size packets again.
    async fn while_narrow(
        &self,
        attempt: &Attempt,
        route: &Route,
        address: IpAddr,
    ) -> Option<Detour> {
        self.resize_packets(PacketSize::Small).await;
        if let Some(detour) = self.find_detour(attempt).await {
            return Some(detour);
        }
        self.program.warnings.set(WARNING, Some(no_better_path()));
        self.verdict.send_replace(PathVerdict::Narrow);
        let is_in_use = async || !self.sockets(address).await.inbound.is_empty();
        loop {
            sleep(PROBE_EVERY).await;
            if !is_in_use().await {
                self.resize_packets(PacketSize::Full).await;
                if self.probe(route, address).await == Finding::Carried {
                    return None;
                }
            }
            // Reduce the packet size again, since charon may have restored its full-size routes.
            self.resize_packets(PacketSize::Small).await;
            if !is_in_use().await
                && let Some(detour) = self.find_detour(attempt).await
                && !is_in_use().await
            {
                return Some(detour);
            }
        }
    }

    /// Looks for an alternative path, by probing those that have not failed yet. Returns the first
    /// to answer within `DETOUR_SEARCH`. A tunnel that is up is not disturbed.
    pub(super) async fn find_detour(&self, attempt: &Attempt) -> Option<Detour> {
        let deadline = Instant::now() + DETOUR_SEARCH;
        let race = Race::for_detour(self, attempt, deadline);
        let (route, candidate) = timeout_at(deadline, Box::pin(race.run(None))).await.ok()?;
        Some(Detour(route, candidate))
    }

    pub(super) fn forget_path(&self) {
        self.verdict.send_replace(PathVerdict::Pending);
        self.network.packet_size.set(PacketSize::Full);
        self.program.warnings.set(WARNING, None);
    }

    /// Sets the MTU and MSS on the tunnel's routes. TCP at the far end then uses that size too,
    /// since each new connection announces the route's MSS to its peer.
    pub(super) async fn resize_packets(&self, size: PacketSize) {
        let rescue = self.namespace();
        let netlink = rescue.as_ref().map(|rescue| &rescue.netlink);
        if let Err(error) = self.network.resize_packets(size, netlink).await {
            tracing::warn!("{error:#}");
        }
    }

    async fn probe(&self, route: &Route, address: IpAddr) -> Finding {
        let rescue = self.namespace();
        let end = TunnelEnd { address, namespace: rescue.as_ref().map(|rescue| &rescue.namespace) };
        Box::pin(packet_probe::probe(end, &route.controller)).await
    }

    async fn until_packets_are_dropped(&self, route: &Route, address: IpAddr) {
        loop {
            let pause = match self.probe(route, address).await {
                Finding::Dropped => return,
                Finding::Carried => PROBE_EVERY,
                Finding::Unknown => RETRY_UNKNOWN_AFTER,
            };
            self.verdict.send_replace(PathVerdict::NotNarrow);
            sleep(pause).await;
        }
    }
}

fn no_better_path() -> String {
    format!(
        "{DROPS_FULL_SIZE}, and no other path answers; a rescue falls back on small packets. \
         Let UDP of 1280 bytes through both ways, or open the controller's tls_port"
    )
}
