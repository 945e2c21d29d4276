//! The staging controller's config.

pub mod allowed;
pub mod database;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::Path;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, de};
use vsup_model::alarm::INTAKE_PORT;
use vsup_model::config::consumers::{Consumer, ConsumerFile, HeaderName};
use vsup_model::config::dirs::{AbsolutePath, Dirs};
use vsup_model::config::input::InvalidFile;
use vsup_model::config::yaml::{Mistake, OneOrMore};
use vsup_model::config::{MAX_BYTES, Tunnel, consumers, input, yaml};
use vsup_model::endpoint::{Host, Subnet};
use vsup_model::login::{Key, Login, Port};
use vsup_model::name::Label;
use vsup_model::snapshot::{Controller, Identity};
use vsup_model::text::deserialize_from_text;
use vsup_model::time::Interval;
use vsup_policy::alarm_queue::ConsumerKey;

use crate::config::allowed::Allowed;
use crate::config::database::DatabaseUrl;

pub const INTAKE_PATH: &str = "/v1/alarms";
const WEB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8471);
/// The key under which a hub queues alarms for its main controller, as it does for any other alarm
/// consumer.
pub const UPSTREAM: &str = "upstream";
const LOG_PREFIX: &str = "log of ";
const MAX_PEERS: usize = 15;

#[derive(Clone, Debug)]
pub struct ControllerConfig {
    pub dirs: Dirs,
    pub tunnel: Tunnel,
    pub alarms: Vec<Consumer>,
    /// This controller, as a snapshot lists it.
    pub own: Controller,
    pub peers: Vec<Controller>,
    pub management_address: IpAddr,
    pub pool: IpNet,
    /// The addresses and ports that a branch may connect to through its tunnel, besides the
    /// controller's own port for alarms and check-ins.
    pub allowed: Vec<Allowed>,
    /// The snapshot with which a hub calls the main controller.
    pub upstream: Option<AbsolutePath>,
    pub web: Option<SocketAddr>,
    pub web_proxy: Option<WebProxy>,
    pub tenant: String,
    /// The settings of the rescue login. Like `check_in`, they are copied into each branch's
    /// snapshot.
    pub login: Option<Login>,
    /// True if `login.keys` is an empty list, which tells branches to drop all their login keys. If
    /// the config has no `login` section at all, branches keep the keys that they have.
    pub withdraws_all_keys: bool,
    pub check_in: Option<Interval>,
    /// Whether new credentials are pre-shared keys or certificates. Existing credentials of the
    /// other kind go on working.
    pub auth: Auth,
    pub database: Option<DatabaseUrl>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Auth {
    #[default]
    Psk,
    Certificate,
}

/// The proxy in front of the console.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebProxy {
    /// The HTTP header in which the proxy sends the user's name. If unset, the console is
    /// read-only.
    pub user_header: Option<HeaderName>,
    /// The subnets that the proxy connects from. If empty, the proxy must connect from a loopback
    /// address.
    #[serde(default)]
    pub from: OneOrMore<Subnet>,
    /// The host names under which the console is opened.
    #[serde(default)]
    pub hosts: OneOrMore<Host>,
}

/// Returns the key under which events are queued for the alarm log of the controller at `address`.
/// Each controller's log has a queue, as an alarm consumer does.
pub fn log_key(address: &str) -> ConsumerKey {
    ConsumerKey(format!("{LOG_PREFIX}{address}"))
}

pub fn is_log(consumer: &ConsumerKey) -> bool {
    consumer.0.starts_with(LOG_PREFIX)
}

impl ControllerConfig {
    pub fn log_key(&self) -> ConsumerKey {
        log_key(&self.own.address.to_string())
    }

    pub fn consumer_keys(&self) -> Vec<ConsumerKey> {
        let upstream = self.upstream.as_ref().map(|_| UPSTREAM.to_owned());
        self.alarms.iter().map(Consumer::key).chain(upstream).map(ConsumerKey).collect()
    }

    /// The keys of the Alertmanager consumers, which keep an alert until they are sent its clear.
    pub fn alertmanager_keys(&self) -> Vec<ConsumerKey> {
        let alertmanagers = self.alarms.iter().filter(|consumer| consumer.needs_resends());
        alertmanagers.map(|consumer| ConsumerKey(consumer.key())).collect()
    }

