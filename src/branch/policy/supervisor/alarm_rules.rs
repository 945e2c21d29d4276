//! When each alarm is raised.

use std::time::Duration;

use super::Supervisor;
use crate::branch::policy::Pass;
use crate::branch::policy::alarms::Sender;
use crate::model::alarm::{Alarm, Cause};
use crate::model::snapshot::Credential;
use crate::model::time::WallTime;

const RESCUE_PATIENCE: Duration = Duration::from_secs(60);
const EXPIRY_CHECK: Duration = Duration::from_secs(3600);

impl Supervisor {
    /// Why a rescue would fail, or soon will.
    pub(super) fn not_ready(&self, wall: WallTime) -> Option<String> {
        if let Some(missing) = &self.equipment.missing {
            return Some(missing.cause.clone());
        }
        for (name, snapshot) in &self.equipment.snapshots {
            let Credential::Certificate(certificate) = &snapshot.credential else { continue };
            if let Some(trouble) = certificate.trouble(wall) {
                return Some(format!("snapshot {name}: {trouble}"));
            }
        }
        let failure = self.memory.drills.last.as_ref()?.failure.as_ref()?;
        Some(format!("the last drill failed at step {}: {}", failure.step, failure.cause))
    }

    pub(super) fn update_alarms(&mut self, pass: &mut Pass) {
        let not_ready = self.not_ready(pass.wall);
        let (alarms, tunnel) = (&mut self.memory.alarms, self.attempts.up());
        let snapshots = &self.equipment.snapshots;
        let sender = match (tunnel, snapshots.first()) {
            (Some(tunnel), _) => tunnel.into(),
            (None, Some((_, snapshot))) => Sender {
                branch: &snapshot.branch,
                chassis_id: &snapshot.chassis_id,
                management_ip: None,
            },
            (None, None) => {
                Sender { branch: &self.equipment.hostname, chassis_id: "", management_ip: None }
            }
        };

        let entered = self.memory.maintenance.entered.as_ref();
        match entered.filter(|_| tunnel.is_none()) {
            None => {
                self.cut_off_since = None;
                alarms.clear(pass, Alarm::RescueFailed);
            }
            Some(entered) => {
                let since = *self.cut_off_since.get_or_insert(pass.now);
                if alarms.active(Alarm::RescueFailed).is_none()
                    && pass.reached(since + RESCUE_PATIENCE)
                {
                    let missing = self.equipment.missing.as_ref().map(|it| it.cause.clone());
                    let blocker = missing.or_else(|| self.attempts.error());
                    let blocker = blocker.unwrap_or_else(|| "a service has the WAN".into());
                    let reason = format!("{}; no tunnel: {blocker}", entered.cause.reason);
                    let cause = Cause { reason, ..entered.cause.clone() };
                    alarms.raise(pass, Alarm::RescueFailed, sender, cause);
                }
            }
        }
        match (entered, tunnel) {
            (None, _) => alarms.clear(pass, Alarm::Maintenance),
            (Some(entered), Some(tunnel)) => {
                let announced = alarms.active(Alarm::Maintenance).and_then(|it| it.management_ip);
                if announced != Some(tunnel.address) {
                    alarms.raise(pass, Alarm::Maintenance, sender, entered.cause.clone());
                }
            }
            (Some(_), None) => {}
        }
        match not_ready {
            None => alarms.clear(pass, Alarm::RescueNotReady),
            Some(reason) => {
                if alarms.active(Alarm::RescueNotReady).is_none_or(|it| it.cause.reason != reason) {
                    alarms.raise(pass, Alarm::RescueNotReady, sender, Cause::because(reason));
                }
            }
        }
        alarms.follow(tunnel);
        // Expiry goes by the wall clock, which no deadline can be set on.
        if snapshots.iter().any(|(_, it)| matches!(it.credential, Credential::Certificate(_))) {
            pass.reached(pass.now + EXPIRY_CHECK);
        }
    }
}
