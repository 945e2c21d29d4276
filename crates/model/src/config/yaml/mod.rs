//! Parses YAML strictly. Each error gives the line number and suggests a fix.

mod explain;
mod pasted;
mod walk;

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};

use super::input::InvalidFile;

/// Parses the YAML `text` into a `Raw`, then calls `validate` to check the rules that involve
/// several keys and to build the result. `path` only names the file in errors.
pub fn parse<Raw: DeserializeOwned, Valid>(
    path: &Path,
    text: &str,
    validate: impl FnOnce(Raw) -> Result<Valid, Mistake>,
) -> Result<Valid, InvalidFile> {
    if text.trim().is_empty() {
        return Err(InvalidFile::new(path, None, "the file is empty"));
    }
    if let Some(line) = walk::runaway_brackets(text) {
        return Err(InvalidFile::new(path, Some(line), walk::TOO_DEEP));
    }
    let invalid = |error: serde_yaml::Error, reword: fn(&str) -> String| {
        let line = error.location().map(|location| location.line());
        if let Some((line, problem)) = line.and_then(|line| pasted::cause(text, line)) {
            return InvalidFile::new(path, Some(line), problem);
        }
        InvalidFile::new(path, line, reword(&explain::without_position(&error.to_string())))
    };
    walk::check_shape(text).map_err(|stopped| {
        let reword = if stopped.at_empty_value { explain::empty_value } else { explain::syntax };
        invalid(stopped.error, reword)
    })?;
    let raw = serde_yaml::from_str(text).map_err(|error| invalid(error, explain::field))?;
    validate(raw).map_err(|mistake| mistake.in_file(path, text))
}

/// A validation error, with the path of YAML keys at which it occurred.
#[derive(Debug)]
pub struct Mistake {
    keys: Vec<String>,
    problem: String,
}

impl Mistake {
    pub fn new(problem: impl fmt::Display) -> Self {
        Self { keys: Vec::new(), problem: format!("{problem:#}") }
    }

    pub fn keys(&self) -> &[String] {
        &self.keys
    }

    pub fn in_file(self, path: &Path, text: &str) -> InvalidFile {
        InvalidFile::new(path, Some(walk::line_of(text, &self.keys)), self)
    }

    /// Prepends a parent key or a list index to the error's path.
    pub fn at(mut self, key: impl fmt::Display) -> Self {
        self.keys.insert(0, key.to_string());
        self
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if !self.keys.is_empty() {
            write!(out, "{}: ", self.keys.join("."))?;
        }
        out.write_str(&self.problem)
    }
}

/// A YAML mapping whose entries keep the order that they have in the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entries<K, V>(pub Vec<(K, V)>);

impl<K, V> Default for Entries<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Entries<K, V> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Collect<K, V>(PhantomData<(K, V)>);
        impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> de::Visitor<'de> for Collect<K, V> {
            type Value = Entries<K, V>;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("lines of the form `name: value`")
            }
            fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                let entries = std::iter::from_fn(|| map.next_entry().transpose());
                entries.collect::<Result<_, _>>().map(Entries)
            }
        }
        input.deserialize_map(Collect(PhantomData))
    }
}

/// A list that may be written without brackets when it has one item.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OneOrMore<T>(pub Vec<T>);

impl<T> Default for OneOrMore<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Collect<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Collect<T> {
            type Value = Vec<T>;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a list such as [one, two]")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(de::value::StrDeserializer::new(text)).map(|item| vec![item])
            }
            fn visit_seq<S: de::SeqAccess<'de>>(self, list: S) -> Result<Vec<T>, S::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
            }
        }
        input.deserialize_any(Collect(PhantomData)).map(Self)
    }
}
