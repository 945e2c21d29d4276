//! The store's tests. They use it as root's commands do on a host where no controller runs.

mod both;
mod changes;
#[path = "../../../../../tests/support/postgres.rs"]
mod cluster;
mod damage;
mod orders;
mod samples;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Posted};

use super::arrivals::{Arrival, Content};
use super::sql::Tx;
use super::{Store, Verify, arrivals, deliveries, enrolment};
use crate::config::ControllerConfig;
use crate::enrolment::{Branch, Enrolment};
use crate::operations::enrol::{Enroll, Issued, Rename, Revoke};
use crate::operations::files::{Backup, Export, Import, Restore};
use crate::operations::lists::{ListAudit, ListHistory};
use crate::operations::{Actor, Error, Operation, Operations, Role};
use crate::policy::ledger::{Ledger, Timing};
use crate::policy::record::BranchRecord;
use crate::policy::signs::{Caller, Sign};

const MANAGEMENT: &str = "{address: 10.255.0.1, pool: 10.255.64.0/29}";
const NONE: [&str; 0] = [];

/// A controller's config and directories. Its one consumer is an Alertmanager that gets nothing, so
/// every event stays in the queue.
struct Host {
    directory: tempfile::TempDir,
}

impl Host {
    fn give_boot_key(&self, name: &str) {
        let store = self.open();
        let known = self.branch(name);
        let give = |all: &mut Enrolment| all.set_boot_key(&store.config, &known, true);
        let change =
            |tx: &Tx| enrolment::change(tx, &store.config, "test", enrolment::Subset::All, give);
        store.database.write(change).unwrap();
    }

    fn new() -> Self {
        Self::with(MANAGEMENT, "")
    }

    fn with(management: &str, more: &str) -> Self {
        let host = Self { directory: tempfile::tempdir_in("/dev/shm").unwrap() };
        host.configure(management, more);
        host
    }

    fn configure(&self, management: &str, more: &str) {
        let root = self.directory.path().display();
        let text = format!(
            "state_dir: {root}/state\nlog_dir: {root}/log\nrun_dir: {root}/run\n\
             id: staging@example.net\naddress: 192.0.2.1\ncheck_in: 15m\n\
             alarms: [{{alertmanager: 'http://192.0.2.9:9093'}}]\nmanagement: {management}\n{more}"
        );
        self.write("config", text);
    }

