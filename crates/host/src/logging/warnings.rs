//! Standing warnings: each is logged once, and shown until it is withdrawn.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

const RETRY_EVERY: Duration = Duration::from_secs(2);

/// The standing warnings, by topic.
#[derive(Default)]
pub struct Warnings(RefCell<BTreeMap<String, String>>);

impl Warnings {
    /// Sets the warning for `topic`, and logs it if it is new. `None` withdraws the warning.
    pub fn set(&self, topic: &str, warning: Option<String>) {
        let mut warnings = self.0.borrow_mut();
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
        self.0.borrow().iter().find(|(topic, _)| is_wanted(topic)).map(|(_, text)| text.clone())
    }

    pub fn all(&self) -> Vec<String> {
        self.0.borrow().values().cloned().collect()
    }
}
