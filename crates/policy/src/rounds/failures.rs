//! Why the routes have failed, for the journal, a drill and `vsup status`.

use vsup_model::route::{Refusal, Route, Step, StepError};
use vsup_model::snapshot::ControllerKey;
use vsup_model::status::{TunnelState, TunnelStatus};
use vsup_model::time::Moment;

use super::{Action, Rounds, State, record};
use crate::context::Context;
use crate::route_list::Origin;

impl Rounds {
    pub(super) fn note_failure(
        &mut self,
        cx: &mut Context<impl Action>,
        route: Route,
        error: StepError,
    ) {
        if let Some((_, known)) = self.failures.iter_mut().find(|(other, _)| *other == route) {
            *known = error;
            return;
        }
        if matches!(self.state, State::Trying { .. }) && self.is_worth_telling(&route, &error) {
            record(cx, self.is_quiet, format!("cannot reach {route}: {}", error.cause));
        }
        self.failures.push((route, error));
    }

    /// Whether to report this failure. A failure to configure a guessed port is not reported,
    /// because most ports of a box have no cable or no DHCP server.
    fn is_worth_telling(&self, route: &Route, error: &StepError) -> bool {
        error.step != Step::Wan || self.routes.origin(route) != Some(Origin::AnyPort)
    }

    /// Of the recorded failures, returns the one that got furthest in opening a tunnel. `None`
    /// until a whole round of attempts has failed.
    pub fn round_failure(&self) -> Option<StepError> {
        let (route, error) = self.failures.iter().rev().max_by_key(|(_, error)| error.step)?;
        let mut refusals = self.failures.iter().filter_map(|(_, error)| error.refusal);
        let refusal = refusals.find(|refusal| *refusal == Refusal::Dialling);
        let error = StepError { refusal, ..error.step.failed(format!("{route}: {}", error.cause)) };
        (self.failed_rounds > 0).then_some(error)
    }

    /// The controllers that have refused the key, once a whole round of attempts has failed.
    pub fn refusing_controllers(&self) -> impl Iterator<Item = ControllerKey> {
        let failures = self.failures.iter().filter(|_| self.failed_rounds > 0);
        let refusals = failures.filter(|(_, error)| error.step == Step::Authentication);
        refusals.map(|(route, _)| route.controller.key())
    }

    pub fn error(&self) -> Option<String> {
        let told =
            self.failures.iter().filter(|(route, error)| self.is_worth_telling(route, error));
        let mut each = Vec::new();
        // Two routes over one port, with other settings, have the same name.
        for line in told.map(|(route, error)| format!("{route}: {}", error.cause)) {
            if !each.contains(&line) {
                each.push(line);
            }
        }
        (!each.is_empty()).then(|| each.join("; "))
    }

    pub fn status(&self, now: Moment) -> TunnelStatus {
        let (state, route, retry_at) = match &self.state {
            State::Off => (TunnelState::Off, None, None),
            // A closing tunnel is not off yet: what it added to the network is still there.
            State::Due { .. } | State::Closing { .. } => (TunnelState::Connecting, None, None),
            State::Trying { route, .. } => (TunnelState::Connecting, Some(route), None),
            State::Backoff { until, .. } => (TunnelState::Connecting, None, Some(*until)),
            State::Up { tunnel, .. } => (TunnelState::Up, Some(&tunnel.route), None),
        };
        TunnelStatus {
            state,
            management_ip: self.up().map(|tunnel| tunnel.address),
            controller: route.map(|route| route.controller.address.to_string()),
            error: self.error(),
            snapshot: route.map(|route| route.name.to_string()),
            wan: route.and_then(|route| route.wan.as_ref()).map(ToString::to_string),
            carrier: None,
            address: None,
            proxy: None,
            retry_in_seconds: retry_at.map(|at| now.seconds_until(at)),
        }
    }
}
