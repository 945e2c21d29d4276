//! Hides secrets in text that leaves the box, such as a service's output. It hides the secrets that
//! vsup has been told of, and the password in any URL.

#[cfg(test)]
mod tests;
mod views;

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use views::{Squeezed, Unescaped};

use super::endpoint::HttpUrl;
use super::journal::{LAST_BYTES, LAST_LINES};
use super::text::{MASK, printable};

/// Values shorter than this, such as `1` and `on`, are not masked. Masking them would hide much
/// ordinary text and protect nothing.
const SHORTEST: usize = 4;
/// Common setting values that are never masked. Masking them would hide much ordinary text and
/// protect nothing.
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
/// In a URL with no password, a user name at least this long is masked as a token.
const SHORTEST_TOKEN: usize = 12;
/// The maximum bytes examined per URL, which bounds the work on a line made of many URLs.
const MAX_URL_BYTES: usize = 2048;
/// Characters that the search for secrets ignores, because a backslash may be an escape and a plus
/// may be an encoded space.
const DROPPED: [char; 2] = ['\\', '+'];
/// The query parameter that carries a password in a URL.
const PASSWORD_KEY: &str = "password=";

/// The secrets to hide, in each of their encodings. They are stored without white space, so that a
/// secret is found even if it is wrapped over several lines.
#[derive(Clone, Default)]
pub struct Mask(BTreeSet<Vec<u8>>);

/// A function that returns the prefix, such as a timestamp, that a log has added to a line of a
/// service's output.
pub type Stamp = fn(&str) -> &str;

impl Mask {
    /// Adds `secret` to the values to hide. Also adds each of its lines separately, and the
    /// credentials and query of any URL in it.
    pub fn add(&mut self, secret: impl AsRef<[u8]>) {
        let bytes = secret.as_ref();
        let text = String::from_utf8_lossy(bytes);
        self.add_forms(bytes);
        for line in text.lines().map(str::trim) {
            self.add_forms(line.as_bytes());
            // Also mask the line without punctuation at its ends, because a program may drop a
            // trailing slash or Base64 padding.
            self.add_forms(line.trim_matches(|c: char| c.is_ascii_punctuation()).as_bytes());
        }
        self.add_urls_in(&text);
    }

    /// Adds the URL's credentials and query to the values to hide.
    pub fn add_url(&mut self, url: &HttpUrl) {
        let url = url.reveal();
        self.add_urls_in(url.as_str());
        if url.password().is_none() {
            self.add_url_part(url.username());
        }
    }

    /// Adds the credentials and query of each URL in `text`. Use this for text that is not itself a
    /// secret, such as a command.
    pub fn add_urls_in(&mut self, text: &str) {
        for place in urls_in(text) {
            let url = &text[place];
            if let Some(credentials) = credentials_of(url) {
                self.add_url_part(&url[credentials.clone()]);
                // Also mask `user:password` as a whole, because HTTP sends the two together in
                // Base64.
                self.add_url_part(&url[..credentials.end]);
            }
            // Also mask everything from the first `:` to the last `@`, because a password may
            // contain `/` or `@`, or begin with digits that look like a port.
            if let Some((_, password)) =
                url.rsplit_once('@').and_then(|(user, _)| user.split_once(':'))
            {
                self.add_url_part(password);
            }
            let Some((_, query)) = url.split_once('?') else { continue };
            self.add_url_part(query);
            for (_, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
                self.add_url_part(value);
            }
        }
    }

    /// Removes `word` from the values to hide. Use this for a word that is public anyway, such as
    /// the name of an interface.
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

    /// Hides the secrets in `text`, which is the tail of a log. Also finds a secret that is split
    /// over lines with a log prefix between its parts, or whose beginning was cut off with the
    /// older text.
    pub fn log(&self, text: &str, stamp: Stamp) -> String {
        let mut is_secret = vec![false; text.len()];
        let output = Squeezed::of(text, stamp);
        self.find(&output, &mut is_secret);
        self.find_cut_one(&output, &mut is_secret);
        self.find(&Squeezed::of(text, |_| ""), &mut is_secret);
        hide(text, is_secret)
    }

