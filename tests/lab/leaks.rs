//! Keys and `env` values stay out of git, of files that others can read, and of the status.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SIGKILL;
use serde_json::Value;

use crate::rig::*;

/// The mode that a file of 0644 has after it has taken the command's output.
#[track_caller]
fn mode_of_output(mut command: Command) -> u32 {
    let file = File::create(path("output")).unwrap();
    file.set_permissions(PermissionsExt::from_mode(0o644)).unwrap();
    finish(command.stdout(file.try_clone().unwrap())).succeeded();
    let metadata = file.metadata().unwrap();
    assert!(metadata.len() > 0);
    metadata.permissions().mode() & 0o777
}

fn status_for_nobody(branch: &Branch, arguments: &str) -> String {
    finish(branch.command(arguments).uid(65534).gid(65534)).out
}

#[test]
fn git_takes_in_no_key_from_beside_the_config() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        let added = || {
            sh("cd /run/lab/branch; git init -q; git add --all -- . ':!state' ':!run' ':!log'
                git grep --cached -h ''")
        };
        branch.import(SNAPSHOT);
        assert!(added().contains("state_dir") && !added().contains(&hex::encode(KEY)));

        // An earlier release wrote the copy alone.
        sh("rm /run/lab/branch/.vsup.yaml.snapshots/.gitignore");
        let _branch = Branch::started(Branch::APP);
        assert!(!added().contains(&hex::encode(KEY)));
    });
}

#[test]
fn a_file_that_takes_a_key_from_standard_output_is_private() {
    lab(|| {
        let controller = Controller::new(Host::new("main"), Controller::MAIN);
        let enroll = "enroll A --chassis-id SN-A";
        for command in [enroll, "enroll A --json", "replace A --chassis-id SN-B", "export"] {
            assert_eq!(mode_of_output(controller.command(command)), 0o600, "{command}");
        }
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        for command in
            ["snapshot show --show-secrets", "snapshot render --show-secrets", "bundle -"]
        {
            assert_eq!(mode_of_output(branch.command(command)), 0o600, "{command}");
        }
        assert_eq!(mode_of_output(branch.command("snapshot show")), 0o644);
    });
}

#[test]
fn no_env_value_shows_in_a_status_text() {
    lab(|| {
        write("app.env", "TOKEN=from-the-env-file\n");
        // The last value lies across the 200th character.
        write(
            "app.sh",
            "say() { printf '%s\\n' \"$@\" | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET; }
             say READY=1
             for _ in $(seq 600); do
                 say \"STATUS=as $PASSWORD, $TOKEN $(printf %0160d 0) $PASSWORD and so on, and on\"
                 sleep 0.2
             done",
        );
        let mut branch = Branch::started(
            "services:\n  app: {command: [sh, /run/lab/app.sh], ready: notify,\n    \
             env: {PASSWORD: from-the-config}, env_file: /run/lab/app.env}\n",
        );
        branch.until("the text", |status| status.service("app")["status_text"].is_string());
        for arguments in ["status", "status app", "status --json"] {
            let shown = status_for_nobody(&branch, arguments);
            assert!(shown.contains("as ********, ********") && !shown.contains("from"), "{shown}");
        }
        assert_eq!(branch.status().service("app")["status_text"].as_str().unwrap().len(), 200);

        // The next vsup cannot read the values that the service has.
        branch.end(SIGKILL);
        sh("rm /run/lab/app.env");
        branch.start();
        branch.running("app");
        sh("printf 'STATUS=from-the-env-file\\nRELOADING=1' |
            socat -u - UNIX-SENDTO:/run/lab/branch/run/notify/app");
        let status =
            branch.until("the notice", |status| status.service("app")["note"] == "reloading");
        assert_eq!(status.service("app")["status_text"], Value::Null);
    });
}

#[test]
fn no_password_of_a_probe_shows_in_the_status_or_in_an_alarm() {
    let probes = [
        "sip: 'sip:noc:s3cret@127.0.0.1:9;transport=tcp'",
        "http: 'http://noc:s3cret@127.0.0.1:9/?s3cret'",
    ];
    labs(
        || probes.map(String::from).into(),
        |probe| {
            let (_responder, sink) = staging();
            let config =
                format!("{}    health: {{{probe}, every: 50ms, failures: 1}}\n", Branch::APP);
            let branch = Branch::with_snapshot(&config, SNAPSHOT);
            let alarm = sink.got(MAINTENANCE, "raised").json().to_string();
            for text in [alarm, status_for_nobody(&branch, "status --json")] {
                assert!(text.contains("127.0.0.1:9") && !text.contains("s3cret"), "{text}");
            }
        },
    );
}
