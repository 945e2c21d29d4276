//! Fetches and stores certificate revocation lists. charon checks certificates against the lists,
//! but has no network over which to fetch them itself.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_model::endpoint::HttpUrl;
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, pem};
use x509_cert::ext::pkix::CrlDistributionPoints;
use x509_cert::ext::pkix::name::{DistributionPointName, GeneralName};

use super::settings::Section;
use super::vici::Vici;
use crate::net::http;

const FORMAT: Format = Format { kind: "crls", version: 1 };
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The size limit for a revocation list. charon gets each list as one value in a VICI message, and
/// a value cannot be larger than this.
const MAX_BYTES: usize = u16::MAX as usize;
const MAX_LISTS: usize = 8;

/// A revocation list, in DER.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct List(#[serde(with = "hex")] Vec<u8>);

/// The latest revocation list fetched from each URL, kept in memory and on disk.
pub struct Lists {
    file: Sealed,
    writer: Writer,
    lists: RefCell<BTreeMap<String, List>>,
}

/// The result of fetching the revocation lists.
#[derive(Default)]
pub struct Fetched {
    /// Whether a newly fetched list names one of the controller's certificates. vsup does not
    /// verify the list's signature, so only charon can tell whether the list is genuine.
    pub may_revoke: bool,
    pub problem: Option<String>,
}

impl Lists {
    pub fn open(state_dir: &Path, writer: Writer) -> Self {
        let file = Sealed::durable(FORMAT, &state_dir.join("crls"));
        let stored = file.read().inspect_err(|error| tracing::warn!("{error:#}"));
        Self { file, writer, lists: RefCell::new(stored.ok().flatten().unwrap_or_default()) }
    }

    pub fn all(&self) -> Vec<Vec<u8>> {
        self.lists.borrow().values().map(|list| list.0.clone()).collect()
    }

    /// Fetches the revocation lists that the controller's certificates refer to. The certificates
    /// are read from the charon at `socket`, so call this after its handshake.
    pub async fn fetch_for(&self, socket: &Path) -> Result<Fetched> {
        let mut vici = Vici::connect(socket).await?;
        let filter = Section::default().with("type", "X509");
        let listed = vici.list("list-certs", "list-cert", &filter).await?;
        let others = listed.iter().filter(|entry| entry.text("has_privkey") != Some("yes"));
        let others = others.filter_map(|entry| Certificate::from_der(entry.bytes("data")?).ok());
        let certificates: Vec<_> = others.collect();
        Ok(self.fetch(certificates.iter().flat_map(urls_in).collect(), &certificates).await)
    }

    /// Fetches every stored revocation list again, since a certificate that was only suspended (put
    /// on hold) may have been taken off its list.
    pub async fn fetch_again(&self) {
        let urls = self.lists.borrow().keys().cloned().collect();
        self.fetch(urls, &[]).await;
    }

    async fn fetch(&self, urls: BTreeSet<String>, certificates: &[Certificate]) -> Fetched {
        let fetches = urls.iter().take(MAX_LISTS).map(async |url| {
            let fetched = tokio::time::timeout(FETCH_TIMEOUT, download(url)).await;
            let (list, parsed) = fetched
                .unwrap_or_else(|late| Err(late.into()))
                .with_context(|| format!("cannot fetch the revocation list {url}"))?;
            let mut lists = self.lists.borrow_mut();
            if lists.insert(url.clone(), list.clone()) == Some(list) {
                return Ok(false);
            }
            if lists.len() > MAX_LISTS {
                lists.retain(|url, _| urls.contains(url));
            }
            let file = self.file.clone();
            let lists = lists.clone();
            self.writer.submit("crls", move || file.write(&lists));
            anyhow::Ok(certificates.iter().any(|certificate| revokes(&parsed, certificate)))
        });
        let mut fetched = Fetched::default();
        for outcome in join_all(fetches).await {
            match outcome {
                Ok(may_revoke) => fetched.may_revoke |= may_revoke,
                Err(error) => fetched.problem = Some(format!("{error:#}")),
            }
        }
        fetched
    }
}

async fn download(url: &str) -> Result<(List, CertificateList)> {
    let url: HttpUrl = url.parse().map_err(anyhow::Error::msg)?;
    let request = http::client(&url, Default::default()).await?.get(url.reveal().clone());
    let response = request.send().await.and_then(|response| response.error_for_status());
    let body = http::body(response.map_err(http::cause)?, MAX_BYTES).await?;
    let der = pem::decode_vec(&body).map_or(body.clone(), |(_, der)| der);
    let parsed = CertificateList::from_der(&der).ok().context("the answer is not a CRL")?;
    Ok((List(der), parsed))
}

fn urls_in(certificate: &Certificate) -> Vec<String> {
    let points = certificate.tbs_certificate().get_extension::<CrlDistributionPoints>();
    let points = points.ok().flatten().into_iter().flat_map(|(_, points)| points.0);
    let names = points.flat_map(|point| match point.distribution_point {
        Some(DistributionPointName::FullName(names)) => names,
        _ => Vec::new(),
    });
    let urls = names.filter_map(|name| match name {
        GeneralName::UniformResourceIdentifier(url) => Some(url.to_string()),
        _ => None,
    });
    urls.filter(|url| url.starts_with("http")).collect()
}

fn revokes(list: &CertificateList, certificate: &Certificate) -> bool {
    let list = &list.tbs_cert_list;
    let certificate = certificate.tbs_certificate();
    let mut entries = list.revoked_certificates.iter().flatten();
    list.issuer == *certificate.issuer()
        && entries.any(|entry| entry.serial_number == *certificate.serial_number())
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, BTreeMap<String, List>);
}
