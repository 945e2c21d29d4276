//! An import: which of two enrolments is right about each branch.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use vsup_model::name::Label;
use vsup_model::text::fingerprint;

use super::{Branch, Enrolment};

pub struct Merged {
    pub only_here: Vec<Label>,
    /// Warnings about the branches on which the two enrolments differed.
    pub warnings: Vec<String>,
}

impl Enrolment {
    /// Takes over a peer's branches and revocations.
    pub fn merge(&mut self, mut theirs: Self) -> Result<Merged> {
        match (&self.common.authority, theirs.common.authority.take()) {
            (Some(own), Some(other)) if *own != other => bail!(
                "nothing was imported: the two have each made a certificate authority; enrol on one, and import at the others"
            ),
            (_, other) => self.common.authority = other.or(self.common.authority.take()),
        }
        self.highest = self.highest.max(theirs.highest);
        self.revoked.append(&mut theirs.revoked);
        self.common.add_revoked(std::mem::take(&mut theirs.common.revoked_branches));
        let valid = |_: &String, branch: &mut Branch| {
            !self.revoked.contains(&fingerprint(branch.key.reveal()))
        };
        theirs.branches.retain(valid);
        self.branches.retain(valid);
        self.agree_on_names(&mut theirs)?;
        let own = self.branches.iter().filter(|(key, _)| !theirs.branches.contains_key(*key));
        let only_here = own.map(|(_, branch)| branch.name.clone()).collect();
        let mut warnings = Vec::new();
        theirs.branches.retain(|key, other| {
            let Some(own) = self.branches.get(key) else { return true };
            let name = &own.name;
            let is_later = own.changed > other.changed;
            let shares_a_key = own.current_and_next_credentials().any(|caller| {
                other.current_and_next_credentials().any(|one| one.key == caller.key)
            });
            warnings.extend(match (is_later, shares_a_key) {
                (true, true) => Some(format!("{name} was changed here since; that is kept")),
                (true, false) => Some(format!(
                    "{name} was changed here since; that is kept, and the imported key is not taken"
                )),
                (false, true) => None,
                (false, false) => {
                    Some(format!("{name} had another key here, which the imported one replaces"))
                }
            });
            !is_later
        });
        // Where two claim one address, the peer's keeps it, and `fit_pool` moves the other.
        let taken: HashSet<_> = theirs.branches().map(|branch| branch.management_ip).collect();
        for branch in
            self.branches.values_mut().filter(|branch| taken.contains(&branch.management_ip))
        {
            branch.management_ip = std::net::Ipv4Addr::UNSPECIFIED.into();
        }
        self.branches.append(&mut theirs.branches);
        Ok(Merged { only_here, warnings })
    }

    /// Gives a box that the two know by different names the same name in both.
    fn agree_on_names(&mut self, theirs: &mut Self) -> Result<()> {
        let keys = |branch: &Branch| {
            branch.current_and_next_credentials().map(|caller| fingerprint(caller.key.reveal()))
        };
        let by_key: HashMap<_, _> =
            self.branches().flat_map(|branch| keys(branch).map(move |key| (key, branch))).collect();
        let same_key = theirs
            .branches()
            .filter_map(|branch| Some((*keys(branch).find_map(|key| by_key.get(&key))?, branch)));
        let renamed_here = self.renamed_since(theirs).map(|(other, own)| (own, other));
        let pairs = renamed_here.chain(theirs.renamed_since(self)).chain(same_key);
        let mut own_renames = HashMap::new();
        let mut their_renames = HashMap::new();
        for (own, other) in pairs.filter(|(own, other)| own.name != other.name) {
            let was_renamed_here = own.former_names.contains(&other.name);
            let was_renamed_there = other.former_names.contains(&own.name);
            let is_own_name_later = if was_renamed_here == was_renamed_there {
                own.changed > other.changed
            } else {
                was_renamed_here
            };
            let mut former_names = &own.former_names | &other.former_names;
            let (name, lost) =
                if is_own_name_later { (&own.name, &other.name) } else { (&other.name, &own.name) };
            former_names.insert(lost.clone());
            for (renames, branch) in [(&mut own_renames, own), (&mut their_renames, other)] {
                let renamed = Branch {
                    name: name.clone(),
                    former_names: former_names.clone(),
                    ..branch.clone()
                };
                renames.insert(branch.name.clone(), renamed);
            }
        }
        for (enrolment, renames) in [(self, own_renames), (theirs, their_renames)] {
            for old in renames.keys() {
                enrolment.branches.remove(&old.to_lowercase());
            }
            for (old, branch) in renames {
                if let Some(other) = enrolment.branches.insert(branch.name.to_lowercase(), branch) {
                    bail!(
                        "nothing was imported: one controller has renamed {old} to {}, which on the other is chassis {}; rename one of them",
                        other.name,
                        other.chassis_id
                    );
                }
            }
        }
        Ok(())
    }

    /// The branches that `earlier` has under another name, each as a pair of then and now.
    pub fn renamed_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (&'a Branch, &'a Branch)> {
        self.branches().filter_map(|branch| {
            let mut former = branch.former_names.iter().filter_map(|name| earlier.get(name));
            Some((former.find(|old| branch.was(old))?, branch))
        })
    }
}
