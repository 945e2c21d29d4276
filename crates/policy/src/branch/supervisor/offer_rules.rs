//! Applies the snapshot update that a controller offers to a branch. Login keys apply at once, in
//! any mode. The other settings are stored only after a tunnel has been opened with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use vsup_model::config::LoginKeys;
use vsup_model::journal::Kind;
use vsup_model::login::Login;
use vsup_model::name::SnapshotName;
use vsup_model::offer::{HeldSnapshot, LoginRules, Offer, OfferTag};
use vsup_model::route::Route;
use vsup_model::snapshot::{ControllerKey, Snapshot};

use super::Supervisor;
use crate::branch::check_in::{HeldOffer, UnstoredLogin, Update};
use crate::branch::{Action, Context};
use crate::rounds::Tunnel;
use crate::route_list::Snapshots;

impl Supervisor {
    /// The rescue login settings for the tunnel that is up. They come from the stored snapshot, if
    /// there is one, because it may have been updated since the tunnel opened.
    pub fn login(&self) -> Option<&Login> {
        let Some(tunnel) = self.rounds.up() else { return self.login_on_trial() };
        self.login_of(
            &tunnel.route.name,
            self.stored_snapshot(tunnel).unwrap_or(&tunnel.route.snapshot),
        )
    }

    /// Returns a warning if a controller has withdrawn every login key of one of the snapshots, so
    /// that nobody could log in through a tunnel opened with that snapshot.
    pub(super) fn lack_of_login_keys(&self) -> Option<String> {
        if self.login_keys == LoginKeys::Off {
            return None;
        }
        let (name, _) = self.prerequisites.snapshots.iter().find(|(name, snapshot)| {
            snapshot.imported_login().is_some() && self.login_of(name, snapshot).is_none()
        })?;
        Some(format!(
            "the controller has withdrawn every login key of snapshot {name}, and lets no \
             operator in; undo that in its `login`, or import a new snapshot"
        ))
    }

    /// Processes a controller's snapshot offer. Returns the update, if any, that must be tested by
    /// opening a tunnel before it is stored.
    pub(super) fn take_offer(
        &mut self,
        cx: &mut Context,
        offer: Option<serde_json::Value>,
    ) -> Option<Update> {
        let offered = match offer {
            Some(offer) => self.apply_offer(cx, offer),
            None => Ok(None),
        };
        match offered {
            Ok(Some(update)) => return Some(update),
            Ok(None) if self.state.check_ins.storing.is_some() => {}
            Ok(None) => self.note_update(cx, None),
            Err(why) => self.note_update(cx, Some(why.into())),
        }
        None
    }

    pub(super) fn store(&mut self, cx: &mut Context, update: Update) {
        if self.state.check_ins.storing.is_none() {
            cx.act(Action::StoreSnapshot(update.clone()));
            self.state.check_ins.storing = Some(update);
        }
    }

    pub(super) fn snapshot_stored(&mut self, cx: &mut Context, outcome: Result<(), String>) {
        let Some(update) = self.state.check_ins.storing.take() else { return };
        if outcome.is_ok() {
            let changes = update.changes().join(", ");
            let text = format!("kept the snapshot that the controller offered, with new {changes}");
            cx.record(Kind::Drill, text);
            // Check in at once, to report that the update is stored. The controllers wait for that
            // report before they retire the branch's old key and show the update as done.
            self.state.check_ins.due = Some(cx.now);
            self.state.wans.expected_by = None;
        } else {
            self.beats.offer_failed(cx.now);
        }
        self.note_update(cx, outcome.err());
    }

