//! A responder, as far as admission can see it. A handshake has two steps, and anything can happen
//! between them.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};

use crate::config::Auth;
use crate::enrolment::Branch;
use crate::policy::admission::keys::handle;
use crate::policy::admission::loaded_connections::Origin;
use crate::policy::admission::{Event, IkeSa, Request};

#[derive(Default)]
pub struct Charon {
    keys: BTreeMap<String, Branch>,
    pub key_checksum: Option<Ipv6Addr>,
    own: BTreeMap<String, (Branch, Origin)>,
    /// Each shared connection, and whether it has leases.
    shared: Vec<(String, Auth, bool)>,
    has_authority: bool,
    /// The number of charon's revocation list, and the identities on it.
    revoked: (u64, Vec<String>),
    /// The handshakes that are authenticated, but not yet established.
    pub handshakes: Vec<(Branch, IkeSa, Lease)>,
    /// Each tunnel, with the enrolment that its caller's key came from.
    pub tunnels: Vec<(Branch, IkeSa)>,
    pub events: VecDeque<Event>,
    last_number: u32,
}

pub enum Lease {
    Wanted,
    NotWanted,
}

impl Charon {
    pub fn connections(&self) -> Vec<String> {
        self.own.keys().chain(self.shared.iter().map(|(name, ..)| name)).cloned().collect()
    }

    pub fn request(&mut self, request: Request) {
        match request {
            Request::LoadJoinConnection(_) => panic!("this fleet has no join key"),
            Request::LoadKey(branch) => _ = self.keys.insert(handle(&branch), branch),
            Request::UnloadKey(name) => _ = self.keys.remove(&name),
            Request::ClearKeys => {
                self.keys.clear();
                self.has_authority = false;
                self.revoked = Default::default();
            }
            Request::LoadAuthority(_) => self.has_authority = true,
            Request::LoadRevocations { ids, number } if number > self.revoked.0 => {
                self.revoked = (number, ids)
            }
            Request::LoadRevocations { .. } => {}
            Request::SetKeyChecksum(checksum) => self.key_checksum = checksum,
            Request::LoadShared { name, auth, leases } => {
                self.shared.retain(|(other, ..)| *other != name);
                self.shared.push((name, auth, leases));
            }
            Request::LoadConnection(branch, origin) => {
                _ = self.own.insert(handle(&branch), (branch, origin))
            }
            Request::UnloadConnection(name) => {
                self.own.remove(&name);
                self.shared.retain(|(other, ..)| *other != name);
            }
            Request::UnloadPool(_) => {}
            Request::Terminate(number) => self.end(|_, sa| sa.number == number),
        }
    }

    /// Picks a connection by the caller's identity, and takes any key that this identity owns.
    pub fn authenticate(&mut self, caller: &Branch, from: IpAddr, rng: &mut fastrand::Rng) {
        if caller.auth() == Auth::Certificate {
            if !self.has_authority || self.revoked.1.contains(&caller.identity.to_lowercase()) {
                return;
            }
        } else if !self.keys.contains_key(&handle(caller)) {
            let line = Event::KeyMissing(caller.identity.to_string());
            return self.events.push_back(line);
        }
        let matches = |origin| [Origin::Anywhere, Origin::Only(from)].contains(origin);
        let own = self
            .own
            .iter()
            .find(|(_, (branch, origin))| branch.identity == caller.identity && matches(origin));
        let shared: Vec<_> =
            self.shared.iter().filter(|(_, auth, _)| *auth == caller.auth()).collect();
        let (connection, addresses, lease) = match (own, rng.choice(shared)) {
            (Some((name, (branch, _))), _) => (name, vec![branch.management_ip], Lease::NotWanted),
            (None, Some((name, _, true))) => (name, Vec::new(), Lease::Wanted),
            (None, Some((name, _, false))) => (name, Vec::new(), Lease::NotWanted),
            (None, None) => return,
        };
        self.last_number += 1;
        let sa = IkeSa {
            connection: connection.clone(),
            number: self.last_number,
            remote_id: caller.identity.to_string(),
            remote: Some((from, 4500).into()),
            addresses,
            has_child: false,
        };
        self.handshakes.push((caller.clone(), sa, lease));
    }

    /// `dhcp` answers for an identity. A caller that gets no address hangs up.
    pub fn establish(&mut self, which: usize, dhcp: impl Fn(&str) -> Option<IpAddr>) {
        let (caller, mut sa, lease) = self.handshakes.swap_remove(which);
        if let Lease::Wanted = lease {
            sa.addresses.extend(dhcp(&sa.remote_id));
            if sa.addresses.is_empty() {
                self.events.push_back(Event::DhcpTimedOut);
            }
        }
        self.events.push_back(Event::Up(sa.clone()));
        if sa.addresses.is_empty() {
            return self.events.push_back(Event::Down(sa));
        }
        self.end(|_, other| other.remote_id == sa.remote_id);
        sa.has_child = true;
        self.events.push_back(Event::Up(sa.clone()));
        self.tunnels.push((caller, sa));
    }

    pub fn rekey(&mut self, which: usize) {
        let old = self.tunnels[which].1.clone();
        let sa = &mut self.tunnels[which].1;
        self.last_number += 1;
        sa.number = self.last_number;
        self.events
            .push_back(Event::Rekeyed { old, new: IkeSa { has_child: false, ..sa.clone() } });
    }

    pub fn end(&mut self, which: impl Fn(&Branch, &IkeSa) -> bool) {
        let ended = self.tunnels.extract_if(.., |(caller, sa)| which(caller, sa));
        self.events.extend(ended.map(|(_, sa)| Event::Down(sa)));
    }
}
