//! The control socket's requests.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_host::ipc::server::{Caller, Reply};
use vsup_host::ipc::{Privileged, Refusal};
use vsup_model::alarm::Alarm;

use super::Shared;

/// What a controller answers on its control socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    ReadEnrolment,
    Branches,
    #[serde(rename = "troubles")]
    Warnings,
    Clear {
        branch: String,
        alarm: Option<Alarm>,
        who: String,
    },
    Acknowledge {
        branch: String,
        note: String,
        who: String,
    },
    ForgetBox(String),
    SignJump {
        challenge: String,
        target: SocketAddr,
    },
    Summon {
        branch: String,
        length: Duration,
        who: String,
    },
}

impl Privileged for Request {
    fn is_public(&self) -> bool {
        false
    }
}

impl Shared {
    pub(super) async fn answer(&self, request: Request, caller: Caller, reply: Reply) {
        let failed = |error: anyhow::Error| Refusal::Failed(format!("{error:#}"));
        if !matches!(request, Request::Branches | Request::Warnings) {
            tracing::info!("uid {} (pid {}) asked for {request:?}", caller.uid, caller.pid);
        }
        match request {
            Request::Branches => reply.send(Ok(self.report())),
            Request::Warnings => reply.send(Ok(self.warnings.all())),
            Request::ReadEnrolment => reply.send(self.reread().await.map_err(failed)),
            Request::Summon { branch, length, who } => {
                reply.send(self.summon(&who, &branch, length).await.map_err(failed))
            }
            Request::Clear { branch, alarm, who } => {
                reply.send(self.clear(&who, &branch, alarm).await.map_err(failed))
            }
            Request::Acknowledge { branch, note, who } => {
                reply.send(self.acknowledge(&who, &branch, &note).await.map_err(failed))
            }
            Request::SignJump { challenge, target } => {
                reply.send(self.sign_jump(&challenge, target).map_err(failed))
            }
            Request::ForgetBox(branch) => {
                reply.send(self.forget_box(&branch).await.map_err(failed))
            }
        }
    }
}
