//! Which keys and connections charon holds, who is admitted, and whose tunnel is ended.
//!
//! Actions must be carried out in order, and all of them before the next event.

mod certificates;
pub mod joins;
pub mod keys;
mod leases;
pub mod loaded_connections;
pub mod shared_connection;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use certificates::Certificates;
use keys::{Keys, handle};
use leases::Leases;
use loaded_connections::{FOR_ONE_ORIGIN, Grant, LoadedConnections, Origin};
use shared_connection::{FOR_CERTIFICATES, SharedConnection, SharedConnectionRecord};
use vsup_model::name::Label;

use self::joins::JoinConnections;
use super::branch_table::BranchTable;
use crate::config::Auth;
use crate::enrolment::Branch;
use crate::enrolment::authority::Authority;
use crate::enrolment::keys::KeyKind;

type Context<'a> = vsup_policy::context::Context<'a, Action>;

#[derive(Clone, Debug)]
pub struct IkeSa {
    pub connection: String,
    pub number: u32,
    pub remote_id: String,
    pub remote: Option<SocketAddr>,
    pub addresses: Vec<IpAddr>,
    pub has_child: bool,
}

/// The state that the controller finds in charon on connecting to it, whether charon was just
/// started or was taken over from an earlier controller process.
pub struct Inventory {
    pub version: String,
    pub has_dhcp_plugin: bool,
    pub connections: Vec<String>,
    pub key_checksum: Option<Ipv6Addr>,
    pub record: SharedConnectionRecord,
}

#[derive(Debug)]
pub enum Event {
    Tick,
    /// The enrolled branches in the branch table have changed. Holds the new enrolment's serial
    /// number.
    Enrolled(u64),
    Up(IkeSa),
    Down(IkeSa),
    Rekeyed {
        old: IkeSa,
        new: IkeSa,
    },
    /// The answer to [`Action::ListSas`].
    Listed(Vec<IkeSa>),
    /// A caller claimed this identity, and charon had no key for it.
    KeyMissing(String),
    DhcpFailed(String),
    /// charon has asked for the address of this identity, which is not enrolled.
    DhcpIgnored(String),
    /// charon has timed out waiting for a branch's address from the controller's DHCP server.
    DhcpTimedOut,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every action is a request")]
pub enum Action {
    Charon(Request),
    ListSas,
    Store(SharedConnectionRecord),
    ServeDhcp(bool),
    /// Report that charon now enforces the enrolment with this serial number.
    Confirm(u64),
    Connected(Label),
    JoinerConnected,
    Info(String),
    Warn(String),
}

/// A command for charon. A branch's key, address pool and connection are all named by the branch's
/// [`handle`].
#[derive(Debug)]
pub enum Request {
    LoadKey(Branch),
    UnloadKey(String),
    ClearKeys,
    SetKeyChecksum(Option<Ipv6Addr>),
    LoadAuthority(Authority),
    LoadRevocations {
        ids: Vec<String>,
        number: u64,
    },
    LoadShared {
        name: String,
        auth: Auth,
        leases: bool,
    },
    LoadConnection(Branch, Origin),
    /// Loads the connection of the join key that has this identity.
    LoadJoinConnection(String),
    UnloadConnection(String),
    UnloadPool(String),
    Terminate(u32),
}

/// Decides which keys and connections charon holds, and which tunnels to end. This state lasts as
/// long as one control connection to charon.
pub struct Admission {
    keys: Keys,
    certificates: Certificates,
    shared: SharedConnection,
    leases: Leases,
    connections: LoadedConnections,
    joins: JoinConnections,
    /// The serial number of an enrolment that will be confirmed once the open tunnels have been
    /// checked against it.
    unconfirmed: Option<u64>,
}

/// Whether charon should get the branches' addresses from the controller's DHCP server. That is so
/// if there are too many branches to load a connection for each, or certificates are in use.
pub fn needs_leases(table: &BranchTable) -> bool {
    table.ids().len() > FOR_ONE_ORIGIN || table.common().authority.is_some()
}

impl Admission {
    /// Starts the policy for a new or adopted charon. `serial` is the serial number of the
    /// enrolment in `table`, and `pool` is any address of the management pool.
    pub fn attach(
        cx: &mut Context,
        table: &mut BranchTable,
        serial: u64,
        pool: IpAddr,
        found: Inventory,
    ) -> Self {
        table.take_changes();
        let keys = Keys::attach(cx, table, found.key_checksum);
        let mut admission = Self {
            leases: Leases::new(pool, &found.version, found.has_dhcp_plugin),
            certificates: Certificates::new(found.record.refused.clone()),
            shared: SharedConnection::attach(&keys, found.record, &found.connections),
            keys,
            connections: LoadedConnections::default(),
            joins: JoinConnections::default(),
            unconfirmed: Some(serial),
        };
        admission.certificates.follow(cx, table, Vec::new());
        admission.joins.follow(cx, table);
        admission.store(cx);
        admission.settle(cx);
        // Unload the connections that charon already has, since their subnets or the controller's
        // id may have changed. Unloading does not affect established tunnels.
        for name in found.connections {
            if !admission.shared.has_loaded(&name) && !admission.joins.has_loaded(&name) {
                cx.act(Request::UnloadConnection(name));
            }
        }
        cx.act(Action::ListSas);
        admission
    }

