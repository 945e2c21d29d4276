//! A branch's policy and two controllers' enrolments rotate a key, with power cuts at every step.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use vsup_controller::config::ControllerConfig;
use vsup_controller::enrolment::{Applicant, Branch, Enrolment};
use vsup_model::alarm::Delivery;
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::config::Config;
use vsup_model::login::Trial;
use vsup_model::route::Step;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::branch::{Action, Event, Prerequisites, State, Supervisor, TunnelEvent};
use vsup_policy::rounds::{Attempt, Command};

const NAME: &str = "B1";

struct Controller {
    config: ControllerConfig,
    /// The enrolment on the controller's disk.
    enrolment: Enrolment,
    is_up: bool,
}

struct World {
    controllers: [Controller; 2],
    supervisor: Supervisor,
    /// The snapshot on the branch's disk.
    snapshot: Arc<Snapshot>,
    /// The controller of the open tunnel, and what opened it.
    tunnel: Option<(usize, Box<Attempt>)>,
    now: Moment,
    rng: fastrand::Rng,
    /// How many of a hundred steps lose power.
    cuts: u8,
    /// A wrong rule, to show that the simulation finds a lost key.
    ends_key_on_trial: bool,
    offers_made: usize,
}

impl Controller {
    fn new(own: u8, peer: u8) -> Self {
        let text = format!(
            "id: staging@example.net\naddress: 192.0.2.{own}\npeers: [192.0.2.{peer}]\ncheck_in: 1m\n\
             management: {{address: 10.255.0.1, pool: 10.255.64.0/24}}"
        );
        Self {
            config: ControllerConfig::parse(Path::new("test.yaml"), &text).unwrap(),
            enrolment: Enrolment::default(),
            is_up: true,
        }
    }

    fn branch(&self) -> &Branch {
        self.enrolment.get(NAME).unwrap()
    }

    fn accepts(&self, snapshot: &Snapshot) -> bool {
        let is_its_key =
            |caller: &Branch| snapshot.credential == Credential::Psk(caller.key.clone());
        self.branch()
            .current_and_next_credentials()
            .any(|caller| caller.identity == snapshot.id && is_its_key(&caller))
    }
}

impl World {
    fn new(seed: u64, ends_key_on_trial: bool) -> Self {
        let [mut main, mut peer] = [Controller::new(1, 2), Controller::new(2, 1)];
        let label = || NAME.parse().unwrap();
        let applicant = Applicant::new(label(), Some(label()));
        let free = &mut main.enrolment.free(&main.config);
        let snapshot = main
            .enrolment
            .enrol(&main.config, free, applicant)
            .unwrap()
            .snapshot(&main.config, &Default::default())
            .unwrap()
            .unwrap()
            .into();
        peer.enrolment.merge(main.enrolment.clone()).unwrap();
        let rng = fastrand::Rng::with_seed(seed);
        let supervisor = supervisor(seed);
        let mut world = Self {
            controllers: [main, peer],
            supervisor,
            snapshot,
            tunnel: None,
            now: Moment(0),
            rng,
            cuts: 0,
            ends_key_on_trial,
            offers_made: 0,
        };
        world.tell(world.stored());
        world
    }

    fn stored(&self) -> Event {
        let snapshots = vec![("BRANCH-POSTSTAGING".parse().unwrap(), self.snapshot.clone())];
        Event::Prerequisites(Prerequisites { snapshots, ..Prerequisites::default() })
    }

    fn loses_power(&mut self) -> bool {
        self.rng.u8(..100) < self.cuts
    }

