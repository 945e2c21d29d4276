//! Starts the supervisor, and adopts whatever an earlier vsup process left running.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use vsup_host::ipc::server;
use vsup_host::ipc::server::Listening;
use vsup_host::logging::diagnostics::Diagnostics;
use vsup_host::logging::logs;
use vsup_host::logging::logs::Logs;
use vsup_host::logging::output::Output;
use vsup_host::process;
use vsup_host::process::notify::Init;
use vsup_host::process::{Cgroups, Reaper, SignalRequest, Signals};
use vsup_host::store::writer::Writer;
use vsup_host::store::{held, lock, mounts};
use vsup_host::sys::clock;
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::journal::{Entry, Kind};
use vsup_model::route::Route;
use vsup_policy::branch::{Access, AttemptId, Boot, Event, KitEvent, Supervisor};
use vsup_policy::rounds::Command;
use vsup_rescue::ipsec::initiator;
use vsup_rescue::ipsec::initiator::{Initiator, Program};
use vsup_rescue::login;
use vsup_rescue::login::RescueLogin;
use vsup_rescue::snapshot::{Snapshots, Store};
use vsup_rescue::wan::memory::MemoryFile;

use super::change_store::ChangeStore;
use super::changes::Changes;
use super::configs::{Configs, Loaded};
use super::prerequisites::Found;
use super::recorder::Recorder;
use super::state_store::StateStore;
use super::units::Units;
use super::upkeep::Keeper;
use super::{
    BoxFiles, Daemon, Input, QUEUED_INPUTS, Shared, Started, boot, changes, last_boot, runner,
};
use crate::boot::early;
use crate::boot::early::Trouble;
use crate::kit::stand_in;

