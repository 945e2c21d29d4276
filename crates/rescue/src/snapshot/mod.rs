//! Snapshots, each of which holds all that a branch needs to call a controller. This module reads
//! them from YAML, and stores them in checksummed files.

mod certificates;
mod copy;
mod spares;
mod store;
mod view;
pub mod yaml_form;

use std::path::Path;

pub use copy::{is_same_box, secret_key};
pub use store::{Snapshots, Store};
pub use view::View;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{MAX_BYTES, input};
use vsup_model::snapshot::Snapshot;

pub fn read_yaml(path: &Path) -> Result<Snapshot, InvalidFile> {
    yaml_form::parse(path, &input::read_text(path, MAX_BYTES)?)
}

#[cfg(test)]
mod tests;
