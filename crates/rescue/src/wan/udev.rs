//! Lets udev name a port before vsup brings it up. udev cannot rename a port that is up, and the
//! box's network settings would then not find it.

use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::netlink::Link;

const RUN_DIR: &str = "/run/udev";
/// udev may be what is broken, so the wait has a limit.
const MAX_WAIT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) async fn until_named(port: &Link) {
    if port.up || port.kind.is_some() || !Path::new(RUN_DIR).exists() {
        return;
    }
    let record = Path::new(RUN_DIR).join(format!("data/n{}", port.index));
    let deadline = Instant::now() + MAX_WAIT;
    while !record.exists() && Instant::now() < deadline {
        sleep(LOOK_EVERY).await;
    }
}
