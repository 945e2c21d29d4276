//! Files of `NAME=value` lines, as in `/etc/default`. Nothing in them is expanded or run.

use crate::config::input::{self, InvalidFile};
use crate::config::service::{EnvFile, VariableName};

pub fn read(file: &EnvFile) -> Result<Vec<(String, String)>, InvalidFile> {
    if file.optional && !file.path.exists() {
        return Ok(Vec::new());
    }
    let text = input::read_text(&file.path, crate::config::MAX_BYTES)?;
    let lines = text.lines().map(str::trim).zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty() && !line.starts_with(['#', ';']))
        .map(|(line, number)| {
            let fix = "write NAME=value, and close each quote on its line";
            assignment(line).ok_or_else(|| InvalidFile::new(&file.path, Some(number), fix))
        })
        .collect()
}

fn assignment(line: &str) -> Option<(String, String)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let name: VariableName = name.trim().parse().ok()?;
    let mut chars = value.trim_start().chars();
    let Some(quote @ ('"' | '\'')) = chars.next() else {
        return Some((name.to_string(), value.trim_start().to_owned()));
    };
    let mut unquoted = String::new();
    loop {
        match chars.next()? {
            '\\' if quote == '"' && chars.as_str().starts_with(['"', '\\', '$', '`']) => {
                unquoted.extend(chars.next());
            }
            end if end == quote => break,
            other => unquoted.push(other),
        }
    }
    let rest = chars.as_str().trim_start();
    (rest.is_empty() || rest.starts_with('#')).then(|| (name.to_string(), unquoted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_come_off_and_nothing_is_expanded() {
        for (line, value) in [
            ("A=b c#d", "b c#d"),
            ("export A='$HOME \\'", "$HOME \\"),
            (r#"A = "x \"y\" \n" # note"#, r#"x "y" \n"#),
            ("A=", ""),
        ] {
            assert_eq!(assignment(line), Some(("A".into(), value.into())));
        }
        for line in ["A", "A=\"open", "a b=c", "A='x' y"] {
            assert_eq!(assignment(line), None);
        }
    }
}
