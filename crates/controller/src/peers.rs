//! Asks the other controllers (the peers) when they last heard from a branch, before this
//! controller reports the branch as silent. Also tells them of a summons, since the branch's beats
//! may go to one of them.
//!
//! The branches' keys are the only secret that peers share, so each datagram is signed with the key
//! of the branch that it is about.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use ring::hmac;
use serde::{Deserialize, Serialize};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::sleep;
use vsup_host::store::locked;
use vsup_model::name::Label;
use vsup_model::time::Moment;

use crate::enrolment::{Branch, BranchId};
use crate::now;
use crate::policy::pulses::Pulse;
use crate::policy::signs::Sign;
use crate::responder::Gateway;
use crate::store::arrivals::Content;
use crate::udp_port::addresses_of;

const TAG_BYTES: usize = 32;
/// A prefix for the branch's key when it signs a datagram, so that these signatures cannot be
/// confused with anything that IKE derives from the same key.
const PURPOSE: &[u8] = b"vsup peers 1";
const NEVER: u64 = u64::MAX;
/// Two answers about one request differ by the time that the questions took.
const SAME_REQUEST_WITHIN: Duration = Duration::from_millis(250);
const PASS_ON_EVERY: Duration = Duration::from_millis(500);
/// How long a peer's summons is believed after the last word of it.
const SUMMONS_LASTS: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Message {
    branch: Label,
    /// The asking process's random id, and its clock when it asked. The answer echoes both, so that
    /// replaying an old answer cannot make the branch seem to have been heard more recently.
    asked: (u64, Moment),
    /// In an answer, how many milliseconds ago the peer last had a request from the branch, or
    /// [`NEVER`]. `None` in a question.
    heard_ms_ago: Option<u64>,
    /// In an answer, the age of the branch's last pulse there in milliseconds, and its record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pulse: Option<(u64, Vec<u8>)>,
    /// In a question, the id of a summons that waits at the asker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    summons: Option<u64>,
}

pub struct Peers {
    gateway: Rc<Gateway>,
    run: u64,
    /// The time of each branch's latest request that a peer has told of.
    noted: RefCell<HashMap<BranchId, Moment>>,
}

impl Peers {
    pub fn new(gateway: Rc<Gateway>) -> Self {
        Self { gateway, run: fastrand::u64(..), noted: RefCell::default() }
    }

    pub async fn ask(&self, socket: &UdpSocket, mut questions: watch::Receiver<Vec<BranchId>>) {
        let Gateway { config, roster, .. } = &*self.gateway;
        while questions.changed().await.is_ok() {
            let mut branches = questions.borrow_and_update().clone();
            // Also ask the controllers that share the database. One that has lost its connection to
            // the database still receives check-ins, but cannot record them there.
            let mut others = config.peers.clone();
            let members = roster.branches.borrow().common().clone();
            others.extend(members.others(config).map(|member| member.controller.clone()));
            fastrand::shuffle(&mut branches);
            self.send(socket, &addresses_of(others).await, &branches).await;
        }
    }

    /// Runs for ever, unless there is no peer or no heartbeat.
    pub async fn pass_on_summonses(&self, socket: &UdpSocket) {
        let Gateway { config, roster, .. } = &*self.gateway;
        while config.heartbeat.is_some() && !config.peers.is_empty() {
            let summoned = Vec::from_iter(roster.summonses.borrow().keys().copied());
            if !summoned.is_empty() {
                self.send(socket, &addresses_of(config.peers.clone()).await, &summoned).await;
            }
            sleep(PASS_ON_EVERY).await;
        }
    }

    /// Asks each peer about each branch, in bursts that fit in a socket's buffer. If a datagram is
    /// lost anyway, the next review of silent branches asks again.
    async fn send(&self, socket: &UdpSocket, peers: &[SocketAddr], branches: &[BranchId]) {
        let roster = &self.gateway.roster;
        for burst in branches.chunks(32).filter(|_| !peers.is_empty()) {
            for id in burst {
                let Some(branch) = roster.branches.borrow().get(*id) else { continue };
                let message = Message {
                    branch: branch.name.clone(),
                    asked: (self.run, now().at),
                    heard_ms_ago: None,
                    pulse: None,
                    summons: roster.summonses.borrow().get(id).copied(),
                };
                for caller in branch.current_and_next_credentials() {
                    let datagram = signed(&message, &caller);
                    for peer in peers {
                        let _ = socket.send_to(&datagram, peer).await;
                    }
                }
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Handles a datagram from another controller. For a question, returns the answer to send, if
    /// this controller has heard from the branch. For an answer, records when the peer heard from
    /// the branch.
    pub fn take(&self, datagram: &[u8]) -> Option<Vec<u8>> {
        let (tag, body) = datagram.split_at_checked(TAG_BYTES)?;
        let message: Message = serde_json::from_slice(body).ok()?;
        let branch = self.gateway.roster.branches.borrow().named(&message.branch)?;
        let mut callers = branch.current_and_next_credentials();
        let branch = callers.find(|caller| hmac::verify(&key_of(caller), body, tag).is_ok())?;
        let Some(age) = message.heard_ms_ago else { return self.answer(&branch, message) };
        let (asker, asked_at) = message.asked;
        if asker != self.run || asked_at > now().at {
            return None;
        }
        let link = &self.gateway.link;
        let time_of = |age| asked_at.0.checked_sub(age).map(Moment);
        if let Some((age, record)) = &message.pulse
            && let Some((_, pulse)) = Pulse::from_record(time_of(*age)?, &mut &record[..])
        {
            locked(&link.pulses).hear(branch.id, pulse);
        }
        // A branch whose beats go to the peer is asked about at each beat, with no newer request.
        let heard_at = time_of(age)?;
        let mut noted = self.noted.borrow_mut();
        if noted.get(&branch.id).is_none_or(|last| heard_at.since(*last) > SAME_REQUEST_WITHIN) {
            noted.insert(branch.id, heard_at);
            let at = now().wall.minus(now().at.since(heard_at));
            link.note(Content::sign(&branch, Sign::HeardByPeer { at }));
        }
        None
    }

    fn answer(&self, branch: &Branch, question: Message) -> Option<Vec<u8>> {
        let Gateway { roster, link, beats, .. } = &*self.gateway;
        if let Some(summons) = question.summons {
            let until = now().at + SUMMONS_LASTS;
            beats.summonses_of_peers.borrow_mut().insert(branch.id, (summons, until));
        }
        let request_at = roster.last_requests.borrow().get(&branch.id).copied();
        let pulse = locked(&link.pulses).get(branch.id).filter(|pulse| pulse.is_heard());
        if request_at.is_none() && pulse.is_none() {
            return None;
        }
        let age_of = |at: Moment| now().at.0.saturating_sub(at.0);
        let answer = Message {
            heard_ms_ago: Some(request_at.map_or(NEVER, age_of)),
            pulse: pulse.map(|pulse| (age_of(pulse.at), pulse.to_record(branch.id).collect())),
            summons: None,
            ..question
        };
        Some(signed(&answer, branch))
    }
}

fn signed(message: &Message, branch: &Branch) -> Vec<u8> {
    let body = serde_json::to_vec(message).unwrap_or_default();
    [hmac::sign(&key_of(branch), &body).as_ref(), &body].concat()
}

fn key_of(branch: &Branch) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &[PURPOSE, branch.key.reveal()].concat())
}
