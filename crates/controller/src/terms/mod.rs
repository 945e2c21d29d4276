//! Keeps a changed config from cutting enrolled branches off, unless an operator has accepted the
//! change.
//!
//! The "terms" are the controller settings that branches were given in their snapshots, such as its
//! id and address. A file in `state_dir` records them, and a note beside the config records where
//! `state_dir` is. If a changed config is refused, a starting controller and each command use the
//! recorded values instead.

use std::collections::HashSet;
use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_host::logging::warnings::Warnings;
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PUBLIC};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys::clock;
use vsup_model::config::dirs::Dirs;
use vsup_model::endpoint::{Host, Subnet};
use vsup_model::text::fingerprint;

use super::enrolment::{Branch, Enrolment};
use super::policy::terms::{Change, Terms, TermsRecord, counted};
use crate::config::ControllerConfig;
use crate::policy::terms::Records;
use crate::store::sql::Tx;
use crate::store::{Store, enrolment, ledgers};

const FORMAT: Format = Format { kind: "terms", version: 1 };

/// The result of checking whether a config would cut off enrolled branches, with the config to use
/// as a result.
pub struct Verdict {
    path: PathBuf,
    written: ControllerConfig,
    /// The config to use: the one in the file, with the earlier values in place of any refused
    /// changes.
    pub in_force: ControllerConfig,
    /// One message for each changed config key that would keep enrolled branches from connecting.
    pub cut_offs: Vec<String>,
    pub warnings: Vec<String>,
    /// The record of the settings that the branches were given, from the `state_dir` in use. `None`
    /// if it could not be read.
    record: Option<TermsRecord>,
}

impl Verdict {
    /// Checks whether `config` would cut off enrolled branches. This blocks, since it reads the
    /// store and may query the database.
    pub fn on(path: &Path, config: &ControllerConfig) -> Result<Self> {
        let mut verdict = Self::unjudged(path, config);
        verdict.judge_state_dir()?;
        verdict.judge_terms()?;
        Ok(verdict)
    }

    /// Checks the config as `on` does, but never fails: if the store cannot be read, the config is
    /// used as written, with a warning.
    pub fn if_readable(path: &Path, config: &ControllerConfig) -> Self {
        Self::on(path, config).unwrap_or_else(|error| Self {
            warnings: vec![format!("cannot tell whether the config cuts branches off: {error:#}")],
            ..Self::unjudged(path, config)
        })
    }

    fn unjudged(path: &Path, config: &ControllerConfig) -> Self {
        Self {
            path: path.to_owned(),
            written: config.clone(),
            in_force: config.clone(),
            cut_offs: Vec::new(),
            warnings: Vec::new(),
            record: None,
        }
    }

    pub fn refusal(&self) -> Option<String> {
        if self.cut_offs.is_empty() || self.is_accepted() {
            return None;
        }
        Some(format!(
            "changing {}; put the old value back, or run `vsup controller accept-config` if that is meant",
            self.cut_offs.join(", and changing ")
        ))
    }

    /// Words the refusal of a changed config as a warning. A starting controller or a command shows
    /// the warning, and goes on with the earlier values.
    pub fn refusal_as_warning(&self) -> Option<String> {
        Some(format!("a change of the config is refused: {}", self.refusal()?))
    }

    /// Records the settings with which a command has just handed out snapshots. Records nothing if
    /// the config cuts branches off: even an accepted change is recorded only when a controller
    /// starts with it.
    pub fn remember_given(&self) -> Result<()> {
        if self.cut_offs.is_empty() { self.remember_served() } else { Ok(()) }
    }

    /// Called when a controller starts. Reports any refused or accepted config changes, and records
    /// the settings that the branches are given from now on.
    pub fn take_on(&self, warnings: &Warnings) {
        let refusal = self.refusal_as_warning();
        for change in self.cut_offs.iter().filter(|_| refusal.is_none()) {
            tracing::warn!("as accepted, changing {change}");
        }
        warnings.set("config", refusal);
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
        if let Err(error) = self.remember_served() {
            tracing::warn!("cannot record what the branches are given: {error:#}");
        }
    }

    /// Records the config in use as the settings that the branches are given, which later configs
    /// are checked against. Does nothing if the config was refused.
    fn remember_served(&self) -> Result<()> {
        if self.refusal().is_some() {
            return Ok(());
        }
        let Some(TermsRecord { given, former, .. }) = &self.record else { return Ok(()) };
        let mut served = new_record(&self.in_force);
        // If the address is unchanged and was once this host's own, keep it marked as local. At
        // boot, the controller may start before the address is assigned to the host.
        served.given.is_address_local |=
            given.is_address_local && given.own.address == served.given.own.address;
        served.former = if self.is_accepted() {
            Some((given.own.clone(), clock::wall()))
        } else if given.own == served.given.own {
            former.clone()
        } else {
            None
        };
        if file(&self.in_force).read().ok().flatten().as_ref() != Some(&served) {
            file(&self.in_force).write(&served)?;
        }
        // Ignore a failure to note `state_dir` beside the config. That happens on a read-only /etc,
        // where the config cannot change either, so the note is not needed.
        let _ = self.note_state_dir();
        Ok(())
    }

