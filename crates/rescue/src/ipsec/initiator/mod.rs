//! The initiator, which opens and maintains the outgoing tunnel of a branch or a hub. It runs one
//! command at a time, and a new command ends the previous one.

mod attempt;
mod beat;
mod driver;
mod fallback;
mod gauges;
mod hold;
mod intake_guard;
mod learning;
mod nat64;
mod parts;
mod path;
mod path_watch;
mod race;
mod setbacks;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use anyhow::Result;
use driver::Driver;
use path_watch::PathVerdict;
use serde::{Deserialize, Serialize};
use setbacks::Setbacks;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::Instant;
use vsup_host::logging::output::Output;
use vsup_host::logging::warnings::Warnings;
use vsup_host::process::helper::Helper;
use vsup_host::process::{Identity, Reaper};
use vsup_host::store::off_loop;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_model::config::Tunnel;
use vsup_model::config::dirs::Dirs;
use vsup_model::name::InterfaceName;
use vsup_model::route::{Carrier, Route, Way};
use vsup_model::status::TunnelStatus;
use vsup_policy::rounds::{Access, AttemptId, Command, InitiatorReport};

use super::carrier::{Candidate, IKE_PORT, Transport};
use super::charon::Charon;
use super::connection::Watch;
use super::sa::Sa;
use super::sockets::Sockets;
use super::swanctl::{Ends, REQID};
use super::{charon, revocation};
use crate::kit::Programs;
use crate::net::namespace::Namespace;
use crate::net::tunnel_end::{BRANCH_MARK, HUB_MARK};
use crate::wan::dns::Resolver;
use crate::wan::gauge::Gauge;
use crate::wan::memory::{Memory, MemoryFile};
use crate::wan::rescue_namespace::RescueNamespace;
use crate::wan::{Network, Tables, Wans, monitor};

const FORMAT: Format = Format { kind: "tunnel", version: 1 };

/// The identifiers that keep a branch's initiator apart from a hub's, since one host may run both.
pub struct Role {
    /// The name of the log that receives the output of this initiator's charon.
    log: &'static str,
    reqid: u32,
    /// The socket mark bit that allows a connection to the alarm intake when there is no rescue
    /// namespace.
    mark: u32,
    tables: Tables,
}

pub const BRANCH: Role =
    Role { log: "charon", reqid: REQID, mark: BRANCH_MARK, tables: Tables::BRANCH };
pub const HUB: Role =
    Role { log: "upstream", reqid: REQID + 1, mark: HUB_MARK, tables: Tables::HUB };

/// The settings and shared facilities that the running program (a branch's supervisor or a hub)
/// gives its initiator.
pub struct Program {
    pub role: Role,
    pub dirs: Dirs,
    pub memory_file: MemoryFile,
    pub settings: RefCell<Tunnel>,
    pub programs: Rc<Programs>,
    pub reaper: Reaper,
    pub output: Rc<Output>,
    pub warnings: Rc<Warnings>,
    pub writer: Writer,
    pub reports: mpsc::UnboundedSender<InitiatorReport>,
}

/// The stored record from which a restarted vsup adopts the tunnel.
#[derive(Clone, Serialize, Deserialize)]
struct TunnelRecord {
    charon: charon::CharonRecord,
    route: Route,
    access: Access,
    ends: Ends,
    /// The relay process that forwards charon's packets out of the rescue namespace. `None` means
    /// that there is no relay, because charon runs in the box's own network namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    relay: Option<RelayRecord>,
    /// The path and transport in use. `None` in a stored record means UDP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    candidate: Option<Candidate>,
}

