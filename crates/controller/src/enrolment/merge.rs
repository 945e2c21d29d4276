//! Merges an imported enrolment into the local one, and decides which is right about each branch.
//!
//! A branch's keys are merged separately from its name, labels and WANs, because one controller may
//! have rotated the key while the other changed a label. A key that was withdrawn in either
//! enrolment stays withdrawn.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, bail};
use vsup_host::sys::clock;
use vsup_model::name::Label;
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;

use super::old_keys::Withdrawal;
use super::{Branch, BranchId, Enrolment, RevokedBranch};

/// A rule that matches an imported branch to a local branch, and returns the local id.
type Sign<'a> = &'a dyn Fn(&Branch) -> Option<BranchId>;

#[derive(Default)]
pub struct Merged {
    pub only_here: Vec<Label>,
    /// Warnings about the branches on which the two enrolments differed.
    pub warnings: Vec<String>,
    /// One line for each name that two branches claimed. The second got a suffix to its name.
    pub name_clashes: Vec<String>,
    /// Maps each imported branch's id to the id that the branch has in the merged enrolment.
    pub ids: HashMap<BranchId, BranchId>,
}

impl Enrolment {
    /// Merges the branches and revocations of `theirs` into this enrolment. If an imported branch
    /// has the address of a local one, the local branch is left without an address until
    /// [`Enrolment::place_displaced`] gives it a new one.
    pub fn merge(&mut self, mut theirs: Self) -> Result<Merged> {
        match (&self.common.authority, theirs.common.authority.take()) {
            (Some(own), Some(other)) if *own != other => bail!(
                "nothing was imported: the two have each made a certificate authority; enrol on one, and import at the others"
            ),
            (_, other) => self.common.authority = other.or(self.common.authority.take()),
        }
        theirs.give_ids();
        self.highest = self.highest.max(theirs.highest);
        self.revoked.append(&mut theirs.revoked);
        let mut merged = Merged { ids: self.counterparts(&theirs), ..Merged::default() };
        let own = std::mem::take(&mut self.branches).into_values();
        let mut own: HashMap<_, _> = own.map(|branch| (branch.id, branch)).collect();
        let mut imported = Vec::new();
        for other in theirs.branches.into_values() {
            let id = *merged.ids.entry(other.id).or_insert(other.id);
            let other = Branch { id, ..other };
            match own.remove(&id) {
                Some(own) => imported.push(self.combine(own, other, &mut merged.warnings)),
                None => imported.extend(self.unless_revoked(other)),
            }
        }
        for gone in theirs.revoked_branches.into_values() {
            merged.ids.insert(gone.id, gone.id);
            self.take_revocation(gone, &mut own);
        }
        let mut only_here: Vec<_> = own.into_values().collect();
        only_here.sort_by(|one, other| one.name.cmp(&other.name));
        let only_here_ids: HashSet<_> = only_here.iter().map(|branch| branch.id).collect();
        self.place(imported.into_iter().chain(only_here), &mut merged.name_clashes);
        let only_here = self.branches().filter(|branch| only_here_ids.contains(&branch.id));
        merged.only_here = only_here.map(|branch| branch.name.clone()).collect();
        Ok(merged)
    }

    /// Prepares this backup for a merge into `present`: dates its names, labels and WANs as the
    /// newer ones, so that the merge keeps them. Returns a warning for each key that is left out.
    pub fn take_precedence_over(&mut self, present: &Self, now: WallTime) -> Vec<String> {
        let by_id: HashMap<_, _> = present.branches().map(|branch| (branch.id, branch)).collect();
        // Drop a backed-up branch whose name was enrolled again after the store was lost, since the
        // new enrolment has the newer key.
        let is_superseded = |name: &String, branch: &mut Branch| {
            let is_enrolled_anew = present.get(name).is_some_and(|own| own.key != branch.key);
            is_enrolled_anew && !by_id.contains_key(&branch.id) && !present.has_ended(branch)
        };
        let warning = |(_, Branch { name, .. }): (String, Branch)| {
            format!(
                "{name} is not restored, because it is enrolled here with another key; if its box \
                 has the backup's key, run `vsup controller revoke {name}` and restore again"
            )
        };
        let warnings = self.branches.extract_if(.., is_superseded).map(warning).collect();
        for branch in self.branches.values_mut() {
            let Some(own) = by_id.get(&branch.id) else { continue };
            branch.hub |= own.hub;
            branch.former_names.extend((own.name != branch.name).then(|| own.name.clone()));
            branch.management_ip = own.management_ip;
            if branch.changed != own.changed {
                branch.changed = Some(now.after(own.changed.unwrap_or_default()));
            }
        }
        warnings
    }

