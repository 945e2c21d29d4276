//! How much the services may take together, so that a rescue and a login still have room.

use std::fs;
use std::path::Path;

/// The reserve is a quarter of the box, within these bounds. The kernel and other daemons use it
/// too: on a bare Debian with 1 GiB they take 130 MiB, and with no more than that charon cannot start.
const RESERVED_PIDS: (u64, u64) = (256, 4096);
const RESERVED_BYTES: (u64, u64) = (128 << 20, 512 << 20);
/// Against the default of 100 for vsup's own cgroup. It matters only while a processor is full.
const CPU_WEIGHT: u64 = 50;

/// The controller, file and value of each limit, for services that run beneath the cgroup `own`.
pub fn services_limits(
    own: &Path,
    reserved_bytes: Option<u64>,
) -> [(&'static str, &'static str, Option<u64>); 3] {
    let inherited = |file| own.ancestors().filter_map(move |cgroup| number_in(&cgroup.join(file)));
    let kernel = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
    let pids = kernel.iter().filter_map(|file| number_in(file)).chain(inherited("pids.max")).min();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let bytes = ordinary_memory(&meminfo).into_iter().chain(inherited("memory.max")).min();
    let reserved_bytes = reserved_bytes.map_or(RESERVED_BYTES, |bytes| (bytes, bytes));
    [
        ("pids", "pids.max", pids.map(|all| less_reserve(all, RESERVED_PIDS))),
        ("memory", "memory.max", bytes.map(|all| less_reserve(all, reserved_bytes))),
        ("cpu", "cpu.weight", Some(CPU_WEIGHT)),
    ]
}

/// However small the box, the services keep half of it.
fn less_reserve(all: u64, (least, most): (u64, u64)) -> u64 {
    all - (all / 4).clamp(least, most).min(all / 2)
}

/// Huge pages are left out: a login cannot use them, and `memory.max` does not count them.
fn ordinary_memory(meminfo: &str) -> Option<u64> {
    let kibibytes = |name| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(kibibytes("MemTotal:")?.saturating_sub(kibibytes("Hugetlb:").unwrap_or(0)) << 10)
}

fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_box_within_its_bounds() {
        let left = [128, 384, 1024, 65536].map(|all| less_reserve(all << 20, RESERVED_BYTES) >> 20);
        assert_eq!(left, [64, 256, 768, 65024]);
    }

    #[test]
    fn huge_pages_are_no_room_for_a_login() {
        let meminfo = "MemTotal:  4096 kB\nMemFree:  7 kB\nHugetlb:  3072 kB\n";
        assert_eq!(ordinary_memory(meminfo), Some(1 << 20));
    }

    #[test]
    fn the_lowest_limit_above_vsup_is_the_size_of_the_box() {
        let slice = tempfile::tempdir().unwrap();
        let unit = slice.path().join("unit");
        fs::create_dir(&unit).unwrap();
        fs::write(slice.path().join("pids.max"), "600\n").unwrap();
        fs::write(unit.join("pids.max"), "max\n").unwrap();
        assert_eq!(services_limits(&unit, None)[0], ("pids", "pids.max", Some(344)));
    }
}
