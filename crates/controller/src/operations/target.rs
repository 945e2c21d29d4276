//! The branches that an order for many, a mute or a gate is for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::label::{Assignment, MAX_LABELS};

use super::{Actor, Error, Role};
use crate::branch_state::State;
use crate::enrolment::BranchId;
use crate::store::lists::{self, Selection, Sort, Vantage};
use crate::store::search;
use crate::store::sql::Tx;

/// An order writes a line of history and an audit entry for each branch.
pub const MAX_BRANCHES: usize = 20_000;

/// Some branches: those that `names` lists, or those that match each of the other fields.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Target {
    /// Names or ids.
    pub names: Vec<String>,
    /// Labels, each written `NAME=VALUE`.
    pub label: Vec<String>,
    pub state: Option<State>,
    /// The id of an incident.
    pub incident: Option<String>,
    /// Words to search for, as in the console.
    pub q: Option<String>,
    pub release: Option<String>,
    /// A version of vsup.
    pub version: Option<String>,
    /// Must be true to choose every branch, so that a filter that is left empty by mistake does not.
    pub all: bool,
}

impl Target {
    /// The filters, for a list.
    pub fn selection(&self) -> Result<Selection, Error> {
        if self.label.len() > MAX_LABELS {
            return Err(Error::invalid(format!("filter by up to {MAX_LABELS} labels")));
        }
        let labels = self.label.iter().map(|label| label.parse());
        let text = |text: &Option<String>| text.as_deref().unwrap_or_default().trim().to_owned();
        Ok(Selection {
            search: text(&self.q),
            state: self.state,
            labels: labels.collect::<Result<_, _>>().map_err(Error::invalid)?,
            version: text(&self.version),
            release: text(&self.release),
            incident: self
                .incident
                .as_deref()
                .map(str::parse)
                .transpose()
                .map_err(Error::invalid)?,
            apart_from: Vec::new(),
        })
    }

    /// The filters, for an order. A script's unset variable must not widen one, so none may be empty.
    pub fn chosen(&self) -> Result<Selection, Error> {
        let selection = self.selection()?;
        let mut texts = [&self.q, &self.release, &self.version].into_iter().flatten();
        let mut values = selection.labels.iter().map(|label| &label.1);
        if texts.any(|text| search::key(text).trim().is_empty()) || values.any(String::is_empty) {
            return Err(Error::invalid("a filter has no value; give one, or leave the filter out"));
        }
        let ways = [!self.names.is_empty(), selection != Selection::default(), self.all];
        if ways.into_iter().filter(|is_used| *is_used).count() != 1 {
            return Err(Error::invalid(
                "choose the branches in one way: by name, by filters, or all",
            ));
        }
        if self.names.len() > MAX_BRANCHES {
            return Err(too_many());
        }
        Ok(selection)
    }

    /// Returns the branches that are named, or else those of `selection` on which `actor` has `role`.
    pub fn resolve(
        &self,
        tx: &Tx,
        vantage: &Vantage,
        (actor, role): (&Actor, Role),
        selection: &Selection,
    ) -> anyhow::Result<Vec<BranchId>> {
        if self.names.is_empty() {
            let vantage = Vantage { scope: actor.scope(role), ..vantage.clone() };
            let ids =
                lists::page(tx, &vantage, selection, (Sort::Name, false), 0..MAX_BRANCHES + 1)?;
            anyhow::ensure!(ids.len() <= MAX_BRANCHES, too_many());
            return Ok(ids);
        }
        let mut ids = Vec::new();
        for name in &self.names {
            ids.extend(actor.branches_named(tx, name, role)?.first());
        }
        let mut seen = std::collections::HashSet::new();
        ids.retain(|id| seen.insert(*id));
        Ok(ids)
    }
}

impl From<&Selection> for Target {
    fn from(selection: &Selection) -> Self {
        let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let labels = selection.labels.iter();
        Self {
            label: labels.map(|Assignment(name, value)| format!("{name}={value}")).collect(),
            state: selection.state,
            incident: selection.incident.as_ref().map(ToString::to_string),
            q: given(&selection.search),
            release: given(&selection.release),
            version: given(&selection.version),
            ..Self::default()
        }
    }
}

fn too_many() -> Error {
    Error::invalid(format!("this takes up to {MAX_BRANCHES} branches at once; choose fewer"))
}
