//! A hub's own tunnel to the main controller. It relays alarms, and lets an engineer jump through.

use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use super::Shared;
use super::alarm_intake::UPSTREAM;
use crate::alarm;
use crate::alarm::queue::ConsumerKey;
use crate::config::controller::ControllerConfig;
use crate::ipsec::charon::{self, Charon, ConfigDir, EspIn, Profile};
use crate::ipsec::connection::{self, Watch};
use crate::ipsec::swanctl::{Ends, Secrets, Swanctl};
use crate::ipsec::xfrm;
use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::backoff;
use crate::model::endpoint::{HostPort, HttpUrl};
use crate::model::snapshot::{Controller, Snapshot};
use crate::process::Launch;
use crate::store::off_loop;
use crate::store::sealed::{Format, Sealed};
use crate::wan::netlink::Table;
use crate::{net, snapshot, wan};

const FORMAT: Format = Format { kind: "uplink", version: 1 };
const TABLE: Table = Table { id: 8474, priority: 212 };
/// Apart from a branch's, since a hub may run the supervisor too.
const REQID: u32 = 0x7673_7571;
/// A tunnel that brings nothing in for this long, while alarms wait, is rebuilt.
const DEAF_AFTER: Duration = Duration::from_secs(180);

pub struct Upstream {
    snapshot: Snapshot,
    controller: Controller,
    intake: HttpUrl,
}

pub fn read_snapshot(config: &ControllerConfig) -> Result<Option<Upstream>> {
    let Some(path) = &config.upstream else { return Ok(None) };
    let snapshot = snapshot::read_yaml(path)?;
    let invalid = |problem| crate::config::input::InvalidFile::new(path, None, problem);
    let controller =
        snapshot.controllers.first().cloned().ok_or_else(|| invalid("it lists no controller"))?;
    let intake =
        controller.alarm_url.clone().ok_or_else(|| invalid("its controller has no alarm_url"))?;
    let clashes = |subnet: ipnet::IpNet| {
        subnet.contains(&config.management_address)
            || subnet.contains(&config.pool)
            || config.pool.contains(&subnet)
    };
    if controller.subnets.iter().any(|subnet| clashes(subnet.0)) {
        bail!(invalid("its subnets overlap this hub's management addresses; give the hub its own"));
    }
    Ok(Some(Upstream { snapshot, controller, intake }))
}

/// Must come before the first yield, which lets the reaper run. The task ends at shutdown.
pub fn start(shared: &Rc<Shared>) -> JoinHandle<()> {
    // The hub's own branches still need it, so it runs on without.
    let upstream = read_snapshot(&shared.config).unwrap_or_else(|error| {
        shared.warnings.set(UPSTREAM, Some(format!("alarms are not relayed: {error:#}")));
        None
    });
    let record = Sealed::for_this_boot(FORMAT, &shared.config.dirs.run.join("upstream.charon"));
    let charon = record.read().ok().flatten().and_then(|it| Charon::adopt(&shared.reaper, it));
    let mut uplink =
        Uplink { shared: shared.clone(), record, charon, address: watch::channel(None).0 };
    let shared = shared.clone();
    spawn_local(async move {
        if let Some(upstream) = upstream {
            let tunnel = uplink.address.subscribe();
            let relay =
                async |event: &AlarmEvent| relay(&upstream.intake, tunnel.clone(), event).await;
            tokio::select! {
                () = shared.stopped() => {}
                () = uplink.keep_up(&upstream) => {}
                () = shared.alarms.forward(UPSTREAM, "the main controller", true, relay) => {}
            }
        }
        uplink.tear_down().await;
    })
}

async fn relay(
    intake: &HttpUrl,
    mut tunnel: watch::Receiver<Option<IpAddr>>,
    event: &AlarmEvent,
) -> Delivery {
    let Some(address) = tunnel.wait_for(Option::is_some).await.ok().and_then(|address| *address)
    else {
        return Delivery::Failed("there is no tunnel".into());
    };
    alarm::relay(intake, address, event).await
}

