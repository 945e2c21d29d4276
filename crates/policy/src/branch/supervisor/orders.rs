//! Carries out an operator's orders, such as to stop a service or to enter maintenance mode.

use std::time::Duration;

use vsup_model::alarm::Cause;

use super::{Lifecycle, Supervisor};
use crate::branch::{Boot, Context, Order};

const HOLD_ON_ENTER: Duration = Duration::from_secs(3600);

impl Supervisor {
    pub(super) fn apply_order(&mut self, cx: &mut Context, order: Order) -> Result<(), String> {
        if self.lifecycle != Lifecycle::Running {
            return Err("the supervisor is shutting down".into());
        }
        let unready = self.unready();
        let maintenance = &mut self.state.maintenance;
        match order {
            Order::Start(name) => self.services.order_start(&name)?,
            Order::Stop(name) => self.services.order_stop(&name)?,
            Order::Restart(name) => self.services.order_restart(&name)?,
            Order::Change(order) => self.order_change(cx, order)?,
            Order::Enter => {
                maintenance.enter(cx, Cause::because("an operator asked for it"));
                maintenance.hold_until = maintenance.hold_until.max(Some(cx.now + HOLD_ON_ENTER));
            }
            Order::Leave { .. } if matches!(self.boot, Boot::InInitramfs(_)) => {
                return Err("this is the initramfs; run `vsup boot continue`".into());
            }
            Order::Leave { .. } if !maintenance.is_on() => maintenance.hold_until = None,
            Order::Leave { force } => match unready {
                Some(cause) if !force => {
                    return Err(format!("{}; add --force to leave anyway", cause.reason));
                }
                Some(_) | None => maintenance.leave(cx, "an operator asked for it"),
            },
            Order::Hold(duration) => maintenance.hold_until = Some(cx.now + duration),
            Order::Release => maintenance.hold_until = None,
            Order::Drill if maintenance.is_on() => {
                return Err("the branch is in maintenance; `vsup status` shows the tunnel".into());
            }
            Order::Drill => self.state.drills.start(cx.now),
            Order::CheckIn => {
                self.state.check_ins.due = Some(cx.now);
                self.state.wans.expected_by = None;
            }
        }
        Ok(())
    }
}
