//! The wire format in which a branch tells its controller of each rescue login, and sends it what
//! the login's shells print. Later releases may add fields, but must not rename any.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::text::checked_text;
use super::time::WallTime;

pub const LOGINS_PATH: &str = "/v1/logins";
pub const RECORDINGS_PATH: &str = "/v1/recordings";
/// The size at which the recording of one login is cut off.
pub const MAX_RECORDING_BYTES: u64 = 8 << 20;

checked_text!(
    /// A random name for one login, by which the box and the controllers refer to it.
    LoginId,
    |text| {
        if text.len() == 16 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            return Ok(());
        }
        Err("a login's id is 16 hexadecimal digits; `vsup controller sessions` lists them".into())
    }
);

impl From<u64> for LoginId {
    fn from(number: u64) -> Self {
        Self(format!("{number:016x}").into())
    }
}

/// What a box knows of one login. The box sends this when the login starts, once a minute while it
/// lasts, and when it ends. Each report is complete, so any earlier one may be lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginReport {
    pub id: LoginId,
    pub from: IpAddr,
    /// The fingerprint and the comment of the listed key that was used. `None` if a controller let
    /// an operator in.
    pub key: Option<String>,
    /// When the login started, by the box's clock, which may be far off.
    pub started: WallTime,
    /// How long ago the login started. `None` if the box has rebooted since.
    pub started_ms_ago: Option<u64>,
    pub lasted_ms: u64,
    pub has_ended: bool,
    /// Why the login's recording is missing or incomplete.
    pub recording_problem: Option<String>,
}

/// A part of a login's recording.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub id: LoginId,
    /// How many bytes of the recording come before this piece.
    pub offset: u64,
    /// Whole lines, each one a [`CastEvent`] in JSON.
    pub lines: String,
}

/// A controller's answer to a [`Piece`].
#[derive(Serialize, Deserialize)]
pub struct Received {
    /// How many bytes of the recording the controller has. The next piece starts there.
    pub bytes: u64,
}

/// One line of a recording in the asciicast v2 format: the seconds since the login started, the
/// kind of event, and its text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CastEvent(pub f64, pub CastKind, pub String);

impl CastEvent {
    /// The columns and rows that a resize event gives.
    pub fn size(&self) -> Option<(u16, u16)> {
        let (columns, rows) = self.2.split_once('x')?;
        Some((columns.parse().ok()?, rows.parse().ok()?))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CastKind {
    #[serde(rename = "o")]
    Output,
    /// The terminal has a new size, written `COLUMNSxROWS`.
    #[serde(rename = "r")]
    Resize,
}
