//! Records DNS answers, ports and paths while the network works, for use in a later rescue.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use vsup_host::store::off_loop;
use vsup_model::endpoint::{Host, HttpUrl};
use vsup_model::route::{Ports, Route, Winner};
use vsup_model::snapshot::Snapshot;
use vsup_model::wan::Wan;
use vsup_policy::rounds::InitiatorReport;

use super::{Context, Initiator};
use crate::ipsec::carrier::{Candidate, Transport};
use crate::wan::memory::{Memory, Reached, Survey};
use crate::wan::{Uplink, dns, host_routes};

/// How long to wait after a network change before listing the Ethernet ports again. Changes come in
/// bursts, and one listing then covers the whole burst.
const GATHER: Duration = Duration::from_millis(100);

impl Initiator {
    /// Resolves each host name in the snapshots once, while DNS may still work, and records the
    /// Ethernet ports and alarm intakes that the snapshots name.
    pub fn learn<'a>(&self, snapshots: impl Iterator<Item = &'a Snapshot>) {
        let mut learnt = self.context.names_learnt.borrow_mut();
        let mut ports = Vec::new();
        let mut intakes = Vec::new();
        for Snapshot { controllers, wans, .. } in snapshots {
            let urls = controllers.iter().filter_map(|controller| controller.alarm_url.as_ref());
            intakes.extend(urls.filter_map(HttpUrl::socket));
            ports.extend(wans.iter().map(|wan| wan.interface.clone()));
            let proxies = wans.iter().filter_map(|wan| Some(&wan.proxy.as_ref()?.address.host));
            for host in controllers.iter().map(|controller| &controller.address).chain(proxies) {
                if let Host::Name(name) = host
                    && !learnt.contains(name)
                {
                    learnt.push(name.clone());
                    let context = self.context.clone();
                    let name = name.clone();
                    spawn_local(async move {
                        context
                            .resolver
                            .resolve(&name, &[], dns::REPLY_TIMEOUT, &Rc::default())
                            .await
                    });
                }
            }
        }
        self.context.known_intakes.replace(intakes);
        self.context.named_ports.send_replace(ports);
    }

    /// Returns what is remembered about the box's Ethernet ports and WANs, without asking the
    /// kernel. The current state arrives later, in an [`InitiatorReport::Ports`].
    pub fn ports(&self) -> Ports {
        self.context.memory.borrow().ports(&Survey::default())
    }
}

impl Context {
    /// Watches the box's Ethernet ports for ever, and sends a report to the program's event loop
    /// whenever they, or what is remembered about them, change.
    pub(super) async fn follow_ports(self: Rc<Self>) {
        let mut changes = self.network.changes();
        let mut named = self.named_ports.subscribe();
        let mut reported = None;
        loop {
            if let Ok(now) = self.network.survey().await {
                let names = now.links.iter().map(|link| (link.index, now.wan_name(link)));
                self.wan_names.replace(names.collect());
                self.update_memory(|memory| memory.learn_ports(&named.borrow(), &now));
                let ports = self.memory.borrow().ports(&now);
                if reported.as_ref() != Some(&ports) {
                    reported = Some(ports.clone());
                    self.report(InitiatorReport::Ports(ports.into()));
                }
            }
            tokio::select! {
                _ = changes.changed() => tokio::time::sleep(GATHER).await,
                _ = named.changed() => {}
            }
        }
    }

    /// Remembers the path of a tunnel that has come up. `uplink` is `None` if the tunnel is on the
    /// host's routes.
    pub(super) async fn remember(
        self: Rc<Self>,
        route: Route,
        used: Candidate,
        uplink: Option<Uplink>,
        is_quiet: bool,
        is_turn: bool,
    ) {
        // A standby WAN's turn is no reason to prefer it, or to write to flash.
        let last = self.memory.borrow().winner.clone().and_then(|winner| winner.wan);
        if is_turn
            && last.zip(route.wan.as_ref()).is_some_and(|(last, wan)| !last.is_on_port_of(wan))
        {
            return;
        }
        let now = self.network.survey().await.unwrap_or_default();
        let mut uplink = uplink.or_else(|| host_routes::uplink_under(&used.path, &now));
        if let Some(uplink) = &mut uplink
            && uplink.dns.is_empty()
        {
            uplink.dns = off_loop(|| Ok(host_routes::name_servers())).await.unwrap_or_default();
        }
        let controller = route.controller.key();
        let address = used.path.remote;
        self.update_memory(|memory| {
            let port = match used.transport {
                Transport::Udp(port) => Some(port),
                Transport::Tls { .. } => None,
            };
            if used.transport.proxy().is_none() {
                memory.controllers.insert(controller.clone(), Reached { address, port });
            }
            // Only the snapshot can bring a dialled WAN up, and its lease ends with each call.
            if let Some(uplink) = &uplink
                && !route.wan.as_ref().is_some_and(Wan::is_dialled)
            {
                memory.learn_wan(
                    uplink,
                    used.transport.proxy().map(|proxy| &proxy.address),
                    &now,
                    is_quiet,
                );
            }
            // Make this controller and WAN the preferred ones, unless this is a check-in
            // (`is_quiet`) with another controller. Check-ins call every controller in turn, so
            // their success must not change which controller is preferred.
            if !is_quiet
                || memory.winner.as_ref().is_none_or(|winner| winner.controller == controller)
            {
                memory.winner = Some(Winner {
                    controller,
                    wan: route.wan.map(|wan| Wan { commands: None, ..wan.masked() }),
                });
            }
        });
        self.named_ports.send_modify(|_| {});
    }

    fn update_memory(&self, change: impl FnOnce(&mut Memory)) {
        let mut memory = self.memory.borrow().clone();
        change(&mut memory);
        let before = self.memory.replace(memory.clone());
        if memory != before {
            let file = self.program.memory_file.clone();
            self.program.writer.submit("paths", move || file.write(&memory));
        }
    }
}
