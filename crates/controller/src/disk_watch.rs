//! Warns of a full or read-only disk, before an alarm finds it so, and of a store that was damaged.

use std::path::Path;
use std::time::Duration;

use nix::sys::statvfs::{FsFlags, statvfs};
use vsup_host::logging::warnings::Warnings;
use vsup_host::store::blocking::one_at_a_time;
use vsup_model::config::dirs::Dirs;

const PERIOD: Duration = Duration::from_secs(2);
const FULL_BELOW_BYTES: u64 = 1 << 20;
const TOPIC: &str = "disk";

pub async fn run(dirs: Dirs, warnings: Warnings) {
    loop {
        let dirs = dirs.clone();
        let look = move || {
            let faults = [fault_of(&dirs.state), fault_of(&dirs.log), damage_in(&dirs.state)];
            Ok(Vec::from_iter(faults.into_iter().flatten()).join("; "))
        };
        let faults = one_at_a_time(TOPIC.into(), look).await;
        let faults = faults.unwrap_or_else(|error| format!("{error:#}"));
        warnings.set(TOPIC, Some(faults).filter(|faults| !faults.is_empty()));
        tokio::time::sleep(PERIOD).await;
    }
}

fn fault_of(directory: &Path) -> Option<String> {
    let disk = statvfs(directory).ok()?;
    let free_bytes = disk.blocks_free().saturating_mul(disk.fragment_size());
    let fault = match disk.flags().contains(FsFlags::ST_RDONLY) {
        true => "read-only",
        // Some file systems keep a few blocks even from root, and some report no size at all.
        false
            if disk.blocks() > 0
                && (free_bytes < FULL_BELOW_BYTES || disk.blocks_available() == 0) =>
        {
            "full"
        }
        false => return None,
    };
    Some(format!("the disk of {} is {fault}", directory.display()))
}

fn damage_in(state_dir: &Path) -> Option<String> {
    let kept = ["store.sqlite.damaged", "outbox.sqlite.damaged"].map(|name| state_dir.join(name));
    let path = kept.into_iter().find(|path| path.exists())?;
    Some(format!(
        "the store was damaged, and is repaired; the log says what is lost. Check the disk, and delete {}",
        path.display()
    ))
}