struct Uplink {
    shared: Rc<Shared>,
    record: Sealed,
    charon: Option<Charon>,
    /// The hub's management IP, while the tunnel is up.
    address: watch::Sender<Option<IpAddr>>,
}

impl Uplink {
    async fn keep_up(&mut self, upstream: &Upstream) {
        let (mut failures, mut rng) = (0, fastrand::Rng::new());
        loop {
            let began = Instant::now();
            let Err(error) = self.connect_and_hold(upstream).await;
            self.shared
                .warnings
                .set(UPSTREAM, Some(format!("no tunnel to the main controller: {error:#}")));
            self.tear_down().await;
            failures = if began.elapsed() > Duration::from_secs(60) { 0 } else { failures + 1 };
            sleep(backoff::wait(
                Duration::from_millis(250),
                failures,
                Duration::from_secs(60),
                &mut rng,
            ))
            .await;
        }
    }

    async fn connect_and_hold(&mut self, upstream: &Upstream) -> Result<Infallible> {
        let mut launch = Launch::default();
        launch.output = self.shared.output.for_helper("upstream");
        if self.charon.is_none() {
            self.tear_down().await;
            self.connect(upstream, launch).await?;
        }
        let mut watch =
            Watch::open(&self.charon.as_ref().context("no charon")?.record.socket).await?;
        let (mut heard, mut bytes_in) = (Instant::now(), 0);
        loop {
            let sa = watch.tunnel().await?.context("it was closed")?;
            let address = sa.virtual_ip;
            if self.address.send_replace(Some(address)).is_none() {
                self.shared.warnings.set(UPSTREAM, None);
                tracing::info!("tunnel up to the main controller, as {address}");
            }
            let is_idle =
                self.shared.alarms.table().undelivered(&ConsumerKey(UPSTREAM.into())) == 0;
            if std::mem::replace(&mut bytes_in, sa.bytes_in) < sa.bytes_in || is_idle {
                heard = Instant::now();
            }
            anyhow::ensure!(heard.elapsed() < DEAF_AFTER, "nothing gets through it");
            if let Ok(changed) =
                tokio::time::timeout(Duration::from_secs(10), watch.changed()).await
            {
                changed?;
            }
        }
    }

    async fn connect(
        &mut self,
        Upstream { snapshot, controller, .. }: &Upstream,
        launch: Launch,
    ) -> Result<()> {
        let config = &self.shared.config;
        let target = HostPort { host: controller.address.clone(), port: 0 };
        let remote = fastrand::choice(net::addresses(&target).await?).context("no address")?.ip();
        let ends = Some(Ends { local: wan::source_for(remote)?, remote });
        let swanctl = Swanctl::with_reqid(snapshot, controller, ends, Secrets::Shown, REQID)?;
        let profile = Profile {
            ports: (0, 0),
            routing_table: TABLE.id,
            routing_priority: TABLE.priority,
            installs_routes: true,
            threads: 16,
            more_plugins: &[],
            log_level: 1,
            extra: Default::default(),
        };
        let home = ConfigDir::prepare(
            &config.dirs.run.join("upstream"),
            &profile,
            EspIn::choose(config.tunnel.esp).await,
        )?;
        let charon = self.charon.insert(Charon::spawn(
            &self.shared.reaper,
            launch,
            &charon::find(&config.tunnel)?,
            &home,
        )?);
        let _ = self.record.write(&charon.record);
        let deadline = Instant::now() + Duration::from_secs(10);
        connection::initiate(charon, &swanctl, &snapshot.credential, deadline)
            .await
            .map_err(|it| anyhow!(it.cause))
    }

    async fn tear_down(&mut self) {
        let held = self.address.send_replace(None);
        if let Some(charon) = &mut self.charon {
            charon.stop().await;
        }
        self.charon = None;
        let netlink = &self.shared.netlink;
        let cleaned = async {
            let stale = off_loop(|| xfrm::remove(REQID)).await.unwrap_or_default();
            for address in stale.into_iter().chain(held) {
                netlink.delete_host_address(&netlink.loopback().await?, address).await?;
            }
            netlink.flush(&[TABLE]).await.and(self.record.remove())
        };
        cleaned.await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<charon::Record>();
}
