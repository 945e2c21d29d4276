//! Disks that are full or read-only, with the state, the logs and `run_dir` all on them.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;
use vsup_controller::config::ControllerConfig;
use vsup_rescue::alarm::log_line;

use crate::intake::{event, post};
use crate::rig::*;

const FULL: &str = "No space left";
const READ_ONLY: &str = "Read-only file system";

enum When {
    BeforeTheFirstStart,
    BeforeARestart,
    WhileRunning,
}

fn rescue_works(break_disk: fn(&Disk), when: When, warning: &str) {
    let (responder, sink) = staging();
    let before = network_state();
    let disk = Disk::at("branch");
    let mut branch = Branch::new(Branch::APP);
    branch.import(SNAPSHOT);
    if !matches!(when, When::BeforeTheFirstStart) {
        branch.start();
        branch.running("app");
    }
    if matches!(when, When::BeforeARestart) {
        branch.end(SIGKILL);
    }
    break_disk(&disk);
    if !matches!(when, When::WhileRunning) {
        branch.start();
    }
    branch.vsup("run").refused(1, "already running");

    branch.crash("app", 4);
    sink.got(MAINTENANCE, "raised");
    responder.host.connect_to_branch(branch.tunnel_up());
    branch.until("the warning", |status| status.warns(warning));
    branch.running("app");
    assert_eq!(pids_of("sleep").len(), 1);

    branch.leave_maintenance();
    sink.got(MAINTENANCE, "cleared");
    assert!(branch.end(SIGTERM).success());
    assert_eq!(network_state(), before);
}

#[test]
fn rescue_works_when_the_disk_fills_up() {
    lab(|| rescue_works(Disk::fill, When::WhileRunning, FULL));
}

#[test]
fn rescue_works_when_the_disk_turns_read_only() {
    lab(|| rescue_works(Disk::turn_read_only, When::WhileRunning, READ_ONLY));
}

#[test]
fn rescue_works_after_a_start_on_a_full_disk() {
    lab(|| rescue_works(Disk::fill, When::BeforeTheFirstStart, FULL));
}

#[test]
fn rescue_works_after_a_restart_on_a_read_only_disk() {
    lab(|| rescue_works(Disk::turn_read_only, When::BeforeARestart, READ_ONLY));
}

#[test]
fn what_a_read_only_run_dir_still_holds_does_not_undo_a_later_order() {
    lab(|| {
        let run_dir = Disk::at("branch/run");
        let mut branch = Branch::started(Branch::APP);
        branch.running("app");
        until("the state of this boot", || path("branch/run/state").exists());
        run_dir.turn_read_only();
        branch.vsup("maintenance enter").succeeded();
        branch.end(SIGKILL);
        run_dir.turn_writable();
        branch.start();
        assert!(branch.status().in_maintenance());
    });
}

