//! Turns the admission policy's requests into messages in VICI, charon's control protocol.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use vsup_model::snapshot::{Certificate, Controller};
use vsup_rescue::ipsec::settings::Section;
use vsup_rescue::ipsec::swanctl;

use super::{REQIDS, SHARED_PRIORITY, dhcp};
use crate::config::Auth;
use crate::enrolment::authority::Authority;
use crate::policy::admission::keys::handle;
use crate::policy::admission::loaded_connections::Origin;
use crate::policy::admission::{Request, joins};

/// The name of an address pool in charon that no connection uses. Its one address encodes the
/// checksum of the loaded keys, for a restarted controller to read back.
pub const CHECKSUM_POOL: &str = "keys";
const JOIN_POOL: &str = "joiners";
const TEMPLATE: &str = include_str!("../../../../swanctl/controller.conf.in");
const OPTIONAL: [&str; 8] =
    ["unique", "remote_id", "remote_addrs", "pool", "subnets", "esp", "reqid", "priority"];
const ESP: &str = "aes256gcm16-aes128gcm16-ecp256, aes256gcm16-aes128gcm16, default";

pub type Message = (&'static str, Section);

/// The settings and credentials for the controller's end of each IPsec connection.
pub struct Own {
    /// The controller, with only the subnets that this charon can serve.
    pub controller: Controller,
    /// The addresses that join tunnels get, and the one address that they lead to.
    pub join_pool: IpNet,
    pub management_address: IpAddr,
    /// The authority and the controller's certificate, once the authority is loaded.
    pub certified: Option<(Authority, Certificate)>,
}

/// Whether charon's refusal of this command is harmless. charon refuses these commands when the
/// thing to remove is already gone.
pub fn may_be_refused(command: &str) -> bool {
    matches!(command, "terminate" | "unload-pool" | "unload-conn")
}

pub fn messages(own: &mut Own, request: Request) -> Result<Vec<Message>> {
    let with = |key, value: &str| Section::default().with(key, value);
    let pool = |name, address: IpAddr| {
        let addresses = with("addrs", &IpNet::from(address).to_string());
        ("load-pool", Section::default().with_section(name, addresses))
    };
    Ok(vec![match request {
        Request::LoadKey(branch) => {
            let key =
                with("id", &handle(&branch)).with("type", "IKE").with("data", branch.key.reveal());
            // List only the branch as the key's owner. If the controller's id were an owner too,
            // the key would authenticate any branch.
            ("load-shared", key.with_list("owners", [&*branch.identity]))
        }
        Request::UnloadKey(name) => ("unload-shared", with("id", &name)),
        Request::ClearKeys => ("clear-creds", Section::default()),
        Request::SetKeyChecksum(Some(checksum)) => pool(CHECKSUM_POOL, checksum.into()),
        Request::SetKeyChecksum(None) => ("unload-pool", with("name", CHECKSUM_POOL)),
        Request::LoadAuthority(authority) => {
            let certificate = authority.for_identity(&own.controller.id)?;
            let messages = swanctl::credential_messages(&certificate);
            own.certified = Some((authority, certificate));
            return Ok(messages);
        }
        Request::LoadRevocations { ids, number } => {
            let (authority, _) = own.certified.as_ref().context("there is no authority")?;
            let list =
                with("type", "x509crl").with("data", authority.revocation_list(&ids, number)?);
            // Flush the certificate cache, since charon would keep applying a cached revocation
            // list.
            return Ok(vec![("load-cert", list), ("flush-certs", Section::default())]);
        }
        Request::LoadShared { name, auth, leases: false } => connection(own, &name, auth, &[])?,
        Request::LoadShared { name, auth, leases: true } => {
            let mut values = tunnel(own, dhcp::POOL).to_vec();
            values.push(("priority", SHARED_PRIORITY.to_string()));
            // A certificate also vouches for its subject's name. A caller with that identity would
            // wait for a lease, and the revocation list would not stop it.
            values.extend((auth == Auth::Certificate).then(|| ("remote_id", "email:*".to_owned())));
            connection(own, &name, auth, &values)?
        }
        Request::LoadConnection(branch, origin) => {
            let name = handle(&branch);
            let mut values = tunnel(own, &name).to_vec();
            values.push(("remote_id", branch.identity.to_string()));
            values.push(("reqid", reqid(branch.management_ip).to_string()));
            if let Origin::Only(address) = origin {
                // Write the address as a subnet, since charon parses a subnet once but a bare
                // address at every handshake.
                values.push(("remote_addrs", IpNet::from(address).to_string()));
            }
            let connection = connection(own, &name, branch.auth(), &values)?;
            return Ok(vec![pool(&name, branch.management_ip), connection]);
        }
        Request::LoadJoinConnection(identity) => {
            let values = [
                ("pool", JOIN_POOL.to_owned()),
                ("subnets", IpNet::from(own.management_address).to_string()),
                ("esp", ESP.to_owned()),
                ("priority", SHARED_PRIORITY.to_string()),
                ("unique", "never".to_owned()),
                ("remote_id", identity.clone()),
            ];
            let addresses = with("addrs", &own.join_pool.to_string());
            let pool = ("load-pool", Section::default().with_section(JOIN_POOL, addresses));
            let name = joins::connection_name(&identity);
            return Ok(vec![pool, connection(own, &name, Auth::Certificate, &values)?]);
        }
        Request::UnloadConnection(name) => ("unload-conn", with("name", &name)),
        Request::UnloadPool(name) => ("unload-pool", with("name", &name)),
        // A forced termination notifies the branch, but does not wait for its answer.
        Request::Terminate(sa) => {
            ("terminate", with("ike-id", &sa.to_string()).with("force", "yes"))
        }
    }])
}

fn connection(own: &Own, name: &str, auth: Auth, given: &[(&str, String)]) -> Result<Message> {
    let value_of =
        |key| given.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone());
    let mut values = OPTIONAL.map(|key| (key, value_of(key))).to_vec();
    let certificate = own
        .certified
        .as_ref()
        .map(|(_, certificate)| certificate)
        .filter(|_| auth == Auth::Certificate);
    values.extend([
        ("local_id", Some(own.controller.id.to_string())),
        ("auth", Some(if auth == Auth::Psk { "psk" } else { "pubkey" }.into())),
        ("certificate", certificate.map(|certificate| certificate.cert.clone())),
        ("authority", certificate.map(|certificate| certificate.authorities.concat())),
    ]);
    let filled = Section::from_template(TEMPLATE, &values)?;
    let (_, connection) = filled.sections_of("connections").next().context("bad template")?;
    Ok(("load-conn", swanctl::connection_message(name, connection, None)))
}

fn tunnel(own: &Own, pool: &str) -> [(&'static str, String); 3] {
    let subnets: Vec<_> = own.controller.subnets.iter().map(ToString::to_string).collect();
    [("pool", pool.to_owned()), ("subnets", subnets.join(",")), ("esp", ESP.to_owned())]
}

fn reqid(address: IpAddr) -> u32 {
    let bits = match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => address.to_bits() as u32,
    };
    REQIDS.start() | bits & (REQIDS.end() - REQIDS.start())
}
