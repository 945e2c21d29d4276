//! `vsup controller replay`, which shows what a login's shells printed.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use vsup_host::cli::{Session, out};
use vsup_model::login_report::{CastEvent, CastKind, LoginId};
use vte::{Params, Parser, Perform};

use super::client::Client;
use crate::operations::sessions::GetRecording;

const LONGEST_PAUSE_SECONDS: f64 = 2.;
/// Resets the colours, the scrolling region and the character set, and shows the cursor.
const RESET: &str = "\x1b[0m\x1b7\x1b[r\x1b8\x1b(B\x1b[?25h";

pub fn run(session: &Session, client: &Client, id: LoginId, as_cast: bool) -> Result<()> {
    let recording = client.call(GetRecording { id })?;
    let problem = recording.session.recording_problem.as_ref();
    client.warn(Vec::from_iter(problem.map(|why| format!("the recording is incomplete: {why}"))));
    // A shell may have printed a key.
    out::make_private();
    if session.json {
        return session.report(&recording, |_| String::new());
    }
    if as_cast {
        return out::raw(&recording.asciicast).map(drop);
    }
    let mut screen = Screen { is_terminal: std::io::stdout().is_terminal(), ..Screen::default() };
    let mut parser = Parser::new();
    let mut last_time = f64::MAX;
    let events = recording.asciicast.lines().filter_map(|line| serde_json::from_str(line).ok());
    for CastEvent(time, _, text) in events.filter(|event: &CastEvent| event.1 == CastKind::Output) {
        if screen.is_terminal {
            std::thread::sleep(Duration::from_secs_f64(
                (time - last_time).clamp(0., LONGEST_PAUSE_SECONDS),
            ));
        }
        last_time = time;
        parser.advance(&mut screen, text.as_bytes());
        if !out::raw(&std::mem::take(&mut screen.text))? {
            return Ok(());
        }
    }
    out::raw(if screen.is_terminal { RESET } else { "" }).map(drop)
}

/// Keeps only the output that draws. A recording comes from a box, and a sequence that asks the
/// terminal a question, or sets its title or clipboard, must not reach the viewer's. A file or a
/// pipe gets plain text.
#[derive(Default)]
struct Screen {
    is_terminal: bool,
    text: String,
}

impl Perform for Screen {
    fn print(&mut self, character: char) {
        self.text.extend((!character.is_control()).then_some(character));
    }

    fn execute(&mut self, byte: u8) {
        let is_kept =
            matches!(byte, b'\n' | b'\t') || (self.is_terminal && matches!(byte, b'\r' | b'\x08'));
        self.text.extend(is_kept.then_some(char::from(byte)));
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], is_cut: bool, action: char) {
        let draws = "@ABCDEFGHJKLMPSTX`bdfmr".contains(action);
        if self.is_terminal && draws && intermediates.is_empty() && !is_cut {
            let param = |parts: &[u16]| Vec::from_iter(parts.iter().map(u16::to_string)).join(":");
            self.text +=
                &format!("\x1b[{}{action}", Vec::from_iter(params.iter().map(param)).join(";"));
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, byte: u8) {
        if self.is_terminal
            && matches!((intermediates, byte), ([], b'7' | b'8' | b'M') | ([b'('], b'0' | b'B'))
        {
            self.text +=
                &format!("\x1b{}{}", String::from_utf8_lossy(intermediates), char::from(byte));
        }
    }
}

#[test]
fn only_what_draws_reaches_the_viewer() {
    let recorded = "\x1b[1;31mred\x1b]52;c;cm0=\x07\x1b[6n\x1b[c\x1bP$qm\x1b\\\x1b[?1000h\x05\r\n";
    for (is_terminal, shown) in [(true, "\x1b[1;31mred\r\n"), (false, "red\n")] {
        let mut screen = Screen { is_terminal, ..Screen::default() };
        Parser::new().advance(&mut screen, recorded.as_bytes());
        assert_eq!(screen.text, shown);
    }
}
