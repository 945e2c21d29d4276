//! Cuts a spreadsheet's text into rows, one at a time, so that memory stays near the file's size.

use std::io::{self, Read};

use csv::StringRecord;

const MAX_ROW_BYTES: usize = 64 << 10;
/// How many rows a title and notes above the table may take.
const LINES_BEFORE_HEADING: usize = 200;

pub struct Row {
    /// The row's number as the spreadsheet shows it.
    pub number: usize,
    pub cells: Vec<String>,
}

/// An iterator over the rows of a CSV text that are not blank. It ends after the first error.
pub struct Rows<'a> {
    pub delimiter: char,
    body: &'a str,
    reader: Option<csv::Reader<Limited<'a>>>,
    number: usize,
}

/// A reader that fails once a row has exceeded [`MAX_ROW_BYTES`].
struct Limited<'a> {
    rest: &'a [u8],
    row_bytes: usize,
}

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.row_bytes > MAX_ROW_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let count = self.rest.read(buffer)?;
        self.row_bytes += buffer[..count].iter().filter(|byte| **byte != b'\n').count();
        Ok(count)
    }
}

impl<'a> Rows<'a> {
    /// Starts reading rows, and detects the delimiter. Lines in `text` must end in `\n`, not
    /// `\r\n`.
    pub fn new(text: &'a str, is_heading: impl Fn(&[String]) -> bool) -> Self {
        let (delimiter, body) = match text.trim_start_matches('"').as_bytes() {
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter, ..] => {
                (*delimiter, text.split_once('\n').map_or("", |(_, rest)| rest))
            }
            _ => {
                let has_heading = |delimiter: &u8| {
                    let rows = Self::split(text, *delimiter).take(LINES_BEFORE_HEADING);
                    rows.flatten().any(|row| is_heading(&row.cells))
                };
                (b",;\t|".iter().copied().find(has_heading).unwrap_or(b','), text)
            }
        };
        Self::split(body, delimiter)
    }

    fn split(body: &'a str, delimiter: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(delimiter);
        let reader = builder.from_reader(Limited { rest: body.as_bytes(), row_bytes: 0 });
        Self { delimiter: delimiter.into(), body, reader: Some(reader), number: 0 }
    }
}

impl Iterator for Rows<'_> {
    type Item = Result<Row, (usize, &'static str)>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut record = StringRecord::new();
        loop {
            let reader = self.reader.as_mut()?;
            // The CSV reader skips empty lines, but a spreadsheet counts them as rows. Count them
            // here, so that row numbers match the spreadsheet's.
            let rest = self.body.as_bytes().get(reader.position().byte() as usize..)?;
            self.number += 1 + rest.iter().take_while(|byte| **byte == b'\n').count();
            reader.get_mut().row_bytes = 0;
            match reader.read_record(&mut record) {
                Ok(false) => return None,
                Ok(true) if ends_in_open_quote(self.body, reader.position().byte(), &record) => {
                    self.reader = None;
                    return Some(Err((
                        self.number,
                        "a quote that opens here is never closed; remove it, or close it",
                    )));
                }
                Ok(true) if record.iter().all(|cell| plain(cell).is_empty()) => {}
                Ok(true) => {
                    let cells = record.iter().map(plain).collect();
                    return Some(Ok(Row { number: self.number, cells }));
                }
                Err(_) => {
                    self.reader = None;
                    let problem = "it is longer than the limit of 64 KiB; is a quote not closed?";
                    return Some(Err((self.number, problem)));
                }
            }
        }
    }
}

/// Whether `record` runs to the end of the file inside a quote that was never closed. The CSV
/// reader reports no error for that, as it treats the end of the file as the closing quote.
fn ends_in_open_quote(body: &str, read: u64, record: &StringRecord) -> bool {
    let is_open = |cell: &str| {
        cell.trim_end().contains('\n')
            || body.ends_with(&format!("\"{}", cell.replace('"', "\"\"")))
    };
    read == body.len() as u64
        && record.iter().next_back().is_some_and(is_open)
        && !body.trim_end().ends_with('"')
}

/// Strips a cell of surrounding blanks and quotes, including the form `="0042"` that keeps leading
/// zeros in a spreadsheet. A cell with both a delimiter and a line break is left as it is, so that
/// a later check can tell whether a stray quote has pulled in another row.
fn plain(cell: &str) -> String {
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}');
    let trimmed = cell.trim_matches(is_blank);
    if trimmed.contains([',', ';', '\t', '|']) && cell.contains('\n') {
        return cell.into();
    }
    let inner = |opening| trimmed.strip_prefix(opening)?.strip_suffix('"');
    // The console's download writes `x;=1` as `="x;"&"=1"`.
    let literal = inner("=\"").map(|text| text.replace(";\"&\"", ";").replace("\"\"", "\""));
    literal.unwrap_or_else(|| inner("\"").unwrap_or(trimmed).into())
}
