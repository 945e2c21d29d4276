//! The terminal: colour, columns, and a reader that may go away.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;

use crate::model::text::printable;

/// False once nobody reads any more, as after `| head`.
pub fn raw(text: &str) -> bool {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).is_ok()
}

pub fn problem(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| problem(&format!("warning: {}", printable(warning))));
}

static COLOURED: LazyLock<bool> = LazyLock::new(|| {
    let unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    !unwanted && std::io::stdout().is_terminal()
});

#[derive(Clone, Copy)]
pub enum Tone {
    Good = 32,
    Wary = 33,
    Bad = 31,
}

pub struct Cell {
    text: String,
    tone: Option<Tone>,
}

impl Cell {
    pub fn toned(text: impl ToString, tone: Tone) -> Self {
        Self { tone: Some(tone), ..cell(text) }
    }
}

pub fn cell(text: impl ToString) -> Cell {
    Cell { text: printable(&text.to_string()).into_owned(), tone: None }
}

pub fn or_dash(value: Option<impl ToString>) -> Cell {
    value.map_or_else(|| cell("-"), cell)
}

/// Lines up columns. Any text is safe in a cell.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [Cell; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].text.chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let mut text = String::new();
    for row in rows {
        for (Cell { text: content, tone }, width) in row.into_iter().zip(widths) {
            let padding = width + 2 - content.chars().count();
            text += &match tone.filter(|_| *COLOURED) {
                Some(tone) => format!("\x1b[1;{}m{content}\x1b[0m", tone as u8),
                None => content,
            };
            text += &" ".repeat(padding);
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}
