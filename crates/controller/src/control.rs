//! The control socket, through which root's commands have the running controller operate.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vsup_host::ipc::server::{Caller, Reply};
use vsup_host::ipc::{Privileged, Refusal};

use crate::operations::{Actor, Error, MAX_INPUT_BYTES, Operations, Role, table};

/// What a controller answers on its control socket.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Gets an `Answer`.
    Operate {
        operation: String,
        /// JSON text, which is parsed away from the controller's event loop.
        input: String,
        who: String,
        /// The config that the command was given, which may differ from the controller's own.
        config: PathBuf,
    },
    /// A command has changed the store by itself, while this controller was starting.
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

/// Each operation holds this for reading. A reload or a stop takes it for writing, so that it cuts no
/// operation off.
pub type UnderWay = tokio::sync::RwLock<()>;

impl Privileged for Request {
    const MAX_BYTES: u64 = 2 * MAX_INPUT_BYTES as u64;

    fn is_public(&self) -> bool {
        false
    }
}

/// Leaves out the input, which may hold keys.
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
    // A tunnel that has just opened or closed must show in this command's answer.
    let _ = link.flush().await;
    let operations = operations.clone();
    let operate = move || -> Result<String, Error> {
        let input = serde_json::from_str(&input).map_err(Error::invalid)?;
        (entry.run)(&operations.with_config_at(&config)?, &Actor::root(who), input)
    };
    reply.send(crate::blocking(move || Ok(Answer::Done(operate()))).await.map_err(failed));
}
