//! Generates a random branch: its config, snapshots and alarm consumers.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use vsup_model::config::Config;
use vsup_model::config::service::{Restart, Service};
use vsup_model::name::ServiceName;
use vsup_model::route::Step;
use vsup_model::snapshot::Snapshot;

use super::super::world::{config, snapshot};
use crate::alarm_queue::ConsumerKey;
use crate::branch::{Consumer, Prerequisites};

pub const CONTROLLERS: [&str; 3] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
pub const WANS: [&str; 3] = ["wan0", "wan1", "wan2"];
pub const CONSUMERS: [&str; 2] = ["webhook", "alertmanager"];
const SERVICES: [&str; 4] = ["a", "b", "c", "d"];

/// Parsed once, since parsing would take longer than a seed does.
static SAMPLE: LazyLock<Config> = LazyLock::new(|| {
    config(
        "maintenance: {reachable: {tcp: '192.0.2.9:80', failures: 2}}
services:
  plain: {command: x}
  other: {command: y}
  oneshot: {command: x, type: oneshot}
  checked: {command: x, health: {tcp: '127.0.0.1:80', failures: 3}}
",
    )
});
static FULL_SNAPSHOT: LazyLock<Arc<Snapshot>> = LazyLock::new(|| snapshot(&CONTROLLERS, &WANS));

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

fn seconds(rng: &mut Rng, choices: &[u64]) -> Duration {
    Duration::from_secs(pick(rng, choices))
}

pub fn service_name(rng: &mut Rng) -> ServiceName {
    pick(rng, &SERVICES).parse().unwrap()
}

pub fn draw_config(rng: &mut Rng) -> Config {
    let mut config = SAMPLE.clone();
    draw_settings(rng, &mut config);
    config.services.clear();
    for name in &SERVICES[..rng.usize(1..=SERVICES.len())] {
        let service = draw_service(rng, name.parse().unwrap(), &config.services);
        config.services.push(Arc::new(service));
    }
    config
}

/// One edit, as before a reload: to the settings, or a service added, redrawn or removed.
pub fn edit_config(rng: &mut Rng, config: &mut Config) {
    if rng.u8(..4) == 0 {
        return draw_settings(rng, config);
    }
    let name = service_name(rng);
    let services = &mut config.services;
    services.retain(|service| service.name != name);
    if services.is_empty() || rng.u8(..4) > 0 {
        let at = services.partition_point(|service| service.name < name);
        services.insert(at, Arc::new(draw_service(rng, name, &services[..at])));
    } else {
        for service in services {
            Arc::make_mut(service).needs.retain(|need| *need != name);
        }
    }
}

fn draw_settings(rng: &mut Rng, config: &mut Config) {
    let settings = &mut config.maintenance;
    settings.restarts = pick(rng, &[1, 2, 4, 4]);
    settings.window = seconds(rng, &[30, 300, 900]);
    settings.unready_for = seconds(rng, &[60, 300, 900]);
    settings.recover_after = seconds(rng, &[10, 60, 300]);
    settings.wan_turn = seconds(rng, &[30, 180, 600]);
    let has_reachable = rng.u8(..3) == 0;
    settings.reachable = if has_reachable { SAMPLE.maintenance.reachable.clone() } else { None };
    settings.drill_every = (rng.u8(..4) == 0).then(|| seconds(rng, &[600, 1800]));
}

fn draw_service(rng: &mut Rng, name: ServiceName, earlier: &[Arc<Service>]) -> Service {
    Service {
        name,
        critical: rng.u8(..4) > 0,
        owns_wan: rng.u8(..5) == 0,
        needs: earlier.iter().filter(|_| rng.u8(..5) < 2).map(|need| need.name.clone()).collect(),
        restart: Restart {
            delay: seconds(rng, &[1, 5]),
            max_delay: seconds(rng, &[30, 60, 120]),
            reset_after: seconds(rng, &[10, 60]),
        },
        start_timeout: seconds(rng, &[20, 90]),
        after: Vec::new(),
        reload: None,
        manager: pick(rng, &SAMPLE.services).manager.clone(),
    }
}

pub fn draw_prerequisites(rng: &mut Rng) -> Prerequisites {
    let mut snapshots = Vec::new();
    for name in &["BRANCH-POSTSTAGING", "BRANCH-PRESTAGING"][..rng.usize(1..=2)] {
        let mut snapshot = Snapshot::clone(&FULL_SNAPSHOT);
        rng.shuffle(&mut snapshot.controllers);
        snapshot.controllers.truncate(rng.usize(1..=CONTROLLERS.len()));
        snapshot.wans.truncate(rng.usize(..=WANS.len()));
        snapshots.push((name.parse().unwrap(), Arc::new(snapshot)));
    }
    let consumers = CONSUMERS.iter().filter(|_| rng.bool()).map(|name| Consumer {
        key: ConsumerKey(name.to_string()),
        label: name.to_string(),
        needs_resends: *name == "alertmanager",
    });
    Prerequisites {
        join_snapshot: None,
        next_key: None,
        snapshots,
        missing: None,
        hostname: "host".into(),
        consumers: consumers.collect(),
    }
}

/// A copy of `prerequisites` with no charon, or with no snapshot.
pub fn damage(rng: &mut Rng, prerequisites: &Prerequisites) -> Prerequisites {
    let mut damaged = prerequisites.clone();
    damaged.missing = Some(Step::Charon.failed("no charon"));
    if rng.bool() {
        damaged.snapshots.clear();
        damaged.missing = Some(Step::Snapshot.failed("no snapshot"));
    }
    damaged
}
