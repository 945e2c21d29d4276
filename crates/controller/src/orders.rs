//! What an operator does about a branch, from a command or from the page. Each is on disk, and in
//! the audit log, before it is answered.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vsup_model::alarm::Alarm;
use vsup_model::check_in::Summons;
use vsup_model::name::Label;
use vsup_model::time::brief;

use super::Shared;
use super::policy::old_key_alarm::is_about_old_key;
use super::policy::record::Ack;

pub const MAX_NOTE_CHARS: usize = 500;

impl Shared {
    pub(super) async fn summon(&self, who: &str, name: &str, length: Duration) -> Result<Label> {
        self.in_step().await?;
        let branch = self.branches.borrow().enrolment().get(name).map(|branch| branch.name.clone());
        let name = branch.with_context(|| format!("{name} is not enrolled"))?;
        let checks_in = self
            .alarms
            .table()
            .branches()
            .get(&*name)
            .is_some_and(|record| record.check_in.is_some());
        ensure!(
            checks_in,
            "{name} has never checked in, so it would not hear the summons; see `check_in`"
        );
        self.alarms.change(|cx, table| {
            table.record_mut(&name).order(cx.wall).summons =
                Some(Summons { id: cx.rng.u32(..).into(), seconds: length.as_secs() });
            table.audit(cx.wall, who, &name, format!("summoned for {}", brief(length)));
        });
        self.in_force().await.map(|()| name)
    }

    pub(super) async fn clear(
        &self,
        who: &str,
        name: &str,
        alarm: Option<Alarm>,
    ) -> Result<Vec<Alarm>> {
        self.in_step().await?;
        let name = self.as_listed(name);
        let cleared = self.alarms.change(|cx, table| table.dismiss(cx, &name, alarm));
        self.show_revoked_callers();
        self.audit_alarms(who, &name, cleared, |alarms| format!("cleared {alarms}")).await
    }

    pub(super) async fn acknowledge(
        &self,
        who: &str,
        name: &str,
        note: &str,
    ) -> Result<Vec<Alarm>> {
        ensure!(
            note.chars().count() <= MAX_NOTE_CHARS,
            "a note may have {MAX_NOTE_CHARS} characters"
        );
        self.in_step().await?;
        let name = self.as_listed(name);
        let note = note.trim();
        let alarms = self.alarms.change(|cx, table| {
            table.acknowledge(cx, &name, &Ack { who: who.into(), time: cx.wall, note: note.into() })
        });
        let colon = if note.is_empty() { "" } else { ": " };
        self.audit_alarms(who, &name, alarms, |names| format!("acknowledged {names}{colon}{note}"))
            .await
    }

    /// Forgets what a replaced box has reported, since that says nothing of the new box.
    pub(super) async fn forget_box(&self, name: &str) -> Result<()> {
        let name = self.as_listed(name);
        self.alarms.change(|cx, table| {
            // The old box may have called already since its key was withdrawn.
            table.clear(cx, &name, |raise| !is_about_old_key(raise), "its box was replaced");
            let record = table.record_mut(&name).order(cx.wall);
            record.replaced = Some(cx.wall);
            record.check_in = None;
            record.login = None;
            record.summons = None;
            record.last_seen = None;
            record.last_drill = None;
            table.note(cx.wall, &name, "its box was replaced");
        });
        self.in_force().await
    }

    async fn audit_alarms(
        &self,
        who: &str,
        name: &str,
        alarms: Vec<Alarm>,
        what: impl FnOnce(String) -> String,
    ) -> Result<Vec<Alarm>> {
        ensure!(
            !alarms.is_empty(),
            "{name} has no such active alarm; `vsup controller branches` lists them"
        );
        let what = what(alarms.iter().map(Alarm::name).collect::<Vec<_>>().join(", "));
        self.alarms.change(|cx, table| table.audit(cx.wall, who, name, what));
        self.in_force().await.map(|()| alarms)
    }

    async fn in_force(&self) -> Result<()> {
        self.alarms.stored().await?;
        self.in_step()
            .await
            .context("it holds here, and on the other controllers once they hear of it")
    }

    /// The name as it is enrolled. A hub's branch is not enrolled here, so its name stays as given.
    fn as_listed(&self, name: &str) -> String {
        self.branches.borrow().enrolment().get(name).map_or(name, |branch| &branch.name).to_owned()
    }
}
