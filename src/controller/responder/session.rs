//! Gives charon each branch's key, and its connection when it calls.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::Instant;

use super::REQIDS;
use super::keys::{Keys, handle};
use crate::controller::enrolment::Branch;
use crate::controller::{RESPONDER, Shared};

use crate::tunnel::charon::Charon;
use crate::tunnel::settings::Section;
use crate::tunnel::vici::Vici;
use crate::tunnel::{sa, swanctl};

const TEMPLATE: &str = include_str!("../../../swanctl/controller.conf.in");
const ESP: &str = "aes256gcm16-aes128gcm16-ecp256, aes256gcm16-aes128gcm16, default";
const LOBBY: &str = "lobby";
/// Each loaded connection adds to every handshake; this many add about a millisecond.
const ALL_KEPT_UP_TO: usize = 128;
const KEPT_AMONG_MORE: usize = 8;
/// A branch's second try comes within a round or two of its first.
const AWAITED: Duration = Duration::from_secs(70);
const CHECK_EVERY: Duration = Duration::from_secs(10);

pub async fn serve(shared: &Shared, charon: &mut Charon) -> Result<Infallible> {
    let (mut events, mut vici) = (charon.connect().await?, charon.connect().await?);
    for event in ["ike-updown", "child-updown", "ike-rekey"] {
        events.subscribe(event).await?;
    }
    vici.subscribe("list-sa").await?;
    let keys = Keys::held_by(&mut vici, &charon.record.socket).await?;
    let mut session = Session { shared, vici, keys, connections: HashMap::new() };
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
            event = events.event() => session.follow(&event?).await?,
            due = session.keys.next_due() => session.keys.load(&mut session.vici, due?).await?,
            () = tokio::time::sleep(CHECK_EVERY) => {
                session.vici.request("version", &Section::default()).await?;
                session.unload_spare().await?;
            }
        }
    }
}

struct Session<'a> {
    shared: &'a Shared,
    vici: Vici,
    keys: Keys,
    /// The connections that charon has, each with when it stops being awaited.
    connections: HashMap<String, Instant>,
}

