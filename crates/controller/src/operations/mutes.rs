//! The operations that make, list and end mutes.

use std::time::Duration;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::label::{Labels, Selector};
use vsup_model::time::{Period, WallTime};

use super::bulk::{Counted, carry_out_all};
use super::call::Keys;
use super::orders::checked_note;
use super::target::Target;
use super::{Actor, Call, Error, ErrorKind, List, Method, Operation, Reach, Role};
use crate::enrolment::BranchId;
use crate::enrolment::audit::AuditEntry;
use crate::policy::many_silent::shared_labels;
use crate::policy::mute::{Cover, Mute, MuteId};
use crate::policy::orders::{Order, describe_mute};
use crate::store::lists::{Selection, Sort, Vantage};
use crate::store::sql::Tx;
use crate::store::{audit, branches, lists, members, mutes};

const LONGEST: Duration = Duration::from_secs(31 * 24 * 3600);
const MAX_MUTES: usize = 1000;
/// So that one customer's operator cannot use them all up.
const MAX_MUTES_IN_A_SCOPE: usize = 100;
const LATEST_START: Duration = Duration::from_secs(366 * 24 * 3600);

/// Keeps the alarms of some branches from every consumer for a time. The console still shows them,
/// and an alarm that outlasts the mute is then sent.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateMute {
    pub target: Target,
    /// How long the mute lasts, such as `2h`, and at most `31d`.
    #[serde(rename = "for")]
    pub length: String,
    /// When it begins. By default, that is now.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub from: Option<WallTime>,
    #[serde(default)]
    #[schemars(length(max = 500))]
    pub note: String,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Muted {
    /// Null in a dry run.
    pub id: Option<String>,
    #[schemars(with = "String")]
    pub from: WallTime,
    #[schemars(with = "String")]
    pub until: WallTime,
    #[serde(flatten)]
    pub counted: Counted,
}

/// Lists the mutes that are in force or yet to begin, the earliest first.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListMutes {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MuteReport {
    pub id: String,
    /// Which branches were chosen, in words.
    pub target: String,
    /// How many branches that was when the mute was made.
    pub branches: usize,
    #[schemars(with = "String")]
    pub from: WallTime,
    #[schemars(with = "String")]
    pub until: WallTime,
    pub in_force: bool,
    pub who: String,
    pub note: String,
}

/// Ends a mute. The alarms that it has held back and that are still active are then sent.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Unmute {
    /// The mute's id.
    #[serde(rename = "mute")]
    pub id: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Unmuted {
    pub unmuted: String,
    /// How many other mutes are in force, which may cover the same branches.
    pub others_in_force: usize,
}

/// What a new mute is for.
struct Chosen {
    counted: Counted,
    /// The branches that are to list the mute.
    ids: Vec<BranchId>,
    /// The members of the fleet among those.
    members: Vec<String>,
    /// The labels that every branch under the mute has.
    labels: Labels,
}

impl Operation for CreateMute {
    type Output = Muted;
    const NAME: &str = "create_mute";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "mutes");

    fn run(self, call: &mut Call) -> Result<Muted, Error> {
        let (from, until) = self.window(clock::wall())?;
        let note = checked_note(&self.note)?;
        let actor = call.actor;
        let selection = self.target.chosen()?;
        let cover = cover_for(&self.target, &selection);
        let Chosen { counted, ids, members, labels } =
            call.view(|tx, vantage| choose(tx, vantage, actor, &self.target, &cover))?;
        if self.dry_run {
            return Ok(Muted { id: None, from, until, counted });
        }
        if counted.count == 0 {
            return Err(Error::conflict("no branch matches, so nothing is muted"));
        }
        let scope = actor.scope(Role::Operator);
        let reach = Some(scope.narrowed(&labels)).filter(|reach| !reach.is_empty());
        let own = scope.narrowed(&Labels::new());
        let mut target = match selection.in_words().join(", ") {
            _ if self.target.all => "every branch".into(),
            words if words.is_empty() => counted.names(),
            words => words,
        };
        if !scope.is_whole_fleet() && self.target.names.is_empty() {
            target += &format!(
                " within {}",
                Vec::from_iter(own.iter().map(Selector::to_string)).join(" or ")
            );
        }
        let mute = Mute {
            id: MuteId::random(),
            who: actor.who.clone(),
            note,
            starts_at: from,
            ends_at: until,
            unmuted_at: None,
            reach: match cover {
                Cover::Listed => reach.unwrap_or(own.clone()),
                Cover::Labelled | Cover::Incident { .. } => reach.unwrap_or_default(),
            },
            cover,
            scope: own,
            target,
            branches: counted.count,
        };
        call.write(|tx| members::make_ledgers(tx, &members).and_then(|()| add(tx, &mute)))?;
        let id = Some(mute.id.to_string());
        carry_out_all(call, &ids, &Order::Mute(mute.into()))?;
        Ok(Muted { id, from, until, counted })
    }
}

