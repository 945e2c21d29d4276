//! Hides secrets in text that leaves the box: those that vsup knows, and the password of any URL.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::endpoint::HttpUrl;
use super::journal::{LAST_BYTES, LAST_LINES};
use super::text::{MASK, printable};

/// Shorter values, such as `1` and `on`, would hide much and protect nothing.
const SHORTEST: usize = 4;
/// So would these.
const SETTINGS: [&str; 16] = [
    "true",
    "false",
    "none",
    "null",
    "auto",
    "default",
    "enabled",
    "disabled",
    "trace",
    "debug",
    "info",
    "notice",
    "warn",
    "warning",
    "error",
    "localhost",
];
/// A URL's user with no password is taken for a token if it is this long.
const SHORTEST_TOKEN: usize = 12;
/// Bounds the work on a line that is one URL after another.
const MAX_URL_BYTES: usize = 2048;
const URL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Each form of each secret, without its white space. So it is found however its lines are broken.
#[derive(Clone, Default)]
pub struct Mask(BTreeSet<Vec<u8>>);

/// Returns what a log has put before a line of a service's, such as its time.
pub type Stamp = fn(&str) -> &str;

impl Mask {
    /// With each of its lines, and what is secret in any URL that it holds.
    pub fn add(&mut self, secret: impl AsRef<[u8]>) {
        let bytes = secret.as_ref();
        let text = String::from_utf8_lossy(bytes);
        self.add_forms(bytes);
        for line in text.lines().map(str::trim) {
            self.add_forms(line.as_bytes());
            // A program may drop a last slash, or the padding of Base64.
            self.add_forms(line.trim_matches(|c: char| c.is_ascii_punctuation()).as_bytes());
        }
        self.add_urls_in(&text);
    }

    /// All but its public part.
    pub fn add_url(&mut self, url: &HttpUrl) {
        let url = url.reveal();
        self.add_urls_in(url.as_str());
        if url.password().is_none() {
            self.add_url_part(url.username());
        }
    }

    /// The credentials and queries of the URLs in a text that is no secret itself, such as a command.
    pub fn add_urls_in(&mut self, text: &str) {
        for place in urls_in(text) {
            let url = &text[place];
            if let Some(credentials) = credentials_of(url) {
                self.add_url_part(&url[credentials.clone()]);
                // HTTP sends the user and the password together, in Base64.
                self.add_url_part(&url[..credentials.end]);
            }
            let Some((_, query)) = url.split_once('?') else { continue };
            self.add_url_part(query);
            for (_, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
                self.add_url_part(value);
            }
        }
    }

