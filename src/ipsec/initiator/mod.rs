//! The one driver of an outgoing tunnel, for a branch and for a hub. It runs one command at a time,
//! and a new command ends the one before.

mod attempt;
mod hold;
mod path;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::SIGTERM;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::charon::{self, Charon};
use super::connection::Watch;
use super::relay::Relay;
use super::rounds::{Access, AttemptId, Command, Report, TunnelEvent};
use super::sa::Sa;
use super::sockets::Sockets;
use super::swanctl::{Ends, REQID};
use super::xfrm;
use crate::config::Tunnel;
use crate::config::dirs::Dirs;
use crate::logging::output::Output;
use crate::logging::warnings::Warnings;
use crate::model::endpoint::Host;
use crate::model::route::{Route, Way};
use crate::model::snapshot::Controller;
use crate::net::namespace::Namespace;
use crate::process::helper::Helper;
use crate::process::{Identity, Reaper};
use crate::store::off_loop;
use crate::store::sealed::{Format, Sealed};
use crate::store::writer::Writer;
use crate::wan::dns::Resolver;
use crate::wan::rescue_namespace::RescueNamespace;
use crate::wan::{Network, Tables, Wans, monitor};

const FORMAT: Format = Format { kind: "tunnel", version: 1 };
/// What is not undone by then stays in the undo log, for the next command.
const TEAR_DOWN_TIMEOUT: Duration = Duration::from_secs(15);

/// Keeps two initiators apart, since a hub may run the supervisor too.
pub struct Role {
    /// The name of its charon's log.
    log: &'static str,
    reqid: u32,
    tables: Tables,
}

pub const BRANCH: Role = Role { log: "charon", reqid: REQID, tables: Tables::BRANCH };
pub const HUB: Role = Role { log: "upstream", reqid: REQID + 1, tables: Tables::HUB };

/// What an initiator uses of the program that runs it.
pub struct Program {
    pub role: Role,
    pub dirs: Dirs,
    pub settings: RefCell<Tunnel>,
    pub reaper: Reaper,
    pub output: Rc<Output>,
    pub warnings: Rc<Warnings>,
    pub writer: Writer,
    pub reports: mpsc::UnboundedSender<Report>,
}

/// What the next vsup adopts the tunnel from.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    charon: charon::Record,
    route: Route,
    access: Access,
    ends: Ends,
    /// With none, charon is in the box's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    relay: Option<RelayRecord>,
}

#[derive(Clone, Serialize, Deserialize)]
struct RelayRecord {
    process: Identity,
    way: Way,
}

/// What a rescue lacks where no namespace can be made.
pub fn without_namespace(error: &anyhow::Error) -> String {
    format!(
        "{error:#}, so there is no rescue login, and the box's own routes and firewall can \
 block the tunnel; give vsup CAP_SYS_ADMIN"
    )
}

pub struct Initiator {
    commands: watch::Sender<Command>,
    context: Rc<Context>,
}

struct Context {
    program: Program,
    network: Rc<Network>,
    wans: Wans,
    resolver: Resolver,
    record_file: Sealed,
    /// From the first attempt until [`Command::Disconnect`].
    namespace: RefCell<Option<Rc<RescueNamespace>>>,
    /// Of the present attempt or tunnel.
    record: RefCell<Option<Record>>,
    names_learnt: RefCell<Vec<String>>,
}

impl Initiator {
    /// Takes over the tunnel that an earlier vsup left, under the id that `adopt` gives it. Must
    /// come before the first yield, which lets the reaper run.
    pub fn start(program: Program, adopt: impl FnOnce(Route, Access) -> AttemptId) -> Result<Self> {
        let network =
            Network::open(&program.dirs.run, program.reaper.clone(), program.role.tables)?;
        let (for_monitor, for_wans) = (program.reports.clone(), program.reports.clone());
        monitor::start(network.clone(), move || _ = for_monitor.send(Report::NetworkGrew))?;
        let record_file = Sealed::for_this_boot(FORMAT, &program.dirs.run.join("tunnel"));
        let record = record_file.read::<Record>().ok().flatten();
        let charon =
            record.as_ref().and_then(|it| Charon::adopt(&program.reaper, it.charon.clone()));
        let record = record.filter(|_| charon.is_some());
        let adopted = record.clone().map(|it| (adopt(it.route.clone(), it.access), it));
        let namespace = charon
            .as_ref()
            .and_then(|it| Namespace::open(format!("/proc/{}/ns/net", it.child.pid())));
        let namespace = namespace
            .map(|it| RescueNamespace::adopt(network.clone(), it).map(Rc::new))
            .transpose()?;
        let relay = record
            .as_ref()
            .and_then(|it| Helper::adopt(&program.reaper, &it.relay.as_ref()?.process));
        let context = Rc::new(Context {
            namespace: namespace.into(),
            resolver: Resolver::open(&program.dirs.state, program.writer.clone()),
            wans: Wans::new(network.clone(), move |it| {
                _ = for_wans.send(Report::WanReady(it.clone()))
            }),
            program,
            network,
            record_file,
            record: record.into(),
            names_learnt: RefCell::default(),
        });
        let (commands, received) = watch::channel(Command::Disconnect);
        let driver = Driver {
            context: context.clone(),
            charon,
            relay,
            tries: HashMap::new(),
            kernel_refused: false,
        };
        spawn_local(driver.serve(adopted, received));
        Ok(Self { commands, context })
    }

    pub fn configure(&self, settings: Tunnel) {
        self.context.program.settings.replace(settings);
    }

    pub fn command(&self, command: Command) {
        self.commands.send_replace(command);
    }

