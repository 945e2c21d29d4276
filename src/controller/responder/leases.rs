//! Whether charon can get addresses by DHCP just now.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::dhcp;
use crate::controller::Shared;
use crate::model::backoff;

/// These ignore what arrives on loopback.
const DEAF_VERSIONS: [&str; 2] = ["5.9.14", "6.0.0"];
/// How long charon asks before it lets a handshake end with no address.
const CHARON_DHCP_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 3600);

pub struct Leases {
    shared: Rc<Shared>,
    /// With the time that it started. It runs on through a pause, for handshakes under way.
    server: Option<(dhcp::Server, Instant)>,
    backlog: Option<Obstacle>,
    failures: u32,
}

enum Obstacle {
    /// With the reason, until that has been logged.
    Durability(Option<String>),
    Until(Instant),
}

impl Leases {
    pub fn new(shared: Rc<Shared>) -> Self {
        let is_ipv6 = shared.config.pool.addr().is_ipv6();
        let backlog = is_ipv6.then(|| Obstacle::Durability(Some("the pool is IPv6".into())));
        Self { shared, server: None, backlog, failures: 0 }
    }

    pub fn consider_charon<'a>(
        &mut self,
        version: &str,
        mut plugins: impl Iterator<Item = &'a str>,
    ) {
        let why = if DEAF_VERSIONS.contains(&version) {
            format!("strongSwan {version} takes no lease on loopback")
        } else if !plugins.any(|plugin| plugin == dhcp::PLUGIN) {
            "charon has no dhcp plugin; it is in libcharon-extra-plugins".into()
        } else {
            return;
        };
        self.backlog = Some(Obstacle::Durability(Some(why)));
        self.stop();
    }

    /// Starts the server if it can. Says whether charon is to rely on it.
    pub fn offer(&mut self) -> bool {
        match &mut self.backlog {
            Some(Obstacle::Durability(why)) => {
                why.take().inspect(|why| tracing::info!("each branch needs two handshakes: {why}"));
                return false;
            }
            Some(Obstacle::Until(end)) if Instant::now() < *end => return false,
            Some(Obstacle::Until(_)) | None => self.backlog = None,
        }
        if self.server.is_none() {
            match dhcp::Server::start(self.shared.clone()) {
                Ok(server) => self.server = Some((server, Instant::now())),
                Err(error) => self.pause(&format!("{error:#}")),
            }
        }
        self.server.is_some()
    }

    pub fn stop(&mut self) {
        self.server = None;
    }

    pub fn saw_one_given(&mut self) {
        self.failures = 0;
    }

    /// A handshake that began before the server did says nothing against it.
    pub fn saw_none_given(&mut self) {
        let was_asked = |(_, started): &(_, Instant)| started.elapsed() >= CHARON_DHCP_TIMEOUT;
        if self.backlog.is_none() && self.server.as_ref().is_some_and(was_asked) {
            self.pause("charon got no lease; is UDP on lo filtered?");
        }
    }

    fn pause(&mut self, why: &str) {
        let pause =
            backoff::wait(FIRST_PAUSE, self.failures, LONGEST_PAUSE, &mut fastrand::Rng::new());
        tracing::warn!("for now, each branch needs two handshakes: {why}");
        self.backlog = Some(Obstacle::Until(Instant::now() + pause));
        self.failures += 1;
    }
}
