//! `vsup` and `vsup-controller` are two programs, which people use as one.

use nix::sys::signal::SIGHUP;

use crate::rig::*;

#[test]
fn only_the_controller_carries_a_database_and_the_console() {
    for text in ["SQLite format 3", "SCRAM-SHA-256", "console.css"] {
        let has_text = |program| {
            let mut grep = std::process::Command::new("grep");
            grep.args(["-qF", text, program]).status().unwrap().success()
        };
        assert!(has_text(env!("CARGO_BIN_EXE_vsup-controller")), "{text}");
        assert!(!has_text(env!("CARGO_BIN_EXE_vsup")), "{text}");
    }
}

#[test]
fn each_way_to_name_a_controllers_command_reaches_it() {
    lab(|| {
        for start in [
            "vsup help controller enroll",
            "vsup --json controller enroll -h",
            "/run/lab/vsup-controller enroll -h",
        ] {
            assert!(sh(start).contains("Usage: vsup controller enroll"), "{start}");
        }
        assert_eq!(sh("/run/lab/vsup-controller --version"), sh("vsup --version"));
    });
}

#[test]
fn without_the_controllers_program_its_commands_say_so_and_a_reload_is_refused() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        sh("cd /run/lab; mkdir alone; cp built-vsup alone/vsup; ln -sf ../alone/vsup bin/vsup");
        controller.vsup("branches").refused(1, "the controller is not installed");
        signal(controller.pid(), SIGHUP);
        until("the refusal", || read("main.out").contains("the last reload was refused"));
        sh("ln -sf ../built-vsup /run/lab/bin/vsup");
        assert!(controller.vsup("branches").err.contains("the controller is not installed"));
    });
}

#[test]
fn a_reload_follows_a_link_that_has_moved_to_another_release() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        sh("cd /run/lab; mkdir next; cp built-vsup next/vsup; cp vsup-controller next
            ln -sf ../next/vsup bin/vsup");
        signal(controller.pid(), SIGHUP);
        let program = || sh(&format!("readlink /proc/{}/exe", controller.pid()));
        until("the next release", || program() == "/run/lab/next/vsup-controller\n");
        until("the controller", || controller.vsup("branches").code == 0);
    });
}

#[test]
fn the_debug_log_has_fields_and_spans_and_no_secret() {
    lab(|| {
        // Both daemons start through this link, so the variable reaches them.
        sh("cd /run/lab; rm bin/vsup
            printf '#!/bin/sh\\nVSUP_LOG=debug exec /run/lab/built-vsup \"$@\"\\n' >bin/vsup
            chmod +x bin/vsup");
        let (controller, _switch) = Controller::main(&operator_login());
        let snapshot = controller.enroll("A");
        let config = "services: {app: {command: [sleep, '600'], env: {TOKEN: hunter2-token}}}";
        let mut branch = Branch::on(Host::BRANCH, config);
        branch.import(&snapshot);
        branch.start();
        branch.vsup("maintenance enter").succeeded();
        until("the alarm", || read("main.out").contains("answered at the intake peer=10.255."));
        let logs = read("branch.out") + &read("main.out");
        assert!(logs.contains("DEBUG starting service=app"), "{logs}");
        assert!(logs.contains("}: asking charon request="), "{logs}");
        let key = branch.json("snapshot show --show-secrets")["auth"]["psk"].clone();
        let key = key.as_str().unwrap();
        for secret in [key, &hex::encode(key), "hunter2-token"] {
            assert!(!logs.contains(secret), "{logs}");
        }
    });
}
