//! One stored copy of a snapshot, and its place among the earlier and later ones.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::Value;

use crate::model::snapshot::{Credential, Snapshot};
use crate::model::text::fingerprint;

/// One more field beside the snapshot's own, which a release that does not know it passes over.
const REVISION: &str = "revision";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCopy {
    pub snapshot: Arc<Snapshot>,
    revision: Revision,
}

/// Each import or update takes the next number. Numbers compare only within one lineage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Revision {
    lineage: u64,
    number: u64,
}

impl StoredCopy {
    /// The copy that replaces `earlier`. It continues the lineage of the first of them.
    pub fn after(earlier: &[Self], snapshot: &Snapshot) -> Self {
        let lineage =
            earlier.first().map_or_else(|| fastrand::u64(..), |copy| copy.revision.lineage);
        let highest = earlier.iter().map(|copy| copy.revision.number).max().unwrap_or(0);
        let revision = Revision { lineage, number: highest.saturating_add(1) };
        Self { snapshot: Arc::new(snapshot.clone()), revision }
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.revision.lineage == other.revision.lineage
            && self.revision.number > other.revision.number
    }

    /// Whether both are this box's, only one may still open a tunnel, and nothing says which.
    pub fn is_rival_of(&self, other: &Self) -> bool {
        let own = &self.snapshot;
        let theirs = &other.snapshot;
        let is_ordered = self.is_newer_than(other) || other.is_newer_than(self);
        let is_same_box = own.chassis_id == theirs.chassis_id || own.branch == theirs.branch;
        let calls_alike = self.has_same_key(other) && own.controllers == theirs.controllers;
        !is_ordered && is_same_box && !calls_alike
    }

    /// A renewed certificate has the same key as the one before.
    pub fn has_same_key(&self, other: &Self) -> bool {
        self.snapshot.id == other.snapshot.id
            && secret_key(&self.snapshot) == secret_key(&other.snapshot)
    }

    /// Tells this copy from any other, and reveals nothing of it.
    pub fn label(&self) -> String {
        format!("{:016x}-{}", self.revision.lineage, self.revision.number)
    }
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
            // A release without revisions wrote it. Its content names the lineage that it begins.
            None => Revision { lineage: fingerprint(fields.to_string()), number: 0 },
        };
        let snapshot = serde_json::from_value(fields).map_err(de::Error::custom)?;
        Ok(Self { snapshot: Arc::new(snapshot), revision })
    }
}
