//! One attempt to bring a tunnel up.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use vsup_host::process::Launch;
use vsup_host::process::helper::Helper;
use vsup_model::config::Esp;
use vsup_model::route::{NO_ANSWER, Refusal, Route, Step, StepError};
use vsup_model::snapshot::{Controller, Credential};
use vsup_policy::rounds::{Access, Attempt, AttemptId, InitiatorReport, TunnelEvent};

use super::narrow_path::{DROPS_FULL_SIZE, Detour};
use super::path::Search;
use super::race::Race;
use super::setbacks::Setback;
use super::{Context, Driver, RelayRecord, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::charon::{Charon, ConfigDir, EspIn, Profile};
use crate::ipsec::connection::Progress;
use crate::ipsec::relay::Relay;
use crate::ipsec::swanctl::{Ends, Secrets, Swanctl};
use crate::ipsec::usability::Findings;
use crate::ipsec::{charon, connection, relay, usability};
use crate::kit;
use crate::net::namespace;
use crate::wan::Claim;
use crate::wan::netlink::PacketSize;
use crate::wan::rescue_namespace::RescueNamespace;

const ATTEMPT: Duration = Duration::from_secs(10);
/// The minimum time allowed for a handshake, however long finding the path took.
const SHORTEST_HANDSHAKE: Duration = Duration::from_secs(4);
const PAUSES_FOR_AN_ADDRESS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(2)];

/// One handshake for charon to make: the controller and the network path to use, the deadline, and
/// the progress so far.
struct Call {
    route: Route,
    candidate: Candidate,
    deadline: Instant,
    progress: watch::Sender<Progress>,
}

impl Call {
    fn new(route: Route, candidate: Candidate, deadline: Instant) -> Self {
        Self { route, candidate, deadline, progress: Default::default() }
    }
}

/// How a call to a controller ends. `Ok` means that its tunnel came up, but should move to the
/// given better path. `Err` means that the handshake failed or the tunnel was lost.
type Outcome = Result<Detour, StepError>;

enum Lead {
    /// The first path failed. The call is `None` if there was no path for charon to dial.
    Failed(Option<Call>, StepError),
    Overtaken(Route, Candidate),
    GaveWay(Call, Box<Detour>),
}

impl Driver {
    /// Brings up a tunnel and keeps it up. Returns the reason once the attempt has failed, or its
    /// tunnel is lost.
    pub(super) async fn attempt(&mut self, attempt: &Attempt) -> StepError {
        let context = self.context.clone();
        let deadline = Instant::now() + ATTEMPT;
        let last_up = self.last_up.take();
        if attempt.follows_one_way
            && let Some((route, candidate)) = last_up
        {
            context.setbacks.borrow_mut().note(&route, Some(&candidate), Setback::Loss);
        }
        context.keep_wans(&attempt.route, attempt.access);
        context.make_namespace().await;
        let race = Race::new(&context, attempt, deadline);
        let (call, outcome) = match self.lead(attempt, &race, deadline).await {
            Lead::Failed(call, mut error) => {
                if error.cause == NO_ANSWER
                    && let Some(call) = &call
                    && let Some(fault) = context.network.fault_on(&call.candidate.path).await
                {
                    error = Step::Wan.failed(fault);
                }
                if let Some(problem) = race.tls_problem.take() {
                    error.cause.push_str(&format!(", and {problem}"));
                }
                let Some(call) = call else {
                    context.setbacks.borrow_mut().note(&attempt.route, None, Setback::Silence);
                    return error;
                };
                (call, Err(error))
            }
            Lead::GaveWay(call, detour) => (call, Ok(*detour)),
            Lead::Overtaken(route, candidate) => {
                let problem = attempt.route.wan.as_ref().and_then(|wan| context.wans.problem(wan));
                let error = match problem {
                    Some(problem) => Step::Wan.failed(problem),
                    None => Step::Ike.failed("no answer before another path had one"),
                };
                self.move_to(attempt, Detour(route, candidate), error).await
            }
        };
        self.follow(attempt, call, outcome).await
    }

