//! The `main` of `vsup-controller`, the server that branches call. Users normally start this
//! program by typing `vsup controller …`.

fn main() -> std::process::ExitCode {
    vsup_controller::cli::main()
}
