//! Hides known secrets in text that leaves the box.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;

use super::endpoint::HttpUrl;
use super::journal::LAST_BYTES;
use super::text::{MASK, printable};

/// Shorter values, such as `1` and `on`, would hide much and protect nothing.
const SHORTEST: usize = 4;

#[derive(Clone, Default)]
pub struct Mask(BTreeSet<String>);

impl Mask {
    /// With each of its lines, and each encoding that vsup could give it.
    pub fn add(&mut self, secret: impl AsRef<[u8]>) {
        let bytes = secret.as_ref();
        if bytes.len() < SHORTEST {
            return;
        }
        let encoded =
            [hex::encode(bytes), hex::encode_upper(bytes), BASE64_STANDARD_NO_PAD.encode(bytes)];
        self.0.extend(encoded);
        let text = String::from_utf8_lossy(bytes);
        for line in text.lines().map(str::trim).filter(|line| line.len() >= SHORTEST) {
            let json = serde_json::Value::from(line).to_string();
            let json = json.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
            self.0.extend([line, &printable(line)].into_iter().chain(json).map(String::from));
        }
    }

    /// All but its public part.
    pub fn add_url(&mut self, url: &HttpUrl) {
        let url = url.reveal();
        let user = url.password().unwrap_or(url.username());
        [user].into_iter().chain(url.query()).for_each(|part| self.add(part));
        url.query_pairs().for_each(|(_, value)| self.add(&*value));
        if let Some(password) = url.password() {
            self.add(format!("{}:{password}", url.username()));
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn text(&self, text: &str) -> String {
        self.hide(text, 0)
    }

    /// Those of a failure. If they fill their room, they may begin in the middle of a secret.
    pub fn last_lines(&self, lines: &[String]) -> Vec<String> {
        let is_full =
            lines.iter().map(|line| line.len() + "\r\n".len()).sum::<usize>() >= LAST_BYTES;
        let cut = |line: &str| {
            let line = line.trim_start_matches(char::REPLACEMENT_CHARACTER);
            let ends = self.0.iter().flat_map(|it| it.char_indices().map(|(at, _)| &it[at..]));
            let end = ends.filter(|end| is_full && end.len() >= SHORTEST && line.starts_with(end));
            self.hide(line, end.map(str::len).max().unwrap_or(0))
        };
        let rest = lines.iter().skip(1).map(|line| self.text(line));
        lines.first().map(|line| cut(line)).into_iter().chain(rest).collect()
    }

    /// Finds all before it hides any, since two secrets may overlap.
    fn hide(&self, text: &str, first_bytes: usize) -> String {
        let mut is_secret = vec![false; text.len()];
        is_secret[..first_bytes].fill(true);
        for secret in &self.0 {
            for at in memchr::memmem::find_iter(text.as_bytes(), secret) {
                is_secret[at..at + secret.len()].fill(true);
            }
        }
        let (mut shown, mut at) = (String::with_capacity(text.len()), 0);
        for span in is_secret.chunk_by(bool::eq) {
            shown += if span[0] { MASK } else { &text[at..at + span.len()] };
            at += span.len();
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(secrets: &[&str]) -> Mask {
        let mut mask = Mask::default();
        secrets.iter().for_each(|secret| mask.add(secret));
        mask
    }

    #[test]
    fn each_form_of_a_secret_is_hidden() {
        let mask = of(&["ab\"cd", "one line\nanother", "on", "cdéf"]);
        for form in ["ab\"cd", "ab\\\"cd", "6162226364", "YWIiY2Q", "another", "ab\"cdéf"] {
            assert_eq!(mask.text(&format!("on <{form}>")), "on <********>");
        }
    }

    #[test]
    fn so_is_the_rest_of_one_that_was_cut() {
        let (mask, filler) = (of(&["very-secret"]), "x".repeat(LAST_BYTES));
        let lines =
            ["\u{fffd}-secret and more", "secret", "very-secret", &filler].map(String::from);
        assert_eq!(mask.last_lines(&lines)[..3], ["******** and more", "secret", "********"]);
        assert_eq!(mask.last_lines(&lines[1..2]), ["secret"]);
    }
}
