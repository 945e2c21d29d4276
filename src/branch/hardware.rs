//! Finds out which box this is: its serial, its model and its MACs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use vsup_host::process::{Launch, Reaper};
use vsup_host::store::blocking::off_loop;
use vsup_model::config::chassis_id::ChassisId;
use vsup_model::config::input;
use vsup_model::failure::Exit;
use vsup_model::join::{Hardware, MAX_MACS, MAX_TEXT_BYTES, is_filler};

const SERIAL_FILES: [&str; 4] = [
    "/sys/class/dmi/id/product_serial",
    "/sys/class/dmi/id/board_serial",
    "/sys/class/dmi/id/chassis_serial",
    "/sys/firmware/devicetree/base/serial-number",
];
const MODEL_FILES: [&str; 3] = [
    "/sys/class/dmi/id/product_name",
    "/sys/class/dmi/id/board_name",
    "/sys/firmware/devicetree/base/model",
];
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_OUTPUT_BYTES: u64 = 4096;
/// How long after vsup's start a port's driver may load.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(120);
const LOOK_FOR_PORTS_EVERY: Duration = Duration::from_millis(100);

/// Fails if the config's `chassis_id` cannot be read, or gives more than one line.
pub async fn identify(source: Option<ChassisId>, reaper: &Reaper) -> Result<Hardware> {
    let configured = match source {
        None => None,
        Some(ChassisId::Text(serial)) => Some(serial.to_string()),
        Some(ChassisId::File(path)) => {
            let bytes = off_loop(move || Ok(input::read_bytes(&path, MAX_OUTPUT_BYTES)?)).await?;
            Some(input::decode(&bytes).0.into_owned())
        }
        Some(ChassisId::Command(command)) => {
            let ran =
                Launch::default().output_of(reaper, &command, COMMAND_TIMEOUT, MAX_OUTPUT_BYTES);
            let (exit, printed) = ran.await?;
            ensure!(
                exit == Exit::Code(0),
                "`chassis_id.command` ended with {exit}: {}",
                printed.trim()
            );
            Some(printed)
        }
    };
    ensure!(
        configured.as_deref().is_none_or(|text| !trimmed(text).is_empty()),
        "`chassis_id` gives nothing"
    );
    let serial = configured.as_deref().map(trimmed).or_else(|| first_real(&SERIAL_FILES));
    let serial = serial.filter(|serial| !is_filler(serial));
    ensure!(
        serial.as_deref().is_none_or(is_one_line),
        "`chassis_id` must give one line of up to {MAX_TEXT_BYTES} bytes"
    );
    Ok(Hardware {
        serial: serial.and_then(|serial| serial.parse().ok()),
        model: first_real(&MODEL_FILES).unwrap_or_default(),
        macs: macs(),
    })
}

/// At boot vsup can start before the ports' drivers have loaded. `None` if no MAC turns up.
pub async fn wait_for_macs() -> Option<Vec<String>> {
    let looking = async {
        loop {
            tokio::time::sleep(LOOK_FOR_PORTS_EVERY).await;
            let macs = macs();
            if !macs.is_empty() {
                return macs;
            }
        }
    };
    tokio::time::timeout(DRIVER_TIMEOUT, looking).await.ok()
}

/// The text of the first of these files that the maker has filled in.
fn first_real(files: &[&str]) -> Option<String> {
    files.iter().filter_map(read).find(|text| !is_filler(text) && is_one_line(text))
}

/// The MACs of the physical ports, without those that a driver has made up or someone has set.
fn macs() -> Vec<String> {
    let ports = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let is_makers = |port: &std::path::PathBuf| {
        port.join("device").exists() && read(port.join("addr_assign_type")).as_deref() == Some("0")
    };
    let addresses = ports.map(|port| port.path()).filter(is_makers);
    let addresses = addresses.filter_map(|port| read(port.join("address")));
    let mut macs = Vec::from_iter(addresses.filter(|address| !is_filler(address)));
    macs.sort();
    macs.dedup();
    macs.truncate(MAX_MACS);
    macs
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(trimmed(&std::fs::read_to_string(path).ok()?))
}

/// A device tree ends each text with a NUL.
fn trimmed(text: &str) -> String {
    text.trim_matches(|c: char| c == '\0' || c.is_whitespace()).to_owned()
}

fn is_one_line(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control)
}
