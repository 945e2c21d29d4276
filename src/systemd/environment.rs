//! Reads the values of a unit's environment variables, which may be secrets.

use anyhow::Result;
use vsup_host::process::env_file;
use vsup_host::store::blocking::one_at_a_time;
use vsup_model::config::service::EnvFile;
use vsup_model::unit::UnitName;

use super::bus::{Bus, Environment};

pub async fn values(unit: &UnitName) -> Result<Vec<String>> {
    let mut bus = Bus::connect().await?;
    let path = bus.load(unit.as_str()).await?;
    let environment: Environment = bus.properties(&path).await?;
    let assigned = environment.environment.into_iter().flatten();
    let mut values: Vec<_> =
        assigned.filter_map(|assignment| Some(assignment.split_once('=')?.1.into())).collect();
    let mut files = Vec::new();
    for (path, optional) in environment.environment_files.into_iter().flatten() {
        // systemd expands a glob in an env file's path, but vsup does not. Fail, rather than miss
        // the secrets in the matching files.
        anyhow::ensure!(!path.contains(['*', '?', '[']), "{path} is a pattern");
        files.push(EnvFile { path: path.parse().map_err(anyhow::Error::msg)?, optional });
    }
    let name = format!("environment {unit}");
    values.extend(one_at_a_time(name, move || Ok(env_file::values(&files)?)).await?);
    Ok(values)
}
