//! Turns a command and its user, environment and limits into a running process.

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use vsup_model::config::command::Command;
use vsup_model::config::limits::Amount;
use vsup_model::config::service::ExecContext;
use vsup_model::failure::Exit;
use vsup_model::time::brief;

use super::{Child, Reaper, Tree, accounts, env_file};
use crate::store::atomic;
use crate::store::atomic::Durability;
use crate::sys::fork::{Account, Plan, Stage};
use crate::sys::{devices, fork};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The default soft limit on open files for children. They do not inherit vsup's raised limit,
/// because `select` breaks on descriptors from 1024 up.
const USUAL_OPEN_FILES: u64 = 1024;

/// Finds an executable by path, or by name in the system's directories.
pub fn find_program(program: &str) -> Option<PathBuf> {
    let runs = |meta: fs::Metadata| meta.is_file() && meta.permissions().mode() & 0o111 != 0;
    candidates(program, PATH).into_iter().find(|path| path.metadata().is_ok_and(runs))
}

fn candidates(program: &str, search: &str) -> Vec<PathBuf> {
    if program.contains('/') {
        return vec![program.into()];
    }
    search.split(':').map(|directory| Path::new(directory).join(program)).collect()
}

/// The environment, account, limits and standard streams for a new process. Nothing is inherited
/// from vsup.
#[derive(Clone)]
pub struct Launch {
    environment: BTreeMap<String, String>,
    /// The values of the variables from the config's `env` and from the env files. They may be
    /// secrets.
    pub env_values: Vec<String>,
    directory: PathBuf,
    account: Option<Account>,
    limits: Vec<(Resource, Amount)>,
    keeps_oom_score: bool,
    needs_devices: bool,
    pub tree: Option<Tree>,
    pub input: Option<Arc<File>>,
    /// The file for the process's standard output. If `None`, the output is discarded.
    pub output: Option<Arc<File>>,
    /// The file for the process's standard error. If `None`, standard error goes to `output` too.
    pub errors: Option<Arc<File>>,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            environment: BTreeMap::from([("PATH".into(), PATH.into())]),
            env_values: Vec::new(),
            directory: "/".into(),
            account: None,
            limits: Vec::new(),
            keeps_oom_score: false,
            needs_devices: false,
            tree: None,
            input: None,
            output: None,
            errors: None,
        }
    }
}

impl Launch {
    /// Returns the launch settings for a program that a rescue depends on. Unlike a service, such a
    /// program keeps vsup's protection from the OOM killer.
    pub fn helper() -> Self {
        Self { keeps_oom_score: true, ..Self::default() }
    }

    /// Gives the process a private `/dev` if the box has lost a basic node such as `/dev/null`.
    pub fn with_sound_devices(self) -> Self {
        Self { needs_devices: true, ..self }
    }

    /// Whether [`Launch::prepare`] would touch the disk.
    pub fn reads_files(context: &ExecContext) -> bool {
        let ExecContext { user, group, env_files, runtime_dir, .. } = context;
        user.is_some() || group.is_some() || !env_files.is_empty() || runtime_dir.is_some()
    }

    /// Builds the launch settings from `context`, by looking up the user and reading the env files.
    /// Changes nothing on the host.
    pub fn resolve(context: &ExecContext) -> Result<Self> {
        let mut launch = Self::default();
        if context.user.is_some() || context.group.is_some() {
            let user = accounts::look_up(context.user.as_deref(), context.group.as_deref())?;
            launch.set("USER", &user.name).set("LOGNAME", &user.name);
            launch.set("HOME", &user.home).set("SHELL", &user.shell);
            let own = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
            // Do not switch user and group if a non-root vsup already runs as them, because only
            // root may make the system calls for the switch.
            let unchanged = own.0 != 0 && own == (user.account.uid, user.account.gid);
            launch.account = (!unchanged).then_some(user.account);
        }
        if let Some(runtime_dir) = &context.runtime_dir {
            launch.set("RUNTIME_DIRECTORY", &runtime_dir.0.to_string_lossy());
        }
        let given =
            context.env.iter().map(|(name, value)| (name.to_string(), value.reveal().into()));
        let mut given: Vec<(String, String)> = given.collect();
        for file in &context.env_files {
            given.extend(env_file::read(file)?.variables);
        }
        launch.env_values = given.iter().map(|(_, value)| value.clone()).collect();
        launch.environment.extend(given);
        if let Some(directory) = &context.directory {
            launch.directory = directory.to_path_buf();
        }
        launch.limits = context.limits.per_process.clone();
        Ok(launch)
    }

