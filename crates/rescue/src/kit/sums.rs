//! The checksums of a kit's files, and the record of where on the box each came from.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use ring::digest;

use super::{Kit, SUMS};

/// The kit's list of the box's files that it has copies of, in the format of `sha256sum`.
pub const SOURCES: &str = "SOURCES";

pub fn of(path: &Path) -> Result<String> {
    let hash = || -> std::io::Result<_> {
        let mut file = File::open(path)?;
        let mut sum = digest::Context::new(&digest::SHA256);
        let mut buffer = vec![0; 1 << 16];
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(hex::encode(sum.finish())),
                count => sum.update(&buffer[..count]),
            }
        }
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

pub fn line(sum: &str, path: &Path) -> String {
    format!("{sum}  {}\n", path.display())
}

/// The paths that the kit's `list` names, each with its checksum.
pub fn listed(kit: &Kit, list: &str) -> Result<Vec<(String, String)>> {
    let text = fs::read_to_string(kit.dir.join(list))
        .with_context(|| format!("cannot read the kit's {list}"))?;
    let lines = text.lines().filter_map(|line| line.split_once("  "));
    Ok(lines.map(|(sum, path)| (path.to_owned(), sum.to_owned())).collect())
}

/// The first file of the kit that is missing or altered.
pub fn damaged(kit: &Kit) -> Result<Option<String>> {
    first_wrong(kit, SUMS)
}

/// The first file of the box that is no longer what the kit has a copy of.
pub fn changed_on_box(kit: &Kit) -> Result<Option<String>> {
    first_wrong(kit, SOURCES)
}

fn first_wrong(kit: &Kit, list: &str) -> Result<Option<String>> {
    let is_wrong =
        |(path, sum): &(String, String)| of(&kit.dir.join(path)).ok().as_ref() != Some(sum);
    Ok(listed(kit, list)?.into_iter().find(is_wrong).map(|(path, _)| path))
}
