//! One attempt, and the life of the tunnel that it brings up.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::path::vsup_routes_subnets;
use super::{Context, Driver, Record};
use crate::config::Esp;
use crate::ipsec::charon::{self, Charon, ConfigDir, EspIn, Profile};
use crate::ipsec::connection::{self, Watch};
use crate::ipsec::rounds::{Access, AttemptId, Report, TunnelEvent};
use crate::ipsec::swanctl::{Ends, Secrets, Swanctl};
use crate::ipsec::xfrm;
use crate::model::route::{Refusal, Route, Step, StepError};
use crate::process::Launch;

const ATTEMPT: Duration = Duration::from_secs(10);
/// However long the path took to find, a handshake gets this much.
const SHORTEST_HANDSHAKE: Duration = Duration::from_secs(4);
const PAUSES_FOR_AN_ADDRESS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(2)];
/// A hung charon reports nothing, so it is asked.
const CHECK_EVERY: Duration = Duration::from_secs(3);

impl Driver {
    /// Returns when the attempt has failed, or its tunnel is lost.
    pub(super) async fn attempt(
        &mut self,
        id: AttemptId,
        route: &Route,
        access: Access,
    ) -> StepError {
        let Err(mut error) = self.bring_up(id, route, access).await;
        // A large controller may ready a branch's address only once the branch has called.
        for pause in PAUSES_FOR_AN_ADDRESS {
            if error.refusal != Some(Refusal::NoAddress) {
                break;
            }
            self.tear_down(false).await;
            tokio::time::sleep(pause).await;
            let Err(again) = self.bring_up(id, route, access).await;
            error = again;
        }
        let context = &self.context;
        if let (Step::Ike | Step::Dns | Step::Wan, Some(wan)) = (error.step, &route.wan) {
            context.wans.report_timeout(wan);
        }
        // If charon cannot run with userspace ESP either, the kernel gets another try.
        self.kernel_refused &= error.step != Step::Charon;
        self.kernel_refused |= error.refusal == Some(Refusal::KernelEsp);
        *self.tries.entry(route.to_string()).or_default() += 1;
        error
    }

    pub(super) async fn adopt(&mut self, id: AttemptId, record: &Record) -> StepError {
        let context = self.context.clone();
        drop(context.program.output.for_helper(context.program.role.log));
        if record.access == Access::Wans {
            context.wans.keep(&record.route.snapshot.wans);
        }
        let Some(charon) = &mut self.charon else { return Step::Charon.failed("charon is gone") };
        tracing::info!("adopted charon, pid {}", charon.child.pid());
        let Err(error) = context.hold(id, charon, &record.route, record.ends).await;
        error
    }

    async fn bring_up(
        &mut self,
        id: AttemptId,
        route: &Route,
        access: Access,
    ) -> Result<Infallible, StepError> {
        let (context, deadline) = (self.context.clone(), Instant::now() + ATTEMPT);
        if access == Access::Wans {
            context.wans.keep(&route.snapshot.wans);
        }
        let tries = self.tries.get(&route.to_string()).copied().unwrap_or_default();
        let path = context.find_path(route, tries, deadline).await;
        // Written even with no path, for an operator to look at.
        let (ends, reqid) = (path.clone().ok(), context.program.role.reqid);
        let swanctl = Swanctl::new(&route.snapshot, &route.controller, ends, Secrets::Shown, reqid);
        let swanctl = swanctl.map_err(|error| Step::Snapshot.failed(error))?;
        let written = swanctl.write(&context.program.dirs.run.join("swanctl"));
        context.program.warnings.set("swanctl", written.err().map(|error| format!("{error:#}")));
        let ends = path?;

        let charon = context.start_charon(route, self.kernel_refused).await;
        let charon = charon.map_err(|error| Step::Charon.failed(error))?;
        let record = Record { charon: charon.record.clone(), route: route.clone(), access, ends };
        if let Err(error) = context.record_file.write(&record) {
            tracing::warn!("this tunnel cannot be adopted: {error:#}");
        }
        context.record.replace(Some(record));
        let charon = self.charon.insert(charon);
        let deadline = deadline.max(Instant::now() + SHORTEST_HANDSHAKE);
        connection::initiate(charon, &swanctl, &route.snapshot.credential, deadline).await?;
        context.hold(id, charon, route, ends).await
    }
}

