//! The updated snapshot that a controller offers a branch at a check-in, and the summary that the
//! branch sends of the snapshot that it already has.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::join::{BoxKey, PublicKey};
use super::login::{Key, Login, LoginFields, Port};
use super::name::Label;
use super::snapshot::{
    Certificate, Controller, Credential, Identity, Imported, Proposals, Psk, Snapshot,
};
use super::text::{Secret, fingerprint};
use super::time::{Interval, WallTime};
use super::wan::Wan;

const LACKS_KEY: &str = "it is for a key that this branch does not have";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    branch: Label,
    chassis_id: Label,
    id: Identity,
    credential: OfferedCredential,
    /// The controllers that the branch should call. If the list is empty, the branch keeps its own.
    controllers: Vec<Controller>,
    /// The WANs that the branch should use. If the list is empty, the branch keeps its own.
    wans: Vec<Wan>,
    /// The WANs in place of `wans`, if one has a password or a budget. The first releases refuse a
    /// whole offer, withdrawn keys and all, whose `wans` has a setting that they do not know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    extended_wans: Vec<Wan>,
    /// The branch ignores this field, and always keeps its own IKE and ESP proposals.
    proposals: Proposals,
    /// The keys and port for the rescue login. If `None`, the branch keeps its own, unless
    /// `withdraws_all_keys` is set. It has no other setting, since the first releases refuse an
    /// offer whose `login` has a field that they do not know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    login: Option<Login>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withdraws_all_keys: bool,
    /// The login's other settings. If `None`, the branch keeps its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login_rules: Option<LoginRules>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    check_in: Option<Interval>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    heartbeat: Option<Interval>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<OfferTag>,
}

/// A digest of all that an offer is made from. A branch to which the offer has brought nothing new
/// repeats the tag in its check-ins, and is sent no offer until the tag changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferTag(pub(crate) u64);

impl OfferTag {
    pub fn of(sources: &impl Serialize) -> Self {
        Self(digest(sources))
    }
}

/// The settings of a rescue login, except for its keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginRules {
    pub port: Port,
    pub operators: bool,
    pub record: bool,
}

impl From<&Login> for LoginRules {
    fn from(&Login { port, operators, record, .. }: &Login) -> Self {
        Self { port, operators, record }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum OfferedCredential {
    Psk(Psk),
    Certificate(Certificate),
    /// The offer carries no key: the branch keeps the pre-shared key that it already has.
    SamePsk,
    /// The offer carries a certificate, which may be a renewed one, but no private key: the branch
    /// keeps the private key that it already has.
    SameKey(Certified),
    /// The offer carries a certificate for a key that the box has made itself.
    OwnKey {
        public_key: PublicKey,
        certified: Certified,
        shared_secret: Psk,
    },
}

/// A certificate without its private key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Certified {
    pub cert: String,
    pub authorities: Vec<String>,
    pub not_before: WallTime,
    pub not_after: WallTime,
}

impl Certified {
    pub fn with_key(self, key: Secret, shared_secret: Option<Psk>) -> Certificate {
        let Self { cert, authorities, not_before, not_after } = self;
        Certificate { cert, key, authorities, not_before, not_after, shared_secret }
    }
}

/// What a branch reports of its snapshot, so that the controller can tell whether it is current.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldSnapshot {
    /// The digest of the branch's name, chassis id and IKE identity, from [`identity_digest`]. The
    /// next two fields hold the results of [`controllers_digest`] and [`wans_digest`].
    pub identity: u64,
    pub controllers: u64,
    pub wans: u64,
    /// The digests of the other lists of WANs whose offer would change nothing, since the box keeps
    /// each WAN that has an `up` command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shorter_wans: Vec<u64>,
    /// The fingerprints of the keys that the rescue login accepts.
    pub login_keys: BTreeSet<String>,
    /// The fingerprints of the keys that an offer may add to `login_keys`. `None` allows any key.
    pub addable_keys: Option<BTreeSet<String>>,
    /// The login's other settings. `None` if the box has no login, or its release lacks them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login_rules: Option<LoginRules>,
    /// Whether an offer may let operators in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_add_operators: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Interval>,
}

