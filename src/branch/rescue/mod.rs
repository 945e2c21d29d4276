//! The task that owns the tunnel and the network under it. It does one thing at a time, and the
//! policy's latest command ends the one before.

mod attempt;
mod path;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::Shared;
use crate::branch::policy::{Access, AttemptId, Event, Supervisor, TunnelEvent};
use crate::branch::protocol::TunnelReport;
use crate::config::Tunnel;
use crate::ipsec::charon::{self, Charon, EspIn};
use crate::ipsec::connection::Watch;
use crate::ipsec::swanctl::{Ends, REQID};
use crate::ipsec::xfrm;
use crate::model::endpoint::Host;
use crate::model::name::SnapshotName;
use crate::model::route::Route;
use crate::model::snapshot::Snapshot;
use crate::model::status::{TunnelState, TunnelStatus};
use crate::model::time::Moment;
use crate::store::off_loop;
use crate::store::sealed::{Format, Sealed};
use crate::wan::dns::Resolver;
use crate::wan::{Network, Wans, monitor};

const FORMAT: Format = Format { kind: "tunnel", version: 1 };

/// What the next vsup adopts the tunnel from.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    charon: charon::Record,
    route: Route,
    access: Access,
    ends: Ends,
}

#[derive(Clone)]
enum Command {
    /// Undo what an earlier vsup left behind.
    Tidy,
    Adopt(AttemptId, Box<Record>),
    Connect(AttemptId, Box<Route>, Access),
    Backoff,
    Disconnect,
}

pub struct Rescue {
    commands: watch::Sender<Command>,
    context: Rc<Context>,
}

struct Context {
    shared: Rc<Shared>,
    settings: RefCell<Tunnel>,
    network: Rc<Network>,
    wans: Wans,
    resolver: Resolver,
    record_file: Sealed,
    charon: RefCell<Option<charon::Record>>,
    /// What `esp: auto` has come to mean on this machine.
    auto_esp: Cell<Option<EspIn>>,
    names_learnt: RefCell<Vec<String>>,
}

impl Rescue {
    pub fn start(
        shared: Rc<Shared>,
        settings: Tunnel,
        supervisor: &mut Supervisor,
        now: Moment,
    ) -> Result<Self> {
        let network = Network::open(&shared.dirs.run, shared.reaper.clone())?;
        let (for_monitor, for_wans) = (shared.clone(), shared.clone());
        monitor::start(network.clone(), async move || for_monitor.tell(Event::NetworkGrew).await)?;
        let wans = Wans::new(network.clone(), move |wan| {
            let (shared, wan) = (for_wans.clone(), wan.clone());
            spawn_local(async move { shared.tell(Event::WanReady(wan)).await });
        });

        let record_file = Sealed::for_this_boot(FORMAT, &shared.dirs.run.join("tunnel"));
        let record = record_file.read::<Record>().ok().flatten();
        let charon =
            record.as_ref().and_then(|it| Charon::adopt(&shared.reaper, it.charon.clone()));
        let first = match record.filter(|_| charon.is_some()) {
            Some(record) => {
                let id = supervisor.adopt_tunnel(now, record.route.clone(), record.access);
                Command::Adopt(id, Box::new(record))
            }
            None => Command::Tidy,
        };
        let context = Rc::new(Context {
            resolver: Resolver::open(&shared.dirs.state, shared.writer.clone()),
            charon: RefCell::new(charon.as_ref().map(|charon| charon.record.clone())),
            shared,
            settings: settings.into(),
            network,
            wans,
            record_file,
            auto_esp: Cell::new(None),
            names_learnt: RefCell::default(),
        });
        let (commands, received) = watch::channel(first.clone());
        let driver = Driver { context: context.clone(), charon, tries: Default::default() };
        spawn_local(driver.serve(first, received));
        Ok(Self { commands, context })
    }

    pub fn configure(&self, settings: Tunnel) {
        self.context.settings.replace(settings);
    }

    pub fn connect(&self, id: AttemptId, route: Route, access: Access) {
        self.commands.send_replace(Command::Connect(id, Box::new(route), access));
    }

    pub fn rest(&self) {
        self.commands.send_replace(Command::Backoff);
    }

    pub fn disconnect(&self) {
        self.commands.send_replace(Command::Disconnect);
    }

    /// Completes when the present tunnel is given up.
    pub fn next_command(&self) -> impl Future<Output = ()> + use<> {
        let mut commands = self.commands.subscribe();
        async move { _ = commands.changed().await }
    }

    /// Looks up each controller's name once, while there may still be a resolver to ask.
    pub fn learn_names(&self, snapshots: &[(SnapshotName, Arc<Snapshot>)]) {
        let mut learnt = self.context.names_learnt.borrow_mut();
        for controller in snapshots.iter().flat_map(|(_, snapshot)| &snapshot.controllers) {
            if let Host::Name(name) = &controller.address
                && !learnt.contains(name)
            {
                learnt.push(name.clone());
                let (context, name) = (self.context.clone(), name.clone());
                spawn_local(async move { context.resolver.resolve(&name, &[]).await });
            }
        }
    }

    pub fn report(&self, status: TunnelStatus) -> impl Future<Output = TunnelReport> + use<> {
        let charon = self.context.charon.borrow().clone();
        async move {
            let mut sa = None;
            if let Some(charon) = charon.as_ref().filter(|_| status.state == TunnelState::Up)
                && let Ok(mut watch) = Watch::open(&charon.socket).await
            {
                sa = watch.tunnel().await.ok().flatten();
            }
            let (esp, charon_pid) = charon.map(|it| (it.esp, it.process.pid)).unzip();
            TunnelReport { status, esp, charon_pid, sa }
        }
    }
}

struct Driver {
    context: Rc<Context>,
    /// Each attempt gets a new one, so none inherits a fault, a key or a NAT mapping.
    charon: Option<Charon>,
    /// Failures in a row on each route, which picks among a name's addresses.
    tries: std::collections::HashMap<String, usize>,
}

impl Driver {
    async fn serve(mut self, mut command: Command, mut commands: watch::Receiver<Command>) {
        let context = self.context.clone();
        loop {
            if !matches!(command, Command::Adopt(..)) {
                self.tear_down().await;
            }
            if matches!(command, Command::Tidy | Command::Disconnect) {
                context.wans.release().await;
            }
            let attempting = async {
                let (id, error) = match &command {
                    Command::Adopt(id, record) => (id, Box::pin(self.adopt(*id, record)).await),
                    Command::Connect(id, route, access) => {
                        (id, Box::pin(self.attempt(*id, route, *access)).await)
                    }
                    Command::Disconnect => return context.shared.tell(Event::Disconnected).await,
                    Command::Tidy | Command::Backoff => return,
                };
                context.shared.tell(Event::Tunnel(*id, TunnelEvent::Down(error))).await;
            };
            let superseded = tokio::select! {
                biased;
                changed = commands.changed() => changed,
                () = attempting => commands.changed().await,
            };
            if superseded.is_err() {
                return;
            }
            command = commands.borrow_and_update().clone();
        }
    }

    /// Ends the charon, and removes what it or the attempt left in the kernel.
    async fn tear_down(&mut self) {
        let context = &self.context;
        if let Some(charon) = &mut self.charon {
            charon.stop().await;
        }
        self.charon = None;
        context.charon.take();
        if context.wans.has_claimed_tables() {
            // A kernel with no IPsec tables refuses, and then holds nothing either.
            let stale = off_loop(|| xfrm::remove(REQID)).await.unwrap_or_default();
            context.wans.unpin(stale).await;
        }
        let _ = context.record_file.remove();
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Record>();
}
