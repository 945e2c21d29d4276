//! A branch's policy joins a controller's real store, with a power cut at each step in turn.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use vsup_controller::enrolment::Enrolment;
use vsup_controller::enrolment::keys::KeyKind;
use vsup_controller::operations::enrol::Enroll;
use vsup_controller::operations::join_keys::{CreateJoinKey, ListJoinKeys};
use vsup_controller::operations::pending::{Approve, ListPending};
use vsup_controller::operations::{Actor, Operation, Operations};
use vsup_controller::store::joins::{self, Question, Verdict};
use vsup_controller::store::{Store, enrolment};
use vsup_model::alarm::Delivery;
use vsup_model::config::Config;
use vsup_model::join::{Answer, Application, BoxKey, Hardware};
use vsup_model::login::Trial;
use vsup_model::route::Step;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::branch::{
    Action, Event, JoinEvent, Prerequisites, State, Supervisor, TunnelEvent,
};
use vsup_policy::rounds::Command;

struct World {
    _directory: tempfile::TempDir,
    operations: Operations,
    store: Store,
    image: Arc<Snapshot>,
    supervisor: Supervisor,
    /// The key and the snapshot on the box's disk.
    key: Option<BoxKey>,
    snapshot: Option<Arc<Snapshot>>,
    /// The snapshot of the last tunnel through which a login was proven.
    drilled: Option<Arc<Snapshot>>,
    dialled: Option<Arc<Snapshot>>,
    now: Moment,
    /// Counts the places where the box or the controller could lose power, and says at which they do.
    steps: usize,
    cuts: [usize; 2],
    /// A wrong rule, to show that the simulation finds a box that cannot finish.
    forgets_key: bool,
}

fn hardware() -> Hardware {
    Hardware { serial: "SN-1".parse().ok(), ..Hardware::default() }
}

fn supervisor() -> Supervisor {
    Supervisor::new(
        &Config::parse(Path::new("test.yaml"), "services: {}").unwrap(),
        State::default(),
        1,
    )
}

fn run<O: Operation>(operations: &Operations, input: serde_json::Value) -> O::Output {
    let operation: O = serde_json::from_value(input).unwrap();
    operations.run(&Actor::root("noc".into()), operation).unwrap().output
}

