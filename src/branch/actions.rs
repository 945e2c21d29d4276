//! Carries out the actions that the policy (the supervisor's decision logic) returns, such as
//! starting a service. No action blocks: its result reaches the policy later, as an event.

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join};
use tokio::task::spawn_local;
use vsup_host::sys::proc;
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Delivery, Posted};
use vsup_model::check_in::CheckIn;
use vsup_policy::branch::alarms::Destination;
use vsup_policy::branch::{Action, Event, KitEvent, ServiceEvent};
use vsup_policy::rounds::{AttemptId, Tunnel, TunnelEvent};
use vsup_rescue::alarm::{Intake, Receipt};
use vsup_rescue::login::grant::{Gate, SigningKey};
use vsup_rescue::login::{Offer, Uplink};

use super::{Daemon, STORE_TIMEOUT, release, runner};
use crate::boot::early::Trouble;

impl Daemon {
    pub(super) fn perform(&mut self, action: Action) {
        let shared = self.shared.clone();
        log_action(&action);
        match action {
            Action::Start { service, is_ordered } => match service.run().cloned() {
                Some(run) => {
                    shared.output.begin_run(&service.name);
                    let name = service.name.clone();
                    self.runners.insert(name, runner::start(shared, service, run, None));
                }
                None => self.units.start(service, is_ordered),
            },
            Action::Stop(name) => {
                if self.runners.remove(&name).is_none() {
                    self.units.stop(name);
                }
            }
            Action::KeepGuarded(service) => {
                drop(spawn_local(runner::keep_guarded(shared, service)))
            }
            Action::Tunnel(command) => self.initiator.command(command),
            Action::Send { to, event } => self.send(to, *event),
            Action::ListConnections(address) => {
                let sockets = self.initiator.sockets(address);
                spawn_local(
                    async move { shared.tell(Event::Connections(sockets.await.inbound)).await },
                );
            }
            Action::TryLogin(id) => self.try_login(id),
            Action::CheckIn(id, check_in) => self.check_in(id, *check_in),
            Action::Beat(order) => self.initiator.beat(*order),
            Action::StoreSnapshot(update) => self.store_snapshot(update),
            Action::LoadJoinKey(hardware) => self.load_join_key(hardware),
            Action::AskToJoin(id, application) => self.ask_to_join(id, application),
            Action::StoreJoined(snapshot) => self.store_joined(snapshot),
            Action::EndLoginsExcept(allowed) => self.login.end_logins_except(&allowed),
            Action::Change(job) => self.changes.clone().start(job),
            Action::CheckFallbacks => self.check_fallbacks(),
            Action::KitTried(outcome) => self.keeper.kit_tried(outcome),
            Action::Record(entry) => self.recorder.record(entry, &self.config),
            Action::DrillEnded(report) => {
                for reply in self.awaiting_drill.drain(..) {
                    reply.send(Ok(&report));
                }
            }
            Action::Exit => self.should_exit = true,
        }
    }

    /// If `event` is a service's failure, records in it whether another service that the failed one
    /// needs is down. Reads the state of the needed processes from `/proc`, because vsup may not
    /// have handled their exit yet.
    pub(super) fn with_need_state(&self, mut event: Event) -> Event {
        if let Event::Service(name, ServiceEvent::Failed { need_was_down, .. }) = &mut event {
            let dying = |pid| proc::stat(pid).is_none_or(|stat| stat.exiting);
            *need_was_down |= self.supervisor.needed_pids(name).into_iter().any(dying);
        }
        event
    }

    /// Makes the rescue login, an operator's SSH access to this box, available on the current
    /// tunnel. While vsup tries to reconnect, the login is left running, so that it survives the
    /// loss of a tunnel.
    pub(super) fn update_login(&self) {
        let rescue = self.initiator.namespace();
        let intake = self.supervisor.tunnel().and_then(Tunnel::intake);
        let controller = intake.as_ref().and_then(|(url, _)| url.address());
        let uplink = intake.map(|(url, source)| Uplink { url, source, rescue: rescue.clone() });
        self.login.report_through(uplink);
        let Some(tunnel) = self.supervisor.tunnel() else {
            if rescue.is_none() {
                self.login.close();
            }
            return;
        };
        let login = self.supervisor.login().cloned();
        let takes_operators = login.as_ref().is_some_and(|login| login.operators);
        let gate = controller.filter(|_| takes_operators).map(|controller| Gate {
            key: SigningKey::for_grants(&tunnel.route.snapshot.credential),
            controller,
        });
        self.login.offer(login.map(|login| Offer { login, address: tunnel.address, rescue, gate }));
    }

    fn try_login(&self, id: AttemptId) {
        let Some(Tunnel { route, address, .. }) = self.supervisor.tunnel() else { return };
        let intake = route.controller.alarm_url.as_ref().and_then(|url| url.address());
        let caller = intake.or_else(|| route.controller.subnets.first()?.0.hosts().next());
        let trial = self.login.drill(
            self.initiator.namespace(),
            *address,
            caller.unwrap_or(*address),
            self.supervisor.is_quiet(),
        );
        let trial = self.initiator.unless_narrow(trial);
        let shared = self.shared.clone();
        let trial = self.initiator.through_tunnel(trial);
        let programs = self.keeper.programs.clone();
        spawn_local(async move {
            if let Some(trial) = trial.await {
                // The policy must know whose programs have passed, before it learns that they have.
                if programs.kit().is_none() || programs.why_on_kit().is_some() {
                    shared.tell(KitEvent::InUse(programs.why_on_kit()).into()).await;
                }
                shared.tell(Event::LoginTried(id, trial)).await;
            }
        });
    }

