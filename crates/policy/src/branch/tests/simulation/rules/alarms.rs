//! Which alarms are active, and what each controller and consumer is sent and comes to believe.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Delivery};
use vsup_model::snapshot::ControllerKey;
use vsup_model::status::Status;
use vsup_model::time::Moment;

use super::{Facts, MINUTE, Rule, Verdict, require};
use crate::branch::alarms::Destination;
use crate::branch::{Action, Prerequisites};

/// A branch and an alarm.
type Identity = (String, Alarm);

#[derive(Default)]
pub struct Alarms {
    pub conditions: Conditions,
    cut_off_since: Option<Moment>,
    receivers: BTreeMap<String, Receiver>,
    /// The receivers that the config and the snapshots name. Any other receiver must get no event.
    listed: BTreeSet<String>,
    events: BTreeMap<u64, (String, Alarm, AlarmState)>,
    drill_seqs: BTreeSet<u64>,
    disk_fails: bool,
    /// A controller has answered an event about a rollback.
    pub rollback_is_told: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    announced: bool,
    rescue_failed: bool,
    drill_failed: bool,
    rolled_back_at: Option<Moment>,
}

#[derive(Default)]
struct Receiver {
    /// The alarms that the receiver believes raised, each with the management IP that it was given.
    raised: BTreeMap<Identity, Option<IpAddr>>,
    in_flight: Option<String>,
    last_sent: BTreeMap<Identity, u64>,
    /// The next `seq`, for a consumer that must get every event since the first.
    expects: Option<u64>,
    /// Raises that the receiver took while the branch could store nothing.
    unstored: BTreeSet<Identity>,
    /// Raises that may never be cleared: each was sent while disk writes failed, and the branch
    /// rebooted before it could store the raise. These are the only exception to "every raise is
    /// cleared".
    orphaned: BTreeSet<Identity>,
}

fn name(to: &Destination) -> &String {
    match to {
        Destination::Controller(key) => &key.0,
        Destination::Consumer(key) => &key.0,
    }
}

impl Alarms {
    pub fn vsup_started(&mut self) {
        self.cut_off_since = None;
        for receiver in self.receivers.values_mut() {
            receiver.in_flight = None;
        }
    }

    pub fn disk_failed(&mut self) {
        self.disk_fails = true;
    }

    pub fn rolled_back(&mut self, now: Moment) {
        self.conditions.rolled_back_at = Some(now);
    }

    pub fn all_is_stored(&mut self) {
        self.disk_fails = false;
        for receiver in self.receivers.values_mut() {
            receiver.unstored.clear();
        }
    }

    /// The branch counts again from the last `seq` that it stored.
    pub fn writes_were_lost(&mut self) {
        self.events.clear();
        for receiver in self.receivers.values_mut() {
            receiver.orphaned.append(&mut receiver.unstored);
            receiver.last_sent.clear();
            receiver.expects = None;
        }
    }

    /// Updates the list of receivers. A missing config takes no consumer off the list, and a
    /// missing snapshot takes no controller off it.
    pub fn set_receivers(&mut self, prerequisites: &Prerequisites, configured: bool) {
        let first = self.listed.is_empty();
        let is_controller = |name: &String| name.parse::<IpAddr>().is_ok();
        self.listed.retain(|name| {
            if is_controller(name) { prerequisites.snapshots.is_empty() } else { !configured }
        });
        let controllers =
            prerequisites.snapshots.iter().flat_map(|(_, snapshot)| &snapshot.controllers);
        self.listed.extend(controllers.map(|controller| controller.key().0));
        for consumer in &prerequisites.consumers {
            self.listed.insert(consumer.key.0.clone());
            if first {
                self.receivers.entry(consumer.key.0.clone()).or_default().expects = Some(1);
            }
        }
        self.receivers.retain(|name, _| self.listed.contains(name));
    }

    pub fn answered(&mut self, to: &Destination, id: &str, outcome: &Delivery) {
        let is_rollback = matches!(to, Destination::Controller(_))
            && self
                .events
                .values()
                .any(|(sent_id, alarm, _)| sent_id == id && *alarm == Alarm::RolledBack);
        self.rollback_is_told |= is_rollback && !matches!(outcome, Delivery::Failed(_));
        if let Some(receiver) = self.receivers.get_mut(name(to)) {
            receiver.in_flight.take_if(|sent| sent == id);
            let is_refused = matches!(outcome, Delivery::Refused(_));
            if is_rollback && is_refused {
                // Assume that a controller that refuses this alarm does not have it raised.
                let raised =
                    receiver.raised.keys().filter(|(_, alarm)| *alarm == Alarm::RolledBack);
                receiver.orphaned.extend(raised.cloned());
            }
            if is_refused {
                // A refusal collapses the queue, so the receiver may miss events from here on.
                receiver.expects = None;
            }
        }
    }

