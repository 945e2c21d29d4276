//! An import: which of two enrolments is right about each branch.

use std::collections::HashSet;

use super::{Branch, Enrolment};
use crate::model::text::fingerprint;

impl Enrolment {
    /// Takes over a peer's branches and revocations. Returns a warning for each that it leaves alone.
    pub fn merge(&mut self, mut theirs: Self) -> Vec<String> {
        self.highest = self.highest.max(theirs.highest);
        self.revoked.append(&mut theirs.revoked);
        let valid = |_: &String, branch: &mut Branch| {
            !self.revoked.contains(&fingerprint(branch.key.reveal()))
        };
        theirs.branches.retain(valid);
        self.branches.retain(valid);
        let both = self.renamed_since(&theirs).map(|(theirs, own)| (own, theirs));
        let both = both.chain(theirs.renamed_since(self));
        let both = both.map(|(own, theirs)| {
            (own.changed > theirs.changed, [own, theirs].map(|it| it.name.to_lowercase()))
        });
        for (is_own_later, [own, other]) in
            both.filter(|(_, [own, other])| own != other).collect::<Vec<_>>()
        {
            if is_own_later {
                theirs.branches.remove(&other)
            } else {
                self.branches.remove(&own)
            };
        }
        let own = self.branches.iter().filter(|(key, _)| !theirs.branches.contains_key(*key));
        let mut own: Vec<_> =
            own.map(|(_, it)| format!("{} is enrolled only here", it.name)).collect();
        let is_older = |key: &String, branch: &mut Branch| {
            self.branches.get(key).is_some_and(|own| own.changed > branch.changed)
        };
        let older = theirs.branches.extract_if(.., is_older);
        own.extend(
            older.map(|(_, it)| format!("{} was changed here since; that is kept", it.name)),
        );
        // Where two claim one address, the peer's keeps it, and `fit_pool` moves the other.
        let taken: HashSet<_> = theirs.branches().map(|branch| branch.management_ip).collect();
        for branch in self.branches.values_mut().filter(|it| taken.contains(&it.management_ip)) {
            branch.management_ip = std::net::Ipv4Addr::UNSPECIFIED.into();
        }
        self.branches.append(&mut theirs.branches);
        own
    }

    /// Each of these branches that `earlier` has under another name, after that earlier self.
    pub fn renamed_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (&'a Branch, &'a Branch)> {
        self.branches().filter_map(|branch| {
            let mut former = branch.former_names.iter().filter_map(|name| earlier.get(name));
            Some((former.find(|it| branch.was(it))?, branch))
        })
    }
}
