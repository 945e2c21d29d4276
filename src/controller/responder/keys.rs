//! Gives charon the branches' keys.
//!
//! charon compares each new key with all that it has, so tens of thousands take it minutes. They
//! are loaded between other work, and a branch that calls meanwhile has its key loaded next.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::controller::enrolment::Branch;
use crate::model::text::fingerprint;
use crate::tunnel::settings::Section;
use crate::tunnel::vici::Vici;

/// These are in place before `enroll` returns.
const LOADED_AT_ONCE: usize = 256;

pub struct Keys {
    socket: PathBuf,
    /// By handle.
    loaded: HashSet<String>,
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
    pub async fn held_by(vici: &mut Vici, socket: &Path) -> Result<Self> {
        let held = vici.request("get-shared", &Section::default()).await?;
        let loaded = held.list("keys").map(String::from).collect();
        Ok(Self { socket: socket.to_owned(), loaded, backlog: BTreeMap::new(), log: None })
    }

    pub fn count(&self) -> usize {
        self.loaded.len() + self.backlog.len()
    }

    /// `wanted` is by handle. Unloads all other keys, and returns their handles.
    pub async fn take_on(
        &mut self,
        vici: &mut Vici,
        wanted: &HashMap<String, Branch>,
    ) -> Result<Vec<String>> {
        let outdated: Vec<_> = self.loaded.extract_if(|name| !wanted.contains_key(name)).collect();
        for name in &outdated {
            vici.request("unload-shared", &Section::default().with("id", name.as_str())).await?;
        }
        let missing = wanted.iter().filter(|(name, _)| !self.loaded.contains(*name));
        self.backlog = missing.map(|(_, it)| (it.id.to_lowercase(), it.clone())).collect();
        for _ in 0..LOADED_AT_ONCE {
            let Some((_, branch)) = self.backlog.pop_first() else { break };
            self.load(vici, Some(branch)).await?;
        }
        if self.backlog.is_empty() {
            self.log = None;
        } else if self.log.is_none() {
            tracing::info!("loading {} more keys into charon", self.backlog.len());
            let log = Vici::connect(&self.socket).await?.with_patience(vici.patience());
            self.log.insert(log).subscribe("log").await?;
        }
        Ok(outdated)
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

    pub async fn load(&mut self, vici: &mut Vici, branch: Option<Branch>) -> Result<()> {
        let Some(branch) = branch else { return Ok(()) };
        let name = handle(&branch);
        vici.request("load-shared", &message(&name, &branch)).await?;
        self.loaded.insert(name);
        if self.backlog.is_empty() && self.log.take().is_some() {
            tracing::info!("charon has all {} keys", self.loaded.len());
        }
        Ok(())
    }
}

/// Anyone can claim an identity, but gains no more than the order in which keys are loaded.
fn identity_without_a_key(line: &str) -> Option<&str> {
    line.strip_prefix("no shared key found for '")?.strip_suffix('\'')?.rsplit("' - '").next()
}
