//! The evidence that leaves a branch: a bundle, and the output in an alarm.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use nix::sys::signal::SIGTERM;

use crate::rig::*;

/// Each secret holds the word `planted`, and no other text in the lab does.
const SECRETS: [&str; 12] = [
    "planted\"in\\env",
    "planted-second-line",
    "planted-in-a-file",
    "planted-in-a-unit",
    "planted-in-a-units-file",
    "planted-hook-path",
    "planted-signing-key",
    "planted-bearer",
    "planted-password",
    "planted-query",
    "planted-in-a-comment",
    "planted-in-services.d",
];

const CONFIG: &str = r#"
# TOKEN: planted-in-a-comment
restart: {delay: 20ms, max_delay: 200ms}
maintenance:
  send_output: true
  reachable: {http: 'http://127.0.0.1:9/up?token=planted-query'}
alarms:
  - webhook: http://127.0.0.1:8000/planted-hook-path
    secret: planted-signing-key
    headers: {Authorization: Bearer planted-bearer}
  - alertmanager: http://noc:planted-password@127.0.0.1:9
services:
  app:
    command: env | grep -v PWD; printf %s "$FILED" | base64; echo the last words; exec sleep 600
    env: {TOKEN: 'planted"in\env', LINES: "first\nplanted-second-line", PIN: 739}
    env_file: /run/lab/app.env
  unit: {unit: app.service}
"#;

#[track_caller]
fn assert_has_no_secret(text: &str, key: &str) {
    for secret in SECRETS.into_iter().chain([key]) {
        let start = &secret.as_bytes()[..6];
        for form in [secret[..7].into(), hex::encode(start), BASE64_STANDARD_NO_PAD.encode(start)] {
            let line = text.lines().find(|line| line.contains(&form));
            assert_eq!(line, None, "it holds {secret}");
        }
    }
}

fn unpacked() -> String {
    sh("cd /run/lab; rm -rf vsup-bundle; tar -xzf bundle.tgz; grep -r '' vsup-bundle")
}

#[test]
fn no_planted_secret_is_in_a_bundle_or_an_alarm() {
    lab(|| {
        write("app.env", "FILED=planted-in-a-file\n");
        write("unit.env", "FILED=planted-in-a-units-file\n");
        write(
            "branch/services.d/more.yaml",
            "services:\n  more: {command: echo $A; exec sleep 600, env: {A: planted-in-services.d}}",
        );
        let unit = "ExecStart=/bin/sh -c 'echo unit has $TOKEN $FILED; exec sleep 600'\n\
                    Environment=TOKEN=planted-in-a-unit\nEnvironmentFile=/run/lab/unit.env";
        let _systemd = Systemd::start(&[("app", unit)]);
        let (controller, _switch) =
            Controller::main("alarms: [{webhook: 'http://127.0.0.1:8000/'}]\n");
        let sinks =
            [&Host::BRANCH, &controller.host].map(|host| Sink::start(host, "127.0.0.1:8000"));
        let mut branch = Branch::with_snapshot(CONFIG, &controller.enroll("A"));
        let key =
            branch.json("snapshot show --show-secrets")["auth"]["psk"].as_str().unwrap().to_owned();

        for (service, words) in [("app", "the last words"), ("unit", "unit has ******** ********")]
        {
            let runs = || branch.vsup(&format!("logs {service}")).out.matches(&words[..8]).count();
            for run in 1..=4 {
                until("its output", || runs() == run);
                branch.crash(service, 1);
            }
            until_ok("the history", TIMEOUT, || {
                let history = controller.vsup("history A").out;
                history
                    .contains(&format!("| {words}"))
                    .then_some(())
                    .ok_or((history, branch.vsup("events").out))
            });
            branch.vsup("maintenance leave --force").succeeded();
        }
        controller.history_with("A", "| TOKEN=********");
        assert_has_no_secret(&controller.vsup("history A --json").succeeded(), &key);
        for sink in &sinks {
            sink.got(MAINTENANCE, "cleared");
        }
        let others = sinks.iter().flat_map(Sink::posts).map(|post| post.body);
        let others: String = others
            .chain(controller.alarm_log())
            .chain([controller.web("/branches.json")])
            .collect();
        assert!(!others.contains("last words") && !others.contains("unit has"), "{others}");
        assert_has_no_secret(&others, &key);

        sh(&format!("echo now {key} {} >>/run/lab/branch/log/services/app.log", hex::encode(&key)));
        branch.vsup("bundle /run/lab/bundle.tgz").succeeded();
        let text = unpacked();
        assert_has_no_secret(&text, &key);
        assert_eq!(sh("stat -c %a /run/lab/bundle.tgz"), "600\n");
        for wanted in [
            "status:Mode",
            "events:    | the last words",
            "logs/services/unit:",
            "logs/charon:",
            "config/vsup.yaml:      PIN: '********'",
            "config/services.d/more.yaml:",
            "snapshots/BRANCH-POSTSTAGING.yaml:branch: A",
            "network/addresses:    inet 192.0.2.100",
            "network/routes:192.0.2.0/24",
            "network/rules:0:",
            "system/memory:MemTotal",
            "system/disk:Filesystem",
        ] {
            assert!(text.contains(&format!("vsup-bundle/{wanted}")), "no {wanted} in {text}");
        }

        // Make another bundle with no supervisor running, and with a typo in the config that puts
        // the secrets under an unknown key.
        branch.end(SIGTERM);
        branch.configure(&CONFIG.replace("env:", "evn:"));
        sh("VSUP_CONFIG=/run/lab/branch/vsup.yaml /run/lab/bin/vsup bundle - >/run/lab/bundle.tgz");
        let text = unpacked();
        assert_has_no_secret(&text, &key);
        assert!(
            text.contains("status:vsup is not running") && text.contains("the last valid one"),
            "{text}"
        );
    });
}