    /// Handles freshly read snapshots. If an operator has imported or removed one, aborts the
    /// running check-in, whose update could overwrite the operator's change.
    pub(super) fn snapshots_read(&mut self, snapshots: &Snapshots) {
        let known = &self.prerequisites.snapshots;
        let check_ins = &mut self.state.check_ins;
        let is_own_update = check_ins.storing.as_ref().is_some_and(|update| {
            snapshots.iter().any(|(_, snapshot)| *snapshot == update.snapshot)
        });
        let is_replaced = !known.is_empty() && known != snapshots && !is_own_update;
        if is_replaced {
            check_ins.cycle = None;
            check_ins.update_problem = None;
        }
        // While a slow disk stored the update, a check-in may have begun to call a controller that
        // the update has removed. No route leads there any more.
        let controllers = || snapshots.iter().flat_map(|(_, snapshot)| &snapshot.controllers);
        let is_listed =
            |key: &ControllerKey| controllers().any(|controller| controller.key() == *key);
        if is_own_update && !check_ins.cycle.iter().flat_map(|cycle| &cycle.calls).all(is_listed) {
            check_ins.cycle = None;
        }
        // Forget the login keys that a controller offered but that are not on disk yet, if an
        // operator has replaced the snapshots. Also forget them if no snapshot has `check_in` set,
        // because without check-ins no later offer would ever replace them.
        let has_no_check_ins = snapshots.iter().all(|(_, snapshot)| snapshot.check_in.is_none());
        if is_replaced || (has_no_check_ins && !snapshots.is_empty()) {
            check_ins.unstored_login = None;
        }
    }

    /// Summarises the stored snapshot of `tunnel` as digests and login key fingerprints. The branch
    /// reports these at a check-in, so that the controller can tell whether the snapshot is
    /// current.
    pub(super) fn held_snapshot(&self, tunnel: &Tunnel) -> Option<HeldSnapshot> {
        let snapshot = self.stored_snapshot(tunnel)?;
        let login = self.login_of(&tunnel.route.name, snapshot);
        let login_keys = fingerprints(login);
        let may_add_operators = match self.login_keys {
            LoginKeys::Controller => true,
            LoginKeys::Snapshot => snapshot.imported_login().is_some_and(|login| login.operators),
            LoginKeys::Off => false,
        };
        let addable_keys = match self.login_keys {
            LoginKeys::Controller => None,
            LoginKeys::Snapshot => Some(&fingerprints(snapshot.imported_login()) - &login_keys),
            LoginKeys::Off => Some(BTreeSet::new()),
        };
        Some(HeldSnapshot {
            login_keys,
            addable_keys,
            login_rules: login.map(LoginRules::from),
            may_add_operators,
            ..HeldSnapshot::without_login(snapshot)
        })
    }

    /// The tag of the last offer, if that offer would still change nothing.
    pub(super) fn held_offer(&self, tunnel: &Tunnel) -> Option<OfferTag> {
        let held = self.state.check_ins.held_offer.as_ref()?;
        let is_same_box = held.name == tunnel.route.name
            && held.snapshots == self.prerequisites.snapshots
            && held.login_keys == self.login_keys;
        is_same_box.then_some(held.tag)
    }

    pub(super) fn note_update(&mut self, cx: &mut Context, problem: Option<String>) {
        let known = &mut self.state.check_ins.update_problem;
        if known.is_none()
            && let Some(problem) = &problem
        {
            cx.record(Kind::Drill, format!("the offered snapshot was not kept: {problem}"));
        }
        *known = problem;
    }

    /// The snapshot on disk with the same name as the one that opened `tunnel`.
    pub(super) fn stored_snapshot(&self, tunnel: &Tunnel) -> Option<&Arc<Snapshot>> {
        let mut snapshots = self.prerequisites.snapshots.iter();
        snapshots.find(|(name, _)| *name == tunnel.route.name).map(|(_, snapshot)| snapshot)
    }

    /// Whether `tunnel` could be opened again from the snapshots now on disk. A difference in the
    /// login keys is ignored, because they play no part in opening a tunnel.
    pub(super) fn could_reopen(&self, tunnel: &Tunnel) -> bool {
        let Some(stored) = self.stored_snapshot(tunnel) else { return false };
        let with_stored_login = Snapshot {
            login: stored.login.clone(),
            imported: stored.imported.clone(),
            ..Snapshot::clone(&tunnel.route.snapshot)
        };
        let route = Route { snapshot: with_stored_login.into(), ..tunnel.route.clone() };
        self.rounds.has_route_of(&Tunnel { route, ..*tunnel })
    }

