//! The filters, sort order and page number of the console's list of branches. All of them are kept
//! in the URL's query.

use clap::ValueEnum;
use hyper::StatusCode;
use url::form_urlencoded;
use vsup_model::label::{Assignment, MAX_LABELS};

use super::page::Problem;
use crate::branch_state::State;
use crate::store::lists::{Selection, Sort};

const SORTS: [(&str, Sort); 5] = [
    ("state", Sort::State),
    ("name", Sort::Name),
    ("address", Sort::Address),
    ("version", Sort::Version),
    ("seen", Sort::Seen),
];

#[derive(Clone, Default)]
pub struct View {
    pub selection: Selection,
    sort: Sort,
    is_reversed: bool,
    /// The number of the page to show, counted from 0.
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
                "q" => view.selection.search = value.trim().to_owned(),
                "state" => {
                    view.selection.state =
                        Some(State::from_str(&value, false).map_err(|_| invalid())?)
                }
                "incident" => view.selection.incident = Some(value.parse().map_err(|_| invalid())?),
                "release" => view.selection.release = value.to_string(),
                "label" => view.selection.labels.push(value.parse().map_err(|_| invalid())?),
                "version" => view.selection.version = value.to_string(),
                "sort" => {
                    let name = value.strip_prefix('-');
                    let sort = SORTS.iter().find(|(known, _)| *known == name.unwrap_or(&value));
                    view.sort = sort.ok_or_else(invalid)?.1;
                    view.is_reversed = name.is_some();
                }
                "page" => {
                    view.page = value.parse::<usize>().map_err(|_| invalid())?.saturating_sub(1)
                }
                other => {
                    let label = other
                        .strip_prefix("label.")
                        .map(|name| Assignment::new(name, value.trim()));
                    view.selection.labels.extend(label.transpose().map_err(|_| invalid())?);
                }
            }
        }
        if view.selection.labels.len() > MAX_LABELS {
            let text = format!("A list takes up to {MAX_LABELS} labels. Use fewer.");
            return Err(Problem::new(StatusCode::BAD_REQUEST, text));
        }
        Ok(view)
    }

    pub fn is_filtered(&self) -> bool {
        self.selection != Selection::default()
    }

    pub fn order(&self) -> (Sort, bool) {
        (self.sort, self.is_reversed)
    }

    /// The view as a URL's query, with the leading `?`.
    pub fn query(&self) -> String {
        let state = self.selection.state.map(|state| state.to_string()).unwrap_or_default();
        let incident = self.selection.incident.as_deref().unwrap_or_default().to_owned();
        let page = (self.page > 0).then(|| (self.page + 1).to_string());
        let labels = self
            .selection
            .labels
            .iter()
            .map(|Assignment(name, value)| ("label", format!("{name}={value}")));
        let pairs = [
            ("q", self.selection.search.clone()),
            ("state", state),
            ("incident", incident),
            ("release", self.selection.release.clone()),
            ("version", self.selection.version.clone()),
        ];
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

    pub fn of_revoked(&self) -> String {
        let selection = Selection { state: Some(State::Revoked), ..self.selection.clone() };
        Self { selection, page: 0, ..self.clone() }.query()
    }

    pub fn with_label(&self, label: Assignment) -> String {
        let mut labels = self.selection.labels.clone();
        labels.retain(|other| other.0 != label.0);
        labels.push(label);
        Self { selection: Selection { labels, ..self.selection.clone() }, page: 0, ..self.clone() }
            .query()
    }
}
