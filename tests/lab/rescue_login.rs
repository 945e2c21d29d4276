//! The rescue login, with a real ssh.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

const TRUST_ANY: &str =
    "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error";
const HELPERS: [&str; 4] = ["charon-systemd", "vsup-relay", "vsup-login", "sshd"];

/// B1, in maintenance at 10.255.64.1.
fn rescued() -> (Controller, Switch, Branch) {
    let (controller, switch) = Controller::main(&operator_login());
    let branch = controller.called_by("B1", Host::BRANCH);
    (controller, switch, branch)
}

#[track_caller]
fn run(controller: &Controller, command: &str) -> String {
    finish(&mut controller.ssh("B1", command)).succeeded()
}

#[test]
fn it_gives_a_root_shell_in_the_boxs_namespaces_and_each_login_is_in_the_journal() {
    lab(|| {
        let (controller, _switch, branch) = rescued();
        let place = "id -u; readlink /proc/self/ns/mnt /proc/self/ns/net /proc/self/ns/pid";
        assert_eq!(run(&controller, place), sh(place));
        assert!(run(&controller, "/run/lab/bin/vsup status; test $? = 2").contains("maintenance"));
        let terminal = finish(&mut controller.command(&format!("ssh b1 {OPERATOR} -tt tty")));
        assert!(terminal.out.starts_with("/dev/pts/"), "{terminal:?}");

        let fingerprint = sh("ssh-keygen -lf /run/lab/operator.pub | cut -d' ' -f2");
        let entry = format!("rescue login from 10.255.0.1 with key {} noc", fingerprint.trim());
        until("three entries", || branch.vsup("events").out.matches(&entry).count() == 3);
        let listed =
            controller.until_listed("B1", |listed| listed["ssh"] == "ssh -p 8422 root@10.255.64.1");
        assert!(controller.web("/").contains(listed["ssh"].as_str().unwrap()));

        branch.leave_maintenance();
        until("no helper", || HELPERS.iter().all(|name| pids_of(name).is_empty()));
        finish(&mut controller.ssh("B1", "true")).refused(1, "B1 has no tunnel now");
        finish(&mut controller.ssh("B2", "true")).refused(1, "there is no branch B2");
    });
}

#[test]
fn scp_and_sftp_copy_both_ways_even_with_no_account_and_no_shell() {
    lab(|| {
        let (controller, _switch, _branch) = rescued();
        let options = format!("{OPERATOR} {TRUST_ANY} -P 8422");
        sh("head -c 3000000 /dev/urandom >/run/lab/sent");
        controller.host.sh(&format!(
            "cd /run/lab; scp -O {options} sent root@10.255.64.1:/run/lab/old; cmp sent old"
        ));

        // The client keeps the sound files, in a mount namespace of its own.
        own_etc();
        write(
            "client",
            format!(
                "set -e; cd /run/lab; until test -e broken; do sleep 0.05; done
             scp {options} sent root@10.255.64.1:/run/lab/there
             echo 'get /run/lab/there back' | sftp -b - {options} root@10.255.64.1"
            ),
        );
        let script = "umount /etc; touch /run/lab/apart; exec sh /run/lab/client";
        let mut client = Process::start(
            "client",
            controller.host.command("unshare").args(["--mount", "sh", "-c", script]),
        );
        until("the client", || path("apart").exists());
        sh(
            ": >/etc/passwd; mount --bind /dev/null /usr/bin/bash; mount --bind /dev/null /usr/bin/dash; : >/run/lab/broken",
        );
        assert!(client.wait(TIMEOUT).success());
        assert_eq!(std::fs::read(path("back")).unwrap(), std::fs::read(path("sent")).unwrap());
    });
}

