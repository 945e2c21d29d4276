//! The wire format of the heartbeat: a branch's *beat*, and a controller's answer.
//!
//! ```text
//! beat:    mark (4), handle (8), nonce (12), sealed fields (22), tag (16)
//! answer:  mark (4),             nonce (12), sealed fields (25), tag (16)
//! ```
//!
//! The fields are sealed with ChaCha20-Poly1305. A later release may append fields, but an answer
//! must never be longer than its beat.

use std::num::NonZeroU64;
use std::time::Duration;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SystemRandom, generate};

use crate::offer::OfferTag;
use crate::route::Step;
use crate::text::fingerprint;
use crate::time::Interval;

pub const PORT: u16 = crate::alarm::INTAKE_PORT;
/// Read as ESP, this is a reserved SPI. So a TLS stream can carry a beat in place of a tunnel.
const MARK: [u8; 4] = [0, 0, 0, 1];
const HEAD_BYTES: usize = MARK.len() + size_of::<Handle>() + NONCE_LEN;
const IS_HEALTHY: u8 = 1;
const WANTS_CHECK_IN: u8 = 2;

/// Tells a controller which key a beat is sealed with. It follows from that key, and from no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(u64);

/// A number that a controller takes only once from a branch. Each answer brings the next, so a beat
/// cannot be replayed, and no clock is involved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cookie(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Beat {
    /// The longest time until the next beat. It is sent in whole seconds.
    pub every: Interval,
    pub is_healthy: bool,
    pub wants_check_in: bool,
    /// The step at which the branch keeps failing to get a tunnel, if it does.
    pub failing_step: Option<Step>,
    /// The tag of the last offer that the branch has fetched.
    pub offer: OfferTag,
    pub cookie: Cookie,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// `None` if the beat has not counted, because its cookie was not the latest.
    pub advice: Option<Advice>,
    pub cookie: Cookie,
    /// The tag of what the controller would offer now.
    pub offer: OfferTag,
    /// The id of the summons that waits for the branch.
    pub summons: Option<NonZeroU64>,
}

/// When the branch should check in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    WhenDue = 1,
    Now = 2,
    /// The controller is busy, so only a summons should not wait.
    Later = 3,
}

pub struct Key([u8; 32]);

impl Handle {
    /// Reads the handle of `datagram`, if that has the form of a beat.
    pub fn of(datagram: &[u8]) -> Option<Self> {
        take(&mut datagram.strip_prefix(&MARK)?).map(u64::from_be_bytes).map(Self)
    }
}

impl Key {
    /// Derives the key from the secret that a branch shares with its controllers.
    pub fn new(secret: &[u8]) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"vsup heartbeat 1");
        Self(std::array::from_fn(|index| derived.as_ref()[index]))
    }

    pub fn handle(&self) -> Handle {
        Handle(fingerprint(self.0))
    }

    /// Returns `None` only if the system gives no random bytes.
    pub fn seal_beat(&self, beat: &Beat) -> Option<Vec<u8>> {
        let seconds = u32::try_from(beat.every.0.as_millis().div_ceil(1000)).unwrap_or(u32::MAX);
        let flags =
            u8::from(beat.is_healthy) * IS_HEALTHY + u8::from(beat.wants_check_in) * WANTS_CHECK_IN;
        let step = beat.failing_step.map_or(0, |step| step as u8 + 1);
        let fields = [
            &seconds.to_be_bytes()[..],
            &[flags, step],
            &beat.offer.0.to_be_bytes(),
            &beat.cookie.0.to_be_bytes(),
        ];
        Some([&MARK[..], &self.handle().0.to_be_bytes(), &self.seal(&MARK, &fields)?].concat())
    }

    pub fn open_beat(&self, datagram: &[u8]) -> Option<Beat> {
        let opened = self.open(&MARK, datagram.get(HEAD_BYTES - NONCE_LEN..)?)?;
        let fields = &mut &opened[..];
        let seconds = u32::from_be_bytes(take(fields)?).max(1);
        let [flags, step] = take(fields)?;
        let known_step = |step: u8| Step::ALL.get(usize::from(step)).copied();
        Some(Beat {
            every: Interval(Duration::from_secs(seconds.into())),
            is_healthy: flags & IS_HEALTHY != 0,
            wants_check_in: flags & WANTS_CHECK_IN != 0,
            failing_step: step.checked_sub(1).map(|step| known_step(step).unwrap_or(Step::Tunnel)),
            offer: OfferTag(u64::from_be_bytes(take(fields)?)),
            cookie: Cookie(u64::from_be_bytes(take(fields)?)),
        })
    }

    /// Seals the answer to the datagram `beat`. It opens as the answer to no other.
    pub fn seal_answer(&self, beat: &[u8], answer: &Answer) -> Option<Vec<u8>> {
        let fields = [
            &[answer.advice.map_or(0, |advice| advice as u8)][..],
            &answer.cookie.0.to_be_bytes(),
            &answer.offer.0.to_be_bytes(),
            &answer.summons.map_or(0, u64::from).to_be_bytes(),
        ];
        Some([&MARK[..], &self.seal(beat.get(..HEAD_BYTES)?, &fields)?].concat())
    }

    pub fn open_answer(&self, beat: &[u8], datagram: &[u8]) -> Option<Answer> {
        let opened = self.open(beat.get(..HEAD_BYTES)?, datagram.strip_prefix(&MARK)?)?;
        let fields = &mut &opened[..];
        Some(Answer {
            advice: match take(fields)? {
                [0] => None,
                [2] => Some(Advice::Now),
                [3] => Some(Advice::Later),
                [_] => Some(Advice::WhenDue),
            },
            cookie: Cookie(u64::from_be_bytes(take(fields)?)),
            offer: OfferTag(u64::from_be_bytes(take(fields)?)),
            summons: NonZeroU64::new(u64::from_be_bytes(take(fields)?)),
        })
    }

    fn seal(&self, context: &[u8], fields: &[&[u8]]) -> Option<Vec<u8>> {
        let random: [u8; NONCE_LEN] = generate(&SystemRandom::new()).ok()?.expose();
        let nonce = Nonce::assume_unique_for_key(random);
        let mut sealed = fields.concat();
        self.cipher()?.seal_in_place_append_tag(nonce, Aad::from(context), &mut sealed).ok()?;
        Some([&random[..], &sealed].concat())
    }

    fn open(&self, context: &[u8], mut sealed: &[u8]) -> Option<Vec<u8>> {
        let nonce = Nonce::assume_unique_for_key(take(&mut sealed)?);
        let mut buffer = sealed.to_vec();
        Some(self.cipher()?.open_in_place(nonce, Aad::from(context), &mut buffer).ok()?.to_vec())
    }

    fn cipher(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&CHACHA20_POLY1305, &self.0).ok().map(LessSafeKey::new)
    }
}

