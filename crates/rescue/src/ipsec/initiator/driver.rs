//! Takes the commands in turn, and ends what the last one began.

use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::SIGTERM;
use tokio::sync::watch;
use tracing::{Instrument, Span};
use vsup_host::process::helper::Helper;
use vsup_model::route::Route;
use vsup_policy::rounds::{Attempt, AttemptId, Command, InitiatorReport, TunnelEvent};

use super::{Context, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::charon::Charon;
use crate::ipsec::relay::Relay;
use crate::ipsec::xfrm;

/// What is not undone by then stays in the undo log, for the next command.
const TEAR_DOWN_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Driver {
    pub context: Rc<Context>,
    /// Each attempt gets a new one, so none inherits a fault, a key or a NAT mapping.
    pub charon: Option<Charon>,
    pub relay: Option<Helper<Relay>>,
    /// What the last attempt's tunnel came up on, if it did.
    pub last_up: Option<(Route, Candidate)>,
    /// The kernel passed the probe for ESP, but refused the keys that were then negotiated.
    pub kernel_refused: bool,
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

    /// Ends the charon, and removes what it or the attempt left in the kernel. With `wans`, it
    /// also undoes what was set up to serve all attempts.
    pub async fn tear_down(&mut self, wans: bool) {
        let context = &self.context;
        if let Some(mut charon) = self.charon.take() {
            charon.stop().await;
        }
        if let Some(mut relay) = self.relay.take() {
            relay.end(SIGTERM).await;
        }
        context.record.take();
        context.forget_path();
        let _ = context.record_file.remove();
        if wans {
            (self.kernel_refused, self.last_up) = (false, None);
            context.setbacks.take();
        }
        let undoing = async {
            // A kernel with no IPsec tables refuses, and then holds nothing either.
            let (reqid, mut stale) = (context.program.role.reqid, Vec::new());
            match context.namespace() {
                // Its end takes all that is in it.
                Some(_) if wans => drop(context.namespace.take()),
                Some(rescue) => drop((
                    xfrm::remove(Some(&rescue.namespace), reqid..=reqid).await,
                    rescue.clear().await,
                )),
                None if context.wans.has_claimed_tables() => {
                    stale.extend(xfrm::remove(None, reqid..=reqid).await.unwrap_or_default());
                    // Last, since the keys of a charon that was killed have carried traffic so far.
                    let _ = xfrm::unblock(context.program.role.mark).await;
                }
                None => {}
            }
            context.wans.unpin(stale).await;
            if wans {
                context.wans.release().await;
            }
        };
        if tokio::time::timeout(TEAR_DOWN_TIMEOUT, undoing).await.is_err() {
            tracing::warn!("cannot undo the changes to the network: the kernel does not answer");
        }
    }
}
