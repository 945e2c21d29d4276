//! Captured output.

use crate::rig::*;

#[test]
fn logs_follow_across_rotation_and_stay_within_their_cap() {
    lab(|| {
        let branch = Branch::started(
            "services:
  app:
    user: nobody
    command: printf 'ready\\033[2J\\n' >/dev/stderr; for n in 1 2 3 4 5 6; do until test -e /run/lab/go$n; do sleep 0.05; done; seq -f %0999g ${n}001 ${n}900; done; sleep 600
",
        );
        let _follower = Process::start("follower", &mut branch.command("logs app -f"));
        until("the first line", || read("follower.out").contains("ready\\u{1b}[2J\n"));
        for batch in 1..=6 {
            write(&format!("go{batch}"), "");
            until("the batch", || read("follower.out").ends_with(&format!("{batch}900\n")));
        }
        let followed = read("follower.out");
        let numbers =
            followed.lines().skip(1).map(|line| line[line.len() - 4..].parse::<u32>().unwrap());
        assert!(numbers.eq((1..=6).flat_map(|batch| batch * 1000 + 1..=batch * 1000 + 900)));
        write("follower.out", "");

        let sizes = sh("stat -c %s /run/lab/branch/log/services/*");
        let sizes: Vec<u64> = sizes.lines().map(|size| size.parse().unwrap()).collect();
        assert!(sizes.len() == 4 && sizes.iter().all(|size| *size <= 1 << 20), "{sizes:?}");
        assert_eq!(branch.json("logs -n 1")[0]["service"], "app");
        assert_eq!(branch.status().service("app")["dropped_lines"], 0);
        branch.vsup("logs nosuch").refused(1, "no service `nosuch`");
    });
}

#[test]
fn a_flood_on_a_stuck_disk_blocks_nobody_and_every_dropped_line_is_counted() {
    lab(|| {
        // Opening a FIFO that nobody reads blocks, as a dying disk does.
        sh("mkdir -p /run/lab/branch/log/services; mkfifo /run/lab/branch/log/services/flood.log");
        let chatter = "while :; do seq 20000; echo >>/run/lab/rounds; sleep 0.05; done";
        let branch = Branch::started(&format!(
            "{}  flood: {{command: [seq, '2000000'], type: oneshot}}\n  other: {{command: '{chatter}'}}\n",
            Branch::APP
        ));
        branch.until("the flood to get through", |status| status.state("flood") == "done");
        let rounds = read("rounds").len();
        until("the other service to go on", || read("rounds").len() > rounds + 3);
        branch.crash("app", 1);
        branch.running("app");

        let _disk = Process::start(
            "disk",
            std::process::Command::new("sh").args([
                "-c",
                "exec 3<>/run/lab/branch/log/services/flood.log; cat <&3 >/run/lab/written",
            ]),
        );
        until_ok("each line to be written or counted", TIMEOUT, || {
            let dropped = branch.status().service("flood")["dropped_lines"].as_u64().unwrap();
            let rotated = "find /run/lab/branch/log -name 'flood.log*' -type f -exec cat {} +";
            let written = (read("written") + &sh(rotated)).lines().count() as u64;
            (dropped > 0 && dropped + written == 2_000_000).then_some(()).ok_or((dropped, written))
        });
        assert!(branch.vsup("status").out.contains("log lines dropped"));
    });
}
