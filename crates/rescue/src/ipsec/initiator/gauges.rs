//! Reports the bytes that each WAN has carried, and gives a slow path the time that it needs.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use vsup_model::route::Route;
use vsup_policy::rounds::{AttemptId, InitiatorReport, TunnelEvent};

use super::{Context, TunnelRecord};
use crate::ipsec::relay;
use crate::wan::gauge::Gauge;
use crate::wan::path::Path;

/// The time for a search or a handshake, unless an answer has been slow.
pub const ATTEMPT: Duration = Duration::from_secs(10);
/// The round trips of a handshake by TLS through a proxy, with two to spare.
const ROUND_TRIPS: u32 = 8;
const LONGEST_ATTEMPT: Duration = Duration::from_secs(80);
/// The policy gives up on an attempt that reports nothing for four times as long.
pub const BUSY_EVERY: Duration = Duration::from_secs(5);

impl Context {
    /// The name of the WAN that `path` is on. Empty if that is unknown.
    pub(super) fn wan_name(&self, route: &Route, path: Option<&Path>) -> String {
        let under_path = || self.wan_names.borrow().get(&path?.next_hop?.link).cloned();
        route.wan.as_ref().map(ToString::to_string).or_else(under_path).unwrap_or_default()
    }

    pub(super) fn gauge(&self, route: &Route, path: Option<&Path>) -> Rc<Gauge> {
        self.gauges.borrow_mut().entry(self.wan_name(route, path)).or_default().clone()
    }

    pub(super) fn gauge_of(&self, record: &TunnelRecord) -> Rc<Gauge> {
        self.gauge(&record.route, record.candidate.as_ref().map(|candidate| &candidate.path))
    }

    pub(super) fn report_traffic(&self) {
        for (wan, gauge) in self.gauges.borrow().iter().filter(|(_, gauge)| gauge.has_bytes()) {
            self.report(InitiatorReport::Traffic(wan.clone(), gauge.take_bytes()));
        }
    }

    pub(super) fn take_relay_report(&self, report: relay::Report) {
        let Some(mut record) = self.record.borrow().clone() else { return };
        match (report, &mut record.relay) {
            (relay::Report::Bytes(bytes), _) => {
                self.gauge_of(&record).add(bytes);
                self.report_traffic();
            }
            (relay::Report::Way(way), Some(relay)) => {
                relay.way = way;
                self.store(record);
            }
            (relay::Report::Way(_), None) => {}
        }
    }

    /// Waits until the time for what `began` is over. That time grows with the slowest answer that
    /// the attempt has had.
    pub(super) async fn out_of_time(&self, id: AttemptId, began: Instant) {
        sleep_until(began + ATTEMPT).await;
        loop {
            let slowest = self.gauges.borrow().values().map(|gauge| gauge.round_trip()).max();
            let end = began + (ROUND_TRIPS * slowest.unwrap_or_default()).min(LONGEST_ATTEMPT);
            if end <= Instant::now() {
                return;
            }
            self.report(InitiatorReport::Tunnel(id, TunnelEvent::Busy));
            sleep_until(end.min(Instant::now() + BUSY_EVERY)).await;
        }
    }
}
