//! Warnings about problems that persist. Each warning is logged once, and is then listed in the
//! daemon's status until it is withdrawn.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::store::locked;

const RETRY_EVERY: Duration = Duration::from_secs(2);

/// The warnings that currently apply, at most one for each topic. Clones share the same warnings.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<BTreeMap<String, String>>>);

impl Warnings {
    /// Sets the warning for `topic`, and logs it if it is new. `None` withdraws the warning.
    pub fn set(&self, topic: &str, warning: Option<String>) {
        let mut warnings = locked(&self.0);
        match warning {
            Some(warning) if warnings.get(topic) != Some(&warning) => {
                tracing::warn!("{warning}");
                warnings.insert(topic.to_owned(), warning);
            }
            Some(_) => {}
            None => drop(warnings.remove(topic)),
        }
    }

    /// Retries `attempt` until it succeeds, for example to bind a port that is in use. Until then,
    /// the latest error is shown as the warning for `topic`.
    pub async fn retry<T>(&self, topic: &str, attempt: impl AsyncFn() -> Result<T, String>) -> T {
        loop {
            match attempt().await {
                Ok(value) => {
                    self.set(topic, None);
                    return value;
                }
                Err(warning) => self.set(topic, Some(warning)),
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }

    pub fn first_on(&self, is_wanted: impl Fn(&str) -> bool) -> Option<String> {
        locked(&self.0).iter().find(|(topic, _)| is_wanted(topic)).map(|(_, text)| text.clone())
    }

    pub fn all(&self) -> Vec<String> {
        locked(&self.0).values().cloned().collect()
    }
}
