//! Follows charon's tunnels, and gives it the connections that branches need.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::keys::{Keys, Wanted, handle};
use super::leases::Leases;
use super::loaded_connections::{FOR_ONE_ORIGIN, Grant, LoadedConnections, Origin};
use super::requests::Requests;
use super::shared_connection::{self, SharedConnection};

use crate::controller::{RESPONDER, Shared};
use crate::ipsec::charon::Charon;
use crate::ipsec::sa;
use crate::ipsec::settings::Section;
use crate::ipsec::vici::Vici;

const CHECK_EVERY: Duration = Duration::from_secs(10);
/// A crowd keeps charon from answering for seconds, and replacing it would cut every tunnel.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const EVENTS_AT_ONCE: usize = 4096;

pub async fn serve(shared: &Rc<Shared>, charon: &mut Charon) -> Result<Infallible> {
    let mut leases = Leases::new(shared.clone());
    // An adopted charon may be busy with handshakes that wait for theirs.
    if shared.branches.borrow().enrolment().branches().len() > FOR_ONE_ORIGIN {
        leases.offer();
    }
    let mut events = charon.connect().await?.with_timeout(REPLY_TIMEOUT);
    for event in ["ike-updown", "child-updown", "ike-rekey"] {
        events.subscribe(event).await?;
    }
    let mut session = Session::take_over(shared, charon, leases).await?;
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
                shared.warnings.set(RESPONDER, None);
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
    let branches = shared.branches.borrow();
    branches.enrolment().branches().map(|branch| (handle(branch), branch.clone())).collect()
}

struct Session<'a> {
    shared: &'a Shared,
    vici: Vici,
    keys: Keys,
    lobby: SharedConnection,
    leases: Leases,
    seats: LoadedConnections,
    orders: Requests,
}

impl<'a> Session<'a> {
    async fn take_over(
        shared: &'a Shared,
        charon: &mut Charon,
        mut leases: Leases,
    ) -> Result<Self> {
        let mut vici = charon.connect().await?.with_timeout(REPLY_TIMEOUT);
        vici.subscribe("list-sa").await?;
        let keys = Keys::take_over(&mut vici, &charon.record.socket, wanted(shared)).await?;
        let mut ask = async |what| vici.request(what, &Section::default()).await;
        let (version, stats) = (ask("version").await?, ask("stats").await?);
        leases.consider_charon(version.text("version").unwrap_or_default(), stats.list("plugins"));
        let loaded = ask("get-conns").await?;
        let lobby =
            SharedConnection::take_over(&shared.config.dirs.run, &keys, loaded.list("conns"));
        let (seats, orders) = Default::default();
        let mut session = Self { shared, vici, keys, lobby, leases, seats, orders };

        session.load_lobby()?;
        // Their subnets or the controller's id may have changed. Tunnels do not notice.
        loaded.list("conns").for_each(|name| session.orders.unload(name));
        session.settle().await?;
        session.check_every_tunnel().await.map(|()| session)
    }

    async fn load_enrolment(&mut self) -> Result<()> {
        let wanted = wanted(self.shared);
        let withdrawn = self.keys.apply(&mut self.vici, &wanted).await?;
        self.lobby.follow(&self.keys, !withdrawn.is_empty());
        for name in &withdrawn {
            if self.seats.remove(name) {
                self.orders.unload(name);
            }
            // Unloading leaves a tunnel passing traffic.
            self.orders.terminate("ike", name);
            self.orders.unload_pool(name);
        }
        for (name, branch) in &wanted {
            if self.has_room_for_all() && self.seats.grant_for_good(name) {
                self.orders.load(&self.shared.config.own, name, branch, Origin::Anywhere)?;
            }
        }
        self.settle().await?;
        if withdrawn.is_empty() { Ok(()) } else { self.check_every_tunnel().await }
    }

    async fn check_every_tunnel(&mut self) -> Result<()> {
        for (connection, ike) in sa::list(&mut self.vici).await? {
            if has_child(&ike) {
                self.opened(&connection, &ike);
            } else if has_address(&ike) {
                self.keep_if_current(&connection, &ike);
            }
        }
        self.orders.send(&mut self.vici).await
    }

    fn has_room_for_all(&self) -> bool {
        self.keys.count() <= FOR_ONE_ORIGIN
    }

