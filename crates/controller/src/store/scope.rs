//! The branches that an actor may see or act on, chosen by their labels.

use vsup_model::label::{Assignment, LabelName, Labels, Selector, folded};

use super::sql::Bindings;

/// A branch is in the scope if any one of the selectors selects it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Scope(Vec<Selector>);

impl Scope {
    pub fn whole_fleet() -> Self {
        Self(vec![Selector::default()])
    }

    pub fn is_whole_fleet(&self) -> bool {
        self.0.iter().any(Selector::selects_all)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn includes(&self, labels: &Labels) -> bool {
        self.0.iter().any(|selector| selector.selects(labels))
    }

    /// Selectors for those branches of this scope that have all of `labels`.
    pub fn narrowed(&self, labels: &Labels) -> Vec<Selector> {
        let with_labels = |selector: &Selector| {
            let mut both = labels.clone();
            both.extend(selector.as_labels().clone());
            let agrees = |(name, value): (&LabelName, &String)| {
                Assignment(name.clone(), value.clone()).holds_for(&both)
            };
            let named = both.iter().map(|(name, value)| (name.to_string(), value.clone()));
            Selector::new(named).ok().filter(|_| labels.iter().all(agrees))
        };
        self.0.iter().filter_map(with_labels).collect()
    }

    /// Whether every branch that one of `selectors` can select is in this scope.
    pub fn contains_all(&self, selectors: &[Selector]) -> bool {
        selectors.iter().all(|selector| self.includes(selector.as_labels()))
    }

    /// The SQL condition that the branch whose id is in `column` is in the scope.
    pub fn condition(&self, column: &str, bindings: &mut Bindings) -> String {
        if self.is_whole_fleet() {
            return "TRUE".into();
        }
        let mut alternatives = vec!["FALSE".to_owned()];
        for selector in &self.0 {
            let labels = selector.assignments().map(|label| has_label(column, &label, bindings));
            alternatives.push(Vec::from_iter(labels).join(" AND "));
        }
        format!("({})", alternatives.join(" OR "))
    }
}

impl FromIterator<Selector> for Scope {
    fn from_iter<T: IntoIterator<Item = Selector>>(selectors: T) -> Self {
        Self(selectors.into_iter().collect())
    }
}

impl std::fmt::Display for Scope {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&Vec::from_iter(self.0.iter().map(Selector::to_string)).join(", or "))
    }
}

/// The SQL condition that the branch whose id is in `column` has a label. An empty value asks for a
/// branch that has no label of that name.
pub fn has_label(
    column: &str,
    Assignment(name, value): &Assignment,
    bindings: &mut Bindings,
) -> String {
    let labelled = format!("SELECT branch_id FROM labels WHERE name = {}", bindings.bind(name));
    if value.is_empty() {
        return format!("{column} NOT IN ({labelled})");
    }
    format!("{column} IN ({labelled} AND value_key = {})", bindings.bind(folded(value)))
}
