//! Writes the man pages and the shell completions into the directory that its argument names.
//! `make deb` runs it, so the programs carry no generator.

use std::io;
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

fn main() -> io::Result<()> {
    let directory = std::env::args_os().nth(1).ok_or(io::Error::other("name a directory"))?;
    generate(Path::new(&directory))
}

/// The commands of both programs, as people type them.
fn command() -> Command {
    let of_controller = vsup_controller::cli::args::Cli::command();
    vsup_branch::cli::args::Cli::command().mut_subcommand("controller", |stub| {
        of_controller.find_subcommand("controller").cloned().unwrap_or(stub)
    })
}

fn generate(directory: &Path) -> io::Result<()> {
    std::fs::create_dir_all(directory)?;
    clap_mangen::generate_to(command(), directory)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command(), "vsup", directory)?;
    }
    Ok(())
}

#[test]
fn pages_and_completions_reach_nested_commands() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path();
    generate(directory).unwrap();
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
