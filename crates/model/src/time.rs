//! The supervisor's clock, the wall clock, and durations as people write them.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;
use std::time::Duration;

use chrono::{DateTime, FixedOffset, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

use super::text::{deserialize_from_text, serde_as_text};

const YEAR_1: i64 = -62_135_596_800_000;
const END_OF_9999: i64 = 253_402_300_799_999;

/// A point in time on vsup's own clock, which counts the milliseconds that the box has been powered
/// on. The clock goes on from its stored value after a reboot, and ignores changes to the date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// The seconds until `later`, rounded up so that a countdown shows 0 only when it is over.
    pub fn seconds_until(self, later: Self) -> u64 {
        later.0.saturating_sub(self.0).div_ceil(1000)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, wait: Duration) -> Self {
        let millis = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(millis))
    }
}

/// Milliseconds since 1970, for people to read. The wall clock may jump, so no timer uses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub i64);

impl WallTime {
    pub fn unix_seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Returns this time if it is later than `earlier`, and otherwise 1 ms after `earlier`. This
    /// keeps timestamps in order when the wall clock has been set back.
    pub fn after(self, earlier: Self) -> Self {
        self.max(earlier + Duration::from_millis(1))
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)))
    }

    /// How long after `earlier` this is. Zero if it is not after `earlier`.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or_default())
    }

    pub fn seconds_since(self, earlier: Self) -> u64 {
        u64::try_from(self.0.saturating_sub(earlier.0) / 1000).unwrap_or_default()
    }

    /// Whether this is before any release of vsup, as on a box whose clock has never been set.
    pub fn is_implausible(self) -> bool {
        const START_OF_2026: WallTime = WallTime(1_767_225_600_000);
        self < START_OF_2026
    }

    /// The calendar month in UTC, such as `2026-01`.
    pub fn month(self) -> String {
        self.plain().chars().take("2026-01".len()).collect()
    }

    /// Formats the time for display, as RFC 3339 in whole seconds.
    pub fn plain(self) -> String {
        self.in_four_digit_years().to_rfc3339_opts(SecondsFormat::Secs, true)
    }

    /// Clamps the time to the years 1 to 9999, because RFC 3339 allows only four-digit years.
    fn in_four_digit_years(self) -> DateTime<Utc> {
        DateTime::from_timestamp_millis(self.0.clamp(YEAR_1, END_OF_9999)).unwrap_or_default()
    }
}

impl Add<Duration> for WallTime {
    type Output = Self;
    fn add(self, wait: Duration) -> Self {
        let millis = i64::try_from(wait.as_millis()).unwrap_or(i64::MAX);
        Self(self.0.saturating_add(millis))
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.in_four_digit_years().to_rfc3339_opts(SecondsFormat::Millis, true))
    }
}

impl FromStr for WallTime {
    type Err = chrono::ParseError;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Use a parser that is laxer than RFC 3339, because files that older releases stored may
        // hold a five-digit year.
        let time: DateTime<FixedOffset> = text.parse()?;
        Ok(Self(time.timestamp_millis().clamp(YEAR_1, END_OF_9999)))
    }
}

serde_as_text!(WallTime);

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub at: Moment,
    pub wall: WallTime,
}

/// A duration from a file or a command line, such as `15m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);
        // Catch a capital M: humantime reads `15M` as months, but the author means minutes.
        let months = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
        let too_long = || Err(format!("`{text}` is longer than a year; shorten it"));
        // Check the length of each part, such as `1h` and `5m` in `1h 5m`, before parsing the
        // whole, because the humantime crate panics on some sums that overflow.
        let mut terms =
            text.as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
        let length = |term| humantime::parse_duration(str::from_utf8(term).ok()?).ok();
        if terms.any(|term| length(term) > Some(YEAR)) {
            return too_long();
        }
        match humantime::parse_duration(text) {
            Ok(_) if months => Err(format!("`{text}` is ambiguous; write minutes with a small m")),
            Ok(duration) if duration <= YEAR => Ok(Self(duration)),
            Ok(_) => too_long(),
            Err(_) => Err(format!(
                "`{text}` is not a duration; write a number and a unit, such as 500ms, 30s or 15m"
            )),
        }
    }
}

deserialize_from_text!(Span);

/// A [`Span`] that must not be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub Duration);

impl FromStr for Period {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Span(duration) if duration.as_millis() > 0 => Ok(Self(duration)),
            Span(_) => Err("the duration is zero; write at least 1ms".into()),
        }
    }
}

deserialize_from_text!(Period);

/// The longest time from one check-in to the next, or from one heartbeat to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval(pub Duration);

impl FromStr for Interval {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Span(duration) if duration.as_secs() > 0 => Ok(Self(duration)),
            Span(_) => Err("the interval is too short; write at least 1s".into()),
        }
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(out)
    }
}

serde_as_text!(Interval);

/// Formats a duration with only its two largest units, such as `15m`, `1h 5m` or `250ms`.
pub fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, small) = match seconds {
        0 if !duration.is_zero() => return format!("{}ms", duration.as_millis()),
        0..60 => ((seconds, "s"), (0, "")),
        60..3600 => ((seconds / 60, "m"), (seconds % 60, "s")),
        3600..86400 => ((seconds / 3600, "h"), (seconds % 3600 / 60, "m")),
        86400.. => ((seconds / 86400, "d"), (seconds % 86400 / 3600, "h")),
    };
    match small {
        (0, _) => format!("{}{}", large.0, large.1),
        _ => format!("{}{} {}{}", large.0, large.1, small.0, small.1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_time_that_is_read_can_be_written_and_read_again() {
        for (text, written) in [
            ("9999-12-31T23:59:59-12:00", "9999-12-31T23:59:59.999Z"),
            ("+10000-01-01T11:59:59.000Z", "9999-12-31T23:59:59.999Z"),
            ("0000-01-01T00:00:00+14:00", "0001-01-01T00:00:00.000Z"),
            ("-0001-12-31T10:00:00.000Z", "0001-01-01T00:00:00.000Z"),
        ] {
            let time: WallTime = text.parse().unwrap();
            assert_eq!((&*time.to_string(), written.parse()), (written, Ok(time)));
        }
    }

    #[test]
    fn durations_need_a_unit_and_print_briefly() {
        assert!("15".parse::<Span>().is_err());
        assert!("5M".parse::<Span>().is_err());
        assert!("5M30s".parse::<Span>().is_err());
        assert!("18446744073709551615s 1000ms".parse::<Span>().unwrap_err().contains("a year"));
        assert!("0s".parse::<Period>().is_err());
        for text in ["15m", "1h 5m", "250ms", "0s", "2d 3h"] {
            assert_eq!(brief(text.parse::<Span>().unwrap().0), text);
        }
    }
}
