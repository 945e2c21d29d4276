//! Resolves a controller's name without relying on the appliance's own resolver, which may be one
//! of the broken services.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, select_ok};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use tokio::time::timeout;

use super::carrier::{self, Carrier};
use crate::model::endpoint::{Host, HostPort};
use crate::net;
use crate::store::sealed::{Format, Sealed};
use crate::store::writer::Writer;

const FORMAT: Format = Format { kind: "names", version: 1 };
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
const RESEND_AFTER: Duration = Duration::from_millis(700);
const MAX_ADDRESSES: usize = 8;

pub struct Resolver {
    file: Sealed,
    writer: Writer,
    last_answers: RefCell<BTreeMap<String, Vec<IpAddr>>>,
}

impl Resolver {
    pub fn open(state_dir: &Path, writer: Writer) -> Self {
        let file = Sealed::durable(FORMAT, &state_dir.join("names"));
        let stored = file.read().inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file, writer, last_answers: RefCell::new(stored.ok().flatten().unwrap_or_default()) }
    }

    /// Asks `servers` and the host's resolver at once. If none answers, the last answer stands.
    pub async fn resolve(&self, name: &str, servers: &[carrier::Path]) -> Result<Vec<IpAddr>> {
        let target = HostPort { host: Host::Name(name.to_owned()), port: 0 };
        let by_host = async {
            // A broken local resolver may answer at once, and wrongly.
            if !servers.is_empty() {
                tokio::time::sleep(RESEND_AFTER).await;
            }
            Ok(net::addresses(&target).await?.iter().map(|found| found.ip()).collect())
        };
        let mut asks: Vec<LocalBoxFuture<Result<Vec<IpAddr>>>> = vec![by_host.boxed_local()];
        asks.extend(servers.iter().map(|server| ask(*server, name).boxed_local()));
        if let Ok(Ok((addresses, _))) = timeout(REPLY_TIMEOUT, select_ok(asks)).await {
            return Ok(self.keep(name, addresses));
        }
        let last = self.last_answers.borrow().get(name).cloned();
        last.with_context(|| format!("cannot resolve {name}: no DNS server gave an address"))
    }

    fn keep(&self, name: &str, mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
        addresses.sort();
        addresses.dedup();
        addresses.truncate(MAX_ADDRESSES);
        let mut answers = self.last_answers.borrow_mut();
        if answers.insert(name.to_owned(), addresses.clone()).as_ref() != Some(&addresses) {
            let (file, answers) = (self.file.clone(), answers.clone());
            self.writer.submit("names", move || file.write(&answers));
        }
        addresses
    }
}

/// Asks for addresses of the family in which the server is reached.
async fn ask(server: carrier::Path, name: &str) -> Result<Vec<IpAddr>> {
    let (id, kind) = (fastrand::u16(..), if server.local.is_ipv4() { TYPE::A } else { TYPE::AAAA });
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let query = query.build_bytes_vec()?;

    let mut carrier = Carrier::open(server)?;
    loop {
        carrier.send(53, &query);
        let Ok((_, reply)) = timeout(RESEND_AFTER, carrier.receive()).await else {
            carrier.went_unanswered();
            continue;
        };
        let reply = Packet::parse(&reply)?;
        ensure!(reply.id() == id, "the reply is to another query");
        let addresses = reply.answers.iter().filter_map(|answer| match &answer.rdata {
            RData::A(record) => Some(IpAddr::from(Ipv4Addr::from(record.address))),
            RData::AAAA(record) => Some(IpAddr::from(Ipv6Addr::from(record.address))),
            _ => None,
        });
        let addresses: Vec<_> = addresses.collect();
        ensure!(!addresses.is_empty(), "{name} has no address");
        return Ok(addresses);
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<BTreeMap<String, Vec<IpAddr>>>();
}
