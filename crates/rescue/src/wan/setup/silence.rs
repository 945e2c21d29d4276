//! Judges whether a dialled link is dead, when no controller answers over it. The controllers may be
//! what is down, and the link may carry the branch's business.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::LinkSetup;
use crate::wan::path::NextHop;
use crate::wan::uplink::Uplink;
use crate::wan::{Network, beside};

/// How long the box's own link may show no sign of life, and how long with one.
const WITHOUT_A_SIGN: Duration = Duration::from_secs(15);
const WITH_A_SIGN: Duration = Duration::from_secs(5 * 60);
/// How long vsup's own link may be silent before it is dialled anew. The time doubles.
const FIRST_REDIAL: Duration = Duration::from_secs(30);
const LONGEST_REDIAL: Duration = Duration::from_secs(15 * 60);
/// Outside a rescue there is no hurry, and a slow modem must have time to connect.
const CALM_FACTOR: u32 = 4;

pub struct Silence {
    network: Rc<Network>,
    setup: Rc<LinkSetup>,
    /// The bytes that the box's links had received when they last showed a sign of life.
    last_sign: (u64, Instant),
    redial_after: Duration,
}

impl Silence {
    pub fn new(network: Rc<Network>, setup: Rc<LinkSetup>) -> Self {
        Self { network, setup, last_sign: (0, Instant::now()), redial_after: FIRST_REDIAL }
    }

    /// Whether the uplinks that the box has dialled are dead. Outside a rescue, they never are.
    pub async fn shows_dead(&mut self, uplinks: &[Uplink]) -> bool {
        let Some(since) = self.setup.silent_since.get().filter(|_| self.network.is_rescue.get())
        else {
            return false;
        };
        let links = self.network.netlink.links().await.unwrap_or_default();
        let mut received = 0;
        let mut is_answered = false;
        for uplink in uplinks {
            let Some(link) = links.iter().find(|link| link.index == uplink.link) else { continue };
            // Ethernet has chatter even when it leads nowhere, so ask its gateway.
            match uplink.gateway().filter(|_| link.is_ethernet) {
                Some(address) => {
                    let gateway = NextHop { link: link.index, address };
                    is_answered |= beside::answers(uplink.source(), gateway).await == Some(true);
                }
                None if link.is_ethernet => {}
                None => received += link.received_bytes,
            }
        }
        if is_answered || received != self.last_sign.0 {
            self.last_sign = (received, Instant::now());
        }
        since.max(self.last_sign.1).elapsed() >= WITHOUT_A_SIGN || since.elapsed() >= WITH_A_SIGN
    }

    /// Whether a link that vsup dialled at `started` has stayed dead, and is to be dialled anew.
    pub fn outlasts(&mut self, started: Option<Instant>) -> bool {
        let Some(since) = self.setup.silent_since.get() else {
            self.redial_after = FIRST_REDIAL;
            return false;
        };
        let factor = if self.network.is_rescue.get() { 1 } else { CALM_FACTOR };
        let is_due =
            started.is_some_and(|at| since.max(at).elapsed() >= self.redial_after * factor);
        if is_due {
            self.redial_after = (2 * self.redial_after).min(LONGEST_REDIAL);
        }
        is_due
    }
}
