//! Carries out the policy's actions. Each returns at once, and reports back as an event.

use std::time::Duration;

use tokio::task::spawn_local;

use super::{Daemon, runner};
use crate::alarm;
use crate::branch::policy::alarms::Destination;
use crate::branch::policy::{Action, Event, ServiceEvent};
use crate::ipsec::rounds::Command;
use crate::ipsec::sockets;
use crate::model::alarm::{AlarmEvent, Delivery};
use crate::store::off_loop;
use crate::sys::proc;

/// How long an alarm waits for the disk. A failed write does not hold it up at all.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);

impl Daemon {
    pub(super) fn perform(&mut self, action: Action) {
        let shared = self.shared.clone();
        match action {
            Action::Start(service) => {
                self.runners.insert(service.name.clone(), runner::start(shared, service, None));
            }
            Action::Stop(name) => drop(self.runners.remove(&name)),
            Action::KeepGuarded(service) => {
                drop(spawn_local(runner::keep_guarded(shared, service)))
            }
            Action::Tunnel(Command::Connect { id, route, access }) => {
                self.rescue.connect(id, *route, access)
            }
            Action::Tunnel(Command::Backoff) => self.rescue.rest(),
            Action::Tunnel(Command::Disconnect) => self.rescue.disconnect(),
            Action::Send { to, event } => self.send(to, *event),
            Action::CountConnections(address) => {
                spawn_local(async move {
                    let open = off_loop(move || Ok(sockets::inbound_to(address))).await;
                    shared.tell(Event::Connections(open.unwrap_or_default())).await;
                });
            }
            Action::Record(entry) => shared.output.record(entry),
            Action::DrillEnded(report) => {
                self.awaiting_drill.drain(..).for_each(|reply| reply.send(Ok(&report)));
            }
            Action::Exit => self.over = true,
        }
    }

    /// A service may notice that its need has died before vsup does.
    pub(super) fn with_need_state(&self, mut event: Event) -> Event {
        if let Event::Service(name, ServiceEvent::Failed { need_was_down, .. }) = &mut event {
            let dying = |pid| proc::stat(pid).is_none_or(|stat| stat.exiting);
            *need_was_down = self.supervisor.needed_pids(name).into_iter().any(dying);
        }
        event
    }

    fn send(&self, to: Destination, event: AlarmEvent) {
        let shared = self.shared.clone();
        let intake = self
            .supervisor
            .tunnel()
            .and_then(|(route, address)| Some((route.controller.alarm_url.clone()?, address)));
        let notifier = match &to {
            Destination::Consumer(key) => self.checked.notifiers.get(key).cloned(),
            Destination::Controller(_) => None,
        };
        let tunnel_ended = self.rescue.next_command();
        spawn_local(async move {
            shared.writer.settled(STORE_TIMEOUT).await;
            let lost = || Delivery::Failed("the tunnel was lost".into());
            let outcome = match (&to, intake, notifier) {
                (_, _, Some(notifier)) => notifier.deliver(&event).await,
                (Destination::Controller(_), Some((url, address)), None) => tokio::select! {
                    biased;
                    () = tunnel_ended => lost(),
                    outcome = alarm::to_controller(&url, address, &event) => outcome,
                },
                (Destination::Controller(_) | Destination::Consumer(_), _, None) => lost(),
            };
            shared.tell(Event::Delivered { to, id: event.id, outcome }).await;
        });
    }
}
