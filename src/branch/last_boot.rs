//! Tells the policy how the last boot ended, and tells the next boot how this one went.

use std::rc::Rc;
use std::time::Duration;

use vsup_host::store::off_loop;
use vsup_host::sys::{clock, watchdog};
use vsup_policy::branch::{Event, LastBoot};

use super::Shared;
use crate::boot::early::Handover;
use crate::boot::{count, crashes, safeguards};

/// After a crash, a boot counts as having survived only once it has lasted this long.
const SURVIVED_AFTER: Duration = Duration::from_secs(300);

pub async fn report(shared: Rc<Shared>, is_boot_enabled: bool) {
    let state = shared.dirs.state.clone();
    let look = move || {
        let handover = take_handover().unwrap_or_default();
        let mut ends = crashes::note_start(&state, matches!(handover.deaths, Some(Ok(1..))))?;
        ends.extend(handover.held.map(LastBoot::Held));
        Ok(ends)
    };
    let ends = off_loop(look).await.unwrap_or_else(|error| {
        tracing::warn!("cannot tell how the last boot ended: {error:#}");
        Vec::new()
    });
    let has_crashed = ends.iter().any(|end| matches!(end, LastBoot::Crashed { .. }));
    for end in ends {
        shared.tell(Event::LastBoot(end)).await;
    }
    if has_crashed {
        tokio::time::sleep(SURVIVED_AFTER.saturating_sub(clock::since_boot())).await;
    }
    if is_boot_enabled {
        let state = shared.dirs.state.clone();
        shared.writer.submit("boot-count", move || count::reset(&state));
    }
}

pub fn note_stop(shared: &Shared, is_boot_enabled: bool) {
    let state = shared.dirs.state.clone();
    shared.writer.submit("last-boot", move || {
        crashes::note_stop(&state)?;
        if is_boot_enabled { count::reset(&state) } else { Ok(()) }
    });
}

/// Reads what the initramfs has left, and leaves a later vsup of this boot nothing to repeat.
fn take_handover() -> Option<Handover> {
    let handover = Handover::read()?;
    // systemd has opened the watchdog by now, unless it was told not to feed it after all.
    if safeguards::is_watchdog_running() && watchdog::disarm().is_ok() {
        tracing::warn!("systemd does not feed the watchdog, so vsup has stopped it");
    }
    let _ = Handover { deaths: handover.deaths.clone(), ..Handover::default() }.write();
    Some(handover)
}
