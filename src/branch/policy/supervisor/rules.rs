//! The rules that tie services, the mode, the tunnel and the alarms together.

use super::{Life, Reach, Supervisor};
use crate::branch::policy::Pass;
use crate::branch::policy::services::{Gates, Owners};
use crate::branch::policy::turns::Turn;
use crate::branch::policy::{Access, Action};
use crate::model::alarm::Cause;
use crate::model::route::Step;

/// One rule's action may enable an earlier rule. No chain of them is near this long.
const MAX_PASSES: usize = 8;

impl Supervisor {
    pub(super) fn settle(&mut self, pass: &mut Pass) {
        for _ in 0..MAX_PASSES {
            let before = pass.actions.len();
            pass.deadline = None;
            match self.life {
                Life::Running => self.run(pass),
                Life::ShuttingDown => self.shut_down(pass),
                Life::Over => {}
            }
            if pass.actions.len() == before {
                return;
            }
        }
        pass.deadline = Some(pass.now);
    }

    /// What keeps the branch from being healthy, if anything does.
    pub(super) fn unready(&self) -> Option<Cause> {
        if let Some(reason) = &self.unconfigured {
            return Some(Cause::because(reason));
        }
        if let Some(service) = self.services.first_unready_critical() {
            return Some(Cause {
                service: Some(service.spec.name.to_string()),
                exit: service.history.last_exit.clone(),
                ..Cause::because(format!("{} has not been ready", service.spec.name))
            });
        }
        match (&self.settings.reachable, &self.reach) {
            (None, _) | (_, Reach::Passing { .. }) => None,
            (_, Reach::Unknown { .. }) => Some(Cause::because("`reachable` has not passed")),
            (_, Reach::Failing { cause }) => {
                Some(Cause::because(format!("`reachable` has failed ({cause})")))
            }
        }
    }

    pub(super) fn gates(&self, any_owner_runs: bool) -> Gates {
        let tunnel_turn = matches!(self.turn, Turn::Tunnel { .. });
        let closing_for_owner = self.turn == Turn::Spent && self.attempts.access().is_some();
        let wans_set_up = self.attempts.access() == Some(Access::Wans);
        Gates {
            hold: self.memory.maintenance.hold_until.is_some(),
            tunnel_has_wan: !any_owner_runs && (tunnel_turn || closing_for_owner || wans_set_up),
        }
    }

    fn run(&mut self, pass: &mut Pass) {
        if self.nudges.take(pass) {
            self.services.end_backoff(pass.now);
            self.attempts.end_backoff(pass.now);
        }
        for counted in self.services.expire(pass) {
            self.memory.maintenance.count(pass, &self.settings, counted);
        }
        self.services.stop_doomed(pass);
        let unready = self.unready();
        self.memory.maintenance.settle(pass, &self.settings, unready);

        self.update_alarms(pass);
        self.drill(pass);
        let owners = self.share_wan(pass);
        self.drive_tunnel(pass, owners);

        let any_owner_runs = matches!(owners, Owners::Busy | Owners::Ready { .. });
        self.services.start_due(pass, self.gates(any_owner_runs));
        self.memory.alarms.follow(self.attempts.up());
        self.memory.alarms.drop_unlisted_controllers(pass);
        self.memory.alarms.send_due(pass, self.attempts.up(), &self.equipment.consumers);
        // Last, since the re-send that decides it may lead to no action, and so to no more passes.
        if self.memory.alarms.tunnel_is_deaf() {
            let cause = "the tunnel brought nothing in over three alarm re-sends";
            self.attempts.give_up(pass, Step::Alarm.blocked(cause));
        }
    }

    /// The mode and the alarms stay as they are, for the next start to carry on with.
    fn shut_down(&mut self, pass: &mut Pass) {
        self.memory.drills.abandon(pass, "the supervisor is shutting down");
        self.services.doom_all();
        self.services.stop_doomed(pass);
        // The tunnel goes last, in case a service will not.
        if self.services.all_down() {
            self.attempts.close(pass);
            if self.attempts.access().is_none() {
                self.life = Life::Over;
                pass.act(Action::Exit);
            }
        }
    }

    fn drill(&mut self, pass: &mut Pass) {
        let drills = &mut self.memory.drills;
        if self.memory.maintenance.is_on() {
            return drills.abandon(pass, "the branch entered maintenance");
        }
        if drills.is_due(pass, self.settings.drill_every) {
            drills.start(pass.now, &mut self.attempts, &mut self.memory.alarms);
        }
        let missing = self.equipment.missing.as_ref();
        drills.settle(pass, &self.attempts, &mut self.memory.alarms, missing);
    }
}
