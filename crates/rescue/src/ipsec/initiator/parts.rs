//! Starts the parts that an attempt needs: the WANs, the rescue namespace, charon and the relay.

use std::rc::Rc;

use tokio::task::{JoinHandle, spawn_local};
use vsup_host::process::Launch;
use vsup_host::process::helper::Helper;
use vsup_model::config::Esp;
use vsup_model::route::{Route, Step, StepError};
use vsup_model::snapshot::{Controller, Credential};
use vsup_model::wan::Wan;
use vsup_policy::rounds::{Access, Attempt};

use super::Context;
use crate::ipsec::carrier::Candidate;
use crate::ipsec::charon::{Charon, ConfigDir, EspIn, Profile};
use crate::ipsec::relay::Relay;
use crate::ipsec::swanctl::{Ends, Secrets, Swanctl};
use crate::ipsec::usability::Findings;
use crate::ipsec::{program, usability};
use crate::net::namespace;
use crate::wan::Claim;
use crate::wan::rescue_namespace::RescueNamespace;

impl Context {
    /// Starts bringing up the route's WAN, if the attempt lets vsup configure WANs. The snapshot's
    /// other WANs start with it, since each may take seconds, unless they cost something.
    pub(super) fn keep_wans(&self, route: &Route, attempt: &Attempt) {
        if attempt.access != Access::Wans {
            return;
        }
        for wan in &route.snapshot.wans {
            let is_free = !wan.is_dialled() && wan.metered.is_none();
            if Some(wan) == route.wan.as_ref() || (is_free && !attempt.is_turn) {
                self.wans.keep(wan, Claim::Named);
            }
        }
        if let Some(wan) = &route.wan {
            self.wans.keep(wan, Claim::Guessed);
        }
    }

    /// Hangs up a WAN that an import has replaced, as for a new password.
    pub(super) fn hang_up_removed_wans(self: &Rc<Self>, attempt: &Attempt) -> JoinHandle<()> {
        let routes = attempt.rivals.iter().map(|(_, route)| route).chain([&attempt.route]);
        self.hang_up_all_but(routes.flat_map(|route| route.wan.iter().chain(&route.snapshot.wans)))
    }

    /// Hangs up in a task of its own, which a new command does not cancel halfway.
    pub(super) fn hang_up_all_but<'a>(
        self: &Rc<Self>,
        wanted: impl Iterator<Item = &'a Wan>,
    ) -> JoinHandle<()> {
        let wanted = Vec::from_iter(wanted.filter(|wan| wan.is_dialled()).cloned());
        let context = self.clone();
        spawn_local(async move { context.wans.hang_up(|wan| wanted.contains(wan)).await })
    }

    /// Finds out why charon failed, by starting and examining a second charon. A second one is
    /// needed because only charon's own output names a missing library or plugin, and the first
    /// charon's output is discarded during a check-in.
    pub(super) async fn explain_charon(
        self: Rc<Self>,
        route: &Route,
        error: StepError,
    ) -> StepError {
        let uses_certificates = matches!(route.snapshot.credential, Credential::Certificate(_));
        // Examine the second charon in a separate task, so that it is stopped properly even if this
        // attempt is cancelled meanwhile.
        let examined = spawn_local(async move {
            let settings = self.program.settings.borrow().clone();
            usability::examine_with(&self.program.reaper, &settings, &[], uses_certificates).await
        });
        match examined.await {
            Ok(Err(fault)) => Step::Charon.failed(fault),
            Ok(Ok(Findings { no_esp: Some(fault), .. })) => Step::Charon.failed(fault),
            Ok(Ok(_)) | Err(_) => error,
        }
    }

    pub(super) fn swanctl(
        &self,
        route: &Route,
        to: &Controller,
        ends: Option<Ends>,
    ) -> anyhow::Result<Swanctl> {
        Swanctl::new(&route.snapshot, to, ends, Secrets::Shown, self.program.role.reqid)
    }

    pub(super) fn write_swanctl(&self, route: &Route, ends: Option<Ends>) {
        let directory = self.program.dirs.run.join("swanctl");
        let written = self
            .swanctl(route, &route.controller, ends)
            .and_then(|swanctl| swanctl.write(&directory));
        self.program.warnings.set("swanctl", written.err().map(|error| format!("{error:#}")));
    }

    /// Makes the rescue namespace if there is none. One namespace serves all attempts, so that a
    /// login outlasts a lost tunnel.
    pub(super) async fn make_namespace(&self) {
        if self.namespace().is_none() {
            let made = RescueNamespace::create(self.network.clone()).await;
            let warning = made.as_ref().err().map(super::without_namespace);
            self.program.warnings.set("namespace", warning);
            self.namespace.replace(made.ok().map(Rc::new));
        }
    }

    pub(super) fn start_relay(
        &self,
        rescue: &RescueNamespace,
        candidate: &Candidate,
    ) -> anyhow::Result<Helper<Relay>> {
        let job = Relay(candidate.clone());
        let relay =
            Helper::spawn(&self.program.reaper, &job, rescue.namespace.file().try_clone()?)?;
        self.wans.claim_process(relay.process.clone());
        Ok(relay)
    }

    pub(super) async fn start_charon(
        &self,
        route: &Route,
        kernel_refused: bool,
        is_quiet: bool,
    ) -> anyhow::Result<Charon> {
        let settings = self.program.settings.borrow().clone();
        let role = &self.program.role;
        let rescue = self.namespace();
        let namespace = rescue.as_ref().map(|rescue| &rescue.namespace);
        let esp = match settings.esp {
            Esp::Auto if kernel_refused => EspIn::Userspace,
            esp => EspIn::choose(esp, namespace).await,
        };
        let program = match self.program.programs.kit() {
            Some(kit) => program::Program::of_kit(kit),
            None => program::Program::find(&settings)?,
        };
        let profile = Profile {
            ports: (0, 0),
            table: role.tables.charon,
            installs_routes: !self.routes_subnets(route, esp),
            threads: 16,
            more_plugins: &[],
            extra: Default::default(),
        };
        let dir = ConfigDir::prepare(&self.program.dirs.run, &profile, esp, program.build)?;
        let mut launch = Launch::helper();
        launch.output = if is_quiet { None } else { self.program.output.for_helper(role.log) };
        self.wans.claim_tables();
        namespace::within(namespace, || Charon::spawn(&self.program.reaper, launch, &program, &dir))
    }

    /// Whether vsup, rather than charon, must add the routes to the tunnel's subnets. With kernel
    /// ESP, charon routes those subnets by the gateway that leads to the controller. charon finds
    /// no such gateway in the rescue namespace, where it talks to a relay on loopback, or on a WAN
    /// that vsup has set up, whose routes are not in the main table.
    pub(super) fn routes_subnets(&self, route: &Route, esp: EspIn) -> bool {
        esp == EspIn::Kernel && (route.wan.is_some() || self.namespace().is_some())
    }
}
