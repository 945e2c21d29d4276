//! One stored copy of a snapshot, with the revision that orders it among other copies.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;
use vsup_host::store::sealed::Format;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_model::text::fingerprint;

pub(super) const FORMAT: Format = Format { kind: "snapshot", version: 1 };
/// The field that holds the revision, beside the snapshot's own fields. A release that does not
/// know the field skips it.
const REVISION: &str = "revision";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCopy {
    pub snapshot: Arc<Snapshot>,
    revision: Revision,
}

/// Orders the stored copies of a snapshot. A lineage is the series of copies that descend from one
/// box's first import, and each later import or update takes the next number in it. Numbers can be
/// compared only within one lineage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Revision {
    lineage: u64,
    number: u64,
    /// If this snapshot was imported over another box's snapshot, the lineage of that snapshot.
    /// This copy counts as newer than every copy of that lineage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaces: Option<u64>,
}

impl StoredCopy {
    /// Makes a copy of `snapshot` whose revision number is above those of all the `earlier` copies.
    /// It continues the lineage (the series of revisions) of the first of them, or starts a new one
    /// if there are none.
    pub fn after(earlier: &[Self], snapshot: &Snapshot) -> Self {
        let highest = earlier.iter().map(|copy| copy.revision.number).max().unwrap_or(0);
        let revision = match earlier.first() {
            Some(first) => Revision { number: highest.saturating_add(1), ..first.revision },
            None => Revision { lineage: fastrand::u64(..), number: 1, replaces: None },
        };
        Self { snapshot: Arc::new(snapshot.clone()), revision }
    }

    /// Like [`Self::after`], but for an import: only earlier copies for the same box are continued.
    /// A box that is cloned from an image thus begins its own series of revisions, so that no later
    /// revision of the image's snapshot, or of another clone's, counts as newer.
    pub fn imported_over(earlier: &[Self], snapshot: &Snapshot) -> Self {
        let (own, foreign): (Vec<_>, Vec<_>) =
            earlier.iter().cloned().partition(|copy| is_same_box(&copy.snapshot, snapshot));
        let mut copy = Self::after(&own, snapshot);
        if let Some(replaced) = foreign.last() {
            copy.revision.replaces = Some(replaced.revision.lineage);
        }
        copy
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        let Revision { lineage, number, replaces } = self.revision;
        (lineage == other.revision.lineage && number > other.revision.number)
            || replaces == Some(other.revision.lineage)
    }

    /// Whether the two copies conflict: both are for this box, neither is known to be newer, and
    /// they differ in key or controllers, so perhaps only one can still open a tunnel.
    pub fn is_rival_of(&self, other: &Self) -> bool {
        let own = &self.snapshot;
        let theirs = &other.snapshot;
        let is_ordered = self.is_newer_than(other) || other.is_newer_than(self);
        let calls_alike = self.has_same_key(other) && own.controllers == theirs.controllers;
        !is_ordered && is_same_box(own, theirs) && !calls_alike
    }

    /// Whether both copies have the same id and secret key. A certificate that was renewed with the
    /// same private key counts as the same.
    pub fn has_same_key(&self, other: &Self) -> bool {
        self.snapshot.id == other.snapshot.id
            && secret_key(&self.snapshot) == secret_key(&other.snapshot)
    }

    /// Returns a name for this copy, made from its revision. The name tells the copy from any
    /// other, and reveals none of its content.
    pub fn label(&self) -> String {
        format!("{:016x}-{}", self.revision.lineage, self.revision.number)
    }
}

pub fn is_same_box(one: &Snapshot, other: &Snapshot) -> bool {
    one.chassis_id == other.chassis_id || one.branch == other.branch
}

pub fn secret_key(snapshot: &Snapshot) -> &[u8] {
    match &snapshot.credential {
        Credential::Psk(key) => key.reveal(),
        Credential::Certificate(certificate) => certificate.key.reveal().as_bytes(),
    }
}

impl Serialize for StoredCopy {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut fields = serde_json::to_value(&*self.snapshot).map_err(ser::Error::custom)?;
        fields[REVISION] = serde_json::to_value(self.revision).map_err(ser::Error::custom)?;
        fields.serialize(out)
    }
}

impl<'de> Deserialize<'de> for StoredCopy {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let fields = Value::deserialize(input)?;
        let revision = match fields.get(REVISION) {
            Some(revision) => Revision::deserialize(revision).map_err(de::Error::custom)?,
            // This copy has no revision, because an older vsup wrote it. Treat it as number 0 of
            // its own lineage, whose id is a fingerprint of the content.
            None => {
                Revision { lineage: fingerprint(fields.to_string()), number: 0, replaces: None }
            }
        };
        let snapshot = serde_json::from_value(fields).map_err(de::Error::custom)?;
        Ok(Self { snapshot: Arc::new(snapshot), revision })
    }
}
