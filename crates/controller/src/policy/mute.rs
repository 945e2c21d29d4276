//! *Mutes*, during which the alarms of some branches are logged and listed, but sent to no consumer.

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::label::{Labels, Selector};
use vsup_model::text::checked_text;
use vsup_model::time::WallTime;

use super::incident::{IncidentId, is_short_id};
use super::ledger::Ledger;
use super::publishing::{Audience, Published};
use super::record::Latest;

checked_text!(MuteId, |text| {
    if is_short_id(text) {
        return Ok(());
    }
    Err("a mute's id has 8 of 0-9 and a-f; `vsup controller mutes` lists them".into())
});

/// A row of the table `mutes`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mute {
    pub id: MuteId,
    pub who: String,
    pub note: String,
    pub starts_at: WallTime,
    pub ends_at: WallTime,
    /// When an operator ended it early.
    pub unmuted_at: Option<WallTime>,
    pub cover: Cover,
    /// One of these selects each branch that the mute was made for. They lie within its maker's
    /// scope, and decide who may see and end it.
    pub reach: Vec<Selector>,
    /// Its maker's scope. A branch that leaves it is no longer muted.
    pub scope: Vec<Selector>,
    /// Which branches the operator chose, in words, and how many those were.
    pub target: String,
    pub branches: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Cover {
    /// Every branch in the mute's `reach`, even one that is enrolled later.
    Labelled,
    /// The branches whose records list the mute.
    Listed,
    /// Those, and any later alarm of this incident within the mute's `reach`.
    Incident { incident: IncidentId },
}

impl MuteId {
    pub fn random() -> Self {
        Self(format!("{:08x}", fastrand::u32(..)).into())
    }
}

impl Mute {
    pub fn is_over(&self, now: WallTime) -> bool {
        now >= self.ends_at || self.unmuted_at.is_some()
    }

    pub fn is_in_force(&self, now: WallTime) -> bool {
        self.starts_at <= now && !self.is_over(now)
    }
}

impl Ledger {
    /// The longest mute that is in force for this branch, or for its alarm of `incident`.
    pub fn mute_for(&self, incident: Option<&IncidentId>, now: WallTime) -> Option<&Mute> {
        self.mutes_for(&self.subject.labels, incident, now).max_by_key(|mute| mute.ends_at)
    }

    /// Whether a mute keeps the raise `event`, which belongs to `incident`, from the consumers.
    pub fn holds_back(
        &self,
        event: &AlarmEvent,
        incident: Option<&IncidentId>,
        now: WallTime,
    ) -> bool {
        // The row of a hub's alarm about many branches has no labels, though the alarm has.
        let labels = if event.is_about_many() { &event.labels } else { &self.subject.labels };
        let is_about_member = event.alarm == Alarm::ControllerDown;
        self.mutes_for(labels, incident, now)
            .any(|mute| !is_about_member || mute.cover != Cover::Labelled)
    }

    fn mutes_for(
        &self,
        labels: &Labels,
        incident: Option<&IncidentId>,
        now: WallTime,
    ) -> impl Iterator<Item = &Mute> {
        let selects = |selectors: &[Selector]| selectors.iter().any(|it| it.selects(labels));
        let covers = move |mute: &&Mute| {
            let is_listed = self.record.mutes.contains(&mute.id) && selects(&mute.scope);
            match &mute.cover {
                Cover::Labelled => selects(&mute.reach),
                Cover::Listed => is_listed,
                Cover::Incident { incident: own } => {
                    is_listed || (Some(own) == incident && selects(&mute.reach))
                }
            }
        };
        self.surroundings.mutes.iter().filter(move |mute| mute.is_in_force(now)).filter(covers)
    }

    /// The longest mute that is in force for this branch, or for any of its alarms.
    pub fn longest_mute(&self, now: WallTime) -> Option<&Mute> {
        let incidents = self.record.active().map(|latest| latest.incident.as_ref()).chain([None]);
        incidents
            .filter_map(|incident| self.mute_for(incident, now))
            .max_by_key(|mute| mute.ends_at)
    }

    pub fn is_covered(&self, latest: &Latest, now: WallTime) -> bool {
        self.holds_back(&latest.event, latest.incident.as_ref(), now)
    }

    /// The active alarms that a mute has kept from the consumers, and that none covers any more.
    pub fn outlasting(&self, now: WallTime) -> Vec<Alarm> {
        let muted = self.record.active().filter(|latest| latest.is_muted);
        let uncovered = muted.filter(|latest| !self.is_covered(latest, now));
        uncovered.map(|latest| latest.event.alarm).collect()
    }

    /// Sends an alarm that has outlasted its mute. If `is_withheld`, the alarm about many silent
    /// branches stands for it.
    pub fn send_outlasting(&mut self, now: WallTime, alarm: Alarm, is_withheld: bool) {
        let Some(latest) = self.record.alarms.get_mut(&alarm) else { return };
        latest.is_muted = false;
        latest.is_withheld = is_withheld;
        let event = latest.with_ack();
        let audience = if is_withheld { Audience::Scoped } else { Audience::Consumers };
        self.published.push(Published { event, audience, time: now });
        self.note(now, format!("{alarm} has outlasted its mute, and is sent"));
    }

    /// Lists the mute `id` in the branch's record, and drops from there those that are deleted.
    pub fn list_mute(&mut self, id: MuteId) {
        let known = &self.surroundings.mutes;
        self.record.mutes.retain(|listed| known.iter().any(|mute| mute.id == *listed));
        self.record.mutes.insert(id);
    }
}
