//! Collects the problems and warnings of an import, so that one run can report them all, each with
//! the command-line flag that would fix it.

use std::fmt::Display;
use std::str::FromStr;

use super::facts::{Value, Values};

#[derive(Default)]
pub struct Findings {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// A setting's path in the Versa configuration, and the command-line flag that can supply its value
/// instead. Error messages name both.
#[derive(Clone, Copy)]
pub struct Setting<'a>(pub &'a str, pub &'a str);

impl Findings {
    /// All problems on one line, since every error that vsup prints is one line.
    pub fn summary(&self) -> String {
        if let [only] = self.problems.as_slice() {
            return only.clone();
        }
        let numbered = self
            .problems
            .iter()
            .zip(1..)
            .map(|(problem, number)| format!(" ({number}) {problem}."));
        format!("{} problems:{}", self.problems.len(), numbered.collect::<String>())
    }

    pub fn warn(&mut self, warning: impl Display) {
        self.warnings.push(warning.to_string());
    }

    pub fn refuse<T>(&mut self, problem: impl Display) -> Option<T> {
        self.problems.push(problem.to_string());
        None
    }

    pub fn missing<T>(&mut self, Setting(path, flag): Setting) -> Option<T> {
        self.refuse(format!("`{path}` is missing; give {flag}"))
    }

    pub fn unusable<T>(&mut self, setting: Setting, value: &Value, why: impl Display) -> Option<T> {
        let Setting(path, flag) = setting;
        self.refuse(format!("line {}: `{path}`: {why}; give {flag}", value.line))
    }

    /// Returns the setting's single value, or records a problem if it has none, several or an
    /// unreadable one. The problem gives line numbers but never the value, so this is safe for
    /// secret keys.
    pub fn only<'v>(&mut self, setting: Setting, values: &'v [Value]) -> Option<&'v Value> {
        match values {
            [] => self.missing(setting),
            [value] if value.text.contains(char::REPLACEMENT_CHARACTER) => {
                self.unusable(setting, value, "the value is not UTF-8 text")
            }
            [value] => Some(value),
            [first, second, ..] if first.line == second.line => {
                self.unusable(setting, first, "it has several words and no quotes around them")
            }
            [first, second, ..] => {
                self.unusable(setting, second, format!("it differs from line {}", first.line))
            }
        }
    }

    pub fn parsed<T: FromStr<Err: Display>>(
        &mut self,
        setting: Setting,
        value: &Value,
    ) -> Option<T> {
        value.text.parse().map_or_else(|why| self.unusable(setting, value, why), Some)
    }

    pub fn one<T: FromStr<Err: Display>>(
        &mut self,
        setting: Setting,
        values: &Values,
    ) -> Option<T> {
        let value = self.only(setting, &values.0)?;
        self.parsed(setting, value)
    }
}

/// Lists the first few names, so that a message stays short however many the file holds.
pub fn some_of(names: impl Iterator<Item = impl Display>) -> String {
    const SHOWN: usize = 8;
    let mut names: Vec<_> = names.take(SHOWN + 1).map(|name| name.to_string()).collect();
    if let Some(excess) = names.get_mut(SHOWN) {
        *excess = "...".into();
    }
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
