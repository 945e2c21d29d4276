//! Changes that undo themselves. The VM has the same on a real system, across a reset.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::rig::*;

pub const ROLLED_BACK: &str = "branch-rolled-back";
const NEEDS_GOOD: &str = "restart: {delay: 20ms, max_delay: 200ms}
maintenance: {recover_after: 1s}
services:
  app: {command: grep good /run/lab/etc/app && exec sleep 600}
";

/// `undo` is one argument.
fn begin(branch: &Branch, arguments: &str, undo: &str) -> Ran {
    finish(branch.command(&format!("change begin {arguments} --undo")).arg(undo))
}

#[track_caller]
fn until_change(branch: &Branch, state: &str) -> Value {
    branch.until(state, |status| status.0["change"]["state"] == state).0["change"].clone()
}

#[test]
fn a_change_that_is_not_confirmed_is_undone_kept_and_told() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        write("etc/app", "good");
        let branch = Branch::with_snapshot(NEEDS_GOOD, &controller.enroll("A"));
        let pid = branch.running("app");
        let undo = "cat /run/lab/etc/app >/run/lab/applied; sleep 600 &";
        begin(&branch, "--within 3s /run/lab/etc", undo).succeeded();
        sh("cd /run/lab/etc; echo bad >app; echo added >extra");
        assert!(branch.vsup("status").succeeded().contains("open; undone in"));
        assert!(branch.vsup("change begin /run/lab/x").err.contains("a change is open"));

        assert_eq!(branch.vsup("change status --wait 30s").code, 1);
        assert_eq!([read("etc/app"), read("applied"), read("etc/extra")], ["good", "good", ""]);
        assert_eq!(read("branch/state/rejected/1/new/run/lab/etc/app"), "bad\n");
        assert_eq!((branch.running("app"), pids_of("sleep").len()), (pid, 2));
        let late = branch.vsup("change confirm");
        assert!(
            late.code == 1 && late.err.contains("was undone: it was not confirmed"),
            "{late:?}"
        );
        let listed =
            controller.until_listed("A", |listed| listed["alarms"] == json!([ROLLED_BACK]));
        assert!(listed["cause"].as_str().unwrap().contains("/run/lab/etc: it was not"), "{listed}");

        branch.recovered();
        controller.vsup("clear A").succeeded();
        branch.drill();
        assert_eq!(controller.branches()[0]["alarms"], json!([]));
        assert_has_sample_of_a_change(&branch);
    });
}

fn assert_has_sample_of_a_change(branch: &Branch) {
    sh("cd /run/lab/etc; ln app same; ln -s app link; mkfifo pipe");
    begin(branch, "--auto /run/lab/etc /run/lab/absent", "true").succeeded();
    let record = read("branch/state/change/open/record.a");
    assert_has_sample(&format!("change.{}", record.split(' ').nth(2).unwrap()), &record);
}

#[test]
fn entering_maintenance_undoes_at_once_and_the_rescue_does_not_wait() {
    lab(|| {
        let (_responder, sink) = staging();
        write("etc/app", "good");
        let config = NEEDS_GOOD
            .replace("recover_after: 1s", "restarts: 2")
            .replace("20ms, max_delay: 200ms", "1h");
        let branch = Branch::with_snapshot(&config, SNAPSHOT);
        let undo = "until test -e /run/lab/go; do sleep 0.1; done; echo no luck; exit 3";
        begin(&branch, "/run/lab/etc/app", undo).succeeded();
        let pid = branch.running("app");
        write("etc/app", "bad");
        kill(pid);
        sink.got(MAINTENANCE, "raised");
        let reason = sink.got(ROLLED_BACK, "raised").json()["cause"]["reason"].to_string();
        assert!(reason.contains("entered maintenance: 2 failures"), "{reason}");
        assert_eq!(branch.status().state("app"), "backoff");

        write("go", "");
        branch.running("app");
        let problem = until_change(&branch, "undone")["problem"].to_string();
        assert!(problem.contains("the undo command failed: exit 3"), "{problem}");
        sink.got_one("the failure", |event| {
            event["cause"]["reason"].to_string().contains("exit 3")
        });
        until("its output", || branch.vsup("logs undo").out.contains("no luck"));
    });
}

#[test]
fn a_confirmed_change_stays_and_an_operator_can_undo_vsups_own_config() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        branch.vsup("change begin /run/lab/file").succeeded();
        write("file", "new");
        assert_eq!(branch.json("change confirm")["state"], "confirmed");
        assert_eq!(branch.vsup("change undo").code, 1);

        branch.vsup("change begin /run/lab/branch").succeeded();
        branch.configure(&Branch::APP.replace("app:", "other:"));
        branch.vsup("reload").succeeded();
        branch.running("other");
        assert_eq!(branch.json("change undo")["state"], "undone");
        branch.running("app");
        assert_eq!(read("file"), "new");
    });
}

