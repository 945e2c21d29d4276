//! The states by which branches are selected, in the command line, the API and the console.

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;

use crate::policy::record::BranchRecord;
use crate::report::BranchReport;

/// A branch can be in several states. `store/lists.rs` has each as a query's condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Attention,
    Acknowledged,
    Maintenance,
    CutOff,
    Silent,
    Alarm,
    NotRescuable,
    Unproven,
    Rescuable,
    Connected,
    Revoked,
}

vsup_model::text::display_as_serialized!(State);

impl State {
    pub fn all() -> &'static [Self] {
        Self::value_variants()
    }

    pub fn title(&self) -> &'static str {
        match self {
            Self::Attention => "Needs someone",
            Self::Acknowledged => "Acknowledged",
            Self::Maintenance => "In maintenance",
            Self::CutOff => "Cut off",
            Self::Silent => "Silent",
            Self::Alarm => "With any alarm",
            Self::NotRescuable => "Could not be rescued",
            Self::Unproven => "Rescue unproven",
            Self::Rescuable => "Rescuable",
            Self::Connected => "With a tunnel",
            Self::Revoked => "Revoked",
        }
    }

    pub fn holds(self, report: &BranchReport, record: &BranchRecord) -> bool {
        match self {
            _ if report.revoked_at.is_some() => self == Self::Revoked,
            Self::Revoked => false,
            Self::Attention => record.needs_someone(),
            Self::Acknowledged => record.is_acknowledged(),
            Self::Maintenance => report.alarms.contains(&Alarm::Maintenance),
            Self::CutOff => report.alarms.contains(&Alarm::CutOff),
            Self::Silent => report.alarms.contains(&Alarm::Silent),
            Self::Alarm => !report.alarms.is_empty(),
            Self::NotRescuable => report.rescuable == Some(false),
            Self::Unproven => report.rescuable.is_none() && !report.hub,
            Self::Rescuable => report.rescuable == Some(true),
            Self::Connected => report.connected,
        }
    }
}
