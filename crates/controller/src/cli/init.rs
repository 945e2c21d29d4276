//! `vsup controller init`, which writes a config with the recommended settings.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use vsup_host::cli::{CONTROLLER_CONFIG, DEFAULT_CONFIG, Misuse, Session};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{MAX_BYTES, input};
use vsup_model::login::Key;
use vsup_model::text::shell_word;

use super::args::Init;
use crate::config::ControllerConfig;

const TEMPLATE: &str = include_str!("init.yaml");
const NO_KEYS: &str =
    "  # A listed key also works from the NOC's network, when no controller is running.
  # keys: [\"ssh-ed25519 AAAA... noc\"]\n";

pub fn run(session: &Session, Init { address, id, keys }: Init) -> Result<()> {
    let is_default = [DEFAULT_CONFIG, CONTROLLER_CONFIG].map(Path::new).contains(&&*session.config);
    let path = if is_default { Path::new(CONTROLLER_CONFIG) } else { &session.config };
    let mut listed = String::new();
    for file in &keys {
        let text = input::read_text(file, MAX_BYTES)?;
        let key: Key = text.trim().parse().map_err(|why| InvalidFile::new(file, None, why))?;
        listed += &format!("    - {}\n", json!(key));
    }
    let text = TEMPLATE
        .replace("$address", &json!(address).to_string())
        .replace("$id", &json!(id).to_string())
        .replace(
            "$keys",
            &if keys.is_empty() { NO_KEYS.into() } else { format!("  keys:\n{listed}") },
        );
    ControllerConfig::parse(path, &text)
        .map_err(|error| Misuse(format!("nothing was written: {error}")))?;

    let path = &std::path::absolute(path)?;
    atomic::make_dir(path.parent().unwrap_or(path), 0o755, Durability::PowerCut)?;
    ensure!(
        !path.exists(),
        "{} exists already; edit it and reload the controller, or move it away first",
        path.display()
    );
    atomic::replace(path, text.as_bytes(), PRIVATE, Durability::PowerCut)?;
    let option = if is_default {
        String::new()
    } else {
        format!(" --config {}", shell_word(&path.to_string_lossy()))
    };
    let start = if is_default {
        "systemctl start vsup-controller".into()
    } else {
        format!("vsup controller run{option}")
    };
    session.report(&json!({ "config": path }), |_| {
        format!(
            "Wrote {}. Let UDP ports 500, 4500 and 8470, and TCP port 443, reach this host. Then:

  {start}
  vsup controller join-key create image1{option} > image.yaml
  # In the image, or on each box: vsup snapshot import image.yaml
  vsup controller enroll BRANCH1 --chassis-id SERIAL --join{option}
  vsup controller{option} ssh BRANCH1",
            path.display()
        )
    })
}
