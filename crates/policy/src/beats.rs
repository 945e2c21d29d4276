//! The heartbeat of a branch or a hub: when to beat, and which check-ins the answers call for or
//! hold back. None of this is stored.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use vsup_model::heartbeat::{Advice, Answer, Beat, Cookie};
use vsup_model::name::SnapshotName;
use vsup_model::offer::OfferTag;
use vsup_model::route::{Carrier, Step};
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::status::HeartbeatStatus;
use vsup_model::time::{Interval, Moment};
use vsup_model::wan::Budget;

use crate::branch::time_to_pay;
use crate::context::Context;

/// The first beat is at a random time within this period, in case a whole region has just booted.
const FIRST_WITHIN: Duration = Duration::from_secs(60);
/// While beats get no answer, a check-in stands in for so many of them.
const BEATS_FOR_A_CHECK_IN: u32 = 15;
/// After so many failed check-ins in a row, the beats say that the branch gets no tunnel.
const FAILED_CHECK_INS: u32 = 3;
/// What a beat is expected to cost at most, with its share of second tries.
const BYTES_BY_UDP: u64 = 300;
const BYTES_BY_TLS: u64 = 6000;

/// The order to send one beat, to whichever controller of the snapshot answers.
#[derive(Clone, Debug)]
pub struct Order {
    pub name: SnapshotName,
    pub snapshot: Arc<Snapshot>,
    pub beat: Beat,
    /// The budgets of the metered WANs, by their present names.
    pub budgets: BTreeMap<String, Budget>,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub heard: Result<Heard, String>,
    /// What the beat has cost on each WAN, by its present name.
    pub bytes: Vec<(String, u64)>,
}

#[derive(Clone, Debug)]
pub struct Heard {
    pub controller: ControllerKey,
    pub carrier: Carrier,
    pub origin: Origin,
    /// The interval that the beat has promised.
    pub every: Interval,
    pub answer: Answer,
}

/// Where a beat has left the box.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub address: IpAddr,
    pub gateway: Option<IpAddr>,
}

/// What the beats are to say, and what else bears on them.
pub struct Situation {
    pub is_healthy: bool,
    pub is_check_in_due: bool,
    /// The step at which tunnels fail, if that is known without a check-in.
    pub failing_step: Option<Step>,
    /// Whether vsup may have changed the box's routes for a tunnel.
    pub has_own_routes: bool,
    /// The id of the last summons that the branch has taken.
    pub summons: Option<u64>,
    pub budgets: BTreeMap<String, Budget>,
}

#[derive(Debug, Default)]
pub struct Beats {
    /// The snapshot's `heartbeat`.
    interval: Option<Interval>,
    due: Moment,
    sending: Option<Sending>,
    hearing: Hearing,
    /// Where the last beat to each controller has left the box.
    origins: BTreeMap<ControllerKey, Origin>,
    /// Whether the last beat said that the branch gets no tunnel.
    has_said_failing: bool,
    /// Whether the controllers need a check-in, however recent the last one is.
    is_check_in_owed: bool,
    /// What the beats had brought when the present check-in began.
    under_way: Option<News>,
    /// The beats' interval as the last check-in has told it. `None` before the first.
    told: Option<Pace>,
    /// The tag of the last offer that has been fetched whole, and has not failed its trial.
    fetched: OfferTag,
    failures: Failures,
}

#[derive(Debug)]
struct Sending {
    since: Moment,
    had_own_routes: bool,
    summons: Option<u64>,
    budgets: BTreeMap<String, Budget>,
}