    /// Masks the last lines of a failed service's output. If the lines reach the size limit, the
    /// first may begin in the middle of a secret, so they are masked like a truncated log.
    pub fn last_lines(&self, lines: &[String]) -> Vec<String> {
        let bytes: usize = lines.iter().map(|line| line.len() + "\r\n".len()).sum();
        let text = lines.join("\n");
        let may_be_cut = bytes >= LAST_BYTES || lines.len() >= LAST_LINES;
        let masked = if may_be_cut {
            self.log(text.trim_start_matches(char::REPLACEMENT_CHARACTER), |_| "")
        } else {
            self.text(&text)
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
        let hex_pairs: Vec<_> = secret.iter().map(|byte| format!("{byte:02x}")).collect();
        let spellings = [
            printable(&text).into(),
            json.to_owned(),
            text.replace(DROPPED, ""),
            percent_encode(secret, NON_ALPHANUMERIC).to_string(),
            hex_pairs.join(":"),
            hex_pairs.join(":").to_uppercase(),
            hex::encode(secret),
            hex::encode_upper(secret),
            text.to_string(),
        ];
        for form in spellings.into_iter().chain(base64_forms(secret)) {
            let squeezed: Vec<_> =
                form.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
            if squeezed.len() >= SHORTEST {
                self.0.insert(squeezed);
            }
        }
    }

    fn find(&self, text: &Squeezed, is_secret: &mut [bool]) {
        let unescaped = Unescaped::of(&text.bytes);
        for secret in &self.0 {
            for start in memchr::memmem::find_iter(&text.bytes, secret) {
                text.mark(start..start + secret.len(), is_secret);
            }
            for start in memchr::memmem::find_iter(&unescaped.bytes, secret) {
                text.mark(unescaped.source_of(start..start + secret.len()), is_secret);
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

/// Returns `text` with asterisks in place of the bytes that `is_secret` marks and of any URL's
/// password. All secrets are marked before any is replaced, because replacing one could break up
/// another that overlaps it.
fn hide(text: &str, mut is_secret: Vec<bool>) -> String {
    for url in urls_in(text) {
        if let Some(credentials) = credentials_of(&text[url.clone()]) {
            is_secret[url.clone()][credentials].fill(true);
        }
        for (place, key) in text[url.clone()].match_indices(PASSWORD_KEY) {
            let start = url.start + place + key.len();
            let length = text[start..url.end].find(['&', ';']).unwrap_or(url.end - start);
            is_secret[start..start + length].fill(true);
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

/// Finds each URL without its scheme: the text after `://` (or JSON's `:\/\/`), up to white space
/// or a double quote.
fn urls_in(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut last_end = 0;
    let starts = text.match_indices(':').filter_map(|(colon, _)| {
        let separator =
            ["://", ":\\/\\/"].into_iter().find(|form| text[colon..].starts_with(form))?;
        Some(colon + separator.len())
    });
    starts.map(move |start| {
        if start > last_end {
            let length = text[start..].find(|c: char| c.is_whitespace() || c == '"');
            last_end = length.map_or(text.len(), |length| start + length);
        }
        start..text.floor_char_boundary(last_end.min(start + MAX_URL_BYTES))
    })
}

/// Locates the password, or a token used as the user name, in a URL that has no scheme.
fn credentials_of(url: &str) -> Option<Range<usize>> {
    let authority = url.split(['/', '?', '#']).next()?;
    let Some(end) = authority.rfind('@') else {
        // The `@` may come later, because people leave a `/` in a password unescaped. But a number
        // after the colon is a port, not a password.
        let (user, after) = authority.split_once(':')?;
        let is_ipv6_address = url.starts_with('[');
        let is_port = after.trim_end_matches('\\').parse::<u16>().is_ok();
        if is_ipv6_address || is_port {
            return None;
        }
        return url.rfind('@').map(|end| user.len() + 1..end);
    };
    match url[..end].find(':') {
        Some(colon) => Some(colon + 1..end),
        None => (end >= SHORTEST_TOKEN).then_some(0..end),
    }
}

/// Encodes `secret` in Base64 at each of the three possible byte alignments. Each form omits the
/// characters at its ends that also depend on the neighbouring bytes.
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