impl TunnelRecord {
    fn transport(&self) -> &Transport {
        self.candidate.as_ref().map_or(&Transport::Udp(IKE_PORT), |candidate| &candidate.transport)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct RelayRecord {
    process: Identity,
    way: Way,
}

/// Builds the warning for when the rescue namespace cannot be created. It gives `error`, and the
/// features that are lost as a result.
pub fn without_namespace(error: &anyhow::Error) -> String {
    format!(
        "{error:#}, so there is no rescue login, and the box's own routes and firewall can \
         block the tunnel, which cannot use TLS, and whose bytes are not counted; give vsup CAP_SYS_ADMIN"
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
    revocation_lists: revocation::Lists,
    record_file: Sealed,
    /// The rescue namespace, which lasts from the first attempt until [`Command::Disconnect`].
    namespace: RefCell<Option<Rc<RescueNamespace>>>,
    /// The details of the current attempt or tunnel, which are also stored so that a restarted vsup
    /// can take the tunnel over.
    record: RefCell<Option<TunnelRecord>>,
    names_learnt: RefCell<Vec<String>>,
    /// The Ethernet ports that the snapshots name. Receivers are also woken when `memory` changes.
    named_ports: watch::Sender<Vec<InterfaceName>>,
    memory: RefCell<Memory>,
    setbacks: RefCell<Setbacks>,
    /// The addresses of the controllers' alarm intakes (each `alarm_url`), from all snapshots.
    known_intakes: RefCell<Vec<SocketAddr>>,
    verdict: watch::Sender<PathVerdict>,
    /// Wakes its receivers when an attempt switches to another path.
    detours: watch::Sender<()>,
    /// The present attempt's traffic on each WAN, by the WAN's name.
    gauges: RefCell<BTreeMap<String, Rc<Gauge>>>,
    /// The name of the WAN on each link, by the link's index.
    wan_names: RefCell<BTreeMap<u32, String>>,
    /// When TCP last showed that the tunnel carries packets both ways.
    last_heard: Cell<Option<Instant>>,
    /// Wakes the watcher of the path when a connection through the tunnel is new or stuck.
    doubt: Notify,
    beat_memory: RefCell<beat::Memory>,
}

impl Initiator {
    /// Starts the initiator. If an earlier vsup left a tunnel running, takes it over, and calls
    /// `adopt` to get an attempt id for it. Call this before the first `.await`: from then on the
    /// reaper can run, and would discard the exit status of a process that is not yet adopted.
    pub fn start(program: Program, adopt: impl FnOnce(Route, Access) -> AttemptId) -> Result<Self> {
        let network = Network::open(
            &program.dirs.run,
            program.reaper.clone(),
            program.programs.clone(),
            program.role.tables,
        )?;
        let for_monitor = program.reports.clone();
        let for_wans = program.reports.clone();
        monitor::start(network.clone(), move || {
            _ = for_monitor.send(InitiatorReport::NetworkGrew)
        })?;
        let record_file = Sealed::for_this_boot(FORMAT, &program.dirs.run.join("tunnel"));
        let record = record_file.read::<TunnelRecord>().ok().flatten();
        let charon = record
            .as_ref()
            .and_then(|record| Charon::adopt(&program.reaper, record.charon.clone()));
        let record = if charon.is_some() { record } else { None };
        let adopted =
            record.clone().map(|record| (adopt(record.route.clone(), record.access), record));
        let namespace = charon
            .as_ref()
            .and_then(|charon| Namespace::open(format!("/proc/{}/ns/net", charon.child.pid())));
        let namespace = namespace
            .map(|namespace| RescueNamespace::adopt(network.clone(), namespace).map(Rc::new))
            .transpose()?;
        let relay = record
            .as_ref()
            .and_then(|record| Helper::adopt(&program.reaper, &record.relay.as_ref()?.process));
        let context = Rc::new(Context {
            namespace: namespace.into(),
            resolver: Resolver::open(&program.dirs.state, program.writer.clone()),
            revocation_lists: revocation::Lists::open(&program.dirs.state, program.writer.clone()),
            wans: Wans::new(network.clone(), move || _ = for_wans.send(InitiatorReport::WanReady)),
            memory: program.memory_file.read().into(),
            program,
            network,
            record_file,
            record: record.into(),
            names_learnt: RefCell::default(),
            named_ports: Default::default(),
            setbacks: RefCell::default(),
            known_intakes: RefCell::default(),
            verdict: Default::default(),
            detours: Default::default(),
            gauges: RefCell::default(),
            wan_names: RefCell::default(),
            last_heard: Cell::new(None),
            doubt: Notify::new(),
            beat_memory: RefCell::default(),
        });
        spawn_local(context.clone().follow_ports());
        spawn_local(context.clone().report_raised_links());
        let (commands, received) = watch::channel(Command::Disconnect);
        let driver = Driver {
            context: context.clone(),
            charon,
            relay,
            last_up: None,
            kernel_refused: false,
            failed_handshakes: 0,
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

    /// Runs `work`, which uses the current tunnel. Yields `None` if a new command arrives, or the
    /// tunnel moves to another path, before `work` finishes.
    pub fn through_tunnel<W: Future>(
        &self,
        work: W,
    ) -> impl Future<Output = Option<W::Output>> + use<W> {
        let mut commands = self.commands.subscribe();
        let mut detours = self.context.detours.subscribe();
        async move {
            tokio::select! {
                biased;
                _ = commands.changed() => None,
                _ = detours.changed() => None,
                outcome = work => Some(outcome),
            }
        }
    }

    pub fn charon(&self) -> Option<charon::CharonRecord> {
        Some(self.context.record.borrow().as_ref()?.charon.clone())
    }

    pub fn namespace(&self) -> Option<Rc<RescueNamespace>> {
        self.context.namespace()
    }

    /// If the tunnel is up, adds its carrier (UDP or TLS), its local address and its proxy to
    /// `status`.
    pub fn describe(&self, status: &mut TunnelStatus) {
        let record = self.context.record.borrow();
        let Some(record) = record.as_ref() else { return };
        if status.management_ip.is_none() {
            return;
        }
        status.carrier = self.carrier();
        status.address = Some(record.ends.local);
        status.proxy = record.transport().proxy().map(|proxy| proxy.address.clone());
    }

    pub fn carrier(&self) -> Option<Carrier> {
        let record = self.context.record.borrow();
        let record = record.as_ref()?;
        let way = record.relay.as_ref().map_or(Way::Box, |relay| relay.way);
        Some(record.transport().shown(way))
    }

    pub fn raised_links(&self) -> Vec<String> {
        self.context.network.raised_links()
    }

    pub fn sockets(&self, address: IpAddr) -> impl Future<Output = Sockets> + use<> {
        let context = self.context.clone();
        async move { context.sockets(address).await }
    }

    pub fn sa(&self) -> impl Future<Output = Option<Sa>> + use<> {
        let record = self.context.record.borrow().clone();
        async move {
            let record = record?;
            let TunnelRecord { charon, ends, .. } = &record;
            let mut sa = Watch::open(&charon.socket).await.ok()?.tunnel().await.ok()??;
            // Show the real addresses, since charon sees only those of the local relay.
            for (shown, address) in [(&mut sa.local, ends.local), (&mut sa.remote, ends.remote)] {
                *shown = shown.replace(&super::relay::ADDRESS.to_string(), &address.to_string());
            }
            if let Transport::Tls { controller, .. } = record.transport() {
                sa.remote = format!("{} port {}", controller.host, controller.port);
            }
            Some(sa)
        }
    }
}

impl Context {
    fn namespace(&self) -> Option<Rc<RescueNamespace>> {
        self.namespace.borrow().clone()
    }

    fn store(&self, record: TunnelRecord) {
        if let Err(error) = self.record_file.write(&record) {
            tracing::warn!("this tunnel cannot be adopted: {error:#}");
        }
        self.record.replace(Some(record));
    }

    async fn sockets(&self, address: IpAddr) -> Sockets {
        // charon is in the rescue namespace only if it has a relay.
        let pid_in_namespace = match &*self.record.borrow() {
            Some(record) if record.relay.is_some() => Some(record.charon.process.pid),
            Some(_) | None => None,
        };
        off_loop(move || Ok(Sockets::at(address, pid_in_namespace))).await.unwrap_or_default()
    }

    async fn report_raised_links(self: Rc<Self>) {
        loop {
            self.report(InitiatorReport::LinksRaised(self.network.next_raised_links().await));
        }
    }

    fn report(&self, report: InitiatorReport) {
        // Ignore an error: sending fails only once the program's event loop has ended.
        let _ = self.program.reports.send(report);
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, TunnelRecord);
}
