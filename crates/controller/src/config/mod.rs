//! The staging controller's config.

pub mod allowed;
pub mod database;
pub mod web;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::Path;

use ipnet::IpNet;
use serde::{Deserialize, de};
use vsup_model::alarm::INTAKE_PORT;
use vsup_model::config::consumers::{Consumer, ConsumerFile, Syslog};
use vsup_model::config::dirs::{AbsolutePath, Dirs};
use vsup_model::config::input::InvalidFile;
use vsup_model::config::yaml::{Mistake, OneOrMore};
use vsup_model::config::{MAX_BYTES, Tunnel, consumers, input, yaml};
use vsup_model::endpoint::{Host, Subnet};
use vsup_model::login::{Keys, Login, LoginFields, Port};
use vsup_model::name::Label;
use vsup_model::offer::LoginRules;
use vsup_model::snapshot::{Controller, Identity};
use vsup_model::text::shell_word;
use vsup_model::time::Interval;
use vsup_policy::alarm_queue::ConsumerKey;

use crate::config::allowed::Allowed;
use crate::config::database::DatabaseUrl;
use crate::config::web::{Operators, SecureUrl, Web, WebProxy, WebTls};

pub const INTAKE_PATH: &str = "/v1/alarms";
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
    pub web_tls: Option<WebTls>,
    pub web_proxy: Option<WebProxy>,
    /// Where operators reach `web`.
    pub url: Option<SecureUrl>,
    pub operators: Option<Operators>,
    pub audit_syslog: Option<Syslog>,
    pub tenant: String,
    /// The settings of the rescue login. Like `check_in`, they are copied into each branch's
    /// snapshot.
    pub login: Option<Login>,
    /// The login's settings other than its keys, if the config has a `login` section.
    pub login_rules: Option<LoginRules>,
    /// True if `login.keys` is an empty list, which tells branches to drop all their login keys. If
    /// the config has no `login.keys` at all, branches keep the keys that they have.
    pub withdraws_all_keys: bool,
    pub check_in: Option<Interval>,
    pub heartbeat: Option<Interval>,
    /// Whether a call from a new network raises `branch-moved`.
    pub report_moves: bool,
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

/// Returns the key under which events are queued for the alarm log of the controller at `address`.
/// Each controller's log has a queue, as an alarm consumer does.
pub fn log_key(address: &str) -> ConsumerKey {
    ConsumerKey(format!("{LOG_PREFIX}{address}"))
}

/// Quotes a branch's name, so that it can be pasted after a `vsup controller` command in a shell.
pub fn as_argument(branch: &str) -> String {
    format!("{}{}", if branch.starts_with('-') { "-- " } else { "" }, shell_word(branch))
}

