//! Finds the box's config and snapshots for the support bundle. Collects the secrets in them and in
//! the files that they name, so that the bundle can mask those secrets.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tokio::time::timeout;
use vsup_host::process::env_file;
use vsup_host::store::mounts::resolved;
use vsup_host::store::saved;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::service::{EnvFile, Service};
use vsup_model::config::texts::Texts;
use vsup_model::config::{Config, MAX_BYTES, input, texts};
use vsup_model::mask::Mask;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_rescue::snapshot::Store;

use super::archive::{PART_TIMEOUT, off_thread};
use crate::branch::ChangeStore;
use crate::systemd::environment;

pub struct Known {
    pub dirs: Dirs,
    pub mask: Mask,
    /// The name and text of each config file. Empty if the config is invalid, because its secrets
    /// could then be anywhere in the text.
    pub texts: Vec<(String, String)>,
    pub snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    /// The services whose `env` values are all known, and whose output can therefore be masked.
    pub services: Vec<Arc<Service>>,
    pub problems: Vec<String>,
}

type Valid = (Config, Texts);

impl Known {
    pub async fn find(path: PathBuf) -> Result<Self> {
        let config = path.clone();
        let (dirs, present) = off_thread(move || {
            let present = Texts::read(&config).and_then(|texts| valid(&config, texts));
            Ok((Dirs::find(&config, present.as_ref().ok().map(|(parsed, _)| parsed)), present))
        })
        .await
        .with_context(|| format!("cannot read {}", path.display()))?;
        let mut problems = Vec::new();
        if let Err(error) = &present {
            problems.push(format!("config: this is the last valid one, since {error}"));
        }
        let config = path.clone();
        let dirs_to_read = dirs.clone();
        let stored = off_thread(move || {
            if let Err(error) = dirs_to_read.state.read_dir()
                && error.kind() == ErrorKind::PermissionDenied
            {
                return Ok(Err(error));
            }
            let last = crate::branch::last_used_texts(&dirs_to_read)
                .and_then(|texts| valid(&config, texts).ok());
            Ok(Ok((last, Store::new(&dirs_to_read.state, &config).load())))
        });
        let (last, snapshots) = match stored.await {
            Ok(stored) => {
                stored.with_context(|| format!("cannot read {}", dirs.state.display()))?
            }
            Err(error) => (None, Err(error)),
        };
        let snapshots = snapshots.unwrap_or_else(|error| {
            problems.push(format!("snapshots: {error:#}"));
            Default::default()
        });
        for (name, why) in &snapshots.damaged {
            problems.push(format!("snapshots/{name}: {why}"));
        }

        let mut known = Self {
            dirs,
            mask: Mask::default(),
            texts: Vec::new(),
            snapshots: snapshots.usable,
            services: Vec::new(),
            problems,
        };
        for (_, snapshot) in &known.snapshots {
            add_keys(&mut known.mask, snapshot);
        }
        let configs: Vec<_> = present.ok().into_iter().chain(last).collect();
        let store = ChangeStore::new(&known.dirs, &path);
        let config = path.clone();
        let base = configs.first().cloned();
        let masks_of_changes = off_thread(move || {
            let mut masks = Vec::new();
            for dir in store.copy_dirs() {
                if let Some(base) = &base {
                    masks.push(secrets_under(&dir, &config, base));
                }
            }
            Ok(masks)
        });
        for mask in masks_of_changes.await.unwrap_or_default() {
            known.mask.merge(mask);
        }
        known.take_configs(&path, configs).await;
        for interface in nix::net::if_::if_nameindex().iter().flatten() {
            known.mask.allow(&interface.name().to_string_lossy());
        }
        Ok(known)
    }

    /// Collects the secrets and services of all `configs`. Only the first config's text goes into
    /// the bundle. The others matter because running services may have been started with them, and
    /// may print their secrets.
    async fn take_configs(&mut self, path: &Path, mut configs: Vec<Valid>) {
        configs.dedup_by(|(_, texts), (_, earlier_texts)| texts == earlier_texts);
        if let Some((_, texts)) = configs.first() {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            self.texts = vec![(name, texts.main.clone())];
            for (name, text) in &texts.services_d {
                self.texts.push((format!("services.d/{name}"), text.clone()));
            }
        }
        for (config, _) in &configs {
            self.mask.merge(config.secrets());
        }
        let services: Vec<_> =
            configs.into_iter().flat_map(|(config, _)| config.services).collect();
        let values = join_all(services.iter().map(|service| values_of(service))).await;
        let mut unknown = Vec::new();
        for (service, values) in services.iter().zip(values) {
            match values {
                Ok(values) => {
                    for value in &values {
                        self.mask.add(value);
                    }
                }
                Err(error) if !unknown.contains(&&service.name) => {
                    let name = &service.name;
                    self.problems
                        .push(format!("logs/services/{name}: it cannot be masked: {error:#}"));
                    unknown.push(name);
                }
                Err(_) => {}
            }
        }
        for service in services.iter().filter(|service| !unknown.contains(&&service.name)) {
            if self.services.iter().all(|other| other.name != service.name) {
                self.services.push(service.clone());
            }
        }
    }
}

fn valid(path: &Path, texts: Texts) -> Result<Valid, vsup_model::config::input::InvalidFile> {
    Ok((Config::from_texts(path, &texts)?, texts))
}

/// Collects the secrets from the copies of the config and env files that `vsup change` keeps under
/// `copies`. Those secrets may no longer be in use, but the logs may still hold them.
fn secrets_under(copies: &Path, path: &Path, (present, texts): &Valid) -> Mask {
    let copy_of = |path: &Path| saved::within(copies, &resolved(path));
    let read = |file: &Path| input::read_text(file, MAX_BYTES).ok();
    let mut texts = texts.clone();
    texts.main = read(&copy_of(path)).unwrap_or(texts.main);
    let others = copy_of(&texts::services_d(path)).read_dir().into_iter().flatten().flatten();
    texts.services_d.extend(others.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some((name, read(&entry.path())?))
    }));
    let config = Config::from_texts(path, &texts).unwrap_or_else(|_| present.clone());
    let mut mask = config.secrets();
    let runs = config.services.iter().filter_map(|service| service.run());
    for file in runs.flat_map(|run| &run.context.env_files) {
        let Ok(path) = copy_of(&file.path).to_string_lossy().parse() else { continue };
        let values = env_file::values(&[EnvFile { path, optional: true }]);
        for value in values.iter().flatten() {
            mask.add(value);
        }
    }
    mask
}

async fn values_of(service: &Service) -> Result<Vec<String>> {
    if let Some(unit) = service.unit() {
        return timeout(PART_TIMEOUT, environment::values(unit))
            .await
            .context("systemd does not answer")?;
    }
    let files = service.run().map(|run| run.context.env_files.clone()).unwrap_or_default();
    if files.is_empty() {
        return Ok(Vec::new());
    }
    off_thread(move || Ok(env_file::values(&files)?)).await
}

fn add_keys(mask: &mut Mask, snapshot: &Snapshot) {
    match &snapshot.credential {
        Credential::Psk(key) => mask.add(key.reveal()),
        Credential::Certificate(certificate) => mask.add(certificate.key.reveal()),
    }
    for account in snapshot.wans.iter().flat_map(|wan| wan.accounts()) {
        mask.add(account.password.reveal());
        mask.add(account.reveal());
    }
    for controller in &snapshot.controllers {
        if let Some(key) = &controller.remote_psk {
            mask.add(key.reveal());
        }
        if let Some(url) = &controller.alarm_url {
            mask.add_url(url);
        }
    }
}
