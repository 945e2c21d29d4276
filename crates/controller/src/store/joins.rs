//! The join keys, the boxes that wait to be approved, and the answer to a box that asks to join.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::join::{Application, PublicKey};
use vsup_model::label::{Assignment, Selector};
use vsup_model::name::Label;
use vsup_model::snapshot::Identity;
use vsup_model::time::WallTime;

use super::branches::{self, Enrolled};
use super::enrolment::{self, Subset};
use super::fleet;
use super::sql::Tx;
use crate::config::ControllerConfig;
use crate::enrolment::joining::Newcomer;
use crate::enrolment::keys::KeyKind;
use crate::enrolment::{Branch, Enrolment, spellings};

/// The most boxes that wait with one join key.
pub const MAX_PENDING: usize = 5000;
/// A waiting box asks at least this often, and its row is written at most this often.
const SEEN_EVERY: Duration = Duration::from_secs(60);
/// A box that has not asked for this long gives up its place when the list is full.
const GONE_AFTER: Duration = Duration::from_secs(15 * 60);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// The credential that an image holds. Its secret follows from the fleet's authority.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct JoinKey {
    pub name: String,
    #[schemars(with = "String")]
    pub identity: Identity,
    /// The labels that each branch gets whose box joins with this key.
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub labels: Selector,
    pub created_by: String,
    #[schemars(with = "String")]
    pub created_at: WallTime,
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<WallTime>,
    /// How many boxes may join with it. Null for any number.
    pub uses: Option<u32>,
    pub used: u32,
    #[schemars(with = "Option<String>")]
    pub revoked_at: Option<WallTime>,
}

/// A box that has asked to join, and was not admitted. All but `address` is the box's own word.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub public_key: PublicKey,
    pub join_key: Identity,
    pub chassis_id: Label,
    pub chassis_key: String,
    pub model: String,
    pub macs: Vec<String>,
    pub disk_of: Option<Label>,
    pub address: Option<IpAddr>,
    pub first_seen: WallTime,
    pub last_seen: WallTime,
    pub is_rejected: bool,
}

/// One question of a box, through a tunnel that `join_key` has opened.
#[derive(Clone)]
pub struct Question {
    pub join_key: Identity,
    pub application: Application,
    pub address: Option<IpAddr>,
    pub now: WallTime,
}

pub enum Verdict {
    Admitted(Box<Branch>),
    Waiting(String),
    Refused(String),
}

/// What the store says to a question, before anything is written.
pub enum Finding {
    Settled(Verdict),
    /// The box's serial is listed for this branch.
    Listed(Label, JoinKey),
    /// The box is to be added to the list of those that wait, or its row is outdated.
    Pending(Request),
}

impl JoinKey {
    /// Why no further box may join with this key.
    pub fn why_closed(&self, now: WallTime) -> Option<&'static str> {
        match self {
            Self { revoked_at: Some(_), .. } => Some("revoked"),
            Self { expires_at: Some(end), .. } if *end <= now => Some("expired"),
            Self { uses: Some(uses), used, .. } if used >= uses => Some("used up"),
            Self { .. } => None,
        }
    }
}

pub fn keys(tx: &Tx) -> Result<Vec<JoinKey>> {
    tx.select("SELECT * FROM join_keys ORDER BY created_at, identity", ())
}

/// The identities with which a join tunnel may be opened. A key that has expired or is used up
/// still opens one, so that a box which was admitted with it can fetch its snapshot.
pub fn identities(tx: &Tx) -> Result<BTreeSet<String>> {
    Ok(tx
        .select("SELECT identity FROM join_keys WHERE revoked_at IS NULL", ())?
        .into_iter()
        .collect())
}

