//! `vsup upgrade`: re-executes the installed binary, which adopts the running services and tunnel.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use vsup_host::ipc::Refusal;
use vsup_host::ipc::server::Reply;
use vsup_host::process;
use vsup_host::process::Launch;
use vsup_host::store::off_loop;
use vsup_model::config::Config;
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;

use super::{Daemon, Input, Shared};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

impl Daemon {
    pub(super) fn check_upgrade(&self, reply: Reply) {
        let shared = self.shared.clone();
        let program = self.executable.clone();
        let config = self.configs.path.clone();
        tokio::task::spawn_local(async move {
            let checked = check(&shared, &program, &config).await;
            shared.send(Input::UpgradeChecked(checked, reply)).await;
        });
    }

    /// Re-executes the installed binary if the checks in `checked` passed, and returns only on
    /// failure. On success no reply is sent, and the `vsup upgrade` command sees its connection
    /// close.
    pub(super) async fn upgrade(&mut self, checked: Result<()>, reply: Reply) {
        let error = match checked {
            Ok(()) => self.re_execute().await,
            Err(error) => error,
        };
        tracing::warn!("not upgraded: {error:#}");
        reply.send(Err::<(), _>(Refusal::Failed(format!("not upgraded: {error:#}"))));
    }

    /// Re-executes vsup after another box's snapshot was imported. The new process deletes the
    /// previous box's files, and adopts the running services. Returns only on failure.
    pub(super) async fn start_afresh(&mut self) {
        let error = match ensure_same_dirs(&self.shared, &self.configs.path).await {
            Ok(()) => self.re_execute().await,
            Err(error) => error,
        };
        let warning = format!("restart vsup, which still has another box's state: {error:#}");
        self.shared.warn("owner", Some(warning));
    }

    /// Replaces this process with a new vsup. Returns only on failure.
    pub(super) async fn re_execute(&mut self) -> anyhow::Error {
        if self.supervisor.is_shutting_down() {
            return anyhow!("vsup is shutting down");
        }
        // Refuse if a running service's record could not be written to `RUN_DIR`. Without the
        // record, the new vsup could not take over that service, and would start it a second time.
        if let Some(problem) = self.shared.warnings.first_on(|topic| topic.starts_with("record ")) {
            return anyhow!("{problem}");
        }
        tracing::info!("re-executing {}", self.executable.display());
        self.flush().await;
        let error = process::re_execute(&self.executable).await;
        self.shared.output.resume();
        error
    }
}

/// Fails if the config names different directories from those in use. A re-executed vsup would find
/// no process records there, and would start every service a second time.
async fn ensure_same_dirs(shared: &Shared, config: &Path) -> Result<()> {
    let path = config.to_owned();
    let loaded = off_loop(move || Ok(Config::load(&path)?)).await;
    if loaded.is_ok_and(|new| new.dirs != shared.dirs) {
        bail!("state_dir, run_dir and log_dir change only when vsup is restarted");
    }
    Ok(())
}

async fn check(shared: &Shared, program: &Path, config: &Path) -> Result<()> {
    ensure_same_dirs(shared, config).await?;
    let config = config.to_string_lossy();
    let command = Command::new(program.to_string_lossy(), &["check", "--config", &config]);
    let failed = format!("`{} check` failed", program.display());
    let ran = Launch::default().output_of(&shared.reaper, &command, CHECK_TIMEOUT, 4096).await;
    match ran.context(failed.clone())? {
        (Exit::Code(0), _) => Ok(()),
        (exit, said) => bail!("{failed} ({exit}): {}", said.trim()),
    }
}
