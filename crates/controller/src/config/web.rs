//! The settings of the console and the API: where they listen, and who may use them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use url::Url;
use vsup_model::config::consumers::HeaderName;
use vsup_model::config::dirs::AbsolutePath;
use vsup_model::config::yaml::{Mistake, OneOrMore};
use vsup_model::endpoint::{Host, HttpUrl, Subnet};
use vsup_model::label::{Selector, some_labels};
use vsup_model::name::Label;
use vsup_model::text::deserialize_from_text;
use vsup_model::time::Period;

use crate::operations::{Right, Role};
use crate::store::tokens::Person;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8471);
/// The accounts that the usual reverse proxies run as.
const PROXY_ACCOUNTS: [&str; 6] = ["root", "www-data", "nginx", "apache", "caddy", "haproxy"];

/// The value of `web`: the address to listen on, or `None` for `off`.
pub struct Web(pub Option<SocketAddr>);

/// A URL that may carry secrets. It is `https`, unless its host is this one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecureUrl {
    pub url: HttpUrl,
    /// The URL as it was written. An issuer is compared letter by letter, with its final slash.
    pub written: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebTls {
    pub cert: AbsolutePath,
    pub key: AbsolutePath,
}

/// The proxy in front of the console.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebProxy {
    /// The HTTP header in which the proxy sends the user's name.
    pub user_header: Option<HeaderName>,
    /// The HTTP header in which the proxy sends the user's groups, separated by commas.
    pub groups_header: Option<HeaderName>,
    /// The subnets that the proxy connects from. If empty, the proxy must connect from a loopback
    /// address.
    #[serde(default)]
    pub from: OneOrMore<Subnet>,
    /// The accounts that the proxy may run as, if it is on this host.
    #[serde(default = "proxy_accounts")]
    pub accounts: OneOrMore<String>,
    /// The host names under which the console is opened.
    #[serde(default)]
    pub hosts: OneOrMore<Host>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operators {
    pub oidc: Option<Oidc>,
    pub roles: Vec<RoleRule>,
    /// How long a sign-in lasts.
    #[serde(default = "one_shift")]
    pub session: Period,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    pub issuer: SecureUrl,
    pub client_id: Label,
    /// Absent for a public client, which PKCE alone protects.
    pub client_secret_file: Option<AbsolutePath>,
    #[serde(default = "groups")]
    pub groups_claim: String,
    /// The claim that names the user.
    #[serde(default = "email")]
    pub user_claim: String,
    /// The scopes to ask for beside `openid`. By default, those of `email`, `profile` and the
    /// groups claim that the provider offers.
    pub scopes: Option<OneOrMore<String>>,
    pub ca: Option<AbsolutePath>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RoleRuleFile")]
pub struct RoleRule {
    holder: Holder,
    right: Right,
}

#[derive(Clone, Debug)]
enum Holder {
    Group(Label),
    User(Label),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RoleRuleFile {
    group: Option<Label>,
    user: Option<Label>,
    role: Role,
    #[serde(default, deserialize_with = "some_labels")]
    labels: Selector,
}

impl Operators {
    /// The rights of every rule that names `person`. Without one, the person may do nothing.
    pub fn rights_of(&self, person: &Person) -> Vec<Right> {
        let applies = |rule: &&RoleRule| match &rule.holder {
            Holder::Group(group) => person.groups.iter().any(|own| **own == **group),
            Holder::User(user) => user.eq_ignore_ascii_case(&person.user),
        };
        self.roles.iter().filter(applies).map(|rule| rule.right.clone()).collect()
    }

    pub fn validate(
        &self,
        url: Option<&SecureUrl>,
        proxy: Option<&WebProxy>,
    ) -> Result<(), Mistake> {
        if self.oidc.is_some() && url.is_none() {
            let fix =
                "the provider sends people back to `url`; set `url` to where they reach `web`";
            return Err(Mistake::new(fix).at("oidc"));
        }
        let has_groups = self.oidc.is_some() || proxy.is_some_and(|it| it.groups_header.is_some());
        let has_users = self.oidc.is_some() || proxy.is_some_and(|it| it.user_header.is_some());
        for (rule, index) in self.roles.iter().zip(0..) {
            let fix = match rule.holder {
                _ if !has_users => "nobody can sign in; set `oidc`, or `web_proxy.user_header`",
                Holder::Group(_) if !has_groups => {
                    "nobody has a group; set `oidc`, or `web_proxy.groups_header`"
                }
                Holder::Group(_) | Holder::User(_) => continue,
            };
            return Err(Mistake::new(fix).at(index).at("roles"));
        }
        Ok(())
    }
}

impl TryFrom<RoleRuleFile> for RoleRule {
    type Error = &'static str;
    fn try_from(
        RoleRuleFile { group, user, role, labels }: RoleRuleFile,
    ) -> Result<Self, Self::Error> {
        let holder = match (group, user) {
            (Some(group), None) => Holder::Group(group),
            (None, Some(user)) => Holder::User(user),
            _ => return Err("give exactly one of group and user"),
        };
        Ok(Self { holder, right: Right { role, labels } })
    }
}

impl std::fmt::Display for RoleRule {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.holder {
            Holder::Group(group) => write!(out, "group {group} as {}", self.right),
            Holder::User(user) => write!(out, "{user} as {}", self.right),
        }
    }
}

impl SecureUrl {
    pub fn parsed(&self) -> &Url {
        self.url.reveal()
    }

    pub fn is_https(&self) -> bool {
        self.parsed().scheme() == "https"
    }

    /// The URL of `page` beneath this one.
    pub fn join(&self, page: &str) -> String {
        format!("{}/{page}", self.parsed().as_str().trim_end_matches('/'))
    }
}

impl FromStr for SecureUrl {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let url: HttpUrl =
            text.parse().map_err(|_| "write a URL such as https://noc.example.net")?;
        let parsed = url.reveal();
        let is_loopback = parsed.domain() == Some("localhost")
            || url.address().is_some_and(|address| address.is_loopback());
        if parsed.scheme() == "http" && !is_loopback {
            return Err("plain http would show tokens and keys to the network; use https".into());
        }
        if parsed.query().or(parsed.fragment()).is_some() || parsed.authority().contains('@') {
            return Err("leave the user name, the query and the fragment out of the URL".into());
        }
        Ok(Self { url, written: text.to_owned() })
    }
}

deserialize_from_text!(SecureUrl);

impl FromStr for Web {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.parse(), text.parse()) {
            ("off" | "false", ..) => Ok(Self(None)),
            ("on" | "true", ..) => Ok(Self(Some(DEFAULT_ADDRESS))),
            (_, Ok(address), _) => Ok(Self(Some(address))),
            (_, _, Ok(port)) => Ok(Self(Some(SocketAddr::new(DEFAULT_ADDRESS.ip(), port)))),
            _ => Err(format!(
                "`{text}` is no address to listen on; write one like {DEFAULT_ADDRESS}, or off"
            )),
        }
    }
}

deserialize_from_text!(Web);

fn proxy_accounts() -> OneOrMore<String> {
    OneOrMore(PROXY_ACCOUNTS.map(String::from).into())
}

fn one_shift() -> Period {
    Period(Duration::from_secs(12 * 3600))
}

fn groups() -> String {
    "groups".into()
}

fn email() -> String {
    "email".into()
}
