//! Security associations, as charon lists them.

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::settings::Section;
use super::vici;
use super::vici::Vici;

/// An established IKE SA with an installed child and a virtual IP: a tunnel that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sa {
    pub virtual_ip: IpAddr,
    pub local: String,
    pub remote: String,
    pub local_id: String,
    pub remote_id: String,
    pub ike: String,
    pub esp: String,
    pub subnets: Vec<String>,
    pub established_seconds: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// Asks charon for its IKE SAs, and returns each with the name of its connection. `vici` must have
/// subscribed to `list-sa`.
pub async fn list(vici: &mut Vici) -> Result<Vec<(String, Section)>> {
    let mut listed = Vec::new();
    let collect = |event: Section| {
        listed.extend(event.sections().map(|(name, sa)| (name.to_owned(), sa.clone())))
    };
    vici::within(vici.limit(), vici.streamed("list-sas", &Section::default(), collect)).await?;
    Ok(listed)
}

impl Sa {
    pub fn if_up(ike: &Section) -> Option<Self> {
        let in_state = |sa: &Section, states: &[&str]| {
            sa.text("state").is_some_and(|state| states.contains(&state))
        };
        let children = ike.sections_of("child-sas").map(|(_, child)| child);
        let child = children.filter(|child| in_state(child, &["INSTALLED", "REKEYING"])).last()?;
        let text = |key| ike.text(key).unwrap_or_default().to_owned();
        let number =
            |sa: &Section, key| sa.text(key).and_then(|digits| digits.parse().ok()).unwrap_or(0);
        let sa = Self {
            virtual_ip: ike.list("local-vips").next()?.parse().ok()?,
            local: format!("{} port {}", text("local-host"), text("local-port")),
            remote: format!("{} port {}", text("remote-host"), text("remote-port")),
            local_id: text("local-id"),
            remote_id: text("remote-id"),
            ike: algorithms(ike),
            esp: algorithms(child),
            subnets: child.list("remote-ts").map(String::from).collect(),
            established_seconds: number(ike, "established"),
            bytes_in: number(child, "bytes-in"),
            bytes_out: number(child, "bytes-out"),
        };
        in_state(ike, &["ESTABLISHED", "REKEYING"]).then_some(sa)
    }
}

fn algorithms(sa: &Section) -> String {
    let cipher = sa.text("encr-alg").map(|name| match sa.text("encr-keysize") {
        Some(bits) => format!("{name}-{bits}"),
        None => name.to_owned(),
    });
    let others = ["integ-alg", "prf-alg", "dh-group"].into_iter().filter_map(|key| sa.text(key));
    cipher.into_iter().chain(others.map(String::from)).collect::<Vec<_>>().join("/")
}