/// Builds the supervisor's daemon. This function is not async, so that it takes over an earlier
/// vsup's child processes before the reaper task can run. The reaper would otherwise collect a
/// child that has exited before anything waits for its exit status.
pub fn start(
    config_path: &Path,
    started: Started,
) -> Result<(Daemon, mpsc::Receiver<Input>, Listening)> {
    let (sender, inputs) = mpsc::channel(QUEUED_INPUTS);
    forward_signals(sender.clone())?;
    let config_path = std::path::absolute(config_path)?;
    let mut loaded = Loaded::read(&config_path);
    let mut dirs = Dirs::find(&config_path, loaded.as_ref().ok().map(|loaded| &loaded.config));
    let fallback = stay_with_change(&config_path, &mut dirs)
        .or_else(|| stay_with_snapshots(&config_path, &mut dirs));
    lock::sole_daemon(&dirs.run)?;
    let logs = Logs::start(&dirs)?;
    let diagnostics = Diagnostics::install(logs.clone(), logs::own_log(&dirs.log, "vsup"))?;
    tracing::info!("vsup {} is starting", vsup_model::VERSION);
    if changes::finish_restore(&ChangeStore::new(&dirs, &config_path)) {
        loaded = Loaded::read(&config_path);
    }
    if let Err(error) = process::protect_from_oom_killer() {
        tracing::info!("cannot lower vsup's OOM score: {error}");
    }

    let trouble = if config_path == early::config() { Trouble::read() } else { None };
    let shared = Rc::new(Shared {
        inputs: sender,
        reaper: Reaper::start()?,
        output: Output::start(&dirs.run, &dirs.log, logs.clone(), Duration::ZERO)?.into(),
        cgroups: if trouble.is_some() { None } else { Cgroups::find(&dirs.run) },
        writer: Writer::start("state-writer")?,
        warnings: Default::default(),
        env_values: Default::default(),
        dirs: dirs.clone(),
    });
    let unmounted =
        if started != Started::AtAnyTime { mounts::missing_for(&dirs.state) } else { None };
    if let Some(point) = &unmounted {
        let warning = format!("{} is not mounted, so vsup runs without state_dir", point.display());
        shared.warn("mount", Some(warning));
        tokio::task::spawn_local(boot::await_state_dir(shared.clone()));
    }
    // Open the control socket before reading the snapshots. `vsup snapshot import` announces a new
    // snapshot on that socket, so an import between the two steps would otherwise be missed.
    let forwarder = shared.clone();
    let listening = server::listen(&dirs.run, async move |request, caller, reply| {
        forwarder.send(Input::Request(request, caller, reply)).await;
    })?;
    let snapshot_store = Arc::new(Store::new(&dirs.state, &config_path));
    let stored = snapshot_store.load();
    let files = BoxFiles::new(&dirs, &config_path);
    let is_new_box = stored.as_ref().is_ok_and(|stored| take_over(&shared, &files, stored));
    let is_own_beside_config =
        stored.as_ref().ok().is_none_or(|stored| files.are_own_beside_config(stored));
    let (state_store, restored) = StateStore::open(
        &dirs,
        &config_path,
        unmounted.is_none(),
        is_own_beside_config,
        shared.writer.clone(),
    )?;
    let memory_file = MemoryFile::new(&dirs.state, is_own_beside_config.then_some(&config_path));
    shared.warn("state", restored.problem);
    shared.warn("state_dir", fallback);

    // Start with the config from which the running processes were started. If the config file has
    // changed since, it is applied afterwards as a reload.
    let configs = Configs::new(&config_path, &dirs);
    let earlier = configs.last_other_than(loaded.as_ref().ok().map(|loaded| &loaded.texts));
    let has_earlier = earlier.is_some();
    let config = earlier.or_else(|| loaded.as_ref().ok().map(|loaded| loaded.config.clone()));
    let config = config.unwrap_or_else(|| Config::without_services(dirs.clone()));
    let mut supervisor = Supervisor::new(&config, restored.state, fastrand::u64(..));
    for (name, history) in restored.services {
        supervisor.restore_history(&name, history);
    }
    let now = restored.clock.now().at;
    let (changes, found) = Changes::open(shared.clone(), &config_path);
    if let Some((change, is_undoing)) = found {
        supervisor.adopt_change(now, change, is_undoing);
    }
    let keeper = Keeper::start(shared.clone());
    let executable = process::installed_path()?;
    let stand_in = stand_in::of(&executable);
    stand_in::end(&executable);
    let mut daemon = Daemon {
        runners: runner::adopt_all(&shared, &config, &mut supervisor, &restored.clock),
        initiator: start_initiator(&shared, &config, &keeper, memory_file, |route, access| {
            // If the box has just taken a new identity, a tunnel that is still up belongs to the
            // old one. Do not report that tunnel to the policy, because it is closed below.
            if is_new_box { AttemptId(0) } else { supervisor.adopt_tunnel(now, route, access) }
        })?,
        login: RescueLogin::start(login::Program {
            config: config_path.clone(),
            dirs: dirs.clone(),
            programs: keeper.programs.clone(),
            reaper: shared.reaper.clone(),
            output: shared.output.clone(),
            warnings: shared.warnings.clone(),
            writer: shared.writer.clone(),
        }),
        units: Units::new(shared.clone()),
        recorder: Recorder::new(shared.clone()),
        shared: shared.clone(),
        supervisor,
        config,
        configs,
        executable: stand_in.as_ref().map_or(executable, |stand_in| stand_in.installed.clone()),
        keeper,
        tracks_boots: unmounted.is_none()
            && (started != Started::AtAnyTime || crate::boot::is_enabled(&config_path)),
        clock: restored.clock,
        state_store,
        snapshot_store,
        can_start_afresh: true,
        checked: Default::default(),
        logs,
        diagnostics,
        init: Init::from_environment(),
        headline: String::new(),
        reachable: None,
        awaiting_service: Vec::new(),
        awaiting_drill: Vec::new(),
        changes,
        awaiting_change: Vec::new(),
        should_exit: false,
    };
    if is_new_box {
        daemon.login.forget_host_key();
        daemon.initiator.command(Command::Disconnect);
    }
    daemon.watch_units();
    daemon.watch_reachable();
    daemon.reserve_room();
    let configured = match loaded {
        Ok(loaded) => daemon.apply(loaded).0,
        Err(error) if has_earlier => {
            let warning =
                format!("running on the last good config, since this is invalid: {error}");
            shared.warn("config", Some(warning));
            Event::Tick
        }
        Err(error) => Event::Unconfigured(error.to_string()),
    };
    let mut events = Vec::new();
    if let Started::EarlyInBoot(limit) = started {
        tokio::task::spawn_local(boot::watch(shared.clone(), limit));
        events.push(Event::Boot(Boot::Waiting));
    }
    if let Some(trouble) = trouble {
        events.push(Event::Boot(Boot::InInitramfs(trouble.reason.clone())));
        tokio::task::spawn_local(boot::follow_initramfs(shared.clone(), trouble));
    }
    events.extend(stand_in.map(|stand_in| KitEvent::StandsIn(stand_in.reason).into()));
    held::watch(&dirs, async move || {
        shared.send(Input::StateDirDeleted).await;
        Ok(())
    });
    let found = Found::new(stored, &files, &daemon.config.tunnel);
    daemon.can_start_afresh = !found.is_another_box;
    let prerequisites = daemon.apply_prerequisites(found);
    let ports = Event::Ports(daemon.initiator.ports().into());
    events.extend([configured, ports].into_iter().chain(prerequisites));
    if daemon.tracks_boots {
        tokio::task::spawn_local(last_boot::report(
            daemon.shared.clone(),
            daemon.keeper.is_boot_enabled(),
        ));
    }
    daemon.handle(events);
    daemon.shared.inputs.try_send(Input::Policy(Event::Tick)).ok();
    Ok((daemon, inputs, listening))
}

