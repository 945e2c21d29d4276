//! The credentials that the controllers have given this box for its initramfs.

use std::collections::BTreeMap;
use std::path::Path;

use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::fallback::BootCredential;
use vsup_model::snapshot::ControllerKey;

const FORMAT: Format = Format { kind: "boot-keys", version: 1 };

/// Controllers give the same credential, unless they share no database and a rotation came between
/// their answers.
pub type BootKeys = BTreeMap<ControllerKey, BootCredential>;

pub fn file(state_dir: &Path) -> Sealed {
    Sealed::durable(FORMAT, &state_dir.join("boot-keys")).not_held()
}

/// If the file is lost, the next check-in brings the credentials again.
pub fn read(state_dir: &Path) -> BootKeys {
    file(state_dir).read().ok().flatten().unwrap_or_default()
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, BootKeys);
}