impl CreateMute {
    fn window(&self, now: WallTime) -> Result<(WallTime, WallTime), Error> {
        let Period(length) = self.length.parse().map_err(Error::invalid)?;
        if length > LONGEST {
            return Err(Error::invalid("a mute lasts up to 31d; shorten it"));
        }
        let from = self.from.unwrap_or(now);
        if from.since(now) > LATEST_START {
            return Err(Error::invalid("a mute begins within a year; check its start"));
        }
        let until = from + length;
        if until <= now {
            let why =
                format!("that mute has ended at {}; it is {} now", until.plain(), now.plain());
            return Err(Error::invalid(why));
        }
        Ok((from, until))
    }
}

impl Operation for ListMutes {
    type Output = List<MuteReport>;
    const NAME: &str = "list_mutes";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "mutes");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        Ok(List { items: call.view(visible)?, next: None })
    }
}

impl Operation for Unmute {
    type Output = Unmuted;
    const NAME: &str = "unmute";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "mutes/{mute}/unmute");

    fn run(self, call: &mut Call) -> Result<Unmuted, Error> {
        let actor = call.actor;
        let id = &self.id;
        let id = call.write(|tx| {
            let may = |role, mute: &Mute| actor.scope(role).contains_all(&mute.reach);
            let found =
                mutes::all(tx)?.into_iter().find(|it| *it.id == *id && may(Role::Viewer, it));
            let unknown = format!("there is no mute {id}; `vsup controller mutes` lists them");
            let mute = found.ok_or_else(|| ErrorKind::NotFound.because(unknown))?;
            let why = format!("this needs the role operator on every branch of the mute {id}");
            ensure!(may(Role::Operator, &mute), ErrorKind::Forbidden.because(why));
            if mute.is_over(clock::wall()) {
                return Ok(None);
            }
            let what = format!("{}: unmuted {id}", mute.target);
            mutes::save(tx, &[Mute { unmuted_at: Some(clock::wall()), ..mute.clone() }])?;
            audit::add(tx, vec![AuditEntry::about_fleet(&actor.who, what)])?;
            Ok(Some(mute.id).filter(|_| mute.cover != Cover::Labelled))
        })?;
        match id {
            Some(id) => {
                let listing =
                    call.view(|tx, _| mutes::listing(tx, &id, &actor.scope(Role::Operator)))?;
                carry_out_all(call, &listing, &Order::Unmute(id))?;
            }
            None => call.settle(Keys::Unchanged)?,
        }
        let others_in_force = call.view(visible)?.iter().filter(|mute| mute.in_force).count();
        Ok(Unmuted { unmuted: self.id, others_in_force })
    }
}

