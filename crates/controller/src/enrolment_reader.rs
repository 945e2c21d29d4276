//! Keeps the running controller's enrolment as it is stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use vsup_host::store::off_loop;

use super::fleet::agreement;
use super::policy::old_key_alarm;
use super::store::{Cursor, Delta, Scope, Store};
use super::{ITSELF, RESPONDER, Shared, store};
use crate::config::ControllerConfig;

/// Opens the store and reads the enrolment. A disk that takes no writes must not keep the
/// controller from starting.
pub fn open_store(config: &ControllerConfig) -> Result<(Arc<dyn Store>, Delta, Option<Cursor>)> {
    let store = store::open(config);
    // A database that is down must not keep the controller from starting, so none is written to.
    let fitted = match config.database {
        Some(_) => Ok(Vec::new()),
        None => store.change(ITSELF, Scope::Only(&[], None), &mut |_| Ok(())),
    };
    let (warnings, delta, cursor) = match fitted {
        Ok(warnings) => {
            let (delta, cursor) = store.enrolment_since(None)?;
            (warnings, delta, Some(cursor))
        }
        Err(error) => {
            tracing::warn!("{error:#}");
            let (enrolment, warnings) = store.enrolment(config)?;
            (warnings, Delta::Whole(enrolment), None)
        }
    };
    for warning in &warnings {
        tracing::warn!("{warning}");
    }
    Ok((store, delta, cursor))
}

impl Shared {
    pub(super) fn apply(&self, delta: Delta) {
        let mut branches = self.branches.borrow_mut();
        // In a fleet, the leader alone tells the consumers, in its own time.
        let is_alone = self.config.database.is_none();
        let may_lack_some = match &delta {
            Delta::Whole(_) => true,
            Delta::Branches(changes, _) => changes.iter().any(|(_, branch)| branch.is_none()),
        };
        let common = delta.common();
        let changed: Vec<_> = match &delta {
            Delta::Whole(enrolment) => enrolment.branches().collect(),
            Delta::Branches(changes, _) => changes.iter().flat_map(|(_, branch)| branch).collect(),
        };
        self.alarms.follow_members(&self.config, common);
        let differences = agreement::warnings(&self.config, common);
        self.warnings.set("members", (!differences.is_empty()).then(|| differences.join("; ")));
        self.alarms.change(|cx, table| {
            for branch in changed.into_iter().filter(|branch| !branch.former_names.is_empty()) {
                if let Some(old) = branches
                    .with_address(branch.management_ip)
                    .filter(|earlier| branch.was(earlier))
                {
                    old_key_alarm::make_room(cx, table, &branch.name);
                    table.rename(&old.name, &branch.name);
                }
                if is_alone {
                    table.follow_name(cx, &branch.name);
                }
                if branch.hub {
                    table.follow_hub(branch);
                }
            }
        });
        match delta {
            Delta::Whole(enrolment) => branches.replace(enrolment),
            Delta::Branches(changes, common) => branches.update(changes, common),
        }
        if may_lack_some && is_alone {
            self.alarms.forget_all_but(branches.enrolment());
        }
        self.enrolled.send_modify(|count| *count += 1);
    }

    pub(super) async fn load_enrolment(&self) -> Result<()> {
        // The lock is held throughout, so that an older reading never replaces a newer one.
        let mut cursor = self.cursor.lock().await;
        let store = self.store.clone();
        let seen = *cursor;
        let (delta, next) = off_loop(move || store.enrolment_since(seen)).await?;
        // The cursor counts only changes of branches. A member joins or leaves with none of those.
        let has_new_common = *delta.common() != self.branches.borrow().enrolment().common;
        if cursor.replace(next) != Some(next) || has_new_common {
            self.apply(delta);
        }
        Ok(())
    }

    /// Returns once charon has the new keys, and a revoked branch's tunnel is gone.
    pub(super) async fn reread(&self) -> Result<()> {
        self.load_enrolment().await?;
        if let Some(warning) = self.warnings.first_on(|topic| topic == RESPONDER) {
            anyhow::bail!("{warning}");
        }
        let wanted = *self.enrolled.borrow();
        let mut loaded = self.loaded.subscribe();
        let caught_up = tokio::time::timeout(
            Duration::from_secs(60),
            loaded.wait_for(|count| *count >= wanted),
        );
        caught_up.await.ok().context("charon is not running; see charon.log")??;
        Ok(())
    }
}
