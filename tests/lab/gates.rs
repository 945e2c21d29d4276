//! `vsup controller gate`, alone and in the shipped playbook.

use nix::sys::signal::SIGKILL;

use crate::rig::*;

/// Check-ins are so far apart that only the gate's own call can bring one.
const CONFIG: &str = "heartbeat: 1s\ncheck_in: 1h\nlogin: {operators: true}\n";

/// Starts B1 and so on in the ring 1. Each one's service crashes while its file `bad` exists.
fn ring(count: usize) -> (Controller, Vec<Branch>, Switch) {
    let (controller, switch) = Controller::main(CONFIG);
    let start = |(name, number): (&'static str, u8)| {
        let config = format!(
            "restart: {{delay: 20ms, max_delay: 200ms}}
services:\n  app: {{command: 'while ! test -e /run/lab/bad-{name}; do sleep 0.2; done; exit 1'}}"
        );
        let mut branch = Branch::on(switch.host(name, number), &config);
        branch.import(
            &controller
                .vsup(&format!("enroll {name} --chassis-id SN-{name} --label ring=1"))
                .succeeded(),
        );
        branch.start();
        branch
    };
    let branches = Vec::from_iter(["B1", "B2", "B3"].into_iter().zip(101..).take(count).map(start));
    until("every proof", || controller.branches().iter().all(|listed| listed["rescuable"] == true));
    (controller, branches, switch)
}

#[test]
fn silence_a_lost_rescue_and_an_empty_group_do_not_pass() {
    lab(|| {
        let (controller, mut branches, _switch) = ring(2);
        controller.vsup("gate --label ring=9").refused(1, "an empty group does not pass");
        controller.vsup("gate --label ring=").refused(64, "has no value");
        let viewer = Caller::new(&controller, "watcher --role viewer");
        viewer.vsup("gate B1 --wait 0s").refused(1, "only an operator can call");
        controller.vsup("gate B1 B9").refused(1, "B9 is not enrolled");
        assert_eq!(
            controller.vsup("gate --label ring=1 --wait 30s").succeeded(),
            "Passed: 2 of 2 branches\n"
        );

        branches[1].end(SIGKILL);
        let failed = controller.vsup("gate --label ring=1 --wait 3s");
        assert!(failed.code == 1 && failed.out.contains("B2: "), "{failed:?}");
        assert!(
            controller
                .vsup("gate --label ring=1 --allow 1 --wait 30s")
                .succeeded()
                .contains("Passed: 1 of 2")
        );
        controller
            .vsup("gate B2 --allow 1 --wait 1s")
            .refused(1, "1 of 1 branches have not passed");

        controller.reload_with(&format!("{}{}", Controller::MAIN, CONFIG.replace("true", "false")));
        controller.until_listed("B1", |listed| listed["rescuable"] != true);
        until_ok("the lost rescue", TIMEOUT, || {
            let failed = controller.vsup("gate B1 --wait 4s");
            assert_eq!(failed.code, 1, "{failed:?}");
            failed.out.contains("B1: it is not rescuable").then_some(()).ok_or(failed)
        });
    });
}

#[test]
fn the_shipped_playbook_stops_at_the_ring_that_an_update_breaks() {
    lab(|| {
        let (controller, _branches, _switch) = ring(3);
        write("rollout.yml", shipped("config/rollout.yml"));
        write("inventory", "#!/bin/sh\nexec vsup controller inventory \"$@\"\n");
        let update = "touch /run/lab/updated-{{ inventory_hostname }}; test {{ inventory_hostname }} = B1 || touch /run/lab/bad-{{ inventory_hostname }}";
        write(
            "vars.json",
            serde_json::json!({"update": update, "soak_seconds": 1, "gate_wait": "12s"})
                .to_string(),
        );
        let mut playbook = controller.host.command("sh");
        playbook.args(["-c", "cd /run/lab; chmod +x inventory; export HOME=/run/lab LC_ALL=C.UTF-8 ANSIBLE_SSH_ARGS='-F none'
             export VSUP_CONFIG=/run/lab/main/controller.yaml
             ansible-playbook -i inventory rollout.yml -e @vars.json </dev/null 2>&1 | cat; echo ended"]);
        let _playbook = Process::start("playbook", &mut playbook);
        let said = until_ok("the playbook to end", 3 * TIMEOUT, || {
            let said = read("playbook.out");
            if said.ends_with("ended\n") { Ok(said) } else { Err(said) }
        });
        assert!(said.contains("B2: branch-in-maintenance-mode"), "{said}");
        assert_eq!(
            ["B1", "B2", "B3"].map(|name| path(&format!("updated-{name}")).exists()),
            [true, true, false]
        );
    });
}
