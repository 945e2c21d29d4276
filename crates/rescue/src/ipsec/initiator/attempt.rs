//! One attempt to bring a tunnel up.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;
use vsup_model::route::{NO_ANSWER, Refusal, Route, Step, StepError};
use vsup_model::snapshot::Controller;
use vsup_policy::rounds::{Attempt, AttemptId, InitiatorReport, TunnelEvent};

use super::path::Search;
use super::path_watch::Detour;
use super::race::Race;
use super::setbacks::Setback;
use super::{Driver, RelayRecord, TunnelRecord};
use crate::ipsec::carrier::Candidate;
use crate::ipsec::connection::Progress;
use crate::ipsec::swanctl::Ends;
use crate::ipsec::{connection, relay};
use crate::wan::netlink::PacketSize;

/// The minimum time allowed for a handshake, however long finding the path took.
const SHORTEST_HANDSHAKE: Duration = Duration::from_secs(4);
const PAUSES_FOR_AN_ADDRESS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(2)];

/// One handshake for charon to make: the controller and the network path to use, when its time
/// began to run, and the progress so far.
struct Call {
    route: Route,
    candidate: Candidate,
    began: Instant,
    progress: watch::Sender<Progress>,
}

impl Call {
    fn new(route: Route, candidate: Candidate, began: Instant) -> Self {
        Self { route, candidate, began, progress: Default::default() }
    }
}

/// How a call to a controller ends. `Ok` means that its tunnel came up, but should move to the
/// given better path, for the given reason. `Err` means that the handshake failed or the tunnel was lost.
pub(super) type Outcome = Result<(Detour, StepError), StepError>;

enum Lead {
    /// The first path failed. The call is `None` if there was no path for charon to dial.
    Failed(Option<Call>, StepError),
    Overtaken(Route, Candidate),
    GaveWay(Call, Box<(Detour, StepError)>),
}

impl Driver {
    /// Brings up a tunnel and keeps it up. Returns the reason once the attempt has failed, or its
    /// tunnel is lost.
    pub(super) async fn attempt(&mut self, attempt: &Attempt) -> StepError {
        let context = self.context.clone();
        let began = Instant::now();
        context.gauges.take();
        context.network.is_rescue.set(attempt.is_rescue);
        let last_up = self.last_up.take();
        if attempt.follows_one_way
            && let Some((route, candidate)) = last_up
        {
            context.setbacks.borrow_mut().note(&route, Some(&candidate), Setback::Loss);
        }
        let _ = context.hang_up_removed_wans(attempt).await;
        context.keep_wans(&attempt.route, attempt);
        context.make_namespace().await;
        let race = Race::new(&context, attempt);
        let (call, outcome) = match self.lead(attempt, &race, began).await {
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
                let error = problem
                    .unwrap_or_else(|| Step::Ike.failed("no answer before another path had one"));
                self.move_to(attempt, Detour(route, candidate), error).await
            }
        };
        self.follow(attempt, call, outcome).await
    }

    pub(super) async fn adopt(&mut self, id: AttemptId, record: &TunnelRecord) -> StepError {
        let context = self.context.clone();
        drop(context.program.output.for_helper(context.program.role.log));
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
            is_turn: false,
            is_rescue: false,
        };
        context.keep_wans(&record.route, &attempt);
        let (detour, reason) = match self.hold(&attempt, record).await {
            Ok(detour) => detour,
            Err(error) => return error,
        };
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
        // Remember the path that the tunnel leaves. It may still carry the alarm, so the attempt
        // returns to it if the alternative path fails.
        let mut left_path = None;
        loop {
            // If the controller had no management IP to give, call again. A controller with many
            // branches may prepare a branch's address only after the branch's first call.
            for pause in PAUSES_FOR_AN_ADDRESS {
                if matches!(outcome, Err(StepError { refusal: Some(Refusal::NoAddress), .. })) {
                    outcome = self.call_anew(attempt, &mut call, pause).await;
                }
            }
            let (detour, reason) = match outcome {
                Ok(better) => {
                    left_path = Some(Detour(call.route, call.candidate));
                    better
                }
                Err(mut error) => {
                    self.note_failure(&call, &error, left_path.is_some());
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
                    let detour = match left_path.take() {
                        None if error.refusal == Some(Refusal::Stalled) => {
                            context.find_detour(attempt).await
                        }
                        left_path => left_path,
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
        if let (Progress::Answered, Some(wan)) = (*call.progress.borrow(), &call.route.wan) {
            self.context.wans.report_answer(wan);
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
    async fn lead(&mut self, attempt: &Attempt, race: &Race<'_>, began: Instant) -> Lead {
        let context = self.context.clone();
        let route = &attempt.route;
        let search =
            if context.setbacks.borrow().is_empty() { Search::Quick } else { Search::Thorough };
        let found = tokio::select! {
            biased;
            found = context.direct_candidates(route, search) => found,
            (route, candidate) = race.run(None) => return Lead::Overtaken(route, candidate),
        };
        let error = match found.map(|found| context.setbacks.borrow().leader(route, found)) {
            Ok(Some(candidate)) => {
                let call = Call::new(route.clone(), candidate, began);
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
        tokio::select! {
            (route, candidate) = race.run(None) => Lead::Overtaken(route, candidate),
            () = context.out_of_time(attempt.id, began) => Lead::Failed(None, error),
        }
    }

    async fn call_anew(&mut self, attempt: &Attempt, call: &mut Call, pause: Duration) -> Outcome {
        self.tear_down(false).await;
        tokio::time::sleep(pause).await;
        let _ = self.context.restore_path(&call.route, call.candidate.ends(), &mut None).await;
        call.began = Instant::now();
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
        let shortest = tokio::time::sleep(SHORTEST_HANDSHAKE);
        let mut out_of_time = pin!(shortest.then(|()| context.out_of_time(attempt.id, call.began)));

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
            context.hold_back_rejections(candidate).await;
            let relay =
                self.relay.insert(context.start_relay(&rescue, candidate).map_err(charon_failed)?);
            // While charon starts, create the veth pair between the box and the rescue namespace. A
            // failure is ignored here, since the veth is tried again once the tunnel is up, and a
            // failure is reported then.
            let _ = rescue.veth().await;
            let way = loop {
                let report = tokio::select! {
                    report = relay.next_report() => report.map_err(|error| Step::Ike.failed(error))?,
                    () = &mut out_of_time => return Err(Step::Ike.failed(NO_ANSWER)),
                };
                match report {
                    relay::Report::Way(way) => break way,
                    bytes @ relay::Report::Bytes(_) => context.take_relay_report(bytes),
                }
            };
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
        let gauge = context.gauge_of(&record);
        connection::initiate(charon, &swanctl, credential, out_of_time, &call.progress, &gauge)
            .await?;
        self.hold(attempt, &record).await
    }
}
