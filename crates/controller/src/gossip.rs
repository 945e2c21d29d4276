//! Tells the other members of the beats that this one takes. So each member knows every branch's
//! latest beat, with no write to the database, and any of them can take over as the leader.
//!
//! A datagram is the mark, a signature, the time, the sender's id, whether it has the database, and a
//! record for each pulse.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use ring::hmac;
use tokio::net::UdpSocket;
use tokio::time::sleep;
use vsup_host::store::locked;
use vsup_model::heartbeat::{PORT, take};
use vsup_model::text::fingerprint;
use vsup_model::time::{Moment, WallTime};

use crate::enrolment::Member;
use crate::now;
use crate::policy::agreement;
use crate::policy::presence::MAX_SKEW;
use crate::policy::pulses::{Pulse, RECORD_BYTES};
use crate::responder::Gateway;
use crate::udp_port::addresses_of;

pub const MARK: &[u8] = b"vsup gossip 1";
const SIGNATURE_BYTES: usize = 32;
const RECORDS_IN_A_DATAGRAM: usize = 1100 / RECORD_BYTES;
/// A member sends a datagram this often even if it has taken no beat.
const TELL_EVERY: Duration = Duration::from_millis(200);
const LOOK_UP_EVERY: Duration = Duration::from_secs(30);
/// After so long with no datagram, a member's beats count as unknown.
const UNHEARD_AFTER: Duration = Duration::from_secs(2);
const WARN_AFTER: Duration = Duration::from_secs(10);

pub struct Gossip {
    gateway: Rc<Gateway>,
    /// Each member's latest datagram, by the member's id.
    latest: RefCell<HashMap<u64, Word>>,
    addresses: RefCell<Vec<SocketAddr>>,
}

#[derive(Clone, Copy)]
struct Word {
    sent_at: WallTime,
    came_at: Moment,
    has_database: bool,
}

impl Gossip {
    pub fn new(gateway: Rc<Gateway>) -> Self {
        Self { gateway, latest: RefCell::default(), addresses: RefCell::default() }
    }

    pub fn hears_all(&self) -> bool {
        self.unheard().is_empty()
    }

    /// Runs for ever, unless this controller is no member or takes no beats.
    pub async fn tell(&self, socket: &UdpSocket) {
        let config = &self.gateway.config;
        if config.database.is_some() && config.heartbeat.is_some() {
            tokio::join!(self.follow_members(), self.send_pulses(socket), self.watch());
        }
    }

    /// Takes a datagram, less its mark.
    pub fn take(&self, mut datagram: &[u8]) -> Option<()> {
        let signature: [u8; SIGNATURE_BYTES] = take(&mut datagram)?;
        hmac::verify(&self.key()?, datagram, &signature).ok()?;
        let sent_at = WallTime(i64::from_be_bytes(take(&mut datagram)?));
        let member = u64::from_be_bytes(take(&mut datagram)?);
        let has_database = take(&mut datagram)? == [1];
        let now = now();
        let is_recent = |time: WallTime| time.since(now.wall).max(now.wall.since(time)) <= MAX_SKEW;
        let mut latest = self.latest.borrow_mut();
        let is_replayed = latest
            .get(&member)
            .is_some_and(|last| last.sent_at >= sent_at && is_recent(last.sent_at));
        if is_replayed || !is_recent(sent_at) {
            return None;
        }
        latest.insert(member, Word { sent_at, came_at: now.at, has_database });
        let mut pulses = locked(&self.gateway.link.pulses);
        while let Some((id, pulse)) = Pulse::from_record(now.at, &mut datagram) {
            pulses.hear(id, pulse);
        }
        Some(())
    }

    async fn send_pulses(&self, socket: &UdpSocket) {
        let own = id_of(&self.gateway.config.own.address.to_string());
        let mut sent_at = WallTime::default();
        loop {
            let untold = locked(&self.gateway.link.pulses).untold.replace(Vec::new());
            let untold = untold.unwrap_or_default();
            let none = untold.is_empty().then_some(&untold[..]);
            for pulses in untold.chunks(RECORDS_IN_A_DATAGRAM).chain(none) {
                let Some(key) = self.key() else { break };
                let wall = now().wall;
                sent_at = if sent_at > wall + MAX_SKEW { wall } else { wall.after(sent_at) };
                let mut body = [sent_at.0.to_be_bytes(), own.to_be_bytes()].concat();
                body.push(self.gateway.link.standing.borrow().has_database().into());
                body.extend(pulses.iter().flat_map(|(id, pulse)| pulse.to_record(*id)));
                let datagram = [MARK, hmac::sign(&key, &body).as_ref(), &body].concat();
                for address in self.addresses.borrow().iter() {
                    let _ = socket.try_send_to(&datagram, *address);
                }
            }
            sleep(TELL_EVERY).await;
        }
    }

    async fn follow_members(&self) {
        let mut known = (Vec::new(), Moment::default());
        loop {
            let members = Vec::from_iter(self.members().into_iter().map(|it| it.controller));
            if members != known.0 || now().at > known.1 + LOOK_UP_EVERY {
                let found = addresses_of(members.clone()).await;
                // A failed lookup leaves the last addresses in use.
                if found.len() >= members.len() || members != known.0 {
                    self.addresses.replace(found);
                }
                known = (members, now().at);
            }
            sleep(TELL_EVERY).await;
        }
    }

    async fn watch(&self) {
        let gateway = &self.gateway;
        let mut all_heard_at = now().at;
        loop {
            sleep(UNHEARD_AFTER / 2).await;
            gateway.beats.is_isolated.set(self.is_isolated());
            let unheard = self.unheard();
            if unheard.is_empty() {
                all_heard_at = now().at;
            }
            let warning = || {
                format!(
                    "the heartbeats that {} takes do not arrive here, so no branch that beats can be \
                     found silent; open UDP port {PORT} between the members, and set their clocks",
                    unheard.join(" or ")
                )
            };
            gateway.warnings.set("gossip", (now().at > all_heard_at + WARN_AFTER).then(warning));
        }
    }

    /// The running members that take beats, and of which nothing has come lately.
    pub fn unheard(&self) -> Vec<String> {
        let standing = self.gateway.link.standing.borrow();
        let unheard =
            self.members().into_iter().filter(|member| self.recent_word_of(member).is_none());
        let addresses = unheard.map(|member| member.controller.address.to_string());
        addresses.filter(|address| standing.running.contains(address)).collect()
    }

    /// Whether there may be a leader that does not learn of this member's beats.
    fn is_isolated(&self) -> bool {
        let words = Vec::from_iter(self.members().iter().map(|member| self.recent_word_of(member)));
        self.gateway.link.standing.borrow().is_alone()
            && words.iter().any(Option::is_none)
            && !words.iter().flatten().any(|word| word.has_database)
    }

    fn recent_word_of(&self, member: &Member) -> Option<Word> {
        let word = *self.latest.borrow().get(&id_of(&member.controller.address.to_string()))?;
        (now().at.since(word.came_at) < UNHEARD_AFTER).then_some(word)
    }

    /// The other members that take beats.
    fn members(&self) -> Vec<Member> {
        let table = self.gateway.roster.branches.borrow();
        let others = table.common().others(&self.gateway.config);
        others.filter(|member| agreement::has_heartbeat(member)).cloned().collect()
    }

    fn key(&self) -> Option<hmac::Key> {
        Some(self.gateway.roster.channel_key.borrow().as_ref()?.for_purpose(MARK))
    }
}

fn id_of(address: &str) -> u64 {
    fingerprint(address)
}
