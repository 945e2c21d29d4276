//! The commands `vsup controller export`, `import`, `backup` and `restore`.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use vsup_host::cli::{Session, out};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::input;
use vsup_model::config::input::InvalidFile;

use super::client::{Client, Target};
use super::snapshot_files;
use crate::enrolment::FORMAT;
use crate::operations::files::{Backup, Export, Import, Restore};

const MAX_EXPORT_BYTES: u64 = 256 << 20;
const START_OF_EXPORT: &str = "vsup enrolment ";
const START_OF_BACKUP: &str = "SQLite format 3\0";

pub fn export(client: &Client, file: Option<&Path>) -> Result<()> {
    file.map_or(Ok(()), |file| require_replaceable(file, START_OF_EXPORT, "export"))?;
    let export = client.call(Export {})?.export;
    if let Some(file) = file {
        return atomic::replace(file, export.as_bytes(), PRIVATE, Durability::PowerCut);
    }
    out::make_private();
    ensure!(out::raw(&export)?, "cannot write the export");
    Ok(())
}

pub fn import(session: &Session, client: &Client, file: &Path) -> Result<()> {
    let file = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    refuse_other_kind(file, START_OF_BACKUP, "this is a backup; use `restore`")?;
    let from_snapshots = file.is_dir();
    let export = if from_snapshots {
        String::from_utf8(FORMAT.seal(&snapshot_files::recover(file)?)?)?
    } else {
        input::read_text(file, MAX_EXPORT_BYTES)?
    };
    let done =
        client.call(Import { export, file_name: file.display().to_string(), from_snapshots })?;
    session.report(&done, |done| {
        format!(
            "Imported: {} new or changed, {} revoked, {} in all",
            done.changed, done.revoked, done.enrolled
        )
    })
}

pub fn backup(session: &Session, client: &Client, file: &Path) -> Result<()> {
    require_replaceable(file, START_OF_BACKUP, "backup")?;
    match &client.target {
        Target::Remote(remote) => remote.backup(file)?,
        Target::Local(_) => _ = client.call(Backup { file: std::path::absolute(file)? })?,
    }
    session.report(&json!({ "backup": file }), |_| {
        format!("Wrote {}; it holds every key", file.display())
    })
}

pub fn restore(session: &Session, client: &Client, file: &Path) -> Result<()> {
    refuse_other_kind(file, START_OF_EXPORT, "this is an export; use `import`")?;
    let done = match &client.target {
        Target::Remote(remote) => {
            let reply = remote.restore(file)?;
            client.warn(reply.warnings);
            reply.output
        }
        Target::Local(_) => client.call(Restore { file: std::path::absolute(file)? })?,
    };
    session.report(&done, |done| format!("Restored; branches enrolled now: {}", done.enrolled))
}

/// Fails if `file` holds anything but an earlier file of this `kind`, which starts with `magic`.
fn require_replaceable(file: &Path, magic: &str, kind: &str) -> Result<()> {
    let why = format!("this file is no {kind}, so it is not overwritten; choose another name");
    ensure!(
        magic.as_bytes().starts_with(&start_of(file, magic)?),
        InvalidFile::new(file, None, why)
    );
    Ok(())
}

fn refuse_other_kind(file: &Path, magic: &str, advice: &str) -> Result<()> {
    let is_other = start_of(file, magic).is_ok_and(|start| start == magic.as_bytes());
    ensure!(!is_other, InvalidFile::new(file, None, advice));
    Ok(())
}

/// As many of a plain file's first bytes as `magic` has. Anything else, such as a pipe, is not read.
fn start_of(file: &Path, magic: &str) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    if file.is_file() {
        std::fs::File::open(file)?.take(magic.len() as u64).read_to_end(&mut start)?;
    }
    Ok(start)
}
