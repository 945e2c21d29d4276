//! The operations on one branch's enrolment: its name, its box and its keys.

use std::collections::BTreeMap;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::config::snapshot_rules::{MAX_ENTRIES, check_wan};
use vsup_model::join::is_filler;
use vsup_model::label::Assignment;
use vsup_model::name::Label;
use vsup_model::wan::Wan;
use vsup_rescue::snapshot::View;

use super::call::Keys;
use super::{Call, Error, Method, Operation, Reach, Role};
use crate::config::ControllerConfig;
use crate::enrolment::audit::AuditEntry;
use crate::enrolment::keys::{KeyKind, KeySource};
use crate::enrolment::{Applicant, Branch, Common, Enrolment, csv, spellings};
use crate::store::enrolment::Subset;
use crate::store::joins;

/// The start of the comment on a snapshot file's first line, which goes on with the branch's
/// management IP. `import` reads the address from that line when it recovers branches from snapshot
/// files.
pub const ADDRESS_NOTE: &str = "# Management IP: ";

/// Gives a branch its key and management IP, and returns its snapshot. Safe to repeat.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Enroll {
    #[schemars(with = "String")]
    pub name: Label,
    /// The appliance's serial number. A new branch needs it.
    #[schemars(with = "Option<String>")]
    pub chassis_id: Option<Label>,
    /// Make the branch a hub, which may relay the alarms of its own branches to this controller.
    #[serde(default)]
    pub hub: bool,
    /// Make no key, and admit the box once when it asks to join with this chassis id.
    #[serde(default)]
    pub join: bool,
    /// Labels to set. An empty value removes the label, and labels that are not named stay.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// The branch's WANs, each written as in a snapshot. They replace the branch's earlier WANs.
    #[schemars(with = "Option<Vec<serde_json::Map<String, serde_json::Value>>>")]
    pub wans: Option<Vec<Wan>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Issued {
    pub id: String,
    pub branch: String,
    pub management_ip: IpAddr,
    /// The YAML text for `vsup snapshot import` on the box. It holds the branch's key. It is null
    /// if the box joins, and so makes its own key.
    pub snapshot: Option<String>,
}

/// Moves a branch to a replacement box, and returns the snapshot for that box. The branch keeps its
/// name and address but gets a new key, and the old box's key stops working. If the branch was
/// revoked, it is enrolled again.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Replace {
    pub name: String,
    /// The new appliance's serial number.
    #[schemars(with = "String")]
    pub chassis_id: Label,
    /// Make no key, and admit the box once when it asks to join with this chassis id.
    /// That is always so if the branch's present box has joined.
    #[serde(default)]
    pub join: bool,
}

/// Withdraws a branch's keys, closes its tunnel, and clears its alarms. Its history and labels are
/// kept.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Revoke {
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Revoked {
    pub revoked: String,
}

/// Gives a branch a new name. Its box needs no change.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rename {
    pub name: String,
    #[schemars(with = "String")]
    pub new_name: Label,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Renamed {
    /// The former name.
    pub renamed: String,
    pub branch: String,
}

/// Gives a branch a new key at its next check-in. The old key works until the branch has connected
/// with the new one.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rotate {
    pub name: String,
}

/// Gives every branch a new key at its next check-in. With a scope, the hubs are left out.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RotateAll {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Rotating {
    pub rotating: Vec<String>,
}

impl Operation for Enroll {
    type Output = Issued;
    const NAME: &str = "enroll";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches");

    fn run(self, call: &mut Call) -> Result<Issued, Error> {
        let applicant = self.applicant()?;
        let chassis_id = applicant.chassis_id.as_ref();
        let doubt = chassis_id.and_then(|id| csv::check_chassis_id(id).err());
        call.warnings.extend(doubt.filter(|_| !chassis_id.is_some_and(|id| is_filler(id))));
        let names = spellings(&applicant.name);
        let names = names.each_ref().map(String::as_str);
        let config = call.config();
        let who = &call.actor.who;
        let subset = Subset::Only(&names, chassis_id.map(|id| &**id));
        let claims = [&names[..], chassis_id.map(|id| &**id).as_slice()].concat();
        let (issued, warning) = call.change(subset, &claims, Keys::Added, |enrolment| {
            let before = names.iter().find_map(|name| enrolment.get(name)).cloned();
            if before.is_none() && chassis_id.is_none() {
                return Err(Error::invalid(format!(
                    "{} is new, so it needs --chassis-id",
                    names[0]
                )));
            }
            if let Some(id) =
                chassis_id.filter(|id| before.as_ref().is_none_or(|known| known.chassis_id != **id))
            {
                csv::require_no_filler(id)
                    .map_err(|problem| Error::invalid(format!("--chassis-id: {problem}")))?;
            }
            if before
                .as_ref()
                .is_some_and(|known| applicant.source != KeySource::Controller && !known.joins())
            {
                return Err(Error::conflict(csv::has_a_key(names[0])));
            }
            let enrolled = enrolment.enrol(config, &mut enrolment.free(config), applicant.clone());
            let branch = enrolled.map_err(Error::conflict)?.clone();
            let issued = issue(enrolment, config, &branch)?;
            let reprint = before.as_ref().and_then(|_| printed_again(who, &branch));
            let moved = before.filter(|before| {
                before.chassis_id != branch.chassis_id && before.key_kind() != KeyKind::Awaited
            });
            let warning = moved.map(|before| csv::keeps_its_key(&before.name, &before.chassis_id));
            Ok(((issued, warning), Vec::from_iter(reprint)))
        })?;
        call.warnings.extend(warning);
        if let Some(id) =
            chassis_id.filter(|_| issued.snapshot.is_none() && call.actor.sees_whole_fleet())
            && call.read(|tx| joins::requests_of(tx, id))?.iter().any(|request| request.is_rejected)
        {
            call.warnings
                .push(format!("a box {id} was rejected, and stays so; `approve` admits it"));
        }
        call.remember_given();
        Ok(issued)
    }
}

