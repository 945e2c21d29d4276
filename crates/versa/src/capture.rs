//! Turns a raw terminal capture, with its control sequences, into the lines that the terminal
//! showed.

use std::borrow::Cow;

pub struct Line<'a> {
    pub number: usize,
    /// The line's text. Invalid bytes appear as U+FFFD, which is an error only if they are in a
    /// value that the import uses.
    pub text: Cow<'a, str>,
    pub has_line_break: bool,
    /// Whether the line holds nothing but a pager's prompt.
    pub is_pager: bool,
}

pub fn lines(mut rest: &str) -> impl Iterator<Item = Line<'_>> {
    let counted_break = if rest.contains('\n') { '\n' } else { '\r' };
    let mut next_number = 1;
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        // End the line at a CR as well as at an LF. A pager erases its prompt with a lone CR, and
        // prints the next line of the configuration after it.
        let end = memchr::memchr2(b'\n', b'\r', rest.as_bytes());
        let (raw, after) = rest.split_at(end.unwrap_or(rest.len()));
        let break_length = if after.starts_with("\r\n") { 2 } else { after.len().min(1) };
        let (line_break, after) = after.split_at(break_length);
        rest = after;
        let number = next_number;
        next_number += usize::from(line_break.contains(counted_break));

        let mut text = without_controls(raw.into());
        let mut is_pager = false;
        if let Some(shown) = after_pager(&text) {
            is_pager = shown.trim().is_empty();
            text = shown.to_owned().into();
        }
        Some(Line { number, text, has_line_break: break_length > 0, is_pager })
    })
}

fn without_controls(text: Cow<'_, str>) -> Cow<'_, str> {
    if !text.starts_with('\u{feff}') && !text.bytes().any(|byte| byte < b' ' && byte != b'\t') {
        return text;
    }
    let mut shown = String::with_capacity(text.len());
    // Drop NULs and byte order marks at the start of the line. Telnet sends a NUL after a lone CR,
    // and files that were concatenated each keep their byte order mark.
    let mut chars = text.trim_start_matches(['\0', '\u{feff}']).chars();
    while let Some(c) = chars.next() {
        match c {
            '\x08' => _ = shown.pop(),
            '\x1b' => match chars.next() {
                Some('[') => _ = chars.find(|c| ('@'..='~').contains(c)),
                Some(']') => {
                    // Skip an escape sequence that sets the window title. It ends with BEL, or with
                    // ESC and a backslash.
                    let end = chars.find(|c| matches!(c, '\x07' | '\x1b'));
                    if end == Some('\x1b') {
                        chars.next();
                    }
                }
                Some('(' | ')') => _ = chars.next(),
                _ => {}
            },
            '\x07' | '\x0c' | '\x0e' | '\x0f' | '\x1a' => {}
            '\0' => shown.push(char::REPLACEMENT_CHARACTER),
            _ => shown.push(c),
        }
    }
    shown.into()
}

fn after_pager(text: &str) -> Option<&str> {
    let text = text.trim_start();
    let questions = ["--More--", "--more--", "-- More --", "<--- More --->"];
    if let Some(rest) = questions.iter().find_map(|question| text.strip_prefix(question)) {
        let percentage = rest.strip_prefix('(').and_then(|rest| rest.split_once("%)"));
        return Some(percentage.map_or(rest, |(_, rest)| rest));
    }
    Some(text.strip_prefix("---(more")?.split_once(")---")?.1)
}

/// If the line starts with a prompt such as `admin@branch1-cli(config)%`, returns what was typed
/// after the prompt.
pub fn after_prompt(text: &str) -> Option<&str> {
    let (first, typed) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let is_prompt = first.contains('@') && first.ends_with(['>', '%', '#', '$']);
    (is_prompt && !first.starts_with('#')).then(|| typed.trim_start())
}