impl World {
    fn new(cuts: [usize; 2]) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let root = directory.path().display();
        let config = directory.path().join("config");
        let text = format!(
            "state_dir: {root}/state\nlog_dir: {root}/log\nrun_dir: {root}/run\nid: staging@example.net
address: 192.0.2.1\ncheck_in: 1m\nmanagement: {{address: 10.255.0.1, pool: 10.255.64.0/24}}"
        );
        std::fs::write(&config, text).unwrap();
        let operations = Operations::in_own_process(&config).unwrap();
        let image =
            run::<CreateJoinKey>(&operations, serde_json::json!({"name": "golden", "uses": 1}));
        Self {
            image: vsup_rescue::snapshot::yaml_form::parse(&config, &image.snapshot)
                .unwrap()
                .into(),
            store: Store::new(operations.running_config().clone().into()).unwrap(),
            operations,
            _directory: directory,
            supervisor: supervisor(),
            key: None,
            snapshot: None,
            drilled: None,
            dialled: None,
            now: Moment(0),
            steps: 0,
            cuts,
            forgets_key: false,
        }
    }

    fn enrolment(&self) -> Enrolment {
        self.store.database.read(enrolment::whole).unwrap()
    }

    fn stored(&self) -> Event {
        let name = |name: &str| name.parse().unwrap();
        Event::Prerequisites(Prerequisites {
            snapshots: Vec::from_iter(
                self.snapshot.clone().map(|own| (name("BRANCH-POSTSTAGING"), own)),
            ),
            join_snapshot: Some((name("BRANCH-PRESTAGING"), self.image.clone())),
            missing: self.snapshot.is_none().then(|| Step::Snapshot.failed("none")),
            ..Prerequisites::default()
        })
    }

    fn boot(&mut self) -> VecDeque<Event> {
        self.supervisor = supervisor();
        self.key.take_if(|_| self.forgets_key);
        [self.stored(), JoinEvent::Identified(Ok(hardware())).into()].into()
    }

    fn loses_power(&mut self) -> bool {
        self.steps += 1;
        self.cuts.contains(&self.steps)
    }

    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.supervisor.deadline().filter(|at| *at <= end) {
            assert!(deadline > self.now, "the supervisor spins at {deadline:?}");
            self.now = deadline;
            self.tell([Event::Tick].into());
        }
        self.now = end;
    }

    /// The box's power may fail before each action, and before it hears how each went.
    fn tell(&mut self, mut events: VecDeque<Event>) {
        for _ in 0..10_000 {
            let Some(event) = events.pop_front() else { return };
            for action in self.supervisor.handle(Now { at: self.now, wall: WallTime(0) }, [event]) {
                if matches!(action, Action::Record(_)) {
                    continue;
                }
                let mut has_lost_power = self.loses_power();
                if !has_lost_power {
                    events.extend(self.outcome(action));
                    has_lost_power = self.loses_power();
                }
                if has_lost_power {
                    events = self.boot();
                    break;
                }
            }
        }
        panic!("the supervisor never comes to rest");
    }

    fn outcome(&mut self, action: Action) -> Vec<Event> {
        match action {
            Action::Tunnel(Command::Connect(attempt)) => {
                let snapshot = attempt.route.snapshot;
                let is_known = snapshot == self.image
                    || self.enrolment().branches().any(|it| it.identity == snapshot.id);
                self.dialled = Some(snapshot);
                let refused = TunnelEvent::Down(Step::Authentication.failed("no"));
                vec![Event::Tunnel(
                    attempt.id,
                    if is_known { TunnelEvent::Up([10, 255, 64, 1].into()) } else { refused },
                )]
            }
            Action::Tunnel(Command::Disconnect) => vec![Event::Disconnected],
            Action::LoadJoinKey(_) => {
                let key = self.key.get_or_insert_with(|| BoxKey::random().unwrap());
                vec![JoinEvent::KeyLoaded(Ok(key.clone())).into()]
            }
            Action::AskToJoin(id, signed) => {
                let answer = self.answer(signed.open().unwrap()).ok_or("no answer".into());
                vec![JoinEvent::Answered(id, answer).into()]
            }
            Action::TryLogin(id) => {
                self.drilled = self.dialled.clone();
                vec![Event::LoginTried(id, Trial::Shell)]
            }
            Action::CheckIn(id, _) if self.loses_power() => {
                vec![Event::CheckedIn(id, Err("no answer".into()))]
            }
            Action::CheckIn(id, _) => vec![Event::CheckedIn(id, Ok(Default::default()))],
            Action::StoreJoined(snapshot) => {
                assert_eq!(self.drilled.as_ref(), Some(&snapshot), "it is stored with no drill");
                self.snapshot = Some(snapshot);
                vec![self.stored(), JoinEvent::Stored(Ok(())).into()]
            }
            Action::Send { to, event } => {
                vec![Event::Delivered { to, id: event.id, outcome: Delivery::Accepted }]
            }
            Action::ListConnections(_) => vec![Event::Connections(Vec::new())],
            _ => Vec::new(),
        }
    }

    /// The controller's power may fail before its transaction commits, or before it answers.
    fn answer(&mut self, application: Application) -> Option<Answer> {
        let cuts = [self.loses_power(), self.loses_power()];
        let config = &self.store.config;
        let now = vsup_host::sys::clock::wall();
        let question =
            Question { join_key: self.image.id.clone(), application, address: None, now };
        let verdict = self.store.database.write(|tx| {
            let verdict = joins::answer(tx, config, &question).unwrap();
            anyhow::ensure!(!cuts[0], "the power has failed");
            Ok(verdict)
        });
        Some(match verdict.ok().filter(|_| !cuts[1])? {
            Verdict::Waiting(what) => Answer::Waiting(what),
            Verdict::Refused(what) => Answer::Refused(what),
            Verdict::Admitted(branch) => {
                let offer = branch.first_offer(config, &self.enrolment().common).unwrap();
                Answer::Admitted(serde_json::to_value(offer).unwrap())
            }
        })
    }

    /// Lists or approves the box, once. Says whether it ends as the one enrolled box.
    fn joins(&mut self, is_listed: bool) -> bool {
        if is_listed {
            run::<Enroll>(
                &self.operations,
                serde_json::json!({"name": "B1", "chassis_id": "SN-1", "join": true}),
            );
        }
        let boot = self.boot();
        self.tell(boot);
        if !is_listed {
            self.wait(Duration::from_secs(6));
            run::<Approve>(
                &self.operations,
                serde_json::json!({"name": "B1", "chassis_id": "SN-1"}),
            );
        }
        self.wait(Duration::from_secs(20));
        let (Some(snapshot), Some(key)) = (&self.snapshot, &self.key) else { return false };
        let enrolled = Vec::from_iter(
            self.enrolment().branches().map(|it| (it.identity.clone(), it.key_kind())),
        );
        assert_eq!(enrolled, [(snapshot.id.clone(), KeyKind::OfTheBox(key.public()))]);
        assert!(
            matches!(&snapshot.credential, Credential::Certificate(own) if Ok(&own.key) == key.as_pem().as_ref())
        );
        assert_eq!(run::<ListJoinKeys>(&self.operations, serde_json::json!({})).items[0].used, 1);
        run::<ListPending>(&self.operations, serde_json::json!({})).items.is_empty()
    }
}

fn steps_of_a_join(is_listed: bool) -> usize {
    let mut world = World::new([0, 0]);
    assert!(world.joins(is_listed) && world.steps > 15, "{} steps", world.steps);
    world.steps
}

#[test]
fn a_power_cut_on_either_side_at_each_step_of_a_join_ends_in_one_enrolled_box() {
    for is_listed in [true, false] {
        for step in 1..=steps_of_a_join(is_listed) {
            // The second cut falls into the recovery from the first.
            for cuts in [[step, 0], [step, step + 1 + step * 7 % 12]] {
                assert!(World::new(cuts).joins(is_listed), "listed: {is_listed}, cuts at {cuts:?}");
            }
        }
    }
}

#[test]
fn a_box_that_sends_its_key_before_it_has_stored_it_is_caught() {
    let is_stranded = |step| !World { forgets_key: true, ..World::new([step, 0]) }.joins(true);
    assert!((1..=steps_of_a_join(true)).any(is_stranded));
}

#[test]
fn a_flood_fills_the_list_only_to_its_limit_and_keeps_no_listed_box_out() {
    let mut world = World::new([0, 0]);
    let now = vsup_host::sys::clock::wall();
    let flood = |tx: &vsup_controller::store::sql::Tx| {
        for _ in 0..joins::MAX_PENDING + 10 {
            let key = BoxKey::random().unwrap().public();
            let application = Application { hardware: Hardware::default(), key, disk_of: None };
            let question =
                Question { join_key: world.image.id.clone(), application, address: None, now };
            joins::answer(tx, &world.store.config, &question)?;
        }
        Ok(joins::requests(tx, now)?.len())
    };
    assert_eq!(world.store.database.write(flood).unwrap(), joins::MAX_PENDING);
    world.joins(true);
    assert!(world.snapshot.is_some());
}
