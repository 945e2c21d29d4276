//! The kernel modules that a rescue in the initramfs needs on this box.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use vsup_host::process::find_program;

use super::{entries_of, kernel_release, kernel_value};

const PCI_ETHERNET: &str = "0x0200";
/// The modules of the tunnel. A kernel may have some built in, or lack them.
const TUNNEL: &str = "8021q af_packet tun veth esp4 esp6 xfrm_user aes_generic authenc cbc cmac cryptomgr \
                      ctr drbg echainiv gcm ghash_generic hmac jitterentropy_rng seqiv sha256_generic \
                      sha512_generic xcbc";

/// The drivers of the network ports, of their PHYs and buses, and of the tunnel.
pub fn for_network() -> BTreeSet<String> {
    let ports = entries_of("/sys/class/net");
    let devices = ports.iter().flat_map(|port| [port.join("device"), port.join("phydev")]);
    let mut modules: BTreeSet<_> = devices.flat_map(drivers_above).collect();
    // A port that a dataplane has taken from Linux is known only by its PCI id.
    for device in entries_of("/sys/bus/pci/devices") {
        if kernel_value(device.join("class")).starts_with(PCI_ETHERNET) {
            modules.insert(kernel_value(device.join("modalias")));
        }
    }
    modules.extend(TUNNEL.split(' ').map(String::from));
    modules.extend(find_program("pppd").map(|_| "pppoe".into()));
    modules
}

/// The drivers that every boot loads early: the watchdog's, and the one that records a panic.
pub fn for_safeguards() -> BTreeSet<String> {
    let watchdogs = entries_of("/sys/class/watchdog");
    let mut modules: BTreeSet<_> =
        watchdogs.iter().flat_map(|dog| drivers_above(dog.join("device"))).collect();
    // Some drivers, such as i6300esb and softdog, tie their watchdog to no device.
    let installed = format!("/lib/modules/{}/kernel/drivers/watchdog", kernel_release());
    let names = entries_of(installed).into_iter().filter_map(|file| module_name(&file));
    modules.extend(names.filter(|name| Path::new("/sys/module").join(name).exists()));
    if Path::new("/sys/firmware/efi").exists() {
        modules.insert("efi_pstore".into());
    }
    if kernel_value("/sys/module/pstore/parameters/backend") == "ramoops" {
        modules.insert("ramoops".into());
    }
    modules
}

/// The name of the module in a file such as `i6300esb.ko.xz`.
fn module_name(file: &Path) -> Option<String> {
    Some(file.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn drivers_above(device: PathBuf) -> Vec<String> {
    let module_of = |device: &Path| {
        let module = std::fs::read_link(device.join("driver/module")).ok()?;
        Some(module.file_name()?.to_str()?.to_owned())
    };
    device
        .canonicalize()
        .iter()
        .flat_map(|device| device.ancestors())
        .filter_map(module_of)
        .collect()
}
