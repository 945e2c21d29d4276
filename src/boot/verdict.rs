//! `vsup boot check`: decides whether the boot loader should keep the system that has booted.

use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use vsup_host::cli::{Session, out};
use vsup_host::ipc::Refusal;
use vsup_host::ipc::client::Unanswered;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::login::LoginState;
use vsup_model::route::Step;
use vsup_model::status::{DrillReport, Mode, ServiceState, ServiceStatus, Status};
use vsup_model::text::fingerprint;
use vsup_policy::branch::Order;
use vsup_rescue::snapshot::Store;

use super::attendance::Attendance;
use super::{boot_entry, kernel_value};
use crate::branch::protocol::Request;
use crate::programs;

const FORMAT: Format = Format { kind: "boot-checks", version: 1 };
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
const DRILL_TIMEOUT: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const DRILL_EVERY: Duration = Duration::from_secs(15);
const LAST_RESORT_DRILL_EVERY: Duration = Duration::from_secs(300);
const REMEMBERED_SYSTEMS: usize = 8;
/// How many boots in a row may end in a reboot: three tries each, of a new system and an old one.
const MAX_REBOOTS: u32 = 6;

#[derive(Default, Serialize, Deserialize)]
struct Checks {
    /// The systems that have passed, the latest last.
    passed: VecDeque<u64>,
    /// How many checks in a row have had the box rebooted.
    reboots: u32,
}

enum Finding {
    Sound,
    /// The box is not healthy, or not yet.
    Unhealthy(String),
    /// The drill has failed for a reason that lies on the box.
    NoRescue(String),
    /// The drill has failed for a reason that may as well lie in the network or the controller.
    NoAnswer(String),
}

/// Fails unless this boot proves sound within `wait`. With `reboots`, a failure also reboots the box
/// once nobody is logged in. Where a reboot is of no use, the check then keeps trying instead.
pub fn check(session: &Session, wait: Duration, reboots: bool) -> Result<()> {
    let dirs = session.dirs();
    let file = Sealed::single(FORMAT, &dirs.state.join("boot-checks"));
    let mut checks: Checks = file.read().ok().flatten().unwrap_or_default();
    let has_passed_before = checks.passed.contains(&this_system());
    let stored = Store::new(&dirs.state, &session.config).load()?;
    if checks.passed.is_empty() && stored.own().next().is_none() && stored.damaged.is_empty() {
        out::warnings(&["the box has no snapshot yet, so it has no way home to lose".into()]);
        return Ok(());
    }
    let deadline = Instant::now() + wait;
    let is_last_resort = reboots && (has_passed_before || checks.reboots >= MAX_REBOOTS);
    let failure = loop {
        let (why, pause) = match examine(session)? {
            Finding::Sound => break None,
            Finding::NoAnswer(why) if has_passed_before => {
                out::warnings(&[format!("{why}; this system has passed before, so it is kept")]);
                break None;
            }
            Finding::Unhealthy(why) => (why, LOOK_EVERY),
            Finding::NoRescue(why) | Finding::NoAnswer(why) => (why, DRILL_EVERY),
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if !left.is_zero() {
            std::thread::sleep(pause.min(left));
        } else if is_last_resort {
            out::warnings(&[format!("{why}; a reboot would not help, so the box stays up")]);
            std::thread::sleep(LAST_RESORT_DRILL_EVERY);
        } else {
            break Some(why);
        }
    };
    let Some(why) = failure else {
        if !has_passed_before || checks.reboots > 0 {
            checks.note_pass();
            out::warnings(&Vec::from_iter(
                file.write(&checks).err().map(|error| format!("{error:#}")),
            ));
        }
        return Ok(());
    };
    if reboots {
        out::problem(&format!("vsup: the box reboots once nobody is logged in: {why}"));
        Attendance::at(&dirs.run).wait_until_over();
        checks.reboots += 1;
        // A reboot that is not counted could be repeated for ever.
        file.write(&checks)?;
        match vsup_host::process::find_program("systemctl") {
            Some(systemctl) => programs::output(programs::command(systemctl).arg("reboot"))?,
            None => programs::output(&mut programs::command("reboot"))?,
        };
    }
    bail!("this boot is not sound: {why}")
}

fn examine(session: &Session) -> Result<Finding> {
    match ask(session) {
        Err(error) if error.is::<Unanswered>() => Ok(Finding::Unhealthy(format!("{error:#}"))),
        Err(error) if matches!(error.downcast_ref(), Some(Refusal::Failed(_))) => {
            Ok(Finding::Unhealthy(format!("{error:#}")))
        }
        finding => finding,
    }
}

fn ask(session: &Session) -> Result<Finding> {
    let status = || session.ask::<Status>(Request::Status, STATUS_TIMEOUT);
    if let Some(why) = unhealthy(&status()?) {
        return Ok(Finding::Unhealthy(why));
    }
    let drill: DrillReport = session.ask(Request::Order(Order::Drill), DRILL_TIMEOUT)?;
    if let Some(failure) = drill.failure {
        let why = format!("the drill failed at step {}: {}", failure.step, failure.cause);
        let is_local = matches!(failure.step, Step::Snapshot | Step::Charon | Step::Login);
        return Ok(if is_local { Finding::NoRescue(why) } else { Finding::NoAnswer(why) });
    }
    let status = status()?;
    Ok(match (unhealthy(&status), status.on_kit, drill.login) {
        (Some(why), ..) => Finding::Unhealthy(why),
        (None, Some(why), _) => {
            Finding::NoRescue(format!("the rescue works only from the kit: {why}"))
        }
        (None, None, Some(LoginState::Proven)) => Finding::Sound,
        (None, None, _) => {
            Finding::NoRescue("the drill got no shell, since the snapshot has no `login`".into())
        }
    })
}

fn unhealthy(status: &Status) -> Option<String> {
    if status.mode == Mode::Maintenance {
        return Some(format!(
            "it is in maintenance: {}",
            status.reason.as_deref().unwrap_or_default()
        ));
    }
    let is_unready = |service: &&ServiceStatus| {
        !matches!(service.state, ServiceState::Running | ServiceState::Done)
    };
    let unready = status.services.iter().find(is_unready);
    let unready = unready.map(|service| format!("{} is {}", service.name, service.state));
    let why = unready.or(status.warnings.first().cloned());
    status.degraded.then(|| why.unwrap_or_else(|| "it is degraded".into()))
}

/// Tells systems apart by their kernel, its command line, their release and their root file system.
fn this_system() -> u64 {
    let root = nix::sys::statvfs::statvfs(Path::new("/")).map(|root| root.filesystem_id()).ok();
    fingerprint(format!("{} {} {root:?}", boot_entry(), kernel_value("/etc/os-release")))
}

impl Checks {
    fn note_pass(&mut self) {
        let system = this_system();
        self.reboots = 0;
        self.passed.retain(|earlier| *earlier != system);
        self.passed.push_back(system);
        self.passed.drain(..self.passed.len().saturating_sub(REMEMBERED_SYSTEMS));
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Checks);
}