    fn load_lobby(&mut self) -> Result<()> {
        let leases = !self.has_room_for_all() && self.leases.offer();
        self.lobby.load(&self.shared.config.own, leases, &mut self.orders)
    }

    async fn settle(&mut self) -> Result<()> {
        self.load_lobby()?;
        if !self.has_room_for_all() {
            self.seats.remove_spare(Instant::now()).iter().for_each(|it| self.orders.unload(it));
        }
        self.orders.send(&mut self.vici).await?;
        if self.has_room_for_all() {
            self.leases.stop();
        }
        Ok(())
    }

    fn follow(&mut self, event: &Section) -> Result<()> {
        let up = event.text("up") == Some("yes");
        for (connection, ike) in event.sections() {
            let in_lobby = shared_connection::number_of(connection).is_some();
            let named = |name| ike.sections().find(|(other, _)| *other == name).map(|(_, sa)| sa);
            if let (Some(old), Some(new)) = (named("old"), named("new")) {
                self.rekeyed(connection, old, new);
            } else if up && has_child(ike) {
                self.opened(connection, ike);
            } else if up && in_lobby && has_address(ike) {
                self.leases.saw_one_given();
            } else if up && in_lobby {
                self.admit(ike)?;
            } else if !up && self.closed(ike) {
                tracing::info!("{} has disconnected", remote_id(ike));
            }
        }
        Ok(())
    }

    /// The branch has proved who it is but got no address, and will now try again.
    fn admit(&mut self, ike: &Section) -> Result<()> {
        let branches = self.shared.branches.borrow();
        let branch = ike.text("remote-id").and_then(|id| branches.with_id(id));
        let from = ike.text("remote-host").and_then(|host| host.parse().ok());
        let Some((branch, from)) = branch.zip(from) else { return Ok(()) };
        let name = handle(branch);
        // What is loaded outside the keys' own account would outlast a revocation.
        if !self.keys.covers(&name) {
            return Ok(());
        }
        self.leases.saw_none_given();
        if let Some(Grant { origin, displaced }) = self.seats.grant(&name, from, Instant::now()) {
            displaced.iter().for_each(|name| self.orders.unload(name));
            self.orders.load(&self.shared.config.own, &name, branch, origin)?;
            self.orders.put_key_first(&name, branch);
        }
        Ok(())
    }

    fn opened(&mut self, connection: &str, ike: &Section) {
        if self.keep_if_current(connection, ike) {
            self.shared.branches.borrow_mut().opened(remote_id(ike), number(ike));
            self.shared.connects.send_replace(());
            self.seats.taken(connection);
        }
    }

    /// Its key may have been withdrawn, even in the middle of its handshake.
    fn keep_if_current(&mut self, connection: &str, ike: &Section) -> bool {
        let current = self.is_current(connection, ike);
        if !current {
            self.orders.terminate("ike-id", &number(ike).to_string());
        }
        current
    }

    fn is_current(&self, connection: &str, ike: &Section) -> bool {
        let branches = self.shared.branches.borrow();
        let Some(branch) = branches.with_id(remote_id(ike)) else { return false };
        let Some(number) = shared_connection::number_of(connection) else {
            return connection == handle(branch);
        };
        // While no controller runs, a DHCP server of the host's may hear charon.
        let is_its_own = |address: &str| address.parse() == Ok(branch.management_ip);
        has_address(ike)
            && ike.list("remote-vips").all(is_its_own)
            && self.lobby.vouches_for(number, &handle(branch))
    }

    fn rekeyed(&mut self, connection: &str, old: &Section, new: &Section) {
        if self.closed(old) {
            self.opened(connection, new);
        } else {
            // A new number must not save it from an order to end it.
            self.keep_if_current(connection, new);
        }
    }

    fn closed(&self, ike: &Section) -> bool {
        self.shared.branches.borrow_mut().closed(remote_id(ike), number(ike))
    }
}

fn remote_id(ike: &Section) -> &str {
    ike.text("remote-id").unwrap_or_default()
}

fn number(ike: &Section) -> u32 {
    ike.text("uniqueid").and_then(|number| number.parse().ok()).unwrap_or_default()
}

fn has_address(ike: &Section) -> bool {
    ike.list("remote-vips").next().is_some()
}

fn has_child(ike: &Section) -> bool {
    ike.sections_of("child-sas").next().is_some()
}
