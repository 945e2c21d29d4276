//! Splits lines into words. Punctuation counts only at the edge of a word, so that a pattern such
//! as `a{2};b"c` is one word even without quotes.

/// The length at which a word is truncated. It exceeds every valid value, so a truncated word is
/// refused if it is used.
const MAX_WORD_BYTES: usize = 4200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Set,
    Braces,
}

pub enum Token {
    Bare(String),
    Quoted(String),
    Open,
    Close,
    Semicolon,
}

/// The lexer's state, which carries over from one line to the next: between tokens, or inside a
/// quoted string or a comment. The number is the line on which that string or comment began.
#[derive(Default)]
pub enum Lexer {
    #[default]
    Between,
    InString(usize, String),
    InComment(usize),
}

/// A defect in the captured text itself, such as being cut off. Unlike a missing setting, it cannot
/// be fixed with a command-line flag.
pub struct Flaw {
    pub line: usize,
    pub problem: &'static str,
}

impl Lexer {
    /// Takes the next token from the front of `rest`, the unread part of a line. Returns `None`
    /// when the line has no more tokens.
    pub fn next(
        &mut self,
        rest: &mut &str,
        line: usize,
        form: Form,
        starts_statement: bool,
    ) -> Result<Option<Token>, Flaw> {
        loop {
            match self {
                Self::InString(opened, text) => {
                    if !read_string(rest, text, (*opened != line).then_some(*opened))? {
                        return Ok(None);
                    }
                    let text = std::mem::take(text);
                    *self = Self::Between;
                    return Ok(Some(Token::Quoted(text)));
                }
                Self::InComment(_) => {
                    let Some((_, after)) = rest.split_once("*/") else { return Ok(None) };
                    *rest = after;
                    *self = Self::Between;
                }
                Self::Between => {
                    *rest = rest.trim_start();
                    if let Some(after) = rest.strip_prefix('"') {
                        *rest = after;
                        *self = Self::InString(line, String::new());
                    } else if starts_statement && let Some(after) = rest.strip_prefix("/*") {
                        *rest = after;
                        *self = Self::InComment(line);
                    } else {
                        return Ok(unquoted(rest, form, starts_statement));
                    }
                }
            }
        }
    }
}

fn unquoted(rest: &mut &str, form: Form, starts_statement: bool) -> Option<Token> {
    let mut chars = rest.chars();
    let first = chars.next()?;
    let after_first = chars.as_str();
    let stands_alone = chars.next().is_none_or(char::is_whitespace);
    let punctuation = match first {
        _ if form == Form::Set => None,
        '{' if stands_alone || after_first.starts_with('}') => Some(Token::Open),
        '}' if stands_alone || starts_statement => Some(Token::Close),
        ';' if stands_alone || after_first.starts_with(['}', '#']) => Some(Token::Semicolon),
        _ => None,
    };
    if punctuation.is_some() {
        *rest = after_first;
        return punctuation;
    }
    let whole = rest.split(char::is_whitespace).next()?;
    let is_comment = if starts_statement {
        whole.starts_with(['#', '!']) || whole.starts_with("//")
    } else {
        matches!(whole, "#" | "##")
    };
    if is_comment {
        return None;
    }
    let ends_line = || rest[whole.len()..].trim_start().is_empty();
    let word = match form {
        Form::Set => None,
        Form::Braces if whole.ends_with('{') && ends_line() => whole.strip_suffix('{'),
        Form::Braces => whole.trim_end_matches('}').strip_suffix(';'),
    };
    let word = word.filter(|word| !word.is_empty()).unwrap_or(whole);
    *rest = &rest[word.len()..];
    Some(Token::Bare(word[..word.floor_char_boundary(MAX_WORD_BYTES)].into()))
}

/// Reads a quoted string from `rest` into `text`, and decodes its escapes. Returns whether the
/// closing quote was on this line. `continued_from` is the line where the string began, if that was
/// an earlier line.
fn read_string(
    rest: &mut &str,
    text: &mut String,
    continued_from: Option<usize>,
) -> Result<bool, Flaw> {
    let mut chars = rest.chars();
    let mut after_space = false;
    let mut keep = |c| {
        if text.len() < MAX_WORD_BYTES {
            text.push(c);
        }
    };
    while let Some(c) = chars.next() {
        match (c, continued_from) {
            ('\\', _) => match chars.next() {
                Some('n') => keep('\n'),
                Some('r') => keep('\r'),
                Some('t') => keep('\t'),
                Some(c @ ('"' | '\\')) => keep(c),
                other => {
                    keep('\\');
                    if let Some(c) = other {
                        keep(c);
                    }
                }
            },
            ('"', _) if ends_word(chars.as_str()) => {
                *rest = chars.as_str();
                return Ok(true);
            }
            // This string began on an earlier line, and here a quote starts a word. That quote must
            // open another statement's string, so the earlier one was never closed.
            ('"', Some(line)) if after_space => {
                let problem = "the quote that opens on this line is not closed; close it";
                return Err(Flaw { line, problem });
            }
            _ => keep(c),
        }
        after_space = c.is_whitespace();
    }
    keep('\n');
    Ok(false)
}

fn ends_word(after: &str) -> bool {
    let mut chars = after.strip_prefix(']').unwrap_or(after).chars();
    match chars.next() {
        Some(';') => chars.next().is_none_or(|c| c.is_whitespace() || matches!(c, '}' | '#')),
        next => next.is_none_or(char::is_whitespace),
    }
}
