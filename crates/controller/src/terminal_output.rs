//! Makes what a box's programs have printed fit to be shown here.

use vte::{Params, Parser, Perform};

/// Keeps only the output that draws. A recording comes from a box, and a sequence that asks the
/// terminal a question, or sets its title or clipboard, must not reach the viewer's. A file or a
/// pipe gets plain text.
#[derive(Default)]
pub struct Screen {
    pub is_terminal: bool,
    pub text: String,
}

/// A service's lines without their colour codes.
pub fn plain(lines: &[String]) -> Vec<String> {
    let plain_line = |line: &String| {
        let mut screen = Screen::default();
        Parser::new().advance(&mut screen, line.as_bytes());
        screen.text
    };
    lines.iter().map(plain_line).collect()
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
