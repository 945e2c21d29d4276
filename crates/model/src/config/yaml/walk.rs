//! Visits every node of a YAML document. One use is to refuse mistakes that serde would accept,
//! such as duplicate keys. The other is to find the line number of a key for an error message.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, Error};

const MAX_DEPTH: usize = 64;
pub const TOO_DEEP: &str = "the nesting is deeper than the limit of 64; flatten it";
/// The limit on a document's size once its YAML aliases are expanded. Any file within the size
/// limit fits, but aliases that expand exponentially do not.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
const BYTES_PER_NODE: usize = 8;
pub const FILL_IT_IN: &str =
    "fill it in or remove the key (null, ~ and text that starts with # or & need quotes)";

pub struct Stopped {
    pub error: serde_yaml::Error,
    /// True if the walk stopped at an empty value. `error` carries only text, so it cannot say so.
    pub at_empty_value: bool,
}

/// Refuses a YAML document that has duplicate keys, tags, empty values, too deep a nesting, or
/// aliases that expand beyond the size limit.
pub fn check_shape(text: &str) -> Result<(), Stopped> {
    walk(text, None)
}

/// Follows the path `keys` as far as the file has it, and returns the line of the last key found.
pub fn line_of(text: &str, keys: &[String]) -> usize {
    // The parser gives line numbers only in its errors. So walk the document, fail on purpose at
    // the wanted key, and read the line from that error.
    let line_at = |length| Some(walk(text, keys.get(..length)).err()?.error.location()?.line());
    (1..=keys.len()).rev().find_map(line_at).unwrap_or(1)
}

fn walk(text: &str, wanted: Option<&[String]>) -> Result<(), Stopped> {
    let budget = &Cell::new(MAX_EXPANDED_BYTES);
    let at_empty_value = &Cell::new(false);
    let walk = Walk { depth: 0, budget, at_empty_value, wanted };
    let walked = walk.deserialize(serde_yaml::Deserializer::from_str(text));
    walked.map_err(|error| Stopped { error, at_empty_value: at_empty_value.get() })
}

/// Detects a file with thousands of unclosed brackets, so that it can be refused before parsing.
/// The parser's time is quadratic in the number of open brackets.
pub fn runaway_brackets(text: &str) -> Option<usize> {
    let mut open = 0_usize;
    let mut line = 1;
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' if open == 16 * MAX_DEPTH => return Some(line),
            b'[' | b'{' => open += 1,
            b']' | b'}' => open = open.saturating_sub(1),
            b'\n' => line += 1,
            _ => {}
        }
    }
    None
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    depth: usize,
    budget: &'a Cell<usize>,
    at_empty_value: &'a Cell<bool>,
    /// The rest of the key path being searched for. Empty once the walk has reached the wanted key.
    wanted: Option<&'a [String]>,
}

impl Walk<'_> {
    fn visit<E: Error>(self, bytes: usize) -> Result<(), E> {
        if self.wanted.is_some_and(<[String]>::is_empty) {
            return Err(E::custom("arrived"));
        }
        if self.depth > MAX_DEPTH {
            return Err(E::custom(TOO_DEEP));
        }
        let left = self.budget.get().checked_sub(bytes + BYTES_PER_NODE);
        let left = left.ok_or_else(|| E::custom("aliases expand beyond 8 MiB; use fewer"))?;
        self.budget.set(left);
        Ok(())
    }

    fn into_child(self, key: &dyn fmt::Display) -> Self {
        let next = self.wanted.and_then(<[String]>::split_first);
        let wanted = next.filter(|(first, _)| **first == key.to_string()).map(|(_, rest)| rest);
        Self { depth: self.depth + 1, wanted, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();
    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E: Error>(self, _: $type) -> Result<(), E> {
            self.visit(0)
        }
    )*};
}

impl<'de> de::Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("YAML")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);
    visit_scalars!(visit_i128: i128, visit_u128: u128);

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.visit(text.len())
    }

    // Refuses an empty value. Using the default instead would hide a truncated file, or a value
    // that `#` turned into a comment.
    fn visit_unit<E: Error>(self) -> Result<(), E> {
        if self.depth == 0 {
            return Err(E::custom("the file holds no settings"));
        }
        self.at_empty_value.set(true);
        Err(E::custom(format!("the value is empty; {FILL_IT_IN}")))
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<(), A::Error> {
        Err(Error::custom("a value that starts with ! is a YAML tag; put it in quotes"))
    }

    fn visit_seq<S: de::SeqAccess<'de>>(self, mut list: S) -> Result<(), S::Error> {
        self.visit(0)?;
        let mut index = 0_usize;
        while list.next_element_seed(self.into_child(&index))?.is_some() {
            index += 1;
        }
        Ok(())
    }

    fn visit_map<M: de::MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        self.visit(0)?;
        let mut seen = HashSet::new();
        while let Some(value) = map.next_key_seed(Key { map: self, seen: &mut seen })? {
            map.next_value_seed(value)?;
        }
        Ok(())
    }
}

struct Key<'a, 'b> {
    map: Walk<'a>,
    seen: &'b mut HashSet<String>,
}

impl<'de, 'a> DeserializeSeed<'de> for Key<'a, '_> {
    type Value = Walk<'a>;
    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Walk<'a>, D::Error> {
        input.deserialize_str(self)
    }
}

impl<'a> de::Visitor<'_> for Key<'a, '_> {
    type Value = Walk<'a>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a key; put text that starts with { or [ in quotes")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<Walk<'a>, E> {
        let value = self.map.into_child(&key);
        value.visit(key.len())?;
        if !self.seen.insert(key.to_owned()) {
            return Err(E::custom(format!("duplicate key `{key}`; keep one of the two")));
        }
        Ok(value)
    }
}
