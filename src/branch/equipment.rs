//! Takes stock of what a rescue needs: snapshots and a charon.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Daemon, Input};
use crate::alarm::Courier;
use crate::alarm::queue::ConsumerKey;
use crate::branch::policy::{Consumer, Equipment, Event};
use crate::config::Tunnel;
use crate::ipc::server::Reply;
use crate::ipsec::charon;
use crate::model::name::SnapshotName;
use crate::model::route::Step;
use crate::model::snapshot::Snapshot;
use crate::model::status::Mode;
use crate::model::time::Moment;
use crate::snapshot::{Shelf, Store};
use crate::store::off_loop;

/// In maintenance, something that is missing may be installed at any time.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

pub struct Found {
    shelf: Result<Shelf>,
    charon: Result<()>,
}

impl Found {
    pub fn look(state_dir: &Path, tunnel: &Tunnel) -> Self {
        Self { shelf: Store::new(state_dir).load(), charon: charon::find(tunnel).map(drop) }
    }
}

#[derive(Default)]
pub struct Stock {
    snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub couriers: BTreeMap<ConsumerKey, Rc<Courier>>,
    lacking: bool,
    in_maintenance: bool,
    pub deadline: Option<Moment>,
}

impl Daemon {
    pub(super) fn restock(&self, reply: Option<Reply>) {
        let shared = self.shared.clone();
        let (state_dir, tunnel) = (shared.dirs.state.clone(), self.config.tunnel.clone());
        tokio::task::spawn_local(async move {
            match off_loop(move || Ok(Found::look(&state_dir, &tunnel))).await {
                Ok(found) => shared.send(Input::Found(Box::new(found), reply)).await,
                Err(error) => tracing::warn!("cannot read the snapshots: {error:#}"),
            }
        });
    }

    pub(super) fn restock_if_due(&mut self) {
        let (now, in_maintenance) =
            (self.clock.now().at, self.supervisor.mode() == Mode::Maintenance);
        let entered = in_maintenance && !std::mem::replace(&mut self.stock.in_maintenance, true);
        if self.stock.deadline.take_if(|at| *at <= now).is_some() || entered {
            self.restock(None);
        }
        self.stock.in_maintenance = in_maintenance;
        let next = self.stock.deadline.unwrap_or(now + RECHECK_EVERY);
        self.stock.deadline = (in_maintenance && self.stock.lacking).then_some(next);
    }

    pub(super) fn equip(&mut self, found: Found) -> Event {
        // A disk that has gone bad does not take away a snapshot that was read before.
        let known = std::mem::take(&mut self.stock.snapshots);
        let (snapshots, problems) = match found.shelf {
            Err(error) => (known, vec![format!("{error:#}")]),
            Ok(Shelf { mut usable, damaged }) => {
                usable.extend(
                    known.into_iter().filter(|(name, _)| damaged.iter().any(|it| it.0 == *name)),
                );
                let describe = |(name, why)| format!("snapshot {name} is damaged: {why}");
                (usable, damaged.into_iter().map(describe).collect())
            }
        };
        let problems = Some(problems.join("; ")).filter(|text| !text.is_empty());
        let missing = match (snapshots.is_empty(), &problems, found.charon) {
            (true, None, _) => {
                Some(Step::Snapshot.blocked("no snapshot; run `vsup snapshot import FILE`"))
            }
            (true, Some(why), _) => {
                Some(Step::Snapshot.blocked(format!("no usable snapshot: {why}")))
            }
            (false, _, charon) => charon.err().map(|error| Step::Charon.blocked(error)),
        };
        let warnings =
            snapshots.iter().flat_map(|(_, snapshot)| crate::snapshot::warnings(snapshot));
        let warnings: Vec<_> =
            problems.filter(|_| !snapshots.is_empty()).into_iter().chain(warnings).collect();
        self.shared.warn("snapshots", Some(warnings.join("; ")).filter(|text| !text.is_empty()));
        self.rescue.learn_names(&snapshots);
        (self.stock.snapshots, self.stock.lacking) = (snapshots.clone(), missing.is_some());
        let hostname =
            nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        // New couriers each time, so that a reload also reads each `ca` again.
        let consumers = self.config.alarms.iter().map(|it| (ConsumerKey(it.key()), it));
        self.stock.couriers =
            consumers.clone().map(|(key, it)| (key, Rc::new(Courier::new(it.clone())))).collect();
        let consumers = consumers.map(|(key, it)| Consumer {
            key,
            label: it.label.clone(),
            forgetful: it.is_forgetful(),
        });
        Event::Equipped(Equipment { snapshots, missing, hostname, consumers: consumers.collect() })
    }
}
