//! The branch's one connection: brought up, and then watched.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use super::charon::Charon;
use super::diagnosis;
use super::sa::{self, Sa};
use super::settings::Section;
use super::swanctl::{CHILD, CONNECTION, Swanctl};
use super::vici::Vici;
use crate::model::route::{Blocker, Step};
use crate::model::snapshot::Credential;
use crate::sys::clock;

pub use diagnosis::{KERNEL_REFUSED, NO_ADDRESS};

const MAX_LOG_LINES: usize = 256;

/// Nothing here ends the attempt: before 5.9.11, terminating one can deadlock charon. The caller
/// ends the charon instead.
pub async fn initiate(
    charon: &mut Charon,
    swanctl: &Swanctl,
    credential: &Credential,
    deadline: Instant,
) -> Result<(), Blocker> {
    let loaded = async {
        let mut vici = charon.connect().await?;
        swanctl.load(&mut vici).await?;
        vici.subscribe("control-log").await.map(|()| vici)
    };
    let mut vici = loaded.await.map_err(|error| Step::Charon.blocked(error))?;

    let mut log = Vec::new();
    let note = |event: Section| {
        if log.len() < MAX_LOG_LINES {
            log.extend(event.text("msg").map(String::from));
        }
    };
    let request = Section::default().with("ike", CONNECTION).with("child", CHILD);
    let request = request.with("loglevel", "1");
    tokio::select! {
        biased;
        exit = charon.child.wait() => return Err(Step::Charon.blocked(format!("charon ended: {exit}"))),
        outcome = timeout_at(deadline, vici.streamed("initiate", &request, note)) => {
            if let Ok(Ok(_)) = outcome {
                return Ok(());
            }
        }
    }
    Err(diagnosis::of(&log, credential, clock::wall()))
}

/// Two sockets, so that an event never arrives in the middle of a listing.
pub struct Watch {
    events: Vici,
    queries: Vici,
}

impl Watch {
    pub async fn open(socket: &Path) -> Result<Self> {
        let (mut events, mut queries) =
            (Vici::connect(socket).await?, Vici::connect(socket).await?);
        events.subscribe("ike-updown").await?;
        events.subscribe("child-updown").await?;
        queries.subscribe("list-sa").await?;
        Ok(Self { events, queries })
    }

    /// Returns when charon reports a change. Safe to cancel.
    pub async fn changed(&mut self) -> Result<()> {
        self.events.event().await.map(drop)
    }

    pub async fn tunnel(&mut self) -> Result<Option<Sa>> {
        // In the middle of a rekeying, a sound tunnel can look incomplete for an instant.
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

/// Whether the negotiated subnets, which the controller may have narrowed, lead to `address`.
pub fn carries(sa: &Sa, address: IpAddr) -> bool {
    sa.subnets.iter().any(|selector| {
        let addresses = selector.split('[').next().unwrap_or_default();
        let range = addresses
            .split_once("..")
            .and_then(|(from, to)| Some(from.parse::<IpAddr>().ok()?..=to.parse().ok()?));
        range.is_some_and(|range| range.contains(&address))
            || addresses.parse::<ipnet::IpNet>().is_ok_and(|network| network.contains(&address))
    })
}
