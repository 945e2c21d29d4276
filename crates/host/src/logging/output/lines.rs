//! Splits a byte stream into timestamped lines, and remembers the last few.

use vsup_model::journal::{LAST_BYTES, LAST_LINES};

const LONGEST_LINE: usize = 64 << 10;

#[derive(Default)]
pub struct Lines {
    unfinished: Vec<u8>,
    tail: Vec<u8>,
}

impl Lines {
    /// Appends to `out` each line that `bytes` completes. An overlong line is split.
    pub fn feed(&mut self, mut bytes: &[u8], stamp: &[u8], out: &mut Vec<u8>) {
        self.remember(bytes);
        while !bytes.is_empty() {
            let room = LONGEST_LINE - self.unfinished.len();
            let (line, rest) = match memchr::memchr(b'\n', bytes) {
                Some(end) if end <= room => (&bytes[..end], &bytes[end + 1..]),
                _ if bytes.len() > room => bytes.split_at(room),
                _ => return self.unfinished.extend_from_slice(bytes),
            };
            self.emit(line, stamp, out);
            bytes = rest;
        }
    }

    pub fn has_open_line(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Appends to `out` the buffered line that has no newline yet, if there is one.
    pub fn finish(&mut self, stamp: &[u8], out: &mut Vec<u8>) {
        if !self.unfinished.is_empty() {
            self.emit(&[], stamp, out);
        }
    }

    /// Returns the last few lines of output that arrived since the previous call, and forgets them.
    pub fn take_tail(&mut self) -> Vec<String> {
        let tail = std::mem::take(&mut self.tail);
        let text = String::from_utf8_lossy(&tail);
        let mut lines: Vec<String> = text.lines().rev().take(LAST_LINES).map(Into::into).collect();
        lines.reverse();
        lines
    }

    fn emit(&mut self, end: &[u8], stamp: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(stamp);
        if !self.unfinished.is_empty() {
            out.append(&mut std::mem::take(&mut self.unfinished));
        }
        out.extend_from_slice(end);
        out.push(b'\n');
    }

    fn remember(&mut self, bytes: &[u8]) {
        let recent = &bytes[bytes.len().saturating_sub(LAST_BYTES)..];
        self.tail.drain(..(self.tail.len() + recent.len()).saturating_sub(LAST_BYTES));
        self.tail.extend_from_slice(recent);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lines_come_out_the_same_however_they_are_read(
            lengths in prop::collection::vec(
                prop_oneof![0..9_usize, LONGEST_LINE - 1..LONGEST_LINE + 2, Just(2 * LONGEST_LINE + 5)],
                0..6,
            ),
            chunk in 1000..70_000_usize,
        ) {
            let input: String = lengths.iter().map(|length| "x".repeat(*length) + "\n").collect();
            let mut lines = Lines::default();
            let mut out = Vec::new();
            for bytes in input.as_bytes().chunks(chunk) {
                lines.feed(bytes, b">", &mut out);
            }
            let expected = lengths.iter().flat_map(|length| {
                let parts = length.div_ceil(LONGEST_LINE).max(1);
                (0..parts).map(move |part| (length - part * LONGEST_LINE).min(LONGEST_LINE) + 1)
            });
            let text = String::from_utf8(out).unwrap();
            prop_assert!(text.lines().map(str::len).eq(expected));
        }
    }
}
