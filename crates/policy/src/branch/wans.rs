//! What the branch knows of each WAN of its snapshots: whether it works, whose turn it is to carry
//! a check-in, and what a metered one has cost.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::journal::Kind;
use vsup_model::login::{LoginState, Trial};
use vsup_model::time::{Moment, Now};
use vsup_model::wan::{Budget, WanReport};

use super::Context;
use super::meter::Meter;
use crate::route_list::Snapshots;

/// A WAN has failed once so many of its turns in a row have.
const FAILED_TURNS: u32 = 2;
/// How long after their packets the last bytes of a tunnel may be reported.
const REPORT_LAG: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wans {
    records: BTreeMap<String, Record>,
    /// When the controllers expect the next check-in at the latest. With `None`, that check-in may
    /// overdraw a budget.
    #[serde(skip)]
    pub expected_by: Option<Moment>,
    /// Whether a check-in has had to use a metered WAN, and none has used another WAN since.
    #[serde(skip)]
    pub depends_on_metered: bool,
    #[serde(skip)]
    purpose: Purpose,
}

/// What the bytes that are reported now were for.
#[derive(Clone, Copy, Debug, Default)]
enum Purpose {
    #[default]
    Routine,
    /// A rescue or an operator, whose bytes do not slow the check-ins.
    Urgent,
    UrgentUntil(Moment),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    has_worked: bool,
    failed_turns: u32,
    problem: Option<String>,
    budget: Option<Budget>,
    meter: Meter,
    #[serde(skip)]
    last_shell: Option<Moment>,
    #[serde(skip)]
    last_turn: Option<Moment>,
}

impl Record {
    fn has_failed(&self) -> bool {
        self.has_worked && self.failed_turns >= FAILED_TURNS
    }
}

impl Wans {
    /// Keeps one record for each WAN of `snapshots`. With no snapshot, the records stay, since the
    /// next one may well have the same WANs.
    pub fn list(&mut self, now: Moment, snapshots: &Snapshots) {
        if snapshots.is_empty() {
            return;
        }
        let mut budgets = BTreeMap::new();
        for wan in snapshots.iter().flat_map(|(_, snapshot)| &snapshot.wans) {
            let budget: &mut Option<_> = budgets.entry(wan.to_string()).or_default();
            *budget = budget.or(wan.metered);
        }
        self.records.retain(|name, _| budgets.contains_key(name));
        for (name, budget) in budgets {
            let record = self.records.entry(name).or_default();
            match (std::mem::replace(&mut record.budget, budget), budget) {
                (Some(old), Some(new)) if old != new => record.meter.rebudget(now, old, new),
                (_, Some(_)) => {}
                (_, None) => record.meter = Meter::default(),
            }
        }
    }

    pub fn set_urgent(&mut self, now: Moment, is_urgent: bool) {
        self.purpose = match self.purpose {
            _ if is_urgent => Purpose::Urgent,
            Purpose::Urgent => Purpose::UrgentUntil(now + REPORT_LAG),
            unchanged => unchanged,
        };
    }

    /// Counts a tunnel's bytes. Beside a heartbeat, which has half of the budget, they cost double.
    pub fn count(&mut self, cx: &Context, wan: &str, bytes: u64, has_heartbeat: bool) {
        let is_routine = match self.purpose {
            Purpose::Routine => true,
            Purpose::Urgent => false,
            Purpose::UrgentUntil(end) => cx.now > end,
        };
        let cost = if has_heartbeat { 2 * bytes } else { bytes };
        self.add(cx, wan, bytes, if is_routine { cost } else { 0 });
    }

    /// Counts a beat's bytes. They make no debt, since the beats keep a pace of their own.
    pub fn count_beat(&mut self, cx: &Context, wan: &str, bytes: u64) {
        self.add(cx, wan, bytes, 0);
    }

    fn add(&mut self, cx: &Context, wan: &str, bytes: u64, charged: u64) {
        if let Some(Record { budget: Some(budget), meter, .. }) = self.records.get_mut(wan) {
            meter.add(cx, *budget, bytes, charged);
        }
    }

    pub fn is_metered(&self, wan: &str) -> bool {
        self.records.get(wan).is_some_and(|record| record.budget.is_some())
    }

    fn is_in_debt(&self, cx: &mut Context, wan: &str) -> bool {
        self.records.get(wan).is_some_and(|record| record.meter.is_in_debt(cx))
    }

    /// The metered WANs that no routine call may use now.
    pub fn overdrawn(&self, cx: &mut Context) -> Vec<String> {
        let overdrawn = self.records.iter().filter(|(_, record)| record.meter.is_overdrawn(cx));
        overdrawn.map(|(name, _)| name.clone()).collect()
    }

