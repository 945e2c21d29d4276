//! One VICI connection to charon: turns charon's messages into events for the admission policy, and
//! carries out the policy's actions.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::oneshot;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_rescue::ipsec::charon::Charon;
use vsup_rescue::ipsec::settings::Section;
use vsup_rescue::ipsec::vici::Vici;
use vsup_rescue::ipsec::{sa, vici};

use super::refusals::Refusal;
use super::requests::{CHECKSUM_POOL, Message, Own};
use super::{Gateway, RESPONDER, addresses, dhcp, refusals, requests};
use crate::decide;
use crate::policy::admission;
use crate::policy::admission::{Action, Admission, Event, IkeSa, Inventory};

const FORMAT: Format = Format { kind: "lobby", version: 1 };
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// How long charon may take to reply. The limit is generous, because many simultaneous handshakes
/// delay replies for seconds, and replacing charon would cut every tunnel.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const EVENTS_AT_ONCE: usize = 4096;

struct Session {
    gateway: Rc<Gateway>,
    own: Own,
    vici: Vici,
    dhcp: Option<dhcp::Server>,
    dhcp_ignored: Sender<String>,
    file: Sealed,
    /// The requests that are yet to be sent to charon. They go in batches because, under load, each
    /// round trip to charon waits behind all pending handshakes.
    batch: Vec<Message>,
    /// The age of each tunnel in charon's latest listing, keyed by the `uniqueid` of its IKE SA.
    ages: HashMap<u32, Duration>,
}

pub async fn serve(
    gateway: &Rc<Gateway>,
    charon: &mut Charon,
    log: &mut Receiver<String>,
) -> Result<Infallible> {
    // Start the DHCP server before connecting to charon. A charon that was already running may be
    // too busy to answer, with its threads held by handshakes that wait for a lease.
    let needs_leases = admission::needs_leases(&gateway.roster.branches.borrow());
    let (dhcp_ignored, mut ignored) = mpsc::channel(EVENTS_AT_ONCE);
    let dhcp = if needs_leases {
        dhcp::Server::start(gateway.clone(), dhcp_ignored.clone()).ok()
    } else {
        None
    };
    let mut events = charon.connect().await?.with_timeout(REPLY_TIMEOUT);
    for event in ["ike-updown", "child-updown", "ike-rekey"] {
        events.subscribe(event).await?;
    }
    let mut session = Session {
        gateway: gateway.clone(),
        own: Own {
            controller: addresses::serve_subnets(gateway, charon.record.esp).await?,
            join_pool: gateway.config.join_pool(),
            management_address: gateway.config.management_address,
            certified: None,
        },
        vici: charon.connect().await?.with_timeout(REPLY_TIMEOUT),
        dhcp,
        dhcp_ignored,
        file: Sealed::for_this_boot(FORMAT, &gateway.config.dirs.run.join("lobby")),
        batch: Vec::new(),
        ages: HashMap::new(),
    };
    let found = session.inventory().await?;
    let mut enrolled = gateway.roster.enrolled.subscribe();
    let pool = gateway.config.pool.addr();
    let (mut policy, mut actions, mut wait) = decide(|cx| {
        Admission::attach(
            cx,
            &mut gateway.roster.branches.borrow_mut(),
            *enrolled.borrow(),
            pool,
            found,
        )
    });
    let mut inbox = VecDeque::new();
    let mut catching_up: Vec<oneshot::Sender<()>> = Vec::new();
    loop {
        for answer in session.carry_out(actions).await?.into_iter().rev() {
            inbox.push_front(answer);
        }
        while inbox.is_empty() {
            for waiting in catching_up.drain(..) {
                let _ = waiting.send(());
            }
            session.send().await?;
            tokio::select! {
                biased;
                exit = charon.child.wait() => bail!("charon ended: {exit}"),
                _ = enrolled.changed() => inbox.push_back(Event::Enrolled(*enrolled.borrow_and_update())),
                () = gateway.roster.has_catch_up.notified() => {
                    // charon sends its answer after all the events that it had for this connection.
                    catching_up = gateway.roster.catching_up.take();
                    let nothing = Section::default();
                    let asking = events.streamed("version", &nothing, |event| inbox.extend(sa_events(&event)));
                    vici::within(REPLY_TIMEOUT, asking).await?;
                }
                first = events.event() => {
                    let waiting = std::iter::from_fn(|| events.event().now_or_never());
                    for event in std::iter::once(first).chain(waiting).take(EVENTS_AT_ONCE) {
                        inbox.extend(sa_events(&event?));
                    }
                }
                Some(id) = ignored.recv() => {
                    gateway.saw_refused_identity(&id);
                    inbox.push_back(Event::DhcpIgnored(id));
                }
                Some(line) = log.recv() => match refusals::parse(&line) {
                    Some(Refusal::WrongKey(id)) => {
                        gateway.saw_wrong_key(id);
                        gateway.saw_refused_identity(id);
                    }
                    Some(Refusal::KeyMissing(id)) => {
                        gateway.saw_refused_identity(id);
                        inbox.push_back(Event::KeyMissing(id.into()));
                    }
                    Some(Refusal::NoLease) => inbox.push_back(Event::DhcpTimedOut),
                    None => {}
                },
                () = std::future::ready(()), if wait.is_zero() => inbox.push_back(Event::Tick),
                () = tokio::time::sleep(wait.min(CHECK_EVERY)) => {
                    session.batch.push(("version", Section::default()));
                    inbox.push_back(Event::Tick);
                }
            }
        }
        let event = inbox.pop_front().unwrap_or(Event::Tick);
        ((), actions, wait) =
            decide(|cx| policy.handle(cx, &mut gateway.roster.branches.borrow_mut(), event));
    }
}