impl Offer {
    /// Builds an offer that includes the snapshot's key, for a branch that does not have it yet.
    pub fn with_key(snapshot: Snapshot) -> Self {
        let credential = match snapshot.credential.clone() {
            Credential::Psk(psk) => OfferedCredential::Psk(psk),
            Credential::Certificate(certificate) => OfferedCredential::Certificate(certificate),
        };
        Self::of(snapshot, credential)
    }

    /// Builds an offer that omits the snapshot's secret key, for a branch that already has it. So
    /// an impostor who checks in from the box cannot learn the key from the offer.
    pub fn without_key(snapshot: Snapshot) -> Self {
        let credential = match snapshot.credential.clone() {
            Credential::Psk(_) => OfferedCredential::SamePsk,
            Credential::Certificate(certificate) => {
                let Certificate { cert, authorities, not_before, not_after, .. } = certificate;
                OfferedCredential::SameKey(Certified { cert, authorities, not_before, not_after })
            }
        };
        Self::of(snapshot, credential)
    }

    /// Builds an offer for a box that has made its own key, in place of the snapshot's credential.
    /// `new` is the public key and the shared secret, unless the box has a certificate for that key
    /// already.
    pub fn for_own_key(
        snapshot: Snapshot,
        certified: Certified,
        new: Option<(PublicKey, Psk)>,
    ) -> Self {
        let credential = match new {
            Some((public_key, shared_secret)) => {
                OfferedCredential::OwnKey { public_key, certified, shared_secret }
            }
            None => OfferedCredential::SameKey(certified),
        };
        Self::of(snapshot, credential)
    }

    /// Removes the controllers and WANs from the offer, so that the branch keeps its own. A
    /// controller does this when its list of the other controllers may be out of date. Otherwise
    /// the offer could make the branch drop a new controller or take back a retired one.
    pub fn without_controllers_and_wans(self) -> Self {
        Self {
            controllers: Vec::new(),
            wans: Vec::new(),
            extended_wans: Vec::new(),
            tag: None,
            ..self
        }
    }

    pub fn wan_names(&self) -> Vec<String> {
        self.wans.iter().chain(&self.extended_wans).map(Wan::to_string).collect()
    }

    /// The fingerprints of the keys that this offer allows to log in. `None` if the offer says
    /// nothing about login keys, so that the branch keeps its own.
    pub fn login_keys(&self) -> Option<BTreeSet<String>> {
        match &self.login {
            Some(login) => Some(login.keys.fingerprints()),
            None => self.withdraws_all_keys.then(BTreeSet::new),
        }
    }

    fn of(snapshot: Snapshot, credential: OfferedCredential) -> Self {
        let with_keys = snapshot.login.filter(|login| !login.keys.is_empty());
        let is_extended = |wan: &Wan| wan.metered.is_some() || wan.accounts().next().is_some();
        let (wans, extended_wans) = if snapshot.wans.iter().any(is_extended) {
            (Vec::new(), snapshot.wans)
        } else {
            (snapshot.wans, Vec::new())
        };
        Self {
            branch: snapshot.branch,
            chassis_id: snapshot.chassis_id,
            id: snapshot.id,
            credential,
            controllers: snapshot.controllers,
            wans,
            extended_wans,
            proposals: snapshot.proposals,
            login: with_keys.map(|login| Login { operators: false, record: false, ..login }),
            login_rules: None,
            withdraws_all_keys: false,
            check_in: snapshot.check_in,
            heartbeat: snapshot.heartbeat,
            tag: None,
        }
    }
}