/// Adds the keys that are new. Of a stored key, keeps the revocation and the higher count of uses.
pub fn save_keys(tx: &Tx, keys: &[JoinKey]) -> Result<()> {
    for key in keys {
        fleet::revision(tx)?;
        tx.insert_new("join_keys", [key])?;
        let revoke =
            "UPDATE join_keys SET revoked_at = $2 WHERE identity = $1 AND revoked_at IS NULL";
        tx.execute(revoke, (&key.identity, key.revoked_at))?;
        let count = "UPDATE join_keys SET used = $2 WHERE identity = $1 AND used < $2";
        tx.execute(count, (&key.identity, key.used))?;
    }
    let revoked = "SELECT identity FROM join_keys WHERE revoked_at IS NOT NULL";
    tx.execute(&format!("DELETE FROM join_requests WHERE join_key IN ({revoked})"), ())
}

/// The boxes that have asked within the last week, the first to ask first.
pub fn requests(tx: &Tx, now: WallTime) -> Result<Vec<Request>> {
    let select = "SELECT * FROM join_requests WHERE last_seen > $1 ORDER BY first_seen, public_key";
    tx.select(select, now.minus(FORGOTTEN_AFTER))
}

pub fn requests_of(tx: &Tx, chassis_id: &str) -> Result<Vec<Request>> {
    let select = "SELECT * FROM join_requests WHERE chassis_key = $1 ORDER BY first_seen";
    tx.select(select, chassis_id.to_lowercase())
}

pub fn save_request(tx: &Tx, request: &Request) -> Result<()> {
    tx.upsert("join_requests", "public_key", [request])
}

/// Takes an admitted box off the list, and counts the use of its join key.
pub fn note_admitted(tx: &Tx, join_key: &Identity, public_key: PublicKey) -> Result<()> {
    tx.execute("DELETE FROM join_requests WHERE public_key = $1", public_key)?;
    tx.execute("UPDATE join_keys SET used = used + 1 WHERE identity = $1", join_key)
}

/// Reads what the store has on a question. Most questions are repeats, and need no write.
pub fn examine(tx: &Tx, question: &Question) -> Result<Finding> {
    let Question { join_key, application, address, now } = question;
    let chassis_id = application.chassis_id().context("the box has no id")?;
    let key: JoinKey = tx.one("SELECT * FROM join_keys WHERE identity = $1", join_key)?;
    let holder = holder_of(tx, &chassis_id)?;
    let own_key = KeyKind::OfTheBox(application.key);
    if let Some(branch) = holder.clone().filter(|branch| branch.key_kind() == own_key) {
        return Ok(Finding::Settled(Verdict::Admitted(branch.into())));
    }
    let select = "SELECT * FROM join_requests WHERE public_key = $1";
    let known: Option<Request> = tx.first(select, application.key)?;
    let is_rejected = known.as_ref().is_some_and(|request| request.is_rejected);
    let closed = key.why_closed(*now);
    // A box that has joined before may still wait, or a repair would strand it once its key has ended.
    let has_joined = application.disk_of.is_some()
        || holder.as_ref().is_some_and(|branch| branch.key_kind() != KeyKind::Awaited);
    let may_wait = (known.is_some() || has_joined) && key.revoked_at.is_none();
    if let Some(why) = closed.filter(|_| !may_wait) {
        let what = format!("another join key, since {} is {why}", key.name);
        return Ok(Finding::Settled(Verdict::Refused(what)));
    }
    // An image that is made for one customer takes no place that is kept for another.
    let fits = |branch: &Branch| {
        let agrees = |label: Assignment| {
            !branch.labels.contains_key(&label.0) || label.holds_for(&branch.labels)
        };
        branch.key_kind() == KeyKind::Awaited && key.labels.assignments().all(agrees)
    };
    if let Some(branch) = holder.filter(fits).filter(|_| closed.is_none() && !is_rejected) {
        return Ok(Finding::Listed(branch.name, key));
    }
    let request = Request {
        public_key: application.key,
        join_key: join_key.clone(),
        chassis_key: chassis_id.to_lowercase(),
        chassis_id,
        model: application.hardware.model.clone(),
        macs: application.hardware.macs.clone(),
        disk_of: application.disk_of.clone(),
        address: *address,
        first_seen: known.as_ref().map_or(*now, |known| known.first_seen),
        last_seen: *now,
        is_rejected,
    };
    // What an admin is shown must not change before they approve it, so a known box gives only news
    // of when and where it has asked.
    Ok(match known {
        Some(known) if now.since(known.last_seen) < SEEN_EVERY => Finding::Settled(known.verdict()),
        Some(known) => Finding::Pending(Request { last_seen: *now, address: *address, ..known }),
        None => Finding::Pending(request),
    })
}

