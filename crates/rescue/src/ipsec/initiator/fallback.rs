//! Decides when a failed attempt is the fault of the box's charon, so that the kit's should try.

use vsup_host::store::off_loop;
use vsup_model::route::{Step, StepError};

use super::driver::Driver;
use crate::kit::sums;

/// After this many failed handshakes in a row, the next ones get the other charon. A strongSwan that
/// starts may still have lost an algorithm, which looks like a refusal by the controller.
const HANDSHAKES_FOR_EACH: u32 = 3;

impl Driver {
    /// Switches between the box's programs and the kit's, if `error` calls for that. Returns whether
    /// the kit's charon should call again at once.
    pub(super) async fn falls_back(&mut self, error: &StepError, was_answered: bool) -> bool {
        let programs = self.context.program.programs.clone();
        if error.step == Step::Charon && programs.fall_back(&error.cause) {
            return true;
        }
        self.failed_handshakes += u32::from(was_answered || error.step == Step::Charon);
        if self.failed_handshakes < HANDSHAKES_FOR_EACH {
            return false;
        }
        self.failed_handshakes = 0;
        let Some(kit) = programs.spare().filter(|_| programs.can_fall_back()) else {
            programs.end_fallback();
            return false;
        };
        let Ok(Some(changed)) = off_loop(move || sums::changed_on_box(&kit)).await else {
            return false;
        };
        programs
            .fall_back(format!("{}, and {changed} has changed since the last drill", error.cause))
    }
}
