//! Tracks which per-branch connections are loaded in charon.
//!
//! Each loaded connection slows every handshake a little, and the cost of the connections that
//! match the caller's address grows with the square of their number. To keep charon responsive when
//! many branches call, each connection is tied to the address that its branch called from, and the
//! number of loaded connections is limited.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use vsup_model::time::Moment;

/// The most connections loaded for one source address. This many add about a millisecond to a
/// handshake from that address.
pub const FOR_ONE_ORIGIN: usize = 128;
const IN_ALL: usize = 2048;
/// How long a connection stays loaded for a branch whose handshake failed for lack of it. The
/// branch calls again within one or two passes through its list of routes.
const AWAITED: Duration = Duration::from_secs(70);
/// How long a newly loaded connection cannot be displaced by another caller's. This is the length
/// of one attempt by a branch.
const RESERVED: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Anywhere,
    Only(IpAddr),
}

/// The per-branch connections that are loaded in charon, by connection name.
#[derive(Default)]
pub struct LoadedConnections(BTreeMap<String, Loaded>);

struct Loaded {
    origin: Origin,
    /// When the branch was turned away because this connection was not loaded. `None` once the
    /// branch has had its tunnel.
    called_at: Option<Moment>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Grant {
    pub origin: Origin,
    /// The connection to unload, to make room for the granted connection.
    pub displaced: Option<String>,
}

impl LoadedConnections {
    /// Decides to load a connection for a branch whose handshake has just failed for lack of one.
    /// Returns `None` if a matching connection was already granted, or if there is no room for
    /// another. In both cases the branch will call again.
    pub fn grant(&mut self, name: &str, from: IpAddr, now: Moment) -> Option<Grant> {
        let origin = match self.0.get_mut(name) {
            Some(loaded) if [Origin::Anywhere, Origin::Only(from)].contains(&loaded.origin) => {
                loaded.called_at = Some(now);
                return None;
            }
            // The branch has called again from a different address, as happens behind some NATs.
            // Accept it from any address.
            Some(Loaded { called_at: Some(_), .. }) => Origin::Anywhere,
            Some(_) | None => Origin::Only(from),
        };
        let others = self.0.iter().filter(|(other, _)| *other != name);
        let crowded =
            others.clone().filter(|(_, loaded)| loaded.origin == origin).count() >= FOR_ONE_ORIGIN;
        let mut displaced = None;
        if crowded || others.clone().count() >= IN_ALL {
            let rivals = others.filter(|(_, loaded)| !crowded || loaded.origin == origin);
            let (oldest, loaded) = rivals.min_by_key(|(_, loaded)| loaded.called_at)?;
            if loaded.called_at.is_some_and(|at| now < at + RESERVED) {
                return None;
            }
            displaced = Some(oldest.clone());
        }
        if let Some(oldest) = &displaced {
            self.0.remove(oldest);
        }
        self.0.insert(name.to_owned(), Loaded { origin, called_at: Some(now) });
        Some(Grant { origin, displaced })
    }

    /// Grants a branch a lasting connection that accepts any source address, for a fleet small
    /// enough to have all its connections loaded. Returns whether charon has yet to load it.
    pub fn grant_for_good(&mut self, name: &str) -> bool {
        let loaded = Loaded { origin: Origin::Anywhere, called_at: None };
        self.0
            .insert(name.to_owned(), loaded)
            .is_none_or(|earlier| earlier.origin != Origin::Anywhere)
    }

    /// Notes that the branch has its tunnel. The connection may then be unloaded, since an
    /// established tunnel does not need it.
    pub fn taken(&mut self, name: &str) {
        if let Some(loaded) = self.0.get_mut(name) {
            loaded.called_at = None;
        }
    }

    /// Forgets the connection, and returns whether it was loaded.
    pub fn remove(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    /// Removes the connections whose branches are not expected to call, and returns their names.
    pub fn remove_spare(&mut self, now: Moment) -> Vec<String> {
        let spare = self
            .0
            .extract_if(.., |_, loaded| loaded.called_at.is_none_or(|at| now >= at + AWAITED));
        spare.map(|(name, _)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: usize) -> IpAddr {
        std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16).into()
    }

    #[test]
    fn a_crowd_gets_only_so_many_connections_and_absentees_lose_theirs() {
        let one_address: fn(usize) -> IpAddr = |_| address(0);
        for (from, room) in [(one_address, FOR_ONE_ORIGIN), (address, IN_ALL)] {
            let mut connections = LoadedConnections::default();
            let now = Moment(0);
            let granted =
                (0..room + 9).filter_map(|n| connections.grant(&n.to_string(), from(n), now));
            assert_eq!(granted.count(), room);
            assert_eq!(connections.remove_spare(now), [""; 0]);

            connections.taken("7");
            let next = connections.grant("next", from(room), now).unwrap();
            assert_eq!(next.displaced.as_deref(), Some("7"));
            assert_eq!(connections.grant("late", from(room), now), None);
            assert!(
                connections.grant("late", from(room), now + RESERVED).unwrap().displaced.is_some()
            );
            assert_eq!(connections.remove_spare(now + AWAITED).len(), room - 1);
        }
    }

    #[test]
    fn a_branch_whose_address_keeps_changing_gets_a_connection_for_any() {
        let mut connections = LoadedConnections::default();
        let now = Moment(0);
        let origins =
            [1, 1, 2, 3].map(|n| connections.grant("a", address(n), now).map(|grant| grant.origin));
        assert_eq!(origins, [Some(Origin::Only(address(1))), None, Some(Origin::Anywhere), None]);
    }
}
