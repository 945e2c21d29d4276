//! A controller's store and its review, in memory and on a fake clock.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use vsup_host::sys::clock;
use vsup_model::alarm::AlarmEvent;
use vsup_model::label::Assignment;
use vsup_model::time::{Moment, Now};
use vsup_policy::context::Context;

use crate::config::ControllerConfig;
use crate::enrolment::{Applicant, BranchId, Enrolment};
use crate::policy::ledger::{Ledger, Timing};
use crate::policy::orders::Order;
use crate::policy::presence::Presence;
use crate::policy::pulses::Pulses;
use crate::policy::signs::Sign;
use crate::review::Review;
use crate::store::arrivals::{Arrival, Content};
use crate::store::enrolment::Subset;
use crate::store::sql::Database;
use crate::store::{self, arrivals, branches, deliveries, enrolment, ledgers};

pub const ADDRESS: &str = "192.0.2.1";

pub struct Simulation {
    pub config: ControllerConfig,
    pub database: Database,
    pub presence: Presence,
    pub pulses: Mutex<Pulses>,
    pub now: Now,
    pub rng: fastrand::Rng,
    /// The id of the last delivery that the consumer has got.
    delivered: i64,
}

impl Simulation {
    pub fn new(more_config: &str) -> Self {
        let text = format!(
            "id: main@example.net\naddress: {ADDRESS}\nalarms: [{{webhook: 'http://192.0.2.9/'}}]\n\
             management: {{address: 10.255.0.1, pool: 10.255.64.0/18}}\n{more_config}"
        );
        let config = ControllerConfig::parse(Path::new("controller.yaml"), &text).unwrap();
        Self {
            presence: Presence::new(Moment(0), &config),
            pulses: Mutex::default(),
            config,
            database: store::empty(1).unwrap(),
            now: Now { at: Moment(0), wall: clock::wall() },
            rng: fastrand::Rng::with_seed(1),
            delivered: 0,
        }
    }

    pub fn change<T>(
        &mut self,
        change: impl FnOnce(&ControllerConfig, &mut Enrolment) -> Result<T>,
    ) {
        let config = &self.config;
        let change = |all: &mut Enrolment| change(config, all);
        self.database
            .write(|tx| enrolment::change(tx, config, "a test", Subset::All, change))
            .unwrap();
        // The enrolment dates its changes by the real clock.
        self.now.wall = self.now.wall.max(clock::wall());
    }

    pub fn enrol(&mut self, names: &[impl AsRef<str>]) {
        self.change(|config, all| {
            let mut free = all.free(config);
            names.iter().map(AsRef::as_ref).try_for_each(|name| {
                let applicant = Applicant::new(name.parse().unwrap(), name.parse().ok());
                all.enrol(config, &mut free, applicant).map(drop)
            })
        });
    }

    pub fn id(&self, name: &str) -> BranchId {
        self.database.read(|tx| branches::named(tx, name)).unwrap()[0]
    }

    pub fn ledger(&self, name: &str) -> Ledger {
        let id = self.id(name);
        self.database.read(|tx| ledgers::load(tx, &[id])).unwrap().remove(0)
    }

    pub fn arrive(&mut self, content: Content) {
        let arrival = Arrival { key: self.rng.u64(..), time: self.now.wall, content };
        let outcomes =
            self.database.write(|tx| arrivals::apply(tx, &self.config, &[arrival], Timing::Fresh));
        assert_eq!(outcomes.unwrap()[0].refusal, None);
    }

    pub fn hear(&mut self, name: &str, sign: Sign) {
        self.arrive(Content::Sign { branch: self.id(name), replaced_at: None, sign: sign.into() });
    }

    pub fn label(&mut self, name: &str, labels: &[(&str, &str)]) {
        self.change(|config, all| {
            let mut applicant = Applicant::new(name.parse().unwrap(), None);
            applicant.labels =
                labels.iter().map(|(name, value)| Assignment::new(name, value).unwrap()).collect();
            all.enrol(config, &mut all.free(config), applicant).map(drop)
        });
    }

    pub fn order(&mut self, name: &str, order: Order) {
        let mut ledger = self.ledger(name);
        order.apply(&mut Context::new(self.now, &mut self.rng), &mut ledger, "noc");
        self.database.write(|tx| ledgers::save(tx, &self.config, vec![ledger])).unwrap();
    }

    /// Moves the clock on, with no review.
    pub fn skip(&mut self, seconds: u64) {
        let time = Duration::from_secs(seconds);
        self.now = Now { at: self.now.at + time, wall: self.now.wall + time };
    }

    pub fn review(&mut self) {
        let Self { config, presence, pulses, now, .. } = self;
        let review = Review { config, presence, pulses, running: &[ADDRESS.into()], now: *now };
        review.run_first(&self.database).unwrap();
    }

    /// What the consumer has got since the last time.
    pub fn deliveries(&mut self) -> Vec<AlarmEvent> {
        let consumer = &self.config.consumer_keys()[0];
        let rows =
            self.database.read(|tx| deliveries::after(tx, consumer, self.delivered)).unwrap();
        self.delivered = rows.last().map_or(self.delivered, |row| row.id);
        rows.into_iter().map(|row| row.delivery.event).collect()
    }
}
