//! Terminal output: colour, tables, and handling of a closed pipe.

use std::io::{ErrorKind, IsTerminal, Write, stderr};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::stat::{self, Mode};
use vsup_model::text::printable;
use vsup_model::time::brief;

/// How many bytes are shown from each end of a long message. The middle, usually a huge quoted
/// input, is omitted.
const SHOWN_BYTES: usize = 1000;

/// Writes `text` to standard output. Returns false if the reader has closed the pipe, as `| head`
/// does.
pub fn raw(text: &str) -> Result<bool> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

/// If standard output is a file, makes it accessible to its owner only. Call this before printing a
/// key, because `> FILE` usually creates a world-readable file.
pub fn make_private() {
    let stdout = std::io::stdout();
    let Ok(file) = stat::fstat(&stdout) else { return };
    let is_plain_file = file.st_mode & libc::S_IFMT == libc::S_IFREG;
    if !is_plain_file || file.st_mode & 0o077 == 0 {
        return;
    }
    // Only warn on failure, because some file systems, such as a USB stick's, have no modes.
    if let Err(error) = stat::fchmod(&stdout, Mode::from_bits_truncate(file.st_mode & 0o700)) {
        warnings(&[format!("others can read the output, whose mode cannot be changed: {error}")]);
    }
}

pub fn problem(text: &str) {
    let head_end = text.floor_char_boundary(SHOWN_BYTES);
    let tail_start = text.ceil_char_boundary(text.len().saturating_sub(SHOWN_BYTES));
    if head_end < tail_start {
        let _ = writeln!(stderr(), "{} [...] {}", &text[..head_end], &text[tail_start..]);
    } else {
        let _ = writeln!(stderr(), "{text}");
    }
}

/// Wraps `items` to show a progress counter on the terminal, if iterating takes a while.
pub fn with_progress<T>(
    doing: &str,
    items: impl ExactSizeIterator<Item = T>,
) -> impl Iterator<Item = T> {
    struct ProgressLine {
        updated_at: Instant,
        is_shown: bool,
    }
    impl Drop for ProgressLine {
        fn drop(&mut self) {
            let _ = stderr().write_all(if self.is_shown { b"\r\x1b[K" } else { b"" });
        }
    }
    let total = items.len();
    let is_watched = stderr().is_terminal();
    let mut line = ProgressLine { updated_at: Instant::now(), is_shown: false };
    items.enumerate().map(move |(done, item)| {
        // Capture the whole struct, so that the line is wiped only when the iterator is dropped.
        let line = &mut line;
        if is_watched && line.updated_at.elapsed() > Duration::from_millis(100) {
            let _ = write!(stderr(), "\r{doing}: {done} of {total}");
            line.updated_at = Instant::now();
            line.is_shown = true;
        }
        item
    })
}

pub fn warnings(warnings: &[String]) {
    for warning in warnings {
        problem(&format!("warning: {}", printable(warning)));
    }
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

pub fn seconds(count: u64) -> String {
    brief(Duration::from_secs(count))
}

/// Formats `rows` as a table with aligned columns. A cell may be given any text, because `cell`
/// makes the text printable.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [Cell; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].text.chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let mut text = String::new();
    for row in rows {
        for (Cell { text: content, tone }, width) in row.into_iter().zip(widths) {
            let padding = width + 2 - content.chars().count();
            text += &match tone {
                Some(tone) if *COLOURED => format!("\x1b[1;{}m{content}\x1b[0m", tone as u8),
                Some(_) | None => content,
            };
            text += &" ".repeat(padding);
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}
