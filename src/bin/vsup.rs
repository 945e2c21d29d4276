//! `vsup`: the supervisor, and the command line. `vsup controller …` runs `vsup-controller`.

fn main() -> std::process::ExitCode {
    vsup_branch::cli::main()
}
