//! Labels, such as a branch's customer and region.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::config::yaml::Entries;
use super::text::checked_text;

pub const MAX_LABELS: usize = 16;
pub const MAX_VALUE_BYTES: usize = 255;
/// Label names that vsup reserves, because it sets them itself to identify an alert.
const OWN_LABELS: [&str; 2] = ["alertname", "branch"];

pub type Labels = BTreeMap<LabelName, String>;

checked_text!(LabelName, |text| {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphabetic());
    if OWN_LABELS.contains(&text) {
        Err(format!("vsup sets the label `{text}` itself; remove it"))
    } else if starts_well && text.len() <= 32 && text.chars().all(allowed) {
        Ok(())
    } else {
        Err(format!("`{text}` is not a label name; use up to 32 letters, digits and _"))
    }
});

/// One of a branch's labels, written `NAME=VALUE`. An empty value means that the branch has no
/// label of that name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment(pub LabelName, pub String);

impl Assignment {
    /// Validates a label's name and value. The name is put in lower case, because it may come from
    /// a spreadsheet's column heading, which can be in any case.
    pub fn new(name: &str, value: &str) -> Result<Self, String> {
        let name: LabelName = name.to_lowercase().parse()?;
        if &*name == "severity" {
            return Err("vsup sets the label `severity` itself; choose another name".into());
        }
        if value.len() > MAX_VALUE_BYTES || value.contains(char::is_control) {
            return Err(format!(
                "the label `{name}` takes one line of up to {MAX_VALUE_BYTES} bytes"
            ));
        }
        Ok(Self(name, value.to_owned()))
    }

    pub fn holds_for(&self, labels: &Labels) -> bool {
        folded(labels.get(&self.0).map_or("", String::as_str)) == folded(&self.1)
    }
}

/// The labels that a branch must all have to be selected. With no labels, every branch is selected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Entries<String, String>")]
pub struct Selector(Labels);

impl Selector {
    pub fn new(labels: impl IntoIterator<Item = (String, String)>) -> Result<Self, String> {
        let mut selector = Labels::new();
        for (name, value) in labels {
            let Assignment(name, value) = Assignment::new(&name, value.trim())?;
            if folded(&value).is_empty() {
                return Err(format!("the label `{name}` needs a value"));
            }
            if selector.insert(name.clone(), value).is_some() {
                return Err(format!("the label `{name}` is given twice; a branch has only one"));
            }
        }
        if selector.len() > MAX_LABELS {
            return Err(format!("give at most {MAX_LABELS} labels"));
        }
        Ok(Self(selector))
    }

    pub fn as_labels(&self) -> &Labels {
        &self.0
    }

    pub fn selects_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.assignments().all(|label| label.holds_for(labels))
    }

    pub fn assignments(&self) -> impl Iterator<Item = Assignment> {
        self.0.iter().map(|(name, value)| Assignment(name.clone(), value.clone()))
    }
}

impl TryFrom<Entries<String, String>> for Selector {
    type Error = String;
    fn try_from(entries: Entries<String, String>) -> Result<Self, String> {
        Self::new(entries.0)
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let labels: Vec<_> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        out.write_str(&labels.join(", "))
    }
}

/// Reads a selector from a config. Refuses one that is left empty, since that would select every
/// branch where its writer meant to select only some.
pub fn some_labels<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Selector, D::Error> {
    let selector = Selector::deserialize(input)?;
    if selector.selects_all() {
        let fix = "give a label, such as {customer: acme}, or remove this key to mean every branch";
        return Err(serde::de::Error::custom(fix));
    }
    Ok(selector)
}

/// Normalises `value` for comparison, so that values match if they differ only in case, spacing,
/// invisible characters or the encoding of accents.
pub fn folded(value: &str) -> String {
    let is_invisible =
        |c: &char| matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    // Going through upper case makes `ß` match `SS`, and a final sigma match any other.
    let lower = value.to_uppercase().to_lowercase();
    let visible: String = lower.nfc().filter(|c| !is_invisible(c)).collect();
    visible.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl FromStr for Assignment {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write a label like region=north")?;
        Self::new(name.trim(), value.trim())
    }
}
