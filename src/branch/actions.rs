//! Carries out the policy's actions. Each returns at once, and reports back as an event.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::spawn_local;

use super::{Daemon, runner};
use crate::alarm;
use crate::branch::policy::alarms::Destination;
use crate::branch::policy::{Action, Event, ServiceEvent};
use crate::ipsec::rounds::Tunnel;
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
            Action::Tunnel(command) => self.initiator.command(command),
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
        let (shared, id) = (self.shared.clone(), event.id.clone());
        let stored = self.shared.writer.clone();
        let stored = async move { stored.settled(STORE_TIMEOUT).await };
        let sending = match &to {
            Destination::Consumer(key) => {
                let notifier = self.checked.notifiers.get(key).cloned();
                stored.then(async move |()| Some(notifier?.deliver(&event).await)).boxed_local()
            }
            Destination::Controller(_) => {
                let intake = self.supervisor.tunnel().and_then(Tunnel::intake);
                let sending = async move { Some(alarm::to_controller(&intake?, &event).await) };
                self.initiator
                    .through_tunnel(stored.then(|()| sending))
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
