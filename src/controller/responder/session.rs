//! Follows charon's tunnels, and gives it the connections that branches need.

use std::collections::HashSet;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::keys::{Keys, Wanted, handle};
use super::leases;
use super::lobby::{Lobby, is_lobby};
use super::orders::Orders;
use super::seats::{FOR_ONE_ORIGIN, Grant, Origin, Seats};

use crate::controller::{RESPONDER, Shared};
use crate::tunnel::charon::Charon;
use crate::tunnel::sa;
use crate::tunnel::settings::Section;
use crate::tunnel::vici::Vici;

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A crowd keeps charon from answering for seconds, and replacing it would cut every tunnel.
const PATIENCE: Duration = Duration::from_secs(60);
const EVENTS_AT_ONCE: usize = 4096;

pub async fn serve(shared: &Rc<Shared>, charon: &mut Charon) -> Result<Infallible> {
    let mut events = charon.connect().await?.with_patience(PATIENCE);
    let mut vici = charon.connect().await?.with_patience(PATIENCE);
    for event in ["ike-updown", "child-updown", "ike-rekey"] {
        events.subscribe(event).await?;
    }
    vici.subscribe("list-sa").await?;
    let keys = Keys::take_over(&mut vici, &charon.record.socket, wanted(shared)).await?;
    let stats = vici.request("stats", &Section::default()).await?;
    let mut session = Session {
        shared,
        vici,
        can_lease: stats.list("plugins").any(|plugin| plugin == leases::PLUGIN),
        lobby: Lobby::new(shared.clone(), &keys),
        keys,
        seats: Seats::default(),
        orders: Orders::default(),
    };
    session.take_over().await?;
    let mut enrolled = shared.enrolled.subscribe();
    enrolled.mark_changed();
    loop {
        tokio::select! {
            biased;
            exit = charon.child.wait() => bail!("charon ended: {exit}"),
            _ = enrolled.changed() => {
                let count = *enrolled.borrow_and_update();
                session.load_enrolment().await?;
                shared.loaded.send_replace(count);
                shared.troubles.set(RESPONDER, None);
            }
            event = events.event() => {
                let waiting = std::iter::from_fn(|| events.event().now_or_never());
                for event in std::iter::once(event).chain(waiting).take(EVENTS_AT_ONCE) {
                    session.follow(&event?)?;
                }
                session.settle().await?;
            }
            due = session.keys.next_due() => session.keys.load(&mut session.vici, due?).await?,
            () = tokio::time::sleep(CHECK_EVERY) => {
                session.vici.request("version", &Section::default()).await?;
                session.settle().await?;
            }
        }
    }
}

fn wanted(shared: &Shared) -> Wanted {
    let roster = shared.roster.borrow();
    roster.enrolment().branches().map(|branch| (handle(branch), branch.clone())).collect()
}

struct Session<'a> {
    shared: &'a Shared,
    vici: Vici,
    can_lease: bool,
    keys: Keys,
    lobby: Lobby,
    seats: Seats,
    orders: Orders,
}

