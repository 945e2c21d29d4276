//! A client for VICI, charon's control protocol.
//!
//! vsup does not use the rsvici crate, because that crate busy-loops on a closed socket and never
//! completes its pending requests, and vsup must routinely cope with a dead charon.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::settings::{Section, Value};

/// charon counts as hung if it takes longer than this to answer any request but a handshake.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// charon's own limit on the size of a VICI packet. If an answer would be longer, charon sends no
/// answer at all.
const MAX_PACKET_BYTES: usize = 512 << 10;

const REQUEST: u8 = 0;
const RESPONSE: u8 = 1;
const REGISTER: u8 = 3;
const CONFIRM: u8 = 5;
const EVENT: u8 = 7;

const SECTION_START: u8 = 1;
const SECTION_END: u8 = 2;
const KEY_VALUE: u8 = 3;
const LIST_START: u8 = 4;
const LIST_ITEM: u8 = 5;
const LIST_END: u8 = 6;

#[derive(Debug, thiserror::Error)]
#[error("charon is hung: it does not answer")]
pub struct Hung;

pub struct Vici {
    stream: UnixStream,
    received: Vec<u8>,
    limit: Duration,
}

impl Vici {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).await.context("cannot connect to charon")?;
        Ok(Self { stream, received: Vec::new(), limit: REPLY_TIMEOUT })
    }

    pub fn with_timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Sends a command to charon and returns its response. Fails if charon refuses the command, or
    /// does not answer in time.
    pub async fn request(&mut self, command: &str, message: &Section) -> Result<Section> {
        within(self.limit, self.streamed(command, message, drop)).await
    }

    /// Sends a listing command such as `list-certs`, and collects the entries, which charon sends
    /// as events named `event`.
    pub async fn list(
        &mut self,
        command: &str,
        event: &str,
        filter: &Section,
    ) -> Result<Vec<Section>> {
        self.subscribe(event).await?;
        let mut listed = Vec::new();
        within(self.limit, self.streamed(command, filter, |entry| listed.push(entry))).await?;
        Ok(listed)
    }

    /// Sends all the requests before reading any answer, and returns one result for each. charon
    /// carries the requests out in order.
    pub async fn request_all(
        &mut self,
        requests: &[(&str, Section)],
    ) -> Result<Vec<Result<Section>>> {
        let limit = self.limit;
        for (command, message) in requests {
            within(limit, self.send(REQUEST, command, message)).await?;
        }
        let mut answers = Vec::new();
        for (command, _) in requests {
            answers.push(unless_refused(command, within(limit, self.reply(RESPONSE, drop)).await?));
        }
        Ok(answers)
    }

    /// Sends a command and returns its response. Passes each subscribed event that arrives before
    /// the response to `on_event`. There is no timeout, so the caller must set one.
    pub async fn streamed(
        &mut self,
        command: &str,
        message: &Section,
        on_event: impl FnMut(Section),
    ) -> Result<Section> {
        self.send(REQUEST, command, message).await?;
        unless_refused(command, self.reply(RESPONSE, on_event).await?)
    }

    pub async fn subscribe(&mut self, event: &str) -> Result<()> {
        within(self.limit, async {
            self.send(REGISTER, event, &Section::default()).await?;
            self.reply(CONFIRM, drop).await.map(drop)
        })
        .await
    }

    /// Returns the next subscribed event. Safe to cancel.
    pub async fn event(&mut self) -> Result<Section> {
        let (kind, message) = self.receive().await?;
        ensure!(kind == EVENT, "charon sent packet type {kind} unasked");
        Ok(message)
    }

    async fn reply(&mut self, wanted: u8, mut on_event: impl FnMut(Section)) -> Result<Section> {
        loop {
            match self.receive().await? {
                (EVENT, message) => on_event(message),
                (kind, message) if kind == wanted => return Ok(message),
                (kind, _) => bail!("charon does not know the request (packet type {kind})"),
            }
        }
    }

    async fn send(&mut self, kind: u8, name: &str, message: &Section) -> Result<()> {
        // Log only the name, since the message may hold a key.
        tracing::debug!(request = name, "asking charon");
        let mut packet = Vec::new();
        put_name(&mut packet, kind, name)?;
        encode(message, &mut packet)?;
        let framed = [&u32::try_from(packet.len())?.to_be_bytes()[..], &packet].concat();
        self.stream.write_all(&framed).await.context("cannot write to charon")
    }

    async fn receive(&mut self) -> Result<(u8, Section)> {
        loop {
            if let Some((length, rest)) = self.received.split_first_chunk() {
                let length = u32::from_be_bytes(*length) as usize;
                ensure!(length <= MAX_PACKET_BYTES, "charon sent an oversized packet");
                if let Some(packet) = rest.get(..length) {
                    let decoded = decode_packet(packet).context("charon sent a malformed packet");
                    self.received.drain(..4 + length);
                    return decoded;
                }
            }
            self.received.reserve(4096);
            let count = self.stream.read_buf(&mut self.received).await.unwrap_or_default();
            ensure!(count > 0, "charon closed its socket");
        }
    }
}