    fn config(&self) -> ControllerConfig {
        ControllerConfig::load(&self.path("config")).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn try_run<O: Operation>(&self, operation: O) -> Result<O::Output, Error> {
        let operations = Operations::in_own_process(&self.path("config"))?;
        Ok(operations.run(&Actor::root("noc".into()), operation)?.output)
    }

    #[track_caller]
    fn run<O: Operation>(&self, operation: O) -> O::Output {
        self.try_run(operation).unwrap()
    }

    /// Opens the store as a controller does at its start.
    fn try_open(&self) -> Result<Store> {
        let store = Store::new(self.config().into())?;
        store.connect(Verify::Everything).map(|_| store)
    }

    #[track_caller]
    fn open(&self) -> Store {
        self.try_open().unwrap()
    }

    #[track_caller]
    fn read<T>(&self, query: impl FnOnce(&Tx) -> Result<T>) -> T {
        self.open().database.read(query).unwrap()
    }

    fn enrol(&self, name: &str) -> Issued {
        self.run(application(name))
    }

    fn label(&self, name: &str, site: &str) {
        self.run(Enroll { labels: [("site".into(), site.into())].into(), ..application(name) });
    }

    fn revoke(&self, name: &str) {
        self.run(Revoke { name: name.into() });
    }

    fn rename(&self, name: &str, new_name: &str) {
        self.run(Rename { name: name.into(), new_name: new_name.parse().unwrap() });
    }

    fn backup(&self) -> PathBuf {
        self.run(Backup { file: self.path("backup") });
        self.path("backup")
    }

    fn restore(&self, file: PathBuf) {
        self.run(Restore { file });
    }

    fn import_from(&self, peer: &Self) {
        let export = peer.run(Export {}).export;
        self.run(Import { export, file_name: String::new(), from_snapshots: false });
    }

    /// Applies a sign of life as a running controller does.
    fn hear(&self, name: &str, sign: Sign) {
        let arrival = Arrival::now(Content::sign(&self.branch(name), sign));
        let store = self.open();
        let apply = |tx: &Tx| arrivals::apply(tx, &store.config, &[arrival], Timing::Fresh);
        assert_eq!(store.database.write(apply).unwrap()[0].refusal, None);
        store.fill_cache().unwrap();
    }

    fn raise(&self, name: &str) {
        self.hear(name, posted(event(name, 1, AlarmState::Raised)));
    }

    fn enrolment(&self) -> Enrolment {
        self.read(enrolment::whole)
    }

    fn names(&self) -> Vec<String> {
        self.enrolment().branches().map(|branch| branch.name.to_string()).collect()
    }

    fn branch(&self, name: &str) -> Branch {
        self.enrolment().get(name).unwrap().clone()
    }

    fn record(&self, name: &str) -> BranchRecord {
        self.read(|tx| find(tx, name)).record
    }

    fn alarms(&self, name: &str) -> Vec<Alarm> {
        self.record(name).active().map(|latest| latest.event.alarm).collect()
    }

    fn history(&self, name: &str) -> Vec<String> {
        self.run(ListHistory { name: name.into() })
            .items
            .into_iter()
            .map(|line| line.text)
            .collect()
    }

    /// What the audit log says of the branch, the oldest entry first.
    fn audit(&self, name: &str) -> Vec<String> {
        let entries = self.run(ListAudit { branch: Some(name.into()), ..ListAudit::default() });
        entries.items.into_iter().rev().map(|entry| entry.what).collect()
    }

    /// The consumer's queue.
    fn pages(&self) -> Vec<String> {
        let store = self.open();
        let consumer = &store.config.consumer_keys()[0];
        let rows = store.database.read(|tx| deliveries::after(tx, consumer, 0)).unwrap();
        rows.iter().map(|row| page(&row.delivery.event)).collect()
    }
}

fn find(tx: &Tx, name: &str) -> Result<Ledger> {
    crate::operations::lists::find(tx, &Actor::root("noc".into()), name, Role::Viewer)
}

fn application(name: &str) -> Enroll {
    Enroll {
        name: name.parse().unwrap(),
        chassis_id: format!("SN-{name}").parse().ok(),
        hub: false,
        join: false,
        labels: [].into(),
        wans: None,
    }
}

/// An event of the alarm `branch-in-maintenance-mode`.
pub fn event(branch: &str, seq: u64, state: AlarmState) -> AlarmEvent {
    serde_json::from_value(json!({
        "id": format!("event-{seq}"), "epoch": "e", "seq": seq, "branch": branch, "chassis_id": "SN",
        "alarm": "branch-in-maintenance-mode", "severity": "critical", "text": "",
        "state": state, "time": "2026-01-05T03:12:44.120Z",
    }))
    .unwrap()
}

pub fn posted(event: AlarmEvent) -> Sign {
    Sign::Event { posted: Posted { event, output: Vec::new() }, caller: None }
}

/// The check-in of a healthy branch, which calls every 15 minutes.
pub fn check_in(caller: Option<Caller>) -> Sign {
    let report = json!({"version": "1", "interval": "15m", "services": {}, "login": "proven"});
    let check_in =
        json!({"report": report, "alarms": [], "epoch": "e", "seq": 0, "is_trial": false});
    Sign::CheckIn { check_in: serde_json::from_value(check_in).unwrap(), caller }
}

pub fn check_in_with_heartbeat() -> Sign {
    let mut sign = check_in(None);
    if let Sign::CheckIn { check_in, .. } = &mut sign {
        check_in.report.heartbeat = "1m".parse().ok();
    }
    sign
}

/// `+` for a raise or `-` for a clear, then the alarm and its branch.
pub fn page(event: &AlarmEvent) -> String {
    let sign = if event.state == AlarmState::Raised { '+' } else { '-' };
    format!("{sign}{} {}", event.alarm, event.branch)
}