impl Context {
    async fn start_charon(&self, route: &Route, kernel_refused: bool) -> anyhow::Result<Charon> {
        let (settings, role) = (self.program.settings.borrow().clone(), &self.program.role);
        let esp = match settings.esp {
            Esp::Auto if kernel_refused => EspIn::Userspace,
            esp => EspIn::choose(esp).await,
        };
        let program = charon::find(&settings)?;
        let profile = Profile {
            ports: (0, 0),
            table: role.tables.charon,
            installs_routes: !vsup_routes_subnets(route, esp),
            threads: 16,
            more_plugins: &[],
            extra: Default::default(),
        };
        let dir = ConfigDir::prepare(&self.program.dirs.run, &profile, esp)?;
        let mut launch = Launch::helper();
        launch.output = self.program.output.for_helper(role.log);
        self.wans.claim_tables();
        Charon::spawn(&self.program.reaper, launch, &program, &dir)
    }

    /// Reports the tunnel as up, and watches it until it is not.
    async fn hold(
        &self,
        id: AttemptId,
        charon: &mut Charon,
        route: &Route,
        ends: Ends,
    ) -> Result<Infallible, StepError> {
        let of_charon = |error| Step::Charon.failed(error);
        let mut changes = self.network.changes();
        let mut watch = Watch::open(&charon.record.socket).await.map_err(of_charon)?;
        let incomplete =
            || Step::Tunnel.failed("the controller gave no management IP or no child SA");
        let first = watch.tunnel().await.map_err(of_charon)?.ok_or_else(incomplete)?;
        let (address, mut bytes_in) = (first.virtual_ip, first.bytes_in);
        self.wans.confine(address).await.map_err(|error| Step::Tunnel.failed(error))?;
        let intake = route.controller.alarm_url.as_ref().and_then(|url| url.address());
        let narrowed = intake.filter(|intake| !connection::carries(&first, *intake));
        let narrowed = narrowed
            .map(|it| format!("the controller's tunnel does not lead to {it}, the alarm_url"));
        self.program.warnings.set("narrowed", narrowed);
        self.require_addresses(address, ends).await?;
        let (esp, mut uplink) = (charon.record.esp, None);
        let routed = self.restore_path(route, ends, (esp, &first), &mut uplink).await;
        routed.map_err(|error| Step::Wan.failed(error))?;
        self.report(Report::Tunnel(id, TunnelEvent::Up(address)));

        loop {
            tokio::select! {
                biased;
                exit = charon.child.wait() => return Err(of_charon(anyhow::anyhow!("charon ended: {exit}"))),
                changed = watch.changed() => changed.map_err(of_charon)?,
                _ = changes.changed() => {}
                () = tokio::time::sleep(CHECK_EVERY) => {}
            }
            let sa = watch.tunnel().await.map_err(of_charon)?.filter(|sa| sa.virtual_ip == address);
            let sa = sa.ok_or_else(|| {
                Step::Tunnel.failed("the controller closed the tunnel, or fell silent")
            })?;
            // Second, since charon removes the management IP with a tunnel that it has lost.
            self.require_addresses(address, ends).await?;
            if esp == EspIn::Kernel && xfrm::is_flushed(self.program.role.reqid).await {
                return Err(Step::Tunnel.failed("the tunnel's keys were removed from the kernel"));
            }
            // This fails while the link is down, whose return is another change.
            let _ = self.restore_path(route, ends, (esp, &sa), &mut uplink).await;
            if std::mem::replace(&mut bytes_in, sa.bytes_in) < sa.bytes_in {
                self.report(Report::Tunnel(id, TunnelEvent::Heard));
            }
        }
    }

    async fn require_addresses(&self, management_ip: IpAddr, ends: Ends) -> Result<(), StepError> {
        // If the kernel cannot be asked, the tunnel gets the benefit of the doubt.
        let Ok(present) = self.network.addresses().await else { return Ok(()) };
        if !present.contains(&ends.local) {
            return Err(Step::Wan.failed(format!("the address {} is gone", ends.local)));
        }
        if !present.contains(&management_ip) {
            return Err(Step::Tunnel.failed(format!("the management IP {management_ip} is gone")));
        }
        Ok(())
    }
}
