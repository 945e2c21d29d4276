//! Applies *arrivals* to a database. An arrival is one thing that a controller has to record, such
//! as a branch's alarm event or check-in, or a receipt that says that an event was delivered.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::Posted;
use vsup_model::hub::Verdicts;
use vsup_model::label::Labels;
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use super::branches::BranchRow;
use super::deliveries::{Correct, Receipt};
use super::logins::LoginNews;
use super::sql::Tx;
use super::{audit, branches, deliveries, ledgers, logins};
use crate::config::ControllerConfig;
use crate::enrolment::audit::AuditEntry;
use crate::enrolment::{Branch, BranchId};
use crate::policy::ledger::{Ledger, Timing};
use crate::policy::signs::{Outcome, Refusal, Sign};
use crate::policy::{check_in, old_key_alarm, signs};

const MAX_BRANCHES_OF_A_HUB: usize = 200_000;

/// One thing that a controller has to record, such as an alarm event, a check-in or a delivery
/// receipt. While the database is unavailable, arrivals are stored in the outbox file in this form.
#[derive(Clone, Serialize, Deserialize)]
pub struct Arrival {
    /// A random number that identifies this arrival. It seeds the ids of the alarm events that the
    /// arrival causes, so those ids are the same wherever and however often it is applied.
    pub key: u64,
    pub time: WallTime,
    pub content: Content,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Sign {
        branch: BranchId,
        /// When the branch's appliance had last been replaced, as known when this message arrived.
        /// If the branch's value differs by the time the message is applied, then the message came
        /// from an appliance that has since been replaced, and it is dropped.
        replaced_at: Option<WallTime>,
        sign: Box<Sign>,
    },
    OldKeyCalled {
        branch: BranchId,
        identity: String,
    },
    Receipt(Box<Receipt>),
    Audit(AuditEntry),
    Login(Box<LoginNews>),
    /// Marks that the controller has begun to work without its database. Applying it changes
    /// nothing, but it leaves the outbox non-empty, which tells the next process of the outage.
    WentAlone,
}

impl Content {
    pub fn sign(branch: &Branch, sign: Sign) -> Self {
        Self::Sign { branch: branch.id, replaced_at: branch.replaced_at, sign: sign.into() }
    }
}

impl Arrival {
    pub fn now(content: Content) -> Self {
        Self { key: fastrand::u64(..), time: vsup_host::sys::clock::wall(), content }
    }
}

/// Applies the arrivals in order, and returns an outcome for each.
pub fn apply(
    tx: &Tx,
    config: &ControllerConfig,
    arrivals: &[Arrival],
    timing: Timing,
) -> Result<Vec<Outcome>> {
    let callers: BTreeSet<_> = arrivals.iter().filter_map(caller).collect();
    let loaded = ledgers::load(tx, &Vec::from_iter(callers))?;
    let mut batch = Batch {
        tx,
        config,
        timing,
        ledgers: loaded.into_iter().map(|ledger| (ledger.subject.id, ledger)).collect(),
        relayed_counts: HashMap::new(),
        receipts: Vec::new(),
    };
    let outcomes = arrivals.iter().map(|arrival| batch.apply(arrival)).collect::<Result<_>>()?;
    let Batch { ledgers, receipts, .. } = batch;
    ledgers::save(tx, config, ledgers.into_values().collect())?;
    let doubtful =
        deliveries::remove(tx, receipts)?.into_iter().map(|sent| (sent.consumer, sent.event));
    if tx.is_postgres() {
        deliveries::correct(tx, doubtful, Correct::Always)?;
    } else if timing == Timing::Late {
        // With SQLite there is only one controller, which sends each consumer's events in order.
        // But without its database it may have sent events from an outdated copy, or raised alarms
        // about silent branches that the outbox does not record. So send an alarm's present state
        // wherever that differs from the event that was sent.
        deliveries::correct(tx, doubtful, Correct::IfOutdated)?;
    }
    Ok(outcomes)
}

fn caller(arrival: &Arrival) -> Option<BranchId> {
    match &arrival.content {
        Content::Sign { branch, .. } | Content::OldKeyCalled { branch, .. } => Some(*branch),
        Content::Login(news) => Some(news.branch),
        Content::Receipt(_) | Content::Audit(_) | Content::WentAlone => None,
    }
}

struct Batch<'a> {
    tx: &'a Tx<'a>,
    config: &'a ControllerConfig,
    timing: Timing,
    ledgers: HashMap<BranchId, Ledger>,
    /// How many branches each hub relays alarms for, kept to enforce the limit. Only the hubs that
    /// have reported a new branch in this batch have an entry.
    relayed_counts: HashMap<BranchId, usize>,
    receipts: Vec<Receipt>,
}

