//! Follows charon's tunnels, and gives it each branch's connection when that branch calls.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use tokio::time::Instant;

use super::keys::{Keys, Wanted, handle};
use super::orders::{LOBBY, Orders};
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

pub async fn serve(shared: &Shared, charon: &mut Charon) -> Result<Infallible> {
    let mut events = charon.connect().await?.with_patience(PATIENCE);
    let mut vici = charon.connect().await?.with_patience(PATIENCE);
    for event in ["ike-updown", "child-updown", "ike-rekey"] {
        events.subscribe(event).await?;
    }
    vici.subscribe("list-sa").await?;
    let keys = Keys::take_over(&mut vici, &charon.record.socket, wanted(shared)).await?;
    let mut session =
        Session { shared, vici, keys, seats: Seats::default(), orders: Orders::default() };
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
    keys: Keys,
    seats: Seats,
    orders: Orders,
}

impl Session<'_> {
    async fn take_over(&mut self) -> Result<()> {
        // Their subnets or the controller's id may have changed. Tunnels do not notice.
        let loaded = self.vici.request("get-conns", &Section::default()).await?;
        loaded.list("conns").filter(|name| *name != LOBBY).for_each(|it| self.orders.unload(it));
        self.orders.load_lobby(&self.shared.config.own)?;
        self.orders.send(&mut self.vici).await?;
        for (connection, ike) in sa::list(&mut self.vici).await? {
            if ike.sections_of("child-sas").next().is_some() {
                self.opened(&connection, &ike)?;
            }
        }
        Ok(())
    }

    async fn load_enrolment(&mut self) -> Result<()> {
        let wanted = wanted(self.shared);
        for name in &self.keys.take_on(&mut self.vici, &wanted).await? {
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
            let has_child = ike.sections_of("child-sas").next().is_some();
            let named = |name| ike.sections().find(|(other, _)| *other == name).map(|(_, sa)| sa);
            if let (Some(old), Some(new)) = (named("old"), named("new")) {
                if self.closed(old) {
                    self.opened(connection, new)?;
                }
            } else if up && connection == LOBBY {
                self.admit(ike)?;
            } else if up && has_child {
                self.opened(connection, ike)?;
            } else if !up && self.closed(ike) {
                tracing::info!("{} has disconnected", ike.text("remote-id").unwrap_or_default());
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

    fn opened(&mut self, connection: &str, ike: &Section) -> Result<()> {
        let (id, number) =
            (ike.text("remote-id").unwrap_or_default(), ike.text("uniqueid").unwrap_or_default());
        let current =
            self.shared.roster.borrow().with_id(id).is_some_and(|it| handle(it) == connection);
        if !current {
            // It was revoked in the middle of its handshake, or while no controller ran.
            self.orders.terminate("ike-id", number);
            return Ok(());
        }
        self.shared.roster.borrow_mut().opened(id, number.parse()?);
        self.shared.arrivals.send_replace(());
        self.seats.taken(connection);
        Ok(())
    }

    fn closed(&self, ike: &Section) -> bool {
        let number =
            ike.text("uniqueid").and_then(|number| number.parse().ok()).unwrap_or_default();
        self.shared.roster.borrow_mut().closed(ike.text("remote-id").unwrap_or_default(), number)
    }
}