#[test]
fn it_needs_nothing_of_the_boxs_dev() {
    let cases = ["rm /dev/null", "rm /dev/null; echo junk >/dev/null", "mount -t tmpfs empty /dev"];
    labs(
        || cases.map(String::from).into(),
        |harm| {
            let (controller, _switch) = Controller::main(&operator_login());
            let mut branch = Branch::new(Branch::APP);
            branch.import(&controller.enroll("B1"));
            // Only the box loses its nodes, in a copy of /dev.
            let script = format!(
                "mkdir /run/lab/dev; mount -t tmpfs none /run/lab/dev; cd /run/lab/dev; mkdir pts
                 cp -a /dev/null /dev/random /dev/urandom /dev/ptmx /dev/net .
                 mount --bind /dev/pts pts; cd /; mount --rbind /run/lab/dev /dev; {harm}
                 vsup check && exec vsup run"
            );
            let mut run = std::process::Command::new("unshare");
            run.args(["--mount", "sh", "-ec", &script])
                .env("VSUP_CONFIG", path("branch/vsup.yaml"));
            branch.start_as(&mut run);
            assert_eq!(branch.drill()["login"], "proven");
            branch.crash("app", 4);
            controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
            let terminal = format!("ssh B1 {OPERATOR} -tt test -t 0 && test ! -c /dev/null");
            controller.vsup(&terminal).succeeded();
        },
    );
}

#[test]
fn a_forward_reaches_localhost_the_boxs_names_and_its_sockets() {
    lab(|| {
        own_etc();
        write("etc/hosts", "127.0.0.1 app.example.net\n");
        let (controller, _switch, _branch) = rescued();
        let forwards = "-L /run/lab/a:localhost:80 -L /run/lab/b:app.example.net:80 \
                        -L /run/lab/c:/run/late/app.sock -L /run/lab/d:/var/run/late/app.sock";
        let mut login = controller.command(&format!("ssh B1 {OPERATOR} {forwards} cat"));
        let _login = Login::of(&mut login);
        sh("mkdir /run/late");
        let _servers =
            ["TCP-LISTEN:80,bind=127.0.0.1", "UNIX-LISTEN:/run/late/app.sock"].map(|at| {
                let mut socat = std::process::Command::new("socat");
                Process::start("server", socat.args([&format!("{at},fork"), "SYSTEM:echo hello"]))
            });
        for socket in ["a", "b", "c", "d"] {
            until(socket, || {
                sh(&format!("socat -u UNIX:/run/lab/{socket} - || true")) == "hello\n"
            });
        }
    });
}

