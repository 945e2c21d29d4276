//! Reads text files as people save them, and says what is wrong with one.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::model::text::printable;

/// A file that its author has to mend. Commands exit 78 on it.
#[derive(Clone, Debug)]
pub struct InvalidFile {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

impl InvalidFile {
    pub fn new(path: &Path, line: Option<usize>, problem: impl fmt::Display) -> Self {
        Self { path: path.to_owned(), line, problem: format!("{problem:#}") }
    }
}

impl fmt::Display for InvalidFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", printable(&self.path.to_string_lossy()))?;
        if let Some(line) = self.line {
            write!(out, ":{line}")?;
        }
        write!(out, ": {}", printable(&self.problem))
    }
}

impl std::error::Error for InvalidFile {}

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
    text_of(path, read_bytes(path, max_bytes)?)
}

pub fn text_of(path: &Path, bytes: Vec<u8>) -> Result<String, InvalidFile> {
    let bytes = as_utf8(bytes).map_err(|problem| InvalidFile::new(path, None, problem))?;
    let line_at = |bytes: &[u8], end| 1 + bytes.iter().take(end).filter(|b| **b == b'\n').count();
    if let Some(position) = memchr::memchr(0, &bytes) {
        let problem = "the file holds NUL bytes; it is damaged, or not a text file";
        return Err(InvalidFile::new(path, Some(line_at(&bytes, position)), problem));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        InvalidFile::new(path, Some(line), "the text is not UTF-8; save the file as UTF-8")
    })
}

/// Converts UTF-16 and drops a byte order mark. All other bytes stay as they are.
pub fn as_utf8(mut bytes: Vec<u8>) -> Result<Vec<u8>, &'static str> {
    let unit: fn([u8; 2]) -> u16 = match bytes.as_slice() {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err("the text is UTF-32; save the file as UTF-8");
        }
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => u16::from_be_bytes,
        _ => {
            while bytes.starts_with("\u{feff}".as_bytes()) {
                bytes.drain(..3);
            }
            return Ok(bytes);
        }
    };
    let (pairs, rest) = bytes.as_chunks();
    let chars = char::decode_utf16(pairs.iter().copied().map(unit));
    match chars.skip_while(|c| *c == Ok('\u{feff}')).collect::<Result<String, _>>() {
        Ok(text) if rest.is_empty() => Ok(text.into()),
        _ => Err("the text is damaged UTF-16; save the file as UTF-8"),
    }
}