impl Enroll {
    fn applicant(self) -> Result<Applicant, Error> {
        let Self { name, chassis_id, hub, join, labels, wans } = self;
        let source = if join { KeySource::BoxLater } else { KeySource::Controller };
        if wans.as_ref().is_some_and(|wans| wans.len() > MAX_ENTRIES) {
            return Err(Error::invalid(format!("a branch may have {MAX_ENTRIES} WANs")));
        }
        wans.iter().flatten().try_for_each(check_wan).map_err(Error::invalid)?;
        if wans.iter().flatten().any(|wan| wan.commands.is_some()) {
            return Err(Error::invalid("`up` and `down` come only from an import on the box"));
        }
        let labels =
            labels.iter().map(|(name, value)| Assignment::new(name, value).map_err(Error::invalid));
        Ok(Applicant {
            name,
            chassis_id,
            hub,
            labels: labels.collect::<Result<_, _>>()?,
            wans,
            source,
        })
    }
}

impl Operation for Replace {
    type Output = Issued;
    const NAME: &str = "replace";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/replace");

    fn run(self, call: &mut Call) -> Result<Issued, Error> {
        let Self { name, chassis_id, join } = &self;
        csv::check_chassis_id(chassis_id)
            .map_err(|problem| Error::invalid(format!("--chassis-id: {problem}")))?;
        let config = call.config();
        let who = &call.actor.who;
        let (issued, is_same_box) =
            call.change_branch((&[name], Some(chassis_id)), Keys::Ended, |enrolment| {
                let is_same_box = match (enrolment.get(name), enrolment.last_revoked(name)) {
                    (Some(branch), _) => !branch.is_replaced_by(chassis_id),
                    (None, Some(_)) => false,
                    (None, None) => return Err(Error::not_enrolled(name)),
                };
                let usual = enrolment.get(name).map_or(KeySource::Controller, Branch::key_source);
                let source = if *join { KeySource::BoxLater } else { usual };
                let branch = enrolment
                    .replace(config, name, chassis_id, source)
                    .map_err(Error::conflict)?
                    .clone();
                if branch.hub && branch.joins() {
                    return Err(Error::conflict(format!("{name} is a hub, which cannot join")));
                }
                let is_same_box = is_same_box && branch.key_kind() != KeyKind::Awaited;
                let reprint = printed_again(who, &branch).filter(|_| is_same_box);
                Ok(((issue(enrolment, config, &branch)?, is_same_box), Vec::from_iter(reprint)))
            })?;
        if is_same_box {
            call.warnings.push(format!(
                "{name} is that box already, and keeps its key; `rotate` gives it a new one"
            ));
        }
        call.remember_given();
        Ok(issued)
    }
}

impl Operation for Revoke {
    type Output = Revoked;
    const NAME: &str = "revoke";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/revoke");

    fn run(self, call: &mut Call) -> Result<Revoked, Error> {
        let name = &self.name;
        // Revoking a branch that is already revoked must succeed. The first try may have stored the
        // revocation but failed to close the tunnel, and repeating the command closes it.
        let (revoked, was_enrolled) =
            call.change_branch((&[name], None), Keys::Ended, |enrolment| {
                let was_enrolled = enrolment.revoke(name).is_ok();
                let revoked =
                    enrolment.last_revoked(name).ok_or_else(|| Error::not_enrolled(name))?;
                Ok(((revoked.name.to_string(), was_enrolled), Vec::new()))
            })?;
        call.warnings.extend((!was_enrolled).then(|| format!("{revoked} was revoked already")));
        Ok(Revoked { revoked })
    }
}

