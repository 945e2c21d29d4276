//! Parses files of `NAME=value` lines, as systemd parses an `EnvironmentFile=`. Nothing in them is
//! expanded or run.
//!
//! Two shell forms that systemd would misread are read as a shell reads them: `export NAME=value`
//! sets the variable, and a comment may follow a quoted value.

use std::str::Chars;

use vsup_model::config::input;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::service::{EnvFile, VariableName};

const BLANKS: [char; 2] = [' ', '\t'];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Contents {
    pub variables: Vec<(String, String)>,
    /// The number of the first line that is not an assignment. All such lines are skipped.
    pub skipped: Option<usize>,
}

pub fn values(files: &[EnvFile]) -> Result<Vec<String>, InvalidFile> {
    let contents = files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    Ok(contents.into_iter().flat_map(|file| file.variables).map(|(_, value)| value).collect())
}

pub fn read(file: &EnvFile) -> Result<Contents, InvalidFile> {
    if file.optional && !file.path.exists() {
        return Ok(Contents::default());
    }
    let text = input::read_text(&file.path, vsup_model::config::MAX_BYTES)?;
    parse(&text)
        .map_err(|line| InvalidFile::new(&file.path, Some(line), "this quote is not closed"))
}

/// Parses an env file. Fails with the line number of an unclosed quote, which would swallow the
/// rest of the file.
fn parse(text: &str) -> Result<Contents, usize> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let line_at = |rest: &str| text[..text.len() - rest.len()].matches('\n').count() + 1;
    let mut rest = text.as_str();
    let mut contents = Contents::default();
    while !rest.is_empty() {
        let start = rest.trim_start_matches(BLANKS);
        let (line, next) = start.split_once('\n').unwrap_or((start, ""));
        rest = next;
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let mut variable = None;
        if let Some((name, _)) = line.split_once('=') {
            let mut chars = start[name.len() + 1..].chars();
            let value = value(&mut chars).ok_or_else(|| line_at(start))?;
            let name = name.strip_prefix("export ").unwrap_or(name).trim().parse::<VariableName>();
            rest = chars.as_str();
            variable = name.ok().map(|name| (name.to_string(), value));
        }
        match variable {
            Some(variable) => contents.variables.push(variable),
            None => _ = contents.skipped.get_or_insert_with(|| line_at(start)),
        }
    }
    Ok(contents)
}

/// Parses a variable's value: any quoted parts, then plain text to the end of the line.
fn value(chars: &mut Chars) -> Option<String> {
    let mut value = String::new();
    let mut is_quoted = false;
    loop {
        let rest = chars.as_str().trim_start_matches(BLANKS);
        *chars = rest.chars();
        match rest.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                chars.next();
                quoted(chars, quote, &mut value)?;
                is_quoted = true;
            }
            Some('#') if is_quoted => {
                chars.find(|c| *c == '\n');
                return Some(value);
            }
            _ => break,
        }
    }
    // Blanks at the end are dropped, unless a backslash follows or escapes them.
    let mut kept = value.len();
    while let Some(next) = chars.next().filter(|c| *c != '\n') {
        value.extend(if next == '\\' { chars.next().filter(|c| *c != '\n') } else { Some(next) });
        if !BLANKS.contains(&next) {
            kept = value.len();
        }
    }
    value.truncate(kept);
    Some(value)
}

fn quoted(chars: &mut Chars, quote: char, value: &mut String) -> Option<()> {
    loop {
        match chars.next()? {
            '\\' if quote == '"' => match chars.next()? {
                '\n' => {}
                escaped @ ('"' | '\\' | '$' | '`') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            end if end == quote => return Some(()),
            other => value.push(other),
        }
    }
}

/// The `make fuzz` target for this parser. Panics if `input` violates one of the parser's
/// invariants.
pub fn fuzz(input: &[u8]) {
    let Ok(contents) = parse(&String::from_utf8_lossy(input)) else { return };
    let quoted = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"");
    let lines =
        contents.variables.iter().map(|(name, value)| format!("{name}=\"{}\"\n", quoted(value)));
    assert_eq!(
        parse(&lines.collect::<String>()).map(|reread| reread.variables),
        Ok(contents.variables)
    );
}

/// Tests only the cases in which vsup's parser differs from systemd's. The integration tests
/// compare the other cases with systemd itself.
#[test]
fn what_systemd_would_misread_is_read_as_a_shell_does_or_refused() {
    for (text, value) in [("export A='b'", "b"), ("A=\"b\" # c", "b"), ("A=b\\\r\nc\r\n", "bc")] {
        assert_eq!(parse(text).unwrap().variables, [("A".into(), value.into())]);
    }
    assert_eq!(parse("A=b\nB=\"open\nC=d\n"), Err(2));
    assert_eq!(parse("\n# a\nif true; then\nfi").unwrap().skipped, Some(3));
}