    /// Runs `work`, which uses the present tunnel. `None` if that is given up first.
    pub fn through_tunnel<W: Future>(
        &self,
        work: W,
    ) -> impl Future<Output = Option<W::Output>> + use<W> {
        let mut commands = self.commands.subscribe();
        async move {
            tokio::select! {
                biased;
                _ = commands.changed() => None,
                outcome = work => Some(outcome),
            }
        }
    }

    /// Looks up each controller's name once, while there may still be a resolver to ask.
    pub fn learn_names<'a>(&self, controllers: impl Iterator<Item = &'a Controller>) {
        let mut learnt = self.context.names_learnt.borrow_mut();
        for controller in controllers {
            if let Host::Name(name) = &controller.address
                && !learnt.contains(name)
            {
                learnt.push(name.clone());
                let (context, name) = (self.context.clone(), name.clone());
                spawn_local(async move { context.resolver.resolve(&name, &[]).await });
            }
        }
    }

    pub fn charon(&self) -> Option<charon::Record> {
        Some(self.context.record.borrow().as_ref()?.charon.clone())
    }

    pub fn namespace(&self) -> Option<Rc<RescueNamespace>> {
        self.context.namespace()
    }

    pub fn way(&self) -> Option<Way> {
        Some(self.context.record.borrow().as_ref()?.relay.as_ref().map_or(Way::Box, |it| it.way))
    }

    pub fn sockets(&self, address: IpAddr) -> impl Future<Output = Sockets> + use<> {
        let context = self.context.clone();
        async move { context.sockets(address).await }
    }

    pub fn sa(&self) -> impl Future<Output = Option<Sa>> + use<> {
        let record = self.context.record.borrow().clone();
        async move {
            let Record { charon, ends, .. } = record?;
            let mut sa = Watch::open(&charon.socket).await.ok()?.tunnel().await.ok()??;
            // charon knows only the relay's address.
            for (shown, address) in [(&mut sa.local, ends.local), (&mut sa.remote, ends.remote)] {
                *shown = shown.replace(&super::relay::ADDRESS.to_string(), &address.to_string());
            }
            Some(sa)
        }
    }
}

impl Context {
    fn namespace(&self) -> Option<Rc<RescueNamespace>> {
        self.namespace.borrow().clone()
    }

    fn store(&self, record: Record) {
        if let Err(error) = self.record_file.write(&record) {
            tracing::warn!("this tunnel cannot be adopted: {error:#}");
        }
        self.record.replace(Some(record));
    }

    async fn sockets(&self, address: IpAddr) -> Sockets {
        let charon = self
            .record
            .borrow()
            .as_ref()
            .filter(|it| it.relay.is_some())
            .map(|it| it.charon.process.pid);
        off_loop(move || Ok(Sockets::at(address, charon))).await.unwrap_or_default()
    }

    fn report(&self, report: Report) {
        // Fails only once the program's loop has ended.
        let _ = self.program.reports.send(report);
    }
}

struct Driver {
    context: Rc<Context>,
    /// Each attempt gets a new one, so none inherits a fault, a key or a NAT mapping.
    charon: Option<Charon>,
    relay: Option<Helper<Relay>>,
    /// Failures in a row on each route, which picks among a name's addresses.
    tries: HashMap<String, usize>,
    /// The kernel passed the probe for ESP, but refused the keys that were then negotiated.
    kernel_refused: bool,
}

impl Driver {
    async fn serve(
        mut self,
        adopted: Option<(AttemptId, Record)>,
        mut commands: watch::Receiver<Command>,
    ) {
        let context = self.context.clone();
        let mut next = commands.clone();
        match adopted {
            Some((id, record)) => tokio::select! {
                biased;
                _ = next.changed() => {}
                error = Box::pin(self.adopt(id, &record)) => {
                    context.report(Report::Tunnel(id, TunnelEvent::Down(error)));
                }
            },
            None => self.tear_down(true).await,
        }
        while commands.changed().await.is_ok() {
            let command = commands.borrow_and_update().clone();
            next = commands.clone();
            self.tear_down(matches!(command, Command::Disconnect)).await;
            match command {
                Command::Connect { id, route, access } => tokio::select! {
                    biased;
                    _ = next.changed() => {}
                    error = Box::pin(self.attempt(id, &route, access)) => {
                        context.report(Report::Tunnel(id, TunnelEvent::Down(error)));
                    }
                },
                Command::Disconnect => context.report(Report::Disconnected),
                Command::Backoff => {}
            }
        }
    }

    /// Ends the charon, and removes what it or the attempt left in the kernel. With `wans`, it
    /// also undoes what was set up to serve all attempts.
    async fn tear_down(&mut self, wans: bool) {
        let context = &self.context;
        if let Some(mut charon) = self.charon.take() {
            charon.stop().await;
        }
        if let Some(mut relay) = self.relay.take() {
            relay.end(SIGTERM).await;
        }
        context.record.take();
        let _ = context.record_file.remove();
        self.kernel_refused &= !wans;
        let undoing = async {
            // A kernel with no IPsec tables refuses, and then holds nothing either.
            let (reqid, mut stale) = (context.program.role.reqid, Vec::new());
            match context.namespace() {
                // Its end takes all that is in it.
                Some(_) if wans => drop(context.namespace.take()),
                Some(rescue) => drop((
                    xfrm::remove(Some(&rescue.namespace), reqid..=reqid).await,
                    rescue.clear().await,
                )),
                None if context.wans.has_claimed_tables() => {
                    stale.extend(xfrm::remove(None, reqid..=reqid).await.unwrap_or_default())
                }
                None => {}
            }
            context.wans.unpin(stale).await;
            if wans {
                context.wans.release().await;
            }
        };
        if tokio::time::timeout(TEAR_DOWN_TIMEOUT, undoing).await.is_err() {
            tracing::warn!("cannot undo the changes to the network: the kernel does not answer");
        }
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Record>();
}