impl Session<'_> {
    async fn take_over(&mut self) -> Result<()> {
        let nothing = Section::default();
        for name in self.vici.request("get-conns", &nothing).await?.list("conns") {
            self.connections.insert(name.to_owned(), Instant::now());
        }
        self.connections.remove(LOBBY);
        // Their subnets or the controller's id may have changed. Tunnels do not notice.
        for name in self.connections.keys().cloned().collect::<Vec<_>>() {
            self.unload(&name).await?;
        }
        self.load(LOBBY, None).await?;
        for (connection, ike) in sa::list(&mut self.vici).await? {
            if ike.sections_of("child-sas").next().is_some() {
                self.opened(&connection, &ike).await?;
            }
        }
        Ok(())
    }

    async fn load_enrolment(&mut self) -> Result<()> {
        let wanted: HashMap<String, Branch> = {
            let roster = self.shared.roster.borrow();
            roster.enrolment().branches().map(|branch| (handle(branch), branch.clone())).collect()
        };
        for name in &self.keys.take_on(&mut self.vici, &wanted).await? {
            self.unload(name).await?;
            // Unloading leaves a tunnel passing traffic. With no such tunnel, charon refuses.
            let _ = self.terminate("ike", name).await;
            let _ = self
                .vici
                .request("unload-pool", &Section::default().with("name", name.as_str()))
                .await;
        }
        for (name, branch) in &wanted {
            if wanted.len() <= ALL_KEPT_UP_TO && !self.connections.contains_key(name) {
                self.load(name, Some(branch)).await?;
            }
        }
        Ok(())
    }

    async fn follow(&mut self, event: &Section) -> Result<()> {
        let up = event.text("up") == Some("yes");
        for (connection, ike) in event.sections() {
            let has_child = ike.sections_of("child-sas").next().is_some();
            let named = |name| ike.sections().find(|(other, _)| *other == name).map(|(_, sa)| sa);
            if let (Some(old), Some(new)) = (named("old"), named("new")) {
                if self.closed(old) {
                    self.opened(connection, new).await?;
                }
            } else if up && connection == LOBBY {
                self.admit(ike).await?;
            } else if up && has_child {
                self.opened(connection, ike).await?;
            } else if !up && self.closed(ike) {
                tracing::info!("{} has disconnected", ike.text("remote-id").unwrap_or_default());
            }
        }
        Ok(())
    }

    /// The branch has proved who it is, and will now try again.
    async fn admit(&mut self, ike: &Section) -> Result<()> {
        let branch =
            self.shared.roster.borrow().with_id(ike.text("remote-id").unwrap_or_default()).cloned();
        let Some(branch) = branch else { return Ok(()) };
        let name = handle(&branch);
        if !self.connections.contains_key(&name) {
            self.load(&name, Some(&branch)).await?;
        }
        self.connections.insert(name, Instant::now() + AWAITED);
        Ok(())
    }

    async fn opened(&mut self, connection: &str, ike: &Section) -> Result<()> {
        let (id, number) =
            (ike.text("remote-id").unwrap_or_default(), ike.text("uniqueid").unwrap_or_default());
        let current =
            self.shared.roster.borrow().with_id(id).is_some_and(|it| handle(it) == connection);
        if !current {
            // It was revoked in the middle of its handshake, or while no controller ran.
            let _ = self.terminate("ike-id", number).await;
            return Ok(());
        }
        self.shared.roster.borrow_mut().opened(id, number.parse()?);
        self.shared.arrivals.send_replace(());
        self.connections.entry(connection.to_owned()).and_modify(|until| *until = Instant::now());
        self.unload_spare().await
    }

    fn closed(&self, ike: &Section) -> bool {
        let number =
            ike.text("uniqueid").and_then(|number| number.parse().ok()).unwrap_or_default();
        self.shared.roster.borrow_mut().closed(ike.text("remote-id").unwrap_or_default(), number)
    }

    async fn load(&mut self, name: &str, branch: Option<&Branch>) -> Result<()> {
        let own = &self.shared.config.own;
        let subnets = own.subnets.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let values = [
            ("local_id", Some(own.id.to_string())),
            ("remote_id", branch.map(|branch| branch.id.to_string())),
            ("pool", branch.map(|_| name.to_owned())),
            ("subnets", branch.map(|_| subnets)),
            ("esp", branch.map(|_| ESP.to_owned())),
            ("reqid", branch.map(|branch| reqid(branch.management_ip).to_string())),
        ];
        if let Some(branch) = branch {
            let pool = Section::default()
                .with("addrs", ipnet::IpNet::from(branch.management_ip).to_string());
            self.vici.request("load-pool", &Section::default().with_section(name, pool)).await?;
            self.connections.insert(name.to_owned(), Instant::now());
        }
        for (_, connection) in Section::from_template(TEMPLATE, &values)?.sections_of("connections")
        {
            swanctl::load_connection(&mut self.vici, name, connection, "").await?;
        }
        Ok(())
    }

    async fn unload_spare(&mut self) -> Result<()> {
        let kept =
            if self.keys.count() <= ALL_KEPT_UP_TO { ALL_KEPT_UP_TO } else { KEPT_AMONG_MORE };
        let (spare, now) = (self.connections.len().saturating_sub(kept), Instant::now());
        let unawaited = self.connections.iter().filter(|(_, until)| **until <= now).take(spare);
        for name in unawaited.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.unload(&name).await?;
        }
        Ok(())
    }

    async fn unload(&mut self, name: &str) -> Result<()> {
        if self.connections.remove(name).is_some() {
            self.vici.request("unload-conn", &Section::default().with("name", name)).await?;
        }
        Ok(())
    }

    /// Tells the branch, but does not wait for its answer.
    async fn terminate(&mut self, by: &str, which: &str) -> Result<Section> {
        self.vici
            .request("terminate", &Section::default().with(by, which).with("force", "yes"))
            .await
    }
}

fn reqid(address: IpAddr) -> u32 {
    let bits = match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => address.to_bits() as u32,
    };
    REQIDS.start() | bits & (REQIDS.end() - REQIDS.start())
}