    pub fn handle(&mut self, cx: &mut Context, table: &mut BranchTable, event: Event) {
        match event {
            Event::Tick => self.keys.load(cx, 1),
            Event::Enrolled(serial) => self.enrolled(cx, table, serial),
            Event::Up(sa) if sa.has_child => self.opened(cx, table, &sa),
            Event::Up(sa) if !shared_connection::is_shared(&sa.connection) => {}
            Event::Up(sa) if sa.addresses.is_empty() => self.admit(cx, table, &sa),
            Event::Up(_) => self.leases.saw_one_given(),
            Event::Down(sa) if joins::is_for_joining(&sa.connection) => table.joiner_left(&sa),
            Event::Down(sa) if table.closed(&sa.remote_id, sa.number) => {
                cx.act(Action::Info(format!("{} has disconnected", sa.remote_id)));
            }
            Event::Down(_) => {}
            Event::Rekeyed { old, new } => {
                let has_child = table.closed(&old.remote_id, old.number);
                // Rekeying changes the SA's number, so a request to end the old SA may have had no
                // effect. Check again whether the branch's key has been withdrawn.
                self.opened(cx, table, &IkeSa { has_child, ..new });
            }
            Event::Listed(sas) => {
                let holders = sas.iter().filter(|sa| sa.has_child || !sa.addresses.is_empty());
                for sa in holders {
                    self.opened(cx, table, sa);
                }
                self.load_enrolment(cx, table);
            }
            Event::KeyMissing(id) => self.keys.load_first(cx, &id),
            Event::DhcpFailed(why) => self.leases.server_failed(cx, &why),
            Event::DhcpIgnored(id) => {
                self.leases.ignored_a_request(cx.now);
                self.refuse(cx, table, &id);
            }
            Event::DhcpTimedOut => self.leases.timed_out(cx),
        }
        self.settle(cx);
    }

    /// Applies a new enrolment. Withdraws keys before it adds any, since a revoked branch's address
    /// may have been given to a new branch.
    fn enrolled(&mut self, cx: &mut Context, table: &mut BranchTable, serial: u64) {
        let changes = table.take_changes();
        let (mut withdrawn, new) = self.keys.apply(cx, table, &changes);
        self.shared.follow(&withdrawn, new.iter().map(String::as_str));
        let earlier = changes
            .iter()
            .flat_map(|(_, before)| before.as_deref())
            .flat_map(Branch::all_credentials);
        let is_outdated = |caller: &Branch| {
            table.with_id(&caller.identity).is_none_or(|now| handle(&now) != handle(caller))
        };
        let ended: Vec<_> = earlier
            .filter(|caller| {
                matches!(caller.key_kind(), KeyKind::Seed | KeyKind::OfTheBox(_))
                    && is_outdated(caller)
            })
            .collect();
        withdrawn.extend(ended.iter().map(handle));
        let ended = ended.iter().map(|caller| caller.identity.to_lowercase());
        self.certificates.follow(cx, table, ended.collect());
        // A join key's connection needs the authority, so this comes after the certificates.
        let ended_join_keys = self.joins.follow(cx, table);
        let is_join_key_withdrawn = !ended_join_keys.is_empty();
        self.certificates.follow(cx, table, ended_join_keys);
        self.store(cx);
        self.unconfirmed = Some(serial);
        if withdrawn.is_empty() && !is_join_key_withdrawn {
            return self.load_enrolment(cx, table);
        }
        for name in withdrawn {
            if self.connections.remove(&name) {
                cx.act(Request::UnloadConnection(name.clone()));
            }
            // Unloading a key or a connection does not end its tunnel, so list the SAs to find the
            // tunnels that must be ended.
            cx.act(Request::UnloadPool(name));
        }
        cx.act(Action::ListSas);
    }

