//! `vsup snapshot`: imports, lists, shows and removes snapshots. A snapshot holds the identity,
//! keys, controllers and WANs with which a branch opens its rescue tunnel.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use vsup_host::cli::out::{cell, table};
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::ipc::client;
use vsup_host::ipc::client::Unanswered;
use vsup_host::store::mounts;
use vsup_host::sys;
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::input::InvalidFile;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;
use vsup_model::text::printable;
use vsup_rescue::ipsec::swanctl::{REQID, Secrets, Swanctl};
use vsup_rescue::ipsec::usability;
use vsup_rescue::ipsec::usability::{Findings, Verdict};
use vsup_rescue::login::shell;
use vsup_rescue::snapshot::{Snapshots, Store, View, is_same_box};
use vsup_versa::Supplied;

use super::args::{Import, Shown, SnapshotCommand, Which};
use super::snapshot_source::Source;
use super::status;
use super::status::REPLY_TIMEOUT;
use crate::branch::protocol::Request;
use crate::branch::upkeep::job;
use crate::branch::{BoxFiles, ChangeStore};

/// How long to wait for the supervisor to re-execute. It writes out its state and logs first.
const FRESH_START_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(session: &Session, command: SnapshotCommand) -> Result<()> {
    let dirs = dirs(session)?;
    let store = Store::new(&dirs.state, &session.config);
    let files = BoxFiles::new(&dirs, &session.config);
    match command {
        SnapshotCommand::Import(import) => self::import(session, &store, &files, import),
        SnapshotCommand::List => list(session, &store.load()?),
        SnapshotCommand::Show(shown) => {
            let view = View::new(&*to_print(&store.load()?, &shown)?, shown.show_secrets);
            let yaml = serde_yaml::to_string(&view)?;
            session.report(&view, |_| yaml)
        }
        SnapshotCommand::Render { shown, controller } => {
            let snapshot = to_print(&store.load()?, &shown)?;
            let missing = || Misuse(format!("the snapshot has no controller {controller}"));
            let controller = snapshot.controllers.get(controller.get() - 1).ok_or_else(missing)?;
            let secrets = if shown.show_secrets { Secrets::Shown } else { Secrets::Masked };
            let text =
                Swanctl::new(&snapshot, controller, None, secrets, REQID)?.settings.to_string();
            session.report(&serde_json::json!({ "swanctl": text }), |_| text.clone())
        }
        SnapshotCommand::Remove(which) => {
            let name = to_remove(&store.load()?, which)?;
            change(session, &store, &files, || store.remove(&name))?;
            session.report(&serde_json::json!({ "removed": name }), |_| format!("Removed {name}"))
        }
    }
}

/// `vsup reset`: deletes the box's snapshots, host key, alarms and remembered WANs, so that a disk
/// image of the box carries no identity. A join snapshot stays. Fails if the supervisor is running.
pub fn reset(session: &Session) -> Result<()> {
    let dirs = dirs(session)?;
    let is_running = client::connect(&dirs.run).is_ok();
    ensure!(!is_running, "vsup is running, and would write its state back; stop it first");
    if let Some(point) = mounts::missing_for(&dirs.state) {
        bail!("{} is not mounted", point.display());
    }
    ensure!(
        ChangeStore::new(&dirs, &session.config).stage().is_none(),
        "a change is open, which each copy of an image would undo; start vsup, and run \
         `vsup change confirm` or `vsup change undo` first"
    );
    let store = Store::new(&dirs.state, &session.config);
    let stored = store.load()?;
    let is_for_joining = |name: &SnapshotName| {
        stored.usable.iter().any(|(other, snapshot)| other == name && snapshot.is_for_joining())
    };
    let (kept, names): (Vec<_>, Vec<_>) = names(&stored).partition(|name| is_for_joining(name));
    for name in &names {
        out::warnings(&store.remove(name)?);
    }
    // A build of the initramfs may have outlived the supervisor.
    let turn =
        crate::boot::is_enabled(&session.config).then(|| job::take_turn(&dirs)).transpose()?;
    BoxFiles::new(&dirs, &session.config).reset()?;
    if turn.is_some() {
        crate::boot::setup::take_keys_out(&dirs)?;
    }
    session.report(&serde_json::json!({ "removed": names, "kept": kept }), |_| {
        let kept = kept.first().map(|name| format!(". The join snapshot {name} stays"));
        format!(
            "This box has forgotten its snapshots, host key, alarms and WANs{}",
            kept.unwrap_or_default()
        )
    })
}

