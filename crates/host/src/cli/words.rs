//! A first look at the command line, which decides whether `vsup` or `vsup-controller` parses it.

use std::ffi::{OsStr, OsString};

/// The subcommand in `arguments`, found by skipping the program name, the options of
/// [`super::Session`] and `help`.
pub fn command_word(arguments: &[OsString]) -> Option<&OsStr> {
    let mut rest = arguments.iter().skip(1);
    while let Some(argument) = rest.next() {
        match argument.as_encoded_bytes() {
            b"--config" => _ = rest.next(),
            b"--json" | b"help" => {}
            option if option.starts_with(b"--config=") => {}
            _ => return Some(argument),
        }
    }
    None
}

#[test]
fn the_command_is_found_past_options_and_help() {
    for (line, command) in [
        ("vsup controller run", Some("controller")),
        ("vsup --config controller --json status", Some("status")),
        ("vsup --config=x help controller enroll", Some("controller")),
        ("vsup restart controller", Some("restart")),
        ("vsup --config", None),
    ] {
        let arguments: Vec<OsString> = line.split(' ').map(Into::into).collect();
        assert_eq!(command_word(&arguments), command.map(OsStr::new), "{line}");
    }
}
