//! Switches the rescue login to the kit's sshd when the box's own gives no shell.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use tokio::sync::watch;

use super::{Context, Offer, Wanted, programs};

/// The least time between two test logins that failed connections have caused.
const PAUSE: Duration = Duration::from_secs(5);

impl Context {
    /// A quick test, so that an sshd which has lost a library is replaced before anyone connects.
    pub(super) async fn fall_back_unless_sshd_runs(&self) {
        if self.program.programs.can_fall_back()
            && let Err(error) = programs::require_sshd(&self.program.reaper).await
        {
            self.program.programs.fall_back(error);
        }
    }

    /// Runs for ever, and tests the login after each connection that ended with no shell. Only a
    /// login tells a broken sshd from a caller with a wrong key.
    pub(super) async fn settle_doubts(self: Rc<Self>, wanted: watch::Receiver<Wanted>) {
        loop {
            self.doubt.notified().await;
            let Wanted::Serving(offer) = wanted.borrow().clone() else { continue };
            if self.program.programs.can_fall_back() {
                let mut wanted = wanted.clone();
                tokio::select! {
                    biased;
                    _ = wanted.wait_for(|now| !matches!(now, Wanted::Serving(_))).map(drop) => {}
                    _ = self.test_login(&offer, true) => {}
                }
            }
            drop(offer);
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Logs in with a key made for the purpose. If the box's programs give no shell and the kit's
    /// do, the rescue stays on the kit.
    pub(super) async fn test_login(&self, offer: &Offer, is_quiet: bool) -> Result<()> {
        let _turn = self.drill_turn.lock().await;
        self.last_drill.set(Some((offer.address, is_quiet)));
        let programs = &self.program.programs;
        let kit_before = programs.kit();
        let Err(error) = self.log_in_once(offer).await else { return Ok(()) };
        let has_switched = programs.fall_back(&error);
        if programs.kit() == kit_before {
            return Err(error);
        }
        let on_kit = self.log_in_once(offer).await;
        if on_kit.is_err() && has_switched {
            programs.end_fallback();
        }
        on_kit.map_err(|_| error)
    }
}
