//! Feeds the calls of withdrawn keys to the policy, and shows the alarms of revoked branches.

use std::rc::Rc;
use std::time::Duration;

use vsup_model::text::shell_word;

use super::fleet::Role;
use super::policy::old_key_alarm;
use super::policy::record::INTERVALS;
use super::{RESPONDER, Shared, now};

const REVIEW_EVERY: Duration = Duration::from_secs(2);
/// The alarm ends once the key has been quiet this long, or for three check-ins if that is longer.
const QUIET: Duration = Duration::from_secs(600);
const MAX_SHOWN: usize = 10;

pub fn start(shared: &Rc<Shared>) {
    let shared = shared.clone();
    let check_ins = shared.config.check_in.map(|interval| interval.0.saturating_mul(INTERVALS));
    let quiet = QUIET.max(check_ins.unwrap_or_default());
    tokio::task::spawn_local(async move {
        let mut listening_since = now().at;
        loop {
            let is_deaf = shared.warnings.first_on(|topic| topic == RESPONDER).is_some();
            let leads = shared.membership.role.borrow().leads();
            if is_deaf || !leads {
                listening_since = now().at;
            }
            if leads {
                shared.alarms.change(|cx, table| {
                    let listened = cx.now.since(listening_since);
                    old_key_alarm::review_all(
                        cx,
                        table,
                        &shared.branches.borrow(),
                        listened,
                        quiet,
                    );
                });
            }
            shared.show_revoked_callers();
            tokio::time::sleep(REVIEW_EVERY).await;
        }
    });
}

impl Shared {
    /// `id` is what a caller has claimed, so it may be anything.
    pub(super) fn saw_refused_identity(&self, id: &str) {
        let branches = self.branches.borrow();
        let role = self.membership.role.borrow();
        let raises_alarms = role.leads() || *role == Role::Offline;
        let noted = self.alarms.change(|cx, table| {
            let name = old_key_alarm::note_call(cx.wall, table, &branches, id)?;
            if raises_alarms {
                old_key_alarm::raise_if_new(cx, table, branches.enrolment(), &name);
            }
            Some(name)
        });
        if noted.is_some() {
            self.show_revoked_callers();
        }
    }

    /// A revoked branch has no row in `branches` or the console, so its alarm is a warning there.
    pub(super) fn show_revoked_callers(&self) {
        let branches = self.branches.borrow();
        let enrolment = branches.enrolment();
        let table = self.alarms.table();
        let mut shown = Vec::new();
        for revoked in enrolment.common.revoked_branches.iter().rev() {
            let name = &*revoked.name;
            let raise = table.branches().get(name).and_then(old_key_alarm::raised_in);
            let Some(raise) = raise.filter(|_| enrolment.get(name).is_none()) else { continue };
            let text = format!(
                "{}: {} (`vsup controller clear {}` ends this)",
                raise.alarm,
                raise.cause.reason,
                shell_word(name)
            );
            if !shown.contains(&text) {
                shown.push(text);
            }
        }
        if shown.len() > MAX_SHOWN {
            let left_out = shown.split_off(MAX_SHOWN).len();
            shown.push(format!("and {left_out} more in the alarm log"));
        }
        self.warnings.set("revoked keys", (!shown.is_empty()).then(|| shown.join("; ")));
    }
}
