//! Messages of one line of JSON, which open a connection that then carries another protocol.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Stream;

const MAX_BYTES: usize = 4096;

pub async fn send(stream: &mut impl Stream, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await?;
    Ok(stream.flush().await?)
}

/// Reads one message. Reads byte by byte, so that all that follows the message stays in `stream`.
pub async fn receive<T: DeserializeOwned>(stream: &mut impl Stream) -> Result<T> {
    let mut line = Vec::new();
    loop {
        let byte = stream.read_u8().await.context("the other side hung up")?;
        if byte == b'\n' {
            return serde_json::from_slice(&line).ok().context("the other side is not understood");
        }
        ensure!(line.len() < MAX_BYTES, "the other side's message is too long");
        line.push(byte);
    }
}