    fn has_working_key(&self) -> bool {
        self.controllers.iter().all(|controller| controller.accepts(&self.snapshot))
    }

    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.supervisor.deadline().filter(|at| *at <= end) {
            assert!(deadline > self.now, "the supervisor spins at {deadline:?}");
            self.now = deadline;
            self.tell(Event::Tick);
        }
        self.now = end;
    }

    /// The branch's power may fail before each action, and before it hears how each went.
    fn tell(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        for _ in 0..10_000 {
            let Some(event) = events.pop_front() else { return };
            let now = Now { at: self.now, wall: WallTime(0) };
            for action in self.supervisor.handle(now, [event]) {
                let mut has_lost_power = self.loses_power();
                if !has_lost_power {
                    events.extend(self.outcome(action));
                    has_lost_power = self.loses_power();
                }
                if has_lost_power {
                    self.supervisor = supervisor(self.rng.u64(..));
                    self.tunnel = None;
                    events = [self.stored()].into();
                    break;
                }
            }
        }
        panic!("the supervisor never comes to rest");
    }

    fn outcome(&mut self, action: Action) -> Vec<Event> {
        match action {
            Action::Tunnel(Command::Connect(attempt)) => {
                let at = usize::from(attempt.route.controller.key().0.contains("192.0.2.2"));
                let controller = &self.controllers[at];
                let id = attempt.id;
                if !controller.is_up || !controller.accepts(&attempt.route.snapshot) {
                    return vec![Event::Tunnel(id, TunnelEvent::Down(Step::Ike.failed("no")))];
                }
                self.tunnel = Some((at, attempt));
                vec![Event::Tunnel(id, TunnelEvent::Up(controller.branch().management_ip))]
            }
            Action::Tunnel(Command::Disconnect) => {
                self.tunnel = None;
                vec![Event::Disconnected]
            }
            Action::TryLogin(id) => vec![Event::LoginTried(id, Trial::Shell)],
            Action::CheckIn(id, check_in) => {
                vec![Event::CheckedIn(id, self.answer(&check_in).ok_or("no answer".into()))]
            }
            Action::StoreSnapshot(update) => {
                self.snapshot = update.snapshot;
                vec![self.stored(), Event::SnapshotStored(Ok(()))]
            }
            Action::Send { to, event } => {
                vec![Event::Delivered { to, id: event.id, outcome: Delivery::Accepted }]
            }
            Action::ListConnections(_) => vec![Event::Connections(Vec::new())],
            _ => Vec::new(),
        }
    }

    /// The controller's power may fail before it has stored anything, or before it answers.
    fn answer(&mut self, check_in: &CheckIn) -> Option<Answer> {
        let cuts = [self.loses_power(), self.loses_power()];
        let (at, attempt) = self.tunnel.as_ref()?;
        let controller = &mut self.controllers[*at];
        let id = &attempt.route.snapshot.id;
        controller.is_up &= !cuts[0];
        let branch = controller.is_up.then(|| controller.branch().clone())?;
        let moved_to = branch.moved_to(check_in, |next_id| *next_id == **id);
        if let Some(id) = moved_to.or(self.ends_key_on_trial.then_some(id)) {
            controller.enrolment.finish_rotation(NAME, id);
        }
        controller.is_up &= !cuts[1];
        let offer = branch.offer(&controller.config, &controller.enrolment.common, check_in, id);
        self.offers_made += usize::from(offer.is_some());
        let snapshot = offer.map(|offer| serde_json::to_value(offer).unwrap());
        controller.is_up.then_some(Answer { snapshot, ..Answer::default() })
    }

    fn export(&mut self, from: usize) {
        let export = self.controllers[from].enrolment.clone();
        self.controllers[1 - from].enrolment.merge(export).unwrap();
    }

    /// Says whether the stored key worked throughout.
    fn rotate(&mut self) -> bool {
        let old = self.snapshot.clone();
        let Controller { config, enrolment, .. } = &mut self.controllers[0];
        enrolment.rotate(config, NAME).unwrap();
        self.cuts = self.rng.u8(1..15);
        for _ in 0..40 {
            let choice = self.rng.u8(..8);
            let at = self.rng.usize(..2);
            match choice {
                0 => self.export(at),
                1 => self.controllers[at].is_up = false,
                _ => self.controllers[at].is_up = true,
            }
            self.wait(Duration::from_secs(20));
            if !self.has_working_key() {
                return false;
            }
        }
        self.cuts = 0;
        for controller in &mut self.controllers {
            controller.is_up = true;
        }
        self.export(0);
        self.wait(Duration::from_secs(300));
        assert!(
            self.controllers.iter().all(|controller| !controller.accepts(&old)),
            "the old key has not ended"
        );
        self.has_working_key()
    }
}

fn supervisor(seed: u64) -> Supervisor {
    Supervisor::new(
        &Config::parse(Path::new("test.yaml"), "services: {}").unwrap(),
        State::default(),
        seed,
    )
}

#[test]
fn a_power_cut_on_either_side_at_any_step_leaves_a_key_that_every_controller_takes() {
    for seed in vsup_testing::seeds(0..300) {
        let mut world = World::new(seed, false);
        assert!(world.rotate() && world.rotate(), "seed {seed}");
    }
}

#[test]
fn a_key_that_ends_before_the_new_one_is_stored_is_caught() {
    assert!((0..300).any(|seed| !World::new(seed, true).rotate()));
}

#[test]
fn a_check_in_gets_an_offer_only_after_a_change_on_either_side() {
    let mut world = World::new(1, false);
    let settle = |world: &mut World| {
        world.offers_made = 0;
        world.wait(Duration::from_secs(600));
        assert!(world.offers_made > 0);
        world.offers_made = 0;
        world.wait(Duration::from_secs(600));
        assert_eq!(world.offers_made, 0);
    };
    settle(&mut world);

    let imported = world.snapshot.clone();
    let interval = Some("2m".parse().unwrap());
    for controller in &mut world.controllers {
        controller.config.check_in = interval;
    }
    settle(&mut world);
    assert_eq!(world.snapshot.check_in, interval);

    world.snapshot = imported;
    world.tell(world.stored());
    settle(&mut world);
    assert_eq!(world.snapshot.check_in, interval);
}
