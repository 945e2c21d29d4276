//! The sealed enrolment. Commands change it with or without a running controller.

use std::fs::File;

use anyhow::Result;

use crate::config::controller::ControllerConfig;
use crate::controller::enrolment::Enrolment;
use crate::store::atomic::{self, Durability};
use crate::store::lock;
use crate::store::sealed::{Format, Sealed};

/// Also the format of an export.
pub const FORMAT: Format = Format { kind: "enrolment", version: 1 };

/// Holds the lock for as long as it lives.
pub struct Store {
    pub enrolment: Enrolment,
    /// About addresses that had to be replaced.
    pub warnings: Vec<String>,
    stored: Enrolment,
    file: Sealed,
    _lock: Option<File>,
}

impl Store {
    pub fn open(config: &ControllerConfig) -> Result<Self> {
        atomic::make_dir(&config.dirs.state, 0o700, Durability::PowerCut)?;
        Self::read(config)
    }

    /// Creates nothing, for a report or a dry run.
    pub fn read(config: &ControllerConfig) -> Result<Self> {
        let directory = &config.dirs.state;
        let lock = directory.exists().then(|| lock::directory(directory)).transpose()?;
        let file = Sealed::durable(FORMAT, &directory.join("enrolment"));
        let stored: Enrolment = file.read()?.unwrap_or_default();
        let mut enrolment = stored.clone();
        let warnings = enrolment.fit_pool(config)?;
        Ok(Self { enrolment, warnings, stored, file, _lock: lock })
    }

    /// The enrolment as stored, for a running controller. Its config may name an older pool than
    /// the command that stored it used, so addresses are not fitted again.
    pub fn into_stored(self) -> Enrolment {
        self.stored
    }

    pub fn save(&self) -> Result<()> {
        if self.enrolment == self.stored {
            return Ok(());
        }
        self.file.write(&self.enrolment)
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Enrolment>();
}
