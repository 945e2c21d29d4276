//! `vsup controller signin` and `signout`, and the file that keeps the session between commands.
//!
//! The command makes the session's token itself, and puts only the token's hash in the link that it
//! prints. The person opens the link in any browser, signs in there and confirms. So the host needs
//! no browser, and the identity provider needs nothing but the code flow.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_host::store::sealed::Format;
use vsup_host::store::{atomic, if_present};
use vsup_model::text::printable;

use super::remote::Remote;
use crate::config::web::SecureUrl;
use crate::operations::sign_ins::{Identity, SignOut, WhoAmI};
use crate::operations::{Error, ErrorKind, tokens};
use crate::store::tokens::hash;
use crate::web::sign_in::confirmation_code;

const FORMAT: Format = Format { kind: "sign-in", version: 1 };
const PATIENCE: Duration = Duration::from_secs(600);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub url: String,
    pub token: String,
    /// The value of `VSUP_CA` at the sign-in.
    pub ca: Option<PathBuf>,
}

impl Saved {
    pub fn read() -> Result<Option<Self>> {
        let Some(path) = path() else { return Ok(None) };
        // A home that cannot be read, as another user's behind sudo, holds no session of this one.
        let Ok(Some(bytes)) = if_present(std::fs::read(&path)) else { return Ok(None) };
        let advice = || format!("cannot read {}; run `vsup controller signout`", path.display());
        FORMAT.open(&bytes).map(Some).with_context(advice)
    }
}

pub fn sign_in(session: &Session, url: &str) -> Result<()> {
    let url: SecureUrl = url.parse().map_err(Misuse)?;
    let path = path().context("HOME is not set, so there is nowhere to keep the session")?;
    atomic::make_dir(path.parent().unwrap_or(&path), 0o700, Durability::PowerCut)?;
    let ca = std::env::var_os("VSUP_CA").map(std::path::absolute).transpose()?;
    let saved = Saved { url: url.written.clone(), token: tokens::new_secret()?, ca };
    let remote = Remote::of(&saved)?;
    let mut identity = ask(&remote)?;

    let request = hash(&saved.token);
    out::problem(&format!(
        "Open this link in a browser, on any machine:\n\n  {}\n",
        remote.page(&format!("confirm?request={request}"))
    ));
    out::problem(&format!("Sign in there, and type the code {}", confirmation_code(&request)));
    let deadline = Instant::now() + PATIENCE;
    let identity = loop {
        if let Some(identity) = identity {
            break identity;
        }
        ensure!(Instant::now() < deadline, "nobody has confirmed the sign-in in 10 minutes");
        std::thread::sleep(ASK_AGAIN_AFTER);
        // The controller has answered once, so wait through a reload or a lost connection.
        identity = ask(&remote).unwrap_or_default();
    };
    let earlier = Saved::read().ok().flatten();
    atomic::replace(&path, &FORMAT.seal(&saved)?, PRIVATE, Durability::PowerCut)?;
    if let Some(Err(error)) = earlier.as_ref().map(end) {
        out::warnings(&[format!("the earlier session lasts until it expires: {error:#}")]);
    }
    if std::env::var_os("VSUP_TOKEN").is_some() {
        out::warnings(&["VSUP_TOKEN is set, and is used in place of this sign-in".into()]);
    }
    session.report(&identity, |identity| format!("Signed in as {}", describe(identity)))
}

pub fn sign_out(session: &Session) -> Result<()> {
    let Some(path) = path().filter(|path| path.exists()) else { bail!("you are not signed in") };
    let ended = Saved::read().and_then(|saved| saved.as_ref().map_or(Ok(()), end));
    atomic::remove_if_present(&path)
        .with_context(|| format!("cannot remove {}", path.display()))?;
    ended.context(
        "this host has forgotten the session, but it lasts until it expires or an admin ends it",
    )?;
    session.report(&serde_json::json!({ "signed_out": 1 }), |_| "Signed out".into())
}

pub fn describe(Identity { who, roles, expires_at }: &Identity) -> String {
    let roles: Vec<_> = roles.iter().map(ToString::to_string).collect();
    let until = expires_at.map(|time| format!(", until {}", time.plain())).unwrap_or_default();
    printable(&format!("{who} ({}){until}", roles.join("; "))).into_owned()
}

/// Asks whose the token is. Returns `None` while the controller does not know it.
fn ask(remote: &Remote) -> Result<Option<Identity>> {
    match remote.call(&WhoAmI {}) {
        Err(error) if is_unauthenticated(&error) => Ok(None),
        outcome => Ok(Some(outcome?.output)),
    }
}

fn end(saved: &Saved) -> Result<()> {
    match Remote::of(saved)?.call(&SignOut {}) {
        Err(error) if is_unauthenticated(&error) => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn is_unauthenticated(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::Unauthenticated)
}

fn path() -> Option<PathBuf> {
    let directory =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let config =
        directory("XDG_CONFIG_HOME").or_else(|| Some(directory("HOME")?.join(".config")))?;
    Some(config.join("vsup/session"))
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Saved);
}
