//! The config's `chassis_id`: where the box's serial comes from, in place of the firmware.

use std::fmt;

use serde::{Deserialize, Deserializer, de};

use super::command::Command;
use super::dirs::AbsolutePath;
use crate::join::is_filler;
use crate::name::Label;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChassisId {
    Text(Label),
    File(AbsolutePath),
    Command(Command),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    file: Option<AbsolutePath>,
    command: Option<Command>,
}

impl<'de> Deserialize<'de> for ChassisId {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Read;
        impl<'de> de::Visitor<'de> for Read {
            type Value = ChassisId;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a serial in quotes, {file: PATH} or {command: [...]}")
            }
            fn visit_str<E: de::Error>(self, serial: &str) -> Result<ChassisId, E> {
                if is_filler(serial) {
                    return Err(E::custom("this is what unprogrammed firmware reports; remove it"));
                }
                serial.trim().parse().map(ChassisId::Text).map_err(E::custom)
            }
            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<ChassisId, M::Error> {
                match Source::deserialize(de::value::MapAccessDeserializer::new(map))? {
                    Source { file: Some(path), command: None } => Ok(ChassisId::File(path)),
                    Source { file: None, command: Some(command) } => {
                        Ok(ChassisId::Command(command))
                    }
                    Source { .. } => Err(de::Error::custom("give exactly one of file and command")),
                }
            }
        }
        input.deserialize_any(Read)
    }
}
