//! The config's `alarms` list, which names the consumers that alarms are sent to. A branch and a
//! controller use the same format.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::Deserialize;

use super::dirs::AbsolutePath;
use super::yaml::{Entries, Mistake, OneOrMore};
use crate::alarm::AlarmEvent;
use crate::endpoint::{HostPort, HttpUrl};
use crate::label::{LabelName, Selector, folded};
use crate::snapshot::Psk;
use crate::text::{Secret, checked_text, deserialize_from_text, fingerprint};

const MAX_CONSUMERS: usize = 16;
/// The word that marks the key of a consumer which gets only some branches' alarms.
pub const ONLY_MARK: &str = "-only-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer {
    /// The consumer's name in the status and in logs. The full URL is not used, since it may hold a
    /// secret.
    pub label: String,
    pub target: Target,
    pub labels: Vec<(LabelName, String)>,
    /// The branches whose alarms this consumer gets.
    pub only: Selector,
    /// Whether the consumer is told when an operator acknowledges an alarm.
    pub takes_acks: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Webhook {
        http: Http,
        signing_key: Option<Psk>,
    },
    /// One member of an Alertmanager cluster. vsup sends every alert to each member.
    Alertmanager(Http),
    Syslog(Syslog),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Http {
    pub url: HttpUrl,
    pub headers: Vec<(HeaderName, Secret)>,
    pub ca: Option<AbsolutePath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Syslog {
    Udp(HostPort),
    Tcp(HostPort),
    Local(AbsolutePath),
}

impl Consumer {
    /// The key under which this consumer's queue of events is stored. It is made from the
    /// consumer's kind, address and `only`, so reordering the `alarms` list does not change it.
    pub fn key(&self) -> String {
        let (kind, place) = match &self.target {
            Target::Webhook { http, .. } => ("webhook", http.url.reveal().to_string()),
            Target::Alertmanager(http) => ("alertmanager", http.url.reveal().to_string()),
            Target::Syslog(Syslog::Udp(server)) => ("udp", server.to_string()),
            Target::Syslog(Syslog::Tcp(server)) => ("tcp", server.to_string()),
            Target::Syslog(Syslog::Local(path)) => ("local", path.display().to_string()),
        };
        let key = format!("{kind}-{:016x}", fingerprint(place));
        if self.only.selects_all() {
            return key;
        }
        format!("{key}{ONLY_MARK}{:016x}", fingerprint(folded(&self.only.to_string())))
    }

    pub fn wants(&self, event: &AlarmEvent) -> bool {
        self.only.selects_all() || (self.only.selects(&event.labels) && !event.is_about_many())
    }

    /// Whether active alarms must be sent repeatedly. Alertmanager needs that, because it keeps
    /// alerts only in memory.
    pub fn needs_resends(&self) -> bool {
        matches!(self.target, Target::Alertmanager(_))
    }
}

impl FromStr for Syslog {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some(("udp", server)) => HostPort::parse_with_default(server, 514).map(Self::Udp),
            Some(("tcp", server)) => HostPort::parse_with_default(server, 601).map(Self::Tcp),
            Some(("unix", path)) => path.parse().map(Self::Local),
            None if text == "local" => "/dev/log".parse().map(Self::Local),
            None if text.starts_with('/') => text.parse().map(Self::Local),
            _ => Err("write udp://HOST:PORT, tcp://HOST:PORT, unix:///PATH or local".into()),
        }
    }
}

impl std::fmt::Display for Syslog {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Udp(server) => write!(out, "udp://{server}"),
            Self::Tcp(server) => write!(out, "tcp://{server}"),
            Self::Local(path) => write!(out, "unix://{}", path.display()),
        }
    }
}

deserialize_from_text!(Syslog);

