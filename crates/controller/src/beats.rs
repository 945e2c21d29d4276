//! Answers the branches' beats, from memory alone.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::num::NonZeroU64;

use vsup_host::store::locked;
use vsup_model::heartbeat::{Advice, Answer, Beat, Cookie, Handle};
use vsup_model::offer::OfferTag;
use vsup_model::time::Moment;

use crate::enrolment::{Branch, BranchId};
use crate::now;
use crate::policy::load::Capacity;
use crate::policy::pulses::Pulse;
use crate::policy::signs::Sign;
use crate::responder::Gateway;
use crate::store::arrivals::Content;

pub struct Beats {
    /// Makes this process's cookies differ from those of any other.
    salt: u64,
    cores: u32,
    /// What is alike in all offers, with the count of the enrolment that it is for.
    fleet_tag: Cell<Option<(u64, OfferTag)>>,
    /// While this is set, no beat is answered, so that the branches turn to another controller.
    pub is_isolated: Cell<bool>,
    /// The summonses that wait at a peer, each with the time until which it is believed.
    pub summonses_of_peers: RefCell<HashMap<BranchId, (u64, Moment)>>,
}

impl Beats {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        Self {
            salt: fastrand::u64(..),
            cores,
            fleet_tag: Cell::default(),
            is_isolated: Cell::default(),
            summonses_of_peers: RefCell::default(),
        }
    }

    fn cookie_after(&self, pulse: Option<Pulse>) -> Cookie {
        Cookie(self.salt.wrapping_add(pulse.map_or(0, |pulse| pulse.at.0)))
    }
}

/// Takes a beat, and returns the answer. A stranger gets none. `carrier` is for the metrics.
pub fn answer(gateway: &Gateway, datagram: &[u8], carrier: &str) -> Option<Vec<u8>> {
    let Gateway { config, link, beats, roster, .. } = gateway;
    // A controller that can give no tunnel must not keep the branches from one that can.
    if config.heartbeat.is_none() || beats.is_isolated.get() || !gateway.takes_tunnels.get() {
        return None;
    }
    let table = roster.branches.borrow();
    let opened = table.with_handle(Handle::of(datagram)?).and_then(|branch| {
        let open = |key: vsup_model::heartbeat::Key| Some((key.open_beat(datagram)?, key));
        let opened = branch.beat_keys(table.common()).find_map(open);
        opened.map(|(beat, key)| (branch, beat, key))
    });
    let Some((branch, beat, key)) = opened else {
        link.metrics.beat(carrier, "refused");
        return None;
    };
    let offer = branch.offer_tag(config, fleet_tag(gateway));
    let last = locked(&link.pulses).get(branch.id);
    let mut answer = Answer {
        advice: None,
        cookie: beats.cookie_after(last),
        offer,
        summons: summons_for(gateway, branch.id),
    };
    if beat.cookie == answer.cookie {
        answer.cookie = beats.cookie_after(Some(count(gateway, &branch, &beat, last)));
        let controllers = 1 + table.common().others(config).count() + config.peers.len();
        let capacity = Capacity { cores: beats.cores, controllers: controllers as u32 };
        let mut pulses = locked(&link.pulses);
        let is_wanted =
            beat.wants_check_in || beat.offer != offer || pulses.lacks_check_in(branch.id);
        let advice = gateway.load.borrow_mut().advise(now().at, is_wanted, capacity);
        if advice == Advice::Now {
            pulses.called(branch.id);
        }
        answer.advice = Some(advice);
    }
    let outcome = match answer.advice {
        None => "repeated",
        Some(Advice::WhenDue) => "taken",
        Some(Advice::Now) => "called",
        Some(Advice::Later) => "held",
    };
    link.metrics.beat(carrier, outcome);
    key.seal_answer(datagram, &answer)
}

fn count(gateway: &Gateway, branch: &Branch, beat: &Beat, last: Option<Pulse>) -> Pulse {
    if let Some(step) = beat.failing_step.filter(|_| !last.is_some_and(Pulse::is_failing)) {
        gateway.link.note(Content::sign(branch, Sign::CannotCall { step }));
    }
    locked(&gateway.link.pulses).beat(branch.id, now().at, beat)
}

fn fleet_tag(gateway: &Gateway) -> OfferTag {
    let enrolled = *gateway.roster.enrolled.borrow();
    let known = gateway.beats.fleet_tag.get().filter(|(count, _)| *count == enrolled);
    let tag = known.map_or_else(
        || gateway.roster.branches.borrow().common().offer_tag(&gateway.config),
        |(_, tag)| tag,
    );
    gateway.beats.fleet_tag.set(Some((enrolled, tag)));
    tag
}

fn summons_for(gateway: &Gateway, branch: BranchId) -> Option<NonZeroU64> {
    let own = gateway.roster.summonses.borrow().get(&branch).copied();
    let of_peer = || {
        let (id, until) = *gateway.beats.summonses_of_peers.borrow().get(&branch)?;
        (now().at < until).then_some(id)
    };
    NonZeroU64::new(own.or_else(of_peer)?)
}
