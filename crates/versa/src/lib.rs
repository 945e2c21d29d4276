//! Imports a snapshot from a Versa-style configuration, as captured from a terminal. The
//! configuration may be written as `set` commands or as nested braces.
//!
//! The module `capture` cleans the lines, `words` splits them, `statements` turns both forms into
//! lists of words, `facts` keeps the few values that matter, and `assemble` makes a snapshot of
//! those values and the command-line flags.
#![forbid(unsafe_code)]

mod algorithms;
mod assemble;
mod capture;
mod facts;
mod findings;
mod keys;
mod statements;
mod supplied;
mod wans;
mod words;

use std::path::Path;

use findings::Findings;
pub use statements::recognises;
pub use supplied::Supplied;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::snapshot_rules::Imported;
use vsup_model::name::SnapshotName;

pub const MAX_BYTES: u64 = 64 << 20;

pub fn parse(
    path: &Path,
    text: &str,
    name: &SnapshotName,
    supplied: &Supplied,
) -> Result<Imported, InvalidFile> {
    let mut findings = Findings::default();
    let devices = statements::read(text, &mut findings)
        .map_err(|flaw| InvalidFile::new(path, Some(flaw.line), flaw.problem))?;
    match assemble::snapshot(&devices, name, supplied, &mut findings) {
        Some(snapshot) if findings.problems.is_empty() => {
            findings.warnings.extend(vsup_model::config::snapshot_rules::warnings(&snapshot));
            Ok(Imported { snapshot, warnings: findings.warnings })
        }
        _ => Err(InvalidFile::new(path, None, findings.summary())),
    }
}

/// The `make fuzz` target for the configuration parser: panics if `input` breaks an invariant.
pub fn fuzz(input: &[u8]) {
    let text = vsup_model::config::input::decode(input).0;
    recognises(&text);
    let subnets = "10.255.0.0/24".parse().into_iter().collect();
    let interfaces = "vni-0/0=eth1".parse().into_iter().collect();
    let supplied = Supplied { subnets, interfaces, ..Supplied::default() };
    let name = SnapshotName::POSTSTAGING.parse().into_iter().next();
    // If the input imports, check that the snapshot reads back unchanged from its stored JSON.
    if let Some(Ok(Imported { snapshot, .. })) =
        name.map(|name| parse(Path::new("c"), &text, &name, &supplied))
    {
        let stored = serde_json::to_vec(&snapshot).unwrap_or_default();
        assert!(serde_json::from_slice(&stored).ok() == Some(snapshot));
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