fn unless_refused(command: &str, response: Section) -> Result<Section> {
    if response.text("success") == Some("no") {
        bail!("charon refused {command}: {}", response.text("errmsg").unwrap_or_default());
    }
    Ok(response)
}

pub async fn within<T>(limit: Duration, asking: impl Future<Output = Result<T>>) -> Result<T> {
    let answered = tokio::time::timeout(limit, asking).await;
    answered.map_err(|_| Hung)?
}

fn put_name(out: &mut Vec<u8>, kind: u8, name: &str) -> Result<()> {
    out.extend([kind, u8::try_from(name.len())?]);
    out.extend(name.as_bytes());
    Ok(())
}

fn put_value(out: &mut Vec<u8>, value: &[u8]) -> Result<()> {
    out.extend(u16::try_from(value.len()).context("a setting is over 64 KiB")?.to_be_bytes());
    out.extend(value);
    Ok(())
}

fn encode(section: &Section, out: &mut Vec<u8>) -> Result<()> {
    for (name, value) in &section.0 {
        match value {
            Value::Text(text) => {
                put_name(out, KEY_VALUE, name)?;
                put_value(out, text)?;
            }
            Value::List(items) => {
                put_name(out, LIST_START, name)?;
                for item in items {
                    out.push(LIST_ITEM);
                    put_value(out, item)?;
                }
                out.push(LIST_END);
            }
            Value::Section(inner) => {
                put_name(out, SECTION_START, name)?;
                encode(inner, out)?;
                out.push(SECTION_END);
            }
        }
    }
    Ok(())
}

fn decode_packet(mut packet: &[u8]) -> Option<(u8, Section)> {
    let kind = *packet.split_off_first()?;
    if kind == EVENT {
        take_name(&mut packet)?;
    }
    Some((kind, decode(&mut packet)?))
}

fn take_name(input: &mut &[u8]) -> Option<String> {
    let length = usize::from(*input.split_off_first()?);
    Some(String::from_utf8_lossy(input.split_off(..length)?).into_owned())
}

fn take_value(input: &mut &[u8]) -> Option<Vec<u8>> {
    let length = u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?);
    Some(input.split_off(..usize::from(length))?.to_vec())
}

fn decode(input: &mut &[u8]) -> Option<Section> {
    let mut section = Section::default();
    while let Some(&kind) = input.split_off_first().filter(|kind| **kind != SECTION_END) {
        let name = take_name(input)?;
        let value = match kind {
            KEY_VALUE => Value::Text(take_value(input)?),
            SECTION_START => Value::Section(decode(input)?),
            LIST_START => {
                let mut items = Vec::new();
                while *input.split_off_first()? == LIST_ITEM {
                    items.push(take_value(input)?);
                }
                Value::List(items)
            }
            _ => return None,
        };
        section.0.push((name, value));
    }
    Some(section)
}