#[test]
fn a_controller_with_a_full_disk_takes_the_tunnel_and_logs_the_alarm_once_there_is_room() {
    lab(|| {
        let disk = Disk::at("main");
        let (controller, _switch) = Controller::main("");
        let branch = Branch::with_snapshot(Branch::APP, &controller.enroll("A"));
        branch.vsup("drill").succeeded();
        disk.fill();
        controller.vsup("enroll B --chassis-id SN-B").refused(1, "disk is full");
        branch.crash("app", 4);
        controller.until_listed("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
        controller.host.connect_to_branch(branch.tunnel_up());
        until("the warning", || read("main.out").contains("alarms are not being acknowledged"));
        assert_eq!(branch.status().undelivered(), 1);

        disk.make_room();
        branch.until("delivery", |status| status.undelivered() == 0);
        assert_eq!(controller.alarm_log().len(), 1);
    });
}

#[test]
fn a_line_that_a_full_disk_cut_short_is_finished_and_not_repeated() {
    lab(|| {
        let disk = Disk::at("main/log");
        // The branch's own alarm fits into the log's only block, and the next one does not.
        write("main/log/alarms", "-".repeat(3500) + "\n");
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        branch.until("delivery", |status| status.undelivered() == 0);
        disk.fill();
        let mut raise = event("A", "10.255.64.1", 1, "raised");
        raise["text"] = json!("words ".repeat(30));
        assert_eq!(post(&Host::BRANCH, "", &raise), 503);
        assert_eq!(read("main/log/alarms").len(), 4096);

        disk.make_room();
        assert_eq!(post(&Host::BRANCH, "", &raise), 200);
        let log = controller.alarm_log();
        assert!(log.len() == 3 && log[2].ends_with('"'), "{:#?}", &log[1..]);
    });
}

#[test]
fn a_line_that_a_killed_controller_never_synced_is_synced_by_the_next() {
    lab(|| {
        let disk = Disk::at("main/log");
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        branch.until("delivery", |status| status.undelivered() == 0);
        let raise = event("A", "10.255.64.1", 1, "raised");
        disk.turn_read_only();
        assert_eq!(post(&Host::BRANCH, "", &raise), 503);
        controller.end(SIGKILL);
        disk.turn_writable();

        // Append the pending line with no sync, as if the controller had been killed between its
        // write and its sync.
        let store = rusqlite::Connection::open(path("main/state/store.sqlite")).unwrap();
        let unlogged = "SELECT json_array(json(event), queued_at) FROM deliveries";
        let unlogged: String = store.query_row(unlogged, [], |row| row.get(0)).unwrap();
        let (event, time) = serde_json::from_str(&unlogged).unwrap();
        let config = ControllerConfig::load(&path("main/controller.yaml")).unwrap();
        let line = write("line", log_line::of(&event, &config.tenant, time) + "\n");
        sh(&format!("cat {} >>{DIR}/main/log/alarms", line.display()));
        controller.start();
        until("an acknowledgement", || post(&Host::BRANCH, "", &raise) == 200);
        Disk::cut_power(&[&disk]);
        controller.end(SIGKILL);
        disk.power_on();
        assert_eq!(controller.alarm_log().concat().matches("eventId=event-1,").count(), 1);
    });
}

#[test]
fn a_frozen_disk_refuses_an_upgrade_and_holds_up_no_restart() {
    lab(|| {
        let (responder, sink) = staging();
        let disk = Disk::at("branch/state");
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.crash("app", 1);
        until("the state", || path("branch/state/state.b").exists());
        write("branch/state/state.b", "a copy that the next start would heal");
        let _frozen = disk.freeze();
        branch.vsup("upgrade").refused(1, "a disk does not answer");
        branch.crash("app", 1);
        let pid = branch.running("app");
        branch.kill_and_start();
        assert_eq!(branch.running("app"), pid);
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");
        responder.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn events_and_output_are_shown_on_a_full_disk_and_reach_it_once_there_is_room() {
    lab(|| {
        let disk = Disk::at("branch");
        let mut branch = Branch::new("services: {app: {command: echo words; exec sleep 600}}");
        disk.fill();
        branch.start();
        let count = |command: &str, text: &str| branch.vsup(command).out.matches(text).count();
        let _follower = Process::start("follower", &mut branch.command("events -f"));
        for failures in 1..=2 {
            branch.crash("app", 1);
            until("the failure", || count("events", "signal 9") == failures);
            until("the follower", || read("follower.out").matches("signal 9").count() == failures);
            if failures == 1 {
                assert_eq!(read("branch/log/events.jsonl"), "");
                disk.make_room();
            }
        }
        assert_eq!(read("branch/log/events.jsonl").matches("\"failure\"").count(), 2);
    });
}

#[test]
fn a_crash_loop_is_kept_off_the_disk_and_still_shown() {
    lab(|| {
        let config = "restart: {delay: 2s, max_delay: 2s}\nservices: {app: {command: echo run $$; exit 1, critical: false}}";
        let mut branch = Branch::started(config);
        let staged = || read("branch/run/logs/services/app.log").lines().count();
        until_ok("the loop", TIMEOUT * 3, || (staged() > 0).then_some(()).ok_or("none staged"));
        let on_disk = || {
            ["services/app.log", "events.jsonl", "vsup.log"]
                .map(|file| read(&format!("branch/log/{file}")))
        };
        let before = on_disk();
        until("more of it", || staged() > 2);
        assert_eq!(on_disk(), before);
        let shown = branch.vsup("logs app").succeeded();
        assert!(
            shown.starts_with(&before[0]) && shown.lines().count() > before[0].lines().count() + 2
        );
        branch.end(SIGTERM);
        assert!(on_disk()[0].starts_with(&shown) && staged() == 0);
    });
}

#[test]
fn a_controller_whose_store_is_read_only_still_says_that_a_branch_is_silent() {
    let cases = || ["the branch ends later", "nothing waits to be stored"].map(String::from).into();
    labs(cases, |case| {
        let disk = Disk::at("main/state");
        let consumer = "alarms: [{webhook: 'http://127.0.0.1:8080/'}]\n";
        let (controller, _switch) = Controller::main(&[consumer, Controller::CHECK_IN].concat());
        let sink = Sink::start(&controller.host, "127.0.0.1:8080");
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        let is_idle = case == "nothing waits to be stored";
        if is_idle {
            branch.end(SIGTERM);
            controller.until_listed("A", |listed| listed["connected"] == false);
        }
        disk.lock("store.sqlite store.sqlite-wal", true);
        controller.until_alone();
        if !is_idle {
            branch.end(SIGKILL);
        }
        sink.got("branch-silent", "raised");

        disk.lock("store.sqlite store.sqlite-wal", false);
        controller.until_in_step();
        branch.start();
        sink.got("branch-silent", "cleared");
    });
}
