//! The credential of a box's initramfs: what it can do, and when it ends.

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::rig::*;

/// Starts B1 with `vsup boot enable` in force, and returns a snapshot that has its boot key.
fn boot_snapshot(controller: &Controller, branch: &mut Branch) -> String {
    let own = controller.enroll("B1");
    branch.import(&own);
    write("branch/.vsup.yaml.boot", "");
    branch.start();
    until("the boot key", || !read("branch/state/boot-keys.a").is_empty());
    let stored = read("branch/state/boot-keys.a");
    assert_has_sample("boot-keys.1", &stored);
    let stored: Value = stored.lines().nth(1).unwrap().parse().unwrap();
    let given = &stored["192.0.2.1"];
    let credential = &given["credential"];
    let mut snapshot: Value = serde_yaml::from_str(&own).unwrap();
    snapshot["auth"] = match credential["psk"].as_str() {
        Some(psk) => {
            json!({"id": given["id"], "psk": String::from_utf8(hex::decode(psk).unwrap()).unwrap()})
        }
        None => {
            let issued = &credential["certificate"];
            json!({"id": given["id"], "cert": issued["cert"], "key": issued["key"], "ca": issued["authorities"][0]})
        }
    };
    assert!(
        !own.contains(
            snapshot["auth"]["psk"].as_str().or(snapshot["auth"]["key"].as_str()).unwrap()
        )
    );
    serde_yaml::to_string(&snapshot).unwrap()
}

#[test]
fn it_raises_the_alarm_and_gives_a_shell_and_outlives_a_rotation_but_not_the_box() {
    let cases = || {
        ["psk revoke B1", "certificate replace B1 --chassis-id SN-NEW", "psk disable"]
            .map(String::from)
            .into()
    };
    labs(cases, |case| {
        let (auth, ending) = case.split_once(' ').unwrap();
        let (controller, switch) = Controller::main(&format!(
            "{}auth: {auth}\nlogin: {{operators: true}}\n",
            Controller::CHECK_IN
        ));
        let mut branch = Branch::new(Branch::APP);
        let snapshot = boot_snapshot(&controller, &mut branch);
        controller.vsup("rotate B1").succeeded();
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        branch.end(SIGTERM);
        controller.vsup("rotate B1").succeeded();

        // Whoever has the initramfs may run any program with its key, such as a whole vsup.
        let mut holder = Branch::on(switch.host("holder", 101), Branch::APP);
        holder.import(&snapshot);
        holder.start();
        holder.until("its check-in to be refused", |status| {
            status.0["last_drill"].to_string().contains("403")
        });
        assert!(holder.vsup("drill").out.contains("403"));
        assert!(holder.vsup("snapshot show").succeeded().contains("+boot@"));

        holder.end(SIGTERM);
        sh("rm -r /run/lab/holder");
        holder.configure(Branch::APP);
        holder.import(&snapshot.replace("check_in: 2s\n", ""));
        holder.start();
        holder.vsup("maintenance enter").succeeded();
        controller.until_listed("B1", |listed| listed["alarms"][0] == MAINTENANCE);
        assert_eq!(controller.vsup("ssh B1 -F none -o BatchMode=yes id -u").succeeded(), "0\n");
        holder.vsup("maintenance leave").succeeded();
        holder.until("its clear to be refused", |status| {
            status.0["alarms"]["queues"].to_string().contains("403")
        });
        assert_eq!(controller.branches()[0]["alarms"][0], MAINTENANCE);

        if ending == "disable" {
            holder.end(SIGTERM);
            sh("rm /run/lab/branch/.vsup.yaml.boot");
            branch.start();
            until("the key to end", || controller.vsup("audit B1").out.contains("key has ended"));
            holder.start();
        } else {
            controller.vsup(ending).succeeded();
        }
        holder.blocked_by("authenticat");
    });
}