    /// Maps the id of each imported branch that also exists here to its local id. Matches by id,
    /// then by key, then by address for a renamed branch, and last by name. Ids are not enough: an
    /// export of an earlier release has none, and two controllers may each have enrolled one name.
    fn counterparts(&self, theirs: &Self) -> HashMap<BranchId, BranchId> {
        let own_ids: HashSet<_> = self
            .branches()
            .map(|branch| branch.id)
            .chain(self.revoked_branches.keys().copied())
            .collect();
        let keys = |branch: &Branch| {
            branch.key_fingerprints().map(|key| (key, branch.id)).collect::<Vec<_>>()
        };
        let by_key: HashMap<_, _> = self.branches().flat_map(keys).collect();
        let by_address: HashMap<_, _> =
            self.branches().map(|branch| (branch.management_ip, branch)).collect();
        let was_renamed = |one: &Branch, other: &Branch| {
            one.former_names.contains(&other.name) || other.former_names.contains(&one.name)
        };
        // A revoked box's name and address can be reused for another box. So if either key has been
        // withdrawn, count the two as one branch only if their chassis ids match.
        let may_be_same = |own: &Branch, other: &Branch| {
            own.chassis_id == other.chassis_id || !(self.has_ended(own) || self.has_ended(other))
        };
        let signs: [Sign; 4] = [
            &|other| own_ids.get(&other.id).copied(),
            &|other| other.key_fingerprints().find_map(|key| by_key.get(&key).copied()),
            &|other| {
                let own = by_address.get(&other.management_ip)?;
                (was_renamed(own, other) && may_be_same(own, other)).then_some(own.id)
            },
            &|other| self.get(&other.name).filter(|own| may_be_same(own, other)).map(|own| own.id),
        ];
        let mut found = HashMap::new();
        let mut taken: HashSet<_> = theirs.revoked_branches.keys().copied().collect();
        for sign in signs {
            for other in theirs.branches() {
                if !found.contains_key(&other.id)
                    && let Some(own) = sign(other).filter(|own| taken.insert(*own))
                {
                    found.insert(other.id, own);
                }
            }
        }
        found
    }