/// Finds the directories in which to store snapshots. Fails unless the config is valid, is absent
/// from its default path, or is in use by a running supervisor. In any other case the directories
/// would be a guess, and the supervisor might never find the snapshot.
fn dirs(session: &Session) -> Result<Dirs> {
    let config = Config::load(&session.config);
    let dirs = Dirs::find(&session.config, config.as_ref().ok());
    let Err(error) = config else { return Ok(dirs) };
    let are_dirs_known = if session.config.exists() {
        client::connect(&dirs.run).is_ok()
    } else {
        session.config.as_os_str() == vsup_host::cli::DEFAULT_CONFIG
    };
    if are_dirs_known { Ok(dirs) } else { Err(error.into()) }
}

fn import(session: &Session, store: &Store, files: &BoxFiles, mut import: Import) -> Result<()> {
    let mut imported = match Source::open(&import.file)? {
        Source::Versa(file) => file.import(&import.name, &import.supplied)?,
        Source::Yaml(file) => {
            // Parse the file before rejecting flags that apply only to Versa configurations. A file
            // that is neither YAML nor Versa is then reported as invalid, not as a misuse of flags.
            let imported = file.import()?;
            if *import.supplied != Supplied::default() {
                let fix = "a YAML snapshot takes no flag but --name; put the values in the file";
                bail!(Misuse(fix.into()));
            }
            imported
        }
    };
    if imported.snapshot.is_for_joining() {
        if ![SnapshotName::POSTSTAGING, SnapshotName::PRESTAGING].contains(&&*import.name) {
            bail!(Misuse(format!(
                "a join snapshot is always {}; leave --name out",
                SnapshotName::PRESTAGING
            )));
        }
        import.name = SnapshotName::PRESTAGING.parse().map_err(Misuse)?;
    }
    let settings = Config::load(&session.config).map(|config| config.tunnel).unwrap_or_default();
    match sys::run_daemon(usability::examine(&settings, &[&imported.snapshot])) {
        Ok(Findings { no_esp, snapshots }) => {
            for Verdict { unusable, warnings } in snapshots {
                if let Some(why) = unusable {
                    bail!(InvalidFile::new(
                        &import.file,
                        None,
                        format!("it can never connect: {why}")
                    ));
                }
                imported.warnings.extend(warnings);
            }
            imported.warnings.extend(no_esp);
        }
        Err(error) => imported.warnings.push(format!("{error:#}")),
    }
    imported.warnings.extend(super::check::missing_diallers(&imported.snapshot));
    if let Ok(stored) = store.load() {
        imported.warnings.extend(consequences(&stored, &import.name, &imported.snapshot));
        imported.warnings.extend(lost_commands(&stored, &import.name, &imported.snapshot));
        if shell::is_in_rescue_login() && !import.force {
            refuse_other_box(stored, files, &import.name, &imported.snapshot)?;
        }
    }
    change(session, store, files, || store.save(&import.name, &imported.snapshot))?;
    out::warnings(&imported.warnings);
    session.report(&Listed::usable(&import.name, &imported.snapshot), |listed| {
        let branch = printable(&imported.snapshot.branch);
        let controllers = listed.controllers.join(", ");
        if imported.snapshot.is_for_joining() {
            return format!(
                "Sealed {} with the join key {branch}; a box with no other snapshot asks {controllers} to join",
                listed.name
            );
        }
        format!("Sealed {} for {branch}; it calls {controllers}", listed.name)
    })
}

