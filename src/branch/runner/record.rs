//! Records each running service's processes in `RUN_DIR`. After a crash or an upgrade of vsup, the
//! next vsup process reads these records and takes over the services without restarting them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use vsup_host::process::{Child, Identity, Tree};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys::clock;
use vsup_model::config::Config;
use vsup_model::config::service::{Kill, Kind, Stop};
use vsup_model::name::ServiceName;
use vsup_policy::branch::Supervisor;

use crate::branch::Shared;
use crate::branch::clock::Clock;

const FORMAT: Format = Format { kind: "process", version: 1 };
const SUFFIX: &str = ".run";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// vsup is checking the guarded files or running `pre_start`.
    Preparing,
    Starting,
    /// The daemon has shown that it is ready, and `post_start` is still to finish.
    Answered,
    Ready {
        since_boot: Duration,
    },
    Stopping,
}

#[derive(Serialize, Deserialize)]
struct ProcessRecord {
    boot_id: String,
    tree: Tree,
    main: Option<Identity>,
    stage: Stage,
}

pub struct Adopted {
    pub tree: Tree,
    pub main: Option<Child>,
    pub stage: Stage,
}

fn directory(shared: &Shared) -> PathBuf {
    shared.dirs.run.join("processes")
}

fn file(shared: &Shared, name: &ServiceName) -> Sealed {
    Sealed::for_this_boot(FORMAT, &directory(shared).join(format!("{name}{SUFFIX}")))
}

pub fn write(
    shared: &Shared,
    name: &ServiceName,
    tree: &Tree,
    main: Option<Identity>,
    stage: Stage,
) {
    let record = ProcessRecord { boot_id: clock::boot_id(), tree: tree.clone(), main, stage };
    let problem = file(shared, name).write(&record).err();
    shared.warn(
        &format!("record {name}"),
        problem.map(|error| format!("{name} cannot be adopted: {error:#}")),
    );
}

pub fn remove(shared: &Shared, name: &ServiceName) {
    let _ = file(shared, name).remove();
    shared.warn(&format!("record {name}"), None);
}

pub fn adopt_all(
    shared: &Rc<Shared>,
    config: &Config,
    supervisor: &mut Supervisor,
    clock: &Clock,
) -> HashMap<ServiceName, oneshot::Sender<()>> {
    let entries = std::fs::read_dir(directory(shared)).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| {
        let file_name = entry.file_name();
        file_name.to_str()?.strip_suffix(SUFFIX)?.parse().ok()
    });
    let mut runners = HashMap::new();
    for name in names.collect::<Vec<ServiceName>>() {
        let record = file(shared, &name).read::<ProcessRecord>().ok().flatten();
        let Some(ProcessRecord { tree, main, stage, .. }) =
            record.filter(|record| record.boot_id == clock::boot_id())
        else {
            remove(shared, &name);
            continue;
        };
        let main = main.and_then(|identity| Child::adopt(&shared.reaper, &identity));
        let service = config.services.iter().find(|service| service.name == name);
        let run = service.and_then(|service| service.run().cloned());
        let (Some(service), Some(run)) = (service, run) else {
            remove(shared, &name);
            if let Some(main) = main {
                stop_unknown(&name, main);
            }
            continue;
        };
        let ready_since = match stage {
            Stage::Ready { since_boot } if main.is_some() || run.kind == Kind::Oneshot => {
                Some(clock.moment(since_boot))
            }
            Stage::Preparing
            | Stage::Starting
            | Stage::Answered
            | Stage::Ready { .. }
            | Stage::Stopping => None,
        };
        if let Some(main) = &main {
            tracing::info!("adopted {name}, pid {}", main.pid());
            shared.output.adopt(&name, main.pid());
        }
        supervisor.adopt_service(clock.now().at, &name, ready_since, main.as_ref().map(Child::pid));
        let adopted = Adopted { tree, main, stage };
        runners.insert(name, super::start(shared.clone(), service.clone(), run, Some(adopted)));
    }
    // Find services that run without a record, as happens if vsup was killed between forking and
    // writing the record. They are restarted, and no failure is counted.
    let unrecorded = config
        .services
        .iter()
        .filter(|service| !runners.contains_key(&service.name))
        .filter(|service| service.run().is_some_and(|run| run.stop.kill == Kill::All));
    for (service, tree) in Tree::left_over(shared.cgroups.as_ref(), &shared.dirs.run, unrecorded) {
        let Some(run) = service.run().cloned() else { continue };
        tracing::warn!("{} runs with no record, so it is restarted", service.name);
        supervisor.adopt_service(clock.now().at, &service.name, None, None);
        let adopted = Adopted { tree, main: None, stage: Stage::Stopping };
        runners.insert(
            service.name.clone(),
            super::start(shared.clone(), service.clone(), run, Some(adopted)),
        );
    }
    runners
}

/// Stops a process that an earlier vsup left running, but whose service is not in the config.
fn stop_unknown(name: &ServiceName, mut main: Child) {
    tracing::warn!("stopping {name}, pid {}, which is not in the config", main.pid());
    let stop = Stop::default();
    tokio::task::spawn_local(async move { main.end(stop.signal.0, stop.timeout.0).await });
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, ProcessRecord);
}
