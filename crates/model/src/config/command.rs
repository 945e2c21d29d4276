//! A command in the config, written as a list of arguments or as a string for `/bin/sh` to run.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
}

impl Command {
    pub fn new(program: impl Into<String>, arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(|argument| argument.to_string()).collect();
        Self { program: program.into(), arguments }
    }

    fn from_words(mut words: Vec<String>) -> Result<Self, &'static str> {
        if words.iter().any(|word| word.contains('\0')) {
            return Err("the command holds a NUL character; remove it");
        }
        if words.first().is_none_or(|program| program.trim().is_empty()) {
            return Err(EMPTY);
        }
        Ok(Self { program: words.remove(0), arguments: words })
    }
}

const EMPTY: &str = "the command is empty; name a program";

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Read;
        impl<'de> de::Visitor<'de> for Read {
            type Value = Command;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a list such as [/bin/app, --flag], or a quoted line for /bin/sh")
            }
            fn visit_str<E: de::Error>(self, line: &str) -> Result<Command, E> {
                if line.trim().is_empty() {
                    return Err(E::custom(EMPTY));
                }
                let words = ["/bin/sh", "-c", line].map(String::from);
                Command::from_words(words.into()).map_err(E::custom)
            }
            fn visit_bool<E: de::Error>(self, program: bool) -> Result<Command, E> {
                self.visit_str(&program.to_string())
            }
            fn visit_seq<S: de::SeqAccess<'de>>(self, list: S) -> Result<Command, S::Error> {
                let words = Vec::deserialize(de::value::SeqAccessDeserializer::new(list))?;
                Command::from_words(words).map_err(de::Error::custom)
            }
        }
        input.deserialize_any(Read)
    }
}

impl serde::Serialize for Command {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(std::iter::once(&self.program).chain(&self.arguments))
    }
}
