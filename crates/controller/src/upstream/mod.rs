//! A hub's own tunnel to a main controller. The hub relays its branches' alarms through the tunnel,
//! and forwards engineers' logins from the main controller to its branches.

mod logins;

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use vsup_host::store::writer::Writer;
use vsup_model::alarm::AlarmEvent;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::input::InvalidFile;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::rounds::{Command, InitiatorReport, Tunnel};
use vsup_policy::upstream::{Action, Event, Upstream};
use vsup_rescue::alarm::Intake;
use vsup_rescue::ipsec::initiator;
use vsup_rescue::ipsec::initiator::{Initiator, Program};
use vsup_rescue::snapshot;
use vsup_rescue::wan::memory::MemoryFile;

use crate::config::{ControllerConfig, UPSTREAM};
use crate::courier::Courier;
use crate::decide;
use crate::logins::channel;
use crate::responder::Gateway;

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

/// Sets up the hub's tunnel to the main controller, and returns a future that runs the tunnel until
/// shutdown. Call this before the first `.await`, since the reaper of child processes can run from
/// then on.
pub fn start(gateway: Rc<Gateway>) -> Result<impl Future<Output = ()>> {
    // The hub's own branches still need the hub, so it runs on without a usable snapshot.
    let snapshot = read_snapshot(&gateway.config).unwrap_or_else(|error| {
        gateway.warnings.set(UPSTREAM, Some(format!("alarms are not relayed: {error:#}")));
        None
    });
    let dirs = &gateway.config.dirs;
    let mut policy = Upstream::default();
    let (reports, mut received) = mpsc::unbounded_channel();
    let program = Program {
        role: initiator::HUB,
        dirs: Dirs { run: dirs.run.join("upstream"), ..dirs.clone() },
        memory_file: MemoryFile::new(&dirs.state, None),
        settings: gateway.config.tunnel.clone().into(),
        programs: Rc::default(),
        reaper: gateway.reaper.clone(),
        output: gateway.output.clone(),
        warnings: gateway.warnings.clone().into(),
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
                () = gateway.stopped() => {}
                () = serve(&gateway, &initiator, policy, &mut received) => {}
            }
        }
        initiator.command(Command::Disconnect);
        while !matches!(received.recv().await, None | Some(InitiatorReport::Disconnected)) {}
    })
}

async fn serve(
    gateway: &Rc<Gateway>,
    initiator: &Initiator,
    mut policy: Upstream,
    reports: &mut mpsc::UnboundedReceiver<InitiatorReport>,
) {
    let intake = watch::Sender::new(None);
    let (relayed, mut outcomes) = mpsc::unbounded_channel();
    let ends = watch::Sender::new(None);
    let consumer = ConsumerKey(UPSTREAM.into());
    let courier =
        Courier::new(&gateway.link, &gateway.roster, consumer, "the main controller", true);
    // Relays one event to the main controller. If the tunnel is lost meanwhile, the event is sent
    // again as soon as the next tunnel is up, with no backoff.
    let relay = async |event: &AlarmEvent| loop {
        let current =
            intake.subscribe().wait_for(Option::is_some).await.map(|intake| intake.clone());
        let Ok(Some((url, source))) = current else { continue };
        let rescue = initiator.namespace();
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
                    Action::Resend(clears) => courier.resend(clears),
                }
            }
            intake.send_replace(policy.rounds.up().and_then(Tunnel::intake));
            if let Some(now) = policy.rounds.up().and_then(ends_of) {
                ends.send_if_modified(|known| known.replace(now.clone()) != Some(now));
            }
            let warning = |error| format!("no tunnel to the main controller: {error}");
            gateway.warnings.set(UPSTREAM, policy.rounds.error().map(warning));
            event = tokio::select! {
                biased;
                Some(event) = outcomes.recv() => event,
                report = timeout(wait, reports.recv()) => report.ok().flatten().map_or(Event::Tick, Event::Initiator),
            };
        }
    };
    let forwarding = courier.run(relay);
    tokio::join!(deciding, forwarding, logins::serve(gateway, initiator, ends.subscribe()));
}

fn ends_of(tunnel: &Tunnel) -> Option<logins::Ends> {
    let (intake, own) = tunnel.intake()?;
    let key = channel::key_of_hub(&tunnel.route.snapshot.credential);
    Some(logins::Ends { own, main: intake.address()?, key })
}