/// Warns of each `up` that replacing the snapshot `name` removes. A controller's files have none.
fn lost_commands(stored: &Snapshots, name: &SnapshotName, new: &Snapshot) -> Vec<String> {
    let replaced = stored.usable.iter().filter(|(other, _)| other == name);
    let commanded = replaced.flat_map(|(_, old)| &old.wans).filter_map(|wan| {
        let is_kept = new.wans.iter().any(|new| new.is_on_port_of(wan) && new.commands.is_some());
        let up = &wan.commands.as_ref().filter(|_| !is_kept)?.up;
        Some(format!(
            "{wan} loses its `up`, which ran {}; if it needs that, add `up` to the file and import again",
            up.program
        ))
    });
    commanded.collect()
}

/// Lists the possibly surprising effects of replacing the snapshot `name` with `new`.
fn consequences(stored: &Snapshots, name: &SnapshotName, new: &Snapshot) -> Vec<String> {
    let Some((_, old)) = stored.usable.iter().find(|(other, _)| other == name) else {
        return Vec::new();
    };
    if old.is_for_joining() != new.is_for_joining() {
        let what =
            if old.is_for_joining() { "the join snapshot" } else { "a snapshot of this box" };
        return vec![format!("this replaces {what}")];
    }
    if new.is_for_joining() {
        return Vec::new();
    }
    if is_same_box(old, new) {
        if old.has_key_of(new) {
            return Vec::new();
        }
        let warning = "this replaces the box's key. A file from before a rotation has a key that has \
                       ended, so run `vsup drill`";
        return vec![warning.into()];
    }
    let mut warnings = Vec::new();
    for (other, snapshot) in &stored.usable {
        if other != name && is_same_box(old, snapshot) {
            let branch = &snapshot.branch;
            warnings.push(format!(
                "snapshot {other} still lets this box call as {branch}; `vsup snapshot remove {other}`"
            ));
        }
    }
    warnings
}

/// Fails if importing `new` would give this box another box's identity. Used when the operator is
/// logged in through the rescue tunnel: such an import would end that login, so the operator could
/// not correct a mistake.
fn refuse_other_box(
    mut stored: Snapshots,
    files: &BoxFiles,
    name: &SnapshotName,
    new: &Snapshot,
) -> Result<()> {
    stored.usable.retain(|(other, _)| other != name);
    stored.usable.push((name.clone(), Arc::new(new.clone())));
    stored.usable.sort_by_key(|(name, _)| name.rank());
    ensure!(
        !files.are_foreign(&stored),
        "the snapshot is for another box, {}. Importing it ends this login and this tunnel; \
         add --force if that is meant",
        new.branch
    );
    Ok(())
}

/// Calls `write` to change the stored snapshots, and prints the warnings that it returns. Then
/// tells the supervisor, if one is running, to read the snapshots again.
fn change(
    session: &Session,
    store: &Store,
    files: &BoxFiles,
    write: impl FnOnce() -> Result<Vec<String>>,
) -> Result<()> {
    // Record which box owns the stored files first, because the snapshot about to be replaced or
    // removed may be the only evidence of that.
    if let Ok(before) = store.load() {
        warn_of(files.note_owner(&before));
    }
    out::warnings(&write()?);
    let after = store.load()?;
    warn_of(files.note_owner(&after));
    let is_another_box = files.are_foreign(&after);
    if is_another_box {
        out::problem("The box takes a new identity, so its host key, alarms and WANs start afresh");
    }
    let limit = if is_another_box { FRESH_START_TIMEOUT } else { REPLY_TIMEOUT };
    let Err(error) = session.ask::<()>(Request::ReadSnapshots, limit) else { return Ok(()) };
    warn_of(match error.downcast_ref() {
        Some(Unanswered::NotRunning(_)) => files.forget_foreign(&after),
        // Given another box's snapshot, the supervisor re-executes itself, which closes the
        // connection. Wait for the new process to answer.
        Some(Unanswered::HungUp { .. }) if is_another_box => {
            status::await_status(session, FRESH_START_TIMEOUT, |_| true).map(drop)
        }
        Some(Unanswered::HungUp { .. }) => Ok(()),
        None => Err(error.context("the supervisor has not seen the change yet")),
    });
    Ok(())
}