    fn check_in(&self, id: AttemptId, mut check_in: CheckIn) {
        let Some(tunnel) = self.supervisor.tunnel() else { return };
        let Some((url, source)) = tunnel.intake() else { return };
        let controller = tunnel.route.controller.key();
        let keeper = self.keeper.clone();
        check_in.boot = keeper.boot_request(&controller).filter(|_| !check_in.is_trial);
        let asks_for_boot_key = check_in.boot.is_some();
        let shared = self.shared.clone();
        let rescue = self.initiator.namespace();
        check_in.login = self.login.server();
        let release = release::find(self.config.release.clone());
        let asking = self.initiator.through_tunnel(async move {
            check_in.report.release = release.await;
            let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
            Intake { url: &url, source, namespace }.check_in(&check_in).await
        });
        spawn_local(async move {
            if let Some(answer) = asking.await {
                let mut answer = answer.map_err(|error| format!("{error:#}"));
                if let (Ok(answer), true) = (&mut answer, asks_for_boot_key) {
                    keeper.take_boot_key(controller, answer.boot.take());
                }
                shared.tell(Event::CheckedIn(id, answer)).await;
            }
        });
    }

    fn send(&self, to: Destination, mut event: AlarmEvent) {
        let shared = self.shared.clone();
        let id = event.id.clone();
        let writer = self.shared.writer.clone();
        event.login = if event.management_ip.is_some() { self.login.server() } else { None };
        let is_maintenance = (event.alarm, event.state) == (Alarm::Maintenance, AlarmState::Raised);
        let has_output = self.config.maintenance.send_output && is_maintenance;
        let service = event.cause.service.clone().filter(|_| has_output);
        // An initramfs has an os-release of its own, which is not the box's.
        let release = (!self.is_in_initramfs()).then(|| release::find(self.config.release.clone()));
        let stored = async move {
            let (release, _) =
                join(OptionFuture::from(release), writer.settled(STORE_TIMEOUT)).await;
            AlarmEvent { release: release.flatten(), ..event }
        };
        let sending = match &to {
            Destination::Consumer(key) => {
                let notifier = self.checked.notifiers.get(key).cloned();
                stored.then(async move |event| Some(notifier?.deliver(&event).await)).boxed_local()
            }
            Destination::Controller(_) => {
                let tunnel =
                    self.supervisor.tunnel().and_then(|tunnel| Some((tunnel.id, tunnel.intake()?)));
                let shared = shared.clone();
                let rescue = self.initiator.namespace();
                let output = self.recorder.masked_lines(service.as_deref());
                let trouble = if self.is_in_initramfs() { Trouble::read() } else { None };
                let sending = async move |event| {
                    let (tunnel, (url, source)) = tunnel?;
                    let output = trouble.map_or(output.await, |trouble| trouble.kernel_lines);
                    let posted = Posted { event, output }.bounded().ok()?;
                    let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
                    let Receipt { delivery, is_answered, is_kept } =
                        Intake { url: &url, source, namespace }.send(&posted).await;
                    if is_answered {
                        shared.tell(Event::Tunnel(tunnel, TunnelEvent::Heard)).await;
                    }
                    shared.tell(Event::AlarmKept(is_kept)).await;
                    Some(delivery)
                };
                self.initiator
                    .through_tunnel(stored.then(sending))
                    .map(Option::flatten)
                    .boxed_local()
            }
        };
        spawn_local(async move {
            let outcome = sending.await.unwrap_or(Delivery::Failed("the tunnel was lost".into()));
            shared.tell(Event::Delivered { to, id, outcome }).await;
        });
    }
}

/// Logs selected fields of an action. The whole action is never logged, because it may hold a key
/// or a service's environment.
fn log_action(action: &Action) {
    use tracing::debug;
    match action {
        Action::Start { service, is_ordered } => {
            debug!(service = %service.name, is_ordered, "starting")
        }
        Action::Stop(service) => debug!(%service, "stopping"),
        Action::KeepGuarded(service) => debug!(service = %service.name, "copying guarded files"),
        Action::Send { event, .. } => {
            debug!(alarm = %event.alarm, state = %event.state, id = event.id, "sending")
        }
        Action::TryLogin(tunnel) => debug!(attempt = tunnel.0, "trying the login"),
        Action::CheckIn(tunnel, _) => debug!(attempt = tunnel.0, "checking in"),
        Action::StoreSnapshot(update) => debug!(snapshot = %update.name, "storing an update"),
        Action::AskToJoin(tunnel, _) => debug!(attempt = tunnel.0, "asking to join"),
        Action::Tunnel(_)
        | Action::Beat(_)
        | Action::LoadJoinKey(_)
        | Action::StoreJoined(_)
        | Action::ListConnections(_)
        | Action::EndLoginsExcept(_)
        | Action::Change(_)
        | Action::CheckFallbacks
        | Action::KitTried(_)
        | Action::Record(_)
        | Action::DrillEnded(_)
        | Action::Exit => {}
    }
}
