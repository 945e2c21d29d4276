//! Builds the swanctl settings for a branch's tunnel. The same settings can be written as files, or
//! loaded into charon over its VICI control socket.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::snapshot::{Certificate, Controller, Credential, Psk, Snapshot};
use vsup_model::text::MASK;

use super::settings::{Section, Value};
use super::vici::Vici;

const TEMPLATE: &str = include_str!("../../../../swanctl/branch.conf.in");
pub const CONNECTION: &str = "vsup";
pub const CHILD: &str = "management";
/// The reqid (the number that ties IPsec SAs to their policies in the kernel) of a branch's tunnel.
/// It is far above the numbers that the system's own charon hands out, so it cannot clash with
/// them.
pub const REQID: u32 = 0x7673_7570;
const CERTIFICATE_FILE: &str = "branch.pem";
/// The settings whose value is a comma-separated list in swanctl.conf, and must be sent to charon
/// as a VICI list.
const LISTS: [&str; 9] = [
    "cacerts",
    "local_addrs",
    "remote_addrs",
    "proposals",
    "esp_proposals",
    "local_ts",
    "remote_ts",
    "vips",
    "pools",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Secrets {
    Shown,
    Masked,
}

/// The local and remote IP addresses between which one attempt opens its tunnel.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Ends {
    pub local: IpAddr,
    pub remote: IpAddr,
}

#[derive(Clone)]
pub struct Swanctl {
    pub settings: Section,
    certificate: Option<Certificate>,
    /// The certificate revocation lists to load into charon, each in DER.
    pub revocation_lists: Vec<Vec<u8>>,
}

impl Swanctl {
    pub fn new(
        snapshot: &Snapshot,
        controller: &Controller,
        ends: Option<Ends>,
        secrets: Secrets,
        reqid: u32,
    ) -> Result<Self> {
        let (key, certificate) = match &snapshot.credential {
            Credential::Psk(key) => (Some(key), None),
            Credential::Certificate(certificate) => (None, Some(certificate.clone())),
        };
        // Write a key in hex always, since strongSwan decodes a secret that starts with 0x or 0s,
        // even in quotes.
        let written = |key: &Psk| match secrets {
            Secrets::Shown => format!("0x{}", hex::encode(key.reveal())),
            Secrets::Masked => MASK.to_owned(),
        };
        let remote_key = controller.remote_psk.as_ref();
        let ipv4 = controller.subnets.iter().all(|subnet| subnet.0.addr().is_ipv4());
        let remote = ends.map_or(controller.address.to_string(), |ends| ends.remote.to_string());
        let values = [
            ("local_address", ends.map(|ends| ends.local.to_string())),
            ("remote_address", Some(remote)),
            ("remote_port", controller.port.map(|port| port.to_string())),
            ("any_address", Some(if ipv4 { "0.0.0.0" } else { "::" }.into())),
            ("ike", joined(&snapshot.proposals.ike)),
            ("esp", joined(&snapshot.proposals.esp)),
            ("auth", Some(if key.is_some() { "psk" } else { "pubkey" }.into())),
            ("local_id", Some(snapshot.id.to_string())),
            ("remote_id", Some(controller.id.to_string())),
            ("certificate", certificate.as_ref().map(|_| CERTIFICATE_FILE.into())),
            ("subnets", joined(&controller.subnets)),
            ("reqid", Some(reqid.to_string())),
            // Give the branch's pre-shared key both ids as its owners, and the controller's key
            // only the controller's id. charon authenticates itself with the key whose owners match
            // both ids, and accepts from the peer any key that matches one id.
            ("key", key.map(written)),
            ("key_owner", key.map(|_| snapshot.id.to_string())),
            ("key_peer", key.map(|_| controller.id.to_string())),
            ("remote_key", remote_key.map(written)),
            ("remote_key_owner", remote_key.map(|_| controller.id.to_string())),
        ];
        Ok(Self {
            settings: Section::from_template(TEMPLATE, &values)?,
            certificate,
            revocation_lists: Vec::new(),
        })
    }

