//! A snapshot arranged like its YAML file, for printing.

use std::num::NonZeroU16;

use serde::Serialize;
use vsup_model::endpoint::{Host, Subnet};
use vsup_model::login::Login;
use vsup_model::name::Label;
use vsup_model::snapshot::{Credential, Identity, Proposals, Psk, Snapshot};
use vsup_model::text::MASK;
use vsup_model::time::{Interval, WallTime};
use vsup_model::wan::Wan;

#[derive(Serialize)]
pub struct View {
    #[serde(flatten)]
    holder: Holder,
    auth: Auth,
    controllers: Vec<Controller>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    wans: Vec<Wan>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proposals: Option<Proposals>,
    #[serde(skip_serializing_if = "Option::is_none")]
    login: Option<Login>,
    #[serde(skip_serializing_if = "Option::is_none")]
    check_in: Option<Interval>,
    #[serde(skip_serializing_if = "Option::is_none")]
    heartbeat: Option<Interval>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Holder {
    Branch { branch: Label, chassis_id: Label },
    Image { join_key: Label },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Auth {
    Psk {
        id: Identity,
        psk: String,
    },
    Certificate {
        id: Identity,
        #[serde(skip_serializing_if = "Option::is_none")]
        valid_from: Option<WallTime>,
        #[serde(skip_serializing_if = "Option::is_none")]
        valid_until: Option<WallTime>,
        cert: String,
        key: String,
        ca: String,
    },
}

#[derive(Serialize)]
struct Controller {
    address: Host,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<NonZeroU16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls_port: Option<NonZeroU16>,
    id: Identity,
    subnets: Vec<Subnet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    alarm_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_psk: Option<String>,
}

impl View {
    /// A view that can be imported again. It shows the secrets, and leaves out what an import would
    /// refuse.
    pub fn for_import(snapshot: &Snapshot) -> Self {
        let mut view = Self::new(snapshot, true);
        if let Auth::Certificate { valid_from, valid_until, .. } = &mut view.auth {
            *valid_from = None;
            *valid_until = None;
        }
        view
    }

    pub fn new(snapshot: &Snapshot, show_secrets: bool) -> Self {
        let masked = |secret: String| if show_secrets { secret } else { MASK.to_owned() };
        let key = |key: &Psk| {
            let binary = |_| format!("(binary) {}", hex::encode(key.reveal()));
            masked(String::from_utf8(key.reveal().into()).unwrap_or_else(binary))
        };
        let id = snapshot.id.clone();
        let controllers = snapshot.controllers.iter().map(|controller| Controller {
            address: controller.address.clone(),
            port: controller.port,
            tls_port: controller.tls_port,
            id: controller.id.clone(),
            subnets: controller.subnets.clone(),
            alarm_url: controller
                .alarm_url
                .as_ref()
                .map(|url| if show_secrets { url.reveal().to_string() } else { url.public_part() }),
            remote_psk: controller.remote_psk.as_ref().map(key),
        });
        Self {
            holder: if snapshot.is_for_joining() {
                Holder::Image { join_key: snapshot.branch.clone() }
            } else {
                Holder::Branch {
                    branch: snapshot.branch.clone(),
                    chassis_id: snapshot.chassis_id.clone(),
                }
            },
            auth: match &snapshot.credential {
                Credential::Psk(psk) => Auth::Psk { id, psk: key(psk) },
                Credential::Certificate(certificate) => Auth::Certificate {
                    id,
                    valid_from: Some(certificate.not_before),
                    valid_until: Some(certificate.not_after),
                    ca: certificate.authorities.concat(),
                    cert: certificate.cert.clone(),
                    // A key that the box has made never leaves it.
                    key: if snapshot.has_joined() {
                        MASK.into()
                    } else {
                        masked(certificate.key.reveal().into())
                    },
                },
            },
            controllers: controllers.collect(),
            wans: snapshot
                .wans
                .iter()
                .map(|wan| if show_secrets { wan.clone() } else { wan.masked() })
                .collect(),
            login: snapshot.login.clone(),
            check_in: snapshot.check_in,
            heartbeat: snapshot.heartbeat,
            proposals: Some(snapshot.proposals.clone())
                .filter(|proposals| *proposals != Proposals::default()),
        }
    }
}
