//! Watches and repairs a tunnel that is up.

use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};
use vsup_model::route::{Route, Step, StepError};
use vsup_model::snapshot::Credential;
use vsup_policy::rounds::{Attempt, InitiatorReport, TunnelEvent};

use super::attempt::Outcome;
use super::gauges::BUSY_EVERY;
use super::{Context, Driver, TunnelRecord};
use crate::ipsec::charon::EspIn;
use crate::ipsec::connection::Watch;
use crate::ipsec::sa::Sa;
use crate::ipsec::swanctl::Ends;
use crate::ipsec::{connection, xfrm};
use crate::wan::Uplink;

/// How often the tunnel is checked when no event arrives. Polling is needed because neither a hung
/// charon nor a deleted routing rule causes an event.
const CHECK_EVERY: Duration = Duration::from_secs(3);
/// The pause between a network change and the repair of the tunnel's routes. It prevents a busy
/// loop if another program keeps undoing vsup's changes.
const BETWEEN_REPAIRS: Duration = Duration::from_millis(50);
/// How long a new tunnel waits for certificate revocation lists to be fetched. A list that arrives
/// later is checked while the tunnel is already in use.
const REVOCATION_WAIT: Duration = Duration::from_millis(500);

impl Driver {
    /// Reports the tunnel as up, and watches it. Returns an error if the tunnel is lost, or another
    /// path if the tunnel should move.
    pub(super) async fn hold(&mut self, attempt: &Attempt, record: &TunnelRecord) -> Outcome {
        let context = self.context.clone();
        let (routed, management_ip) = oneshot::channel();
        let watching_path = async {
            let Ok(address) = management_ip.await else { return pending().await };
            context.watch_path(attempt, record, address).await
        };
        tokio::select! {
            biased;
            Err(error) = self.keep(attempt, record, routed) => Err(error),
            outcome = Box::pin(watching_path) => outcome,
        }
    }

    /// Sets up the tunnel's routes, reports the tunnel as up, and keeps checking and repairing it
    /// until it is lost. Sends the management IP to `routed` once packets can be sent from that
    /// address.
    async fn keep(
        &mut self,
        attempt: &Attempt,
        record: &TunnelRecord,
        routed: oneshot::Sender<IpAddr>,
    ) -> Result<Infallible, StepError> {
        let Attempt { id, is_quiet, is_turn, .. } = *attempt;
        let route = &record.route;
        let ends = record.ends;
        let context = &self.context;
        let charon_failed = |error| Step::Charon.failed(error);
        let charon = self.charon.as_mut().context("charon is gone").map_err(charon_failed)?;
        if context.namespace().is_some() && self.relay.is_none() {
            return Err(Step::Charon.failed("the relay is gone"));
        }
        let mut changes = context.network.changes();
        let mut watch = Watch::open(&charon.record.socket).await.map_err(charon_failed)?;
        let incomplete =
            || Step::Tunnel.failed("the controller gave no management IP or no child SA");
        let first = watch.tunnel().await.map_err(charon_failed)?.ok_or_else(incomplete)?;
        let address = first.virtual_ip;
        let mut last = first.clone();
        let mut inbound = Vec::new();
        let intake = route.controller.alarm_url.as_ref().and_then(|url| url.address());
        let unreachable_intake = intake.filter(|intake| !connection::carries(&first, *intake));
        let narrowed = unreachable_intake.map(|intake| {
            format!("the controller's tunnel does not lead to {intake}, the alarm_url")
        });
        context.program.warnings.set("narrowed", narrowed);
        context.require_addresses(address, ends).await?;
        let esp = charon.record.esp;
        let mut uplink = None;
        let restored = context.restore_routes(route, ends, (esp, &first), &mut uplink).await;
        restored.map_err(|error| Step::Wan.failed(error))?;
        let mut revocation = pin!(context.check_revocation(record).fuse());
        if let Ok(checked) = timeout(REVOCATION_WAIT, &mut revocation).await {
            checked?;
        }
        let _ = routed.send(address);
        if attempt.proves_path_first {
            while timeout(BUSY_EVERY, context.path_verdict()).await.is_err() {
                context.report(InitiatorReport::Tunnel(id, TunnelEvent::Busy));
            }
        }
        match &route.wan {
            Some(wan) => context.wans.report_answer(wan),
            None => {
                let wan = context.wan_name(route, record.candidate.as_ref().map(|used| &used.path));
                context.report(InitiatorReport::Tunnel(id, TunnelEvent::HostWan(wan)));
            }
        }
        context.report(InitiatorReport::Tunnel(id, TunnelEvent::Up(address)));
        if let Some(candidate) = &record.candidate {
            self.last_up = Some((route.clone(), candidate.clone()));
            spawn_local(context.clone().remember(
                route.clone(),
                candidate.clone(),
                uplink.clone(),
                is_quiet,
                is_turn,
            ));
        }
        // A session that is of no use to the tunnel may be the only one that the box can have.
        context.hang_up_all_but(route.wan.iter());

        loop {
            tokio::select! {
                biased;
                exit = charon.child.wait() => return Err(charon_failed(anyhow!("charon ended: {exit}"))),
                Some(report) = async { Some(self.relay.as_mut()?.next_report().await) } => {
                    context.take_relay_report(report.map_err(|error| Step::Tunnel.failed(error))?);
                    continue;
                }
                checked = &mut revocation => checked?,
                changed = watch.changed() => changed.map_err(charon_failed)?,
                _ = changes.changed() => tokio::time::sleep(BETWEEN_REPAIRS).await,
                () = tokio::time::sleep(CHECK_EVERY) => {}
            }
            let sa =
                watch.tunnel().await.map_err(charon_failed)?.filter(|sa| sa.virtual_ip == address);
            let sa = sa.ok_or_else(|| {
                Step::Tunnel.failed("the controller closed the tunnel, or fell silent")
            })?;
            // Check the addresses only after the SA. When charon loses a tunnel it also removes the
            // management IP, and the error should then name the lost tunnel, not the missing
            // address.
            context.require_addresses(address, ends).await?;
            context.require_kernel_state(route, esp).await?;
            // Ignore a failure: routes cannot be restored while the link is down, and the link
            // coming back up triggers another try.
            let _ = context.restore_routes(route, ends, (esp, &sa), &mut uplink).await;
            if let Some(candidate) = &record.candidate {
                context.hold_back_rejections(candidate).await;
            }
            let has_received = sa.bytes_in > last.bytes_in;
            if has_received || sa.bytes_out > last.bytes_out {
                let sockets = context.sockets(address).await;
                if has_received && sockets.are_acknowledged() {
                    context.last_heard.set(Some(Instant::now()));
                    context.report(InitiatorReport::Tunnel(id, TunnelEvent::Heard));
                }
                // Large packets that are lost on their way in leave no trace here, so a new
                // connection is a reason to probe too.
                if sockets.are_stuck() || sockets.inbound.iter().any(|id| !inbound.contains(id)) {
                    context.doubt.notify_waiters();
                }
                inbound = sockets.inbound;
            }
            last = sa;
        }
    }
}

