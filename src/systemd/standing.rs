//! Reads how a systemd unit is installed, what triggers it and what it depends on. From these,
//! works out whether a unit that is down ought to be running, or is idle or switched off on
//! purpose.

use anyhow::Result;
use vsup_model::unit::{Off, UnitState};

use super::bus::{Bus, Links, Update};

/// The kinds of unit that start a service of the same name on demand.
const TRIGGER_SUFFIXES: [&str; 3] = [".socket", ".timer", ".path"];
/// The most units to visit when following one unit's dependencies.
const MAX_LINKED: usize = 64;

#[derive(Debug, Default)]
pub struct Standing {
    /// The unit's real name, with any alias resolved.
    pub id: String,
    pub path: String,
    pub is_missing: bool,
    is_masked: bool,
    is_disabled: bool,
    /// True if systemd starts the unit at boot.
    is_wanted: bool,
    is_oneshot: bool,
    /// The D-Bus name that starts the unit on demand when a client calls it. Set only for a static
    /// unit, which is one that cannot be enabled.
    bus_name: Option<String>,
    triggers: Vec<Trigger>,
    /// The name and D-Bus path of each unit that makes systemd stop this one if it goes down, even
    /// by crashing. These are the units in the `BindsTo=` of this unit or of a unit in
    /// `stops_with`.
    bound_to: Vec<(String, String)>,
    /// The units whose stop also stops this one, however indirectly.
    pub stops_with: Vec<String>,
}

#[derive(Debug)]
struct Trigger {
    name: String,
    path: String,
    state: TriggerState,
    is_disabled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TriggerState {
    Armed,
    Failed,
    Inactive,
}

impl Standing {
    pub async fn read(bus: &mut Bus, unit: &str) -> Result<Self> {
        let path = bus.load(unit).await?;
        let links: Links = bus.properties(&path).await?;
        let upstream = walk(bus, links.stops_with(), Links::stops_with).await?;
        let id = links.id.unwrap_or_else(|| unit.to_string());
        let file_state = links.unit_file_state.unwrap_or_default();
        let is_wanted = file_state.starts_with("enabled") || has_any(&links.wanted_by);
        // Detect a disabled SysV init script. The unit that systemd generates for a script has no
        // [Install] section, and counts as enabled only if the script's links in /etc/rc?.d make a
        // target want it.
        let is_unused_script =
            file_state == "generated" && !is_wanted && !has_any(&links.required_by);
        let mut bound_to = Vec::new();
        let bound_upstream = upstream.iter().flat_map(|other| &other.links.binds_to);
        for name in links.binds_to.iter().chain(bound_upstream).flatten() {
            bound_to.push((name.clone(), bus.load(name).await?));
        }
        Ok(Self {
            triggers: triggers_of(bus, &id, links.triggered_by.unwrap_or_default()).await?,
            is_masked: links.load_state.as_deref() == Some("masked"),
            is_disabled: (file_state == "disabled" && !is_wanted) || is_unused_script,
            is_missing: links.load_state.as_deref() == Some("not-found"),
            is_oneshot: links.service_type.as_deref() == Some("oneshot"),
            bus_name: links.bus_name.filter(|name| !name.is_empty() && file_state == "static"),
            stops_with: upstream.into_iter().map(|other| other.name).collect(),
            id,
            path,
            is_wanted,
            bound_to,
        })
    }

    /// Whether the D-Bus object at `path` is a unit whose state affects this one: either a trigger,
    /// such as its socket, or a unit that this one is bound to with `BindsTo=`.
    pub fn follows(&self, path: &str) -> bool {
        self.triggers.iter().any(|trigger| trigger.path == path) || self.partner_at(path).is_some()
    }

    /// Records a state change of the related unit at `path`. Returns that unit's name if this unit
    /// is bound to it and it went down without a stop job.
    pub fn hear(&mut self, path: &str, update: &Update) -> Option<String> {
        for trigger in self.triggers.iter_mut().filter(|trigger| trigger.path == path) {
            trigger.state = TriggerState::of(update);
        }
        let has_fallen = !update.is_up() && !update.has_job();
        if has_fallen { self.partner_at(path).cloned() } else { None }
    }

    /// The active trigger, such as a socket or a D-Bus name, that starts the unit on demand. A unit
    /// with such a trigger may exit when idle.
    pub fn armed_trigger(&self) -> Option<String> {
        if let Some(trigger) = self.trigger_in(TriggerState::Armed) {
            return Some(trigger.clone());
        }
        if self.is_wanted {
            return None;
        }
        self.bus_name.as_ref().map(|name| format!("a call to {name}"))
    }

    /// Returns the name of a failed socket, timer or path unit that should start this unit, if
    /// nothing else would start it. For example, a socket fails when its service reaches systemd's
    /// start limit, and then no longer starts the service.
    pub fn failed_trigger(&self) -> Option<&String> {
        if self.is_resident() || self.armed_trigger().is_some() {
            return None;
        }
        self.trigger_in(TriggerState::Failed)
    }

