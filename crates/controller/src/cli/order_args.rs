//! The arguments of the commands that choose many branches. Their doc comments are the help text.

use clap::Args;
use vsup_model::alarm::Alarm;
use vsup_model::label::Assignment;
use vsup_model::time::{Span, WallTime};

use crate::branch_state::State;
use crate::operations::target::Target;

#[derive(Args, Default, PartialEq)]
pub struct Filters {
    /// Only the branches with this label; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE")]
    pub labels: Vec<Assignment>,
    /// Only the branches in this state
    #[arg(long)]
    pub state: Option<State>,
    /// Only the branches of this incident, as `incidents` lists it
    #[arg(long, value_name = "ID")]
    pub incident: Option<String>,
    /// Only the branches that report this release
    #[arg(long)]
    pub release: Option<String>,
    /// Only the branches that run this version of vsup
    #[arg(long, value_name = "VERSION")]
    pub vsup_version: Option<String>,
    /// Only the branches that the console's search finds for these words
    #[arg(long, value_name = "WORDS")]
    pub search: Option<String>,
}

#[derive(Args)]
pub struct Many {
    #[command(flatten)]
    pub filters: Filters,
    /// Every branch
    #[arg(long)]
    pub all: bool,
    /// Only count the branches
    #[arg(long)]
    pub dry_run: bool,
    /// On a terminal, do not ask after showing the count
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Ack {
    /// The branch; leave it out to choose branches by the options
    pub branch: Option<String>,
    /// A note to show with the acknowledgement, such as a ticket number
    #[arg(value_name = "NOTE")]
    pub words: Vec<String>,
    /// The note, if the options choose the branches
    #[arg(long, value_name = "TEXT", conflicts_with = "words")]
    pub note: Option<String>,
    #[command(flatten)]
    pub many: Many,
}

#[derive(Args)]
pub struct Clear {
    /// The branch; leave it out to choose branches by the options
    pub branch: Option<String>,
    /// The alarm to clear; all of the branch's alarms by default
    #[arg(value_name = "ALARM")]
    pub of_branch: Option<Alarm>,
    /// The alarm to clear, if the options choose the branches
    #[arg(long, conflicts_with = "of_branch")]
    pub alarm: Option<Alarm>,
    #[command(flatten)]
    pub many: Many,
}

#[derive(Args)]
pub struct Summon {
    /// The branch; leave it out to choose branches by the options
    pub branch: Option<String>,
    /// How long the tunnel stays open; 0s ends an earlier summons
    #[arg(long = "for", value_name = "DURATION", default_value = "1h")]
    pub length: Span,
    #[command(flatten)]
    pub many: Many,
}

#[derive(Args)]
pub struct Mute {
    /// The branches; leave them out to choose branches by the options
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// How long the mute lasts, up to 31d
    #[arg(long = "for", value_name = "DURATION")]
    pub length: String,
    /// When it begins: a time such as 2027-01-05T22:00+01:00, or a duration from now; now by default
    #[arg(long, value_name = "TIME", value_parser = start)]
    pub from: Option<WallTime>,
    /// A note to show with the mute, such as a ticket number
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub note: String,
    #[command(flatten)]
    pub many: Many,
}

#[derive(Args)]
pub struct Gate {
    /// The branches, by name or by id
    #[arg(value_name = "NAME", required_unless_present = "labels", conflicts_with = "labels")]
    pub names: Vec<String>,
    /// The branches with this label; may be repeated
    #[arg(long = "label", value_name = "NAME=VALUE")]
    pub labels: Vec<Assignment>,
    /// How long to wait for the branches
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    pub wait: Span,
    /// How many branches may fail; at least one must pass
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    pub allow: usize,
}

impl Filters {
    pub fn target(&self) -> Target {
        let labels = self.labels.iter().map(|Assignment(name, value)| format!("{name}={value}"));
        Target {
            label: labels.collect(),
            state: self.state,
            incident: self.incident.clone(),
            q: self.search.clone(),
            release: self.release.clone(),
            version: self.vsup_version.clone(),
            ..Target::default()
        }
    }
}

impl Many {
    pub fn is_used(&self) -> bool {
        self.all || self.dry_run || self.filters != Filters::default()
    }

    pub fn target(&self, names: impl IntoIterator<Item = String>) -> Target {
        Target { names: names.into_iter().collect(), all: self.all, ..self.filters.target() }
    }
}

fn start(text: &str) -> Result<WallTime, &'static str> {
    let later = text.parse().map(|Span(wait)| vsup_host::sys::clock::wall() + wait).ok();
    let in_minutes = chrono::DateTime::parse_from_str(text, "%Y-%m-%dT%H:%M%#z");
    let time = text.parse().or(in_minutes.map(|time| WallTime(time.timestamp_millis()))).ok();
    time.or(later).ok_or(
        "write a time with its zone, such as 2027-01-05T22:00Z or 2027-01-05T22:00+01:00, or a duration from now, such as 2h",
    )
}
