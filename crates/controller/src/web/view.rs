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
        for (key, value) in form_urlencoded::parse(query.as_bytes()).filter(|it| !it.1.is_empty()) {
            let invalid = || {
                let text = format!(
                    "The link has `{value:.64}` for {key}, which is not known. Start again from the list."
                );
                Problem::new(StatusCode::BAD_REQUEST, text)
            };
            match &*key {
                "q" => view.search = value.trim().to_owned(),
                "state" => {
                    view.state =
                        Some(FILTERS.iter().find(|it| it.key == value).ok_or_else(invalid)?)
                }
                "label" => view.labels.push(value.parse().map_err(|_| invalid())?),
                "version" => view.version = value.to_string(),
                "sort" => {
                    let name = value.strip_prefix('-');
                    let sort = SORTS.iter().find(|it| it.0 == name.unwrap_or(&value));
                    (view.sort, view.is_reversed) = (sort.ok_or_else(invalid)?.1, name.is_some());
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
        let (search, mut text) = (self.search.to_lowercase(), String::new());
        branches.retain(|it| {
            self.state.is_none_or(|state| (state.holds)(fleet, it))
                && self.labels.iter().all(|label| label.holds_for(it.labels))
                && (self.version.is_empty() || it.version() == Some(&self.version))
                && (search.is_empty() || {
                    let text = searchable(it, &mut text);
                    search.split_whitespace().all(|word| text.contains(word))
                })
        });
        // Each is stable, so equals stay in the order of their names.
        match self.sort {
            Sort::State => branches
                .sort_by_cached_key(|it| (it.urgency(), fleet.is_rescuable(it) != Some(false))),
            Sort::Name => branches.sort_by_cached_key(|it| it.name.to_lowercase()),
            Sort::Address => branches.sort_by_cached_key(|it| it.management_ip),
            Sort::Version => branches.sort_by_cached_key(|it| it.version().map(version_order)),
            Sort::Seen => branches.sort_by_cached_key(|it| it.record.last_seen),
        }
        if self.is_reversed {
            branches.reverse();
        }
        branches
    }

    /// With its `?`.
    pub fn query(&self) -> String {
        let state = self.state.map_or("", |it| it.key).to_owned();
        let page = Some(self.page).filter(|it| *it > 0).map(|it| (it + 1).to_string());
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

    /// Empty for the usual order.
    pub fn sort_key(&self) -> String {
        let name = SORTS.iter().find(|it| it.1 == self.sort).map_or("", |it| it.0);
        match (self.is_reversed, self.sort) {
            (true, _) => format!("-{name}"),
            (false, Sort::State) => String::new(),
            (false, _) => name.into(),
        }
    }

    /// The value of `aria-sort` for a column, and the query that its heading leads to.
    pub fn sorted_by(&self, name: &str) -> (&'static str, String) {
        let sort = SORTS.iter().find(|it| it.0 == name).map(|it| it.1).unwrap_or_default();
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
        labels.retain(|it| it.0 != label.0);
        labels.push(label);
        Self { labels, page: 0, ..self.clone() }.query()
    }
}

/// So that 0.10 comes after 0.9.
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
            .flat_map(|it| [it, " "]),
    );
    let _ = branch.management_ip.map(|address| write!(text, "{address}"));
    text.to_lowercase()
}
