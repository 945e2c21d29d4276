//! Remembers for a short time the sums that take reading much of a large fleet. Each open page of
//! the console asks for them every few seconds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vsup_host::store::locked;

/// A sum over fewer rows is always worked out anew.
const MANY_ROWS: usize = 100_000;
const KEPT_FOR: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Tallies(Arc<Mutex<HashMap<String, (Instant, serde_json::Value)>>>);

impl Tallies {
    /// Returns the sum that `key` stands for. `work_out` gives it, and how many rows it covers.
    pub fn get<T: Serialize + DeserializeOwned>(
        &self,
        key: String,
        work_out: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<T> {
        let mut kept = locked(&self.0);
        kept.retain(|_, (since, _)| since.elapsed() < KEPT_FOR);
        if let Some((_, sum)) = kept.get(&key) {
            return Ok(T::deserialize(sum)?);
        }
        drop(kept);
        let (sum, rows) = work_out()?;
        if rows >= MANY_ROWS {
            locked(&self.0).insert(key, (Instant::now(), serde_json::to_value(&sum)?));
        }
        Ok(sum)
    }

    pub fn count(&self, key: String, count: impl FnOnce() -> Result<usize>) -> Result<usize> {
        self.get(key, || count().map(|count| (count, count)))
    }
}

#[test]
fn only_a_large_count_is_remembered() {
    let tallies = Tallies::default();
    let counts = [7, 8, MANY_ROWS, 9].map(|count| tallies.count("a".into(), || Ok(count)).unwrap());
    assert_eq!(counts, [7, 8, MANY_ROWS, MANY_ROWS]);
    assert_eq!(tallies.count("b".into(), || Ok(9)).unwrap(), 9);
}