    pub fn load(path: &Path) -> Result<Self, InvalidFile> {
        Self::parse(path, &input::read_text(path, MAX_BYTES)?)
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self, InvalidFile> {
        yaml::parse(path, text, File::validate)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LoginFile {
    keys: Vec<Key>,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    port: Port,
}

impl LoginFile {
    fn validate(self) -> Result<Option<Login>, Mistake> {
        if self.keys.is_empty() {
            return Ok(None);
        }
        let keys = self.keys.try_into().map_err(|why| Mistake::new(why).at("keys").at("login"))?;
        Ok(Some(Login { keys, port: self.port }))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    state_dir: Option<AbsolutePath>,
    run_dir: Option<AbsolutePath>,
    log_dir: Option<AbsolutePath>,
    #[serde(default)]
    tunnel: Tunnel,
    #[serde(default)]
    alarms: Vec<ConsumerFile>,
    id: Identity,
    address: Host,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    tls_port: Option<NonZeroU16>,
    management: Management,
    #[serde(default)]
    peers: Vec<PeerEntry>,
    upstream: Option<AbsolutePath>,
    web: Option<Web>,
    web_proxy: Option<WebProxy>,
    tenant: Option<Label>,
    login: Option<LoginFile>,
    check_in: Option<Interval>,
    #[serde(default)]
    auth: Auth,
    database: Option<DatabaseUrl>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Management {
    address: IpAddr,
    pool: Subnet,
    #[serde(default)]
    subnets: OneOrMore<Subnet>,
    #[serde(default)]
    allow: OneOrMore<Allowed>,
}

/// Another controller, as listed under `peers`. A setting that is left out defaults to this
/// controller's own value.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Peer {
    address: Host,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    tls_port: Option<NonZeroU16>,
    id: Option<Identity>,
    management_address: Option<IpAddr>,
    subnets: Option<OneOrMore<Subnet>>,
}

/// An entry of `peers`, which is written either as a map of settings or as just an address.
struct PeerEntry(Peer);

impl<'de> Deserialize<'de> for PeerEntry {
    fn deserialize<D: de::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Read;
        impl<'de> de::Visitor<'de> for Read {
            type Value = Peer;
            fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.write_str("an address, or keys such as {address: 192.0.2.2}")
            }
            fn visit_str<E: de::Error>(self, address: &str) -> Result<Peer, E> {
                let address = address.parse().map_err(E::custom)?;
                Ok(Peer {
                    address,
                    tls_port: None,
                    id: None,
                    management_address: None,
                    subnets: None,
                })
            }
            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Peer, M::Error> {
                Peer::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }
        input.deserialize_any(Read).map(Self)
    }
}

struct Web(Option<SocketAddr>);

impl FromStr for Web {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.parse(), text.parse()) {
            ("off" | "false", ..) => Ok(Self(None)),
            ("on" | "true", ..) => Ok(Self(Some(WEB))),
            (_, Ok(address), _) => Ok(Self(Some(address))),
            (_, _, Ok(port)) => Ok(Self(Some(SocketAddr::new(WEB.ip(), port)))),
            _ => Err(format!("`{text}` is no address to listen on; write one like {WEB}, or off")),
        }
    }
}

deserialize_from_text!(Web);

impl File {
    fn validate(self) -> Result<ControllerConfig, Mistake> {
        let Management { address, pool: Subnet(pool), subnets, allow } = self.management;
        if self.tunnel.any_port {
            let fix = "this is for a branch's config; remove it";
            return Err(Mistake::new(fix).at("any_port").at("tunnel"));
        }
        if self.web_proxy.is_some() && matches!(self.web, Some(Web(None))) {
            return Err(Mistake::new("`web` is off, so this has no use; remove it").at("web_proxy"));
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "@.-_+".contains(c);
        let fits_a_certificate = self.id.chars().all(is_plain) || self.id.parse::<IpAddr>().is_ok();
        if self.auth == Auth::Certificate && !fits_a_certificate {
            let fix =
                "a certificate cannot bear it; use an e-mail address, a DNS name or an IP address";
            return Err(Mistake::new(fix).at("id"));
        }
        if self.database.is_some() && self.upstream.is_some() {
            return Err(Mistake::new("a hub keeps a store of its own; remove it").at("database"));
        }
        if self.database.is_some() && pool.contains(&address) {
            let fix = "another controller could give it to a branch; use one outside the pool";
            return Err(Mistake::new(fix).at("address").at("management"));
        }
        let own = listed((self.address, self.tls_port), self.id, address, &subnets.0, pool)
            .map_err(|mistake| mistake.at("management"))?;
        for (allowed, index) in allow.0.iter().zip(0..) {
            let host = allowed.address.ip();
            if !own.subnets.iter().any(|subnet| subnet.0.contains(&host)) {
                let fix =
                    format!("no tunnel leads to {host}; add its network to management.subnets");
                return Err(Mistake::new(fix).at(index).at("allow").at("management"));
            }
        }
        if self.peers.len() > MAX_PEERS {
            return Err(Mistake::new(format!("list at most {MAX_PEERS}")).at("peers"));
        }
        let mut peers: Vec<Controller> = Vec::new();
        for (PeerEntry(peer), index) in self.peers.into_iter().zip(0..) {
            let here = |mistake: Mistake| mistake.at(index).at("peers");
            if peer.address == own.address
                || peers.iter().any(|other| other.address == peer.address)
            {
                return Err(here(Mistake::new("this controller is listed already; remove it")));
            }
            let id = peer.id.unwrap_or_else(|| own.id.clone());
            let subnets = peer.subnets.as_ref().unwrap_or(&subnets);
            let intake = peer.management_address.unwrap_or(address);
            peers.push(
                listed(
                    (peer.address, peer.tls_port.or(own.tls_port)),
                    id,
                    intake,
                    &subnets.0,
                    pool,
                )
                .map_err(here)?,
            );
        }
        Ok(ControllerConfig {
            dirs: Dirs::controller().with(self.state_dir, self.run_dir, self.log_dir),
            tunnel: self.tunnel,
            alarms: consumers::validate(self.alarms)?,
            own,
            peers,
            management_address: address,
            pool,
            allowed: allow.0,
            upstream: self.upstream,
            withdraws_all_keys: self.login.as_ref().is_some_and(|login| login.keys.is_empty()),
            login: self.login.map(LoginFile::validate).transpose()?.flatten(),
            check_in: self.check_in,
            auth: self.auth,
            database: self.database,
            web: self.web.map_or(Some(WEB), |web| web.0),
            web_proxy: self.web_proxy,
            tenant: self.tenant.map_or("default".into(), |tenant| tenant.to_string()),
        })
    }
}

fn listed(
    (address, tls_port): (Host, Option<NonZeroU16>),
    id: Identity,
    intake: IpAddr,
    more: &[Subnet],
    pool: IpNet,
) -> Result<Controller, Mistake> {
    let overlaps = |subnet: &Subnet| subnet.0.contains(&pool) || pool.contains(&subnet.0);
    if more.iter().any(overlaps) {
        let fix = "this overlaps the pool, so branches could reach each other; narrow it";
        return Err(Mistake::new(fix).at("subnets"));
    }
    let mut subnets = more.to_vec();
    if !subnets.iter().any(|subnet| subnet.0.contains(&intake)) {
        subnets.insert(0, Subnet(intake.into()));
    }
    if subnets.iter().any(|subnet| subnet.0.addr().is_ipv4() != pool.addr().is_ipv4()) {
        return Err(Mistake::new("the management addresses mix IPv4 and IPv6; use one family"));
    }
    if intake.is_unspecified() || intake.is_loopback() || address == Host::Address(intake) {
        return Err(Mistake::new(
            "the management address is for use inside tunnels; give one of its own",
        ));
    }
    let url = format!("http://{}{INTAKE_PATH}", SocketAddr::new(intake, INTAKE_PORT));
    let alarm_url = Some(url.parse().map_err(Mistake::new)?);
    Ok(Controller { address, port: None, tls_port, id, subnets, alarm_url, remote_psk: None })
}
