//! Encodes D-Bus method calls, and decodes D-Bus messages from a stream of bytes.

use anyhow::{Context as _, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::wire::serialized::{Context, Data};
use zbus::wire::{Endian, LE, to_bytes};
use zbus::{ObjectPath, Type, Variant};

/// The fields that start every D-Bus message: byte order, message type, flags, protocol version,
/// body length and serial number.
type FixedHeader = (u8, u8, u8, u8, u32, u32);

const METHOD_CALL: u8 = 1;
const ERROR: u8 = 3;
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const REPLY_SERIAL: u8 = 5;
const SIGNATURE: u8 = 8;

#[derive(Default)]
pub struct Message {
    pub is_error: bool,
    pub reply_serial: Option<u32>,
    pub path: String,
    pub member: String,
    is_big_endian: bool,
    body: Vec<u8>,
}

/// Encodes a D-Bus method call. Only string arguments are supported, as vsup passes no others.
pub fn call(
    serial: u32,
    (path, interface): (&str, &str),
    method: &str,
    arguments: &[&str],
) -> Result<Vec<u8>> {
    fn append(out: &mut Vec<u8>, value: &(impl Serialize + Type)) -> Result<()> {
        out.extend_from_slice(&to_bytes(Context::new(LE, out.len()), value)?);
        Ok(())
    }
    let align = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(8), 0);
    let mut message = Vec::new();
    let mut fields = Vec::new();
    let mut body = Vec::new();
    for argument in arguments {
        append(&mut body, argument)?;
    }
    let path = Variant::from(ObjectPath::try_from(path)?);
    for field in [(PATH, path), (INTERFACE, interface.into()), (MEMBER, method.into())] {
        append(&mut fields, &field)?;
    }
    // Write the header's signature field by hand. The D-Bus encoder would wrap the types of several
    // arguments in brackets, which would declare them as one struct.
    align(&mut fields);
    fields.extend([SIGNATURE, 1, b'g', 0, u8::try_from(arguments.len())?]);
    fields.extend(arguments.iter().map(|_| b's').chain([0]));

    let fixed: FixedHeader = (b'l', METHOD_CALL, 0, 1, u32::try_from(body.len())?, serial);
    append(&mut message, &(fixed, u32::try_from(fields.len())?))?;
    message.extend(fields);
    align(&mut message);
    message.extend(body);
    Ok(message)
}

impl Message {
    /// Takes the first message out of `received`, once all of it is there.
    pub fn take_from(received: &mut Vec<u8>) -> Result<Option<Self>> {
        let Some(start) = received.get(..16) else { return Ok(None) };
        let mut message = Self { is_big_endian: start.first() == Some(&b'B'), ..Self::default() };
        let ((_, kind, _, _, body, _), fields): (FixedHeader, u32) =
            message.data(start).deserialize()?.0;
        let body_start = (16 + fields as usize).next_multiple_of(8);
        let end = body_start + body as usize;
        let Some(whole) = received.get(..end) else { return Ok(None) };
        let (header, body) = whole.split_at(body_start);
        let header = message.data(header);
        let (_, fields): (FixedHeader, Vec<(u8, Variant)>) = header.deserialize()?.0;
        for field in fields {
            match field {
                (PATH, Variant::ObjectPath(path)) => message.path = path.to_string(),
                (MEMBER, Variant::Str(member)) => message.member = member.to_string(),
                (REPLY_SERIAL, Variant::U32(serial)) => message.reply_serial = Some(serial),
                _ => {}
            }
        }
        message.is_error = kind == ERROR;
        message.body = body.to_vec();
        received.drain(..end);
        Ok(Some(message))
    }

    pub fn body<T: DeserializeOwned + Type>(&self) -> Result<T> {
        Ok(self.data(&self.body).deserialize().context("its message is not understood")?.0)
    }

    fn data<'a>(&self, bytes: &'a [u8]) -> Data<'a, 'static> {
        Data::new(bytes, Context::new(if self.is_big_endian { Endian::Big } else { LE }, 0))
    }
}
