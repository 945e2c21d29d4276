//! Tracks whether charon can currently get the branches' addresses from the controller by DHCP.

use std::net::IpAddr;
use std::time::Duration;

use vsup_model::time::Moment;
use vsup_policy::backoff;

use super::{Action, Context};

/// The versions of strongSwan that ignore DHCP on loopback.
const UNFIT_VERSIONS: [&str; 2] = ["5.9.14", "6.0.0"];
/// How long charon waits for a DHCP lease before it completes a handshake with no address.
const CHARON_DHCP_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

pub struct Leases {
    /// When the DHCP server started. The server keeps running while leases are paused, to answer
    /// handshakes that are under way.
    serving_since: Option<Moment>,
    obstacle: Option<Obstacle>,
    failures: u32,
    /// When charon last asked about an identity that is not enrolled, and so got no answer.
    ignored_at: Option<Moment>,
}

enum Obstacle {
    /// DHCP can never work with this charon. Holds the reason until it has been logged.
    Permanent(Option<String>),
    Until(Moment),
}

impl Leases {
    pub fn new(pool: IpAddr, version: &str, has_plugin: bool) -> Self {
        let why = if pool.is_ipv6() {
            Some("the pool is IPv6".into())
        } else if UNFIT_VERSIONS.contains(&version) {
            Some(format!("strongSwan {version} takes no lease on loopback"))
        } else if !has_plugin {
            Some("charon has no dhcp plugin; it is in libcharon-extra-plugins".into())
        } else {
            None
        };
        let obstacle = why.map(Some).map(Obstacle::Permanent);
        Self { serving_since: None, obstacle, failures: 0, ignored_at: None }
    }

    /// Returns whether charon should get the branches' addresses from the controller's DHCP server.
    pub fn offer(&mut self, cx: &mut Context) -> bool {
        match &mut self.obstacle {
            Some(Obstacle::Permanent(why)) => {
                if let Some(why) = why.take() {
                    cx.act(Action::ServeDhcp(false));
                    cx.act(Action::Info(format!("each branch needs two handshakes: {why}")));
                }
                return false;
            }
            Some(Obstacle::Until(end)) if !cx.reached(*end) => return false,
            Some(Obstacle::Until(_)) | None => self.obstacle = None,
        }
        if self.serving_since.is_none() {
            self.serving_since = Some(cx.now);
            cx.act(Action::ServeDhcp(true));
        }
        true
    }

    pub fn stop(&mut self, cx: &mut Context) {
        if self.serving_since.take().is_some() {
            cx.act(Action::ServeDhcp(false));
        }
    }

    pub fn server_failed(&mut self, cx: &mut Context, why: &str) {
        self.serving_since = None;
        self.pause(cx, why);
    }

    pub fn saw_one_given(&mut self) {
        self.failures = 0;
    }

    pub fn ignored_a_request(&mut self, now: Moment) {
        self.ignored_at = Some(now);
    }

    /// Pauses the use of DHCP after charon has timed out waiting for a lease. The timeout does not
    /// count if the request may predate the server, or if the server ignored it on purpose.
    pub fn timed_out(&mut self, cx: &mut Context) {
        let is_past = |at: Moment| cx.now.since(at) >= CHARON_DHCP_TIMEOUT;
        let was_asked =
            self.serving_since.is_some_and(is_past) && self.ignored_at.is_none_or(is_past);
        if self.obstacle.is_none() && was_asked {
            self.pause(cx, "charon got no lease; is UDP on lo filtered?");
        }
    }

    fn pause(&mut self, cx: &mut Context, why: &str) {
        let pause = backoff::wait(FIRST_PAUSE, self.failures, LONGEST_PAUSE, cx.rng);
        cx.act(Action::Warn(format!("for now, each branch needs two handshakes: {why}")));
        self.obstacle = Some(Obstacle::Until(cx.now + pause));
        self.failures += 1;
    }
}
