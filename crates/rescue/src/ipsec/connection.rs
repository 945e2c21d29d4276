//! Has charon bring up the outgoing tunnel, and then watches that tunnel.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use tokio::sync::watch;
use tokio::time::Instant;
use vsup_host::sys::clock;
use vsup_model::route::{Step, StepError};
use vsup_model::snapshot::Credential;

use super::charon::Charon;
use super::sa::Sa;
use super::settings::Section;
use super::swanctl::{CHILD, CONNECTION, Swanctl};
use super::vici::Vici;
use super::{diagnosis, sa};
use crate::wan::gauge::Gauge;

const MAX_LOG_LINES: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    #[default]
    Starting,
    Sent,
    Answered,
}

/// Loads the connection into charon and brings the tunnel up. On failure, this does not ask charon
/// to terminate the handshake, since that can deadlock a charon older than 5.9.11. The caller must
/// end the charon process instead.
pub async fn initiate(
    charon: &mut Charon,
    swanctl: &Swanctl,
    credential: &Credential,
    out_of_time: impl Future<Output = ()>,
    progress: &watch::Sender<Progress>,
    gauge: &Gauge,
) -> Result<(), StepError> {
    let loaded = async {
        let mut vici = charon.connect().await?;
        swanctl.load(&mut vici).await?;
        vici.subscribe("control-log").await.map(|()| vici)
    };
    let mut vici = loaded.await.map_err(|error| Step::Charon.failed(error))?;

    let mut log = Vec::new();
    let asked = Instant::now();
    let note = |event: Section| {
        let line = event.text("msg").unwrap_or_default();
        if line.starts_with(diagnosis::RECEIVED) {
            if progress.send_replace(Progress::Answered) != Progress::Answered {
                gauge.answered(asked);
            }
        } else if line.starts_with("sending packet") && *progress.borrow() == Progress::Starting {
            progress.send_replace(Progress::Sent);
        }
        if log.len() < MAX_LOG_LINES {
            log.push(line.to_owned());
        }
    };
    let request = Section::default().with("ike", CONNECTION).with("child", CHILD);
    let request = request.with("loglevel", "1");
    tokio::select! {
        biased;
        exit = charon.child.wait() => return Err(Step::Charon.failed(format!("charon ended: {exit}"))),
        outcome = vici.streamed("initiate", &request, note) => {
            if outcome.is_ok() {
                return Ok(());
            }
        }
        () = out_of_time => {}
    }
    Err(diagnosis::of(&log, credential, clock::wall()))
}

/// Watches charon's tunnel. Events and queries each have a socket, so that an event never arrives
/// in the middle of a listing.
pub struct Watch {
    events: Vici,
    queries: Vici,
}

impl Watch {
    pub async fn open(socket: &Path) -> Result<Self> {
        let mut events = Vici::connect(socket).await?;
        let mut queries = Vici::connect(socket).await?;
        events.subscribe("ike-updown").await?;
        events.subscribe("child-updown").await?;
        queries.subscribe("list-sa").await?;
        Ok(Self { events, queries })
    }

    /// Waits until charon reports that an IKE SA or a child SA has come up or gone down. Safe to
    /// cancel.
    pub async fn changed(&mut self) -> Result<()> {
        self.events.event().await.map(drop)
    }

    pub async fn tunnel(&mut self) -> Result<Option<Sa>> {
        // Look up to three times, since a healthy tunnel can appear incomplete for an instant
        // during a rekeying.
        for pause in [0, 50, 200] {
            if pause > 0 {
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
            let listed = sa::list(&mut self.queries).await?;
            if let Some(sa) = listed.iter().find_map(|(_, ike)| Sa::if_up(ike)) {
                return Ok(Some(sa));
            }
        }
        Ok(None)
    }
}

/// Whether `address` lies in one of the tunnel's negotiated subnets, which the controller may have
/// narrowed from those requested.
pub fn carries(sa: &Sa, address: IpAddr) -> bool {
    networks(sa).iter().any(|network| network.contains(&address))
}

/// The negotiated subnets, without their ports, and with each range split into networks.
pub fn networks(sa: &Sa) -> Vec<IpNet> {
    sa.subnets.iter().flat_map(|selector| networks_of(selector).unwrap_or_default()).collect()
}

fn networks_of(selector: &str) -> Option<Vec<IpNet>> {
    let addresses = selector.split('[').next()?;
    let Some((from, to)) = addresses.split_once("..") else {
        return Some(vec![addresses.parse().ok()?]);
    };
    let subnets: IpSubnets = match (from.parse().ok()?, to.parse().ok()?) {
        (IpAddr::V4(from), IpAddr::V4(to)) => Ipv4Subnets::new(from, to, 0).into(),
        (IpAddr::V6(from), IpAddr::V6(to)) => Ipv6Subnets::new(from, to, 0).into(),
        _ => return None,
    };
    Some(subnets.collect())
}

#[test]
fn selectors_become_the_networks_that_cover_just_them() {
    let networks = |selector| format!("{:?}", networks_of(selector).unwrap());
    assert_eq!(networks("10.255.0.0/24[tcp/ssh]"), "[10.255.0.0/24]");
    assert_eq!(networks("10.255.0.1..10.255.0.3"), "[10.255.0.1/32, 10.255.0.2/31]");
    assert_eq!(networks("2001:db8::2..2001:db8::4[udp]"), "[2001:db8::2/127, 2001:db8::4/128]");
}
