//! Resolves a controller's name without relying on the appliance's own resolver, which may be one
//! of the broken services.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use tokio::time::{Instant, timeout, timeout_at};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_model::endpoint::{Host, HostPort};

use super::gauge::Gauge;
use super::ipv6::{IPV4_ONLY, Nat64};
use super::path;
use super::udp::Udp;
use crate::net;

const FORMAT: Format = Format { kind: "names", version: 1 };
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for the other address family after the first DNS answer (RFC 8305, section 3).
const RESOLUTION_DELAY: Duration = Duration::from_millis(50);
const RESEND_AFTER: Duration = Duration::from_millis(700);
const MAX_ADDRESSES: usize = 8;

pub struct Resolver {
    file: Sealed,
    writer: Writer,
    answers: RefCell<BTreeMap<String, Vec<IpAddr>>>,
}

impl Resolver {
    pub fn open(state_dir: &Path, writer: Writer) -> Self {
        let file = Sealed::durable(FORMAT, &state_dir.join("names"));
        let stored = file.read().inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file, writer, answers: RefCell::new(stored.ok().flatten().unwrap_or_default()) }
    }

    /// Returns the addresses to which `name` resolved earlier, the latest first. Some may be wrong,
    /// such as an answer from a captive portal.
    pub fn known(&self, name: &str) -> Vec<IpAddr> {
        self.answers.borrow().get(name).cloned().unwrap_or_default()
    }

    /// Resolves `name` to IPv4 and IPv6 addresses, by asking `servers` and the host's resolver in
    /// parallel. Returns an empty list if none gives an address within `limit`.
    pub async fn resolve(
        &self,
        name: &str,
        servers: &[path::Path],
        limit: Duration,
        gauge: &Rc<Gauge>,
    ) -> Vec<IpAddr> {
        let found = look_up(name, &[TYPE::A, TYPE::AAAA], servers, limit, gauge).await;
        let found = in_alternate_families(found);
        self.keep(name, &found);
        found
    }

    fn keep(&self, name: &str, found: &[IpAddr]) {
        let mut known = self.known(name);
        if found.iter().all(|address| known.contains(address)) {
            return;
        }
        known.retain(|address| !found.contains(address));
        known.splice(..0, found.iter().copied());
        known.truncate(2 * MAX_ADDRESSES);
        self.answers.borrow_mut().insert(name.to_owned(), known);
        let file = self.file.clone();
        let answers = self.answers.borrow().clone();
        self.writer.submit("names", move || file.write(&answers));
    }
}

/// Finds a NAT64 by asking `servers` and the host's resolver, as RFC 7050 has it.
pub async fn find_nat64(servers: &[path::Path], gauge: &Rc<Gauge>) -> Option<Nat64> {
    let found = look_up(IPV4_ONLY, &[TYPE::AAAA], servers, REPLY_TIMEOUT, gauge).await;
    found.into_iter().find_map(|address| match address {
        IpAddr::V4(_) => None,
        IpAddr::V6(address) => Nat64::behind(address),
    })
}

async fn look_up(
    name: &str,
    kinds: &[TYPE],
    servers: &[path::Path],
    limit: Duration,
    gauge: &Rc<Gauge>,
) -> Vec<IpAddr> {
    let target = HostPort { host: Host::Name(name.to_owned()), port: 0 };
    let by_host = async {
        // Give `servers` a head start, since a broken local resolver may answer at once, and
        // wrongly.
        if !servers.is_empty() {
            tokio::time::sleep(RESEND_AFTER).await;
        }
        Ok(gauge.time(net::addresses(&target)).await?.iter().map(|found| found.ip()).collect())
    };
    let mut asks: FuturesUnordered<_> = [by_host.boxed_local()].into_iter().collect();
    for kind in kinds {
        asks.extend(servers.iter().map(|server| ask(*server, name, *kind, gauge).boxed_local()));
    }
    let mut found = Vec::<IpAddr>::new();
    let mut deadline = Instant::now() + limit;
    while let Ok(Some(answer)) = timeout_at(deadline, asks.next()).await {
        found.extend(answer.unwrap_or_default());
        if !found.is_empty() {
            deadline = deadline.min(Instant::now() + RESOLUTION_DELAY);
        }
    }
    found
}

/// Orders the addresses so that the families alternate. A broken family then delays the other only
/// a little (RFC 8305, section 4).
fn in_alternate_families(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let sorted = BTreeSet::from_iter(addresses);
    let rank_in_family = |address: &IpAddr| {
        sorted.range(..address).filter(|other| other.is_ipv4() == address.is_ipv4()).count()
    };
    let mut addresses = Vec::from_iter(sorted.iter().copied());
    addresses.sort_by_cached_key(rank_in_family);
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

async fn ask(server: path::Path, name: &str, kind: TYPE, gauge: &Rc<Gauge>) -> Result<Vec<IpAddr>> {
    let id = fastrand::u16(..);
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let query = query.build_bytes_vec()?;

    let mut udp = Udp::open(server, gauge.clone())?;
    let asked = Instant::now();
    loop {
        udp.send(53, &query);
        let Ok((_, reply)) = timeout(RESEND_AFTER, udp.receive()).await else {
            udp.went_unanswered();
            continue;
        };
        let reply = Packet::parse(&reply)?;
        ensure!(reply.id() == id, "the reply is to another query");
        gauge.answered(asked);
        let addresses = reply.answers.iter().filter_map(|answer| match &answer.rdata {
            RData::A(record) => Some(IpAddr::from(Ipv4Addr::from(record.address))),
            RData::AAAA(record) => Some(IpAddr::from(Ipv6Addr::from(record.address))),
            _ => None,
        });
        return Ok(addresses.collect());
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, BTreeMap<String, Vec<IpAddr>>);
}
