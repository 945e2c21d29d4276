//! What in a config is secret.

use serde_yaml::Value;

use super::Config;
use super::consumers::Target;
use super::probe::{Probe, Ready};
use super::service::Kind;
use crate::model::mask::Mask;
use crate::model::text::MASK;

/// Everything under these keys.
const SECRET_KEYS: [&str; 4] = ["env", "secret", "headers", "webhook"];

impl Config {
    /// Without the values in env files.
    pub fn secrets(&self) -> Mask {
        let mut mask = Mask::default();
        let mut probes: Vec<_> = self.maintenance.reachable.iter().map(|it| &it.probe).collect();
        for service in &self.services {
            probes.extend(service.health().map(|it| &it.probe));
            let Some(run) = service.run() else { continue };
            run.context.env.iter().for_each(|(_, value)| mask.add(value.reveal()));
            if let Kind::Daemon { ready: Some(Ready::Probe { probe, .. }), .. } = &run.kind {
                probes.push(probe);
            }
        }
        for probe in probes {
            match probe {
                Probe::Http(url) => mask.add_url(url),
                Probe::Sip(target) => target.password().into_iter().for_each(|text| mask.add(text)),
                Probe::Tcp(_) | Probe::Exec(_) => {}
            }
        }
        for consumer in &self.alarms {
            let (Target::Webhook { http, .. } | Target::Alertmanager(http)) = &consumer.target
            else {
                continue;
            };
            mask.add_url(&http.url);
            for (_, value) in &http.headers {
                mask.add(value.reveal());
                // The token, without its scheme.
                value.reveal().split(' ').skip(1).for_each(|word| mask.add(word));
            }
            if let Target::Webhook { signing_key, .. } = &consumer.target {
                mask.add(http.url.reveal().path().trim_start_matches('/'));
                signing_key.iter().for_each(|key| mask.add(key.reveal()));
            }
        }
        mask
    }
}

/// A valid config's text, without its comments and its secrets, however short or however spelled.
pub fn without_secrets(text: &str, mask: &Mask) -> Option<String> {
    let mut value: Value = serde_yaml::from_str(text).ok()?;
    hide(&mut value, false, mask);
    serde_yaml::to_string(&value).ok()
}

fn hide(value: &mut Value, is_secret: bool, mask: &Mask) {
    match value {
        Value::Mapping(entries) => entries.iter_mut().for_each(|(key, value)| {
            hide(
                value,
                is_secret || key.as_str().is_some_and(|it| SECRET_KEYS.contains(&it)),
                mask,
            );
        }),
        Value::Sequence(items) => items.iter_mut().for_each(|item| hide(item, is_secret, mask)),
        Value::Tagged(tagged) => hide(&mut tagged.value, is_secret, mask),
        _ if is_secret => *value = MASK.into(),
        Value::String(text) => {
            let url = text.parse::<crate::model::endpoint::HttpUrl>().ok();
            *text = mask.text(&url.map_or(text.clone(), |url| url.public_part()));
        }
        Value::Number(number) if mask.text(&number.to_string()).contains(MASK) => {
            *value = MASK.into()
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
