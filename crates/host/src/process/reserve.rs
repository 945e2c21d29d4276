//! Limits the services' combined resources, so that enough remain for a rescue tunnel and a login.

use std::fs;
use std::path::Path;

use vsup_model::config::limits::Amount;

/// The least and the most process slots to withhold from the services. Within this range, a quarter
/// of the box's process limit is withheld.
const RESERVED_PIDS: (u64, u64) = (256, 4096);
/// The memory protected for a rescue, set as `memory.min`. The kernel reclaims no memory from vsup,
/// charon, the relay and the logins while they use less than this in total. The services can use
/// any unused part. The package's systemd units pass the protection down the cgroup tree.
pub const PROTECTED_BYTES: u64 = 64 << 20;
/// The services' CPU weight, against the default of 100 for vsup's own cgroup. The weight matters
/// only while a processor is full.
const CPU_WEIGHT: u64 = 50;

/// Returns the limits on all services together, each as a cgroup controller, a file name and a
/// value. `own` is vsup's cgroup, beneath which the services run. The services' memory is unlimited
/// unless `reserved_bytes` is given.
pub fn services_limits(
    own: &Path,
    reserved_bytes: Option<u64>,
) -> [(&'static str, &'static str, Option<Amount>); 3] {
    let inherited = |file| own.ancestors().filter_map(move |cgroup| number_in(&cgroup.join(file)));
    let kernel = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
    let pids = kernel.iter().filter_map(|file| number_in(file)).chain(inherited("pids.max")).min();
    let memory = reserved_bytes.map_or(Some(Amount::Unlimited), |reserved| {
        let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
        let all = ordinary_memory(&meminfo).into_iter().chain(inherited("memory.max")).min()?;
        Some(Amount::Of(less_reserve(all, (reserved, reserved))))
    });
    [
        ("pids", "pids.max", pids.map(|all| Amount::Of(less_reserve(all, RESERVED_PIDS)))),
        ("memory", "memory.max", memory),
        ("cpu", "cpu.weight", Some(Amount::Of(CPU_WEIGHT))),
    ]
}

/// Returns `all` minus a reserve. The reserve is a quarter of `all`, clamped to `least..=most`, and
/// never more than half of `all`.
fn less_reserve(all: u64, (least, most): (u64, u64)) -> u64 {
    all - (all / 4).clamp(least, most).min(all / 2)
}

/// Total memory in bytes without huge pages, which a login cannot use and `memory.max` does not
/// count.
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
        let left = [400, 600, 4096, 65536].map(|all| less_reserve(all, RESERVED_PIDS));
        assert_eq!(left, [200, 344, 3072, 61440]);
    }

    #[test]
    fn memory_is_capped_only_on_request() {
        let unit = tempfile::tempdir().unwrap();
        fs::write(unit.path().join("memory.max"), "512000\n").unwrap();
        let caps = [None, Some(12000)].map(|reserved| services_limits(unit.path(), reserved)[1].2);
        assert_eq!(caps, [Some(Amount::Unlimited), Some(Amount::Of(500_000))]);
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
        assert_eq!(services_limits(&unit, None)[0], ("pids", "pids.max", Some(Amount::Of(344))));
    }
}
