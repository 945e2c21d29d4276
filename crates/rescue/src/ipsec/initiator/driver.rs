//! Runs the initiator's commands one at a time, and ends what the previous command started.

use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::SIGTERM;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{Instrument, Span};
use vsup_host::process::helper::Helper;
use vsup_model::route::Route;
use vsup_policy::rounds::{Attempt, AttemptId, Command, InitiatorReport, TunnelEvent};

use super::{Context, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::charon::Charon;
use crate::ipsec::relay::Relay;
use crate::ipsec::xfrm;

/// The time limit for undoing an attempt's network changes. A change that is not undone in time
/// stays in the undo log, for the next command to undo.
const TEAR_DOWN_TIMEOUT: Duration = Duration::from_secs(15);
/// The limit on reading what an ended relay has reported, in case it has outlived its kill.
const LAST_REPORTS: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    pub context: Rc<Context>,
    /// The charon process of the current attempt. Each attempt starts a new one, so that no attempt
    /// inherits a fault, a key or a NAT mapping.
    pub charon: Option<Charon>,
    pub relay: Option<Helper<Relay>>,
    /// The route and candidate on which the last attempt's tunnel came up, if it did.
    pub last_up: Option<(Route, Candidate)>,
    /// Whether the kernel refused a tunnel's negotiated ESP keys, although it passed vsup's test
    /// for ESP support. If so, `tunnel.esp: auto` uses userspace ESP.
    pub kernel_refused: bool,
    /// How many attempts in a row have failed although a controller had answered.
    pub failed_handshakes: u32,
}

fn span_of(attempt: &Attempt) -> Span {
    tracing::debug_span!("attempt", id = attempt.id.0, route = %attempt.route)
}

impl Driver {
    pub async fn serve(
        mut self,
        adopted: Option<(AttemptId, TunnelRecord)>,
        mut commands: watch::Receiver<Command>,
    ) {
        let context = self.context.clone();
        let mut next = commands.clone();
        match adopted {
            Some((id, record)) => tokio::select! {
                biased;
                _ = next.changed() => {}
                error = Box::pin(self.adopt(id, &record)) => {
                    context.report(InitiatorReport::Tunnel(id, TunnelEvent::Down(error)));
                }
            },
            None => self.tear_down(true).await,
        }
        while commands.changed().await.is_ok() {
            let command = commands.borrow_and_update().clone();
            next = commands.clone();
            self.tear_down(matches!(command, Command::Disconnect)).await;
            match command {
                Command::Connect(attempt) => tokio::select! {
                    biased;
                    _ = next.changed() => {}
                    error = Box::pin(self.attempt(&attempt).instrument(span_of(&attempt))) => {
                        context.report(InitiatorReport::Tunnel(attempt.id, TunnelEvent::Down(error)));
                    }
                },
                Command::Disconnect => context.report(InitiatorReport::Disconnected),
                Command::Backoff => {}
            }
        }
    }

    /// Stops charon and the relay, and removes what the attempt left in the kernel. With
    /// `release_wans`, also undoes the setup that all attempts share: the WANs and the rescue
    /// namespace.
    pub async fn tear_down(&mut self, release_wans: bool) {
        let context = &self.context;
        if let Some(mut charon) = self.charon.take() {
            charon.stop().await;
        }
        if let Some(mut relay) = self.relay.take() {
            relay.end(SIGTERM).await;
            while let Ok(Ok(report)) = timeout(LAST_REPORTS, relay.next_report()).await {
                context.take_relay_report(report);
            }
        }
        context.report_traffic();
        context.record.take();
        context.forget_path();
        let _ = context.record_file.remove();
        if release_wans {
            self.kernel_refused = false;
            self.failed_handshakes = 0;
            context.program.programs.end_fallback();
            self.last_up = None;
            context.setbacks.take();
        }
        let undoing = async {
            // Errors from the `xfrm` calls below are ignored: a kernel with no IPsec tables refuses
            // the requests, but then has nothing to remove either.
            let reqid = context.program.role.reqid;
            let mut stale = Vec::new();
            match context.namespace() {
                // Dropping the namespace removes all that is in it.
                Some(_) if release_wans => drop(context.namespace.take()),
                Some(rescue) => {
                    let _ = xfrm::remove(Some(&rescue.namespace), reqid..=reqid).await;
                    let _ = rescue.clear().await;
                }
                None if context.wans.has_claimed_tables() => {
                    stale.extend(xfrm::remove(None, reqid..=reqid).await.unwrap_or_default());
                    // Lift the block that keeps other users from the controllers' alarm ports only
                    // now. The SAs of a killed charon still carry traffic until they are removed.
                    let _ = xfrm::unblock(context.program.role.mark).await;
                }
                None => {}
            }
            context.wans.unpin(stale).await;
            if release_wans {
                context.wans.release().await;
            }
        };
        if timeout(TEAR_DOWN_TIMEOUT, undoing).await.is_err() {
            tracing::warn!("cannot undo the changes to the network: the kernel does not answer");
        }
    }
}
