//! Builds the report that `vsup status` prints from the supervisor's state.

use vsup_model::status::{Countdowns, Status, TunnelState, WindowStatus};
use vsup_model::time::{Moment, Now};

use super::{Reachability, Supervisor};
use crate::branch::Boot;

impl Supervisor {
    pub fn status(&self, now: Now) -> Status {
        let maintenance = &self.state.maintenance;
        let entered = maintenance.entered.as_ref();
        let seconds = |moment: Option<Moment>| moment.map(|at| now.at.seconds_until(at));

        let is_joining = self.joining.rounds.access().is_some();
        let mut tunnel =
            if is_joining { &self.joining.rounds } else { &self.rounds }.status(now.at);
        if entered.is_some() && tunnel.state != TunnelState::Up {
            if let Some(missing) = &self.prerequisites.missing {
                tunnel.error = Some(missing.cause.clone());
            } else if tunnel.state == TunnelState::Off {
                let earlier = tunnel.error.map(|error| format!("; earlier, {error}"));
                let waiting = "a service with owns_wan has its turn on the WAN";
                tunnel.error = Some(format!("{waiting}{}", earlier.unwrap_or_default()));
            }
        }

        let mut warnings: Vec<String> = self.not_ready(now.wall).into_iter().collect();
        warnings.extend(self.unconfigured.clone());
        if let Boot::Stalled(reason) | Boot::InInitramfs(reason) = &self.boot {
            warnings.push(reason.clone());
        }
        match &self.reachability {
            _ if self.settings.reachable.is_none() => {}
            Reachability::Failing { cause } => {
                warnings.push(format!("`reachable` is failing: {cause}"));
            }
            Reachability::Unknown { misses: 1.. } => {
                warnings.push("`reachable` has not passed yet".into());
            }
            Reachability::Unknown { .. } | Reachability::Passing { .. } => {}
        }

        let problem = self.state.check_ins.update_problem.as_ref();
        warnings.extend(problem.map(|why| format!("the offered snapshot was not kept: {why}")));

        let services = self.services.status(now.at, self.gates(false));
        Status {
            mode: self.mode(),
            degraded: !self.services.all_ready()
                || self.unready().is_some()
                || self.prerequisites.missing.is_some()
                || self.why_moved_disk_keeps_quiet().is_some(),
            reason: entered.map(|entered| entered.cause.reason.clone()),
            since: entered.map(|entered| entered.time),
            since_seconds: entered.map(|entered| now.at.since(entered.at).as_secs()),
            window: WindowStatus {
                restarts: maintenance.window.count(),
                limit: self.settings.restarts,
                seconds: self.settings.window.as_secs(),
            },
            services,
            tunnel,
            wans: self.state.wans.reports(now),
            heartbeat: self.beats.status(now.at),
            alarms: self.state.alarms.status(now.at, &self.prerequisites.consumers),
            countdowns: Countdowns {
                enter: seconds(maintenance.unready_since.map(|at| at + self.settings.unready_for)),
                leave: seconds(maintenance.leaves_at(&self.settings)),
                hold: seconds(maintenance.hold_until),
                wan_turn: seconds(self.turn.ends_at(self.settings.wan_turn)),
                connection: seconds(self.connections.until()),
                drill: seconds(self.state.drills.due_at(self.settings.drill_every)),
                check_in: seconds(self.next_check_in()),
                summons: seconds(
                    self.state.check_ins.summons.as_ref().and_then(|summons| summons.until),
                ),
                change: seconds(self.state.changes.deadline()),
            },
            change: self.state.changes.status(now.at),
            join: self.join_status(),
            fallbacks: self.kit.fallbacks.clone(),
            on_kit: self.kit.in_use.clone(),
            last_drill: self.state.drills.last.clone(),
            warnings,
        }
    }
}