#[test]
fn auto_undoes_a_broken_network_and_keeps_a_good_change_with_no_controller_if_reachable_passes() {
    lab(|| {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        let mut controller = Controller::started(internet.controller, Controller::MAIN);
        write("etc/app", "good");
        let branch = Branch::with_snapshot(NEEDS_GOOD, &controller.enroll("A"));
        branch.running("app");
        let firewall = "nft 'add table inet box
            add chain inet box output { type filter hook output priority 0; policy drop; }'";
        for (breaks, undo) in [
            (firewall, "nft flush ruleset"),
            ("ip route delete default", "ip route add default via 198.51.100.1"),
            ("tc qdisc add dev wan0 root pfifo limit 0", "tc qdisc delete dev wan0 root"),
        ] {
            begin(&branch, "--auto --within 8s /run/lab/etc", undo).succeeded();
            branch.recovered();
            sh(&format!("echo changed >/run/lab/etc/network; {breaks}"));
            branch.vsup("change status --wait 39s");
            let change = until_change(&branch, "undone");
            assert_eq!((&change["problem"], read("etc/network").as_str()), (&Value::Null, ""));
            // The first ping may wait for an ARP request that was lost before the undo.
            sh("ping -c1 -W5 192.0.2.1 || ping -c1 -W5 192.0.2.1");
            branch.recovered();
        }
        let probe = "reachable: {exec: [ping, -c1, 198.51.100.1], every: 500ms, timeout: 2s}";
        branch.configure(&NEEDS_GOOD.replace("1s}", &format!("1s, {probe}}}")));
        branch.vsup("reload").succeeded();
        begin(&branch, "--auto /run/lab/etc", "false").succeeded();
        controller.end(nix::sys::signal::SIGTERM);
        write("etc/app", "good too");
        let screen = branch.vsup("change status --wait 39s").succeeded();
        assert!(screen.contains("the controller is down"), "{screen}");
    });
}

#[test]
fn the_deadline_outlives_vsup_and_an_undo_command_that_ends_it_runs_only_twice() {
    lab(|| {
        write("etc/app", "good");
        let mut branch = Branch::started(NEEDS_GOOD);
        begin(
            &branch,
            "--within 2s /run/lab/etc",
            "cd /run/lab; echo $$ >pid; echo ran >>runs; exec sleep 600",
        )
        .succeeded();
        write("etc/app", "good, and new");
        branch.end(SIGKILL);
        for runs in 1..=2 {
            branch.start();
            until("the command", || read("runs").lines().count() == runs);
            branch.end(SIGKILL);
            let command = read("pid").trim().parse().unwrap();
            kill(command);
            until("its end", || !is_alive(command));
        }
        branch.start();
        assert!(until_change(&branch, "undone")["problem"].to_string().contains("cut off twice"));
        assert_eq!([read("etc/app"), read("runs")], ["good", "ran\nran\n"]);
    });
}

#[test]
fn an_undo_command_that_outlives_vsup_is_awaited_and_not_repeated() {
    lab(|| {
        let mut branch = Branch::started(Branch::APP);
        let undo = "cd /run/lab; echo ran >>runs; until test -e go; do sleep 0.1; done";
        begin(&branch, "--within 1s", undo).succeeded();
        until("its record", || path("branch/run/undo.b").exists());
        assert_has_sample("undo.1", read("branch/run/undo"));
        branch.end(SIGKILL);
        branch.start();
        branch.vsup("upgrade").succeeded();
        assert_eq!(branch.status().0["change"]["state"], "undoing");
        write("go", "");
        assert_eq!(
            (&until_change(&branch, "undone")["problem"], &*read("runs")),
            (&Value::Null, "ran\n")
        );
    });
}

#[test]
fn a_change_that_moves_state_dir_is_still_undone_after_a_restart() {
    lab(|| {
        let mut branch = Branch::started(Branch::APP);
        let config = read("branch/vsup.yaml");
        branch.vsup("change begin /run/lab/branch/vsup.yaml").succeeded();
        write("branch/vsup.yaml", config.replace("/state", "/elsewhere"));
        branch.end(SIGKILL);
        branch.start();
        branch.vsup("change undo").succeeded();
        assert_eq!(read("branch/vsup.yaml"), config);
    });
}

