//! The two API requests that carry a file: downloading a backup, and uploading one to restore it.

use std::io::{Read, Write};
use std::path::PathBuf;

use anyhow::Context;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use serde_json::json;
use vsup_host::store::atomic;
use vsup_host::store::atomic::Durability;

use super::Service;
use crate::operations::files::Restore;
use crate::operations::table::Entry;
use crate::operations::{Actor, Error, ErrorKind, Operation};
use crate::store::backups;

pub const MEDIA_TYPE: &str = "application/octet-stream";
const MAX_BACKUP_BYTES: u64 = 16 << 30;
const CHUNK_BYTES: u64 = 256 << 10;

/// The directory that holds a backup's temporary file while the API sends or receives it.
fn directory(service: &Service) -> PathBuf {
    backups::directory(service.operations.running_config()).join("in-transit")
}

/// Deletes the temporary backups that remain if the controller was reloaded or killed during a
/// request. Such a file holds a copy of every key.
pub fn remove_leftovers(service: &Service) {
    let _ = std::fs::remove_dir_all(directory(service));
}

pub async fn answer(
    service: &Service,
    entry: Entry,
    actor: Actor,
    body: Body,
) -> Result<Response, Error> {
    let directory = directory(service);
    for level in [&backups::directory(service.operations.running_config()), &directory] {
        atomic::make_dir(level, 0o700, Durability::PowerCut)?;
    }
    let scratch = tempfile::tempdir_in(&directory).context("cannot make room for the backup")?;
    let path = scratch.path().join("backup");
    if entry.name == Restore::NAME {
        receive(body, atomic::create(&path).context("cannot store the backup")?).await?;
    }
    let input = json!({ "file": path });
    let output = service.run(move |operations| (entry.run)(operations, &actor, input)).await;
    // Remove the temporary file's path from error messages, since it means nothing to the caller.
    let scratch_name = format!("{}: ", path.display());
    let output = output
        .map_err(|error| Error { message: error.message.replace(&scratch_name, ""), ..error })?;
    if entry.name == Restore::NAME {
        return Ok(super::json(output));
    }
    let file = std::fs::File::open(&path).context("cannot read the backup")?;
    let length = file.metadata().context("cannot read the backup")?.len();
    let chunks = std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        let read = (&file).take(CHUNK_BYTES).read_to_end(&mut chunk);
        read.map(|count| (count > 0).then_some(chunk)).transpose()
    });
    let headers = [(CONTENT_TYPE, MEDIA_TYPE.to_owned()), (CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(futures_util::stream::iter(chunks))).into_response())
}

async fn receive(mut body: Body, mut file: std::fs::File) -> Result<(), Error> {
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        let Ok(data) = frame.map_err(Error::invalid)?.into_data() else { continue };
        length += data.len() as u64;
        if length > MAX_BACKUP_BYTES {
            return Err(ErrorKind::TooLarge.because("the backup exceeds the limit of 16 GiB"));
        }
        file.write_all(&data).context("cannot store the backup")?;
    }
    Ok(())
}
