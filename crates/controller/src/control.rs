//! The control socket, through which root's commands ask the running controller to carry out
//! operations.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vsup_host::ipc::server::{Caller, Reply};
use vsup_host::ipc::{Privileged, Refusal};

use crate::operations::{Actor, Error, MAX_INPUT_BYTES, Operations, Role, table};

/// A request that a command sends to the controller's control socket.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Asks the controller to run the named operation. The reply is an `Answer`.
    Operate {
        operation: String,
        /// The operation's input as JSON text. It stays text here so that another thread parses it,
        /// and a large input does not stall the controller's event loop.
        input: String,
        who: String,
        /// The config that the command was given, which may differ from the controller's own.
        config: PathBuf,
    },
    /// Asks the controller to read the store again, because a command wrote to the store directly
    /// while the controller was starting.
    CatchUp,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// The operation's output as JSON text, or its error.
    Done(Result<String, Error>),
    /// The controller is about to reload or stop, and has not begun the operation.
    Leaving,
}

/// A lock that keeps a reload or a stop from interrupting operations. Each running operation holds
/// it for reading, and a reload or a stop waits to take it for writing.
pub type UnderWay = tokio::sync::RwLock<()>;

impl Privileged for Request {
    const MAX_BYTES: u64 = 2 * MAX_INPUT_BYTES as u64;

    fn is_public(&self) -> bool {
        false
    }
}

/// Formats a request without the operation's input, which may hold keys.
impl fmt::Debug for Request {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Operate { operation, .. } => write!(out, "{operation:.32?}"),
            Self::CatchUp => out.write_str("a catch-up"),
        }
    }
}

pub async fn answer(
    operations: &Operations,
    under_way: &UnderWay,
    request: Request,
    caller: Caller,
    reply: Reply,
) {
    let failed = |error: anyhow::Error| Refusal::Failed(format!("{error:#}"));
    let Some(link) = operations.link() else { return };
    let Request::Operate { operation, input, who, config } = request else {
        return reply.send(link.catch_up().await.map_err(failed));
    };
    let Some(entry) = table::all().into_iter().find(|entry| entry.name == operation) else {
        return reply
            .send(Err::<(), _>(Refusal::Failed("this controller is outdated; reload it".into())));
    };
    let Ok(_under_way) = under_way.try_read() else { return reply.send(Ok(Answer::Leaving)) };
    if entry.role > Role::Viewer {
        tracing::info!("uid {} (pid {}) asked for {operation}", caller.uid, caller.pid);
    }
    // First store the pending events, so that the answer reflects a tunnel that has just opened or
    // closed.
    let _ = link.flush().await;
    let operations = operations.clone();
    let operate = move || -> Result<String, Error> {
        let input = serde_json::from_str(&input).map_err(Error::invalid)?;
        let operations = match operations.with_config_at(&config) {
            // A mistake in the file must not block a rescue, and only an admin's operations use it.
            Err(_) if entry.role < Role::Admin => operations,
            current => current?,
        };
        (entry.run)(&operations, &Actor::root(who), input)
    };
    reply.send(crate::blocking(move || Ok(Answer::Done(operate()))).await.map_err(failed));
}
