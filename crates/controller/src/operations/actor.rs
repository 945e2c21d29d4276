//! Who asks for an operation, and which branches they may see and act on.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::label::{Labels, Selector, folded};

use super::{Error, ErrorKind, Operations, Role, tokens};
use crate::enrolment::{Branch, BranchId, Enrolment};
use crate::store::branches;
use crate::store::scope::Scope;
use crate::store::sql::Tx;
use crate::store::tokens::Person;

#[derive(Clone)]
pub struct Actor {
    /// The actor's name in the audit log.
    pub who: String,
    pub rights: Vec<Right>,
    /// The person, if the actor has signed in or a proxy has named them.
    pub person: Option<Person>,
    /// The hash of the token or session that the actor has shown.
    pub token_hash: Option<String>,
}

/// A role on the branches that have these labels.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Right {
    pub role: Role,
    /// With no labels, the role applies to the whole fleet.
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub labels: Selector,
}

/// What an operation touches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// The operation keeps to the branches in the actor's scope.
    Scoped,
    /// The operation needs its role on the whole fleet.
    WholeFleet,
}

impl std::fmt::Display for Right {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.labels.selects_all() {
            return write!(out, "{}", self.role);
        }
        write!(out, "{} of {}", self.role, self.labels)
    }
}

impl Actor {
    pub fn root(who: String) -> Self {
        Self::with_role(who, Role::Admin)
    }

    pub fn with_role(who: String, role: Role) -> Self {
        let rights = vec![Right { role, labels: Selector::default() }];
        Self { who, rights, person: None, token_hash: None }
    }

    /// Checks the actor's token or session again, for work that outlasts a request.
    pub fn renewed(self, operations: &Operations) -> Result<Self, Error> {
        match &self.token_hash {
            Some(hash) => tokens::authenticate(operations, hash),
            None => Ok(self),
        }
    }

    /// The branches on which the actor has `role`, or a higher one.
    pub fn scope(&self, role: Role) -> Scope {
        let rights = self.rights.iter().filter(|right| right.role >= role);
        rights.map(|right| right.labels.clone()).collect()
    }

    pub fn may(&self, role: Role, labels: &Labels) -> bool {
        self.scope(role).includes(labels)
    }

    pub fn sees_whole_fleet(&self) -> bool {
        self.scope(Role::Viewer).is_whole_fleet()
    }

    pub fn require(&self, role: Role, reach: Reach) -> Result<(), Error> {
        let who = &self.who;
        let scope = self.scope(role);
        let why = match self.rights.iter().map(|right| right.role).max() {
            None => format!("{who} has no role here; an admin gives roles in `operators.roles`"),
            Some(highest) if highest < role => {
                format!("this needs the role {role}, and {who} has {highest}")
            }
            Some(_) if reach == Reach::WholeFleet && !scope.is_whole_fleet() => {
                format!(
                    "this needs the role {role} on the whole fleet, and {who} has it only on {scope}"
                )
            }
            Some(_) => return Ok(()),
        };
        Err(ErrorKind::Forbidden.because(why))
    }

    /// Returns the branches of this name, or the one of this id, on which the actor has `role`, in the order of
    /// [`branches::named`]. A branch that the actor may not see is answered as one that does not
    /// exist.
    pub fn branches_named(&self, tx: &Tx, name: &str, role: Role) -> Result<Vec<BranchId>> {
        let visible = |ids: &[BranchId]| -> Result<_> {
            let mut rows = branches::load(tx, ids)?;
            rows.retain(|row| self.may(Role::Viewer, &row.labels));
            Ok(rows)
        };
        let mut rows = visible(BranchId::written_as(name).as_slice())?;
        if rows.is_empty() {
            rows = visible(&branches::named(tx, name)?)?;
        }
        ensure!(!rows.is_empty(), Error::not_enrolled(name));
        rows.retain(|row| self.may(role, &row.labels));
        let why = format!("this needs the role {role} on {name}, which {} lacks", self.who);
        ensure!(!rows.is_empty(), ErrorKind::Forbidden.because(why));
        Ok(rows.iter().map(|row| row.id).collect())
    }

    /// Fails if a branch that the actor may not administer has one of these names or chassis ids.
    /// The error says nothing else of that branch.
    pub fn require_unclaimed<'a>(
        &self,
        tx: &Tx,
        words: impl IntoIterator<Item = &'a str>,
    ) -> Result<()> {
        if self.scope(Role::Admin).is_whole_fleet() {
            return Ok(());
        }
        for word in words {
            let has_it = "is_listed AND (name_key IN ($1, $2) OR chassis_key IN ($1, $2))";
            let holders = branches::ids(tx, has_it, (word.to_lowercase(), folded(word)))?;
            for holder in branches::load(tx, &holders)? {
                let taken = Error::conflict(format!("{word} is not available"));
                ensure!(self.may(Role::Admin, &holder.labels), taken);
                ensure!(!holder.is_hub, hubs_need_whole_fleet());
            }
        }
        Ok(())
    }

    /// Fails if a change has touched a branch outside the actor's scope, or has put one there.
    pub fn require_within_scope(&self, before: &Enrolment, after: &Enrolment) -> Result<(), Error> {
        let scope = self.scope(Role::Admin);
        for (one, other) in [(before, after), (after, before)] {
            let is_changed = |branch: &&Branch| other.get(&branch.name) != Some(branch);
            let live = one.branches().filter(is_changed).map(|branch| (&branch.labels, branch.hub));
            let revoked = one.revoked_branches.values();
            let revoked = revoked.filter(|gone| other.revoked_branches.get(&gone.id) != Some(gone));
            for (labels, is_hub) in live.chain(revoked.map(|gone| (&gone.labels, gone.hub))) {
                if !scope.includes(labels) {
                    let why =
                        format!("{} may change only branches with the labels {scope}", self.who);
                    return Err(ErrorKind::Forbidden.because(why));
                }
                if is_hub {
                    return Err(hubs_need_whole_fleet());
                }
            }
        }
        Ok(())
    }
}

/// A hub may report branches with any labels, so its key would reach beyond any scope.
fn hubs_need_whole_fleet() -> Error {
    ErrorKind::Forbidden.because("a hub needs the role admin on the whole fleet")
}
