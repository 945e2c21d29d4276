//! One attempt to bring a tunnel up.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Context, Driver, Record, RelayRecord};
use crate::config::Esp;
use crate::ipsec::charon::{self, Charon, ConfigDir, EspIn, Profile};
use crate::ipsec::relay::{self, Relay};
use crate::ipsec::rounds::{Access, AttemptId};
use crate::ipsec::swanctl::{Ends, Secrets, Swanctl};
use crate::ipsec::{connection, vici};
use crate::model::route::{Refusal, Route, Step, StepError};
use crate::net::namespace;
use crate::process::Launch;
use crate::process::helper::Helper;
use crate::wan::carrier::Path;
use crate::wan::rescue_namespace::RescueNamespace;

const ATTEMPT: Duration = Duration::from_secs(10);
/// However long the path took to find, a handshake gets this much.
const SHORTEST_HANDSHAKE: Duration = Duration::from_secs(4);
const PAUSES_FOR_AN_ADDRESS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(2)];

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
        tracing::info!("adopted charon, pid {}", record.charon.process.pid);
        let Err(error) = self.hold(id, &record.route, record.ends).await;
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
        context.make_namespace().await;
        let tries = self.tries.get(&route.to_string()).copied().unwrap_or_default();
        let path = context.find_path(route, tries, deadline).await;
        let ends_of = |path: &Path| Ends { local: path.local, remote: path.remote };
        let swanctl = |ends| {
            let reqid = context.program.role.reqid;
            let swanctl =
                Swanctl::new(&route.snapshot, &route.controller, ends, Secrets::Shown, reqid);
            swanctl.map_err(|error| Step::Snapshot.failed(error))
        };
        // Written even with no path, for an operator to look at.
        let written = swanctl(path.as_ref().ok().map(ends_of))?
            .write(&context.program.dirs.run.join("swanctl"));
        context.program.warnings.set("swanctl", written.err().map(|error| format!("{error:#}")));
        let (path, of_charon) = (path?, |error| Step::Charon.failed(error));

        let charon = context.start_charon(route, self.kernel_refused).await.map_err(of_charon)?;
        let (charon, ends) = (self.charon.insert(charon), ends_of(&path));
        let mut record = Record {
            charon: charon.record.clone(),
            route: route.clone(),
            access,
            ends,
            relay: None,
        };
        context.store(record.clone());
        let mut dialled = ends;
        if let Some(rescue) = context.namespace() {
            let relay =
                self.relay.insert(context.start_relay(&rescue, route, path).map_err(of_charon)?);
            // Made while charon starts. A failure comes again, and is told, once the tunnel is up.
            let _ = rescue.veth().await;
            let way =
                vici::within(vici::REPLY_TIMEOUT, relay.next_report()).await.map_err(of_charon)?;
            record.relay = Some(RelayRecord { process: relay.process.clone(), way });
            context.store(record);
            dialled = Ends { local: relay::ADDRESS, remote: relay::ADDRESS };
        }
        let deadline = deadline.max(Instant::now() + SHORTEST_HANDSHAKE);
        connection::initiate(
            charon,
            &swanctl(Some(dialled))?,
            &route.snapshot.credential,
            deadline,
        )
        .await?;
        self.hold(id, route, ends).await
    }
}

impl Context {
    /// One serves all attempts, so that a login outlasts a lost tunnel.
    async fn make_namespace(&self) {
        if self.namespace().is_none() {
            let made = RescueNamespace::create(self.network.clone()).await;
            let warning = made.as_ref().err().map(super::without_namespace);
            self.program.warnings.set("namespace", warning);
            self.namespace.replace(made.ok().map(Rc::new));
        }
    }

    fn start_relay(
        &self,
        rescue: &RescueNamespace,
        route: &Route,
        path: Path,
    ) -> anyhow::Result<Helper<Relay>> {
        let job = Relay { path, port: route.controller.port.map(u16::from) };
        let relay =
            Helper::spawn(&self.program.reaper, &job, rescue.namespace.file().try_clone()?)?;
        self.wans.claim_process(relay.process.clone());
        Ok(relay)
    }

    async fn start_charon(&self, route: &Route, kernel_refused: bool) -> anyhow::Result<Charon> {
        let (settings, role) = (self.program.settings.borrow().clone(), &self.program.role);
        let rescue = self.namespace();
        let namespace = rescue.as_ref().map(|it| &it.namespace);
        let esp = match settings.esp {
            Esp::Auto if kernel_refused => EspIn::Userspace,
            esp => EspIn::choose(esp, namespace).await,
        };
        let program = charon::find(&settings)?;
        let profile = Profile {
            ports: (0, 0),
            table: role.tables.charon,
            installs_routes: !self.routes_subnets(route, esp),
            threads: 16,
            more_plugins: &[],
            extra: Default::default(),
        };
        let dir = ConfigDir::prepare(&self.program.dirs.run, &profile, esp)?;
        let mut launch = Launch::helper();
        launch.output = self.program.output.for_helper(role.log);
        self.wans.claim_tables();
        namespace::within(namespace, || Charon::spawn(&self.program.reaper, launch, &program, &dir))
    }

    /// With kernel ESP, charon routes the tunnel's subnets by the gateway to the controller. A relay
    /// has none, and on a WAN that vsup has set up, the main table does not lead to it.
    pub(super) fn routes_subnets(&self, route: &Route, esp: EspIn) -> bool {
        esp == EspIn::Kernel && (route.wan.is_some() || self.namespace().is_some())
    }
}
