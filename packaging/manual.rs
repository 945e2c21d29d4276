//! Man pages and shell completions, made from the command line. `make deb` has the test write them
//! to `VSUP_MANUAL`, so the binary carries no generator.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;

fn generate(directory: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(directory)?;
    clap_mangen::generate_to(Cli::command(), directory)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "vsup", directory)?;
    }
    Ok(())
}

#[test]
fn pages_and_completions_reach_nested_commands() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = std::env::var_os("VSUP_MANUAL").map_or(scratch.path().into(), PathBuf::from);
    generate(&directory).unwrap();
    for (file, text) in [
        ("vsup.1", r"vsup\-status(1)"),
        ("vsup-controller.1", r"vsup\-controller\-enroll(1)"),
        ("vsup-controller-enroll.1", r"\-\-chassis\-id"),
        ("vsup.bash", "--chassis-id"),
        ("_vsup", "--chassis-id"),
        ("vsup.fish", "-l chassis-id"),
    ] {
        let content = std::fs::read_to_string(directory.join(file)).unwrap();
        assert!(content.contains(text), "{file} lacks {text}");
    }
}
