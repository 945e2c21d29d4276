//! Which branches the list shows, and in what order. All of it is in the URL.

use hyper::StatusCode;
use url::form_urlencoded;
use vsup_model::label::Assignment;

use super::page::Problem;
use super::state::{FILTERS, Filter};
use crate::report::{Fleet, Listed};

/// Each word of a search, and each label, is compared with every branch.
const MAX_TERMS: usize = 8;
const SORTS: [(&str, Sort); 5] = [
    ("state", Sort::State),
    ("name", Sort::Name),
    ("address", Sort::Address),
    ("version", Sort::Version),
    ("seen", Sort::Seen),
];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sort {
    #[default]
    State,
    Name,
    Address,
    Version,
    Seen,
}

#[derive(Clone, Default)]
pub struct View {
    pub search: String,
    pub state: Option<&'static Filter>,
    pub labels: Vec<Assignment>,
    pub version: String,
    sort: Sort,
    is_reversed: bool,
    /// Counted from 0.
    pub page: usize,
}

impl View {
    pub fn parse(query: &str) -> Result<Self, Problem> {
        let mut view = Self::default();
        for (key, value) in
            form_urlencoded::parse(query.as_bytes()).filter(|(_, value)| !value.is_empty())
        {
            let invalid = || {
                let text = format!(
                    "The link has `{value:.64}` for {key}, which is not known. Start again from the list."
                );
                Problem::new(StatusCode::BAD_REQUEST, text)
            };
            match &*key {
                "q" => view.search = value.trim().to_owned(),
                "state" => {
                    view.state = Some(
                        FILTERS.iter().find(|filter| filter.key == value).ok_or_else(invalid)?,
                    )
                }
                "label" => view.labels.push(value.parse().map_err(|_| invalid())?),
                "version" => view.version = value.to_string(),
                "sort" => {
                    let name = value.strip_prefix('-');
                    let sort = SORTS.iter().find(|(known, _)| *known == name.unwrap_or(&value));
                    view.sort = sort.ok_or_else(invalid)?.1;
                    view.is_reversed = name.is_some();
                }
                "page" => {
                    view.page = value.parse::<usize>().map_err(|_| invalid())?.saturating_sub(1)
                }
                _ => {}
            }
        }
        if view.search.split_whitespace().count().max(view.labels.len()) > MAX_TERMS {
            let text =
                format!("A search takes up to {MAX_TERMS} words, and as many labels. Use fewer.");
            return Err(Problem::new(StatusCode::BAD_REQUEST, text));
        }
        Ok(view)
    }

    pub fn is_filtered(&self) -> bool {
        !(self.search.is_empty()
            && self.state.is_none()
            && self.labels.is_empty()
            && self.version.is_empty())
    }

    pub fn select<'a>(&self, fleet: &Fleet, mut branches: Vec<Listed<'a>>) -> Vec<Listed<'a>> {
        let search = self.search.to_lowercase();
        let mut text = String::new();
        branches.retain(|branch| {
            self.state.is_none_or(|state| (state.holds)(fleet, branch))
                && self.labels.iter().all(|label| label.holds_for(branch.labels))
                && (self.version.is_empty() || branch.version() == Some(&self.version))
                && (search.is_empty() || {
                    let text = searchable(branch, &mut text);
                    search.split_whitespace().all(|word| text.contains(word))
                })
        });
        // Each sort is stable, so equals stay in the order of their names.
        match self.sort {
            Sort::State => branches.sort_by_cached_key(|branch| {
                (branch.urgency(), fleet.is_rescuable(branch) != Some(false))
            }),
            Sort::Name => branches.sort_by_cached_key(|branch| branch.name.to_lowercase()),
            Sort::Address => branches.sort_by_cached_key(|branch| branch.management_ip),
            Sort::Version => {
                branches.sort_by_cached_key(|branch| branch.version().map(version_order))
            }
            Sort::Seen => branches.sort_by_cached_key(|branch| branch.record.last_seen),
        }
        if self.is_reversed {
            branches.reverse();
        }
        branches
    }

    /// The view as a URL's query, with the leading `?`.
    pub fn query(&self) -> String {
        let state = self.state.map_or("", |filter| filter.key).to_owned();
        let page = (self.page > 0).then(|| (self.page + 1).to_string());
        let labels =
            self.labels.iter().map(|Assignment(name, value)| ("label", format!("{name}={value}")));
        let pairs =
            [("q", self.search.clone()), ("state", state), ("version", self.version.clone())];
        let pairs = pairs
            .into_iter()
            .chain(labels)
            .chain([("sort", self.sort_key()), ("page", page.unwrap_or_default())]);
        let mut query = form_urlencoded::Serializer::for_suffix("?".to_owned(), 1);
        query.extend_pairs(pairs.filter(|(_, value)| !value.is_empty())).finish()
    }

    /// The value of `sort` in the query, which is empty for the usual order.
    pub fn sort_key(&self) -> String {
        let name = SORTS.iter().find(|(_, sort)| *sort == self.sort).map_or("", |(name, _)| *name);
        match (self.is_reversed, self.sort) {
            (true, _) => format!("-{name}"),
            (false, Sort::State) => String::new(),
            (false, _) => name.into(),
        }
    }

    /// The value of `aria-sort` for a column, and the query that its heading leads to.
    pub fn sorted_by(&self, name: &str) -> (&'static str, String) {
        let sort = SORTS
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, sort)| *sort)
            .unwrap_or_default();
        let (order, is_reversed) = match (sort == self.sort, self.is_reversed) {
            (false, _) => ("none", false),
            (true, false) => ("ascending", true),
            (true, true) => ("descending", false),
        };
        (order, Self { sort, is_reversed, page: 0, ..self.clone() }.query())
    }

    pub fn at_page(&self, page: usize) -> String {
        Self { page, ..self.clone() }.query()
    }

    pub fn with_label(&self, label: Assignment) -> String {
        let mut labels = self.labels.clone();
        labels.retain(|other| other.0 != label.0);
        labels.push(label);
        Self { labels, page: 0, ..self.clone() }.query()
    }
}

/// A sort key for versions, by which 0.10 comes after 0.9.
pub fn version_order(version: &str) -> Vec<(usize, &str)> {
    version.split('.').map(|part| (part.len(), part)).collect()
}

fn searchable(branch: &Listed, text: &mut String) -> String {
    use std::fmt::Write;
    text.clear();
    let cause = branch.gravest().map(|latest| &*latest.event.cause.reason);
    let labels = branch.labels.values().map(String::as_str);
    text.extend(
        [branch.name, branch.chassis_id]
            .into_iter()
            .chain(labels)
            .chain(cause)
            .flat_map(|part| [part, " "]),
    );
    if let Some(address) = branch.management_ip {
        let _ = write!(text, "{address}");
    }
    text.to_lowercase()
}
