//! A box whose charon, plugins or OpenSSH are missing or cannot run.

use crate::rig::*;

const NOT_READY: &str = "branch-rescue-not-ready";
const PAGER: &str = "alarms: [{webhook: 'http://127.0.0.1:9000/'}]\n";

/// Leaves the library, or the plugin, there but unusable.
fn spoil(name: &str) {
    sh(&format!("mount --bind /dev/null $(realpath $(find /usr/lib -name '{name}' | head -n 1))"));
}

fn check_controller(config: &str) -> Ran {
    Branch::new(&format!("{}{config}", Controller::MAIN)).vsup("check")
}

#[track_caller]
fn assert_blames_the_box(branch: &Branch, pager: &Sink, step: &str, cause: &str) {
    branch.vsup("check").refused(78, cause);
    let drill = branch.vsup("drill");
    assert!(drill.out.ends_with(&format!("failed at step {step}\n")), "{drill:#?}");
    assert!(drill.out.contains(cause) && !drill.out.contains("no answer"), "{drill:#?}");
    let status = branch.vsup("status");
    assert!(status.out.contains(NOT_READY) && status.out.contains(cause), "{status:#?}");
    pager.got_one("the cause", |event| {
        event["alarm"] == NOT_READY && event["cause"].to_string().contains(cause)
    });
}

#[test]
fn check_the_drill_and_the_alarm_name_what_charon_lacks() {
    let cases = || {
        let files = ["libcrypto.so.3", "libcharon.so.0", "libstrongswan-nonce.so"];
        files.into_iter().chain(["libstrongswan-vici.so"]).map(String::from).collect()
    };
    labs(cases, |file| {
        let _staging = staging();
        let pager = Sink::start(&Host::BRANCH, "127.0.0.1:9000");
        let branch = Branch::with_snapshot(&format!("{PAGER}{}", Branch::APP), SNAPSHOT);
        branch.vsup("check").succeeded();
        spoil(file);
        assert_blames_the_box(&branch, &pager, "charon", file);

        branch.vsup("maintenance enter").succeeded();
        branch.blocked_by(file);
        check_controller("").refused(78, file);
    });
}

#[test]
fn check_fails_with_no_charon_on_a_branch_and_on_a_controller() {
    lab(|| {
        check_controller("").succeeded();
        sh(
            "mount --bind /dev/null /usr/sbin/charon-systemd; mount --bind /dev/null /usr/lib/ipsec/charon",
        );
        check_controller("").refused(78, "charon-systemd is not installed");
        let branch = Branch::new(Branch::APP);
        branch.vsup("check").refused(78, "charon-systemd is not installed");
        assert!(branch.vsup("check --json").out.contains("\"valid\": false"));
    });
}

#[test]
fn a_plugin_for_certificates_is_needed_only_with_them() {
    lab(|| {
        let switch = Switch::new();
        let config = format!("{}auth: certificate\n", Controller::MAIN);
        let snapshot = Controller::new(switch.host("main", 1), &config).enroll("B1");
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        spoil("libstrongswan-revocation.so");
        branch.vsup("check").succeeded();
        branch.import(&snapshot);
        branch.vsup("check").refused(78, "lacks the plugin revocation");
        check_controller("").succeeded();
        check_controller("auth: certificate\n").refused(78, "lacks the plugin revocation");
    });
}

#[test]
fn check_the_drill_and_the_alarm_name_an_sshd_or_ssh_that_cannot_run() {
    let cases = || ["sshd", "ssh", "no ssh"].map(String::from).into();
    labs(cases, |case| {
        let _staging = staging();
        let pager = Sink::start(&Host::BRANCH, "127.0.0.1:9000");
        let login = operator_login();
        let snapshot = format!("{SNAPSHOT}{login}");
        let branch = Branch::with_snapshot(&format!("{PAGER}{}", Branch::APP), &snapshot);
        branch.vsup("check").succeeded();
        let (harm, cause) = match case {
            "sshd" => (None, "libwrap.so.0"),
            "ssh" => (Some("/usr/bin/false"), "/usr/bin/ssh cannot run"),
            _ => (Some("/dev/null"), "install openssh-client"),
        };
        match harm {
            Some(stand_in) => drop(sh(&format!("mount --bind {stand_in} /usr/bin/ssh"))),
            None => spoil(cause),
        }
        assert_blames_the_box(&branch, &pager, "login", cause);
        assert_eq!(check_controller(&login).err.contains(cause), case != "sshd");
    });
}
