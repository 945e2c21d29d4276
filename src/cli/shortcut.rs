//! Scripts ask for the status all the time, and setting up the parser takes longer than the
//! answer does. So its plainest forms are recognised here; all else goes to the parser.

use std::ffi::OsString;

use super::Session;
use super::args::{CONFIG_VARIABLE, DEFAULT_CONFIG};

pub fn plain_status() -> Option<Session> {
    recognise(std::env::args_os().skip(1), std::env::var_os(CONFIG_VARIABLE))
}

fn recognise(
    mut words: impl Iterator<Item = OsString>,
    variable: Option<OsString>,
) -> Option<Session> {
    words.next().filter(|word| word == "status")?;
    let (mut config, mut json) = (None, false);
    while let Some(word) = words.next() {
        match word.to_str()? {
            "--json" if !json => json = true,
            "--config" if config.is_none() => config = Some(words.next()?),
            _ => return None,
        }
    }
    let config = config.or(variable).unwrap_or_else(|| DEFAULT_CONFIG.into());
    let plain = config.as_encoded_bytes().first().is_some_and(|first| *first != b'-');
    plain.then(|| Session { config: config.into(), json })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::args::{Cli, Command};

    #[test]
    fn whatever_it_recognises_the_parser_reads_the_same() {
        const WORDS: [&str; 8] = ["status", "--json", "--config", "--wait", "--", "-h", "1s", ""];
        let mut recognised = 0;
        for length in 0..=4 {
            for number in 0..WORDS.len().pow(length) {
                let line = (0..length).map(|at| WORDS[number / WORDS.len().pow(at) % WORDS.len()]);
                let variable = std::env::var_os(CONFIG_VARIABLE);
                let Some(session) = recognise(line.clone().map(Into::into), variable) else {
                    continue;
                };
                let Cli { config, json, command } =
                    Cli::try_parse_from(["vsup"].into_iter().chain(line)).unwrap();
                assert!(matches!(command, Command::Status { wait: None }));
                assert_eq!(session, Session { config, json });
                recognised += 1;
            }
        }
        assert_eq!(recognised, 8);
    }
}
