//! A hub's snapshot: the file that `upstream` names, and what the main controller's offers have made
//! of it since. The hub does not write to that file, which is the operator's.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::config::input::InvalidFile;
use vsup_model::endpoint::Subnet;
use vsup_model::snapshot::Snapshot;
use vsup_policy::upstream::for_hub;
use vsup_rescue::snapshot::read_yaml;

use crate::config::ControllerConfig;

const FORMAT: Format = Format { kind: "upstream", version: 1 };

#[derive(Serialize, Deserialize)]
struct Updated {
    /// What the operator's file held when `offered` was stored.
    written: Snapshot,
    offered: Snapshot,
}

pub fn own_networks(config: &ControllerConfig) -> Vec<Subnet> {
    vec![Subnet(config.management_address.into()), Subnet(config.pool)]
}

/// Reads the operator's file.
pub fn read_snapshot(config: &ControllerConfig) -> Result<Option<Snapshot>> {
    let Some(path) = &config.upstream else { return Ok(None) };
    let usable = for_hub(read_yaml(path)?, &own_networks(config));
    Ok(Some(usable.map_err(|problem| InvalidFile::new(path, None, problem))?))
}

/// The snapshot to use, if the operator's file holds `written`.
pub fn with_offers(config: &ControllerConfig, written: Snapshot) -> Snapshot {
    let updated = file(config).read::<Updated>().unwrap_or_else(|error| {
        tracing::warn!("the hub uses its snapshot as it is written: {error:#}");
        None
    });
    match updated {
        Some(updated) if updated.written == written => updated.offered,
        // An edit of the file counts, but must not bring back a key that a rotation has ended.
        Some(Updated { written: before, offered }) if before.has_key_of(&written) => {
            Snapshot { id: offered.id, credential: offered.credential, ..written }
        }
        Some(_) | None => written,
    }
}

pub fn store(config: &ControllerConfig, written: Snapshot, offered: Snapshot) -> Result<()> {
    file(config).write(&Updated { written, offered })
}

fn file(config: &ControllerConfig) -> Sealed {
    Sealed::durable(FORMAT, &config.dirs.state.join("upstream"))
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Updated);
}