impl Context {
    /// Fetches the certificate revocation lists, and fails if a new list names the controller's
    /// certificate. That ends the tunnel, and in the next attempt charon verifies the list itself.
    /// A list that cannot be fetched is only a warning.
    async fn check_revocation(&self, record: &TunnelRecord) -> Result<(), StepError> {
        if matches!(record.route.snapshot.credential, Credential::Psk(_)) {
            return Ok(());
        }
        let fetched =
            self.revocation_lists.fetch_for(&record.charon.socket).await.unwrap_or_default();
        self.program.warnings.set("revocation", fetched.problem);
        if fetched.may_revoke {
            return Err(
                Step::Authentication.failed("a list has revoked the controller's certificate")
            );
        }
        Ok(())
    }

    /// Restores the routes that were removed by a network manager, or by a link going down.
    async fn restore_routes(
        &self,
        route: &Route,
        ends: Ends,
        (esp, sa): (EspIn, &Sa),
        uplink: &mut Option<Uplink>,
    ) -> Result<()> {
        let address = sa.virtual_ip;
        let subnets = connection::networks(sa);
        let guarded = self.guard_intakes(route).await;
        let pinned = self.restore_path(route, ends, uplink).await;
        let Some(rescue) = self.namespace() else {
            self.wans.confine(address).await?;
            if let Some(uplink) = uplink
                && self.routes_subnets(route, esp)
            {
                self.wans.lead_into_tunnel(uplink, &subnets, address).await?;
            }
            return pinned.and(self.wans.restore_charons_rule(address).await);
        };
        if self.routes_subnets(route, esp) {
            rescue.route_into_kernel_esp(address, &subnets).await?;
        }
        // A failure to connect the box's own ports is only a warning, since alarms and the rescue
        // login work without them.
        let connected = async {
            guarded?;
            self.wans.refuse_from(address, &self.intakes_behind(route)).await?;
            rescue.connect_box(address, &subnets).await?;
            self.wans.confine(address).await
        };
        let warning = |error| format!("the box's own ports do not answer on {address}: {error:#}");
        self.program.warnings.set("veth", connected.await.err().map(warning));
        pinned
    }

    async fn require_addresses(&self, management_ip: IpAddr, ends: Ends) -> Result<(), StepError> {
        // If the addresses cannot be listed, assume that they are still there and keep the tunnel.
        let Ok(present) = self.network.addresses().await else { return Ok(()) };
        if !present.contains(&ends.local) && !self.wans.borrows(ends.local) {
            return Err(Step::Wan.failed(format!("the address {} is gone", ends.local)));
        }
        if self.namespace().is_none() && !present.contains(&management_ip) {
            return Err(Step::Tunnel.failed(format!("the management IP {management_ip} is gone")));
        }
        Ok(())
    }

    /// Fails if the keys or routes that charon installed have been removed from the kernel. charon
    /// does not notice such a removal itself.
    async fn require_kernel_state(&self, route: &Route, esp: EspIn) -> Result<(), StepError> {
        let rescue = self.namespace();
        let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
        if esp == EspIn::Kernel && xfrm::is_flushed(namespace, self.program.role.reqid).await {
            return Err(Step::Tunnel.failed("the tunnel's keys were removed from the kernel"));
        }
        if rescue.is_none()
            && !self.routes_subnets(route, esp)
            && self.wans.lacks_charons_routes().await
        {
            return Err(Step::Tunnel.failed("the tunnel's routes were removed"));
        }
        Ok(())
    }
}
