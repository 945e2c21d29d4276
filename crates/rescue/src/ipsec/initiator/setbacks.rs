//! Records which paths have failed since a tunnel was first wanted, and how, so that the next
//! attempt can prefer another path.

use std::collections::VecDeque;

use vsup_model::route::Route;

use crate::ipsec::carrier::{Candidate, Transport};
use crate::wan::path::Path;

const REMEMBERED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setback {
    /// The controller did not answer at all on this path.
    Silence,
    /// The controller answered at first, but the path then lost the rest of the handshake, or the
    /// tunnel's traffic.
    Loss,
    /// The path dropped the tunnel's packets, or those of full size.
    Esp,
    /// The controller at that address refused the branch, so another transport would not help.
    Refusal,
}

#[derive(Default)]
pub struct Setbacks(VecDeque<(Route, Option<Candidate>, Setback)>);

impl Setbacks {
    pub fn note(&mut self, route: &Route, candidate: Option<&Candidate>, setback: Setback) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front((route.clone(), candidate.cloned(), setback));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts the recorded failures that apply to this candidate. Tries that got no answer at all
    /// are not counted.
    pub fn failures(&self, route: &Route, candidate: &Candidate) -> usize {
        self.count(route, |failed, setback| match setback {
            Setback::Silence => false,
            Setback::Loss => is_alike(failed, candidate),
            Setback::Esp => carries_esp_alike(failed, candidate),
            Setback::Refusal => failed.path.remote == candidate.path.remote,
        })
    }

    /// Picks the candidate for charon to dial first, or `None` if TLS is more promising than UDP.
    /// Among equals, prefers the one that has gone unanswered least often. Attempts thus dial each
    /// in turn, which matters for a controller that answers handshakes but ignores probes.
    pub fn leader(&self, route: &Route, candidates: Vec<Candidate>) -> Option<Candidate> {
        let failures = |candidate: &Candidate| self.failures(route, candidate);
        let is_udp = |candidate: &Candidate| matches!(candidate.transport, Transport::Udp(_));
        let silences = |candidate: &Candidate| {
            self.count(route, |failed, setback| {
                setback == Setback::Silence && is_alike(failed, candidate)
            })
        };
        let fewest = candidates.iter().map(failures).min()?;
        let mut best = candidates;
        best.retain(|candidate| failures(candidate) == fewest);
        if !is_udp(best.first()?) {
            return None;
        }
        best.into_iter().filter(is_udp).min_by_key(silences)
    }

    fn count(&self, route: &Route, counts: impl Fn(&Candidate, Setback) -> bool) -> usize {
        // Count the failures of routes with the same snapshot and controller. The WAN is not
        // compared, since two WANs may turn out to be the same path.
        let is_same_call =
            |other: &Route| other.name == route.name && other.controller == route.controller;
        let own = self.0.iter().filter(|(other, ..)| is_same_call(other));
        own.filter(|(_, candidate, setback)| {
            candidate.as_ref().is_some_and(|failed| counts(failed, *setback))
        })
        .count()
    }
}

/// Whether both candidates carry ESP packets the same way. Their UDP ports are ignored, since ESP
/// goes to the same port whichever port the IKE handshake began on.
fn carries_esp_alike(one: &Candidate, other: &Candidate) -> bool {
    match (&one.transport, &other.transport) {
        (Transport::Udp(_), Transport::Udp(_)) => {
            is_alike(one, &Candidate { transport: one.transport.clone(), path: other.path })
        }
        (Transport::Udp(_) | Transport::Tls { .. }, _) => is_alike(one, other),
    }
}

/// Whether both candidates use the same transport on the same path. For UDP, `path.first` is
/// ignored, since the relay switches by itself between the box's stack and the packet socket.
fn is_alike(one: &Candidate, other: &Candidate) -> bool {
    let is_udp = matches!(one.transport, Transport::Udp(_));
    let first = if is_udp { other.path.first } else { one.path.first };
    one.transport == other.transport && Path { first, ..one.path } == other.path
}