    /// Like [`Launch::resolve`], and also creates the runtime directory.
    pub fn prepare(context: &ExecContext) -> Result<Self> {
        let launch = Self::resolve(context)?;
        if let Some(path) = context.runtime_dir.as_ref().map(|dir| &dir.0) {
            atomic::make_dir(path, 0o755, Durability::ThisBoot)?;
            if let Some(Account { uid, gid, .. }) = launch.account {
                std::os::unix::fs::lchown(path, Some(uid), Some(gid))
                    .with_context(|| format!("cannot hand over {}", path.display()))?;
            }
        }
        Ok(launch)
    }

    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.environment.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn uid(&self) -> Option<u32> {
        self.account.as_ref().map(|account| account.uid)
    }

    pub fn can_find(&self, command: &Command) -> bool {
        let found = |path: &PathBuf| find_program(&self.directory.join(path).to_string_lossy());
        self.candidates(command).iter().any(|path| found(path).is_some())
    }

    /// Starts the command without waiting for its `exec`. The returned future reports whether the
    /// `exec` succeeded.
    pub fn spawn(
        &self,
        reaper: &Reaper,
        command: &Command,
    ) -> Result<(Child, impl Future<Output = Result<()>> + use<>)> {
        let context = || format!("cannot run {}", command.program);
        let cgroup = match &self.tree {
            Some(Tree::Cgroup(path)) => Some(File::open(path).with_context(context)?),
            Some(Tree::Marked(_)) | None => None,
        };
        let programs = self.candidates(command).into_iter();
        let words = std::iter::once(&command.program).chain(&command.arguments);
        let plan = Plan {
            programs: c_strings(programs.map(|path| path.into_os_string().into_encoded_bytes()))?,
            arguments: c_strings(words.map(String::as_str))?,
            environment: c_strings(self.environment.iter().map(|(k, v)| format!("{k}={v}")))?,
            directory: CString::new(self.directory.as_os_str().as_encoded_bytes())?,
            account: self.account.as_ref(),
            limits: self.resource_limits()?,
            input: self.input.as_deref().unwrap_or(reaper.null()).as_fd(),
            output: self.output.as_deref().unwrap_or(reaper.null()).as_fd(),
            errors: self
                .errors
                .as_deref()
                .or(self.output.as_deref())
                .unwrap_or(reaper.null())
                .as_fd(),
            cgroup: cgroup.as_ref().map(AsFd::as_fd),
            reset_oom_score: reaper.oom_score_adjusted() && !self.keeps_oom_score,
            has_own_devices: self.needs_devices && !devices::are_sound(),
        };
        let forked = fork::fork(&plan).with_context(context)?;
        let executed = executed(forked.report, command.program.clone(), self.directory.clone());
        Ok((Child::own(reaper, forked.pid), executed))
    }

    /// Runs a command and waits for it to exit. If `limit` passes or the future is dropped, the
    /// command's process group is killed.
    pub async fn run(&self, reaper: &Reaper, command: &Command, limit: Duration) -> Result<Exit> {
        self.run_holding(reaper, command, limit, Box::new(())).await
    }