    fn load_enrolment(&mut self, cx: &mut Context, table: &BranchTable) {
        self.keys.load(cx, keys::LOADED_AT_ONCE);
        if !self.is_large() {
            for branch in keys::all_callers(table) {
                let name = handle(&branch);
                if self.keys.covers(&name) && self.connections.grant_for_good(&name) {
                    cx.act(Request::LoadConnection(branch.clone(), Origin::Anywhere));
                }
            }
        }
        self.settle(cx);
        if let Some(serial) = self.unconfirmed.take() {
            cx.act(Action::Confirm(serial));
        }
    }

    /// Whether branches call on charon's shared connections, and not each on a permanently loaded
    /// connection of its own. That is so with many keys, or with certificates.
    fn is_large(&self) -> bool {
        self.keys.count() > FOR_ONE_ORIGIN || self.certificates.are_in_use()
    }

    fn store(&self, cx: &mut Context) {
        cx.act(Action::Store(self.shared.record(self.certificates.refused())));
    }

    fn refuse(&mut self, cx: &mut Context, table: &BranchTable, id: &str) {
        if self.certificates.follow(cx, table, vec![id.to_lowercase()]) {
            self.store(cx);
        }
    }

    fn settle(&mut self, cx: &mut Context) {
        let is_large = self.is_large();
        let has_certificates = self.certificates.are_in_use();
        let leases = is_large && self.leases.offer(cx);
        let keys = (self.keys.count() > 0 || !has_certificates).then_some(Auth::Psk);
        self.shared.load(
            cx,
            keys.into_iter().chain(has_certificates.then_some(Auth::Certificate)),
            leases,
        );
        if is_large {
            for name in self.connections.remove_spare(cx.now) {
                cx.act(Request::UnloadConnection(name));
            }
        } else {
            self.leases.stop(cx);
        }
        if self.keys.has_backlog() {
            cx.wake_at(cx.now);
        }
    }

    /// Handles a branch that has authenticated but got no address, by preparing charon for the
    /// branch's next try.
    fn admit(&mut self, cx: &mut Context, table: &BranchTable, sa: &IkeSa) {
        let Some((branch, from)) = table.with_id(&sa.remote_id).zip(sa.remote) else {
            self.refuse(cx, table, &sa.remote_id);
            return cx.act(Request::Terminate(sa.number));
        };
        let name = handle(&branch);
        let has_key = branch.auth() == Auth::Psk;
        // Load nothing for a key that `self.keys` does not track, since a revocation would not
        // unload it.
        if has_key && !self.keys.covers(&name) {
            return;
        }
        if let Some(Grant { origin, displaced }) = self.connections.grant(&name, from.ip(), cx.now)
        {
            if let Some(displaced) = displaced {
                cx.act(Request::UnloadConnection(displaced));
            }
            cx.act(Request::LoadConnection(branch.clone(), origin));
            // charon searches the most recently loaded keys first, so reload this key to speed up
            // the branch's next handshake.
            if has_key {
                cx.act(Request::LoadKey(branch));
            }
        }
    }

    /// Records a tunnel, or ends the tunnel if its key has been withdrawn. A key can be withdrawn
    /// even in the middle of a handshake.
    fn opened(&mut self, cx: &mut Context, table: &mut BranchTable, sa: &IkeSa) {
        if joins::is_for_joining(&sa.connection) {
            return self.joins.opened(cx, table, sa);
        }
        let Some(caller) = table.with_id(&sa.remote_id).filter(|caller| self.proves(sa, caller))
        else {
            return cx.act(Request::Terminate(sa.number));
        };
        if sa.has_child {
            // The branch may have a tunnel under another of its identities, with
            // the same address. End the older of the two tunnels.
            let branch = table.get(caller.id);
            let others = branch.iter().flat_map(Branch::all_identities);
            let stale =
                others.filter(|id| **id != caller.identity).flat_map(|id| table.tunnels_of(id));
            for (other, _) in stale {
                cx.act(Request::Terminate(other.min(sa.number)));
            }
            table.opened(&sa.remote_id, sa.number, sa.remote);
            cx.act(Action::Connected(caller.name));
            self.connections.taken(&sa.connection);
        }
    }

    fn proves(&self, sa: &IkeSa, branch: &Branch) -> bool {
        let is_its_key = match shared_connection::number_of(&sa.connection) {
            Some(number) => self.shared.vouches_for(number, &handle(branch)),
            None if sa.connection == FOR_CERTIFICATES => branch.auth() == Auth::Certificate,
            None => return sa.connection == handle(branch),
        };
        // Check the address too: while no controller runs, another DHCP server on the host may have
        // given charon a lease.
        is_its_key && sa.addresses == [branch.management_ip]
    }
}

impl From<Request> for Action {
    fn from(request: Request) -> Self {
        Self::Charon(request)
    }
}
