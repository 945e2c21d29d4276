//! Finds out which release the box runs, for its alarms and check-ins.

use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;
use vsup_host::store::blocking::one_at_a_time;
use vsup_model::config::{MAX_BYTES, Release, input};

const OS_RELEASE: [&str; 2] = ["/etc/os-release", "/usr/lib/os-release"];
/// If the disk takes longer, the alarm goes without the release.
const READ_TIMEOUT: Duration = Duration::from_millis(250);

/// Reads the file at each call, because an update can change it while vsup runs.
pub async fn find(configured: Option<Release>) -> Option<String> {
    if let Some(release) = configured {
        return Some(release.to_string());
    }
    let text_of = |path| input::read_text(Path::new(path), MAX_BYTES).ok();
    let read = move || Ok(OS_RELEASE.into_iter().find_map(text_of));
    let text =
        timeout(READ_TIMEOUT, one_at_a_time("os-release".into(), read)).await.ok()?.ok()??;
    named_in(&text)
}

/// An image's own name and version say more than those of the distribution that it is built on.
fn named_in(os_release: &str) -> Option<String> {
    let value = |key: &str| {
        let mut lines = os_release.lines().rev();
        let quoted = lines.find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='))?;
        Some(quoted.trim_matches(['"', '\''])).filter(|value| !value.is_empty())
    };
    let parts = match value("IMAGE_VERSION") {
        Some(version) => [value("IMAGE_ID"), Some(version), None],
        None => [value("ID"), value("VERSION_ID"), value("BUILD_ID")],
    };
    let release = Vec::from_iter(parts.into_iter().flatten()).join(" ");
    (!release.is_empty()).then_some(release)
}

#[test]
fn an_images_version_goes_before_its_distributions() {
    let debian = "PRETTY_NAME=\"Debian 12\"\nVERSION_ID=\"12\"\r\nID=debian\nID_LIKE=x\n";
    let with = |more: &str| named_in(&format!("{debian}{more}")).unwrap();
    assert_eq!(with("IMAGE_VERSION="), "debian 12");
    assert_eq!(with("BUILD_ID='20270101'"), "debian 12 20270101");
    assert_eq!(with("IMAGE_ID=edge\nIMAGE_VERSION=2.4.1"), "edge 2.4.1");
    assert_eq!(named_in("# ID=none\n"), None);
}
