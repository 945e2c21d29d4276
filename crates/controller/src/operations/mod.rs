//! Everything that an operator can ask of the fleet.
//!
//! Each operation is a type that holds its input. It takes an actor, checks the actor's role and
//! scope, and writes its audit entry in the same transaction as its change. The command line, the API and the
//! console only render the results. `table` lists every operation.

mod actor;
pub mod bulk;
mod call;
pub mod enrol;
mod error;
pub mod files;
pub mod gate;
pub mod incidents;
pub mod join_keys;
pub mod lists;
pub mod logins;
pub mod members;
pub mod mutes;
pub mod orders;
pub mod pending;
pub mod sessions;
pub mod sheet;
pub mod sign_ins;
pub mod table;
pub mod target;
pub mod tokens;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use actor::{Actor, Reach, Right};
pub use call::Call;
pub use error::{Error, ErrorKind};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::ControllerConfig;
use crate::link::Link;
use crate::store::Store;
pub use crate::store::tokens::Role;
use crate::terms::Verdict;

/// The size limit for an operation's input. It is set to fit an import, which has the largest
/// input.
pub const MAX_INPUT_BYTES: usize = 320 << 20;

pub trait Operation: Serialize + DeserializeOwned + JsonSchema {
    type Output: Serialize + DeserializeOwned + JsonSchema;
    const NAME: &'static str;
    /// The lowest role that may run this operation.
    const ROLE: Role;
    /// An actor with a scope may run only the operations that say that they keep to it.
    const REACH: Reach = Reach::WholeFleet;
    /// The operation's HTTP method, and its path beneath `/api/v1/`. A placeholder in the path,
    /// such as `{name}`, supplies the input field of that name.
    const ROUTE: (Method, &'static str);

    fn run(self, call: &mut Call) -> Result<Self::Output, Error>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Get,
    Post,
    /// A POST whose body or answer is a file. Its operation takes a path on the controller's host.
    PostFile,
    /// A GET that opens a WebSocket.
    WebSocket,
    /// Not in the API: only the controller itself and root's commands run the operation.
    Local,
}

impl Method {
    pub fn is_get(self) -> bool {
        matches!(self, Self::Get | Self::WebSocket)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Reply")]
pub struct Reply<T> {
    #[serde(flatten)]
    pub output: T,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    pub items: Vec<T>,
    /// Pass this as `cursor` to get the next page. It is null on the last page.
    pub next: Option<String>,
}

/// Carries operations out, in a running controller or in a command's own process.
#[derive(Clone)]
pub struct Operations {
    config_path: PathBuf,
    /// The result of checking the current config file for changes that would cut branches off.
    /// `None` for the API and the console, which use the running controller's config and do not
    /// read the file.
    verdict: Option<Arc<Verdict>>,
    store: Arc<Store>,
    link: Option<Link>,
}

impl Operations {
    /// Sets up operations that run in the command's own process, for when no controller is running
    /// on this host.
    pub fn in_own_process(config_path: &Path) -> Result<Self, Error> {
        let verdict = Verdict::if_readable(config_path, &ControllerConfig::load(config_path)?);
        let store = Store::new(verdict.in_force.clone().into())?.into();
        Ok(Self {
            config_path: config_path.into(),
            verdict: Some(verdict.into()),
            store,
            link: None,
        })
    }

    pub(crate) fn in_controller(config_path: &Path, link: &Link) -> Self {
        Self {
            config_path: config_path.into(),
            verdict: None,
            store: link.store.clone(),
            link: Some(link.clone()),
        }
    }

    /// Returns a copy that enrols branches with the current contents of the config file, which may
    /// be newer than the running controller's config. Commands on the control socket use this copy.
    pub(crate) fn with_config_at(&self, config_path: &Path) -> Result<Self, Error> {
        let verdict = Verdict::if_readable(config_path, &ControllerConfig::load(config_path)?);
        Ok(Self { config_path: config_path.into(), verdict: Some(verdict.into()), ..self.clone() })
    }

    pub fn run<O: Operation>(
        &self,
        actor: &Actor,
        operation: O,
    ) -> Result<Reply<O::Output>, Error> {
        let mut call = self.begin(actor, O::ROLE, O::REACH)?;
        let output = operation.run(&mut call)?;
        Ok(Reply { output, warnings: call.warnings })
    }

    /// Checks that the actor has the role `needed`, and returns a `Call`, which gives access to the
    /// store. The console's pages run their queries through such a `Call`.
    pub fn begin<'a>(
        &'a self,
        actor: &'a Actor,
        needed: Role,
        reach: Reach,
    ) -> Result<Call<'a>, Error> {
        actor.require(needed, reach)?;
        Ok(Call::new(self, actor))
    }

    /// The config that the controller runs on, or would start with.
    pub fn running_config(&self) -> &ControllerConfig {
        &self.store.config
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn link(&self) -> Option<&Link> {
        self.link.as_ref()
    }
}
