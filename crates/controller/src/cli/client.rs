//! Decides where a command's operation runs: on a remote controller through its API, on this host's
//! running controller, or, if none is running here, in the command's own process.

use std::cell::{OnceCell, RefCell};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use vsup_host::cli::{CONTROLLER_CONFIG, DEFAULT_CONFIG, Session, out};
use vsup_host::ipc::client::Unanswered;
use vsup_host::ipc::{Refusal, client};
use vsup_model::config::dirs::Dirs;
use vsup_model::config::{MAX_BYTES, input};

use super::remote::Remote;
use crate::config::ControllerConfig;
use crate::control::{Answer, Request};
use crate::operations::{Actor, List, Operation, Operations, Reply, Role};

const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Client {
    pub target: Target,
    /// The warnings printed so far. Each page of a list repeats its warnings, and this set keeps
    /// them from being printed twice.
    warned: RefCell<HashSet<String>>,
}

pub enum Target {
    Remote(Remote),
    Local(Local),
}

pub struct Local {
    pub config_path: PathBuf,
    run_dir: PathBuf,
    own_process: OnceCell<Operations>,
}

pub fn config_path(session: &Session) -> &Path {
    let has_own =
        session.config == Path::new(DEFAULT_CONFIG) && Path::new(CONTROLLER_CONFIG).exists();
    if has_own { Path::new(CONTROLLER_CONFIG) } else { &session.config }
}

impl Client {
    pub fn new(session: &Session) -> Result<Self> {
        let target = match Remote::chosen(session)? {
            Some(remote) => Target::Remote(remote),
            None => Target::Local(Local {
                run_dir: run_dir(config_path(session))?,
                config_path: std::path::absolute(config_path(session))?,
                own_process: OnceCell::new(),
            }),
        };
        Ok(Self { target, warned: RefCell::default() })
    }

    /// Carries the operation out, and prints its warnings.
    pub fn call<O: Operation>(&self, operation: O) -> Result<O::Output> {
        let Reply { output, warnings } = match &self.target {
            Target::Remote(remote) => remote.call(&operation)?,
            Target::Local(local) => local.call(operation)?,
        };
        self.warn(warnings);
        Ok(output)
    }

    /// Fetches a list page by page, until the last page or until `most` items have been collected.
    pub fn list<T, O: Operation<Output = List<T>>>(
        &self,
        most: usize,
        page_after: impl Fn(Option<String>) -> O,
    ) -> Result<Vec<T>> {
        let List { mut items, mut next } = self.call(page_after(None))?;
        while next.is_some() && items.len() < most {
            let page = self.call(page_after(next))?;
            items.extend(page.items);
            next = page.next;
        }
        items.truncate(most);
        Ok(items)
    }

    /// Returns the error to report when a command needs a running controller and there is none.
    pub fn not_running(&self) -> Unanswered {
        match &self.target {
            Target::Local(local) => Unanswered::NotRunning(local.run_dir.join("control")),
            Target::Remote(_) => Unanswered::HungUp { has_read_request: false },
        }
    }

    pub fn warn(&self, mut warnings: Vec<String>) {
        warnings.retain(|warning| self.warned.borrow_mut().insert(warning.clone()));
        out::warnings(&warnings);
    }
}

impl Local {
    fn call<O: Operation>(&self, operation: O) -> Result<Reply<O::Output>> {
        let request = Request::Operate {
            operation: O::NAME.into(),
            input: serde_json::to_string(&operation)?,
            who: who(),
            config: self.config_path.clone(),
        };
        let error = match self.ask::<Answer>(&request) {
            Ok(Answer::Done(outcome)) => {
                return serde_json::from_str(&outcome?)
                    .context("cannot read the controller's answer");
            }
            Ok(Answer::Leaving) => return self.call_in_own_process(operation),
            Err(error) => error,
        };
        match error.downcast_ref() {
            Some(Unanswered::NotRunning(_) | Unanswered::HungUp { has_read_request: false }) => {
                self.call_in_own_process(operation)
            }
            // The controller hung up after reading the request. An operation that only reads is
            // safe to repeat, so run it in this process.
            Some(Unanswered::HungUp { .. }) if O::ROLE == Role::Viewer => {
                self.call_in_own_process(operation)
            }
            Some(Unanswered::HungUp { .. }) => {
                Err(error.context("the change may or may not be stored; repeat the command"))
            }
            None if matches!(error.downcast_ref(), Some(Refusal::Failed(_))) => {
                Err(error.context("the running controller may be of an earlier release; reload it"))
            }
            None => Err(error),
        }
    }

    fn call_in_own_process<O: Operation>(&self, operation: O) -> Result<Reply<O::Output>> {
        let operations = match self.own_process.get() {
            Some(operations) => operations,
            None => {
                let operations = Operations::in_own_process(&self.config_path)?;
                self.own_process.get_or_init(|| operations)
            }
        };
        let reply = operations.run(&Actor::root(who()), operation)?;
        // A controller may have started during the operation, and read the store before this change
        // was written. Ask any such controller to read the store again.
        if O::ROLE == Role::Admin
            && let Err(error) = self.ask::<()>(&Request::CatchUp)
            && !error.is::<Unanswered>()
        {
            return Err(
                error.context("stored, but the controller has not taken it on; repeat the command")
            );
        }
        Ok(reply)
    }

    fn ask<T: serde::de::DeserializeOwned>(&self, request: &Request) -> Result<T> {
        client::ask(&self.run_dir, request, REPLY_TIMEOUT)
    }
}

/// Finds the controller's `run_dir`. A controller that has refused a faulty config goes on running,
/// so commands must still find it.
fn run_dir(config: &Path) -> Result<PathBuf> {
    #[derive(serde::Deserialize)]
    struct OnlyRunDir {
        run_dir: Option<PathBuf>,
    }
    let error = match ControllerConfig::load(config) {
        Ok(config) => return Ok(config.dirs.run),
        Err(error) => error,
    };
    if config == Path::new(DEFAULT_CONFIG) && !config.exists() {
        let advice =
            "run `vsup controller signin URL`, or on a new controller `vsup controller init`";
        let why = format!("there is no {CONTROLLER_CONFIG}, and you are not signed in; {advice}");
        return Err(anyhow::Error::new(error).context(why));
    }
    let Ok(text) = input::read_text(config, MAX_BYTES) else { return Err(error.into()) };
    let written = serde_yaml::from_str::<OnlyRunDir>(&text).ok().and_then(|file| file.run_dir);
    let run_dir = written.unwrap_or(Dirs::controller().run);
    if !run_dir.join("control").exists() {
        return Err(error.into());
    }
    out::warnings(&[error.to_string()]);
    Ok(run_dir)
}

/// Names the caller for the audit log. Behind sudo, that is the person who ran sudo.
pub fn who() -> String {
    let name =
        ["SUDO_USER", "LOGNAME", "USER"].iter().find_map(|variable| std::env::var(variable).ok());
    let uid = nix::unistd::getuid();
    name.map_or(format!("uid {uid}"), |name| format!("{name:.64}, as uid {uid}"))
}