#[test]
fn rejected_files_give_way_where_the_old_ones_need_the_room() {
    lab(|| {
        sh("mkdir -p /run/lab/branch/run; cd /run/lab/branch; mkdir etc state disk
            mount -t tmpfs -o size=8m none disk; mkdir disk/etc disk/state
            mount --bind disk/etc etc; mount --bind disk/state state; head -c 800K /dev/zero >etc/a");
        let branch = Branch::started(Branch::APP);
        branch.vsup("change begin /run/lab/branch/etc/a").succeeded();
        sh("cd /run/lab/branch; head -c 500K /dev/zero >etc/a
            ! cat /dev/zero >disk/filler; truncate -s -1000K disk/filler");
        let said = branch.vsup("change undo").out;
        assert!(said.contains("1 of the rejected files could not be kept"), "{said}");
        assert_eq!(read("branch/etc/a").len(), 800 << 10);
    });
}

#[test]
fn begin_refuses_on_a_full_disk_and_an_undo_works_on_one() {
    lab(|| {
        let disk = Disk::at("branch");
        let branch = Branch::started(Branch::APP);
        write("branch/etc/app", "old");
        disk.fill();
        let refused = branch.vsup("change begin /run/lab/branch/etc");
        // A full disk may or may not have a block left for the change's directory.
        let is_told =
            ["too little room", "No space left"].iter().any(|why| refused.err.contains(why));
        assert!(refused.code == 1 && is_told, "{refused:?}");
        disk.make_room();
        branch.vsup("change begin /run/lab/branch/etc").succeeded();
        write("branch/etc/app", "new");
        disk.fill();
        branch.vsup("change undo");
        assert_eq!(read("branch/etc/app"), "old");
    });
}

#[test]
fn an_undo_removes_nothing_from_a_disk_that_was_mounted_since() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        sh("mkdir -p /run/lab/etc/old; echo old | tee /run/lab/etc/old/file >/run/lab/etc/z");
        branch.vsup("change begin /run/lab/etc").succeeded();
        sh("cd /run/lab/etc; mkdir added; echo new >z
            for it in old added; do mount -t tmpfs none $it; echo data >$it/data; done");
        let undone = branch.vsup("change undo");
        assert!(undone.code == 1 && undone.out.contains("1 could not be put back"), "{undone:?}");
        assert_eq!(
            [read("etc/old/data"), read("etc/added/data"), read("etc/z")],
            ["data\n", "data\n", "old\n"]
        );
        assert_eq!(read("branch/state/rejected/1/old/run/lab/etc/old/file"), "old\n");
    });
}

/// `VSUP_POWER_CUTS` sets the number of power cuts for each of the three commands.
#[test]
fn power_cuts_leave_all_old_files_or_all_new() {
    lab(|| {
        let seed = setting("VSUP_SEED").unwrap_or_else(|| fastrand::u64(..));
        let mut rng = fastrand::Rng::with_seed(seed);
        println!("VSUP_SEED={seed}");
        let disks = [Disk::at("branch"), Disk::at("etc")];
        let edit = |version: u64| {
            sh(&format!(
                "cd /run/lab/etc; rm -rf app/only-*; mkdir -p app/only-{version}
                 for it in $(seq 20); do echo {version} >app/$it; done; ln -sfn {version} app/link"
            ))
        };
        let version = || -> u64 {
            let seen =
                sh("cd /run/lab/etc/app; cat [0-9]*; readlink link; ls -A | grep -v '^[0-9l]'");
            let number = seen.lines().next().unwrap();
            assert_eq!(seen, format!("{}only-{number}\n", format!("{number}\n").repeat(21)));
            number.parse().unwrap()
        };
        let mut branch = Branch::new("services: {}");
        edit(0);
        disks.iter().for_each(Disk::sync);
        branch.start();
        // Each of the lab's boots adds the machine's whole uptime to the clock.
        let commands = ["begin --within 366d /run/lab/etc/app", "confirm", "undo"];
        // How long each command takes on this machine, so that the cuts fall while it runs.
        let mut spans = [None::<Duration>; 3];
        let mut cut_short = [0; 3];
        for round in 0..3 * (1 + setting("VSUP_POWER_CUTS").unwrap_or(6)) {
            let old = version();
            let new = round + 1;
            let at = round as usize % 3;
            if at > 0 {
                branch.vsup(&format!("change {}", commands[0])).succeeded();
                edit(new);
            }
            let is_answered = AtomicBool::new(false);
            let began = std::time::Instant::now();
            std::thread::scope(|scope| {
                let command = scope.spawn(|| {
                    let ran = branch.vsup(&format!("change {}", commands[at]));
                    is_answered.store(ran.code == 0, Ordering::SeqCst);
                });
                match spans[at] {
                    Some(span) => std::thread::sleep(span.mul_f64(rng.f64())),
                    None => spans[at] = command.join().ok().map(|()| began.elapsed()),
                }
                kill(branch.pid());
                Disk::cut_power(&disks.each_ref());
            });
            branch.end(SIGKILL);
            disks.iter().for_each(Disk::power_on);
            new_boot_id();
            branch.start();

            let is_answered = is_answered.into_inner();
            cut_short[at] += u64::from(!is_answered);
            let change = branch
                .until("the undo", |status| status.0["change"]["state"] != "undoing")
                .0["change"]
                .clone();
            assert!(!is_answered || (change["state"] == "open") == (at == 0), "{change}");
            if change["state"] == "open" {
                branch.vsup("change undo").succeeded();
            }
            let is_kept = at == 1 && change["state"] != "open";
            assert_eq!(version(), if is_kept { new } else { old }, "{}: {change}", commands[at]);
        }
        println!("cut short: {cut_short:?} of {commands:?}");
    });
}
