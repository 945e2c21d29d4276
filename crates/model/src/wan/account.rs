//! The user and password that a PPPoE provider or a proxy asks for. No error here repeats its
//! input, which may be a password.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::endpoint::HostPort;
use crate::text::{MASK, Secret, deserialize_from_text};

/// PAP sends each length in one byte.
const MAX_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "AccountFields")]
pub struct Account {
    pub user: String,
    pub password: Secret,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AccountFields {
    user: Secret,
    password: Secret,
}

impl Account {
    pub fn new(user: &str, password: &str) -> Result<Self, String> {
        for (part, text) in [("user", user), ("password", password)] {
            let problem = match text.len() {
                0 => "is empty; fill it in",
                _ if text.contains(char::is_control) => "holds a line break or a control character",
                1..=MAX_BYTES => continue,
                _ => "is longer than 255 bytes",
            };
            return Err(format!("the {part} {problem}"));
        }
        Ok(Self { user: user.into(), password: Secret::new(password.into()) })
    }

    pub fn is_masked(&self) -> bool {
        self.password.reveal() == MASK
    }

    /// `user:password`, as HTTP's Basic scheme has it.
    pub fn reveal(&self) -> String {
        format!("{}:{}", self.user, self.password.reveal())
    }
}

impl TryFrom<AccountFields> for Account {
    type Error = String;
    fn try_from(fields: AccountFields) -> Result<Self, String> {
        Self::new(fields.user.reveal(), fields.password.reveal())
    }
}

/// An HTTP proxy, written as `host:port` or `user:password@host:port`. It displays without its
/// account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub address: HostPort,
    pub account: Option<Account>,
}

impl FromStr for Proxy {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "write it like proxy.example.net:3128, or user:password@ before that";
        let url = text.strip_prefix("http://");
        let text = url.map_or(text, |url| url.trim_end_matches('/'));
        if text.starts_with("https://") || text.starts_with("socks") && text.contains("://") {
            return Err(format!("vsup speaks only plain HTTP to a proxy; {FORM}"));
        }
        let (account, address) = text.rsplit_once('@').map_or((None, text), |(a, b)| (Some(a), b));
        let address =
            address.parse().map_err(|_| format!("it lacks a valid host or port; {FORM}"))?;
        let Some(account) = account else { return Ok(Self { address, account: None }) };
        let (user, password) =
            account.split_once(':').ok_or_else(|| format!("it has no password; {FORM}"))?;
        // Only a URL has escapes.
        let decoded = |part| percent_decode_str(part).decode_utf8_lossy();
        let account = match url {
            Some(_) => Account::new(&decoded(user), &decoded(password))?,
            None => Account::new(user, password)?,
        };
        if account.user.contains(':') {
            return Err("a proxy's user cannot hold a colon".into());
        }
        Ok(Self { address, account: Some(account) })
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(out)
    }
}

impl Serialize for Proxy {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.account {
            Some(account) => out.collect_str(&format_args!("{}@{self}", account.reveal())),
            None => out.collect_str(self),
        }
    }
}

deserialize_from_text!(Proxy);

#[test]
fn a_proxys_password_is_read_as_written_and_never_shown() {
    for (text, account) in [
        ("proxy.example.net:3128", None),
        ("http://proxy.example.net:3128/", None),
        (r"CORP\ann:p@ss:%41@proxy.example.net:3128", Some(r"CORP\ann:p@ss:%41")),
        ("http://ann:p%40ss@proxy.example.net:3128", Some("ann:p@ss")),
    ] {
        let proxy: Proxy = text.parse().unwrap();
        assert_eq!(proxy.account.as_ref().map(Account::reveal).as_deref(), account);
        assert_eq!(proxy.to_string(), "proxy.example.net:3128");
        assert!(!format!("{proxy:?}").contains("p@ss"));
        let stored = serde_json::to_string(&proxy).unwrap();
        assert_eq!(serde_json::from_str::<Proxy>(&stored).unwrap(), proxy);
    }
    for text in ["ann:hunter2", "hunter2@proxy:1", "ann:hunter2@proxy", "https://a:hunter2@proxy:1"]
    {
        assert!(!text.parse::<Proxy>().unwrap_err().contains("hunter2"));
    }
}
