//! The operations on join keys, which let boxes from one image ask for a place in the fleet.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::label::Selector;
use vsup_model::time::Period;
use vsup_rescue::snapshot::View;

use super::call::Keys;
use super::{Call, Error, ErrorKind, List, Method, Operation, Role, tokens};
use crate::enrolment::audit::AuditEntry;
use crate::enrolment::{Enrolment, keys};
use crate::store::enrolment::Subset;
use crate::store::joins::{self, JoinKey};
use crate::store::{audit, enrolment};

/// Each key that is not revoked has a connection in charon.
const MAX_KEYS: usize = 100;

/// Makes a join key, and returns the snapshot that goes into an image.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateJoinKey {
    #[schemars(regex(pattern = "^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"))]
    pub name: String,
    /// Labels for each branch whose box joins with this key.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// How long the key admits boxes, such as `90d`, up to a year. By default it does not expire.
    pub expires: Option<String>,
    /// How many boxes the key admits. By default, any number.
    pub uses: Option<NonZeroU32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CreatedJoinKey {
    /// The YAML text for `vsup snapshot import` in the image.
    pub snapshot: String,
    #[serde(flatten)]
    pub about: JoinKey,
}

/// Lists the join keys, those that have ended included.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListJoinKeys {}

/// Revokes a join key, ends its tunnels and forgets the boxes that wait with it. Boxes that have
/// joined do not notice.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeJoinKey {
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RevokedJoinKey {
    pub revoked: String,
}

impl Operation for CreateJoinKey {
    type Output = CreatedJoinKey;
    const NAME: &str = "create_join_key";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "join-keys");

    fn run(self, call: &mut Call) -> Result<CreatedJoinKey, Error> {
        let Self { name, labels, expires, uses } = self;
        tokens::require_plain_name("a join key", &name)?;
        let lifetime =
            expires.map(|text| text.parse::<Period>()).transpose().map_err(Error::invalid)?;
        let config = call.config();
        let who = &call.actor.who;
        let now = clock::wall();
        let key = JoinKey {
            identity: keys::tagged_identity(config, "join", fastrand::u32(..))?,
            name,
            labels: Selector::new(labels).map_err(Error::invalid)?,
            created_by: who.clone(),
            created_at: now,
            expires_at: lifetime.map(|Period(lifetime)| now + lifetime),
            uses: uses.map(NonZeroU32::get),
            used: 0,
            revoked_at: None,
        };
        let snapshot = call.write(|tx| {
            let mut others = joins::keys(tx)?;
            others.retain(|other| other.revoked_at.is_none());
            let taken = Error::conflict(format!(
                "there is a join key {}, and its snapshot is shown only once; choose another name",
                key.name
            ));
            ensure!(others.iter().all(|other| other.name != key.name), taken);
            let too_many =
                Error::conflict(format!("a fleet may have {MAX_KEYS} join keys; revoke one"));
            ensure!(others.len() < MAX_KEYS, too_many);
            let make = |all: &mut Enrolment| {
                all.common.make_authority_if_absent()?;
                all.common.join_snapshot(config, &key.name, &key.identity)
            };
            let (snapshot, _) = enrolment::change(tx, config, who, Subset::Only(&[], None), make)?;
            joins::save_keys(tx, std::slice::from_ref(&key))?;
            audit::add(
                tx,
                vec![AuditEntry::about_fleet(who, format!("made the join key {}", key.name))],
            )?;
            Ok(serde_yaml::to_string(&View::for_import(&snapshot))?)
        })?;
        call.settle(Keys::Added)?;
        call.remember_given();
        let lacks = [
            (
                config.login.is_none(),
                "the config has no `login`, so boxes from this image get no rescue login",
            ),
            (
                config.check_in.is_none(),
                "the config has no `check_in`, so boxes that join get no updates",
            ),
        ];
        call.warnings
            .extend(lacks.iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_string()));
        let note = "# A join snapshot. Whoever has this file can ask to join the fleet.\n";
        Ok(CreatedJoinKey { snapshot: note.to_owned() + &snapshot, about: key })
    }
}

impl Operation for ListJoinKeys {
    type Output = List<JoinKey>;
    const NAME: &str = "list_join_keys";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Get, "join-keys");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        Ok(List { items: call.view(|tx, _| joins::keys(tx))?, next: None })
    }
}

impl Operation for RevokeJoinKey {
    type Output = RevokedJoinKey;
    const NAME: &str = "revoke_join_key";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "join-keys/{name}/revoke");

    fn run(self, call: &mut Call) -> Result<RevokedJoinKey, Error> {
        let Self { name } = self;
        let who = &call.actor.who;
        call.write(|tx| {
            let mut named = joins::keys(tx)?;
            named.retain(|key| key.name == name);
            let unknown =
                format!("there is no join key {name}; `vsup controller join-key list` lists them");
            ensure!(!named.is_empty(), ErrorKind::NotFound.because(unknown));
            named.retain(|key| key.revoked_at.is_none());
            for key in &mut named {
                key.revoked_at = Some(clock::wall());
                audit::add(
                    tx,
                    vec![AuditEntry::about_fleet(who, format!("revoked the join key {name}"))],
                )?;
            }
            joins::save_keys(tx, &named)
        })?;
        let unfinished = call.read(joins::count_unfinished)?;
        call.warnings.extend((unfinished > 0).then(|| format!(
            "admitted boxes that have not checked in yet: {unfinished}. One that has this key and no snapshot of its own now needs another join snapshot"
        )));
        call.settle(Keys::Added).map(|()| RevokedJoinKey { revoked: name })
    }
}