impl Session<'_> {
    async fn take_over(&mut self) -> Result<()> {
        // Listing waits for handshakes, which may be waiting for their leases.
        self.lobby.offer_leases(!self.has_room_for_all(), self.can_lease);
        let loaded = self.vici.request("get-conns", &Section::default()).await?;
        let lobby = self.lobby.name().to_owned();
        let same_keys = loaded.list("conns").any(|name| name == lobby);
        for (connection, ike) in sa::list(&mut self.vici).await? {
            // The controller before has then ended all that a withdrawn key opened.
            let connection = if same_keys && is_lobby(&connection) { &lobby } else { &connection };
            if has_child(&ike) {
                self.opened(connection, &ike);
            }
        }
        self.lobby.load(&mut self.orders)?;
        // Their subnets or the controller's id may have changed. Tunnels do not notice.
        loaded.list("conns").filter(|name| *name != lobby).for_each(|it| self.orders.unload(it));
        self.orders.send(&mut self.vici).await
    }

    async fn load_enrolment(&mut self) -> Result<()> {
        let wanted = wanted(self.shared);
        let withdrawn = self.keys.take_on(&mut self.vici, &wanted).await?;
        for name in &withdrawn {
            if self.seats.remove(name) {
                self.orders.unload(name);
            }
            // Unloading leaves a tunnel passing traffic.
            self.orders.terminate("ike", name);
            self.orders.unload_pool(name);
        }
        self.lobby.offer_leases(!self.has_room_for_all(), self.can_lease);
        self.lobby.renew(&self.keys, !withdrawn.is_empty(), &mut self.orders)?;
        for (name, branch) in &wanted {
            if self.has_room_for_all() && self.seats.grant_for_good(name) {
                self.orders.load(&self.shared.config.own, name, branch, Origin::Anywhere)?;
            }
        }
        self.settle().await
    }

    fn has_room_for_all(&self) -> bool {
        self.keys.count() <= FOR_ONE_ORIGIN
    }

    async fn settle(&mut self) -> Result<()> {
        if !self.has_room_for_all() {
            self.seats.remove_spare(Instant::now()).iter().for_each(|it| self.orders.unload(it));
        }
        self.orders.send(&mut self.vici).await
    }

    fn follow(&mut self, event: &Section) -> Result<()> {
        let up = event.text("up") == Some("yes");
        for (connection, ike) in event.sections() {
            let named = |name| ike.sections().find(|(other, _)| *other == name).map(|(_, sa)| sa);
            if let (Some(old), Some(new)) = (named("old"), named("new")) {
                self.rekeyed(connection, old, new);
            } else if !up {
                self.went_down(ike);
            } else if has_child(ike) {
                self.opened(connection, ike);
            } else if is_lobby(connection) && ike.list("remote-vips").next().is_none() {
                self.lobby.saw_no_address(&mut self.orders)?;
                self.admit(ike)?;
            } else {
                self.keep_if_current(connection, ike);
            }
        }
        Ok(())
    }

    /// The branch has proved who it is, and will now try again.
    fn admit(&mut self, ike: &Section) -> Result<()> {
        let roster = self.shared.roster.borrow();
        let branch = ike.text("remote-id").and_then(|id| roster.with_id(id));
        let from = ike.text("remote-host").and_then(|host| host.parse().ok());
        let Some((branch, from)) = branch.zip(from) else { return Ok(()) };
        let name = handle(branch);
        // What is loaded outside the keys' own account would outlast a revocation.
        if !self.keys.covers(&name) {
            return Ok(());
        }
        if let Some(Grant { origin, displaced }) = self.seats.grant(&name, from, Instant::now()) {
            displaced.iter().for_each(|name| self.orders.unload(name));
            self.orders.load(&self.shared.config.own, &name, branch, origin)?;
            self.orders.put_key_first(&name, branch);
        }
        Ok(())
    }

    fn opened(&mut self, connection: &str, ike: &Section) {
        if self.keep_if_current(connection, ike) {
            self.shared.roster.borrow_mut().opened(remote_id(ike), number(ike));
            self.shared.arrivals.send_replace(());
            self.seats.taken(connection);
        }
    }

    /// Its branch may have been revoked in the middle of its handshake, or while no controller ran.
    fn keep_if_current(&mut self, connection: &str, ike: &Section) -> bool {
        let current = self.is_current(connection, ike);
        if !current {
            self.orders.terminate("ike-id", &number(ike).to_string());
        }
        current
    }

    fn is_current(&mut self, connection: &str, ike: &Section) -> bool {
        let roster = self.shared.roster.borrow();
        let Some(branch) = roster.with_id(remote_id(ike)) else { return false };
        let name = handle(branch);
        if !is_lobby(connection) {
            return connection == name;
        }
        // A DHCP server of the host's could have answered first.
        let addresses: HashSet<_> =
            ike.list("remote-vips").map(str::parse).map(Result::ok).collect();
        addresses == HashSet::from([Some(branch.management_ip)])
            && self.keys.covers(&name)
            && self.lobby.vouches_for(connection, number(ike), &name)
    }

    fn rekeyed(&mut self, connection: &str, old: &Section, new: &Section) {
        self.lobby.rekeyed(number(old), number(new));
        if self.closed(old) {
            self.opened(connection, new);
        } else {
            // A new number must not save it from an order to end it.
            self.keep_if_current(connection, new);
        }
    }

    fn went_down(&mut self, ike: &Section) {
        if !has_child(ike) {
            self.lobby.ended(number(ike));
        }
        if self.closed(ike) {
            tracing::info!("{} has disconnected", remote_id(ike));
        }
    }

    fn closed(&self, ike: &Section) -> bool {
        self.shared.roster.borrow_mut().closed(remote_id(ike), number(ike))
    }
}

fn remote_id(ike: &Section) -> &str {
    ike.text("remote-id").unwrap_or_default()
}

fn number(ike: &Section) -> u32 {
    ike.text("uniqueid").and_then(|number| number.parse().ok()).unwrap_or_default()
}

fn has_child(ike: &Section) -> bool {
    ike.sections_of("child-sas").next().is_some()
}