#[test]
fn the_key_that_is_named_works_behind_many_others_in_the_agent() {
    lab(|| {
        let (controller, _switch, _branch) = rescued();
        let mut agent = std::process::Command::new("ssh-agent");
        let _agent = Process::start("agent", agent.args(["-D", "-a", "/run/lab/agent"]));
        until("the agent", || path("agent").exists());
        sh("cd /run/lab; for key in $(seq 12); do
                ssh-keygen -qt ed25519 -N '' -f key$key; SSH_AUTH_SOCK=agent ssh-add -q key$key
            done");
        finish(controller.ssh("B1", "true").env("SSH_AUTH_SOCK", path("agent"))).succeeded();
    });
}

#[test]
fn a_stranger_gets_nothing_and_the_port_is_closed_outside_the_tunnel() {
    lab(|| {
        let (controller, switch, branch) = rescued();
        sh("ssh-keygen -q -t ed25519 -N '' -f /run/lab/stranger");
        let stranger = OPERATOR.replace("operator", "stranger");
        controller
            .vsup(&format!("ssh B1 {stranger} true"))
            .refused(255, "Permission denied (publickey)");
        controller
            .vsup(&format!("ssh B1 {OPERATOR} -o PubkeyAuthentication=no true"))
            .refused(255, "denied (publickey)");
        assert!(!branch.vsup("events").succeeded().contains("rescue login"));

        let wan = switch.host("neighbour", 9);
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        sh("ip addr add 203.0.113.1/24 dev lan0; echo 1 >/proc/sys/net/ipv4/ip_forward");
        lan.sh("ip addr add 203.0.113.2/24 dev eth0; ip route add default via 203.0.113.1");
        wan.sh("ip route add default via 192.0.2.100");
        let knock = |from: &Host, address: &str| {
            from.sh(&format!(
                "timeout 5 socat -T1 -u TCP:{address}:8422,connect-timeout=1 - 2>&1 || true"
            ))
        };
        assert!(knock(&controller.host, "10.255.64.1").starts_with("SSH-2.0"));
        for from in [wan, lan, Host::BRANCH] {
            for address in ["10.255.64.1", "192.0.2.100", "203.0.113.1"] {
                let answer = knock(&from, address);
                let is_closed =
                    answer.contains("Connection refused") || answer.contains("timed out");
                assert!(is_closed, "{} to {address}: {answer}", from.name);
            }
        }
    });
}

#[test]
fn another_host_key_than_the_reported_one_is_refused() {
    lab(|| {
        let (controller, _switch, _branch) = rescued();
        run(&controller, "true");
        let key = format!("/proc/{}/root/etc/vsup-login/host_key", pids_of("vsup-login")[0]);
        sh(&format!("cat /run/lab/operator >{key}"));
        finish(&mut controller.ssh("B1", "true")).refused(255, "Host key verification failed");
    });
}

#[test]
fn a_login_outlives_a_kill_and_an_upgrade_of_vsup_and_the_loss_of_each_helper() {
    lab(|| {
        let (controller, _switch, mut branch) = rescued();
        let mut login = Login::of(&mut controller.ssh("B1", "cat"));
        let helpers = || HELPERS[..3].iter().flat_map(|name| pids_of(name)).collect::<Vec<_>>();
        let before = helpers();
        assert_eq!(before.len(), 3);

        branch.end(SIGKILL);
        login.assert_alive();
        run(&controller, "true");
        branch.start();
        branch.tunnel_up();
        until("the login that vsup missed", || {
            branch.vsup("events").out.matches("rescue login").count() == 2
        });
        branch.vsup("upgrade").succeeded();
        branch.tunnel_up();
        login.assert_alive();
        assert_eq!(helpers(), before);

        for name in &HELPERS[..3] {
            let old = pids_of(name);
            kill(old[0]);
            until("a new one", || pids_of(name).iter().any(|pid| *pid != old[0]));
            branch.tunnel_up();
            login.assert_alive();
            run(&controller, "true");
        }

        // An open login keeps the tunnel after the branch has recovered.
        branch.vsup("maintenance leave --force").succeeded();
        branch.until("the wait", |status| status.0["countdowns"]["connection"].is_u64());
        login.assert_alive();
        drop(login);
        branch.recovered();

        // A supervisor that stops ends the open logins.
        branch.vsup("maintenance enter").succeeded();
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        let _login = Login::of(&mut controller.ssh("B1", "cat"));
        branch.end(SIGTERM);
        until("no helper", || HELPERS.iter().all(|name| pids_of(name).is_empty()));
    });
}

#[test]
fn the_host_key_is_kept_and_a_disk_that_cannot_keep_it_changes_nothing() {
    lab(|| {
        let (controller, _switch, mut branch) = rescued();
        let host_key =
            || controller.branches()[0]["login"]["host_key"].as_str().unwrap().to_owned();
        let first = host_key();
        branch.end(SIGTERM);
        branch.start();
        branch.tunnel_up();
        run(&controller, "true");
        assert_eq!(host_key(), first);

        branch.end(SIGTERM);
        sh("cd /run/lab/branch; rm state/host-key.*; mount --bind . .; mount -o remount,bind,ro .
            mount -t tmpfs -o ro none /var; mount -t tmpfs -o ro none /tmp");
        branch.start();
        until("a new host key", || host_key() != first);
        assert_eq!(run(&controller, "echo in"), "in\n");
    });
}

#[test]
fn a_new_snapshot_or_login_off_takes_effect_on_a_live_tunnel() {
    lab(|| {
        let (controller, _switch, branch) = rescued();
        let mut login = Login::of(&mut controller.ssh("B1", "cat"));
        let snapshot = controller.enroll("B1");
        let key = read("operator.pub");
        sh("ssh-keygen -q -t ecdsa -N '' -f /run/lab/other");
        let is_refused = |why| finish(&mut controller.ssh("B1", "true")).err.contains(why);
        branch.import(&snapshot.replace(key.trim(), read("other.pub").trim()));
        until("the old key to be refused", || is_refused("Permission denied"));
        controller
            .vsup(&format!("ssh B1 {} true", OPERATOR.replace("operator", "other")))
            .succeeded();

        branch.configure(&format!("login: off\n{}", Branch::APP));
        branch.vsup("reload").succeeded();
        until("the port to close", || is_refused("Connection refused"));
        login.assert_alive();
    });
}

#[test]
fn it_is_reached_through_a_hub_that_has_no_ssh_server() {
    lab(|| {
        let login = operator_login();
        let (main, switch) = Controller::main("");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        let hub = Controller::started(
            switch.host("hub", 3),
            &(crate::several_controllers::HUB.to_owned() + &login),
        );
        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        let listed = main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!(listed["ssh"], "vsup controller ssh SPOKE");
        let place = "readlink /proc/self/ns/net";
        assert_eq!(finish(&mut main.ssh("SPOKE", place)).succeeded(), sh(place));

        let request = json!({"log_in": {
            "branch": "10.254.64.1", "grant": {"id": "0123456789abcdef", "who": "me"}, "origin": "here",
        }});
        let refusal = unsigned_request(&main.host, "10.255.64.1", request);
        assert_eq!(refusal, json!({"Err": "it does not know this controller"}));
    });
}

#[test]
fn a_drill_goes_as_far_as_a_shell_and_fails_without_one() {
    lab(|| {
        let (controller, _switch) = Controller::main(&operator_login());
        let branch = Branch::with_snapshot(Branch::APP, &controller.enroll("B1"));
        let drill = || {
            let ran = branch.vsup("drill --json");
            let report: serde_json::Value = serde_json::from_str(&ran.out).unwrap();
            (ran.code, report["login"].clone(), report["failure"]["step"].clone())
        };
        assert_eq!(drill(), (0, json!("proven"), json!(null)));
        branch.journal_with("(a drill)");
        branch.recovered();
        until("no helper", || HELPERS.iter().all(|name| pids_of(name).is_empty()));

        let failed = (1, json!("blocked"), json!("login"));
        sh("mount --bind /usr/bin/false /usr/sbin/sshd");
        assert_eq!(drill(), failed);
        sh("mount --bind /dev/null /usr/sbin/sshd");
        assert_eq!(drill(), failed);
        branch.vsup("check").refused(78, "install openssh-server");
        branch.until("the alarm", |status| status.is_raised("branch-rescue-not-ready"));
    });
}

#[test]
fn with_no_login_a_drill_tries_the_boxs_own_port_from_the_tunnels_side() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let snapshot = controller.enroll("B1");
        assert!(!snapshot.contains("login"));
        let branch = Branch::with_snapshot(Branch::APP, &snapshot);
        let drill = || {
            assert!(branch.vsup("drill").err.contains("there is no rescue login"));
            branch.json("drill")["login"].clone()
        };
        assert_eq!(drill(), "blocked");
        Login::prepare_server();
        let _sshd = Process::start("sshd", std::process::Command::new("/usr/sbin/sshd").arg("-D"));
        until("sshd", || sh("ss -Hltn").contains(":22 "));
        assert_eq!(drill(), "unproven");
        sh("nft 'add table inet box; add chain inet box in { type filter hook input priority 0; }
                 add rule inet box in ip saddr 10.255.0.1 tcp dport 22 drop'");
        assert_eq!(drill(), "blocked");
    });
}

