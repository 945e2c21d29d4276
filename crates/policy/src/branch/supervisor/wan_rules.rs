//! Decides which WANs a check-in uses, and what its calls show about them.
//!
//! With several WANs, each cycle of check-ins gives one WAN its *turn*: a call may use only that
//! WAN. If the call fails, it is made again over any WAN. Only if that works was the WAN to blame.

use std::time::Duration;

use vsup_model::login::{LoginState, Trial};
use vsup_model::route::StepError;
use vsup_model::time::{Interval, Moment, Now};
use vsup_model::wan::{Wan, WanReport};

use super::Supervisor;
use crate::branch::check_in::{Cycle, WanTurn};
use crate::branch::services::Owners;
use crate::branch::{Access, Context};
use crate::rounds::{Tunnel, WanChoice, Want};

/// The shortest interval that a branch with turns reports, for each controller. A controller
/// waits three intervals, which then outlast a turn that fails.
const TIME_FOR_A_TURN: Duration = Duration::from_secs(15);
/// The same, if a WAN must be dialled, or is metered and thus tried last.
const TIME_FOR_A_SLOW_TURN: Duration = Duration::from_secs(40);

impl Supervisor {
    /// The WANs that take turns. While a service owns the WAN, the host's routes choose instead.
    fn wans_in_turns(&self, cx: &mut Context) -> &[Wan] {
        let mut snapshots = self.prerequisites.snapshots.iter().map(|(_, snapshot)| snapshot);
        let checking_in = snapshots.find(|snapshot| snapshot.check_in.is_some());
        let wans = checking_in.map_or(&[][..], |snapshot| &snapshot.wans);
        let are_several = wans.iter().any(|wan| !wan.is_on_port_of(&wans[0]));
        if are_several && self.services.owners(cx) == Owners::None { wans } else { &[] }
    }

    pub(super) fn next_turn(&self, cx: &mut Context) -> Option<WanTurn> {
        // A link that vsup brings up during a change would count as broken by that change.
        if self.state.maintenance.is_on()
            || self.state.check_ins.summoner().is_some()
            || self.state.changes.deadline().is_some()
        {
            return None;
        }
        let names = self.wans_in_turns(cx).iter().map(Wan::to_string).collect();
        let wan = self.state.wans.next_turn(cx, names)?;
        Some(WanTurn { wan, failure: None, has_failed_here: false, is_to_blame: false })
    }

    /// Whether the cycle's present call has any route. If the WAN whose turn it is does not lead to
    /// this controller, the call is no part of the turn.
    pub(super) fn can_call(&self, cx: &mut Context, cycle: &mut Cycle) -> bool {
        let is_owned = self.services.owners(cx) != Owners::None;
        let has_route = |cycle: &Cycle| {
            let access = if is_owned { Access::HostRoutes } else { Access::Wans };
            let only = Some(cycle.calls.front().cloned().into_iter().collect());
            self.rounds.has_route_for(&Want { only, wans: cycle.wans(), ..Want::any(access) })
        };
        if cycle.is_turn() && (is_owned || !has_route(cycle)) {
            cycle.turn = None;
        }
        cycle.withheld.is_empty() || has_route(cycle)
    }

    /// Takes the failure of a call that was a WAN's turn, so that the call is made again.
    pub(super) fn turn_failed(&self, cycle: &mut Cycle, error: StepError) {
        if let Some(turn) = &mut cycle.turn {
            turn.failure = Some(error.cause);
            turn.has_failed_here = true;
        }
        cycle.failed_tunnel = self.rounds.up().map(|tunnel| tunnel.id);
    }

    /// Notes what a controller's answer shows about the WANs.
    pub(super) fn call_answered(&mut self, cx: &mut Context, cycle: &mut Cycle, login: &Trial) {
        let Some(tunnel) = self.rounds.up() else { return };
        let wan = self.rounds.wan_of(&tunnel.route);
        let interval = self.interval().map(|interval| self.beats.check_in_interval(interval));
        let interval = interval.map(|interval| self.promised(cx, cycle, tunnel, interval));
        let wans = &mut self.state.wans;
        wans.expected_by = interval.map(|interval| cx.now + interval.0);
        wans.depends_on_metered = wan.as_ref().is_some_and(|wan| wans.is_metered(wan))
            && (wans.depends_on_metered || !cycle.is_turn());
        if login.failure().is_some() {
            return;
        }
        let proven = self.rounds.wan_proven_by(&tunnel.route);
        if let Some(wan) = &proven {
            wans.worked(cx, wan, login);
        }
        cycle.turn.take_if(|turn| Some(&turn.wan) == proven.as_ref());
        if let Some(turn) = &mut cycle.turn {
            turn.is_to_blame |= turn.has_failed_here;
        }
    }

