//! The menus that filter the console's list of branches.

use vsup_model::label::{Assignment, MAX_LABELS, folded};

use crate::branch_state::State;
use crate::store::lists::{self, LabelValue, Selection, Vantage};
use crate::store::sql::Tx;

/// A label with more values gets a text field in place of a menu.
const MAX_CHOICES: usize = 1000;

pub struct Menu {
    pub title: String,
    /// The name of the form's field.
    pub field: String,
    pub chosen: String,
    /// Each choice's value and text. Empty if there are too many.
    pub choices: Vec<(String, String)>,
}

pub fn all(tx: &Tx, vantage: &Vantage, selection: &Selection) -> anyhow::Result<Vec<Menu>> {
    let states = State::all().iter().map(|state| (state.to_string(), state.title().to_owned()));
    let mut menus = vec![Menu {
        title: "State".into(),
        field: "state".into(),
        chosen: selection.state.map(|state| state.to_string()).unwrap_or_default(),
        choices: states.collect(),
    }];
    let values = lists::label_values(tx, vantage, MAX_CHOICES + 1)?;
    let mut labels = Vec::from_iter(values.chunk_by(|one, other| one.name == other.name));
    // A hub could report any number of label names, so take those that most branches have.
    labels.sort_by_key(|values| {
        std::cmp::Reverse(values.iter().map(|it| it.branches).sum::<usize>())
    });
    labels.truncate(MAX_LABELS);
    labels.sort_by_key(|values| values.first().map(|first| first.name.clone()));
    let mut chosen = selection.labels.clone();
    menus.extend(labels.into_iter().filter_map(|values| of_label(values, &mut chosen)));
    menus.extend(chosen.into_iter().filter_map(|Assignment(name, value)| {
        Menu::of(&name, "label", Vec::new(), &format!("{name}={value}"))
    }));
    let releases = lists::releases(tx, vantage, MAX_CHOICES)?;
    menus.extend(Menu::of("Release", "release", releases, &selection.release));
    let versions = lists::versions(tx, vantage, MAX_CHOICES)?;
    menus.extend(Menu::of("vsup", "version", versions, &selection.version));
    Ok(menus)
}

/// The menu for the label that has these `values`. Takes that label's filter out of `chosen`.
fn of_label(values: &[LabelValue], chosen: &mut Vec<Assignment>) -> Option<Menu> {
    let name = &values.first()?.name;
    let place = chosen.iter().position(|label| *label.0 == **name && !label.1.is_empty());
    let chosen = place.map(|place| chosen.remove(place).1).unwrap_or_default();
    let values = Vec::from_iter(values.iter().map(|it| it.value.clone()));
    let as_spelled =
        values.iter().find(|value| folded(value) == folded(&chosen)).unwrap_or(&chosen).clone();
    let has_too_many = values.len() > MAX_CHOICES;
    let mut menu = Menu::of(name, &format!("label.{name}"), values, &as_spelled)?;
    if has_too_many {
        menu.choices.clear();
    }
    Some(menu)
}

impl Menu {
    /// Returns `None` if there is nothing to choose.
    fn of(title: &str, field: &str, mut values: Vec<String>, chosen: &str) -> Option<Self> {
        if !chosen.is_empty() && !values.iter().any(|value| value == chosen) {
            values.push(chosen.into());
        }
        let choices = Vec::from_iter(values.into_iter().map(|value| (value.clone(), value)));
        let menu =
            Self { title: title.into(), field: field.into(), chosen: chosen.into(), choices };
        (!menu.choices.is_empty()).then_some(menu)
    }
}
