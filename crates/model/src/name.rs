//! Types for the names of services, snapshots and interfaces. A name is validated when it is
//! parsed, so that no later use needs to escape it.

use super::text::checked_text;

checked_text!(
    /// A service's name, which is safe to use as a file name and as a cgroup name.
    ServiceName,
    file_safe
);

checked_text!(
    /// A snapshot's name, which is safe to use as a file name.
    SnapshotName,
    file_safe
);

checked_text!(
    /// Free text that identifies something, such as a branch or a chassis.
    Label,
    |text| match text.len() {
        _ if text.trim().is_empty() => Err("the value is empty; fill it in".into()),
        ..=255 => Ok(()),
        _ => Err("the value is longer than 255 bytes; shorten it".into()),
    }
);

checked_text!(InterfaceName, |text| {
    let allowed = |c: char| c.is_ascii_graphic() && !matches!(c, '/' | ':' | '%');
    let fits = (1..16).contains(&text.len()) && !text.starts_with('-');
    if fits && text.chars().all(allowed) && !matches!(text, "." | "..") {
        return Ok(());
    }
    Err(format!(
        "`{text}` is not a Linux interface name; write one that `ip link` shows, such as eth0"
    ))
});

impl SnapshotName {
    pub const POSTSTAGING: &str = "BRANCH-POSTSTAGING";
    pub const PRESTAGING: &str = "BRANCH-PRESTAGING";

    /// A sort key that puts snapshots in the order in which the branch tries them.
    pub fn rank(&self) -> (u8, Self) {
        let rank = match &**self {
            Self::POSTSTAGING => 0,
            Self::PRESTAGING => 1,
            _ => 2,
        };
        (rank, self.clone())
    }
}

fn file_safe(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.' | '@');
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    if starts_well && text.len() <= 64 && text.chars().all(allowed) {
        return Ok(());
    }
    Err(format!(
        "`{text}` is not a valid name; use up to 64 letters, digits and _ - . @, \
         starting with a letter or a digit"
    ))
}