    /// The WANs for a check-in's report, whose arrival completes the proof of the tunnel's own.
    pub(super) fn wans_as_of_call(
        &self,
        cx: &Context,
        tunnel: &Tunnel,
        login: &Trial,
    ) -> Vec<WanReport> {
        let proven = self
            .rounds
            .wan_proven_by(&tunnel.route)
            .filter(|_| login.state() == LoginState::Proven);
        let mut reports = self.state.wans.reports(Now { at: cx.now, wall: cx.wall });
        for report in reports.iter_mut().filter(|report| Some(&report.wan) == proven.as_ref()) {
            report.shell_seconds_ago = Some(0);
            report.problem = None;
        }
        reports
    }

    /// Ends the cycle's turn. Raises or clears `branch-wan-failed` while there is still a tunnel.
    pub(super) fn end_turn(&mut self, cx: &mut Context, turn: Option<WanTurn>) {
        let before = self.state.wans.failure();
        if let Some(WanTurn { wan, failure: Some(cause), is_to_blame: true, .. }) = turn {
            self.state.wans.failed(cx.now, &wan, cause);
        }
        if before.is_some() || self.state.wans.failure().is_some() {
            self.update_alarms(cx);
        }
    }

    /// The longest time until the next check-in, as a call through `tunnel` reports it.
    pub(super) fn promised(
        &self,
        cx: &mut Context,
        cycle: &Cycle,
        tunnel: &Tunnel,
        interval: Interval,
    ) -> Interval {
        let wans = &self.state.wans;
        let calls = self.rounds.controllers().len();
        let paced_by = self
            .rounds
            .wan_of(&tunnel.route)
            .filter(|_| wans.depends_on_metered || !cycle.is_turn());
        let for_budget = paced_by.and_then(|wan| wans.pause(cx.now, &wan, calls));
        let for_turn = |wan: &Wan| {
            let is_slow = wan.is_dialled() || wan.metered.is_some();
            calls as u32 * if is_slow { TIME_FOR_A_SLOW_TURN } else { TIME_FOR_A_TURN }
        };
        let longest = self.wans_in_turns(cx).iter().map(for_turn).chain(for_budget).max();
        self.state.check_ins.pace(interval).max(Interval(longest.unwrap_or_default()))
    }

    pub(super) fn next_check_in(&self) -> Option<Moment> {
        let due = self.interval().and(self.state.check_ins.due)?;
        let withheld_until = self.state.wans.withheld_until().filter(|_| !self.rounds.is_up());
        Some(due.max(withheld_until.unwrap_or(due)))
    }

    /// The WANs for a tunnel outside maintenance mode. No budget holds back a drill or a summons.
    pub(super) fn wans_for_a_call(&self, cx: &mut Context, is_drill: bool) -> WanChoice {
        let check_ins = &self.state.check_ins;
        match &check_ins.cycle {
            // A tunnel that opens for any reason during a trial can pass that trial.
            Some(cycle) if matches!(cycle.wans(), WanChoice::AsWritten(_)) => cycle.wans(),
            _ if is_drill || check_ins.summoner().is_some() => WanChoice::Any,
            Some(cycle) if check_ins.wanted().is_some() => cycle.wans(),
            Some(_) | None => WanChoice::Except(self.state.wans.overdrawn(cx)),
        }
    }

    pub(super) fn is_overdrawn(&self, cx: &mut Context, tunnel: &Tunnel) -> bool {
        let wan = self.rounds.wan_of(&tunnel.route);
        wan.is_some_and(|wan| self.state.wans.overdrawn(cx).contains(&wan))
    }

    pub(super) fn drill_reached(&mut self, cx: &mut Context, login: &Trial) {
        if let Some(wan) =
            self.rounds.up().and_then(|tunnel| self.rounds.wan_proven_by(&tunnel.route))
        {
            self.state.wans.worked(cx, &wan, login);
        }
    }

    pub(super) fn follow_wans(&mut self, cx: &mut Context) {
        let is_urgent = self.state.maintenance.is_on()
            || self.state.check_ins.summoner().is_some()
            || self.state.maintenance.hold_until.is_some()
            || self.state.drills.was_asked_for()
            || self.connections.until().is_some()
            || self.joining.rounds.access().is_some();
        let wans = &mut self.state.wans;
        wans.set_urgent(cx.now, is_urgent);
        if wans.failure().is_some()
            && !self.prerequisites.snapshots.is_empty()
            && self.wans_in_turns(cx).is_empty()
        {
            self.state.wans.end_turns();
        }
    }
}
