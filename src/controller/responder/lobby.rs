//! The connection that a branch meets when charon has none of its own loaded.
//!
//! With leases, the branch gets its tunnel there. Without, it only proves who it is.
//!
//! A tunnel does not show which key opened it, but it keeps its connection's name. So the lobby is
//! named after the set of keys, and a tunnel that began before a key was withdrawn is told apart.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, anyhow};

use super::keys::Keys;
use super::leases;
use super::orders::Orders;
use crate::controller::Shared;

const PREFIX: &str = "lobby";

pub struct Lobby {
    shared: Rc<Shared>,
    name: String,
    /// The name before, unless a key was withdrawn since.
    former: Option<String>,
    /// By charon's number for each IKE SA that began here: the handle of the key that it proved.
    proofs: HashMap<u32, String>,
    leases: Leases,
}

enum Leases {
    Unneeded,
    Offered {
        _server: leases::Server,
        have_worked: bool,
    },
    /// Until a reload, or a new charon.
    GivenUp,
}

pub fn is_lobby(connection: &str) -> bool {
    connection.starts_with(PREFIX)
}

fn name_for(keys: &Keys) -> String {
    format!("{PREFIX}-{:016x}", keys.checksum())
}

impl Lobby {
    pub fn new(shared: Rc<Shared>, keys: &Keys) -> Self {
        let (name, proofs) = (name_for(keys), HashMap::new());
        Self { shared, name, former: None, proofs, leases: Leases::Unneeded }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Takes effect in charon at the next [`Lobby::load`].
    pub fn offer_leases(&mut self, needed: bool, charon_has_plugin: bool) {
        self.leases = match (&self.leases, needed) {
            (Leases::Offered { .. }, false) => Leases::Unneeded,
            (Leases::Unneeded, true) => {
                match leases::Server::start(self.shared.clone(), charon_has_plugin) {
                    Ok(_server) => Leases::Offered { _server, have_worked: false },
                    Err(error) => given_up(&error),
                }
            }
            _ => return,
        };
    }

    pub fn load(&self, orders: &mut Orders) -> Result<()> {
        let own = &self.shared.config.own;
        match self.leases {
            Leases::Offered { .. } => orders.load_lobby_with_leases(own, &self.name),
            Leases::Unneeded | Leases::GivenUp => orders.load_lobby(own, &self.name),
        }
    }

    /// Follows a change of `keys` that charon already has, and ends what withdrawn keys opened.
    pub fn renew(&mut self, keys: &Keys, withdrawn: bool, orders: &mut Orders) -> Result<()> {
        for (sa, _) in self.proofs.extract_if(|_, handle| !keys.covers(handle)) {
            orders.terminate("ike-id", &sa.to_string());
        }
        let former = std::mem::replace(&mut self.name, name_for(keys));
        self.load(orders)?;
        if former != self.name {
            orders.unload(&former);
            self.former = (!withdrawn).then_some(former);
        }
        Ok(())
    }

    /// A branch got no address here. If none ever has, something keeps charon's questions away.
    pub fn saw_no_address(&mut self, orders: &mut Orders) -> Result<()> {
        if let Leases::Offered { have_worked: false, .. } = self.leases {
            self.leases = given_up(&anyhow!("charon got no lease; is UDP on lo filtered?"));
            self.load(orders)?;
        }
        Ok(())
    }

    /// Whether an IKE SA of this connection can only have proved the key that has this `handle`.
    pub fn vouches_for(&mut self, connection: &str, sa: u32, handle: &str) -> bool {
        if connection == self.name || self.former.as_deref() == Some(connection) {
            self.proofs.entry(sa).or_insert_with(|| handle.to_owned());
            if let Leases::Offered { have_worked, .. } = &mut self.leases {
                *have_worked = true;
            }
        }
        self.proofs.get(&sa).is_some_and(|proved| proved == handle)
    }

    pub fn rekeyed(&mut self, old: u32, new: u32) {
        if let Some(handle) = self.proofs.remove(&old) {
            self.proofs.insert(new, handle);
        }
    }

    pub fn ended(&mut self, sa: u32) {
        self.proofs.remove(&sa);
    }
}

fn given_up(why: &anyhow::Error) -> Leases {
    tracing::warn!("each branch needs two handshakes: {why:#}");
    Leases::GivenUp
}