    /// Whether the unit should always be running: it is started at boot and is not a oneshot.
    /// Having a socket as well makes no difference.
    pub fn is_resident(&self) -> bool {
        self.is_wanted && !self.is_oneshot
    }

    /// Refines a unit's observed `state` by how the unit is installed and triggered. For example,
    /// an inactive unit is idle if its socket can start it, and off if it is masked.
    pub fn interpret(&self, state: UnitState) -> UnitState {
        let trigger = self.armed_trigger();
        let inactive_trigger = self.inactive_trigger();
        match (state, trigger) {
            (UnitState::Inactive, _) if self.is_masked => UnitState::Off(Off::Masked),
            (UnitState::Done, Some(trigger)) => UnitState::Idle { trigger },
            (UnitState::Inactive | UnitState::Stopped, Some(trigger)) if !self.is_resident() => {
                UnitState::Idle { trigger }
            }
            (UnitState::Inactive | UnitState::Done, _) if self.failed_trigger().is_some() => {
                UnitState::Inactive
            }
            (state @ (UnitState::Inactive | UnitState::Done), _) => match inactive_trigger {
                Some(trigger) => UnitState::Off(Off::TriggerInactive(trigger.clone())),
                None if self.is_disabled && state == UnitState::Inactive => {
                    UnitState::Off(Off::Disabled)
                }
                None => state,
            },
            (state, _) => state,
        }
    }

    /// Returns the name of a socket, timer or path unit that would start this unit but is itself
    /// inactive. A disabled trigger of a disabled daemon is ignored, because this box does not use
    /// that trigger to start the daemon.
    fn inactive_trigger(&self) -> Option<&String> {
        if self.is_wanted {
            return None;
        }
        let is_disabled_daemon = self.is_disabled && !self.is_oneshot;
        let inactive = self.triggers.iter().find(|trigger| {
            trigger.state == TriggerState::Inactive && !(is_disabled_daemon && trigger.is_disabled)
        });
        inactive.map(|trigger| &trigger.name)
    }

    fn trigger_in(&self, state: TriggerState) -> Option<&String> {
        self.triggers.iter().find(|trigger| trigger.state == state).map(|trigger| &trigger.name)
    }

    fn partner_at(&self, path: &str) -> Option<&String> {
        self.bound_to.iter().find(|(_, other)| other == path).map(|(name, _)| name)
    }
}

impl TriggerState {
    fn of(update: &Update) -> Self {
        match update.active_state.as_deref() {
            // Early in the boot, a trigger may still be waiting for its start job.
            _ if update.is_up() || update.has_job() => Self::Armed,
            Some("failed") => Self::Failed,
            _ => Self::Inactive,
        }
    }
}

/// Finds the socket, timer and path units that start the unit `id`. `names` has those that systemd
/// lists, but systemd omits a disabled trigger because it has not loaded it. So the units with the
/// same base name as `id` are checked too.
async fn triggers_of(bus: &mut Bus, id: &str, mut names: Vec<String>) -> Result<Vec<Trigger>> {
    let stem = id.trim_end_matches(".service");
    names.extend(TRIGGER_SUFFIXES.map(|suffix| format!("{stem}{suffix}")));
    names.sort();
    names.dedup();
    let mut triggers = Vec::new();
    for name in names {
        let path = bus.load(&name).await?;
        let links: Links = bus.properties(&path).await?;
        if links.triggers.iter().flatten().any(|triggered| triggered == id) {
            let state = TriggerState::of(&bus.properties(&path).await?);
            let is_disabled = links.unit_file_state.as_deref() == Some("disabled");
            triggers.push(Trigger { name, path, state, is_disabled });
        }
    }
    Ok(triggers)
}

/// The services that are up, and that systemd stops together with the unit at `path`.
pub async fn running_dependents(bus: &mut Bus, path: &str) -> Result<Vec<String>> {
    let links: Links = bus.properties(path).await?;
    let mut running = Vec::new();
    for unit in walk(bus, links.takes_down(), Links::takes_down).await? {
        let update: Update = bus.properties(&unit.path).await?;
        if unit.name.ends_with(".service") && update.is_up() {
            running.push(unit.name);
        }
    }
    Ok(running)
}

struct Linked {
    name: String,
    path: String,
    links: Links,
}

/// Follows dependencies transitively: returns the units in `pending`, and every unit reachable from
/// them through `next`.
async fn walk(
    bus: &mut Bus,
    mut pending: Vec<String>,
    next: fn(&Links) -> Vec<String>,
) -> Result<Vec<Linked>> {
    let mut found: Vec<Linked> = Vec::new();
    while let Some(name) = pending.pop()
        && found.len() < MAX_LINKED
    {
        if found.iter().any(|unit| unit.name == name) {
            continue;
        }
        let path = bus.load(&name).await?;
        let links = bus.properties(&path).await?;
        pending.extend(next(&links));
        found.push(Linked { name, path, links });
    }
    Ok(found)
}

fn has_any(units: &Option<Vec<String>>) -> bool {
    units.as_ref().is_some_and(|units| !units.is_empty())
}