#[test]
fn output_is_sent_only_on_request_and_a_refusal_of_it_delays_no_alarm() {
    lab(|| {
        let (_responder, sink) = staging();
        let talks = "services:\n  app: {command: echo words; exit 1}\nrestart: {delay: 20ms, max_delay: 1s}\n";
        let branch = Branch::with_snapshot(talks, SNAPSHOT);
        assert_eq!(sink.got(MAINTENANCE, "raised").json().get("output"), None);
        branch.configure(&format!("{talks}maintenance: {{send_output: true}}"));
        branch.vsup("reload").succeeded();
        sink.answer(400);
        branch.vsup("maintenance leave --force").succeeded();
        until("the same alarm without it", || {
            let posts: Vec<_> = sink.posts().iter().map(|post| post.json()).collect();
            posts.windows(2).any(|pair| {
                pair[0]["output"][0] == "words"
                    && pair[1]["id"] == pair[0]["id"]
                    && pair[1].get("output").is_none()
            })
        });
    });
}

#[test]
fn a_bundle_is_bounded_though_a_log_is_huge_and_another_never_answers() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        sh("cd /run/lab/branch; mkdir -p log/services; mkfifo log/charon.log
            seq 3000000 >log/services/app.log");
        let ran = branch.vsup("bundle /run/lab/bundle.tgz");
        assert!(ran.code == 0 && ran.err.contains("logs/charon: no answer in time"), "{ran:?}");
        unpacked();
        let log = read("vsup-bundle/logs/services/app");
        assert!(log.len() <= 256 << 10 && log.ends_with("\n3000000\n"));
        sh("rm /run/lab/branch/log/charon.log");
        let full = branch.vsup("bundle /dev/full");
        assert!(full.code == 1 && full.err.contains("No space left"), "{full:?}");
    });
}

#[test]
fn the_secrets_of_a_change_that_was_undone_are_masked_too() {
    lab(|| {
        let config = |token: &str| {
            let app = "command: echo has $A $B; exec sleep 600, env_file: /run/lab/app.env";
            format!("services: {{app: {{{app}, env: {{A: {token}}}}}}}")
        };
        write("app.env", "B=old-value\n");
        let branch = Branch::started(&config("old-token"));
        branch.vsup("change begin /run/lab/branch/vsup.yaml /run/lab/app.env").succeeded();
        write("app.env", "B=planted-in-a-file\n");
        branch.configure(&config("planted-bearer"));
        branch.vsup("reload").succeeded();
        until("the output", || branch.vsup("logs app").out.contains("planted-in-a-file"));
        branch.vsup("change undo").succeeded();
        branch.vsup("bundle /run/lab/bundle.tgz").succeeded();
        let text = unpacked();
        assert!(text.contains("has ******** ********") && !text.contains("planted"), "{text}");
    });
}

#[test]
fn a_urls_password_is_masked_wherever_it_stands_and_however_it_is_printed() {
    lab(|| {
        write(
            "app.sh",
            r#"echo "$@"; echo "${BROKER%/}"; echo "as planted-password"
               for lead in '' a ab; do printf '%s%070d%s' "$lead" 0 "$TOKEN" | base64; done
               head -c 65530 /dev/zero | tr '\0' x; echo "$TOKEN"; echo the last words; exec sleep 600"#,
        );
        let branch = Branch::started(
            "services:\n  app:\n    command: [sh, /run/lab/app.sh, \
             '--proxy=http://noc:planted-password@192.0.2.9:3128', 'mqtts://box:planted-bearer@h']\n    \
             env: {BROKER: 'https://h/planted-hook-path/', TOKEN: planted-in-a-file}\n    \
             health: {exec: 'true curl https://noc:planted-in-a-unit@h/?key=planted-query'}\n",
        );
        until("its output", || branch.vsup("logs app").out.contains("the last words"));
        branch.vsup("bundle /run/lab/bundle.tgz").succeeded();
        let text = unpacked();
        assert_has_no_secret(&text, "planted");
        assert!(text.contains("********@192.0.2.9:3128"), "{text}");
        let log = read("vsup-bundle/logs/services/app");
        assert!(!log.contains("xplant") && !log.contains("in-a-file"));
        for lead in 0..3 {
            let encoded = BASE64_STANDARD_NO_PAD.encode(&"planted-in-a-file"[lead..][..9]);
            let joined: String = log.lines().filter_map(|line| line.split(' ').nth(1)).collect();
            assert!(!joined.contains(&encoded), "{encoded}");
        }
    });
}

#[test]
fn plain_settings_in_env_leave_the_bundle_readable() {
    lab(|| {
        let _switch = Switch::new();
        let env = "{METRICS: 'true', WAN: wan0, LAN: 192.0.2.0/24, MODE: normal, LIMIT: restarts}";
        let config = format!("services:\n  app: {{command: [sleep, '600'], env: {env}}}\n");
        let branch = Branch::with_snapshot(&config, &snapshot_over(&["{interface: wan0}"]));
        branch.running("app");
        branch.vsup("bundle /run/lab/bundle.tgz").succeeded();
        unpacked();
        let status = Status(read("vsup-bundle/status.json").parse().unwrap());
        assert!(status.0["mode"] == "normal" && status.service("app")["critical"] == true);
        assert_eq!(status.restarts("app"), 0);
        assert!(read("vsup-bundle/network/routes").contains("192.0.2.0/24 dev wan0"));
        assert!(read("vsup-bundle/snapshots/BRANCH-POSTSTAGING.yaml").contains("interface: wan0"));
    });
}
