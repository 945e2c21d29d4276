//! strongSwan's tree of settings. The same tree can be written as a config file, or sent to charon
//! as a message of its control protocol, VICI.

use std::fmt::{self, Write};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Section(pub Vec<(String, Value)>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(Vec<u8>),
    List(Vec<Vec<u8>>),
    Section(Section),
}

impl Section {
    /// Parses a template, and fills each `$name` from `values`. Sections left empty are dropped.
    pub fn from_template(template: &str, values: &[(&str, Option<String>)]) -> Result<Self> {
        let mut open: Vec<(&str, Self)> = Vec::new();
        let mut current = Self::default();
        let lines = template.lines().map(str::trim);
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if let Some((key, value)) = line.split_once(" = ") {
                if let Some(value) = filled(value, values)? {
                    current = current.with(key, value);
                }
            } else if let Some(name) = line.strip_suffix(" {") {
                open.push((name, std::mem::take(&mut current)));
            } else {
                let (name, outer) = open.pop().context("bad template")?;
                ensure!(line == "}", "bad template");
                let inner = std::mem::replace(&mut current, outer);
                if !inner.0.is_empty() {
                    current = current.with_section(name, inner);
                }
            }
        }
        ensure!(open.is_empty(), "the template lacks a closing brace");
        Ok(current)
    }

    pub fn with(mut self, key: &str, text: impl Into<Vec<u8>>) -> Self {
        self.0.push((key.to_owned(), Value::Text(text.into())));
        self
    }

    pub fn with_list(mut self, key: &str, items: impl IntoIterator<Item: Into<Vec<u8>>>) -> Self {
        self.0.push((key.to_owned(), Value::List(items.into_iter().map(Into::into).collect())));
        self
    }

    pub fn with_section(mut self, key: &str, section: Self) -> Self {
        self.0.push((key.to_owned(), Value::Section(section)));
        self
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        std::str::from_utf8(self.bytes(key)?).ok()
    }

    pub fn bytes(&self, key: &str) -> Option<&[u8]> {
        match self.get(key)? {
            Value::Text(text) => Some(text),
            Value::List(_) | Value::Section(_) => None,
        }
    }

    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        let items = match self.get(key) {
            Some(Value::List(items)) => items.as_slice(),
            Some(Value::Text(_) | Value::Section(_)) | None => &[],
        };
        items.iter().flat_map(|item| std::str::from_utf8(item))
    }

    pub fn sections(&self) -> impl Iterator<Item = (&str, &Self)> {
        self.0.iter().filter_map(|(name, value)| match value {
            Value::Section(section) => Some((name.as_str(), section)),
            Value::Text(_) | Value::List(_) => None,
        })
    }

    /// The sections inside the section `key`.
    pub fn sections_of(&self, key: &str) -> impl Iterator<Item = (&str, &Self)> {
        self.sections()
            .filter(move |(name, _)| *name == key)
            .flat_map(|(_, section)| section.sections())
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    fn write(&self, out: &mut fmt::Formatter, depth: usize) -> fmt::Result {
        let indent = "    ".repeat(depth);
        for (key, value) in &self.0 {
            match value {
                Value::Text(text) => writeln!(out, "{indent}{key} = {}", Quoted(text))?,
                Value::List(items) => {
                    writeln!(out, "{indent}{key} = {}", Quoted(&items.join(&b',')))?
                }
                Value::Section(section) => {
                    writeln!(out, "{indent}{key} {{")?;
                    section.write(out, depth + 1)?;
                    writeln!(out, "{indent}}}")?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Section {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.write(out, 0)
    }
}

fn filled(value: &str, values: &[(&str, Option<String>)]) -> Result<Option<String>> {
    let Some(placeholder) = value.strip_prefix('$') else {
        return Ok(Some(value.to_owned()));
    };
    let (name, default) = placeholder.split_once(" | ").unzip();
    let name = name.unwrap_or(placeholder);
    let given = values.iter().find(|(known, _)| *known == name);
    let (_, given) = given.with_context(|| format!("nothing fills ${name} in the template"))?;
    Ok(given.clone().or(default.map(String::from)))
}

/// A value as it is written to a file. It is quoted unless it is plainly safe, since an unquoted
/// value ends at `#` or `}`.
struct Quoted<'a>(&'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let text = String::from_utf8_lossy(self.0);
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_' | '@' | '/');
        if !text.is_empty() && text.chars().all(plain) {
            return out.write_str(&text);
        }
        out.write_char('"')?;
        for c in text.chars() {
            match c {
                '"' | '\\' => write!(out, "\\{c}")?,
                '\n' => out.write_str("\\n")?,
                '\r' => out.write_str("\\r")?,
                '\t' => out.write_str("\\t")?,
                _ => out.write_char(c)?,
            }
        }
        out.write_char('"')
    }
}
