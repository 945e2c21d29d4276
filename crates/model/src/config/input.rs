//! Reads the text files that people write, such as the config. Allows for byte order marks, limits
//! the size, and reports a problem with the file's path and line.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::text::printable;

pub const MARKDOWN_FENCE: &str = "this is a Markdown fence; remove it, and the one that closes it";

/// An error in a file that its author has to fix. A command that hits it exits with code 78.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", printable(.0))]
pub struct InvalidFile(String);

impl InvalidFile {
    pub fn new(path: &Path, line: Option<usize>, problem: impl fmt::Display) -> Self {
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        Self(format!("{}{line}: {problem:#}", path.display()))
    }
}

pub fn too_large(path: &Path, max_bytes: u64) -> InvalidFile {
    let limit = match max_bytes {
        ..0x10_0000 => format!("{} KiB", max_bytes >> 10),
        _ => format!("{} MiB", max_bytes >> 20),
    };
    InvalidFile::new(path, None, format!("the file exceeds the limit of {limit}"))
}

pub fn read_bytes(path: &Path, max_bytes: u64) -> Result<Vec<u8>, InvalidFile> {
    let invalid = |problem: String| InvalidFile::new(path, None, problem);
    let unreadable = |error| invalid(format!("cannot read the file: {error}"));
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    if size > max_bytes {
        return Err(too_large(path, max_bytes));
    }
    // A pipe reports no size, so the read itself is bounded too.
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(max_bytes + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > max_bytes {
        return Err(too_large(path, max_bytes));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, InvalidFile> {
    text_of(path, &read_bytes(path, max_bytes)?)
}

pub fn text_of(path: &Path, bytes: &[u8]) -> Result<String, InvalidFile> {
    let (text, malformed) = decode(bytes);
    let (flaw, problem) = if malformed {
        (char::REPLACEMENT_CHARACTER, "the text is not UTF-8; save the file as UTF-8")
    } else {
        ('\0', "the file holds NUL bytes; if it is text and whole, save it as UTF-8")
    };
    match text.split_once(flaw) {
        Some((before, _)) => Err(InvalidFile::new(path, Some(before.split('\n').count()), problem)),
        None => Ok(text.into_owned()),
    }
}

/// Decodes UTF-8, or the encoding that a byte order mark names. The returned flag is true if some
/// bytes were invalid and were replaced with U+FFFD.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, malformed)
}