    /// Begins a cycle of check-ins, and returns the metered WANs that it may not use.
    pub fn begin_cycle(&mut self, cx: &mut Context) -> Vec<String> {
        for record in self.records.values_mut() {
            record.meter.begin_cycle();
        }
        if self.expected_by.is_none_or(|time| time <= cx.now) {
            return self.overdrawn(cx);
        }
        self.in_debt(cx)
    }

    /// If every WAN is metered, the time until which their budgets hold check-ins back.
    pub fn withheld_until(&self) -> Option<Moment> {
        let free_at = |record: &Record| {
            record.budget.map(|_| record.meter.free_at(self.expected_by.unwrap_or_default()))
        };
        // `None` is the least, so one WAN with no budget gives `None`.
        self.records.values().map(free_at).min().flatten()
    }

    pub fn in_debt(&self, cx: &mut Context) -> Vec<String> {
        self.records.keys().filter(|name| self.is_in_debt(cx, name)).cloned().collect()
    }

    /// How long the budget of `wan` may hold the next cycle of `calls` check-ins back.
    pub fn pause(&self, now: Moment, wan: &str, calls: usize) -> Option<Duration> {
        let record = self.records.get(wan)?;
        Some(record.meter.pause(now, record.budget?, calls))
    }

    /// Of `names`, the WAN whose turn was longest ago. A metered one waits until it has no debt,
    /// and comes after others that are as due.
    pub fn next_turn(&self, cx: &mut Context, names: Vec<String>) -> Option<String> {
        let rank = |name: &String| {
            self.records.get(name).map(|record| (record.last_turn, record.budget.is_some()))
        };
        names.into_iter().filter(|name| !self.is_in_debt(cx, name)).min_by_key(rank)
    }

    /// Notes that a controller has answered over `wan`, and that the login has not failed.
    pub fn worked(&mut self, cx: &mut Context, wan: &str, login: &Trial) {
        let Some(record) = self.records.get_mut(wan) else { return };
        if record.has_failed() {
            cx.record(Kind::Drill, format!("the WAN {wan} works again"));
        }
        if login.state() == LoginState::Proven {
            record.last_shell = Some(cx.now);
        }
        record.last_turn = Some(cx.now);
        record.has_worked = true;
        record.failed_turns = 0;
        record.problem = None;
    }

    /// Notes that `wan` has failed its turn, while another WAN worked. After a first failure, it
    /// has the next turn too, and no debt of the other WAN delays that verdict.
    pub fn failed(&mut self, now: Moment, wan: &str, cause: String) {
        let Some(record) = self.records.get_mut(wan) else { return };
        record.failed_turns = record.failed_turns.saturating_add(1);
        record.last_turn = (record.failed_turns >= FAILED_TURNS).then_some(now);
        if record.has_worked && record.failed_turns < FAILED_TURNS {
            self.expected_by = None;
        }
        // The alarm keeps its first cause, so that it is raised once.
        if record.failed_turns <= FAILED_TURNS || !record.has_worked {
            record.problem = Some(cause);
        }
    }

    /// Forgets the failures, when the WANs no longer take turns in which to recover.
    pub fn end_turns(&mut self) {
        for record in self.records.values_mut() {
            record.failed_turns = 0;
            record.problem = None;
        }
    }

    /// The reason for `branch-wan-failed`, if a WAN that has worked no longer does.
    pub fn failure(&self) -> Option<String> {
        let failed = self.records.iter().filter(|(_, record)| record.has_failed());
        let reasons = Vec::from_iter(failed.filter_map(|(name, record)| {
            Some(format!("{name} has stopped working: {}", record.problem.as_ref()?))
        }));
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }

    pub fn reports(&self, now: Now) -> Vec<WanReport> {
        let report = |(name, record): (&String, &Record)| WanReport {
            wan: name.clone(),
            shell_seconds_ago: record.last_shell.map(|at| now.at.since(at).as_secs()),
            problem: record.problem.clone(),
            budget_bytes: record.budget.map(Budget::bytes),
            month_bytes: record.budget.map(|_| record.meter.month_bytes(now.wall)),
        };
        self.records.iter().map(report).collect()
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        let blank = Record::default();
        self.records.iter().all(|(name, own)| {
            let stored = stored.records.get(name).unwrap_or(&blank);
            (own.has_worked, own.has_failed()) == (stored.has_worked, stored.has_failed())
                && own.meter.is_stored_as(&stored.meter)
        })
    }

    pub fn has_same_bytes(&self, other: &Self) -> bool {
        let others = other.records.values().map(|record| &record.meter);
        self.records.values().map(|record| &record.meter).eq(others)
    }
}
