//! Tracks the open rescue logins, so that vsup can end those whose key is no longer allowed. A
//! login keeps running after vsup and the process that accepted it have exited, so the list is kept
//! in `RUN_DIR`.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use vsup_host::process::Identity;
use vsup_host::store::sealed::{Format, Sealed};

const FORMAT: Format = Format { kind: "logins", version: 1 };

pub struct OpenLogins {
    file: Sealed,
    logins: Vec<OpenLogin>,
}

#[derive(Serialize, Deserialize)]
pub struct OpenLogin {
    pub sshd: Identity,
    /// The fingerprint of the login's key. `None` for an operator whom a controller let in.
    pub fingerprint: Option<String>,
}

impl OpenLogins {
    pub fn read(run_dir: &Path) -> Self {
        let file = Sealed::for_this_boot(FORMAT, &run_dir.join("logins"));
        let logins = file.read().ok().flatten().unwrap_or_default();
        Self { file, logins }
    }

    /// Adds a login, and forgets the logins that have ended.
    pub fn add(&mut self, login: OpenLogin) {
        self.logins.retain(|open| open.sshd.is_alive());
        self.logins.push(login);
        self.save();
    }

    pub fn contains(&self, sshd: &Identity) -> bool {
        self.logins.iter().any(|open| open.sshd == *sshd)
    }

    pub fn any_is_open(&self) -> bool {
        self.logins.iter().any(|open| open.sshd.is_alive())
    }

    pub fn end_all(&mut self) {
        self.end(|_| true);
    }

    /// Ends each open login whose key's fingerprint is not in `allowed`. Returns the fingerprint of
    /// each login that it ended. An operator's login has no key, and its controller ends it.
    pub fn end_except(&mut self, allowed: &BTreeSet<String>) -> Vec<String> {
        self.end(|open| open.fingerprint.as_ref().is_some_and(|key| !allowed.contains(key)))
    }

    fn end(&mut self, is_withdrawn: impl FnMut(&mut OpenLogin) -> bool) -> Vec<String> {
        let withdrawn: Vec<_> = self.logins.extract_if(.., is_withdrawn).collect();
        if withdrawn.is_empty() {
            return Vec::new();
        }
        let mut ended = Vec::new();
        for login in withdrawn {
            if login.sshd.kill_group() {
                ended.extend(login.fingerprint);
            }
        }
        self.save();
        ended
    }

    fn save(&self) {
        let saved =
            if self.logins.is_empty() { self.file.remove() } else { self.file.write(&self.logins) };
        if let Err(error) = saved {
            tracing::warn!("the next vsup will not know of the open logins: {error:#}");
        }
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Vec<OpenLogin>);
}