/// The mutes that are not over, and that tell of no branch outside the actor's scope.
pub fn visible(tx: &Tx, vantage: &Vantage) -> anyhow::Result<Vec<MuteReport>> {
    let mut all = mutes::all(tx)?;
    all.retain(|mute| !mute.is_over(vantage.now) && vantage.scope.contains_all(&mute.reach));
    let report = |mute: Mute| MuteReport {
        id: mute.id.to_string(),
        in_force: mute.is_in_force(vantage.now),
        target: mute.target,
        branches: mute.branches,
        from: mute.starts_at,
        until: mute.ends_at,
        who: mute.who,
        note: mute.note,
    };
    Ok(all.into_iter().map(report).collect())
}

/// Labels and an incident go on choosing branches while the mute lasts. Any other filter is applied
/// once, since a branch would leave a state or a search just when its alarm comes.
fn cover_for(target: &Target, selection: &Selection) -> Cover {
    let others = Selection { labels: Vec::new(), incident: None, ..selection.clone() };
    match selection.incident.clone() {
        _ if !target.names.is_empty() || others != Selection::default() => Cover::Listed,
        Some(incident) => Cover::Incident { incident },
        None => Cover::Labelled,
    }
}

fn choose(
    tx: &Tx,
    vantage: &Vantage,
    actor: &Actor,
    target: &Target,
    cover: &Cover,
) -> anyhow::Result<Chosen> {
    let selection = target.chosen()?;
    let given = Labels::from_iter(selection.labels.iter().map(|it| (it.0.clone(), it.1.clone())));
    let scope = actor.scope(Role::Operator);
    if *cover == Cover::Labelled {
        let vantage = &Vantage { scope, ..vantage.clone() };
        let first =
            lists::page(tx, vantage, &selection, (Sort::Name, false), 0..Counted::EXAMPLES)?;
        let names = branches::load(tx, &first)?.into_iter().map(|row| row.name).collect();
        let count = lists::count(tx, vantage, &selection)?;
        let counted = Counted { count, ..Counted::of(names, vantage.now) };
        return Ok(Chosen { counted, ids: Vec::new(), members: Vec::new(), labels: given });
    }
    let addresses = members::active(tx)?;
    let is_member =
        |name: &String| addresses.contains_key(name) && scope.is_whole_fleet() && tx.is_postgres();
    let (members, names): (Vec<_>, Vec<_>) = target.names.iter().cloned().partition(is_member);
    let mut ids = Vec::new();
    if members.is_empty() || !names.is_empty() {
        let of_branches = Target { names, ..target.clone() };
        ids = of_branches.resolve(tx, vantage, (actor, Role::Operator), &selection)?;
    }
    let rows = branches::load(tx, &ids)?;
    let shared = shared_labels(rows.iter().map(|row| &row.labels)).filter(|_| members.is_empty());
    let labels = if *cover == Cover::Listed { shared.unwrap_or_default() } else { given };
    ids.extend(members.iter().map(|address| BranchId::of_unenrolled(None, address)));
    let names = rows.into_iter().map(|row| row.name).chain(members.clone()).collect();
    Ok(Chosen { counted: Counted::of(names, vantage.now), ids, members, labels })
}

fn add(tx: &Tx, mute: &Mute) -> anyhow::Result<()> {
    let now = clock::wall();
    mutes::delete_old(tx, now)?;
    let mut others = mutes::standing(tx)?;
    others.retain(|other| !other.is_over(now));
    let too_many = |limit| Error::conflict(format!("there may be {limit} mutes; end some"));
    ensure!(others.len() < MAX_MUTES, too_many(MAX_MUTES));
    others
        .retain(|other| other.scope == mute.scope && !mute.scope.iter().any(Selector::selects_all));
    ensure!(others.len() < MAX_MUTES_IN_A_SCOPE, too_many(MAX_MUTES_IN_A_SCOPE));
    mutes::save(tx, std::slice::from_ref(mute))?;
    let colon = if mute.note.is_empty() { "" } else { ": " };
    let what = format!("{}: {}{colon}{}", mute.target, describe_mute(mute), mute.note);
    audit::add(tx, vec![AuditEntry::about_fleet(&mute.who, what)])
}