    /// Records that the operator accepts the changed config, so that the next reload or start uses
    /// it as written.
    pub fn accept(&self) -> Result<()> {
        if self.in_force.dirs != self.written.dirs {
            self.note_state_dir().context("cannot note the new `state_dir` beside the config")?;
        }
        let Some(mut record) = Self::on(&self.path, &self.written)?.record else { return Ok(()) };
        record.accepted = Some(self.written.own.clone());
        file(&self.written).write(&record)
    }

    fn is_accepted(&self) -> bool {
        let accepted = self.record.as_ref().and_then(|record| record.accepted.as_ref());
        accepted == Some(&self.written.own) && self.in_force.dirs == self.written.dirs
    }

    fn judge_state_dir(&mut self) -> Result<()> {
        let new_dir = &self.written.dirs.state;
        let noted = Dirs::last_used(&self.path).map(|dirs| dirs.state);
        let Some(old_dir) = noted.filter(|old_dir| old_dir != new_dir) else { return Ok(()) };
        let mut former = self.written.clone();
        former.dirs.state = old_dir;
        // If the store in the old `state_dir` cannot be read, it serves no branch, so allow the
        // move to the new directory.
        let Ok(old_enrolment) = local_enrolment(&former) else { return Ok(()) };
        let count = count_unknown(&old_enrolment, &at_start(&self.written, enrolment::whole)?);
        if count > 0 {
            self.cut_offs.push(format!(
                "`state_dir` from {} to {} cuts off {}",
                former.dirs.state.display(),
                new_dir.display(),
                counted(count)
            ));
            self.in_force = former;
        }
        Ok(())
    }

    fn judge_terms(&mut self) -> Result<()> {
        let config = &self.in_force;
        let record = match file(config).read()? {
            Some(record) => record,
            None => first_record(config)?,
        };
        if record.given.own != config.own {
            let has_given_address = is_local(&record.given.own.address);
            let change = Change { record: &record, config, has_given_address };
            let (enrolment, records) = Store::new(config.clone().into())?.peek(with_records)?;
            let findings = change.findings(&enrolment, &records);
            self.cut_offs.extend(findings.cut_offs);
            self.warnings.extend(findings.warnings);
        }
        let refused = record.given.imposed_on(config);
        self.record = Some(record);
        if self.refusal().is_some() {
            self.in_force = refused;
        }
        Ok(())
    }

    fn note_state_dir(&self) -> Result<()> {
        let dirs = &self.written.dirs;
        let is_file = self.path.is_file() && !self.path.starts_with("/dev");
        if !is_file || Dirs::last_used(&self.path).as_ref() == Some(dirs) {
            return Ok(());
        }
        atomic::replace(
            &Dirs::note_path(&self.path),
            &dirs.as_note()?,
            PUBLIC,
            Durability::PowerCut,
        )
    }
}

/// How many branches of `known` are neither enrolled nor revoked in `other`.
pub fn count_unknown(known: &Enrolment, other: &Enrolment) -> usize {
    let key_of = |caller: Branch| fingerprint(caller.key.reveal());
    let keys: HashSet<_> =
        other.branches().flat_map(Branch::current_and_next_credentials).map(key_of).collect();
    let is_unknown = |branch: &&Branch| {
        branch
            .current_and_next_credentials()
            .map(key_of)
            .all(|key| !keys.contains(&key) && !other.revoked.contains(&key))
    };
    known.branches().filter(is_unknown).count()
}

pub fn local_enrolment(config: &ControllerConfig) -> Result<Enrolment> {
    Store::new(config.clone().into())?.local_copy()?.read(enrolment::whole)
}

/// Runs a query on this host's copy of the store, or on the database if that copy has no enrolment.
fn at_start<T>(config: &ControllerConfig, query: impl Fn(&Tx) -> Result<T>) -> Result<T> {
    let store = Store::new(config.clone().into())?;
    let local = store.local_copy()?;
    if local.read(enrolment::is_empty)? { store.peek(query) } else { local.read(query) }
}

fn with_records(tx: &Tx) -> Result<(Enrolment, Records)> {
    let enrolment = enrolment::whole(tx)?;
    let ids: Vec<_> = enrolment.branches().map(|branch| branch.id).collect();
    let ledgers = ledgers::load(tx, &ids)?.into_iter();
    Ok((enrolment, ledgers.map(|ledger| (ledger.subject.id, ledger.record)).collect()))
}

fn file(config: &ControllerConfig) -> Sealed {
    Sealed::durable(FORMAT, &config.dirs.state.join("terms"))
}

/// Builds the record of the settings that the branches were given, for a `state_dir` that has no
/// such record yet. Prefers this controller's entry in the database to the config, because that
/// entry survives when the controller's machine is replaced.
fn first_record(config: &ControllerConfig) -> Result<TermsRecord> {
    let mut record = new_record(config);
    let members = at_start(config, enrolment::common)?.members;
    if let Some(member) = members.get(&config.own.address.to_string()) {
        record.given.set_own(member.controller.clone());
    }
    Ok(record)
}

fn new_record(config: &ControllerConfig) -> TermsRecord {
    let given = Terms {
        own: config.own.clone(),
        peers: config.peers.clone(),
        management_address: config.management_address,
        pool: Subnet(config.pool),
        is_address_local: is_local(&config.own.address),
    };
    TermsRecord { given, accepted: None, former: None }
}

fn is_local(host: &Host) -> bool {
    matches!(host, Host::Address(address) if UdpSocket::bind((*address, 0)).is_ok())
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, TermsRecord);
}