checked_text!(HeaderName, |text| {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Ok(());
    }
    Err("a header's name is invalid; write each as `Name: value`".into())
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConsumerFile {
    webhook: Option<HttpUrl>,
    alertmanager: Option<OneOrMore<HttpUrl>>,
    syslog: Option<Syslog>,
    secret: Option<Secret>,
    #[serde(default)]
    headers: Entries<HeaderName, Secret>,
    ca: Option<AbsolutePath>,
    #[serde(default)]
    labels: Entries<LabelName, String>,
    #[serde(default, deserialize_with = "crate::label::some_labels")]
    only: Selector,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    acks: bool,
}

pub fn validate_for_branch(files: Vec<ConsumerFile>) -> Result<Vec<Consumer>, Mistake> {
    if let Some(index) = files.iter().position(|file| !file.only.selects_all()) {
        let fix = "only a controller knows a branch's labels; remove it";
        return Err(Mistake::new(fix).at("only").at(index).at("alarms"));
    }
    if let Some(index) = files.iter().position(|file| file.acks) {
        let fix = "only a controller knows of acknowledgements; remove it";
        return Err(Mistake::new(fix).at("acks").at(index).at("alarms"));
    }
    validate(files)
}

pub fn validate(files: Vec<ConsumerFile>) -> Result<Vec<Consumer>, Mistake> {
    let mut consumers: Vec<Consumer> = Vec::new();
    for (file, index) in files.into_iter().zip(0..) {
        for mut consumer in
            file.validate(index + 1).map_err(|mistake| mistake.at(index).at("alarms"))?
        {
            if consumers.len() == MAX_CONSUMERS {
                return Err(Mistake::new(format!("list at most {MAX_CONSUMERS}")).at("alarms"));
            }
            if consumers.iter().any(|other| other.key() == consumer.key()) {
                return Err(Mistake::new("this is listed twice; keep one").at(index).at("alarms"));
            }
            // Make the label unique, because it names a metric series. Two Alertmanagers whose URLs
            // differ only in the path would otherwise share a label.
            if consumers.iter().any(|other| other.label == consumer.label) {
                consumer.label += &format!(" (consumer {})", consumers.len() + 1);
            }
            consumers.push(consumer);
        }
    }
    Ok(consumers)
}

impl ConsumerFile {
    fn validate(self, number: usize) -> Result<Vec<Consumer>, Mistake> {
        let unused = |key: &str| Mistake::new("this consumer has no use for it; remove it").at(key);
        if self.headers.0.iter().any(|(_, value)| value.reveal().contains(char::is_control)) {
            return Err(Mistake::new("a value holds a control character; remove it").at("headers"));
        }
        let http = |url: &HttpUrl| match &self.ca {
            Some(_) if url.reveal().scheme() != "https" => {
                Err(Mistake::new("a ca needs an https URL; change the URL").at("ca"))
            }
            ca => Ok(Http { url: url.clone(), headers: self.headers.0.clone(), ca: ca.clone() }),
        };
        let consumer = |label, target| Consumer {
            label,
            target,
            labels: self.labels.0.clone(),
            only: self.only.clone(),
            takes_acks: self.acks,
        };
        match (&self.webhook, &self.alertmanager, &self.syslog) {
            (Some(url), None, None) => {
                let signing_key = self.secret.as_ref().map(signing_key).transpose();
                let signing_key =
                    signing_key.map_err(|problem| Mistake::new(problem).at("secret"))?;
                let target = Target::Webhook { http: http(url)?, signing_key };
                Ok(vec![consumer(format!("webhook (alarms entry {number})"), target)])
            }
            (None, Some(_), None) | (None, None, Some(_)) if self.secret.is_some() => {
                Err(unused("secret"))
            }
            (None, Some(OneOrMore(members)), None) if !members.is_empty() => {
                let member = |url: &HttpUrl| {
                    let label =
                        format!("alertmanager {}", url.reveal().origin().ascii_serialization());
                    Ok(consumer(label, Target::Alertmanager(http(url)?)))
                };
                members.iter().map(member).collect()
            }
            (None, None, Some(_)) if self.ca.is_some() => Err(unused("ca")),
            (None, None, Some(_)) if !self.headers.0.is_empty() => Err(unused("headers")),
            (None, None, Some(syslog)) => Ok(vec![consumer(
                format!("syslog (alarms entry {number})"),
                Target::Syslog(syslog.clone()),
            )]),
            _ => Err(Mistake::new("give exactly one of webhook, alertmanager and syslog")),
        }
    }
}

/// Turns a webhook's `secret` into the key that signs its requests. A secret that starts with
/// `whsec_` is decoded from Base64, as in the Standard Webhooks format. Any other text is the key
/// itself.
fn signing_key(secret: &Secret) -> Result<Psk, &'static str> {
    Psk::new(match secret.reveal().strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD_NO_PAD
            .decode(encoded.trim_end_matches('='))
            .map_err(|_| "write Base64 after whsec_")?,
        None => secret.reveal().into(),
    })
}
