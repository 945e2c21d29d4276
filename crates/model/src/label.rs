//! Labels, such as a branch's customer and region.

use std::collections::BTreeMap;
use std::str::FromStr;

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
        labels.get(&self.0).map_or("", String::as_str) == self.1
    }
}

impl FromStr for Assignment {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write a label like region=north")?;
        Self::new(name.trim(), value.trim())
    }
}
