//! The *boot key*: the credential that a box puts in its initramfs.
//!
//! An initramfs is not encrypted, so it must not hold the branch's own key. The boot key opens a
//! tunnel with the branch's address, and the intake then takes only the maintenance alarm and the
//! reports of logins. A rotation leaves the boot key alone. It ends with a revocation or a replacement,
//! and at a check-in that does not ask for it.

use anyhow::{Context, Result};
use ring::hmac;
use vsup_model::check_in::CheckIn;
use vsup_model::fallback::BootCredential;
use vsup_model::snapshot::Identity;
use vsup_model::text::fingerprint;

use super::{Branch, Common, Enrolment, NamedKey, domain_of, keys};
use crate::config::ControllerConfig;

impl Branch {
    /// Like [`Self::current_and_next_credentials`], followed by the boot key.
    pub fn all_credentials(&self) -> impl Iterator<Item = Self> + use<> {
        self.current_and_next_credentials().chain(self.with_boot_key())
    }

    pub fn all_identities(&self) -> impl Iterator<Item = &Identity> {
        self.identities().chain(self.boot_identity())
    }

    pub fn boot_identity(&self) -> Option<&Identity> {
        self.boot.as_ref().map(|boot| &boot.identity)
    }

    /// Whether the branch should have a boot key after `check_in`, if that is a change.
    pub fn boot_key_change(&self, check_in: &CheckIn) -> Option<bool> {
        let is_wanted = check_in.boot.is_some() && !self.hub;
        (is_wanted != self.boot.is_some() && !check_in.is_trial).then_some(is_wanted)
    }

    /// The credential to send in answer to `check_in`, unless the box has it or does not want it.
    pub fn boot_credential_for(
        &self,
        common: &Common,
        check_in: &CheckIn,
    ) -> Option<BootCredential> {
        let request = check_in.boot.as_ref().filter(|_| !check_in.is_trial)?;
        let boot = self.with_boot_key()?;
        if request.held.as_ref() == Some(&boot.identity) {
            return None;
        }
        // Nothing renews the certificate in an old initramfs, so it never expires.
        let credential = boot.credential(common, None).ok()?;
        Some(BootCredential { id: boot.identity, credential })
    }

    fn with_boot_key(&self) -> Option<Self> {
        let NamedKey { identity, key } = self.boot.clone()?;
        Some(Self { identity, key, next: None, boot: None, ..self.clone() })
    }
}

impl Enrolment {
    /// Gives the branch a boot key or ends it, unless its key has changed since `known`. The boot key
    /// follows from that key, so controllers that share no database come to the same.
    pub fn set_boot_key(
        &mut self,
        config: &ControllerConfig,
        known: &Branch,
        is_wanted: bool,
    ) -> Result<()> {
        let branch =
            self.branches.get_mut(&known.name.to_lowercase()).context("it is not enrolled")?;
        if branch.boot.is_some() == is_wanted || branch.key != known.key {
            return Ok(());
        }
        if !is_wanted {
            branch.boot = None;
            return Ok(());
        }
        let secret = branch.credential(&self.common, None)?.secret();
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &secret), b"vsup boot key");
        let key = keys::of_bytes(branch.auth(), derived.as_ref())?;
        let tag = fingerprint(key.reveal());
        let identity = format!("{}+{tag:016x}+boot@{}", branch.id, domain_of(&config.own.id));
        branch.boot =
            Some(NamedKey { identity: identity.parse().map_err(anyhow::Error::msg)?, key });
        Ok(())
    }
}