    /// The stored snapshot that the open tunnel belongs to. `None` if the snapshot's controller or
    /// key has changed since the tunnel opened. That happens when an operator imports a snapshot
    /// while the tunnel stays up, and offers that arrive through that tunnel are meant for the old
    /// snapshot.
    fn snapshot_of_tunnel(&self) -> Option<(SnapshotName, Arc<Snapshot>)> {
        let tunnel = self.rounds.up()?;
        let stored = self.stored_snapshot(tunnel)?;
        let opened_with = &tunnel.route.snapshot;
        let is_same_controller = stored.controllers.iter().any(|controller| {
            controller.key() == tunnel.route.controller.key()
                && controller.id == tunnel.route.controller.id
        });
        (is_same_controller && stored.has_key_of(opened_with))
            .then(|| (tunnel.route.name.clone(), stored.clone()))
    }

    fn apply_offer(
        &mut self,
        cx: &mut Context,
        offer: serde_json::Value,
    ) -> Result<Option<Update>, &'static str> {
        self.state.check_ins.held_offer = None;
        // Replace the JSON parser's error with fixed text, because it may quote a secret key.
        let offer: Offer =
            serde_json::from_value(offer).map_err(|_| "this release cannot read it")?;
        if let Some(update) = self.apply_login(cx, &offer) {
            // Store only the login keys for now. The check-in that follows the write applies the
            // rest of the offer.
            self.store(cx, update);
            return Ok(None);
        }
        let Some((name, base)) = self.snapshot_of_tunnel() else { return Ok(None) };
        let tag = offer.tag;
        let offered_wans = offer.wan_names();
        let snapshot = Arc::new(base.with_offered_tunnel(offer, self.next_key())?);
        if snapshot != base {
            let new_wans = (snapshot.wans != base.wans).then_some(offered_wans);
            return Ok(Some(Update { name, base, snapshot, new_wans }));
        }
        self.state.check_ins.held_offer = tag.map(|tag| HeldOffer {
            tag,
            name,
            snapshots: self.prerequisites.snapshots.clone(),
            login_keys: self.login_keys,
        });
        Ok(None)
    }

    /// Applies the offered login keys to every snapshot that names this controller, so that no
    /// snapshot still admits a withdrawn key. Returns the next snapshot update to store.
    fn apply_login(&mut self, cx: &mut Context, offer: &Offer) -> Option<Update> {
        if offer.login_keys().is_none() && offer.login_rules.is_none() {
            return None;
        }
        let route = self.rounds.up()?.route.clone();
        let may_add_keys = self.login_keys == LoginKeys::Controller;
        let mut updates: Vec<Update> = Vec::new();
        for (name, base) in &self.prerequisites.snapshots {
            let names_controller =
                base.controllers.iter().any(|listed| listed.id == route.controller.id);
            // Update only the first snapshot of each name. A second one with that name is a
            // conflicting copy, which cannot be updated.
            if names_controller && updates.iter().all(|update| update.name != *name) {
                let snapshot = Arc::new(base.with_offered_login(offer, may_add_keys));
                updates.push(Update {
                    name: name.clone(),
                    base: base.clone(),
                    snapshot,
                    new_wans: None,
                });
            }
        }
        if let Some(own) = updates.iter().find(|update| update.name == route.name) {
            let unstored =
                UnstoredLogin { snapshot: route.name, login: own.snapshot.login.clone() };
            self.state.check_ins.unstored_login =
                (own.snapshot.login != own.base.login).then_some(unstored);
            if let Some(allowed) = offer.login_keys() {
                cx.act(Action::EndLoginsExcept(allowed));
            }
        }
        updates.into_iter().find(|update| update.snapshot != update.base)
    }

    fn login_of<'a>(&'a self, name: &SnapshotName, snapshot: &'a Snapshot) -> Option<&'a Login> {
        match &self.state.check_ins.unstored_login {
            Some(unstored) if unstored.snapshot == *name && self.login_keys != LoginKeys::Off => {
                unstored.login.as_ref()
            }
            Some(_) | None => self.login_keys.of(snapshot),
        }
    }
}

fn fingerprints(login: Option<&Login>) -> BTreeSet<String> {
    login.map(|login| login.keys.fingerprints()).unwrap_or_default()
}