    /// Returns the default IKE proposals from the template, which apply if a snapshot names none.
    pub fn default_ike_proposals() -> impl Iterator<Item = &'static str> {
        let listed = TEMPLATE.lines().find_map(|line| Some(line.split_once("$ike | ")?.1));
        listed.unwrap_or_default().split(", ")
    }

    /// Writes `swanctl.conf`, and the directories that stock swanctl expects beside it.
    pub fn write(&self, directory: &Path) -> Result<()> {
        let write = |name: &str, text: &str| {
            let path = directory.join(name);
            atomic::make_dir(directory, 0o700, Durability::ThisBoot)?;
            atomic::make_dir(path.parent().unwrap_or(directory), 0o700, Durability::ThisBoot)?;
            atomic::replace(&path, text.as_bytes(), PRIVATE, Durability::ThisBoot)
        };
        for stale in ["x509", "x509ca", "private"] {
            let _ = std::fs::remove_dir_all(directory.join(stale));
        }
        if let Some(certificate) = &self.certificate {
            write(&format!("x509/{CERTIFICATE_FILE}"), &certificate.cert)?;
            write(&format!("private/{CERTIFICATE_FILE}"), certificate.key.reveal())?;
            for (authority, number) in certificate.authorities.iter().zip(1..) {
                write(&format!("x509ca/{number}.pem"), authority)?;
            }
        }
        write("swanctl.conf", &self.settings.to_string())
    }

    /// Loads the settings over VICI, as `swanctl --load-all` would. swanctl itself cannot be used,
    /// since AppArmor denies it access to a private socket.
    pub async fn load(&self, vici: &mut Vici) -> Result<()> {
        if let Some(certificate) = &self.certificate {
            for (command, message) in credential_messages(certificate) {
                vici.request(command, &message).await?;
            }
            for list in &self.revocation_lists {
                let message = Section::default().with("type", "x509crl").with("data", &list[..]);
                // Ignore a refusal, since a list that charon cannot read must not stop the rescue.
                let _ = vici.request("load-cert", &message).await;
            }
        }
        let own_certificate = self.certificate.as_ref().map(|own| own.cert.as_str());
        for (name, secret) in self.settings.sections_of("secrets") {
            let key =
                hex::decode(secret.text("secret").unwrap_or_default().trim_start_matches("0x"))?;
            let ids = secret.0.iter().filter(|(key, _)| key.starts_with("id"));
            let owners = ids.filter_map(|(key, _)| secret.text(key));
            let message = Section::default().with("id", name).with("type", "IKE").with("data", key);
            vici.request("load-shared", &message.with_list("owners", owners)).await?;
        }
        for (name, connection) in self.settings.sections_of("connections") {
            vici.request("load-conn", &connection_message(name, connection, own_certificate))
                .await?;
        }
        Ok(())
    }
}

/// The VICI messages that load a certificate's private key and its authorities.
pub fn credential_messages(certificate: &Certificate) -> Vec<(&'static str, Section)> {
    let key = Section::default().with("type", "any").with("data", certificate.key.reveal());
    let authorities = certificate.authorities.iter().map(|authority| {
        let message = Section::default().with("type", "x509").with("flag", "ca");
        ("load-cert", message.with("data", authority.as_str()))
    });
    [("load-key", key)].into_iter().chain(authorities).collect()
}

/// Builds the VICI `load-conn` message for a connection. If `certificate` is given, its PEM text
/// replaces the file name in the `certs` setting.
pub fn connection_message(name: &str, connection: &Section, certificate: Option<&str>) -> Section {
    Section::default().with_section(name, as_message(connection, certificate))
}

fn as_message(section: &Section, certificate: Option<&str>) -> Section {
    // Leave out `start_action`, so that charon does not start the tunnel by itself. vsup sends an
    // `initiate` request instead, since only a request reports why an attempt failed.
    let kept = section.0.iter().filter(|(key, _)| key != "start_action");
    let converted = kept.map(|(key, value)| {
        let value = match value {
            Value::Section(inner) => Value::Section(as_message(inner, certificate)),
            Value::Text(text) if key == "certs" => {
                Value::List(vec![certificate.map_or_else(|| text.clone(), Into::into)])
            }
            Value::Text(text) if LISTS.contains(&key.as_str()) => Value::List(
                text.split(|b| *b == b',').map(|item| item.trim_ascii().into()).collect(),
            ),
            Value::Text(_) | Value::List(_) => value.clone(),
        };
        (key.clone(), value)
    });
    Section(converted.collect())
}

fn joined(items: &[impl ToString]) -> Option<String> {
    let items: Vec<String> = items.iter().map(ToString::to_string).collect();
    (!items.is_empty()).then(|| items.join(", "))
}
