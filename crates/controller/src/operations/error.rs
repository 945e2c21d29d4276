//! Why an operation was not done. Each kind has one HTTP status and one exit code.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::cli::Exit;
use vsup_model::config::input::InvalidFile;

#[derive(Debug, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// One line for each fault of a file that has several, such as each bad row of a spreadsheet.
    #[serde(default)]
    pub details: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    InvalidFile,
    Unavailable,
}

impl ErrorKind {
    pub const ALL: [Self; 8] = [
        Self::Invalid,
        Self::Unauthenticated,
        Self::Forbidden,
        Self::NotFound,
        Self::Conflict,
        Self::TooLarge,
        Self::InvalidFile,
        Self::Unavailable,
    ];

    /// The HTTP status, and what it means.
    pub fn status(self) -> (u16, &'static str) {
        match self {
            Self::Invalid => (400, "The request is malformed"),
            Self::Unauthenticated => (401, "The token is missing, unknown, revoked or expired"),
            Self::Forbidden => (403, "The token's role or scope does not allow this"),
            Self::NotFound => (404, "There is no such thing, or it is outside the token's scope"),
            Self::Conflict => (409, "The fleet's present state rules this out"),
            Self::TooLarge => (413, "The request is too large"),
            Self::InvalidFile => (422, "The spreadsheet, export, backup or config is invalid"),
            Self::Unavailable => (503, "The database or the disk has failed"),
        }
    }

    pub fn exit(self) -> Exit {
        match self {
            Self::Invalid => Exit::Usage,
            Self::Unauthenticated | Self::Forbidden => Exit::Denied,
            Self::TooLarge | Self::InvalidFile => Exit::InvalidFile,
            Self::NotFound | Self::Conflict | Self::Unavailable => Exit::Failure,
        }
    }

    pub fn because(self, cause: impl Display) -> Error {
        Error { kind: self, message: format!("{cause:#}"), details: Vec::new() }
    }
}

impl Error {
    pub fn invalid(cause: impl Display) -> Self {
        ErrorKind::Invalid.because(cause)
    }

    pub fn conflict(cause: impl Display) -> Self {
        ErrorKind::Conflict.because(cause)
    }

    pub fn not_enrolled(name: &str) -> Self {
        ErrorKind::NotFound.because(format!("{name} is not enrolled"))
    }
}

/// Recovers an operation's typed error after a transaction has wrapped it in `anyhow`. Any other
/// error counts as a failure of the store, unless it is an invalid file or a denied permission.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let is_denied =
            |error: &std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
        match error.downcast::<Self>() {
            Ok(own) => own,
            Err(error) if error.is::<InvalidFile>() => ErrorKind::InvalidFile.because(error),
            Err(error) if error.downcast_ref().is_some_and(is_denied) => {
                ErrorKind::Forbidden.because(error)
            }
            Err(error) => ErrorKind::Unavailable.because(error),
        }
    }
}

impl From<InvalidFile> for Error {
    fn from(error: InvalidFile) -> Self {
        ErrorKind::InvalidFile.because(error)
    }
}
