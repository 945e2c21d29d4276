//! Gives charon the branches' keys.
//!
//! charon compares each new key with all that it has, so tens of thousands take it minutes. They
//! are loaded between other work, and a branch that calls meanwhile has its key loaded next.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::controller::enrolment::Branch;
use crate::ipsec::settings::Section;
use crate::ipsec::vici::Vici;
use crate::model::text::fingerprint;

/// These are in place before `enroll` returns.
const LOADED_AT_ONCE: usize = 256;
/// charon cannot list more than 26,000 keys. So while it has exactly the right ones, it also has a
/// pool of this name, which no connection uses, and whose one address is their checksum.
const RECEIPT: &str = "keys";

/// By handle.
pub type Wanted = HashMap<String, Branch>;

pub struct Keys {
    socket: PathBuf,
    /// The handles of all that are loaded or in the backlog.
    handles: HashSet<String>,
    /// By identity, in lower case.
    backlog: BTreeMap<String, Branch>,
    /// While there is a backlog: charon's log, which alone tells whose key it lacked.
    log: Option<Vici>,
}

/// Names a branch's key, pool and connection. It changes when any of them must, so what charon
/// has under another name is outdated.
pub fn handle(branch: &Branch) -> String {
    let address = branch.management_ip.to_string();
    let all = [branch.key.reveal(), branch.id.as_bytes(), address.as_bytes()].concat();
    format!("b{:016x}", fingerprint(all))
}

/// The message for `load-shared`.
pub fn message(handle: &str, branch: &Branch) -> Section {
    let key = Section::default().with("id", handle).with("type", "IKE");
    // With the controller's id as an owner too, this key would prove any branch.
    key.with("data", branch.key.reveal()).with_list("owners", [&*branch.id])
}

impl Keys {
    /// Keeps an adopted charon's keys if they are the `wanted` ones. Tunnels need none of them.
    pub async fn take_over(vici: &mut Vici, socket: &Path, wanted: Wanted) -> Result<Self> {
        let handles = wanted.keys().cloned().collect();
        let mut keys = Self { socket: socket.into(), handles, backlog: BTreeMap::new(), log: None };
        let pools = vici.request("get-pools", &Section::default().with("name", RECEIPT)).await?;
        let receipt = pools.sections().find_map(|(_, pool)| pool.text("base")?.parse().ok());
        if receipt != Some(keys.checksum()) {
            withdraw_receipt(vici).await?;
            vici.request("clear-creds", &Section::default()).await?;
            keys.backlog = wanted.into_values().map(|it| (it.id.to_lowercase(), it)).collect();
        }
        Ok(keys)
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    pub fn handles(&self) -> impl Iterator<Item = &str> {
        self.handles.iter().map(String::as_str)
    }

    pub fn covers(&self, handle: &str) -> bool {
        self.handles.contains(handle)
    }

    /// Unloads all other keys, and returns their handles.
    pub async fn apply(&mut self, vici: &mut Vici, wanted: &Wanted) -> Result<Vec<String>> {
        withdraw_receipt(vici).await?;
        let outdated: Vec<_> = self.handles.extract_if(|name| !wanted.contains_key(name)).collect();
        for name in &outdated {
            vici.request("unload-shared", &Section::default().with("id", name.as_str())).await?;
        }
        self.backlog.retain(|_, branch| wanted.contains_key(&handle(branch)));
        for (_, branch) in wanted.iter().filter(|(name, _)| self.handles.insert(name.to_string())) {
            self.backlog.insert(branch.id.to_lowercase(), branch.clone());
        }
        for _ in 0..LOADED_AT_ONCE {
            let Some((_, branch)) = self.backlog.pop_first() else { break };
            load_key(vici, &branch).await?;
        }
        if !self.backlog.is_empty() && self.log.is_none() {
            tracing::info!("loading {} more keys into charon", self.backlog.len());
            let log = Vici::connect(&self.socket).await?.with_timeout(vici.limit());
            self.log.insert(log).subscribe("log").await?;
        }
        self.finish_if_done(vici).await.map(|()| outdated)
    }

    /// The branch whose key to load next, if any. Safe to cancel; with no backlog, never ready.
    pub async fn next_due(&mut self) -> Result<Option<Branch>> {
        let Some(log) = &mut self.log else { return std::future::pending().await };
        tokio::select! {
            biased;
            line = log.event() => {
                let line = line?;
                let caller = line.text("msg").and_then(identity_without_a_key);
                Ok(caller.and_then(|id| self.backlog.remove(&id.to_lowercase())))
            }
            () = std::future::ready(()) => Ok(self.backlog.pop_first().map(|(_, branch)| branch)),
        }
    }

    pub async fn load(&mut self, vici: &mut Vici, due: Option<Branch>) -> Result<()> {
        let Some(branch) = due else { return Ok(()) };
        load_key(vici, &branch).await?;
        self.finish_if_done(vici).await
    }

    async fn finish_if_done(&mut self, vici: &mut Vici) -> Result<()> {
        if !self.backlog.is_empty() {
            return Ok(());
        }
        let receipt = Section::default().with("addrs", format!("{}/128", self.checksum()));
        vici.request("load-pool", &Section::default().with_section(RECEIPT, receipt)).await?;
        if self.log.take().is_some() {
            tracing::info!("charon has all {} keys", self.count());
        }
        Ok(())
    }

    /// Within the prefix that is set aside for discarding.
    fn checksum(&self) -> Ipv6Addr {
        let sum = self.handles.iter().fold(0, |sum, handle| sum ^ fingerprint(handle));
        Ipv6Addr::from_bits(0x100 << 112 | u128::from(sum))
    }
}

async fn load_key(vici: &mut Vici, branch: &Branch) -> Result<()> {
    vici.request("load-shared", &message(&handle(branch), branch)).await.map(drop)
}

async fn withdraw_receipt(vici: &mut Vici) -> Result<()> {
    // charon refuses if it has none.
    vici.request_all(&[("unload-pool", Section::default().with("name", RECEIPT))]).await.map(drop)
}

/// Anyone can claim an identity, but gains no more than the order in which keys are loaded.
fn identity_without_a_key(line: &str) -> Option<&str> {
    line.strip_prefix("no shared key found for '")?.strip_suffix('\'')?.rsplit("' - '").next()
}
