//! Answers the requests that commands such as `vsup status` send over the control socket.

use vsup_host::ipc::Refusal;
use vsup_host::ipc::server::{Caller, Reply};
use vsup_host::logging::logs;
use vsup_model::journal::{Entry, Kind};
use vsup_model::name::ServiceName;
use vsup_model::status::Status;
use vsup_model::time::brief;
use vsup_policy::branch::{Action, ChangeOrder, Order};

use super::{Daemon, runner};
use crate::branch::protocol::{Request, TunnelReport};

impl Daemon {
    pub(super) fn answer(&mut self, request: Request, caller: Caller, reply: Reply) {
        if let Some(command) = as_typed(&request) {
            let text = format!("uid {} (pid {}) ran: {command}", caller.uid, caller.pid);
            self.perform(Action::Record(Entry::new(self.clock.now().wall, Kind::Operator, text)));
        }
        match request {
            Request::Status => reply.send(Ok(self.status())),
            Request::Tunnel => {
                tracing::info!("uid {} (pid {}) ran: tunnel", caller.uid, caller.pid);
                let status = self.status().tunnel;
                let charon = self.initiator.charon();
                let esp = charon.as_ref().map(|charon| charon.esp);
                let charon_pid = charon.map(|charon| charon.process.pid);
                let sa = self.initiator.sa();
                tokio::task::spawn_local(async move {
                    let sa = if status.management_ip.is_some() { sa.await } else { None };
                    reply.send(Ok(TunnelReport { status, esp, charon_pid, sa }));
                });
            }
            Request::Reload => self.reload(Some(reply)),
            Request::ReloadService(name) => self.reload_service(&name, reply),
            Request::Upgrade => self.check_upgrade(reply),
            Request::ReadSnapshots => self.check_prerequisites(Some(reply)),
            Request::ReadBootSettings => {
                self.keeper.start_over();
                self.check_prerequisites(Some(reply));
            }
            Request::Order(order) => self.order(order, reply),
        }
    }

    /// Replies to the pending start and stop requests whose service has finished changing state.
    pub(super) fn answer_settled(&mut self) {
        let supervisor = &self.supervisor;
        let is_settled =
            |(name, reply): &mut (_, Reply)| !supervisor.is_changing(name) || reply.is_abandoned();
        let settled: Vec<_> = self.awaiting_service.extract_if(.., is_settled).collect();
        for (name, reply) in settled {
            reply.send(Ok(self.status().services.into_iter().find(|service| service.name == name)));
        }
    }

    fn reload_service(&self, name: &ServiceName, reply: Reply) {
        let shared = self.shared.clone();
        let running = self.supervisor.running(name);
        tokio::task::spawn_local(async move {
            let reloaded = async {
                let (service, main) = running?;
                runner::reload(&shared, &service, main).await.map_err(|error| format!("{error:#}"))
            };
            reply.send(reloaded.await.map_err(Refusal::Failed));
        });
    }

    fn order(&mut self, order: Order, reply: Reply) {
        let (accepted, actions) = self.supervisor.order(self.clock.now(), order.clone());
        match (accepted, order) {
            (Err(why), _) => reply.send(Err::<(), _>(Refusal::Failed(why))),
            (Ok(()), Order::Start(name) | Order::Stop(name) | Order::Restart(name)) => {
                self.awaiting_service.push((name, reply));
            }
            (Ok(()), Order::Change(_)) => {
                self.awaiting_change.retain(|reply| !reply.is_abandoned());
                self.awaiting_change.push(reply);
            }
            (Ok(()), Order::Drill) => {
                self.awaiting_drill.retain(|reply| !reply.is_abandoned());
                self.awaiting_drill.push(reply);
            }
            (
                Ok(()),
                Order::Enter
                | Order::Leave { .. }
                | Order::Hold(_)
                | Order::Release
                | Order::CheckIn,
            ) => {
                // Store the state before replying, so that an order that the operator saw succeed,
                // such as `vsup maintenance hold`, survives a power cut.
                self.state_store.keep(&self.supervisor, &self.clock);
                let writer = self.shared.writer.clone();
                let status = self.status();
                tokio::task::spawn_local(async move {
                    writer.settled(super::FLUSH_TIMEOUT).await;
                    reply.send(Ok(status));
                });
            }
        }
        self.perform_all(actions);
    }

    fn status(&self) -> Status {
        let mut status = self.supervisor.status(self.clock.now());
        self.initiator.describe(&mut status.tunnel);
        self.mask_status_texts(&mut status.services);
        if self.logs.has_dropped_lines() {
            for service in &mut status.services {
                let log = logs::service_log(&self.shared.dirs.log, &service.name);
                service.dropped_lines = self.logs.dropped_lines(&log);
            }
        }
        status.warnings.extend(self.shared.warnings.all());
        status.warnings.extend(self.state_store.problems());
        status.warnings.extend(self.logs.problem());
        status.warnings.extend(self.clock.warning());
        status
    }
}

/// Describes a request as the command that an operator typed. `None` for a read-only request.
fn as_typed(request: &Request) -> Option<String> {
    Some(match request {
        Request::Status | Request::Tunnel | Request::Order(Order::CheckIn) => return None,
        Request::ReadBootSettings => "boot enable, or disable".into(),
        Request::Reload => "reload".into(),
        Request::ReloadService(name) => format!("reload {name}"),
        Request::Upgrade => "upgrade".into(),
        Request::ReadSnapshots => "a fresh read of the snapshots".into(),
        Request::Order(Order::Start(name)) => format!("start {name}"),
        Request::Order(Order::Stop(name)) => format!("stop {name}"),
        Request::Order(Order::Restart(name)) => format!("restart {name}"),
        Request::Order(Order::Enter) => "maintenance enter".into(),
        Request::Order(Order::Leave { force: false }) => "maintenance leave".into(),
        Request::Order(Order::Leave { force: true }) => "maintenance leave --force".into(),
        Request::Order(Order::Hold(duration)) => format!("maintenance hold {}", brief(*duration)),
        Request::Order(Order::Release) => "maintenance release".into(),
        Request::Order(Order::Drill) => "drill".into(),
        Request::Order(Order::Change(ChangeOrder::Begin(_))) => "change begin".into(),
        Request::Order(Order::Change(ChangeOrder::Confirm)) => "change confirm".into(),
        Request::Order(Order::Change(ChangeOrder::Undo)) => "change undo".into(),
    })
}