#[derive(Debug, Default)]
enum Hearing {
    #[default]
    Unknown,
    Answered {
        at: Moment,
        heard: Heard,
        /// Whether the answer calls for a check-in that has not begun yet.
        is_called: bool,
    },
    Unanswered(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pace {
    Every(Interval),
    ByCheckIns,
}

#[derive(Clone, Copy, Debug)]
struct News {
    pace: Pace,
    offer: Option<OfferTag>,
    summons: Option<u64>,
}

#[derive(Debug, Default)]
struct Failures {
    /// The check-ins in a row that have reached no controller, and the last one's step.
    count: u32,
    step: Option<Step>,
    /// The check-ins in a row that have not fetched what the beats had announced.
    fruitless: u32,
    /// Until then, only `check_in` or news brings a check-in.
    retry_at: Moment,
}

/// What a check-in that has reached a controller has brought.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    pub offer: Option<OfferTag>,
    /// The id of the last summons that the branch has taken.
    pub summons: Option<u64>,
}

impl Order {
    /// The interval to promise on the WAN of this name. Beats may use half of its budget.
    pub fn every(&self, wan: &str, is_tls: bool) -> Interval {
        let bytes = if is_tls { BYTES_BY_TLS } else { BYTES_BY_UDP };
        let paced = self.budgets.get(wan).map(|budget| time_to_pay(2 * bytes, *budget).as_secs());
        self.beat.every.max(Interval(Duration::from_secs(paced.unwrap_or_default())))
    }
}

impl Beats {
    /// Returns the order for a beat, if one is due. `snapshot` is the one with `heartbeat`, if any.
    pub fn settle<A>(
        &mut self,
        cx: &mut Context<A>,
        snapshot: Option<&(SnapshotName, Arc<Snapshot>)>,
        situation: impl FnOnce() -> Situation,
    ) -> Option<Order> {
        let interval = snapshot.and_then(|(_, snapshot)| snapshot.heartbeat);
        if interval != self.interval {
            let first_within = interval.map_or(Duration::ZERO, |own| own.0.min(FIRST_WITHIN));
            let due = cx.now + first_within.mul_f64(cx.rng.f64());
            *self = Self { interval, due, sending: self.sending.take(), ..Self::default() };
        }
        let ((name, snapshot), every) = snapshot.cloned().zip(interval)?;
        if self.sending.is_some() || !cx.reached(self.due) {
            return None;
        }
        let Situation {
            is_healthy,
            is_check_in_due,
            failing_step,
            has_own_routes,
            summons,
            budgets,
        } = situation();
        let of_check_ins = self.failures.step.filter(|_| self.failures.count >= FAILED_CHECK_INS);
        let failing_step = failing_step.or(of_check_ins);
        // Only a check-in ends the alarm that the failing step has raised.
        if std::mem::replace(&mut self.has_said_failing, failing_step.is_some())
            && failing_step.is_none()
        {
            self.is_check_in_owed = true;
            self.failures = Failures::default();
        }
        let beat = Beat {
            every,
            is_healthy,
            wants_check_in: is_check_in_due || (self.owes() && cx.now >= self.failures.retry_at),
            failing_step,
            offer: self.offer_to_name(cx.now),
            cookie: Cookie::default(),
        };
        self.sending = Some(Sending {
            since: cx.now,
            had_own_routes: has_own_routes,
            summons,
            budgets: budgets.clone(),
        });
        Some(Order { name, snapshot, beat, budgets })
    }

    pub fn ended(&mut self, now: Moment, outcome: Outcome, has_own_routes: bool) {
        let Some((sending, interval)) = self.sending.take().zip(self.interval) else { return };
        let heard = match outcome.heard {
            Ok(heard) => heard,
            Err(why) => {
                let pause = |(wan, bytes): &(String, u64)| {
                    Some(time_to_pay(2 * bytes, *sending.budgets.get(wan)?))
                };
                let pause = outcome.bytes.iter().filter_map(pause).max().unwrap_or_default();
                let is_brief = matches!(&self.hearing, Hearing::Answered { at, heard, .. }
                    if now < *at + heard.every.0 * 2);
                let pause = if is_brief { Duration::ZERO } else { pause };
                self.due = sending.since + self.every().unwrap_or(interval).0.max(pause);
                if !is_brief {
                    self.hearing = Hearing::Unanswered(why);
                }
                return;
            }
        };
        if !sending.had_own_routes && !has_own_routes {
            let before = self.origins.insert(heard.controller.clone(), heard.origin);
            if before.is_some_and(|before| before != heard.origin) {
                self.origins.retain(|controller, _| *controller == heard.controller);
                self.is_check_in_owed = true;
            }
        }
        let summons = heard.answer.summons.map(u64::from);
        let is_summoned = summons.is_some() && summons != sending.summons;
        let is_news = match &self.hearing {
            Hearing::Answered { heard: last, .. } => {
                (is_summoned && last.answer.summons != heard.answer.summons)
                    || last.answer.offer != heard.answer.offer
            }
            Hearing::Unknown | Hearing::Unanswered(_) => true,
        };
        if !matches!(self.hearing, Hearing::Answered { .. }) {
            self.failures.count = 0;
        }
        if is_news {
            self.failures.fruitless = 0;
            self.failures.retry_at = now;
        }
        self.due = sending.since + heard.every.0;
        // A check-in that is under way is the one that the controller has room for.
        let has_turn = heard.answer.advice == Some(Advice::Now) && self.under_way.is_none();
        self.hearing =
            Hearing::Answered { at: sending.since, is_called: is_summoned || has_turn, heard };
    }