    fn combine(&mut self, own: Branch, other: Branch, warnings: &mut Vec<String>) -> Branch {
        let is_own_later = own.changed > other.changed;
        let shares_a_key =
            own.key_fingerprints().any(|key| other.key_fingerprints().any(|one| one == key));
        let rank = |branch: &Branch| {
            let is_rotating = shares_a_key && branch.next.is_some();
            let next_identity = branch.next.as_ref().map(|next| next.identity.clone());
            (
                !self.has_ended(branch),
                branch.replaced_at,
                is_rotating,
                next_identity.filter(|_| shares_a_key),
            )
        };
        let is_tie = rank(&own) == rank(&other);
        let keeps_own_key = if is_tie { is_own_later } else { rank(&own) > rank(&other) };
        let name = &own.name;
        warnings.extend(match (is_own_later, keeps_own_key) {
            (_, true) if !shares_a_key && !self.has_ended(&other) => Some(format!(
                "{name} was changed here since; that is kept, and the imported key is not taken"
            )),
            (_, false) if !shares_a_key && !self.has_ended(&own) => {
                Some(format!("{name} had another key here, which the imported one replaces"))
            }
            (true, _) => Some(format!("{name} was changed here since; that is kept")),
            (false, _) => None,
        });

        let (keyed, outdated) = if keeps_own_key { (&own, &other) } else { (&other, &own) };
        let mut branch = if is_own_later { own.clone() } else { other.clone() };
        // If only one side has renamed the branch, keep the new name, even if the other side
        // changed the branch later without knowing of the rename.
        match [own.former_names.contains(&other.name), other.former_names.contains(&own.name)] {
            [true, false] => branch.name = own.name.clone(),
            [false, true] => branch.name = other.name.clone(),
            _ => {}
        }
        let is_another_box = keyed.replaced_at != outdated.replaced_at
            || (!shares_a_key && keyed.key_holder() != outdated.key_holder());
        if is_another_box {
            branch.chassis_id = keyed.chassis_id.clone();
            branch.key_made_for = keyed.key_made_for.clone();
        }
        // Revoke the losing side's keys if the winning key superseded them, as when the box was
        // swapped. The controller that issued them may never have revoked them.
        if !shares_a_key && !is_tie {
            self.revoked.extend(outdated.key_fingerprints());
        }
        let is_swap_undated =
            is_another_box && !keeps_own_key && keyed.replaced_at <= own.replaced_at;
        branch.replaced_at = keyed.replaced_at.max(own.replaced_at);
        if is_swap_undated {
            branch.replaced_at = Some(clock::wall().after(own.replaced_at.unwrap_or_default()));
        }
        branch.identity = keyed.identity.clone();
        branch.key = keyed.key.clone();
        branch.next = keyed
            .next
            .clone()
            .filter(|next| !self.revoked.contains(&fingerprint(next.key.reveal())));
        // The losing side's boot key stays only if that side has the same box, with the same key
        // or with one that a rotation has ended.
        let was_rotated = keyed
            .old_keys
            .iter()
            .any(|old| old.id == outdated.identity && old.withdrawn_by == Withdrawal::Rotate);
        let is_same_box = !is_another_box && (shares_a_key || was_rotated);
        let own_boot = if keeps_own_key || is_same_box { own.boot.clone() } else { None };
        let their_boot = if !keeps_own_key || is_same_box { other.boot.clone() } else { None };
        branch.boot = own_boot.or(their_boot);
        branch.old_keys =
            if keyed.old_keys.is_empty() { &outdated.old_keys } else { &keyed.old_keys }.clone();
        let other_names = [&own.name, &other.name].into_iter().filter(|name| **name != branch.name);
        let other_names: BTreeSet<_> = other_names.cloned().collect();
        branch.former_names = &(&own.former_names | &other.former_names) | &other_names;
        branch
    }

    /// Returns `other`, an imported branch that is not enrolled here, so that it can be added. If
    /// it has been revoked here, revokes its keys too and returns `None`.
    fn unless_revoked(&mut self, other: Branch) -> Option<Branch> {
        let revoked_at = self.revoked_branches.get(&other.id).map(|gone| gone.revoked_at);
        if self.has_ended(&other) || revoked_at.is_some_and(|at| other.replaced_at <= Some(at)) {
            self.revoked.extend(other.key_fingerprints());
            return None;
        }
        self.revoked_branches.remove(&other.id);
        Some(other)
    }

    fn take_revocation(&mut self, gone: RevokedBranch, own: &mut HashMap<BranchId, Branch>) {
        if own.get(&gone.id).is_some_and(|branch| branch.replaced_at > Some(gone.revoked_at)) {
            return;
        }
        if let Some(branch) = own.remove(&gone.id) {
            self.revoked.extend(branch.fingerprints());
        }
        if self
            .revoked_branches
            .get(&gone.id)
            .is_none_or(|known| known.revoked_at < gone.revoked_at)
        {
            self.revoked_branches.insert(gone.id, gone);
        }
    }

    /// Inserts the branches in order. If two have the same name or address, the earlier one keeps
    /// it, and the later one gets a suffix to its name or is left without an address.
    fn place(&mut self, branches: impl Iterator<Item = Branch>, name_clashes: &mut Vec<String>) {
        let mut addresses = HashSet::new();
        for mut branch in branches {
            if self.has_ended(&branch) {
                self.keep_as_revoked(branch);
                continue;
            }
            if !addresses.insert(branch.management_ip) {
                branch.management_ip = std::net::Ipv4Addr::UNSPECIFIED.into();
            }
            if let Some(holder) = self.get(&branch.name) {
                name_clashes.push(format!(
                    "{} is chassis {} in one store, and chassis {} in the other; rename one of them",
                    branch.name, holder.chassis_id, branch.chassis_id
                ));
                let suffixed = format!("{:.50}-{}", branch.name, branch.id).parse();
                let suffixed = suffixed.unwrap_or_else(|_| branch.name.clone());
                branch.former_names.insert(std::mem::replace(&mut branch.name, suffixed));
            }
            self.insert(branch);
        }
    }

    fn has_ended(&self, branch: &Branch) -> bool {
        self.revoked.contains(&fingerprint(branch.key.reveal()))
    }
}
