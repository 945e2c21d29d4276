//! `vsup snapshot`.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::args::{Import, Shown, SnapshotCommand, Which};
use super::out::{self, cell, table};
use super::status::REPLY_TIMEOUT;
use super::{Misuse, Session};
use crate::branch::protocol::Request;
use crate::config::Config;
use crate::config::dirs::Dirs;
use crate::config::input::InvalidFile;
use crate::ipc::client::{self, Unanswered};
use crate::ipsec::swanctl::{REQID, Secrets, Swanctl};
use crate::ipsec::usability::{self, Findings, Verdict};
use crate::model::name::SnapshotName;
use crate::model::snapshot::Snapshot;
use crate::model::text::printable;
use crate::snapshot::{Snapshots, Source, Store, Supplied, View};
use crate::sys;

pub fn run(session: &Session, command: SnapshotCommand) -> Result<()> {
    let store = Store::new(&dirs(session)?.state, &session.config);
    match command {
        SnapshotCommand::Import(import) => self::import(session, &store, import),
        SnapshotCommand::List => list(session, &store.load()?),
        SnapshotCommand::Show(shown) => {
            let view = View::new(&*chosen(&store.load()?, &shown)?, shown.show_secrets);
            let yaml = serde_yaml::to_string(&view)?;
            session.report(&view, |_| yaml)
        }
        SnapshotCommand::Render { shown, controller } => {
            let snapshot = chosen(&store.load()?, &shown)?;
            let missing = || Misuse(format!("the snapshot has no controller {controller}"));
            let controller = snapshot.controllers.get(controller.get() - 1).ok_or_else(missing)?;
            let secrets = if shown.show_secrets { Secrets::Shown } else { Secrets::Masked };
            let text =
                Swanctl::new(&snapshot, controller, None, secrets, REQID)?.settings.to_string();
            session.report(&serde_json::json!({ "swanctl": text }), |_| text.clone())
        }
        SnapshotCommand::Remove(which) => {
            let name = to_remove(&store.load()?, which)?;
            out::warnings(&store.remove(&name)?);
            tell_supervisor(session);
            session.report(&serde_json::json!({ "removed": name }), |_| format!("Removed {name}"))
        }
    }
}

/// With the wrong directories, no supervisor would find the snapshot. So the config must be valid,
/// absent from its default place, or in use by a running supervisor.
fn dirs(session: &Session) -> Result<Dirs> {
    let config = Config::load(&session.config);
    let dirs = Dirs::find(&session.config, config.as_ref().ok());
    let known = match session.config.exists() {
        true => config.is_ok() || client::connect(&dirs.run).is_ok(),
        false => session.config.as_os_str() == super::args::DEFAULT_CONFIG,
    };
    config.err().filter(|_| !known).map_or(Ok(dirs), |error| Err(error.into()))
}

fn import(session: &Session, store: &Store, import: Import) -> Result<()> {
    let mut imported = match Source::open(&import.file)? {
        Source::Versa(file) => file.import(&import.name, &import.supplied)?,
        Source::Yaml(file) => {
            // Parsed first: a file in neither form is invalid, whatever the flags.
            let imported = file.import()?;
            if *import.supplied != Supplied::default() {
                let fix = "a YAML snapshot takes no flag but --name; put the values in the file";
                bail!(Misuse(fix.into()));
            }
            imported
        }
    };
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
    out::warnings(&store.save(&import.name, &imported.snapshot)?);
    tell_supervisor(session);
    out::warnings(&imported.warnings);
    session.report(&Listed::usable(&import.name, &imported.snapshot), |listed| {
        let (branch, controllers) =
            (printable(&imported.snapshot.branch), listed.controllers.join(", "));
        format!("Sealed {} for {branch}; it calls {controllers}", listed.name)
    })
}

fn tell_supervisor(session: &Session) {
    match session.ask::<()>(Request::ReadSnapshots, REPLY_TIMEOUT) {
        Err(error) if !error.is::<Unanswered>() => {
            out::warnings(&[format!("the supervisor has not seen the change yet: {error:#}")]);
        }
        Ok(()) | Err(_) => {}
    }
}

#[derive(Default, Serialize)]
struct Listed {
    name: String,
    branch: Option<String>,
    chassis_id: Option<String>,
    controllers: Vec<String>,
    error: Option<String>,
}

impl Listed {
    fn usable(name: &SnapshotName, snapshot: &Snapshot) -> Self {
        Self {
            name: name.to_string(),
            branch: Some(snapshot.branch.to_string()),
            chassis_id: Some(snapshot.chassis_id.to_string()),
            controllers: snapshot.controllers.iter().map(|it| it.key().0).collect(),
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
            return NONE.into();
        }
        let rows = listed.iter().map(|it| {
            let last = it.error.clone().unwrap_or_else(|| it.controllers.join(", "));
            [
                cell(&it.name),
                out::or_dash(it.branch.as_ref()),
                out::or_dash(it.chassis_id.as_ref()),
                cell(last),
            ]
        });
        table(std::iter::once(["NAME", "BRANCH", "CHASSIS", "CONTROLLERS"].map(cell)).chain(rows))
    })
}

const NONE: &str = "there is no snapshot; run `vsup snapshot import FILE`";

/// With no name, the one that is tried first.
fn chosen(stored: &Snapshots, shown: &Shown) -> Result<Arc<Snapshot>> {
    let name = shown.which.positional.as_ref().or(shown.which.name.as_ref());
    let wanted = |other: &SnapshotName| name.is_none_or(|name| name == other);
    if let Some((_, snapshot)) = stored.usable.iter().find(|(other, _)| wanted(other)) {
        return Ok(snapshot.clone());
    }
    if let Some((name, why)) = stored.damaged.iter().find(|(other, _)| wanted(other)) {
        bail!("snapshot {name} is damaged; import it again: {why}");
    }
    bail!("there is no snapshot {}", name.context(NONE)?)
}

fn to_remove(stored: &Snapshots, which: Which) -> Result<SnapshotName> {
    let mut names =
        stored.usable.iter().map(|it| &it.0).chain(stored.damaged.iter().map(|it| &it.0));
    match (which.positional.or(which.name), names.next(), names.next()) {
        (Some(name), ..) => Ok(name),
        (None, Some(only), None) => Ok(only.clone()),
        (None, None, _) => bail!(NONE),
        (None, Some(_), Some(_)) => bail!(Misuse("name the snapshot to remove".into())),
    }
}
