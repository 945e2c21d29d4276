//! The operations on the controllers themselves: listing and retiring the controllers that share a
//! database, migrating to that database, and accepting a changed config.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::endpoint::Host;

use super::call::Keys;
use super::files::Stored;
use super::{Call, Error, ErrorKind, List, Method, Operation, Role};
use crate::config::ControllerConfig;
use crate::enrolment::audit::AuditEntry;
use crate::policy::agreement;
use crate::store::{Store, audit, enrolment, lists, members};
use crate::terms::Verdict;

/// Lists the controllers that share the database.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListMembers {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MemberReport {
    pub address: String,
    pub id: String,
    /// Whether the member is connected to the database.
    pub connected: bool,
    /// The config keys that must be the same on every controller of the fleet, but in which this
    /// member differs from the controller that answers the request.
    pub differs_in: Vec<String>,
}

/// Removes a permanently stopped controller from the fleet, so that the branches' snapshots no
/// longer list it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Retire {
    #[schemars(with = "String")]
    pub address: Host,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Retired {
    pub retired: String,
}

/// Moves the controller's SQLite store into the database that its config file names.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Migrate {}

/// Allows the controller's next reload or start to use its changed config file, even though
/// enrolled branches will then be unable to connect.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AcceptConfig {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Accepted {
    /// One line for each changed config key that will keep enrolled branches from connecting.
    pub accepted: Vec<String>,
}

impl Operation for ListMembers {
    type Output = List<MemberReport>;
    const NAME: &str = "list_members";
    const ROLE: Role = Role::Viewer;
    const ROUTE: (Method, &str) = (Method::Get, "members");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let config = require_database(call.config())?;
        call.require_reloaded()?;
        let (common, running) =
            call.read(|tx| Ok((enrolment::common(tx)?, members::running(tx)?)))?;
        call.warnings.extend(agreement::warnings(config, &common));
        let items = common.members.into_iter().map(|(address, member)| MemberReport {
            connected: running.contains(&address),
            id: member.controller.id.to_string(),
            differs_in: agreement::differences(config, &member)
                .into_iter()
                .map(|(key, ..)| key)
                .collect(),
            address,
        });
        Ok(List { items: items.collect(), next: None })
    }
}

impl Operation for Retire {
    type Output = Retired;
    const NAME: &str = "retire";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "members/{address}/retire");

    fn run(self, call: &mut Call) -> Result<Retired, Error> {
        let config = require_database(call.config())?;
        let address = self.address.to_string();
        let who = &call.actor.who;
        call.write(|tx| {
            let running = Error::conflict(format!("{address} is running; stop it first"));
            ensure!(!members::running(tx)?.contains(&address), running);
            let unknown = format!("{address} is no member; `vsup controller members` lists them");
            ensure!(
                members::active(tx)?.contains_key(&address),
                ErrorKind::NotFound.because(unknown)
            );
            members::retire(tx, config, &address)?;
            crate::store::fleet::renew_channel_key(tx)?;
            audit::add(
                tx,
                vec![AuditEntry::about_fleet(who, format!("retired the controller {address}"))],
            )
        })?;
        call.settle(Keys::Added)?;
        if config.peers.iter().any(|peer| peer.address == self.address) {
            call.warnings
                .push(format!("{address} stays in the snapshots until it is out of `peers` too"));
        }
        Ok(Retired { retired: address })
    }
}

impl Operation for Migrate {
    type Output = Stored;
    const NAME: &str = "migrate";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "migrate");

    fn run(self, call: &mut Call) -> Result<Stored, Error> {
        let written = ControllerConfig::load(call.config_path())?;
        let config = Verdict::if_readable(call.config_path(), &written).in_force;
        let store = Store::new(require_database(&config)?.clone().into())?;
        call.warnings.extend(store.move_in(&call.actor.who)?);
        if config.database == call.running_config().database {
            call.connect()?;
        } else {
            call.warnings.push("reload the controller, which has not read `database` yet".into());
        }
        Ok(Stored { enrolled: store.database.read(lists::count_enrolled)? })
    }
}

impl Operation for AcceptConfig {
    type Output = Accepted;
    const NAME: &str = "accept_config";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "accept-config");

    fn run(self, call: &mut Call) -> Result<Accepted, Error> {
        // The only warning so far says that the changed config is refused. This operation accepts
        // that config, so drop the warning.
        call.warnings.clear();
        let verdict =
            Verdict::on(call.config_path(), &ControllerConfig::load(call.config_path())?)?;
        if verdict.refusal().is_some() {
            call.audit(format!(
                "accepted a config, changing {}",
                verdict.cut_offs.join(", and changing ")
            ))?;
            verdict.accept()?;
        }
        Ok(Accepted { accepted: verdict.cut_offs })
    }
}

fn require_database(config: &ControllerConfig) -> Result<&ControllerConfig, Error> {
    config
        .database
        .as_ref()
        .map(|_| config)
        .ok_or_else(|| Error::conflict("the config names no `database`"))
}