impl Operation for Rename {
    type Output = Renamed;
    const NAME: &str = "rename";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/rename");

    fn run(self, call: &mut Call) -> Result<Renamed, Error> {
        let Self { name, new_name } = self;
        let [one, two, three] = spellings(&new_name);
        let branch =
            call.change_branch((&[&name, &one, &two, &three], None), Keys::Added, |enrolment| {
                enrolment.get(&name).ok_or_else(|| Error::not_enrolled(&name))?;
                Ok((
                    enrolment.rename(&name, &new_name).map_err(Error::conflict)?.name.to_string(),
                    Vec::new(),
                ))
            })?;
        Ok(Renamed { renamed: name, branch })
    }
}

impl Operation for Rotate {
    type Output = Rotating;
    const NAME: &str = "rotate";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/rotate");

    fn run(self, call: &mut Call) -> Result<Rotating, Error> {
        rotate(call, Some(&self.name), |enrolment| {
            let branch =
                enrolment.get(&self.name).ok_or_else(|| Error::not_enrolled(&self.name))?;
            Ok(vec![branch.name.to_string()])
        })
    }
}

impl Operation for RotateAll {
    type Output = Rotating;
    const NAME: &str = "rotate_all";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "rotate-all");

    fn run(self, call: &mut Call) -> Result<Rotating, Error> {
        let scope = call.actor.scope(Self::ROLE);
        let rotating = rotate(call, None, |enrolment| {
            Ok(enrolment
                .branches()
                .filter(|branch| scope.includes(&branch.labels))
                .filter(|branch| !branch.hub || scope.is_whole_fleet())
                .filter(|branch| branch.key_kind() != KeyKind::Awaited)
                .map(|branch| branch.name.to_string())
                .collect())
        })?;
        if scope.is_whole_fleet() && call.config().database.is_some() {
            call.write(crate::store::fleet::renew_channel_key)?;
            call.settle(Keys::Unchanged)?;
        }
        Ok(rotating)
    }
}

fn rotate(
    call: &mut Call,
    only: Option<&str>,
    choose: impl Fn(&Enrolment) -> Result<Vec<String>, Error>,
) -> Result<Rotating, Error> {
    let config = call.config();
    if config.check_in.is_none() {
        return Err(Error::conflict(
            "a new key reaches its branch with a check-in; set `check_in` first",
        ));
    }
    let change = |enrolment: &mut Enrolment| {
        let names = choose(enrolment)?;
        for name in &names {
            enrolment.rotate(config, name).map_err(Error::conflict)?;
        }
        Ok((names, Vec::new()))
    };
    let rotating = match only {
        Some(name) => call.change_branch((&[name], None), Keys::Added, change)?,
        None => call.change(Subset::All, &[], Keys::Added, change)?,
    };
    if !config.peers.is_empty() && config.database.is_none() {
        call.warnings.push(
            "a branch keeps its new key only once every peer takes it; export to them".into(),
        );
    }
    Ok(Rotating { rotating })
}

/// The text of the branch's snapshot file. `None` if the box makes its own key.
pub(super) fn snapshot_text(
    branch: &Branch,
    config: &ControllerConfig,
    common: &Common,
) -> anyhow::Result<Option<String>> {
    let Some(snapshot) = branch.snapshot(config, common)? else { return Ok(None) };
    let view = View::for_import(&snapshot);
    let note =
        format!("{ADDRESS_NOTE}{}. This file holds the branch's key.\n", branch.management_ip);
    Ok(Some(note + &serde_yaml::to_string(&view)?))
}

pub(super) fn printed_again(who: &str, branch: &Branch) -> Option<AuditEntry> {
    let what = "its key was printed again";
    (!branch.joins()).then(|| AuditEntry::about_branch(who, branch.id, &branch.name, what.into()))
}

/// Builds the answer to an enrolment: the branch's id, name, address and snapshot. Fails if another
/// branch has the same chassis id.
fn issue(
    enrolment: &Enrolment,
    config: &ControllerConfig,
    branch: &Branch,
) -> Result<Issued, Error> {
    let has_same_chassis = |other: &&Branch| {
        other.id != branch.id && other.chassis_id.eq_ignore_ascii_case(&branch.chassis_id)
    };
    if let Some(other) = enrolment.branches().find(has_same_chassis) {
        return Err(Error::conflict(format!(
            "duplicate chassis id {}, which {} has",
            branch.chassis_id, other.name
        )));
    }
    Ok(Issued {
        id: branch.id.to_string(),
        branch: branch.name.to_string(),
        management_ip: branch.management_ip,
        snapshot: snapshot_text(branch, config, &enrolment.common).map_err(Error::conflict)?,
    })
}
