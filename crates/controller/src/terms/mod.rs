//! Keeps a changed config from cutting enrolled branches off, unless an operator has accepted that.
//!
//! A file in `state_dir` records what the branches were given, and a note beside the config says where
//! `state_dir` is.
//! Where a config is refused, a start and each command go on with those recorded values.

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

/// What becomes of a config.
pub struct Verdict {
    path: PathBuf,
    written: ControllerConfig,
    /// The config as it is written, but for the values that are refused.
    pub in_force: ControllerConfig,
    /// One for each key whose change cuts branches off.
    pub cut_offs: Vec<String>,
    pub warnings: Vec<String>,
    /// The record of the `state_dir` that is in force. `None` if that could not be read.
    record: Option<TermsRecord>,
}

impl Verdict {
    /// Judges a config. This blocks, since it reads the store and may ask the database.
    pub fn on(path: &Path, config: &ControllerConfig) -> Result<Self> {
        let mut verdict = Self::unjudged(path, config);
        verdict.judge_state_dir()?;
        verdict.judge_terms()?;
        Ok(verdict)
    }

    /// If the store cannot be read, the config stands as written, with a warning.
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

    /// The refusal as a warning, for a start or a command, which go on all the same.
    pub fn refusal_as_warning(&self) -> Option<String> {
        Some(format!("a change of the config is refused: {}", self.refusal()?))
    }

    /// A command has given out snapshots. An accepted change waits for a controller to start with it.
    pub fn remember_given(&self) -> Result<()> {
        if self.cut_offs.is_empty() { self.remember_served() } else { Ok(()) }
    }

    /// Says what has become of the config at a controller's start, and records it.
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

    /// A controller has started with the config in force.
    fn remember_served(&self) -> Result<()> {
        if self.refusal().is_some() {
            return Ok(());
        }
        let Some(TermsRecord { given, former, .. }) = &self.record else { return Ok(()) };
        let mut served = new_record(&self.in_force);
        // At boot, the controller may start before its host has the address.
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
        // The note may fail on a read-only /etc, but there the config cannot be changed either.
        let _ = self.note_state_dir();
        Ok(())
    }

    /// Lets the next reload or start take the config as it is written.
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
        // A store that is damaged, or gone, serves no branch. Leaving it is the way out.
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

/// Runs a query on this host's copy of the store. Only if that is empty is the database asked.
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

/// The record for a store that has none. If this member's machine was replaced, the database still
/// knows what its branches were given.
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