    /// Stops hiding a word that is plain to see anyway, such as the name of an interface.
    pub fn allow(&mut self, word: &str) {
        self.0.remove(word.as_bytes());
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn text(&self, text: &str) -> String {
        let mut is_secret = vec![false; text.len()];
        self.find(&Squeezed::of(text, |_| ""), &mut is_secret);
        hide(text, is_secret)
    }

    /// The end of a log. A secret may be split over its lines, and cut at its start.
    pub fn log(&self, text: &str, stamp: Stamp) -> String {
        let mut is_secret = vec![false; text.len()];
        let output = Squeezed::of(text, stamp);
        self.find(&output, &mut is_secret);
        self.find_cut_one(&output, &mut is_secret);
        self.find(&Squeezed::of(text, |_| ""), &mut is_secret);
        hide(text, is_secret)
    }

    /// Those of a failure. If they fill their room, they may begin in the middle of a secret.
    pub fn last_lines(&self, lines: &[String]) -> Vec<String> {
        let bytes: usize = lines.iter().map(|line| line.len() + "\r\n".len()).sum();
        let text = lines.join("\n");
        let masked = match bytes >= LAST_BYTES || lines.len() >= LAST_LINES {
            true => self.log(text.trim_start_matches(char::REPLACEMENT_CHARACTER), |_| ""),
            false => self.text(&text),
        };
        masked.lines().map(String::from).collect()
    }

    fn add_url_part(&mut self, part: &str) {
        self.add_forms(part.as_bytes());
        self.add_forms(&percent_decode_str(part).collect::<Vec<_>>());
    }

    fn add_forms(&mut self, secret: &[u8]) {
        let text = String::from_utf8_lossy(secret);
        let is_setting = SETTINGS.iter().any(|word| word.eq_ignore_ascii_case(&text));
        if secret.len() < SHORTEST || is_setting {
            return;
        }
        let json = serde_json::Value::from(&*text).to_string();
        let json = &json[1..json.len() - 1];
        let spellings = [
            printable(&text).into(),
            json.to_owned(),
            json.replace('/', "\\/"),
            json.chars().map(as_ascii_json).collect(),
            percent_encode(secret, URL_ESCAPED).to_string(),
            hex::encode(secret),
            hex::encode_upper(secret),
            text.to_string(),
        ];
        for form in spellings.into_iter().chain(base64_forms(secret)) {
            let squeezed: Vec<_> = form.bytes().filter(|it| !it.is_ascii_whitespace()).collect();
            self.0.extend((squeezed.len() >= SHORTEST).then_some(squeezed));
        }
    }

    fn find(&self, text: &Squeezed, is_secret: &mut [bool]) {
        for secret in &self.0 {
            for start in memchr::memmem::find_iter(&text.bytes, secret) {
                text.mark(start..start + secret.len(), is_secret);
            }
        }
    }

    fn find_cut_one(&self, text: &Squeezed, is_secret: &mut [bool]) {
        for secret in &self.0 {
            let mut ends = (0..=secret.len() - SHORTEST).map(|start| &secret[start..]);
            if let Some(end) = ends.find(|end| text.bytes.starts_with(end)) {
                text.mark(0..end.len(), is_secret);
            }
        }
    }
}

/// A text without its white space and its stamps.
#[derive(Default)]
struct Squeezed {
    bytes: Vec<u8>,
    /// Where the text has each of them.
    places: Vec<usize>,
}

impl Squeezed {
    fn of(text: &str, stamp: Stamp) -> Self {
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

    fn mark(&self, found: Range<usize>, is_secret: &mut [bool]) {
        self.places[found].iter().for_each(|place| is_secret[*place] = true);
    }
}

/// All is found before any is hidden, since two secrets may overlap.
fn hide(text: &str, mut is_secret: Vec<bool>) -> String {
    for url in urls_in(text) {
        if let Some(credentials) = credentials_of(&text[url.clone()]) {
            is_secret[url][credentials].fill(true);
        }
    }
    let mut shown = String::with_capacity(text.len());
    let mut was_hidden = false;
    for (place, character) in text.char_indices() {
        let is_hidden = is_secret[place..place + character.len_utf8()].contains(&true);
        match (is_hidden, was_hidden) {
            (false, _) => shown.push(character),
            (true, false) => shown.push_str(MASK),
            (true, true) => {}
        }
        was_hidden = is_hidden;
    }
    shown
}

/// What follows each `://`, up to white space or a double quote.
fn urls_in(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut last_end = 0;
    text.match_indices("://").map(move |(place, separator)| {
        let start = place + separator.len();
        if start > last_end {
            let length = text[start..].find(|c: char| c.is_whitespace() || c == '"');
            last_end = length.map_or(text.len(), |length| start + length);
        }
        start..text.floor_char_boundary(last_end.min(start + MAX_URL_BYTES))
    })
}

/// Where a URL without its scheme has its password, or a token in place of a user.
fn credentials_of(url: &str) -> Option<Range<usize>> {
    let authority = url.split(['/', '?', '#']).next()?;
    let Some(end) = authority.rfind('@') else {
        // People leave a `/` in a password as it is. Digits after the colon are a port.
        let (user, after) = authority.split_once(':').filter(|_| !url.starts_with('['))?;
        let is_port = after.bytes().all(|byte| byte.is_ascii_digit());
        return url.rfind('@').filter(|_| !is_port).map(|end| user.len() + 1..end);
    };
    match url[..end].find(':') {
        Some(colon) => Some(colon + 1..end),
        None => (end >= SHORTEST_TOKEN).then_some(0..end),
    }
}

/// A secret may begin at any of the three bytes of a group. The characters that it shares with its
/// neighbours are left out.
fn base64_forms(secret: &[u8]) -> Vec<String> {
    let mut forms = Vec::new();
    for alphabet in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        forms.push(alphabet.encode(secret));
        for before in 0..3 {
            let encoded = alphabet.encode([&[0; 2][..before], secret].concat());
            forms.push(encoded[(before * 8).div_ceil(6)..(before + secret.len()) * 8 / 6].into());
        }
    }
    forms
}

fn as_ascii_json(character: char) -> String {
    if character.is_ascii() {
        return character.into();
    }
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of(secrets: &[&str]) -> Mask {
        let mut mask = Mask::default();
        secrets.iter().for_each(|secret| mask.add(secret));
        mask
    }

    #[test]
    fn each_form_of_a_secret_is_hidden() {
        let mask = of(&["ab\"cd", "one line\nanother", "on", "true", "cdéf", "https://h/path/"]);
        let forms = [
            "ab\"cd",
            "ab\\\"cd",
            "ab%22cd",
            "6162226364",
            "YWIiY2Q",
            "another",
            "ab\"cdéf",
            "cd\\u00e9f",
            "https://h/path",
            "https:\\/\\/h\\/path",
        ];
        for form in forms {
            assert_eq!(mask.text(&format!("on <{form}> true")), "on <********> true");
        }
    }

    #[test]
    fn the_password_of_any_url_is_hidden_and_the_rest_stays() {
        for (url, shown) in [
            ("--proxy=http://noc:pw@192.0.2.1:3128", "--proxy=http://noc:********@192.0.2.1:3128"),
            ("mqtts://box:p@ss@broker/x", "mqtts://box:********@broker/x"),
            ("amqp://box:a/b#c@broker", "amqp://box:********@broker"),
            ("redis://:pw@cache,redis://:pw2@other", "redis://:********@other"),
            ("https://0123456789abcdef@git", "https://********@git"),
            ("ssh://root@box http://box:80/a@b", "ssh://root@box http://box:80/a@b"),
        ] {
            let masked = Mask::default().text(url);
            assert!(masked.ends_with(shown) && !masked.contains("pw"), "{masked}");
        }
    }

    #[test]
    fn a_urls_password_is_hidden_when_it_stands_alone() {
        let mask = of(&["postgres://app:s3%2Fcret@db/"]);
        assert_eq!(mask.text("as s3/cret or s3%2Fcret"), "as ******** or ********");
    }

    #[test]
    fn so_is_the_rest_of_a_secret_that_was_cut() {
        let mask = of(&["very-secret"]);
        let filler = "x".repeat(LAST_BYTES);
        let lines = ["\u{fffd}-secret and more", "secret", "very-", "secret", &filler];
        let lines = lines.map(String::from);
        let masked = ["******** and more", "secret", "********", "********"];
        assert_eq!(mask.last_lines(&lines)[..4], masked);
        assert_eq!(mask.last_lines(&lines[1..2]), ["secret"]);
    }

    proptest! {
        #[test]
        fn base64_is_found_wherever_it_starts_and_its_line_is_split(
            before in "[a-z]{0,9}",
            secret in "[A-Z]{12,30}",
            split in 0..16_usize,
        ) {
            let mut encoded = BASE64_STANDARD_NO_PAD.encode(format!("{before}{secret}!"));
            let whole = encoded.len();
            encoded.insert_str(split, "\n12:00:01 ");
            let stamp: Stamp = |line| line.split(' ').next().unwrap();
            let masked = of(&[&secret]).log(&format!("12:00:00 {encoded}"), stamp);
            let left = masked.chars().filter(|c| !"* \n".contains(*c)).count() - 16;
            prop_assert!(masked.contains("\n12:00:01 "));
            prop_assert!(whole - left >= secret.len() * 8 / 6 - 1, "{}", masked);
        }
    }
}
