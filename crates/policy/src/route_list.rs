//! The ordered list of routes (a controller and a WAN) over which a tunnel may be tried.

use std::sync::Arc;
use std::time::Duration;

use vsup_model::name::SnapshotName;
use vsup_model::route::{Ports, Route};
use vsup_model::snapshot::{Controller, Snapshot};
use vsup_model::wan::Wan;

pub type Snapshots = [(SnapshotName, Arc<Snapshot>)];

/// Where a route's WAN settings come from, ordered from most to least reliable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Snapshot,
    Remembered,
    LeaseOfBox,
    OldLease,
    AnyPort,
}

impl Origin {
    /// How long more reliable routes are tried without success before a route of this origin is set
    /// up. A metered WAN comes after all others.
    pub fn delay(self, route: &Route) -> Duration {
        Duration::from_secs(match self {
            _ if route.is_metered() => 7,
            Self::Snapshot => 0,
            Self::Remembered | Self::LeaseOfBox => 2,
            Self::OldLease | Self::AnyPort => 6,
        })
    }
}

#[derive(Debug, Default)]
pub struct RouteList {
    pub over_wans: Vec<(Origin, Route)>,
    pub over_host_routes: Vec<(Origin, Route)>,
}

impl RouteList {
    pub fn new(snapshots: &Snapshots, ports: &Ports) -> Self {
        let mut list = Self::default();
        for (name, snapshot) in snapshots {
            let wans = wans_of(snapshot, ports);
            for controller in &snapshot.controllers {
                let route = |wan: &Option<Wan>| Route {
                    name: name.clone(),
                    snapshot: snapshot.clone(),
                    controller: controller.clone(),
                    wan: wan.clone(),
                };
                list.over_wans.extend(wans.iter().map(|(origin, wan)| (*origin, route(wan))));
                list.over_host_routes.push((Origin::Snapshot, route(&None)));
            }
        }
        // Try the controller and WAN of the last tunnel (the winner) first, but only among routes
        // whose WAN settings have the same origin, so that a guessed WAN never precedes a
        // snapshot's WAN. If several snapshots name that controller, move up only the routes of the
        // first, so that the snapshots' keys are still tried in their usual order.
        let winner = ports.winner.as_ref();
        let is_winner = |controller: &Controller| {
            winner.is_some_and(|winner| winner.controller == controller.key())
        };
        let winning_snapshot =
            snapshots.iter().find(|(_, snapshot)| snapshot.controllers.iter().any(is_winner));
        let leads_to_winner = |route: &Route| {
            is_winner(&route.controller)
                && winning_snapshot.is_some_and(|(name, _)| *name == route.name)
        };
        list.over_wans.sort_by_key(|(origin, route)| {
            let has_winning_controller = leads_to_winner(route);
            let is_winning_route = has_winning_controller
                && winner.is_some_and(|winner| match (&winner.wan, &route.wan) {
                    (Some(won), Some(wan)) => won.is_set_up_like(wan),
                    (won, wan) => won == wan,
                });
            (route.is_metered(), *origin, !has_winning_controller, !is_winning_route)
        });
        list.over_host_routes.sort_by_key(|(_, route)| !leads_to_winner(route));
        list
    }

    pub fn origin(&self, route: &Route) -> Option<Origin> {
        self.all().find(|(_, listed)| listed == route).map(|(origin, _)| *origin)
    }

    pub fn all(&self) -> impl Iterator<Item = &(Origin, Route)> {
        self.over_wans.iter().chain(&self.over_host_routes)
    }
}

/// Whether the route's WAN has the settings of the route's own snapshot.
pub fn is_as_written(route: &Route, ports: &Ports) -> bool {
    let written = (Origin::Snapshot, route.wan.clone());
    route.wan.is_none() || wans_of(&route.snapshot, ports).contains(&written)
}

fn wans_of(snapshot: &Snapshot, ports: &Ports) -> Vec<(Origin, Option<Wan>)> {
    let renamed = snapshot.wans.iter().filter_map(|wan| {
        Some(Wan { interface: ports.renamed.get(&wan.interface)?.clone(), ..wan.clone() })
    });
    let mut wans: Vec<_> =
        snapshot.wans.iter().map(|wan| (Origin::Snapshot, Some(wan.clone()))).collect();
    if snapshot.wans.is_empty() {
        wans.push((Origin::Snapshot, None));
    }
    for (origin, more) in [
        (Origin::Snapshot, renamed.collect()),
        (Origin::Remembered, ports.remembered.clone()),
        (Origin::LeaseOfBox, ports.leased.clone()),
        (Origin::OldLease, ports.old_leases.clone()),
        (Origin::AnyPort, ports.ethernet.iter().cloned().map(Wan::dhcp_on).collect()),
    ] {
        for wan in more {
            let listed = Vec::from_iter(wans.iter().flat_map(|(_, listed)| listed));
            if !listed.iter().any(|listed| listed.is_set_up_like(&wan)) {
                let wan = completed(wan, &listed);
                wans.push((origin, Some(wan)));
            }
        }
    }
    wans
}

/// Gives a WAN what vsup does not remember: its port's budget and its proxy's password.
fn completed(wan: Wan, listed: &[&Wan]) -> Wan {
    let on_its_port = listed.iter().find(|listed| listed.is_on_port_of(&wan));
    let metered = wan.metered.or(on_its_port.and_then(|listed| listed.metered));
    let proxy = wan.proxy.map(|own| {
        let mut proxies = listed.iter().flat_map(|listed| &listed.proxy);
        let known = proxies.find(|proxy| own.account.is_none() && proxy.address == own.address);
        known.cloned().unwrap_or(own)
    });
    Wan { metered, proxy, ..wan }
}
