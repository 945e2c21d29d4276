//! A hub's own tunnel to a main controller. The hub relays its branches' alarms through the tunnel,
//! and forwards engineers' logins from the main controller to its branches.

mod logins;
mod snapshot;
mod verdicts;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use snapshot::read_snapshot;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::timeout;
use vsup_host::store::writer::Writer;
use vsup_model::alarm::AlarmEvent;
use vsup_model::check_in::CheckIn;
use vsup_model::config::dirs::Dirs;
use vsup_model::endpoint::HttpUrl;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::rounds::{Command, InitiatorReport, Tunnel};
use vsup_policy::upstream::{Action, Event, Upstream};
use vsup_rescue::alarm::Intake;
use vsup_rescue::ipsec::initiator;
use vsup_rescue::ipsec::initiator::{Initiator, Program};
use vsup_rescue::wan::memory::MemoryFile;

use crate::config::UPSTREAM;
use crate::courier::Courier;
use crate::logins::channel;
use crate::responder::Gateway;
use crate::{blocking, decide};

/// Sets up the hub's tunnel to the main controller, and returns a future that runs the tunnel until
/// shutdown. Call this before the first `.await`, since the reaper of child processes can run from
/// then on.
pub fn start(gateway: Rc<Gateway>) -> Result<impl Future<Output = ()>> {
    // The hub's own branches still need the hub, so it runs on without a usable snapshot.
    let written = read_snapshot(&gateway.config).unwrap_or_else(|error| {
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
        if let Some(written) = written {
            let snapshot = snapshot::with_offers(&gateway.config, written.clone());
            initiator.learn([&snapshot].into_iter());
            policy.rounds.set_ports(Default::default(), initiator.ports());
            policy.configure(name, Arc::new(snapshot), snapshot::own_networks(&gateway.config));
            tokio::select! {
                () = gateway.stopped() => {}
                () = serve(&gateway, &initiator, policy, &written, &mut received) => {}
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
    written: &Snapshot,
    reports: &mut mpsc::UnboundedReceiver<InitiatorReport>,
) {
    let intake = watch::Sender::new(None);
    let (tell, mut outcomes) = mpsc::unbounded_channel();
    let ends = watch::Sender::new(None);
    let checked_in = watch::Sender::new(None);
    let consumer = ConsumerKey(UPSTREAM.into());
    let courier =
        Courier::new(&gateway.link, &gateway.roster, consumer, "the main controller", true);
    let tunnel = Tunnels { initiator, intake: &intake };
    let relay = async |event: &AlarmEvent| {
        let outcome = tunnel.post(async |intake| intake.relay(event).await).await;
        let _ = tell.send(Event::Relayed(Box::new(event.clone()), outcome.clone()));
        outcome
    };
    let check_in = |id, check_in: Box<CheckIn>, (url, source)| {
        let rescue = initiator.namespace();
        let tell = tell.clone();
        let asking = initiator.through_tunnel(async move {
            let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
            Intake { url: &url, source, namespace }.check_in(&check_in).await
        });
        spawn_local(async move {
            let answer = asking.await.context("the tunnel was lost").flatten();
            tell.send(Event::CheckedIn(id, answer.map_err(|error| format!("{error:#}"))))
        });
    };
    let store = |offered: Arc<Snapshot>| {
        let written = written.clone();
        let config = gateway.config.clone();
        let tell = tell.clone();
        initiator.learn([&*offered].into_iter());
        spawn_local(async move {
            let stored =
                blocking(move || snapshot::store(&config, written, Arc::unwrap_or_clone(offered)))
                    .await;
            tell.send(Event::Stored(stored.map_err(|error| format!("{error:#}"))))
        });
    };
    let deciding = async {
        let mut event = Event::Tick;
        loop {
            policy.is_healthy = gateway.takes_tunnels.get();
            if let Event::CheckedIn(_, Ok(_)) = event {
                checked_in.send_replace(policy.interval());
            }
            let ((), actions, wait) = decide(|cx| policy.handle(cx, event));
            for action in actions {
                match action {
                    Action::Tunnel(command) => initiator.command(command),
                    Action::Record(entry) => tracing::info!("upstream: {}", entry.text),
                    Action::Resend(clears) => courier.resend(clears),
                    Action::Beat(order) => initiator.beat(*order),
                    Action::CheckIn(id, report) => {
                        if let Some(intake) = policy.rounds.up().and_then(Tunnel::intake) {
                            check_in(id, report, intake);
                        }
                    }
                    Action::Store(snapshot) => store(snapshot),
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
    let reporting = verdicts::report(gateway, &tunnel, checked_in.subscribe());
    tokio::join!(
        deciding,
        forwarding,
        reporting,
        logins::serve(gateway, initiator, ends.subscribe())
    );
}

/// The hub's tunnels, one after another.
struct Tunnels<'a> {
    initiator: &'a Initiator,
    /// The intake at the end of the present tunnel, and the hub's address in it.
    intake: &'a watch::Sender<Option<(HttpUrl, IpAddr)>>,
}

impl Tunnels<'_> {
    /// Runs `post` through the tunnel. If that is lost meanwhile, runs it again as soon as the next
    /// is up, with no backoff.
    async fn post<T>(&self, post: impl AsyncFn(Intake) -> T) -> T {
        loop {
            let mut changes = self.intake.subscribe();
            let current = changes.wait_for(Option::is_some).await.map(|intake| intake.clone());
            let Ok(Some((url, source))) = current else { continue };
            let rescue = self.initiator.namespace();
            let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
            let posting = post(Intake { url: &url, source, namespace });
            if let Some(outcome) = self.initiator.through_tunnel(posting).await {
                return outcome;
            }
        }
    }
}

fn ends_of(tunnel: &Tunnel) -> Option<logins::Ends> {
    let (intake, own) = tunnel.intake()?;
    let key = channel::key_of_hub(&tunnel.route.snapshot.credential);
    Some(logins::Ends { own, main: intake.address()?, key })
}