#[test]
fn a_bad_key_is_refused_by_its_line() {
    lab(|| {
        operator_login();
        sh("cd /run/lab; ssh-keygen -q -t dsa -N '' -f old; ssh-keygen -q -t rsa -N '' -f rsa");
        let branch = Branch::new(Branch::APP);
        let good = read("operator.pub");
        let with =
            |key: &str| format!("{SNAPSHOT}login:\n  keys:\n    - {good}    - {}\n", json!(key));
        branch.import(&with(&read("rsa.pub")));
        for (key, cause) in [
            (good[..50].to_owned(), "cut short"),
            (format!("command=\"reboot\" {good}"), "preceded by options"),
            (format!("{good}{good}"), "more than one line"),
            (read("operator"), "is a private key"),
            (read("old.pub"), "would not accept"),
        ] {
            write("bad.yaml", with(&key));
            let ran = branch.vsup("snapshot import /run/lab/bad.yaml");
            assert!(ran.err.contains("bad.yaml:14:") && !ran.err.contains("b3BlbnNzaC"), "{ran:?}");
            ran.refused(78, cause);
        }
        for (login, cause) in [
            ("{keys: []}".to_owned(), "list 1 to 32"),
            (format!("{{keys: [{}], port: 0}}", json!(good)), "port from 1"),
        ] {
            write("bad.yaml", format!("{SNAPSHOT}login: {login}\n"));
            branch.vsup("snapshot import /run/lab/bad.yaml").refused(78, cause);
        }
    });
}
