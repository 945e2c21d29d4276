//! Staging snapshots: read from what people write, and kept sealed.

mod certificates;
mod store;
mod view;
mod yaml_form;

use std::path::Path;

use crate::config::input::{self, InvalidFile};
use crate::model::snapshot::Snapshot;
pub use store::{Shelf, Store};
pub use view::View;

pub struct Imported {
    pub snapshot: Snapshot,
    pub warnings: Vec<String>,
}

/// Reads and validates a snapshot, with the key files that it names.
pub fn read(path: &Path) -> Result<Imported, InvalidFile> {
    let snapshot = yaml_form::parse(path, &input::read_text(path, crate::config::MAX_BYTES)?)?;
    Ok(Imported { warnings: warnings(&snapshot), snapshot })
}

/// What works, but is unlikely to be what was meant.
pub fn warnings(snapshot: &Snapshot) -> Vec<String> {
    const WEAK: [&str; 10] = [
        "des", "3des", "null", "md5", "sha", "sha1", "modp768", "modp1024", "modp1536", "blowfish",
    ];
    let silent = snapshot.controllers.iter().filter(|controller| controller.alarm_url.is_none());
    let silent = silent.map(|controller| {
        format!("controller {} has no alarm_url, so it gets no alarms", controller.address)
    });
    let proposals = snapshot.proposals.ike.iter().chain(&snapshot.proposals.esp);
    let weak = proposals.filter_map(|proposal| {
        let weak: Vec<_> = proposal.split('-').filter(|word| WEAK.contains(word)).collect();
        (!weak.is_empty()).then(|| format!("proposal {proposal} is weak: {}", weak.join(", ")))
    });
    silent.chain(weak).collect()
}

#[cfg(test)]
mod tests;
