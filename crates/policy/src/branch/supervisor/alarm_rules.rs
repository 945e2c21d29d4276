//! Decides when a branch raises and clears each of its alarms.

use std::time::Duration;

use vsup_model::alarm::{Alarm, Cause};
use vsup_model::snapshot::Credential;
use vsup_model::time::WallTime;

use super::Supervisor;
use crate::branch::alarms::Sender;
use crate::branch::{Boot, Context};

const RESCUE_FAILED_AFTER: Duration = Duration::from_secs(60);
const EXPIRY_CHECK: Duration = Duration::from_secs(3600);

impl Supervisor {
    /// The reason for the `branch-rescue-not-ready` alarm, if there is one: a rescue lacks
    /// something that it needs, a certificate is about to expire, the last drill failed, or only the kit passed it.
    pub(super) fn not_ready(&self, wall: WallTime) -> Option<String> {
        let failed_drill = || {
            let failure = self.state.drills.last.as_ref()?.failure.as_ref()?;
            Some(format!("the last drill failed at step {}: {}", failure.step, failure.cause))
        };
        self.unmet_prerequisite(wall).or_else(failed_drill).or_else(|| self.kit_warning())
    }

    fn kit_warning(&self) -> Option<String> {
        self.kit.warning().filter(|_| !self.state.maintenance.is_on())
    }

    fn unmet_prerequisite(&self, wall: WallTime) -> Option<String> {
        if let Some(missing) = &self.prerequisites.missing {
            return Some(missing.cause.clone());
        }
        for (name, snapshot) in &self.prerequisites.snapshots {
            let Credential::Certificate(certificate) = &snapshot.credential else { continue };
            if let Some(warning) = certificate.validity_warning(wall) {
                return Some(format!("snapshot {name}: {warning}"));
            }
        }
        self.lack_of_login_keys()
    }

    /// Returns `branch-rescue-not-ready` if that alarm should not be sent to a newly connected
    /// controller: its cause is gone, or the cause is a missed check-in that is being tried again.
    /// A successful check-in reports the earlier failure itself. Sending the alarm too would make
    /// every branch page someone after a controller outage.
    pub(super) fn outdated_alarm(&self, wall: WallTime) -> Option<Alarm> {
        let check_ins = &self.state.check_ins;
        let is_retrying = check_ins.has_missed && check_ins.cycle.is_some();
        let is_over = self.not_ready(wall).is_none();
        (is_over || (is_retrying && self.unmet_prerequisite(wall).is_none()))
            .then_some(Alarm::RescueNotReady)
    }

    pub(super) fn update_alarms(&mut self, cx: &mut Context) {
        let outdated = self.outdated_alarm(cx.wall);
        // The controller would refuse this alarm from an initramfs.
        let is_early = matches!(self.boot, Boot::InInitramfs(_));
        let not_ready = self.not_ready(cx.wall).filter(|_| !is_early);
        let alarms = &mut self.state.alarms;
        let tunnel = self.rounds.up();
        let snapshots = &self.prerequisites.snapshots;
        let sender = match (tunnel, snapshots.first()) {
            (Some(tunnel), _) => tunnel.into(),
            (None, Some((_, snapshot))) => Sender {
                branch: &snapshot.branch,
                chassis_id: &snapshot.chassis_id,
                management_ip: None,
            },
            (None, None) => {
                Sender { branch: &self.prerequisites.hostname, chassis_id: "", management_ip: None }
            }
        };

        let entered = self.state.maintenance.entered.as_ref();
        match (entered, tunnel) {
            (None, _) | (_, Some(_)) => {
                self.cut_off_since = None;
                alarms.clear(cx, Alarm::RescueFailed);
            }
            (Some(entered), None) => {
                let since = *self.cut_off_since.get_or_insert(cx.now);
                if alarms.active(Alarm::RescueFailed).is_none()
                    && cx.reached(since + RESCUE_FAILED_AFTER)
                {
                    let missing =
                        self.prerequisites.missing.as_ref().map(|error| error.cause.clone());
                    let error = missing.or_else(|| self.rounds.error());
                    let error = error.unwrap_or_else(|| "a service has the WAN".into());
                    let reason = format!("{}; no tunnel: {error}", entered.cause.reason);
                    let cause = Cause { reason, ..entered.cause.clone() };
                    alarms.raise(cx, Alarm::RescueFailed, sender, cause);
                }
            }
        }
        match (entered, tunnel) {
            (None, _) => alarms.clear(cx, Alarm::Maintenance),
            (Some(entered), Some(tunnel)) => {
                let cause = self.kit.added_to(entered.cause.clone());
                let is_announced = alarms.active(Alarm::Maintenance).is_some_and(|raise| {
                    raise.management_ip == Some(tunnel.address) && raise.cause == cause
                });
                if std::mem::take(&mut self.is_alarm_superseded) || !is_announced {
                    alarms.raise(cx, Alarm::Maintenance, sender, cause);
                }
            }
            (Some(_), None) => {}
        }
        for (alarm, reason) in
            [(Alarm::RescueNotReady, not_ready), (Alarm::WanFailed, self.state.wans.failure())]
        {
            match reason {
                None => alarms.clear(cx, alarm),
                Some(reason) => {
                    if alarms.active(alarm).is_none_or(|raise| raise.cause.reason != reason) {
                        alarms.raise(cx, alarm, sender, Cause::because(reason));
                    }
                }
            }
        }
        for cause in self.state.changes.take_unraised() {
            alarms.raise(cx, Alarm::RolledBack, sender, cause);
        }
        if alarms.active(Alarm::RolledBack).is_some()
            && self.state.changes.alarm_ends_at().is_none_or(|end| cx.reached(end))
        {
            alarms.clear(cx, Alarm::RolledBack);
        }
        alarms.follow(tunnel, outdated);
        // Wake up periodically to check certificate expiry. Expiry is a wall-clock time, which
        // vsup's timers cannot wait for.
        if snapshots
            .iter()
            .any(|(_, snapshot)| matches!(snapshot.credential, Credential::Certificate(_)))
        {
            cx.reached(cx.now + EXPIRY_CHECK);
        }
    }
}
