//! The one table, in Markdown.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Table(Vec<String>);

/// A bound on vsup's figure, as a multiple of the one beside it.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Table {
    /// Compares with one figure, which `name` describes.
    pub fn beside(&mut self, measure: &str, own: f64, (name, base): (&str, f64), target: Target) {
        self.compare(measure, own, (&format!("{name} {}", figure(base)), base), target);
    }

    pub fn compare(&mut self, measure: &str, own: f64, (text, base): (&str, f64), target: Target) {
        let ratio = own / base;
        let verdict = match target {
            Target::AtMost(most) => verdict(&format!("at most {most}"), ratio <= most),
            Target::AtLeast(least) => verdict(&format!("at least {least}"), ratio >= least),
        };
        self.row([measure, &figure(own), text, &format!("{ratio:.2}"), &verdict]);
    }

    /// Adds a row. The row is also printed at once, since the whole run takes minutes.
    pub fn row(&mut self, cells: [&str; 5]) {
        let row = format!("| {} |", cells.join(" | "));
        eprintln!("{row}");
        self.0.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "| Measure | vsup | Beside it | Ratio | Target |\n|---|---|---|---|---|")?;
        write!(out, "{}", self.0.join("\n"))
    }
}

pub fn verdict(bound: &str, met: bool) -> String {
    format!("{bound}: {}", if met { "met" } else { "**missed**" })
}

/// Three significant digits, or a whole number.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0. => 0,
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

pub fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.
}

pub fn median_ms(samples: impl IntoIterator<Item = Duration>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort();
    ms(samples[samples.len() / 2])
}