    pub(super) async fn adopt(&mut self, id: AttemptId, record: &TunnelRecord) -> StepError {
        let context = self.context.clone();
        drop(context.program.output.for_helper(context.program.role.log));
        context.keep_wans(&record.route, record.access);
        tracing::info!("adopted charon, pid {}", record.charon.process.pid);
        // Reset the packet size, since the previous vsup may have reduced it. The path is probed
        // again.
        context.resize_packets(PacketSize::Full).await;
        let attempt = Attempt {
            id,
            access: record.access,
            route: record.route.clone(),
            rivals: Vec::new(),
            follows_one_way: false,
            is_quiet: false,
            proves_path_first: false,
        };
        let detour = match self.hold(&attempt, record).await {
            Ok(detour) => detour,
            Err(error) => return error,
        };
        let reason = Step::Tunnel.failed(DROPS_FULL_SIZE);
        let (call, outcome) = self.move_to(&attempt, detour, reason).await;
        self.follow(&attempt, call, outcome).await
    }

    /// Continues an attempt after `call` has ended with `outcome`. Dials one path after another,
    /// for as long as each outcome leaves another path to try, and returns the last error.
    async fn follow(
        &mut self,
        attempt: &Attempt,
        mut call: Call,
        mut outcome: Outcome,
    ) -> StepError {
        let context = self.context.clone();
        // Remember a path that drops large packets. It can still carry the alarm, so the attempt
        // returns to it if the alternative path fails.
        let mut narrow_path = None;
        loop {
            // If the controller had no management IP to give, call again. A controller with many
            // branches may prepare a branch's address only after the branch's first call.
            for pause in PAUSES_FOR_AN_ADDRESS {
                if matches!(outcome, Err(StepError { refusal: Some(Refusal::NoAddress), .. })) {
                    outcome = self.call_anew(attempt, &mut call, pause).await;
                }
            }
            let (detour, reason) = match outcome {
                Ok(detour) => {
                    narrow_path = Some(Detour(call.route, call.candidate));
                    (detour, Step::Tunnel.failed(DROPS_FULL_SIZE))
                }
                Err(mut error) => {
                    self.note_failure(&call, &error, narrow_path.is_some());
                    if self.last_up.is_some() {
                        self.failed_handshakes = 0;
                        return error;
                    }
                    if error.step == Step::Charon && context.program.programs.kit().is_none() {
                        error = context.clone().explain_charon(&call.route, error).await;
                    }
                    let was_answered = *call.progress.borrow() == Progress::Answered;
                    if self.falls_back(&error, was_answered).await {
                        outcome =
                            Box::pin(self.call_anew(attempt, &mut call, Duration::ZERO)).await;
                        continue;
                    }
                    if error.step == Step::Charon {
                        return error;
                    }
                    // A path that drops large packets can stall the handshake, so look for another
                    // path.
                    let detour = match narrow_path.take() {
                        None if error.refusal == Some(Refusal::Stalled) => {
                            context.find_detour(attempt).await
                        }
                        way_back => way_back,
                    };
                    let Some(detour) = detour else { return error };
                    (detour, error)
                }
            };
            (call, outcome) = self.move_to(attempt, detour, reason).await;
        }
    }

    async fn move_to(
        &mut self,
        attempt: &Attempt,
        Detour(route, candidate): Detour,
        reason: StepError,
    ) -> (Call, Outcome) {
        let event = TunnelEvent::Overtaken(route.clone().into(), reason);
        self.context.report(InitiatorReport::Tunnel(attempt.id, event));
        self.context.detours.send_replace(());
        self.last_up = None;
        let mut call = Call::new(route, candidate, Instant::now());
        let outcome = Box::pin(self.call_anew(attempt, &mut call, Duration::ZERO)).await;
        (call, outcome)
    }