impl Session {
    async fn inventory(&mut self) -> Result<Inventory> {
        self.vici.subscribe("list-sa").await?;
        let pools =
            self.vici.request("get-pools", &Section::default().with("name", CHECKSUM_POOL)).await?;
        let mut ask = async |what| self.vici.request(what, &Section::default()).await;
        Ok(Inventory {
            version: ask("version").await?.text("version").unwrap_or_default().to_owned(),
            has_dhcp_plugin: ask("stats")
                .await?
                .list("plugins")
                .any(|plugin| plugin == dhcp::PLUGIN),
            connections: ask("get-conns").await?.list("conns").map(String::from).collect(),
            key_checksum: pools.sections().find_map(|(_, pool)| pool.text("base")?.parse().ok()),
            record: self.file.read().ok().flatten().unwrap_or_default(),
        })
    }

    /// Carries out the actions. Returns the resulting events, which the policy must get before any
    /// other event.
    async fn carry_out(&mut self, actions: Vec<Action>) -> Result<Vec<Event>> {
        self.gateway.report_tunnels(&std::mem::take(&mut self.ages));
        let mut answers = Vec::new();
        for action in actions {
            if !matches!(
                action,
                Action::Charon(_)
                    | Action::Connected(_)
                    | Action::JoinerConnected
                    | Action::Info(_)
            ) {
                self.send().await?;
            }
            match action {
                Action::Charon(request) => {
                    self.batch.extend(requests::messages(&mut self.own, request)?)
                }
                Action::ListSas => {
                    let listed = sa::list(&mut self.vici).await?;
                    self.ages = listed.iter().filter_map(|(_, sa)| age(sa)).collect();
                    answers.push(Event::Listed(
                        listed.iter().map(|(name, sa)| ike_sa(name, sa)).collect(),
                    ));
                }
                Action::Store(record) => {
                    self.file.write(&record).unwrap_or_else(|error| tracing::warn!("{error:#}"))
                }
                Action::ServeDhcp(true) if self.dhcp.is_some() => {}
                Action::ServeDhcp(true) => {
                    match dhcp::Server::start(self.gateway.clone(), self.dhcp_ignored.clone()) {
                        Ok(server) => self.dhcp = Some(server),
                        Err(error) => answers.push(Event::DhcpFailed(format!("{error:#}"))),
                    }
                }
                Action::ServeDhcp(false) => self.dhcp = None,
                Action::Confirm(serial) => {
                    self.gateway.roster.loaded.send_replace(serial);
                    self.gateway.warnings.set(RESPONDER, None);
                    self.gateway.takes_tunnels.set(true);
                }
                Action::Connected(name) => self.gateway.saw_tunnel(&name),
                Action::JoinerConnected => self.gateway.roster.connects.send_replace(()),
                Action::Info(text) => tracing::info!("{text}"),
                Action::Warn(text) => tracing::warn!("{text}"),
            }
        }
        Ok(answers)
    }

    async fn send(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        let answers = self.vici.request_all(&batch).await?;
        for ((command, _), answer) in batch.iter().zip(answers) {
            if !requests::may_be_refused(command) {
                answer?;
            }
        }
        Ok(())
    }
}

fn sa_events(event: &Section) -> impl Iterator<Item = Event> {
    event.sections().map(|(connection, sa)| {
        let named = |name| Some(ike_sa(connection, sa.sections().find(|(key, _)| *key == name)?.1));
        match (named("old").zip(named("new")), event.text("up")) {
            (Some((old, new)), _) => Event::Rekeyed { old, new },
            (None, Some("yes")) => Event::Up(ike_sa(connection, sa)),
            (None, _) => Event::Down(ike_sa(connection, sa)),
        }
    })
}

fn age(sa: &Section) -> Option<(u32, Duration)> {
    let seconds = sa.text("established")?.parse().ok()?;
    Some((sa.text("uniqueid")?.parse().ok()?, Duration::from_secs(seconds)))
}

fn ike_sa(connection: &str, sa: &Section) -> IkeSa {
    let host: Option<IpAddr> = sa.text("remote-host").and_then(|text| text.parse().ok());
    let port: Option<u16> = sa.text("remote-port").and_then(|text| text.parse().ok());
    IkeSa {
        connection: connection.to_owned(),
        number: sa.text("uniqueid").and_then(|text| text.parse().ok()).unwrap_or_default(),
        remote_id: sa.text("remote-id").unwrap_or_default().to_owned(),
        remote: host.zip(port).map(SocketAddr::from),
        addresses: sa.list("remote-vips").filter_map(|text| text.parse().ok()).collect(),
        has_child: sa.sections_of("child-sas").next().is_some(),
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(
        FORMAT,
        admission::shared_connection::SharedConnectionRecord
    );
}
