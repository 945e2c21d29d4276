//! `vsup-controller`: the staging controller. People reach it as `vsup controller …`.

fn main() -> std::process::ExitCode {
    vsup_controller::cli::main()
}
