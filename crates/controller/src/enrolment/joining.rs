//! Gives a branch the key that its box has made: at its admission, and in a rotation.

use anyhow::{Context, Result, ensure};
use vsup_model::check_in::CheckIn;
use vsup_model::join::PublicKey;
use vsup_model::label::{Assignment, Selector};
use vsup_model::name::Label;

use super::keys::{self, KeyKind, KeySource};
use super::{Applicant, Branch, Enrolment, NamedKey};
use crate::config::ControllerConfig;

/// A box that is to be admitted.
pub struct Newcomer<'a> {
    pub chassis_id: &'a Label,
    pub key: PublicKey,
    /// The labels of its join key. The branch gets each that it has no value for.
    pub labels: &'a Selector,
}

impl Enrolment {
    /// Makes `newcomer` the box of the branch `name`. A branch that has or had another box keeps its
    /// address, labels and history, and the other box's key ends. Safe to repeat.
    pub fn admit(
        &mut self,
        config: &ControllerConfig,
        name: &Label,
        newcomer: &Newcomer,
    ) -> Result<Branch> {
        let &Newcomer { chassis_id, key, labels } = newcomer;
        let source = KeySource::Box(key);
        let name = self.as_enrolled(name)?;
        let holder =
            self.branches().find(|other| other.chassis_id.eq_ignore_ascii_case(chassis_id));
        if let Some(holder) =
            holder.filter(|holder| holder.name.to_lowercase() != name.to_lowercase())
        {
            anyhow::bail!(
                "{chassis_id} is the box of {0}; approve it as {0}, or revoke {0} first",
                holder.name
            );
        }
        let is_hub = self.get(&name).map(|branch| branch.hub);
        let is_hub = is_hub.or(self.last_revoked(&name).map(|gone| gone.hub));
        ensure!(is_hub != Some(true), "{name} is a hub, which cannot join");
        if is_hub.is_some() {
            self.replace(config, &name, chassis_id, source)?;
        }
        let known = self.get(&name);
        let is_new =
            |label: &Assignment| known.is_none_or(|branch| !branch.labels.contains_key(&label.0));
        let applicant = Applicant {
            labels: labels.assignments().filter(is_new).collect(),
            source,
            ..Applicant::new(
                known.map_or(name, |branch| branch.name.clone()),
                Some(chassis_id.clone()),
            )
        };
        self.enrol(config, &mut self.free(config), applicant).cloned()
    }

    /// Makes `public` the key of the branch's rotation, unless that rotation has ended meanwhile.
    pub fn take_next_key(
        &mut self,
        config: &ControllerConfig,
        known: &Branch,
        public: PublicKey,
    ) -> Result<()> {
        let branch =
            self.branches.get_mut(&known.name.to_lowercase()).context("it is not enrolled")?;
        if branch.key == known.key && branch.next == known.next {
            let (identity, key) = keys::next_of_box(config, &branch.name, public)?;
            branch.next = Some(NamedKey { identity, key });
        }
        Ok(())
    }
}

impl Branch {
    /// The key in `check_in`, if a rotation waits for it. A box forgets an uncertified key when it
    /// restarts, so a later one replaces it until the box has stored one.
    pub fn next_key_in(&self, check_in: &CheckIn) -> Option<PublicKey> {
        let next = self.next.as_ref().filter(|_| self.joins() && !check_in.is_trial)?;
        let is_stored = check_in.stored_id.as_ref() == Some(&next.identity);
        let is_new = |key: &PublicKey| {
            ![self.key_kind(), KeyKind::of(&next.key)].contains(&KeyKind::OfTheBox(*key))
        };
        check_in.next_key.filter(is_new).filter(|_| !is_stored)
    }
}
