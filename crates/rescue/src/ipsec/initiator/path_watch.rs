//! Watches the path of a tunnel that is up, and moves the tunnel off one that is bad:
//!
//! - A *narrow* path drops full-size packets. Until another is found, the tunnel uses small ones.
//! - A *mute* path has passed the handshake, but passes none of the tunnel's packets.
//! - A metered WAN is left once another works again.

use std::future::pending;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use vsup_model::endpoint::HttpUrl;
use vsup_model::login::Trial;
use vsup_model::route::{Route, Step, StepError};
use vsup_policy::rounds::Attempt;

use super::race::Race;
use super::setbacks::Setback;
use super::{Context, Initiator, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::packet_probe;
use crate::ipsec::packet_probe::Finding;
use crate::net::tunnel_end::TunnelEnd;
use crate::wan::netlink::PacketSize;

const DROPS_FULL_SIZE: &str = "the path drops full-size packets";
const CARRIES_NOTHING: &str = "the tunnel carries no packets";
const WARNING: &str = "narrow path";
/// In a rescue, how long to wait before testing a new tunnel with full-size packets, so that the
/// alarm is sent first.
const ALARMS_HEAD_START: Duration = Duration::from_millis(500);
/// The pauses between size probes double from the first to the longest, unless one shows all well.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// How often an idle tunnel is asked for a sign of life.
const KNOCK_EVERY: Duration = Duration::from_secs(150);
/// A tunnel that has worked is opened anew once it has been mute for so long.
const MUTE_LIMIT: Duration = Duration::from_secs(120);
/// How soon a better path is looked for again.
const SEARCH_AFTER: Duration = Duration::from_secs(60);
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(15 * 60);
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

    /// Returns once the tunnel should move, with the path to move to and why, or be opened anew.
    pub(super) async fn watch_path(
        &self,
        attempt: &Attempt,
        record: &TunnelRecord,
        address: IpAddr,
    ) -> Result<(Detour, StepError), StepError> {
        if !attempt.proves_path_first {
            sleep(ALARMS_HEAD_START).await;
        }
        let (detour, reason) = tokio::select! {
            found = self.until_bad(attempt, record, address) => found?,
            detour = self.until_unmetered(attempt, &record.route, address) => {
                (detour, "a WAN that is not metered works")
            }
        };
        Ok((detour, Step::Tunnel.failed(reason)))
    }

    async fn until_bad(
        &self,
        attempt: &Attempt,
        record: &TunnelRecord,
        address: IpAddr,
    ) -> Result<(Detour, &'static str), StepError> {
        let note_setback = || {
            self.setbacks.borrow_mut().note(&record.route, record.candidate.as_ref(), Setback::Esp)
        };
        let mut has_carried = false;
        let mut mute_since = None;
        let mut pause = FIRST_PAUSE;
        loop {
            let began = Instant::now();
            let finding = self.probe(record, address).await;
            let is_mute = finding == Finding::Mute && self.last_heard.get() < Some(began);
            if is_mute {
                // A tunnel that has worked is not moved for one brief outage.
                if mute_since.is_some() || !has_carried {
                    note_setback();
                    if let Some(detour) = self.find_any_detour(attempt).await {
                        return Ok((detour, CARRIES_NOTHING));
                    }
                }
                if has_carried && mute_since.get_or_insert(began).elapsed() >= MUTE_LIMIT {
                    return Err(Step::Alarm.failed(CARRIES_NOTHING));
                }
            } else {
                has_carried = true;
                mute_since = None;
            }
            if finding == Finding::Dropped {
                note_setback();
                if let Some(detour) = self.while_narrow(attempt, record, address).await {
                    return Ok((detour, DROPS_FULL_SIZE));
                }
                self.program.warnings.set(WARNING, None);
            }
            self.verdict.send_replace(PathVerdict::NotNarrow);
            sleep(FIRST_PAUSE).await;
            pause = match finding {
                _ if is_mute => Duration::ZERO,
                Finding::Carried => LONGEST_PAUSE,
                Finding::Dropped => SEARCH_AFTER,
                Finding::Mute | Finding::Unknown if pause == LONGEST_PAUSE => FIRST_PAUSE,
                Finding::Mute | Finding::Unknown => {
                    (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE / 2)
                }
            };
            let _ = timeout(pause, self.until_in_doubt(record, address)).await;
        }
    }

    /// Waits until a connection through the tunnel is new or stuck, or the controller does not answer one.
    async fn until_in_doubt(&self, record: &TunnelRecord, address: IpAddr) {
        let intake = record.route.controller.alarm_url.as_ref().and_then(HttpUrl::socket);
        while timeout(KNOCK_EVERY, self.doubt.notified()).await.is_err() {
            let Some(intake) = intake else { continue };
            let rescue = self.namespace();
            let end = TunnelEnd { address, namespace: rescue.as_ref().map(|own| &own.namespace) };
            if !packet_probe::is_answered(end, intake, self.gauge_of(record).round_trip()).await {
                return;
            }
        }
    }

    /// If the tunnel is on a metered WAN, waits until a controller answers on another while nobody
    /// is logged in.
    async fn until_unmetered(&self, attempt: &Attempt, present: &Route, address: IpAddr) -> Detour {
        // The attempt's rivals lack the WANs that it has given up on, and an adopted one has none.
        let named = present
            .snapshot
            .wans
            .iter()
            .map(|wan| Route { wan: Some(wan.clone()), ..present.clone() });
        let rivals = attempt.rivals.iter().map(|(_, route)| route).chain([&attempt.route]);
        let mut others = named.chain(rivals.cloned()).filter(|route| !route.is_metered());
        let Some(route) = others.next().filter(|_| present.is_metered()) else {
            return pending().await;
        };
        let rivals = others.map(|route| (Duration::ZERO, route)).collect();
        let search = Attempt { route, rivals, ..attempt.clone() };
        loop {
            sleep(SEARCH_AFTER).await;
            if let Some(detour) = self.find_detour_unless_in_use(&search, address).await {
                return detour;
            }
            self.wans.report_timeout(|wan| wan.metered.is_none());
        }
    }

    /// Uses small packets while the current path drops full-size ones, and looks for an
    /// alternative. Returns another path once one answers, or `None` once the current path carries
    /// full-size packets again.
    async fn while_narrow(
        &self,
        attempt: &Attempt,
        record: &TunnelRecord,
        address: IpAddr,
    ) -> Option<Detour> {
        self.resize_packets(PacketSize::Small).await;
        if let Some(detour) = self.find_detour(attempt).await {
            return Some(detour);
        }
        self.program.warnings.set(WARNING, Some(no_better_path()));
        self.verdict.send_replace(PathVerdict::Narrow);
        let mut pause = SEARCH_AFTER;
        loop {
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_SEARCH_PAUSE);
            if !self.is_in_use(address).await {
                self.resize_packets(PacketSize::Full).await;
                if self.probe(record, address).await == Finding::Carried {
                    return None;
                }
            }
            // Reduce the packet size again, since charon may have restored its full-size routes.
            self.resize_packets(PacketSize::Small).await;
            if let Some(detour) = self.find_detour_unless_in_use(attempt, address).await {
                return Some(detour);
            }
        }
    }

    async fn is_in_use(&self, address: IpAddr) -> bool {
        !self.sockets(address).await.inbound.is_empty()
    }

    async fn find_detour_unless_in_use(
        &self,
        attempt: &Attempt,
        address: IpAddr,
    ) -> Option<Detour> {
        if self.is_in_use(address).await {
            return None;
        }
        let detour = self.find_detour(attempt).await?;
        (!self.is_in_use(address).await).then_some(detour)
    }

    /// Looks for an alternative path, by probing those that have not failed yet. Returns the first
    /// to answer within `DETOUR_SEARCH`. A tunnel that is up is not disturbed.
    pub(super) async fn find_detour(&self, attempt: &Attempt) -> Option<Detour> {
        timeout(DETOUR_SEARCH, self.find_any_detour(attempt)).await.ok()?
    }

    /// Like [`Self::find_detour`], but searches for as long as an attempt does. That takes in the
    /// slow paths, and the WANs that are tried last.
    pub(super) async fn find_any_detour(&self, attempt: &Attempt) -> Option<Detour> {
        let race = Race::for_detour(self, attempt);
        tokio::select! {
            (route, candidate) = Box::pin(race.run(None)) => Some(Detour(route, candidate)),
            () = self.out_of_time(attempt.id, Instant::now()) => None,
        }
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

    async fn probe(&self, record: &TunnelRecord, address: IpAddr) -> Finding {
        let rescue = self.namespace();
        let end = TunnelEnd { address, namespace: rescue.as_ref().map(|rescue| &rescue.namespace) };
        let round_trip = self.gauge_of(record).round_trip();
        Box::pin(packet_probe::probe(end, &record.route.controller, round_trip)).await
    }
}

fn no_better_path() -> String {
    format!(
        "{DROPS_FULL_SIZE}, and no other path answers; a rescue falls back on small packets. \
         Let UDP of 1280 bytes through both ways, or open the controller's tls_port"
    )
}
