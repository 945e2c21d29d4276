//! Helpers for text that comes from users: parsing it into validated types, keeping secrets out of
//! logs, and escaping it for a terminal or a shell.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned, Deserializer};
use serde_yaml::Value;

/// Implements serde for a type through its `FromStr` and `Display`, so that every file format
/// writes it as the same text.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }
        $crate::text::deserialize_from_text!($type);
    };
}

#[macro_export]
macro_rules! deserialize_from_text {
    ($type:ty) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::text::from_text(input)
            }
        }
    };
}

/// Defines a string type that `$check` validates. `$check` says what is wrong with an invalid
/// string.
#[macro_export]
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(std::sync::Arc<str>);

        impl std::str::FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                let check: fn(&str) -> Result<(), String> = $check;
                check(text).map(|()| Self(text.into()))
            }
        }
        impl std::ops::Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }
        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.pad(&self.0)
            }
        }
        $crate::text::serde_as_text!($name);
    };
}

pub use checked_text;
pub use deserialize_from_text;
pub use serde_as_text;

/// Deserializes a `T` by parsing it from text. The parsing happens inside serde's visitor, so that
/// the YAML parser can add the line number to an error. The value also keeps its exact spelling:
/// `0042` is not read as the number 42.
pub fn from_text<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    struct Parse<T>(PhantomData<T>);
    impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for Parse<T> {
        type Value = T;
        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("a single value; put it in quotes if it starts with [ or {")
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }
    input.deserialize_str(Parse(PhantomData))
}

/// Deserializes a number or a boolean, even if a template has put it in quotes.
pub fn unquoted<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<T, D::Error> {
    struct Read<T>(PhantomData<T>);
    impl<T: DeserializeOwned> Read<T> {
        fn of<E: de::Error>(value: impl Into<Value>) -> Result<T, E> {
            T::deserialize(value.into()).map_err(E::custom)
        }
    }
    impl<T: DeserializeOwned> de::Visitor<'_> for Read<T> {
        type Value = T;
        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            out.write_str("a single value")
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            let number = text.parse::<u64>().ok().map(Value::from);
            let boolean = text.to_ascii_lowercase().parse::<bool>().ok().map(Value::from);
            Self::of(number.or(boolean).unwrap_or_else(|| text.into()))
        }
        fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
            Self::of(value)
        }
        fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
            Self::of(value)
        }
        fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
            Self::of(value)
        }
        fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
            Self::of(value)
        }
        fn visit_unit<E: de::Error>(self) -> Result<T, E> {
            Self::of(Value::Null)
        }
    }
    input.deserialize_any(Read(PhantomData))
}

/// Quotes `text`, if necessary, so that a POSIX shell reads it as one word.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_./:=@+".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text.into();
    }
    // If the text has control characters, write it as a `printf` of octal escapes, so that the word
    // is safe to print on a terminal and still works when pasted into a shell.
    if printable(text) != text {
        let octal: String = text.bytes().map(|byte| format!("\\{byte:03o}")).collect();
        return format!("\"$(printf '{octal}')\"").into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// Escapes whatever could move a terminal's cursor, start a line or reorder the text around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let disruptive =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) || !text.contains(disruptive) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if disruptive(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    Cow::Owned(shown)
}

/// A short, stable hash to use in place of text that is secret or unfit for a file name.
pub fn fingerprint(text: impl AsRef<[u8]>) -> u64 {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_ref());
    let first_bytes = digest.as_ref().iter().take(8);
    first_bytes.fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

pub const MASK: &str = "********";

/// A secret string, such as a token. It has no `Display`, and its `Debug` prints asterisks, so that
/// it cannot slip into a log or an error.
#[derive(Clone, PartialEq, Eq, serde::Serialize)]
pub struct Secret(String);

impl Secret {
    pub(crate) fn new(text: String) -> Self {
        Self(text)
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains('\0') {
            return Err("the value holds a NUL character; remove it");
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(MASK)
    }
}

deserialize_from_text!(Secret);

#[macro_export]
macro_rules! display_as_serialized {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.serialize(out)
            }
        }
    )*};
}
pub use display_as_serialized;

/// Shortens `text` to at most `most` bytes, without splitting a character.
pub fn cut(text: &mut String, most: usize) {
    text.truncate(text.floor_char_boundary(most));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_as_escapes_and_other_text_is_kept() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}"), "a\\u{1b}[2J\\nb\\u{202e}");
        assert_eq!(printable("Zürich \"1\""), "Zürich \"1\"");
    }
}
