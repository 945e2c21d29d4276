//! Reads both the `set` form and the brace form as statements, each a list of words from the root
//! of the configuration. Only the path to the current statement is held, never the tree.

use super::capture;
use super::capture::Line;
use super::facts::{Devices, Taken};
use super::findings::Findings;
use super::words::{Flaw, Form, Lexer, Token};

const MAX_DEPTH: usize = 64;
/// The most words kept of one statement, which bounds the work. Only long lists exceed the limit,
/// and are truncated.
const MAX_WORDS: usize = 256;
/// The most devices, profiles, interfaces and other named entries that one file may define. This
/// bounds memory, since an entry costs far more than the line that names it.
const MAX_ENTRIES: usize = 20_000;

/// Whether `text` is a Versa-style configuration rather than a YAML snapshot. The first line that
/// could belong to only one of the two formats decides.
pub fn recognises(text: &str) -> bool {
    let verdict = capture::lines(text).find_map(|line| {
        let text = line.text.trim_start();
        let first = text.split_whitespace().next()?;
        if ["branch:", "chassis_id:", "auth:", "controllers:"].contains(&first) {
            return Some(false);
        }
        let is_name = first.trim_end_matches('{').chars().all(|c| c.is_alphanumeric() || c == '-');
        let (form, _) = opening(text)?;
        (form == Form::Set || (is_name && first.starts_with(char::is_alphabetic))).then_some(true)
    });
    verdict.unwrap_or(false)
}

/// For a line outside all braces, returns the form of the statement that it begins and the text to
/// parse. Returns `None` for any other line, such as a prompt, a greeting or a status message.
fn opening(text: &str) -> Option<(Form, &str)> {
    let typed = capture::after_prompt(text);
    let command = typed.unwrap_or(text).strip_prefix("set");
    if let Some(words) = command.filter(|words| words.starts_with(char::is_whitespace)) {
        return Some((Form::Set, words));
    }
    let has_structure = text.starts_with("/*")
        || text.trim_end() == "}"
        || text.trim_end().ends_with('{')
        || text.split_whitespace().any(|word| word == "{");
    (typed.is_none() && has_structure).then_some((Form::Braces, text))
}

pub fn read(text: &str, findings: &mut Findings) -> Result<Devices, Flaw> {
    let mut reader = Reader::default();
    let mut last_line = 1;
    let mut at_pager = false;
    for line in capture::lines(text) {
        let is_aborted = line.text.starts_with("Aborted: by user");
        if line.is_pager || !line.text.trim().is_empty() {
            last_line = line.number;
            at_pager = line.is_pager;
        }
        if is_aborted && matches!(reader.lexer, Lexer::Between) {
            let problem = "the capture is cut off: the listing was aborted; capture it again";
            return Err(Flaw { line: line.number, problem });
        }
        reader.line(&line, findings)?;
    }
    let (line, problem) = match (&reader.lexer, reader.blocks.last()) {
        (Lexer::InString(line, _), _) => (*line, "the capture is cut off: this quote never closes"),
        (Lexer::InComment(line), _) => (*line, "the capture is cut off: this comment never closes"),
        (_, Some(block)) => (block.line, "the capture is cut off: this { never closes"),
        _ if reader.in_list => (last_line, "the capture is cut off inside a [ list"),
        _ if at_pager => (last_line, "the capture is cut off at the pager; capture it again"),
        _ if text.ends_with("\0\0") => (last_line, "the capture is cut off: NUL bytes end it"),
        _ => return Ok(reader.devices),
    };
    Err(Flaw { line, problem })
}

struct Block {
    line: usize,
    /// How many words of the reader's `path` lead to this block. Each statement in the block starts
    /// with those words.
    words: usize,
}

#[derive(Default)]
struct Reader {
    lexer: Lexer,
    devices: Devices,
    path: Vec<String>,
    blocks: Vec<Block>,
    /// Set if the previous line ended in the middle of a statement. Holds that statement's form,
    /// `set` or braces.
    unfinished: Option<Form>,
    has_words: bool,
    in_list: bool,
    ends_quoted: bool,
}

impl Reader {
    fn line(&mut self, line: &Line, findings: &mut Findings) -> Result<(), Flaw> {
        let number = line.number;
        let text = line.text.trim_start();
        let is_between = matches!(self.lexer, Lexer::Between);
        // A line that starts with `set` ends the previous statement, whose unclosed `[` was part of
        // a pattern and not the start of a list.
        if is_between && self.unfinished == Some(Form::Set) && text.starts_with("set ") {
            self.finish(number - 1);
        }
        let (form, mut rest) = match self.unfinished {
            Some(form) => (form, &*line.text),
            None if !self.blocks.is_empty() => (Form::Braces, text),
            None => match opening(text) {
                Some(opening) => opening,
                None => return Ok(()),
            },
        };
        while let Some(token) = self.lexer.next(&mut rest, number, form, !self.has_words)? {
            self.token(token, number)?;
            if self.devices.entries > MAX_ENTRIES {
                let problem = "the file exceeds the limit of 20000 profiles, units and instances; \
                               capture one device";
                return Err(Flaw { line: number, problem });
            }
        }
        if self.in_list || !matches!(self.lexer, Lexer::Between) {
            self.unfinished = Some(form);
            return Ok(());
        }
        let ends_quoted = self.ends_quoted;
        let problem = match (form, self.finish(number)) {
            (Form::Braces, Taken::Nothing) => return Ok(()),
            (Form::Braces, _) => "the statement lacks its `;`; the line is cut off or wrapped",
            (Form::Set, _) if line.has_line_break => return Ok(()),
            (Form::Set, Taken::LastWord) if !ends_quoted => {
                "the capture may be cut off inside this value; if it is whole, add a line break"
            }
            (Form::Set, _) => {
                findings.warn("the last line has no line break; check that the capture is whole");
                return Ok(());
            }
        };
        Err(Flaw { line: number, problem })
    }

    fn token(&mut self, token: Token, line: usize) -> Result<(), Flaw> {
        self.ends_quoted = matches!(token, Token::Quoted(_));
        match token {
            Token::Bare(word) | Token::Quoted(word) => {
                if !self.ends_quoted {
                    self.in_list = word == "[" || (self.in_list && !word.ends_with(']'));
                }
                self.has_words = true;
                if self.path.len() < MAX_WORDS {
                    self.path.push(word);
                }
            }
            Token::Semicolon => _ = self.finish(line),
            Token::Open if self.blocks.len() == MAX_DEPTH => {
                return Err(Flaw { line, problem: "braces nest deeper than the limit of 64" });
            }
            Token::Open => {
                self.blocks.push(Block { line, words: self.path.len() });
                // Treat a block's heading as a statement too, since it can hold the whole value, as
                // in `address 192.0.2.7/24 { }`.
                self.finish(line);
            }
            Token::Close => {
                self.finish(line);
                let problem = "this } closes nothing; the start of the capture is cut off";
                self.blocks.pop().ok_or(Flaw { line, problem })?;
                self.finish(line);
            }
        }
        Ok(())
    }

    fn finish(&mut self, line: usize) -> Taken {
        let taken =
            if self.has_words { self.devices.take(&self.path, line) } else { Taken::Nothing };
        self.path.truncate(self.blocks.last().map_or(0, |block| block.words));
        self.unfinished = None;
        self.has_words = false;
        self.in_list = false;
        taken
    }
}