    /// Brings the next beat forward, since the box's network has changed.
    pub fn hurry(&mut self, now: Moment) {
        let is_paced = self.every() > self.interval;
        if !is_paced && !matches!(self.hearing, Hearing::Unknown) {
            self.due = self.due.min(now);
        }
    }

    /// Whether a check-in should begin now. `due` is when the next routine one is due, and a busy
    /// controller can hold that back for `pace` more.
    pub fn allows_check_in<A>(&mut self, cx: &mut Context<A>, due: Moment, pace: Interval) -> bool {
        let is_due = cx.reached(due);
        if self.interval.is_none() {
            return is_due;
        }
        let may_retry = cx.reached(self.failures.retry_at);
        match &self.hearing {
            Hearing::Unknown => {
                if is_due && self.sending.is_none() {
                    self.due = cx.now;
                    cx.wake_at(cx.now);
                }
                false
            }
            Hearing::Answered { is_called: true, .. } => is_due || may_retry,
            Hearing::Answered { heard, .. } if heard.answer.advice == Some(Advice::Later) => {
                cx.reached(due + pace.0)
            }
            Hearing::Answered { .. } | Hearing::Unanswered(_) => {
                is_due || (may_retry && self.owes())
            }
        }
    }

    /// Notes the start of a check-in. Returns whether it is for a summons or an offer.
    pub fn check_in_began(&mut self) -> bool {
        let answer = self.heard().map(|heard| heard.answer);
        let offer = answer.map(|answer| answer.offer);
        let summons = answer.and_then(|answer| answer.summons).map(u64::from);
        self.under_way = Some(News { pace: self.pace(), offer, summons });
        self.is_check_in_owed = false;
        if let Hearing::Answered { is_called, .. } = &mut self.hearing {
            *is_called = false;
        }
        let has_news = summons.is_some() || offer.is_some_and(|offer| offer != self.fetched);
        has_news && self.failures.fruitless == 0
    }

    /// Notes that a check-in has reached a controller. If that was not the one with the news, the
    /// next is put off as after a failure.
    pub fn check_in_passed(&mut self, now: Moment, fetched: Fetched) {
        let Some(news) = self.under_way.take() else { return };
        self.told = Some(news.pace);
        self.fetched = fetched.offer.unwrap_or(self.fetched);
        self.failures.count = 0;
        let lacks_offer = news.offer.is_some_and(|offer| offer != self.fetched);
        if lacks_offer || (news.summons.is_some() && news.summons != fetched.summons) {
            self.put_off(now);
        }
    }

    /// Notes that the fetched offer has not been kept, so that it is fetched again.
    pub fn offer_failed(&mut self, now: Moment) {
        self.fetched = OfferTag::default();
        self.put_off(now);
    }