impl Snapshot {
    /// Returns this snapshot with the offered login. Unless `may_add` is set, the offer can allow
    /// only keys that were imported on the box, and operators only if the imported snapshot did.
    /// The imported login is remembered, so that a later offer can restore what it has withdrawn.
    pub fn with_offered_login(&self, offer: &Offer, may_add: bool) -> Self {
        if offer.login_keys().is_none() && offer.login_rules.is_none() {
            return self.clone();
        }
        let imported = LoginFields::from(self.imported_login());
        let mut login = LoginFields::from(self.login.as_ref());
        if !may_add {
            login.port = imported.port;
        }
        if let Some(offered_keys) = offer.login_keys() {
            let is_offered = |key: &Key| offered_keys.contains(&key.fingerprint());
            login.keys = imported.keys.only(is_offered);
        }
        if let Some(offered) = offer.login.as_ref().filter(|_| may_add) {
            login.keys = offered.keys.clone();
            login.port = offered.port;
        }
        if let Some(rules) = offer.login_rules {
            login.operators = rules.operators && (may_add || imported.operators);
            login.record = rules.record;
            if may_add {
                login.port = rules.port;
            }
        }
        let login = Login::try_from(login).ok();
        let imported = self.imported_login().cloned();
        let imported = (login != imported).then_some(Imported { login: imported });
        Self { login, imported, ..self.clone() }
    }

    /// Returns this snapshot updated from the offer, except for the login and the proposals.
    /// `new_key` is the key whose public half the box has sent.
    pub fn with_offered_tunnel(
        &self,
        offer: Offer,
        new_key: Option<&BoxKey>,
    ) -> Result<Self, &'static str> {
        if offer.controllers.iter().any(|controller| controller.alarm_url.is_none()) {
            return Err("each of its controllers needs an alarm_url");
        }
        // Each controller lists itself first in its offers. Keep the branch's own order, so that a
        // mere difference in order does not count as a change.
        let mut controllers = offer.controllers;
        controllers.sort_by_key(|offered| {
            let place = self.controllers.iter().position(|own| own.key() == offered.key());
            place.unwrap_or(usize::MAX)
        });
        Ok(Self {
            credential: self.offered_credential(&offer.id, offer.credential, new_key)?,
            branch: offer.branch,
            chassis_id: offer.chassis_id,
            id: offer.id,
            controllers: if controllers.is_empty() {
                self.controllers.clone()
            } else {
                controllers
            },
            wans: self.offered_wans([offer.wans, offer.extended_wans].concat()),
            check_in: offer.check_in,
            heartbeat: offer.heartbeat,
            ..self.clone()
        })
    }

    /// The WANs after an offer. An offer brings no command and removes none: a WAN with `up` keeps
    /// its commands, and stays at the end of the list if the offer leaves it out.
    fn offered_wans(&self, mut wans: Vec<Wan>) -> Vec<Wan> {
        if wans.is_empty() {
            return self.wans.clone();
        }
        for wan in &mut wans {
            let own = self.wans.iter().find(|own| own.is_on_port_of(wan));
            wan.commands = own.and_then(|own| own.commands.clone());
        }
        for own in self.wans.iter().filter(|own| own.commands.is_some()) {
            if !wans.iter().any(|wan| wan.is_on_port_of(own)) {
                wans.push(own.clone());
            }
        }
        wans
    }

    fn offered_credential(
        &self,
        id: &Identity,
        offered: OfferedCredential,
        new_key: Option<&BoxKey>,
    ) -> Result<Credential, &'static str> {
        let own = if self.id.eq_ignore_ascii_case(id) { Some(&self.credential) } else { None };
        let certificate = match (offered, own) {
            (OfferedCredential::Psk(psk), _) => return Ok(Credential::Psk(psk)),
            (OfferedCredential::SamePsk, Some(psk @ Credential::Psk(_))) => return Ok(psk.clone()),
            (OfferedCredential::Certificate(certificate), _) => certificate,
            (OfferedCredential::SameKey(certified), Some(Credential::Certificate(own))) => {
                certified.with_key(own.key.clone(), own.shared_secret.clone())
            }
            (OfferedCredential::OwnKey { public_key, certified, shared_secret }, _) => {
                let key = new_key.filter(|key| key.public() == public_key).ok_or(LACKS_KEY)?;
                certified.with_key(key.as_pem()?, Some(shared_secret))
            }
            (OfferedCredential::SamePsk | OfferedCredential::SameKey(_), _) => {
                return Err(LACKS_KEY);
            }
        };
        // Keep the branch's certificate if it expires later than the offered one. Otherwise
        // controllers whose clocks differ could undo each other's renewals.
        if let Some(Credential::Certificate(own)) = own
            && own.key == certificate.key
            && own.not_after > certificate.not_after
        {
            return Ok(self.credential.clone());
        }
        Ok(Credential::Certificate(certificate))
    }
}

