//! What has failed since a tunnel was first wanted, so that the next attempt goes another way.

use std::collections::VecDeque;

use vsup_model::route::Route;

use crate::ipsec::carrier::{Candidate, Transport};
use crate::wan::path::Path;

const REMEMBERED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setback {
    /// Nothing answered.
    Silence,
    /// The path lost the rest of the handshake, or the tunnel's traffic.
    Loss,
    /// The path dropped the tunnel's full-size packets.
    Narrow,
    /// The controller at that address would not have the branch, whatever the carrier.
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

    /// How often it has answered, and then failed.
    pub fn failures(&self, route: &Route, candidate: &Candidate) -> usize {
        self.count(route, |failed, setback| match setback {
            Setback::Silence => false,
            Setback::Loss => is_alike(failed, candidate),
            Setback::Narrow => carries_esp_alike(failed, candidate),
            Setback::Refusal => failed.path.remote == candidate.path.remote,
        })
    }

    /// The one for charon to dial. Silence passes that on, since a responder might ignore probes.
    /// `None` if TLS is more promising than UDP.
    pub fn leader(&self, route: &Route, candidates: Vec<Candidate>) -> Option<Candidate> {
        let fewest = candidates.iter().map(|it| self.failures(route, it)).min()?;
        let best = candidates.into_iter().filter(|it| self.failures(route, it) == fewest);
        let mut best = best.peekable();
        best.peek().filter(|first| matches!(first.transport, Transport::Udp(_)))?;
        best.filter(|it| matches!(it.transport, Transport::Udp(_))).min_by_key(|candidate| {
            self.count(route, |it, setback| setback == Setback::Silence && is_alike(it, candidate))
        })
    }

    fn count(&self, route: &Route, counts: impl Fn(&Candidate, Setback) -> bool) -> usize {
        // Two WANs may turn out to be the same path.
        let is_same_call = |it: &Route| it.name == route.name && it.controller == route.controller;
        let own = self.0.iter().filter(|(other, ..)| is_same_call(other));
        own.filter(|(_, candidate, setback)| {
            candidate.as_ref().is_some_and(|it| counts(it, *setback))
        })
        .count()
    }
}

/// ESP goes to the same UDP port, wherever IKE has begun.
fn carries_esp_alike(one: &Candidate, other: &Candidate) -> bool {
    match (&one.transport, &other.transport) {
        (Transport::Udp(_), Transport::Udp(_)) => {
            is_alike(one, &Candidate { transport: one.transport.clone(), path: other.path })
        }
        (Transport::Udp(_) | Transport::Tls { .. }, _) => is_alike(one, other),
    }
}

/// The relay changes the way of UDP by itself.
fn is_alike(one: &Candidate, other: &Candidate) -> bool {
    let is_udp = matches!(one.transport, Transport::Udp(_));
    let first = if is_udp { other.path.first } else { one.path.first };
    one.transport == other.transport && Path { first, ..one.path } == other.path
}
