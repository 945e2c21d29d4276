//! Finds the secrets in a config, so that they can be masked.

use serde_yaml::Value;

use super::Config;
use super::command::Command;
use super::consumers::Target;
use super::probe::{Probe, Ready};
use super::service::{Kind, Reload, Service};
use crate::mask::Mask;
use crate::text::MASK;

/// The config keys whose values, at any depth, are all treated as secrets.
const SECRET_KEYS: [&str; 4] = ["env", "secret", "headers", "webhook"];

impl Config {
    /// Collects the secrets in this config into a mask that can hide them in text. The values in
    /// services' env files are not included.
    pub fn secrets(&self) -> Mask {
        let mut mask = Mask::default();
        let mut probes: Vec<_> =
            self.maintenance.reachable.iter().map(|check| &check.probe).collect();
        for service in &self.services {
            probes.extend(service.health().map(|check| &check.probe));
            for command in commands_of(service) {
                add_urls_in(&mut mask, command);
            }
            let Some(run) = service.run() else { continue };
            for (_, value) in &run.context.env {
                mask.add(value.reveal());
            }
            if let Kind::Daemon { ready: Some(Ready::Probe { probe, .. }), .. } = &run.kind {
                probes.push(probe);
            }
        }
        for probe in probes {
            match probe {
                Probe::Http(url) => mask.add_url(url),
                Probe::Sip(target) => {
                    if let Some(password) = target.password() {
                        mask.add(password);
                    }
                }
                Probe::Exec(command) => add_urls_in(&mut mask, command),
                Probe::Tcp(_) => {}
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
                // A header's value may be a scheme and a token, as in `Bearer TOKEN`. Also hide the
                // token where it appears without the scheme.
                for word in value.reveal().split(' ').skip(1) {
                    mask.add(word);
                }
            }
            if let Target::Webhook { signing_key, .. } = &consumer.target {
                mask.add(http.url.reveal().path().trim_start_matches('/'));
                if let Some(key) = signing_key {
                    mask.add(key.reveal());
                }
            }
        }
        mask
    }
}

fn commands_of(service: &Service) -> impl Iterator<Item = &Command> {
    let mut commands: Vec<_> = service.guards().iter().map(|guard| guard.check.as_ref()).collect();
    if let Some(Reload::Command(command)) = &service.reload {
        commands.push(Some(command));
    }
    if let Some(run) = service.run() {
        let hooks = [&run.pre_start, &run.post_start, &run.post_stop, &run.stop.command];
        commands.push(Some(&run.command));
        commands.extend(hooks.map(Option::as_ref));
    }
    commands.into_iter().flatten()
}

fn add_urls_in(mask: &mut Mask, command: &Command) {
    for argument in &command.arguments {
        mask.add_urls_in(argument);
        // In a shell command line a URL may end at `'`, `;` or `)`, so search between those too.
        for part in argument.split(['\'', ';', ')']) {
            mask.add_urls_in(part);
        }
    }
}

/// Returns a valid config's text with its comments and secrets removed, even secrets that are very
/// short or unusually spelled.
pub fn without_secrets(text: &str, mask: &Mask) -> Option<String> {
    let mut value: Value = serde_yaml::from_str(text).ok()?;
    hide(&mut value, false, mask);
    serde_yaml::to_string(&value).ok()
}

fn hide(value: &mut Value, is_secret: bool, mask: &Mask) {
    match value {
        Value::Mapping(entries) => {
            for (key, value) in entries {
                let has_secret_key = key.as_str().is_some_and(|name| SECRET_KEYS.contains(&name));
                hide(value, is_secret || has_secret_key, mask);
            }
        }
        Value::Sequence(items) => {
            for item in items {
                hide(item, is_secret, mask);
            }
        }
        Value::Tagged(tagged) => hide(&mut tagged.value, is_secret, mask),
        _ if is_secret => *value = MASK.into(),
        Value::String(text) => {
            let url = text.parse::<crate::endpoint::HttpUrl>().ok();
            *text = mask.text(&url.map_or(text.clone(), |url| url.public_part()));
        }
        Value::Number(number) if mask.text(&number.to_string()).contains(MASK) => {
            *value = MASK.into()
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
