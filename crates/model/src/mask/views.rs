//! Normalised views of a text, in which the mask searches for secrets. Each view maps its bytes
//! back to their positions in the original text.

use std::ops::Range;

use super::{DROPPED, Stamp};

/// A text with its white space and its log prefixes, such as timestamps, removed.
#[derive(Default)]
pub struct Squeezed {
    pub bytes: Vec<u8>,
    /// Where each of `bytes` is in the original text.
    places: Vec<usize>,
}

impl Squeezed {
    pub fn of(text: &str, stamp: Stamp) -> Self {
        let mut squeezed = Self::default();
        let mut line_start = 0;
        for line in text.split_inclusive('\n') {
            for (column, byte) in line.bytes().enumerate().skip(stamp(line).len()) {
                if !byte.is_ascii_whitespace() {
                    squeezed.bytes.push(byte);
                    squeezed.places.push(line_start + column);
                }
            }
            line_start += line.len();
        }
        squeezed
    }

    pub fn mark(&self, found: Range<usize>, is_secret: &mut [bool]) {
        for place in &self.places[found] {
            is_secret[*place] = true;
        }
    }
}

/// A text in which URL escapes (`%41`) and JSON escapes (`\u0041`) are decoded. Programs differ in
/// which characters they escape, so searching the decoded text finds a secret however it was
/// escaped.
#[derive(Default)]
pub struct Unescaped {
    pub bytes: Vec<u8>,
    /// For each of `bytes`, the range of the original text that it was decoded from.
    sources: Vec<Range<usize>>,
}

impl Unescaped {
    pub fn of(text: &[u8]) -> Self {
        let mut unescaped = Self::default();
        let mut source = 0..0;
        while let Some(rest) = text.get(source.end..).filter(|rest| !rest.is_empty()) {
            let (mut meant, length) = escape_at(rest).unwrap_or_else(|| (rest[..1].to_vec(), 1));
            source.end += length;
            meant.retain(|byte| {
                !byte.is_ascii_whitespace() && !DROPPED.contains(&char::from(*byte))
            });
            unescaped.sources.extend(meant.iter().map(|_| source.clone()));
            unescaped.bytes.extend(meant);
            // Keep a lone backslash in the source range of the next character, which it escapes.
            if length > 1 || rest[0] != b'\\' {
                source.start = source.end;
            }
        }
        unescaped
    }

    pub fn source_of(&self, found: Range<usize>) -> Range<usize> {
        self.sources[found.start].start..self.sources[found.end - 1].end
    }
}

/// If `text` starts with a `%XX` or `\uXXXX` escape, returns the decoded bytes and the length of
/// the escape.
fn escape_at(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    if text.starts_with(b"%") {
        return Some((hex::decode(text.get(1..3)?).ok()?, 3));
    }
    if !text.starts_with(b"\\u") {
        return None;
    }
    // Try to decode one `\uXXXX` escape (6 bytes), and then a UTF-16 surrogate pair (12 bytes).
    [6, 12].into_iter().find_map(|length| {
        let quoted = [b"\"", text.get(..length)?, b"\""].concat();
        Some((serde_json::from_slice::<String>(&quoted).ok()?.into_bytes(), length))
    })
}