/// Takes the next `N` bytes off the front of `bytes`.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Reads `input` as a datagram, and as the fields of a beat and of an answer that a key has sealed.
pub fn fuzz(input: &[u8]) {
    let key = Key::new(b"fuzz");
    assert_eq!(key.open_beat(input), None, "a beat opens that was not sealed");
    assert_eq!(key.open_answer(input, input), None, "an answer opens that was not sealed");
    let sealed = |context| key.seal(context, &[input]).unwrap_or_default();
    let datagram = [&MARK[..], &key.handle().0.to_be_bytes(), &sealed(&MARK)].concat();
    if let Some(beat) = key.open_beat(&datagram) {
        assert_eq!(key.seal_beat(&beat).and_then(|again| key.open_beat(&again)), Some(beat));
    }
    let reply = [&MARK[..], &sealed(&datagram[..HEAD_BYTES])].concat();
    if let Some(answer) = key.open_answer(&datagram, &reply) {
        let again = key.seal_answer(&datagram, &answer);
        assert_eq!(again.and_then(|again| key.open_answer(&datagram, &again)), Some(answer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEAT: Beat = Beat {
        every: Interval(Duration::from_secs(60)),
        is_healthy: true,
        wants_check_in: false,
        failing_step: Some(Step::Snapshot),
        offer: OfferTag(7),
        cookie: Cookie(8),
    };
    const ANSWER: Answer = Answer {
        advice: Some(Advice::Later),
        cookie: Cookie(9),
        offer: OfferTag(10),
        summons: NonZeroU64::new(11),
    };

    #[test]
    fn both_open_as_sealed_and_the_answer_is_the_shorter() {
        let key = Key::new(b"secret");
        let beat = key.seal_beat(&BEAT).unwrap();
        let answer = key.seal_answer(&beat, &ANSWER).unwrap();
        assert_eq!((Handle::of(&beat), key.open_beat(&beat)), (Some(key.handle()), Some(BEAT)));
        assert_eq!(key.open_answer(&beat, &answer), Some(ANSWER));
        assert_eq!((beat.len(), answer.len()), (62, 57));
    }

    #[test]
    fn nothing_opens_that_is_altered_or_meant_for_another() {
        let key = Key::new(b"secret");
        let beat = key.seal_beat(&BEAT).unwrap();
        let answer = key.seal_answer(&beat, &ANSWER).unwrap();
        let altered = |datagram: &[u8]| {
            let flip = |index: usize| {
                let mut flipped = datagram.to_vec();
                flipped[index] ^= 1;
                [flipped, datagram[..index].to_vec()]
            };
            Vec::from_iter((0..datagram.len()).flat_map(flip))
        };
        for other in altered(&beat) {
            assert!(Handle::of(&other) != Some(key.handle()) || key.open_beat(&other).is_none());
        }
        for other in altered(&answer).into_iter().chain([beat.clone()]) {
            assert_eq!(key.open_answer(&beat, &other), None);
        }
        assert_eq!(key.open_answer(&key.seal_beat(&BEAT).unwrap(), &answer), None);
        assert_eq!(Key::new(b"other").open_beat(&beat), None);
    }
}