impl Batch<'_> {
    fn apply(&mut self, arrival: &Arrival) -> Result<Outcome> {
        let mut rng = fastrand::Rng::with_seed(arrival.key);
        let cx = &mut Context::new(Now { at: Moment(0), wall: arrival.time }, &mut rng);
        match &arrival.content {
            Content::Sign { branch, replaced_at, sign } => {
                let is_its_box = |ledger: &&mut Ledger| {
                    ledger.subject.revoked_at.is_none()
                        && ledger.subject.replaced_at == *replaced_at
                };
                let Some(ledger) = self.ledgers.get_mut(branch).filter(is_its_box) else {
                    return Ok(Outcome::refused(Refusal::NotEnrolled));
                };
                let outcome = signs::take(cx, ledger, sign, self.config, self.timing);
                if let Sign::Verdicts(verdicts) = &**sign {
                    self.take_verdicts(cx, *branch, verdicts)?;
                }
                let Sign::Relayed { posted: posted @ Posted { event, .. }, .. } = &**sign else {
                    return Ok(outcome);
                };
                // The alarm about many branches counts the hub's whole fleet, so it is in no scope.
                let labels = if event.is_about_many() { &Labels::new() } else { &event.labels };
                let row = BranchRow::relayed(
                    *branch,
                    (&event.branch, &event.chassis_id),
                    event.management_ip,
                    labels,
                );
                let timing = self.timing;
                return Ok(match self.relayed(*branch, row)? {
                    Ok(ledger) => signs::take_event(cx, ledger, posted.clone(), timing),
                    Err(refusal) => Outcome::refused(refusal),
                });
            }
            Content::OldKeyCalled { branch, identity } => {
                if let Some(ledger) = self.ledgers.get_mut(branch) {
                    old_key_alarm::note_call(cx, ledger, identity);
                }
            }
            Content::Receipt(receipt) => self.receipts.push(*receipt.clone()),
            Content::Audit(entry) => audit::add(self.tx, vec![entry.clone()])?,
            Content::Login(news) => {
                if let Some(ledger) = self.ledgers.get_mut(&news.branch) {
                    let is_news = logins::apply(self.tx, ledger, news)?;
                    return Ok(Outcome { is_news, ..Outcome::default() });
                }
            }
            Content::WentAlone => {}
        }
        Ok(Outcome::default())
    }

    fn take_verdicts(
        &mut self,
        cx: &mut Context,
        hub: BranchId,
        verdicts: &Verdicts,
    ) -> Result<()> {
        let is_late = self.timing == Timing::Late;
        for verdict in &verdicts.branches {
            let names = (&*verdict.branch, &*verdict.chassis_id);
            let row = BranchRow::relayed(hub, names, verdict.management_ip, &verdict.labels);
            if let Ok(ledger) = self.relayed(hub, row)?
                && !(is_late && ledger.record.heard_at > cx.wall)
            {
                check_in::take_verdict(cx, ledger, verdict.clone(), verdicts.interval);
            }
        }
        Ok(())
    }

    /// Returns the alarm state (ledger) of a branch that `hub` relays for. First creates or updates
    /// that branch's row. Refuses if another branch has the name, or if the hub has too many
    /// branches.
    fn relayed(&mut self, hub: BranchId, row: BranchRow) -> Result<Result<&mut Ledger, Refusal>> {
        let tx = self.tx;
        let id = row.id;
        let rival = "name_key = $1 AND is_listed AND id <> $3 AND (kind = 'enrolled' OR name = $2)";
        if !branches::ids(tx, rival, (row.name.to_lowercase(), &row.name, id))?.is_empty() {
            return Ok(Err(Refusal::NameIsTaken));
        }
        let known =
            self.ledgers.remove(&id).map_or_else(|| self.load(id), |known| Ok(Some(known)))?;
        if known.is_none() && !self.has_room_for_another(hub)? {
            return Ok(Err(Refusal::TooManyBranches));
        }
        let is_current = |ledger: &Ledger| {
            let subject = &ledger.subject;
            (&subject.chassis_id, subject.management_ip, &subject.labels, subject.revoked_at)
                == (&row.chassis_id, row.management_ip, &row.labels, None)
        };
        let ledger = match known {
            Some(ledger) if is_current(&ledger) => ledger,
            outdated => {
                ledgers::save(tx, self.config, Vec::from_iter(outdated))?;
                branches::save(tx, vec![row])?;
                self.load(id)?.ok_or_else(|| tx.unreadable())?
            }
        };
        Ok(Ok(self.ledgers.entry(id).or_insert(ledger)))
    }

    fn load(&self, id: BranchId) -> Result<Option<Ledger>> {
        Ok(ledgers::load(self.tx, &[id])?.pop())
    }

    fn has_room_for_another(&mut self, hub: BranchId) -> Result<bool> {
        let count = match self.relayed_counts.get(&hub) {
            Some(count) => *count,
            None => self.tx.one("SELECT count(*) FROM branches WHERE hub_id = $1", hub)?,
        };
        self.relayed_counts.insert(hub, count + 1);
        Ok(count < MAX_BRANCHES_OF_A_HUB)
    }
}