    /// Like [`Launch::run`], but if the process group is killed, keeps `held` (such as a lock)
    /// alive until the group has really exited. That can take long, because a process stuck on a
    /// dead disk survives SIGKILL.
    pub async fn run_holding(
        &self,
        reaper: &Reaper,
        command: &Command,
        limit: Duration,
        held: Box<dyn Any>,
    ) -> Result<Exit> {
        struct KillOnDrop<'a> {
            child: Child,
            reaper: &'a Reaper,
            held: Option<Box<dyn Any>>,
        }
        impl Drop for KillOnDrop<'_> {
            fn drop(&mut self) {
                if let Some(held) = self.held.take()
                    && self.child.is_running()
                {
                    self.child.kill_group();
                    self.reaper.hold_for_group(self.child.pid(), held);
                }
            }
        }
        let (child, executed) = self.spawn(reaper, command)?;
        let mut running = KillOnDrop { child, reaper, held: Some(held) };
        let finished = async {
            executed.await?;
            Ok(running.child.wait().await)
        };
        let outcome = tokio::time::timeout(limit, finished).await;
        outcome.map_err(|_| anyhow!("killed after {}", brief(limit)))?
    }

    /// Like [`Launch::run`], but any status other than 0 is an error.
    pub async fn succeed(&self, reaper: &Reaper, command: &Command, limit: Duration) -> Result<()> {
        match self.run(reaper, command, limit).await? {
            Exit::Code(0) => Ok(()),
            exit => bail!("{exit}"),
        }
    }

    /// Like [`Launch::run`], but also returns the last `max_bytes` of the command's output.
    pub async fn output_of(
        mut self,
        reaper: &Reaper,
        command: &Command,
        limit: Duration,
        max_bytes: u64,
    ) -> Result<(Exit, String)> {
        let output = Arc::new(File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?));
        self.output = Some(output.clone());
        let exit = self.run(reaper, command, limit).await?;
        let length = output.metadata()?.len();
        let mut bytes = vec![0; length.min(max_bytes) as usize];
        output.read_exact_at(&mut bytes, length.saturating_sub(max_bytes))?;
        Ok((exit, String::from_utf8_lossy(&bytes).into_owned()))
    }

    fn candidates(&self, command: &Command) -> Vec<PathBuf> {
        candidates(&command.program, self.environment.get("PATH").map_or(PATH, String::as_str))
    }

    fn resource_limits(&self) -> Result<Vec<(Resource, u64, u64)>> {
        let soft_only = |resource, soft: u64| -> Result<_> {
            let hard: u64 = getrlimit(resource)?.1 as _;
            Ok((resource, soft.min(hard), hard))
        };
        let mark = match self.tree {
            Some(Tree::Marked(mark)) => mark,
            // Reset `RLIMIT_LOCKS`, whose value vsup uses to mark a service's processes where there
            // are no cgroups. vsup may have inherited such a mark, if it was started from a
            // service's shell.
            Some(Tree::Cgroup(_)) | None => u64::MAX,
        };
        let mut limits = vec![
            soft_only(Resource::RLIMIT_NOFILE, USUAL_OPEN_FILES)?,
            soft_only(Resource::RLIMIT_LOCKS, mark)?,
        ];
        for &(resource, amount) in &self.limits {
            limits.push(match amount {
                Amount::Of(limit) => (resource, limit, limit),
                // The kernel refuses an unlimited number of descriptors, so raise the soft limit to
                // the current hard limit instead.
                Amount::Unlimited if resource == Resource::RLIMIT_NOFILE => {
                    soft_only(resource, u64::MAX)?
                }
                Amount::Unlimited => (resource, u64::MAX, u64::MAX),
            });
        }
        Ok(limits)
    }
}

fn c_strings(texts: impl Iterator<Item = impl Into<Vec<u8>>>) -> Result<Vec<CString>> {
    Ok(texts.map(CString::new).collect::<Result<_, _>>()?)
}

async fn executed(report: OwnedFd, program: String, directory: PathBuf) -> Result<()> {
    let mut message = [0; 2];
    if pipe::Receiver::from_owned_fd_unchecked(report)?.read(&mut message).await? == 0 {
        return Ok(());
    }
    let (stage, error) = fork::decode_report(message);
    Err(anyhow!(error).context(match stage {
        Stage::Setup => format!("cannot set up a process for {program}"),
        Stage::Limits => format!("cannot set the limits of {program}"),
        Stage::Account => format!("cannot change to the user of {program}"),
        Stage::Directory => format!("cannot enter {}", directory.display()),
        Stage::Exec => format!("cannot run {program}"),
    }))
}