impl HeldSnapshot {
    /// Describes `snapshot`, for a box that has no rescue login and can be given none.
    pub fn without_login(snapshot: &Snapshot) -> Self {
        Self {
            identity: identity_digest(&snapshot.branch, &snapshot.chassis_id, &snapshot.id),
            controllers: controllers_digest(&snapshot.controllers, snapshot.check_in),
            wans: wans_digest(&snapshot.wans),
            shorter_wans: shorter_wans_digests(&snapshot.wans),
            login_keys: BTreeSet::new(),
            addable_keys: Some(BTreeSet::new()),
            login_rules: None,
            may_add_operators: false,
            heartbeat: snapshot.heartbeat,
        }
    }

    /// Whether an offer of the WANs with this digest would leave the branch's WANs as they are.
    pub fn has_taken_wans(&self, offered: u64) -> bool {
        self.wans == offered || self.shorter_wans.contains(&offered)
    }

    /// Whether an offer of these fingerprints would leave the branch's login keys as they are.
    pub fn has_taken_keys(&self, offered: &BTreeSet<String>) -> bool {
        let is_addable = |key| self.addable_keys.as_ref().is_none_or(|keys| keys.contains(key));
        self.login_keys.is_subset(offered) && !offered.difference(&self.login_keys).any(is_addable)
    }

    /// Whether an offer of these rules would leave the branch's login as it is.
    pub fn has_taken_rules(&self, offered: LoginRules) -> bool {
        let operators = offered.operators && self.may_add_operators;
        self.login_rules
            .map_or(!operators, |held| (held.operators, held.record) == (operators, offered.record))
    }
}

pub fn identity_digest(branch: &Label, chassis_id: &Label, id: &Identity) -> u64 {
    digest(&(branch, chassis_id, id))
}

/// A digest of a snapshot's controllers and check-in interval, by which a controller can tell
/// whether a branch's copy is current. The order of the controllers does not affect it.
pub fn controllers_digest(controllers: &[Controller], check_in: Option<Interval>) -> u64 {
    let mut each: Vec<_> = controllers.iter().map(public_part).collect();
    each.sort();
    digest(&(each, check_in))
}

/// A digest of what a controller can offer of these WANs. It takes in 16 bits of each password's
/// hash, which shows a change but cannot confirm a guess.
pub fn wans_digest(wans: &[Wan]) -> u64 {
    let hint = |password: &Secret| (fingerprint(password.reveal()) as u16).to_string();
    let offerable = wans.iter().map(|wan| Wan { commands: None, ..wan.with_passwords(hint) });
    digest(&Vec::from_iter(offerable))
}

/// The value of [`HeldSnapshot::shorter_wans`] for a snapshot with these WANs.
fn shorter_wans_digests(wans: &[Wan]) -> Vec<u64> {
    let kept = wans.iter().enumerate().rev().take_while(|(_, wan)| wan.commands.is_some());
    kept.map(|(place, _)| wans_digest(&wans[..place])).collect()
}

/// Digests a controller without its pre-shared key, because a digest that included the key would
/// let someone test guesses at it.
fn public_part(controller: &Controller) -> u64 {
    digest(&Controller { remote_psk: None, ..controller.clone() })
}

fn digest(value: &impl Serialize) -> u64 {
    fingerprint(serde_json::to_vec(value).unwrap_or_default())
}