    fn note_failure(&mut self, call: &Call, error: &StepError, is_detour: bool) {
        if error.step == Step::Authentication {
            let context = self.context.clone();
            tokio::task::spawn_local(async move { context.revocation_lists.fetch_again().await });
        }
        // Track whether the kernel refused the ESP keys, which makes the next charon use userspace
        // ESP. If charon itself failed, userspace ESP is no help, so clear the flag and try kernel
        // ESP again next time.
        self.kernel_refused &= error.step != Step::Charon;
        self.kernel_refused |= error.refusal == Some(Refusal::KernelEsp);
        if self.last_up.is_some() || error.step == Step::Charon {
            return;
        }
        let setback = match *call.progress.borrow() {
            // This alternative path has answered a probe, so record its failure as packet loss, not
            // silence. The search for alternatives does not skip silent paths, so it would give up
            // a working tunnel for this same path again.
            Progress::Starting | Progress::Sent if is_detour => Setback::Loss,
            Progress::Starting | Progress::Sent => Setback::Silence,
            Progress::Answered if error.refusal == Some(Refusal::Stalled) => Setback::Loss,
            Progress::Answered => Setback::Refusal,
        };
        self.context.setbacks.borrow_mut().note(&call.route, Some(&call.candidate), setback);
    }

    /// Runs the first handshake of an attempt. charon dials the best candidate path at once, so
    /// that a working path is not delayed by a probe. While charon gets no answer, `race` probes
    /// the other paths, and one that answers first takes over.
    async fn lead(&mut self, attempt: &Attempt, race: &Race<'_>, deadline: Instant) -> Lead {
        let context = self.context.clone();
        let route = &attempt.route;
        let search =
            if context.setbacks.borrow().is_empty() { Search::Quick } else { Search::Thorough };
        let found = tokio::select! {
            biased;
            found = context.direct_candidates(route, search, deadline) => found,
            (route, candidate) = race.run(None) => return Lead::Overtaken(route, candidate),
        };
        let error = match found.map(|found| context.setbacks.borrow().leader(route, found)) {
            Ok(Some(candidate)) => {
                let call = Call::new(route.clone(), candidate, deadline);
                let mut progress = call.progress.subscribe();
                let unanswered = async {
                    let _ = progress.wait_for(|stage| *stage >= Progress::Sent).await;
                    tokio::select! {
                        biased;
                        _ = progress.wait_for(|stage| *stage == Progress::Answered).map(drop) => {}
                        winner = race.run(Some(&call.candidate)) => return winner,
                    }
                    race.tls_problem.take();
                    pending().await
                };
                let outcome = tokio::select! {
                    biased;
                    outcome = self.bring_up(attempt, &call) => outcome,
                    (route, candidate) = unanswered => return Lead::Overtaken(route, candidate),
                };
                return match outcome {
                    Ok(detour) => Lead::GaveWay(call, detour.into()),
                    Err(error) => Lead::Failed(Some(call), error),
                };
            }
            Ok(None) => Step::Ike.failed(NO_ANSWER),
            Err(error) => {
                // Write swanctl.conf even though there is no path, for an operator to look at.
                context.write_swanctl(route, None);
                if context.proxies(route).is_empty()
                    || route.wan.as_ref().is_some_and(|wan| context.wans.problem(wan).is_some())
                {
                    return Lead::Failed(None, error);
                }
                error
            }
        };
        match timeout_at(deadline, race.run(None)).await {
            Ok((route, candidate)) => Lead::Overtaken(route, candidate),
            Err(_) => Lead::Failed(None, error),
        }
    }

    async fn call_anew(&mut self, attempt: &Attempt, call: &mut Call, pause: Duration) -> Outcome {
        self.tear_down(false).await;
        tokio::time::sleep(pause).await;
        let _ = self.context.restore_path(&call.route, call.candidate.ends(), &mut None).await;
        call.deadline = Instant::now() + ATTEMPT;
        call.progress = Default::default();
        self.bring_up(attempt, call).await
    }