    /// Notes that a check-in has reached no controller. With no `step`, it was cut short or is
    /// tried again at once, which is no verdict.
    pub fn check_in_failed(&mut self, now: Moment, step: Option<Step>) {
        let Some((_, interval)) = self.under_way.take().zip(self.interval) else { return };
        self.is_check_in_owed = true;
        let failures = &mut self.failures;
        let mut beats = beats_to_wait(failures.count);
        match self.hearing {
            Hearing::Answered { .. } if step.is_some() => {
                failures.count = failures.count.saturating_add(1);
                failures.step = step;
            }
            Hearing::Unanswered(_) if step.is_some() => beats = BEATS_FOR_A_CHECK_IN,
            _ => {}
        }
        failures.retry_at = now + interval.0 * beats;
    }

    /// Notes that a budget has held the check-in back, so that the budget sets the next one's time.
    pub fn check_in_withheld(&mut self, now: Moment) {
        if self.under_way.take().is_some() {
            self.put_off(now);
        }
    }

    /// Has a check-in follow soon, if there is a heartbeat.
    pub fn owe_check_in(&mut self) {
        self.is_check_in_owed = true;
    }

    /// `interval`, or less while check-ins stand in for the beats.
    pub fn check_in_interval(&self, interval: Interval) -> Interval {
        let standing_in = self.interval.filter(|_| self.problem().is_some());
        standing_in.map_or(interval, |own| interval.min(Interval(own.0 * BEATS_FOR_A_CHECK_IN)))
    }

    /// What a check-in promises of the next sign of life, if the next check-in is due in `interval`.
    pub fn promise(&self, interval: Interval) -> Option<Interval> {
        self.interval.map(|_| self.every().unwrap_or(interval))
    }

    pub fn is_on(&self) -> bool {
        self.interval.is_some()
    }

    /// The controller that answered the last beat.
    pub fn controller(&self) -> Option<&ControllerKey> {
        Some(&self.heard()?.controller)
    }

    pub fn problem(&self) -> Option<String> {
        match &self.hearing {
            Hearing::Unanswered(why) => Some(why.clone()),
            Hearing::Unknown | Hearing::Answered { .. } => None,
        }
    }

    pub fn status(&self, now: Moment) -> Option<HeartbeatStatus> {
        let heard = self.heard();
        Some(HeartbeatStatus {
            every_seconds: self.every().or(self.interval)?.0.as_secs(),
            controller: heard.map(|heard| heard.controller.0.clone()),
            carrier: heard.map(|heard| heard.carrier),
            answered_seconds_ago: match self.hearing {
                Hearing::Answered { at, .. } => Some(now.since(at).as_secs()),
                Hearing::Unknown | Hearing::Unanswered(_) => None,
            },
            holds_check_ins: heard.is_some_and(|heard| heard.answer.advice == Some(Advice::Later)),
            problem: self.problem(),
        })
    }

    fn heard(&self) -> Option<&Heard> {
        match &self.hearing {
            Hearing::Answered { heard, .. } => Some(heard),
            Hearing::Unknown | Hearing::Unanswered(_) => None,
        }
    }

    fn every(&self) -> Option<Interval> {
        Some(self.heard()?.every)
    }

    fn pace(&self) -> Pace {
        self.every().map_or(Pace::ByCheckIns, Pace::Every)
    }

    fn owes(&self) -> bool {
        let told = self.under_way.map(|news| news.pace).or(self.told);
        self.is_check_in_owed || told != Some(self.pace())
    }

    /// While the branch would not check in anyway, its beats name the offer that they have heard of,
    /// so that the controller keeps no turn for it.
    fn offer_to_name(&self, now: Moment) -> OfferTag {
        let would_wait = self.under_way.is_some() || now < self.failures.retry_at;
        self.heard().filter(|_| would_wait).map_or(self.fetched, |heard| heard.answer.offer)
    }

    fn put_off(&mut self, now: Moment) {
        let Some(interval) = self.every().or(self.interval) else { return };
        self.failures.retry_at = now + interval.0 * beats_to_wait(self.failures.fruitless);
        self.failures.fruitless = self.failures.fruitless.saturating_add(1);
    }
}

fn beats_to_wait(failures: u32) -> u32 {
    2_u32.saturating_pow(failures).min(BEATS_FOR_A_CHECK_IN)
}
