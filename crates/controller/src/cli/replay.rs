//! `vsup controller replay`, which shows what a login's shells printed.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use vsup_host::cli::{Session, out};
use vsup_model::login_report::{CastEvent, CastKind, LoginId};
use vte::Parser;

use super::client::Client;
use crate::operations::sessions::GetRecording;
use crate::terminal_output::Screen;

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
