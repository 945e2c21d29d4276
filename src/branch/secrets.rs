//! Masks secrets in text that a service controls, such as its `STATUS=`. Any local user can read
//! that text in `vsup status`, and the text of a failure is also sent in alarms.

use vsup_model::config::Config;
use vsup_model::failure::Failure;
use vsup_model::mask::Mask;
use vsup_model::status::ServiceStatus;
use vsup_policy::branch::{Event, ServiceEvent};

use super::{Daemon, Shared};

const MAX_STATUS_CHARS: usize = 200;

impl Shared {
    /// Returns a mask that hides the config's secrets, and the values that the services got from
    /// their env files.
    pub(super) fn secrets(&self, config: &Config) -> Mask {
        let mut mask = config.secrets();
        for value in self.env_values.borrow().values().flatten() {
            mask.add(value);
        }
        mask
    }
}

impl Daemon {
    /// Masks each service's status text, and only then truncates it, because the mask would not
    /// recognise half a secret.
    pub(super) fn mask_status_texts(&self, services: &mut [ServiceStatus]) {
        if services.iter().all(|service| service.status_text.is_none()) {
            return;
        }
        let mask = self.shared.secrets(&self.config);
        for service in services {
            // Drop the status text if the service's secrets are unknown, as when the env files of
            // an adopted service are gone.
            let are_secrets_known = self.shared.env_values.borrow().contains_key(&service.name);
            if let Some(text) = service.status_text.take()
                && are_secrets_known
            {
                let masked = mask.text(&text);
                service.status_text = Some(masked.chars().take(MAX_STATUS_CHARS).collect());
            }
        }
    }

    /// Masks the process name in an out-of-memory failure. A process can give itself any name, even
    /// a secret.
    pub(super) fn without_secrets(&self, mut event: Event) -> Event {
        if let Event::Service(_, ServiceEvent::Failed { failure, .. }) = &mut event
            && let Failure::ChildOutOfMemory(name) = failure
        {
            *name = self.shared.secrets(&self.config).text(name);
        }
        event
    }
}
