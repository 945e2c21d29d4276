//! `vsup reload NAME`: tells one running service to reload its own configuration.

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use vsup_host::process::{Launch, Tree};
use vsup_host::store::off_loop;
use vsup_model::config::command::Command;
use vsup_model::config::service::{Manager, Reload, Service};
use vsup_model::failure::Exit;

use crate::branch::Shared;

/// Reloads one service. Returns once its reload signal is sent, or its reload command has ended.
pub async fn reload(shared: &Shared, service: &Service, main: Option<i32>) -> Result<()> {
    let name = &service.name;
    let tree = || Tree::new(shared.cgroups.as_ref(), &shared.dirs.run, name);
    let (launch, command) = match (&service.manager, &service.reload) {
        (Manager::Systemd(unit), _) => {
            (Launch::default(), Command::new("systemctl", &["reload", unit.name.as_str()]))
        }
        (Manager::Vsup(_), None) => {
            bail!("{name} has no `reload` in the config; add one, or run `vsup restart {name}`")
        }
        (Manager::Vsup(_), Some(Reload::Signal(signal))) => {
            let main = main.context("it has no main process")?;
            return kill(Pid::from_raw(main), *signal).context("cannot signal it");
        }
        (Manager::Vsup(run), Some(Reload::Command(command))) => {
            let context = run.context.clone();
            let mut launch = off_loop(move || Launch::resolve(&context)).await?;
            launch.set("MAINPID", &main.context("it has no main process")?.to_string());
            launch.tree = Some(tree());
            (launch, command.clone())
        }
    };
    let ran = launch.output_of(&shared.reaper, &command, service.start_timeout, 1024).await;
    let (exit, said) = ran.with_context(|| format!("the reload of {name} failed"))?;
    ensure!(exit == Exit::Code(0), "the reload of {name} failed ({exit}): {}", said.trim());
    Ok(())
}
