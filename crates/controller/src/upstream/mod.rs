//! A hub's own tunnel to a main controller. It relays alarms, and lets an engineer jump through.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use vsup_host::store::writer::Writer;
use vsup_model::alarm::AlarmEvent;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::input::InvalidFile;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;
use vsup_policy::rounds::{Command, InitiatorReport, Tunnel};
use vsup_policy::upstream::{Action, Event, Upstream};
use vsup_rescue::alarm::Intake;
use vsup_rescue::ipsec::initiator;
use vsup_rescue::ipsec::initiator::{Initiator, Program};
use vsup_rescue::login::jump;
use vsup_rescue::wan::memory::MemoryFile;
use vsup_rescue::{login, snapshot};

use super::alarm_intake::UPSTREAM;
use super::{Shared, decide};
use crate::config::ControllerConfig;

pub fn read_snapshot(config: &ControllerConfig) -> Result<Option<Snapshot>> {
    let Some(path) = &config.upstream else { return Ok(None) };
    let mut snapshot = snapshot::read_yaml(path)?;
    let invalid = |problem| InvalidFile::new(path, None, problem);
    let clashes = |subnet: ipnet::IpNet| {
        subnet.contains(&config.management_address)
            || subnet.contains(&config.pool)
            || config.pool.contains(&subnet)
    };
    let first_subnets = snapshot.controllers.iter().take(1).flat_map(|first| &first.subnets);
    if first_subnets.map(|subnet| subnet.0).any(clashes) {
        bail!(invalid("its subnets overlap this hub's management addresses; give the hub its own"));
    }
    snapshot.controllers.retain(|controller| {
        controller.alarm_url.is_some() && !controller.subnets.iter().any(|subnet| clashes(subnet.0))
    });
    if snapshot.controllers.is_empty() {
        bail!(invalid("its controller has no alarm_url"));
    }
    Ok(Some(snapshot))
}

/// Call this before the first yield, which lets the reaper run. The future ends at shutdown.
pub fn start(shared: Rc<Shared>) -> Result<impl Future<Output = ()>> {
    // The hub's own branches still need the hub, so it runs on without a usable snapshot.
    let snapshot = read_snapshot(&shared.config).unwrap_or_else(|error| {
        shared.warnings.set(UPSTREAM, Some(format!("alarms are not relayed: {error:#}")));
        None
    });
    let dirs = &shared.config.dirs;
    let mut policy = Upstream::default();
    let (reports, mut received) = mpsc::unbounded_channel();
    let program = Program {
        role: initiator::HUB,
        dirs: Dirs { run: dirs.run.join("upstream"), ..dirs.clone() },
        memory_file: MemoryFile::new(&dirs.state, None),
        settings: shared.config.tunnel.clone().into(),
        reaper: shared.reaper.clone(),
        output: shared.output.clone(),
        warnings: shared.warnings.clone(),
        writer: Writer::start("state-writer")?,
        reports,
    };
    let initiator = Initiator::start(program, |route, access| {
        decide::<Action, _>(|cx| policy.rounds.adopt(cx.now, route, access)).0
    })?;
    let name: SnapshotName = SnapshotName::POSTSTAGING.parse().map_err(anyhow::Error::msg)?;
    Ok(async move {
        if let Some(snapshot) = snapshot {
            initiator.learn([&snapshot].into_iter());
            policy.rounds.set_ports(Default::default(), initiator.ports());
            policy.rounds.set_snapshots(Default::default(), &[(name, Arc::new(snapshot))]);
            tokio::select! {
                () = shared.stopped() => {}
                () = serve(&shared, &initiator, policy, &mut received) => {}
            }
        }
        initiator.command(Command::Disconnect);
        while !matches!(received.recv().await, None | Some(InitiatorReport::Disconnected)) {}
    })
}

async fn serve(
    shared: &Rc<Shared>,
    initiator: &Initiator,
    mut policy: Upstream,
    reports: &mut mpsc::UnboundedReceiver<InitiatorReport>,
) {
    let intake = watch::Sender::new(None);
    let (relayed, mut outcomes) = mpsc::unbounded_channel();
    let needs_jump = watch::Sender::new(None);
    let open_jump = |own| needs_jump.send_if_modified(|at| at.replace(own) != Some(own));
    // After a restart, there may be no event to relay.
    let has_logins = shared.alarms.table().branches().values().any(|record| record.login.is_some());
    // An event whose tunnel is lost goes through the next one, with no backoff between.
    let relay = async |event: &AlarmEvent| loop {
        let current =
            intake.subscribe().wait_for(Option::is_some).await.map(|intake| intake.clone());
        let Ok(Some((url, source))) = current else { continue };
        let rescue = initiator.namespace();
        if event.login.is_some() {
            open_jump(source);
        }
        let intake = Intake {
            url: &url,
            source,
            namespace: rescue.as_ref().map(|rescue| &rescue.namespace),
        };
        if let Some(outcome) = initiator.through_tunnel(intake.relay(event)).await {
            let _ = relayed.send(Event::Relayed(Box::new(event.clone()), outcome.clone()));
            return outcome;
        }
    };
    let deciding = async {
        let mut event = Event::Tick;
        loop {
            let ((), actions, wait) = decide(|cx| policy.handle(cx, event));
            for action in actions {
                match action {
                    Action::Tunnel(command) => initiator.command(command),
                    Action::Record(entry) => tracing::info!("upstream: {}", entry.text),
                    Action::Resend(clears) => shared.alarms.resend(UPSTREAM, clears),
                }
            }
            intake.send_replace(policy.rounds.up().and_then(Tunnel::intake));
            if let Some(tunnel) = policy.rounds.up().filter(|_| has_logins) {
                open_jump(tunnel.address);
            }
            let warning = |error| format!("no tunnel to the main controller: {error}");
            shared.warnings.set(UPSTREAM, policy.rounds.error().map(warning));
            event = tokio::select! {
                biased;
                Some(event) = outcomes.recv() => event,
                report = timeout(wait, reports.recv()) => report.ok().flatten().map_or(Event::Tick, Event::Initiator),
            };
        }
    };
    let forwarding = shared.alarms.forward(UPSTREAM, "the main controller", Some(&|_| true), relay);
    tokio::join!(deciding, forwarding, offer_jump(shared, initiator, needs_jump.subscribe()));
}

/// Listens at the hub's own management IP, once a branch has reported a rescue login.
async fn offer_jump(
    shared: &Rc<Shared>,
    initiator: &Initiator,
    mut address: watch::Receiver<Option<IpAddr>>,
) {
    let known = shared.clone();
    let login_at = move |address| {
        let branches = known.branches.borrow();
        let branch =
            branches.with_address(address).filter(|branch| branches.is_connected(branch))?;
        let port = known.alarms.table().branches().get(&*branch.name)?.login.as_ref()?.port;
        Some(SocketAddr::new(address, port.get()))
    };
    loop {
        let own = address.borrow_and_update().map(|ip| SocketAddr::new(ip, jump::PORT));
        let serving = async {
            let Some(own) = own else { return std::future::pending().await };
            let rescue = initiator.namespace().context("there is no rescue namespace")?;
            let listener = login::listen(&rescue, own).await?;
            shared.warnings.set("jump", None);
            let login_at = login_at.clone();
            jump::serve(listener, async move |caller: &mut jump::Caller| {
                login_at(jump::read_line(caller).await?.parse()?).context("no such login")
            })
            .await
        };
        tokio::select! {
            _ = address.changed() => {}
            Err(error) = serving => {
                shared.warnings.set("jump", Some(format!("no login through this hub: {error:#}")));
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}
