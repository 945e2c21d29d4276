//! The bytes that vsup may spend in a month on a metered WAN. The units are decimal, as providers
//! count them.

use std::fmt;
use std::str::FromStr;

use crate::text::serde_as_text;

const UNITS: [(&str, u64); 3] = [("GB", 1_000_000_000), ("MB", 1_000_000), ("kB", 1_000)];
/// About one check-in.
const LEAST: u64 = 10_000;
const MOST: u64 = 1_000_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Budget(u64);

impl Budget {
    /// The least that a controller gives a branch. A smaller one leaves days between check-ins, and
    /// only a check-in could bring the correction of a mistake.
    pub const LEAST_OFFERED: Self = Self(1_000_000);

    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Budget {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = text[number.len()..].to_lowercase();
        let size = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&unit));
        let Some(((_, size), number)) = size.zip(number.trim().parse::<f64>().ok()) else {
            return Err(format!(
                "`{text}` is not a month's budget; write it in kB, MB or GB, such as 20MB"
            ));
        };
        let kilobytes = (number * *size as f64 / 1000.).round() as u64;
        match kilobytes.saturating_mul(1000) {
            bytes @ LEAST..=MOST => Ok(Self(bytes)),
            _ => Err(format!("`{text}` is out of range; write from 10kB to 1000GB")),
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let fitting = UNITS.into_iter().find(|(_, size)| self.0.is_multiple_of(*size));
        let (name, size) = fitting.unwrap_or(UNITS[2]);
        write!(out, "{}{name}", self.0 / size)
    }
}

serde_as_text!(Budget);

/// A metered WAN's bytes and budget for people to read, such as `1.2 MB of 20 MB this month`.
pub fn usage(month_bytes: Option<u64>, budget_bytes: Option<u64>) -> Option<String> {
    Some(format!("{} of {} this month", in_units(month_bytes?), in_units(budget_bytes?)))
}

fn in_units(bytes: u64) -> String {
    let (name, size) = UNITS.into_iter().find(|(_, size)| bytes >= *size).unwrap_or(UNITS[2]);
    let number = format!("{:.1}", bytes as f64 / size as f64);
    format!("{} {name}", number.trim_end_matches(".0"))
}

#[test]
fn a_budget_is_decimal_and_needs_its_unit() {
    for (text, stored) in [("20MB", "20MB"), ("20 mb", "20MB"), ("1.5GB", "1500MB")] {
        assert_eq!(text.parse::<Budget>().unwrap().to_string(), stored);
    }
    assert_eq!("20MB".parse::<Budget>().unwrap().bytes(), 20_000_000);
    for text in ["20", "true", "1,5GB", "2kB", "-1GB", "NaN MB", "1e30GB", ""] {
        assert!(text.parse::<Budget>().is_err(), "{text}");
    }
}
