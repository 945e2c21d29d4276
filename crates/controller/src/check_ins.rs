//! Feeds check-ins and other signs of life to the policy, and carries out what follows from them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use vsup_host::store::off_loop;
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::name::Label;
use vsup_model::offer::Offer;
use vsup_model::time::Moment;

use super::enrolment::Branch;
use super::peers::Peers;
use super::policy::presence::Presence;
use super::policy::rate_limit::Sent;
use super::store::Scope;
use super::{RESPONDER, Shared, now, policy};
use crate::config::ControllerConfig;

const HANDED_OVER: &str = "presence";

/// Saves the silence timers for the process that a reload starts. Otherwise frequent reloads would
/// keep a silent branch from being noticed.
pub fn hand_over(shared: &Shared) {
    let write = || -> Result<()> {
        let json = serde_json::to_vec(&*shared.presence.borrow())?;
        Ok(std::fs::write(shared.config.dirs.run.join(HANDED_OVER), json)?)
    };
    write().unwrap_or_else(|error| tracing::warn!("silence will be timed anew: {error:#}"));
}

/// Takes over the timers that [`hand_over`] has saved. If they cannot be read, they start anew, as
/// after a restart.
pub fn presence(config: &ControllerConfig) -> Presence {
    // Any member may have to clear what another has raised.
    let own_name = if config.database.is_some() { "the fleet" } else { &*config.own.id };
    let new = Presence::new(now().at, config.check_in, own_name);
    let path = config.dirs.run.join(HANDED_OVER);
    let json = std::fs::read(&path).and_then(|json| std::fs::remove_file(&path).map(|()| json));
    match json.ok().and_then(|json| serde_json::from_slice(&json).ok()) {
        Some(earlier) => new.after(earlier),
        None => new,
    }
}

pub fn start(shared: &Rc<Shared>) {
    let reviewer = shared.clone();
    let rotator = shared.clone();
    tokio::task::spawn_local(async move {
        let peers = Peers::start(&reviewer);
        loop {
            let period = reviewer.presence.borrow().period();
            sleep(period).await;
            let missed = reviewer.review_all();
            if let Some(peers) = &peers {
                peers.ask(missed);
            }
        }
    });
    tokio::task::spawn_local(async move {
        loop {
            rotator.has_rotated.notified().await;
            // The branch's next check-in brings another try.
            let finished = rotator.finish_rotations().await;
            finished.unwrap_or_else(|error| tracing::warn!("cannot end an old key: {error:#}"));
            // Each withdrawal has charon list its tunnels, so pause to gather several into one.
            sleep(Duration::from_secs(1)).await;
        }
    });
}

impl Shared {
    pub(super) fn take_check_in(&self, branch: &Branch, check_in: CheckIn) -> Answer {
        self.rate_limit.borrow_mut().charge(now().at, branch, Sent::CheckIn);
        if check_in.is_trial {
            return Answer::default();
        }
        let has_tunnel = |id: &str| self.branches.borrow().tunnels_of(id).next().is_some();
        if let Some(id) = branch.moved_to(&check_in, has_tunnel) {
            self.rotated.borrow_mut().insert(branch.name.clone(), id.clone());
            self.has_rotated.notify_one();
        }
        let offer = self.offer(branch, &check_in);
        let alertmanagers = &self.alarms.alertmanagers;
        let summons = self
            .alarms
            .change(|cx, table| policy::check_in::take(cx, table, branch, check_in, alertmanagers));
        Answer { summons, snapshot: offer.and_then(|offer| serde_json::to_value(offer).ok()) }
    }

    fn offer(&self, branch: &Branch, check_in: &CheckIn) -> Option<Offer> {
        let branches = self.branches.borrow();
        let tunnel_id = branch.ids().max_by_key(|id| branches.tunnels_of(id).max())?;
        let offer =
            branch.offer(&self.config, &branches.enrolment().common, check_in, tunnel_id)?;
        let is_up_to_date = self.membership.role.borrow().is_up_to_date();
        Some(if is_up_to_date { offer } else { offer.without_controllers_and_wans() })
    }

    pub(super) fn saw_tunnel(&self, name: &Label) {
        self.tell_presence(name, |presence, now| presence.saw_tunnel(now, name));
    }

    pub(super) fn saw_wrong_key(&self, id: &str) {
        let Some(Branch { name, .. }) = self.branches.borrow().with_id(id) else { return };
        self.tell_presence(&name, |presence, now| presence.saw_wrong_key(now, &name));
    }

    pub(super) fn saw_request(&self, branch: &Branch, instance: Option<&str>) {
        let tunnel = self.branches.borrow().newest_tunnel(branch).map(|(number, _)| number);
        self.tell_presence(&branch.name, |presence, now| {
            presence.saw_request(now, &branch.name, tunnel, instance)
        });
    }

    fn tell_presence(&self, name: &str, tell: impl FnOnce(&mut Presence, Moment)) {
        let mut presence = self.presence.borrow_mut();
        let branches = self.branches.borrow();
        let Some(branch) = branches.enrolment().get(name) else { return };
        self.alarms.change(|cx, table| {
            tell(&mut presence, cx.now);
            presence.review(cx, table, &branches, branch);
        });
    }

    fn review_all(&self) -> Vec<Label> {
        let mut presence = self.presence.borrow_mut();
        if self.warnings.first_on(|topic| topic == RESPONDER).is_some() {
            presence.restart_silence_timers(now().at);
        }
        // Only one controller judges silence, and only while it knows what the others hear.
        if !self.membership.role.borrow().leads() {
            presence.restart_silence_timers(now().at);
            return Vec::new();
        }
        let branches = self.branches.borrow();
        let elsewhere = self.membership.connected_elsewhere();
        for branch in elsewhere.into_iter().filter_map(|address| branches.with_address(address)) {
            presence.saw_tunnel(now().at, &branch.name);
        }
        self.alarms.change(|cx, table| presence.review_all(cx, table, &branches))
    }

    async fn finish_rotations(&self) -> Result<()> {
        let store = self.store.clone();
        let rotated: BTreeMap<_, _> = self.rotated.take();
        let rotated = off_loop(move || {
            let names: Vec<&str> = rotated.keys().map(|name| &**name).collect();
            store.change(super::ITSELF, Scope::Only(&names, None), &mut |enrolment| {
                for (name, id) in &rotated {
                    enrolment.finish_rotation(name, id);
                }
                Ok(())
            })?;
            Ok(rotated)
        });
        let rotated = rotated.await?;
        self.alarms.change(|cx, table| {
            for name in rotated.keys() {
                table.note(cx.wall, name, "has its new key; the old one has ended");
            }
        });
        self.reread().await
    }
}