/// Answers a question in a transaction that may write. A listed box is admitted here, and never
/// needs a place among those that wait.
pub fn answer(tx: &Tx, config: &ControllerConfig, question: &Question) -> Result<Verdict> {
    match examine(tx, question)? {
        Finding::Settled(verdict) => Ok(verdict),
        Finding::Pending(request) => enlist(tx, &request),
        Finding::Listed(name, key) => {
            let chassis_id = &question.application.chassis_id().context("the box has no id")?;
            let newcomer =
                Newcomer { chassis_id, key: question.application.key, labels: &key.labels };
            let names = spellings(&name);
            let subset = Subset::Only(&names.each_ref().map(String::as_str), Some(chassis_id));
            let admit = |all: &mut Enrolment| all.admit(config, &name, &newcomer);
            let (branch, _) =
                enrolment::change(tx, config, &format!("join key {}", key.name), subset, admit)?;
            note_admitted(tx, &key.identity, newcomer.key)?;
            Ok(Verdict::Admitted(branch.into()))
        }
    }
}

fn enlist(tx: &Tx, request: &Request) -> Result<Verdict> {
    let now = request.last_seen;
    let others = "SELECT count(*) FROM join_requests WHERE join_key = $1 AND public_key <> $2";
    let is_full = || {
        tx.one(others, (&request.join_key, request.public_key))
            .map(|count: usize| count >= MAX_PENDING)
    };
    let kept_for = if is_full()? { GONE_AFTER } else { FORGOTTEN_AFTER };
    let forget = "DELETE FROM join_requests WHERE join_key = $1 AND last_seen < $2";
    tx.execute(forget, (&request.join_key, now.minus(kept_for)))?;
    if is_full()? {
        let what =
            "a place in the controller's full list; `enroll --join` with its serial needs none";
        return Ok(Verdict::Waiting(what.into()));
    }
    save_request(tx, request).map(|()| request.verdict())
}

/// How many boxes have been admitted, and have not called with their own key since.
pub fn count_unfinished(tx: &Tx) -> Result<usize> {
    let unseen = "secret IS NOT NULL AND id NOT IN (SELECT branch_id FROM statuses WHERE last_seen IS NOT NULL)";
    let rows = branches::load(tx, &branches::ids(tx, unseen, ())?)?;
    Ok(rows.iter().filter(|row| matches!(row.key_kind(), Some(KeyKind::OfTheBox(_)))).count())
}

/// The branch in service whose box has this serial.
pub fn holder_of(tx: &Tx, chassis_id: &str) -> Result<Option<Branch>> {
    let ids =
        branches::ids(tx, "chassis_key = $1 AND secret IS NOT NULL", chassis_id.to_lowercase())?;
    Ok(match branches::load(tx, &ids)?.pop().map(|row| row.into_enrolled()).transpose()? {
        Some(Enrolled::Live(branch)) => Some(branch),
        Some(Enrolled::Revoked(_)) | None => None,
    })
}

impl Request {
    fn verdict(&self) -> Verdict {
        if self.is_rejected {
            return Verdict::Refused("an admin to take back its rejection".into());
        }
        Verdict::Waiting("an admin's approval; see `vsup controller pending`".into())
    }
}