    async fn bring_up(&mut self, attempt: &Attempt, call: &Call) -> Outcome {
        let context = self.context.clone();
        let charon_failed = |error| Step::Charon.failed(error);
        let Call { route, candidate, .. } = call;
        let ends = candidate.ends();
        let is_direct = candidate.transport.proxy().is_none();
        context.write_swanctl(route, is_direct.then_some(ends));
        let deadline = call.deadline.max(Instant::now() + SHORTEST_HANDSHAKE);

        let charon = context
            .start_charon(route, self.kernel_refused, attempt.is_quiet)
            .await
            .map_err(charon_failed)?;
        let charon = self.charon.insert(charon);
        let mut record = TunnelRecord {
            charon: charon.record.clone(),
            route: route.clone(),
            access: attempt.access,
            ends,
            relay: None,
            candidate: Some(candidate.clone()),
        };
        context.store(record.clone());
        // While charon starts, block the box's other users from the controllers' alarm intakes (the
        // HTTP ports for alarms). A failure must not stop a rescue, so it is only a warning in
        // `status`.
        let _ = context.guard_intakes(route).await;
        let mut dialled = ends;
        if let Some(rescue) = context.namespace() {
            let relay =
                self.relay.insert(context.start_relay(&rescue, candidate).map_err(charon_failed)?);
            // While charon starts, create the veth pair between the box and the rescue namespace. A
            // failure is ignored here, since the veth is tried again once the tunnel is up, and a
            // failure is reported then.
            let _ = rescue.veth().await;
            let report = timeout_at(deadline, relay.next_report()).await;
            let report = report.map_err(|_| Step::Ike.failed(NO_ANSWER))?;
            let way = report.map_err(|error| Step::Ike.failed(error))?;
            record.relay = Some(RelayRecord { process: relay.process.clone(), way });
            context.store(record.clone());
            dialled = Ends { local: relay::ADDRESS, remote: relay::ADDRESS };
        }
        let controller =
            Controller { port: candidate.transport.remote_port(), ..route.controller.clone() };
        let swanctl = context.swanctl(route, &controller, Some(dialled));
        let mut swanctl = swanctl.map_err(|error| Step::Snapshot.failed(error))?;
        swanctl.revocation_lists = context.revocation_lists.all();
        let credential = &route.snapshot.credential;
        connection::initiate(charon, &swanctl, credential, deadline, &call.progress).await?;
        self.hold(attempt, &record).await
    }
}

impl Context {
    /// Starts bringing up the snapshot's WANs and the route's own WAN, if `access` lets vsup
    /// configure WANs. They all start at once, since each may take seconds to come up.
    pub(super) fn keep_wans(&self, route: &Route, access: Access) {
        if access == Access::Wans {
            self.wans.keep(&route.snapshot.wans, Claim::Named);
            self.wans.keep(route.wan.as_slice(), Claim::Guessed);
        }
    }

    /// Finds out why charon failed, by starting and examining a second charon. A second one is
    /// needed because only charon's own output names a missing library or plugin, and the first
    /// charon's output is discarded during a check-in.
    async fn explain_charon(self: Rc<Self>, route: &Route, error: StepError) -> StepError {
        let uses_certificates = matches!(route.snapshot.credential, Credential::Certificate(_));
        // Examine the second charon in a separate task, so that it is stopped properly even if this
        // attempt is cancelled meanwhile.
        let examined = tokio::task::spawn_local(async move {
            let settings = self.program.settings.borrow().clone();
            usability::examine_with(&self.program.reaper, &settings, &[], uses_certificates).await
        });
        match examined.await {
            Ok(Err(fault)) => Step::Charon.failed(fault),
            Ok(Ok(Findings { no_esp: Some(fault), .. })) => Step::Charon.failed(fault),
            Ok(Ok(_)) | Err(_) => error,
        }
    }

    fn swanctl(
        &self,
        route: &Route,
        to: &Controller,
        ends: Option<Ends>,
    ) -> anyhow::Result<Swanctl> {
        Swanctl::new(&route.snapshot, to, ends, Secrets::Shown, self.program.role.reqid)
    }

    fn write_swanctl(&self, route: &Route, ends: Option<Ends>) {
        let directory = self.program.dirs.run.join("swanctl");
        let written = self
            .swanctl(route, &route.controller, ends)
            .and_then(|swanctl| swanctl.write(&directory));
        self.program.warnings.set("swanctl", written.err().map(|error| format!("{error:#}")));
    }

    /// Makes the rescue namespace if there is none. One namespace serves all attempts, so that a
    /// login outlasts a lost tunnel.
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
        candidate: &Candidate,
    ) -> anyhow::Result<Helper<Relay>> {
        let job = Relay(candidate.clone());
        let relay =
            Helper::spawn(&self.program.reaper, &job, rescue.namespace.file().try_clone()?)?;
        self.wans.claim_process(relay.process.clone());
        Ok(relay)
    }

    async fn start_charon(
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
            Some(kit) => kit.command(kit::CHARON),
            None => charon::command(&settings)?,
        };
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
