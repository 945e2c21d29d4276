//! Brings a branch's ledger up to date with a backup or another store.

use vsup_model::alarm::{Alarm, AlarmState};
use vsup_policy::context::Context;

use super::ledger::{Ledger, Subject};
use super::publishing::{Audience, Published};
use super::record::{BranchRecord, Latest};

impl Ledger {
    /// If the record was restored from a backup, sends Alertmanager a clear for each inactive
    /// alarm. Alertmanager keeps an alert until its clear comes, so it may still show one that was
    /// raised after the backup was made, and that the record does not know of.
    pub fn confirm_restored(&mut self, cx: &mut Context) {
        if !std::mem::take(&mut self.record.is_restored) {
            return;
        }
        for alarm in Alarm::KNOWN.into_iter().filter(|alarm| *alarm != Alarm::ControllerDown) {
            if self.record.raised(alarm).is_none() {
                let event = self.own_event(cx, alarm, AlarmState::Cleared, String::new());
                self.published.push(Published {
                    event,
                    audience: Audience::Alertmanagers,
                    time: cx.wall,
                });
            }
        }
    }

    /// Merges in `theirs`, the same branch's state from another store or a backup, wherever that is
    /// newer. Does nothing if the two differ on the box's last replacement or on its revocation.
    pub fn catch_up_with(&mut self, cx: &mut Context, theirs: Self, is_backup: bool) {
        let box_of = |subject: &Subject| (subject.replaced_at, subject.revoked_at.is_some());
        if box_of(&theirs.subject) != box_of(&self.subject) {
            return;
        }
        let mut theirs = theirs.record;
        let mutes = &self.record.mutes | &theirs.mutes;
        let their_alarms = std::mem::take(&mut theirs.alarms);
        if self.record == BranchRecord::default() || theirs.last_seen > self.record.last_seen {
            let alarms = std::mem::take(&mut self.record.alarms);
            self.record =
                BranchRecord { alarms, is_restored: is_backup || theirs.is_restored, ..theirs };
        } else if !is_backup {
            self.record.summons = self.record.summons.or(theirs.summons);
        }
        self.record.mutes = mutes;
        for (alarm, mut other) in their_alarms {
            match self.record.alarms.get_mut(&alarm) {
                Some(own) if own.event.id == other.event.id => {
                    own.ack = own.ack.take().or(other.ack)
                }
                Some(own) if !is_later(&other, own) => {}
                // Their event is newer, so send it to consumers. An old delivery queue may be about
                // to send them our outdated state again.
                Some(own) => {
                    other.is_muted &= own.is_muted || own.event.state == AlarmState::Cleared;
                    if !other.is_withheld && !other.is_muted {
                        let event = other.event.clone();
                        self.published.push(Published {
                            event,
                            audience: Audience::Consumers,
                            time: cx.wall,
                        });
                    }
                    *own = other;
                }
                None => drop(self.record.alarms.insert(alarm, other)),
            }
        }
        self.clear_under_former_name(cx);
        self.raise_under_present_name(cx);
    }
}

/// Whether `one` is a newer state of an alarm than `other`. The `taken` times are not compared,
/// because renaming a branch or replacing its box stores the alarm again with a new `taken`.
fn is_later(one: &Latest, other: &Latest) -> bool {
    let is_of_later_box = other.event.epoch.is_empty() && !one.event.epoch.is_empty();
    one.event.overtakes(&other.event)
        || (!other.event.overtakes(&one.event) && (one.since > other.since || is_of_later_box))
}