/// Claims the stored files for this box, and returns whether they belonged to another box.
fn take_over(shared: &Shared, files: &BoxFiles, stored: &Snapshots) -> bool {
    let were_foreign = files.are_foreign(stored);
    match files.take_over(stored) {
        Ok(()) if were_foreign => {
            let text = "the stored state is not this snapshot's, so vsup starts afresh";
            shared.output.record(Entry::new(clock::wall(), Kind::Mode, text));
        }
        Ok(()) => {}
        Err(error) if were_foreign => {
            shared.warn("owner", Some(format!("cannot forget another box's state: {error:#}")));
        }
        Err(error) => tracing::warn!("{error:#}"),
    }
    were_foreign
}

fn start_initiator(
    shared: &Rc<Shared>,
    config: &Config,
    keeper: &Keeper,
    memory_file: MemoryFile,
    adopt: impl FnOnce(Route, Access) -> AttemptId,
) -> Result<Initiator> {
    let (reports, mut received) = mpsc::unbounded_channel();
    let forwarder = shared.clone();
    tokio::task::spawn_local(async move {
        while let Some(report) = received.recv().await {
            forwarder.tell(Event::from(report)).await;
        }
    });
    let program = Program {
        role: initiator::BRANCH,
        dirs: shared.dirs.clone(),
        memory_file,
        settings: config.tunnel.clone().into(),
        programs: keeper.programs.clone(),
        reaper: shared.reaper.clone(),
        output: shared.output.clone(),
        warnings: shared.warnings.clone(),
        writer: shared.writer.clone(),
        reports,
    };
    Initiator::start(program, adopt)
}

/// If an unconfirmed `vsup change` covers the config and `state_dir` has moved, sets `dirs` back to
/// the old `state_dir` and returns a warning. The record needed to undo the change is in the old
/// directory.
fn stay_with_change(config: &Path, dirs: &mut Dirs) -> Option<String> {
    let last = Dirs::last_used(config).unwrap_or_else(Dirs::branch);
    if last.state == dirs.state {
        return None;
    }
    let record = ChangeStore::new(&last, config).read().ok().flatten()?;
    if !record.saved.covers(config) {
        return None;
    }
    dirs.state = last.state;
    Some(format!(
        "{} stays in use as state_dir, since a change was open; restart vsup once it is confirmed",
        dirs.state.display()
    ))
}

/// If the config names a new `state_dir` that has no snapshot while the old one has, sets `dirs`
/// back to the old one and returns a warning. A truncated config can still be valid, and would then
/// select the default `state_dir` by mistake.
fn stay_with_snapshots(config: &Path, dirs: &mut Dirs) -> Option<String> {
    let last = Dirs::last_used(config)?.state;
    let has_snapshot = |state: &Path| Store::new(state, config).has_main_copy();
    if last == dirs.state || has_snapshot(&dirs.state) || !has_snapshot(&last) {
        return None;
    }
    let named = std::mem::replace(&mut dirs.state, last);
    Some(format!(
        "state_dir is {}, which has no snapshot, so {} stays in use; import one and restart vsup",
        named.display(),
        dirs.state.display()
    ))
}

fn forward_signals(inputs: mpsc::Sender<Input>) -> Result<()> {
    let mut signals = Signals::install()?;
    tokio::task::spawn_local(async move {
        loop {
            let input = match signals.next().await {
                SignalRequest::Stop => Input::Policy(Event::Shutdown),
                SignalRequest::Reload => Input::HangUp,
            };
            if inputs.send(input).await.is_err() {
                return;
            }
        }
    });
    Ok(())
}