fn warn_of(outcome: Result<()>) {
    if let Err(error) = outcome {
        out::warnings(&[format!("{error:#}")]);
    }
}

#[derive(Default, Serialize)]
struct Listed {
    name: String,
    branch: Option<String>,
    chassis_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    join_key: Option<String>,
    controllers: Vec<String>,
    error: Option<String>,
}

impl Listed {
    fn usable(name: &SnapshotName, snapshot: &Snapshot) -> Self {
        let is_own = !snapshot.is_for_joining();
        Self {
            name: name.to_string(),
            branch: is_own.then(|| snapshot.branch.to_string()),
            chassis_id: is_own.then(|| snapshot.chassis_id.to_string()),
            join_key: (!is_own).then(|| snapshot.branch.to_string()),
            controllers: snapshot.controllers.iter().map(|controller| controller.key().0).collect(),
            error: None,
        }
    }
}

fn list(session: &Session, stored: &Snapshots) -> Result<()> {
    let usable = stored.usable.iter().map(|(name, snapshot)| Listed::usable(name, snapshot));
    let damaged = stored.damaged.iter().map(|(name, why)| Listed {
        name: name.to_string(),
        error: Some(format!("damaged: {why}")),
        ..Listed::default()
    });
    session.report(&usable.chain(damaged).collect::<Vec<_>>(), |listed| {
        if listed.is_empty() {
            return NO_SNAPSHOT.into();
        }
        let rows = listed.iter().map(|snapshot| {
            let last = snapshot.error.clone().unwrap_or_else(|| snapshot.controllers.join(", "));
            [
                cell(&snapshot.name),
                out::or_dash(
                    snapshot
                        .branch
                        .clone()
                        .or(snapshot.join_key.as_ref().map(|key| format!("(join key {key})"))),
                ),
                out::or_dash(snapshot.chassis_id.as_ref()),
                cell(last),
            ]
        });
        table(std::iter::once(["NAME", "BRANCH", "CHASSIS", "CONTROLLERS"].map(cell)).chain(rows))
    })
}

const NO_SNAPSHOT: &str = "there is no snapshot; run `vsup snapshot import FILE`";

/// Returns the snapshot that `shown` names or, if it names none, the snapshot that vsup tries
/// first.
fn to_print(stored: &Snapshots, shown: &Shown) -> Result<Arc<Snapshot>> {
    let name = shown.which.positional.as_ref().or(shown.which.name.as_ref());
    let wanted = |other: &SnapshotName| name.is_none_or(|name| name == other);
    if let Some((_, snapshot)) = stored.usable.iter().find(|(other, _)| wanted(other)) {
        if shown.show_secrets {
            out::make_private();
        }
        return Ok(snapshot.clone());
    }
    if let Some((name, why)) = stored.damaged.iter().find(|(other, _)| wanted(other)) {
        bail!("snapshot {name} is damaged; import it again: {why}");
    }
    bail!("there is no snapshot {}", name.context(NO_SNAPSHOT)?)
}

fn names(stored: &Snapshots) -> impl Iterator<Item = &SnapshotName> {
    let damaged = stored.damaged.iter().map(|(name, _)| name);
    stored.usable.iter().map(|(name, _)| name).chain(damaged)
}

fn to_remove(stored: &Snapshots, which: Which) -> Result<SnapshotName> {
    let mut names = names(stored);
    match (which.positional.or(which.name), names.next(), names.next()) {
        (Some(name), ..) => Ok(name),
        (None, Some(only), None) => Ok(only.clone()),
        (None, None, _) => bail!(NO_SNAPSHOT),
        (None, Some(_), Some(_)) => bail!(Misuse("name the snapshot to remove".into())),
    }
}