    pub fn received(&mut self, to: &Destination, event: &AlarmEvent) {
        let Some(receiver) = self.receivers.get_mut(name(to)) else { return };
        let identity = (event.branch.clone(), event.alarm);
        receiver.orphaned.remove(&identity);
        if event.state == AlarmState::Cleared {
            receiver.raised.remove(&identity);
            return;
        }
        if self.disk_fails {
            receiver.unstored.insert(identity.clone());
        }
        receiver.raised.insert(identity, event.management_ip);
    }

    pub fn advance(&mut self, facts: Facts, tunnel_is_up: bool) {
        let cut_off = facts.in_maintenance && !tunnel_is_up;
        self.cut_off_since = cut_off.then(|| self.cut_off_since.unwrap_or(facts.now));
        let for_a_minute = self.cut_off_since.is_some_and(|at| facts.now.since(at) >= MINUTE);
        let conditions = &mut self.conditions;
        conditions.announced = facts.in_maintenance && (conditions.announced || tunnel_is_up);
        conditions.rescue_failed = cut_off && (conditions.rescue_failed || for_a_minute);
    }

    pub fn see(
        &mut self,
        facts: Facts,
        tunnel: Option<(&ControllerKey, IpAddr)>,
        action: &Action,
    ) -> Verdict {
        match action {
            // A drill that is cut short says nothing about the rescue path.
            Action::DrillEnded(report) if !facts.in_maintenance && !facts.shutting_down => {
                self.conditions.drill_failed = report.failure.is_some();
            }
            Action::Send { to, event } => {
                if let Destination::Controller(key) = to {
                    let through_tunnel = tunnel.is_some_and(|(controller, address)| {
                        controller == key && event.management_ip == Some(address)
                    });
                    require!(through_tunnel, Rule::ManagementIp, "{event:?} over {tunnel:?}");
                }
                return self.sent(name(to), event);
            }
            _ => {}
        }
        Ok(())
    }

    pub fn review(&mut self, facts: Facts, tunnel_is_up: bool, status: &Status) -> Verdict {
        if facts.shutting_down {
            return Ok(());
        }
        self.advance(facts, tunnel_is_up);
        let Conditions { announced, rescue_failed, drill_failed, rolled_back_at } = self.conditions;
        let is_recent = rolled_back_at.is_some_and(|at| facts.now.since(at) < 23 * 60 * MINUTE);
        let is_raised = status.alarms.active.contains(&Alarm::RolledBack);
        require!(is_raised || !is_recent, Rule::RollbackTold, "the alarm is not active");
        for (alarm, expected) in [
            (Alarm::Maintenance, announced),
            (Alarm::RescueFailed, rescue_failed),
            (Alarm::RescueNotReady, drill_failed || !facts.can_connect),
        ] {
            let active = status.alarms.active.contains(&alarm);
            require!(active == expected, Rule::ActiveAlarms, "{alarm} is active: {active}");
        }
        Ok(())
    }

    pub fn login_address(&self, controller: &ControllerKey) -> Option<IpAddr> {
        let mut raised = self.receivers.get(&controller.0)?.raised.iter();
        *raised.find(|((_, alarm), _)| *alarm == Alarm::Maintenance)?.1
    }

    pub fn require_all_cleared(&self, but: &[Alarm]) -> Verdict {
        for (name, receiver) in &self.receivers {
            let left = receiver.raised.keys().find(|identity| {
                let (_, alarm) = identity;
                !receiver.orphaned.contains(identity) && !but.contains(alarm)
            });
            require!(left.is_none(), Rule::AllCleared, "{name} still has {left:?}");
        }
        Ok(())
    }

    fn sent(&mut self, to: &String, event: &AlarmEvent) -> Verdict {
        let seq = event.seq;
        let content = (event.id.clone(), event.alarm, event.state);
        let reused =
            !self.events.contains_key(&seq) && self.events.values().any(|(id, ..)| *id == event.id);
        let known = self.events.entry(seq).or_insert_with(|| content.clone());
        require!(*known == content && !reused, Rule::StableIds, "{seq} is now {content:?}");
        if event.drill {
            self.drill_seqs.insert(seq);
        }
        if !self.listed.contains(to) {
            return Ok(());
        }
        let receiver = self.receivers.entry(to.clone()).or_default();
        let overtakes = receiver.in_flight.replace(event.id.clone()).is_some();
        require!(!overtakes, Rule::EventOrder, "{to} has not answered the last event");
        // A drill restates an alarm, and does not replace its raise.
        if !event.drill {
            let last = receiver.last_sent.insert((event.branch.clone(), event.alarm), seq);
            require!(last <= Some(seq), Rule::EventOrder, "{to} gets {seq} after {last:?}");
        }
        if let Some(next) = receiver.expects.as_mut().filter(|next| seq >= **next) {
            let skipped = (*next..seq).find(|seq| !self.drill_seqs.contains(seq));
            require!(skipped.is_none(), Rule::EventOrder, "{to} never got {skipped:?}");
            *next = seq + 1;
        }
        Ok(())
    }
}