/// Whether the consumer gets only some branches' alarms. It gets no alarm about many branches at
/// once, so nothing is withheld from it in favour of such an alarm.
pub fn is_scoped(consumer: &ConsumerKey) -> bool {
    !is_log(consumer) && consumer.0.contains(consumers::ONLY_MARK)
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

    pub fn ack_taker_keys(&self) -> Vec<ConsumerKey> {
        let takers = self.alarms.iter().filter(|consumer| consumer.takes_acks);
        takers.map(|consumer| ConsumerKey(consumer.key())).collect()
    }

    /// The keys of the Alertmanager consumers, which keep an alert until they are sent its clear.
    pub fn alertmanager_keys(&self) -> Vec<ConsumerKey> {
        let alertmanagers = self.alarms.iter().filter(|consumer| consumer.needs_resends());
        alertmanagers.map(|consumer| ConsumerKey(consumer.key())).collect()
    }

    /// The addresses that boxes get inside their join tunnels. They are reserved ones, outside the
    /// management pool.
    pub fn join_pool(&self) -> IpNet {
        let candidates: &[&str] = if self.pool.addr().is_ipv4() {
            &["198.19.0.0/16", "100.127.0.0/16"]
        } else {
            &["fd76:7375:706a::/112", "fc00:7375:706a::/112"]
        };
        let is_apart = |join: &IpNet| {
            let overlaps = join.contains(&self.pool.addr()) || self.pool.contains(&join.addr());
            !overlaps && !join.contains(&self.management_address)
        };
        candidates.iter().filter_map(|text| text.parse().ok()).find(is_apart).unwrap_or(self.pool)
    }

    pub fn lets_operators_in(&self) -> bool {
        self.login_rules.is_some_and(|rules| rules.operators)
    }

    /// The fingerprints of the keys that branches are to accept. `None` if they keep their own.
    pub fn login_keys(&self) -> Option<BTreeSet<String>> {
        let keys = self.login.as_ref().map(|login| login.keys.fingerprints()).unwrap_or_default();
        (self.withdraws_all_keys || !keys.is_empty()).then_some(keys)
    }

    /// The command that logs in to a branch from the NOC, if plain `ssh` to its management IP might
    /// not: because another member or a hub may have the tunnel, or operators have no route or key.
    pub fn login_command(&self, branch: &str, is_behind_hub: bool) -> Option<String> {
        let is_needed = is_behind_hub
            || self.database.is_some()
            || self.url.is_some()
            || self.lets_operators_in();
        is_needed.then(|| format!("vsup controller ssh {}", as_argument(branch)))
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
    keys: Option<Keys>,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    port: Port,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    operators: Option<bool>,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    record: bool,
}

impl LoginFile {
    fn rules(&self) -> LoginRules {
        LoginRules {
            port: self.port,
            operators: self.operators.unwrap_or_default(),
            record: self.record,
        }
    }

    /// The login for new snapshots. `None` if it would let nobody in.
    fn login(&self) -> Option<Login> {
        let LoginRules { port, operators, record } = self.rules();
        LoginFields { keys: self.keys.clone().unwrap_or_default(), port, operators, record }
            .try_into()
            .ok()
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
    web_tls: Option<WebTls>,
    web_proxy: Option<WebProxy>,
    url: Option<SecureUrl>,
    operators: Option<Operators>,
    audit_syslog: Option<Syslog>,
    tenant: Option<Label>,
    login: Option<LoginFile>,
    check_in: Option<Interval>,
    heartbeat: Option<Interval>,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    report_moves: bool,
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

impl File {
    fn validate(self) -> Result<ControllerConfig, Mistake> {
        let Management { address, pool: Subnet(pool), subnets, allow } = self.management;
        if self.tunnel.any_port {
            let fix = "this is for a branch's config; remove it";
            return Err(Mistake::new(fix).at("any_port").at("tunnel"));
        }
        let web = self.web.map_or(Some(web::DEFAULT_ADDRESS), |web| web.0);
        let for_web = [
            ("web_proxy", self.web_proxy.is_some()),
            ("web_tls", self.web_tls.is_some()),
            ("operators", self.operators.is_some()),
        ];
        if let Some((key, _)) = for_web.iter().find(|(_, is_set)| *is_set && web.is_none()) {
            return Err(Mistake::new("`web` is off, so this has no use; remove it").at(*key));
        }
        if web.zip(self.tls_port).is_some_and(|(web, taken)| web.port() == taken.get()) {
            let fix = "`tls_port` has this port on every address; give the console another";
            return Err(Mistake::new(fix).at("web"));
        }
        if let Some(operators) = &self.operators {
            let validated = operators.validate(self.url.as_ref(), self.web_proxy.as_ref());
            validated.map_err(|mistake| mistake.at("operators"))?;
        }
        if self
            .login
            .as_ref()
            .is_some_and(|login| login.keys.is_none() && login.operators.is_none())
        {
            return Err(Mistake::new("list `keys`, or set `operators: true`").at("login"));
        }
        vsup_model::config::snapshot_rules::check_heartbeat(self.heartbeat, self.check_in)?;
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
            withdraws_all_keys: self.login.iter().flat_map(|login| &login.keys).any(Keys::is_empty),
            login: self.login.as_ref().and_then(LoginFile::login),
            login_rules: self.login.as_ref().map(LoginFile::rules),
            check_in: self.check_in,
            heartbeat: self.heartbeat,
            report_moves: self.report_moves,
            auth: self.auth,
            database: self.database,
            web,
            web_tls: self.web_tls,
            url: self.url,
            operators: self.operators,
            audit_syslog: self.audit_syslog,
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
