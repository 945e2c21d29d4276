//! A shell from a machine that reaches only the controller's HTTPS port, and has no key.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::rig::*;
use crate::several_controllers::HUB;

const OPERATORS: &str = "login: {operators: true}\n";

/// A host that can reach nothing but TCP ports 8443 and 9443, which are the console and the provider.
fn laptop_host(switch: &Switch) -> Host {
    let host = switch.host("laptop", 60);
    host.sh("nft 'add table ip hotel; add chain ip hotel out { type filter hook output priority 0; policy drop; }
                  add rule ip hotel out oif lo accept; add rule ip hotel out tcp dport {8443, 9443} accept'");
    host
}

#[test]
fn ssh_scp_sftp_forwarding_and_ansible_work_over_the_https_port() {
    lab(|| {
        let (controller, switch) = Controller::main(&format!(
            "{}login: {{operators: true, record: true}}\n",
            noc_config()
        ));
        let _provider = Provider::start(&switch.host("server", 50));
        let branch = controller.called_by("Site-1", Host::BRANCH);
        let laptop = Laptop::signed_in(laptop_host(&switch), "ann+noc");
        let alarm_line = controller.until_listed("Site-1", |_| true)["ssh"].clone();
        let command =
            format!("{} -F none -o BatchMode=yes 'ip -br link'", alarm_line.as_str().unwrap());
        assert!(laptop.sh(&command).contains("wan0"));
        assert_eq!(finish(&mut laptop.ssh("Site-1", "exit 7")).code, 7);

        let copied = laptop.sh(
            "vsup controller ssh-config >config; head -c 3000000 /dev/urandom >sent
             scp -qF config sent Site-1.vsup:/run/lab/by-scp; scp -qOF config sent Site-1.vsup:/run/lab/by-old-scp
             echo 'get /run/lab/by-scp back' | sftp -qF config -b- Site-1.vsup >/dev/null
             cmp sent back; cmp sent /run/lab/by-old-scp; ssh -F config Site-1.vsup id -u",
        );
        assert_eq!(copied, "0\n");

        let _local_page = Sink::start(&Host::BRANCH, "127.0.0.1:80");
        let _forward = Process::start(
            "forward",
            &mut laptop.command("ssh Site-1 -F none -NL 8080:127.0.0.1:80"),
        );
        until("the forwarded port", || laptop.host.sh("ss -Hltn").contains(":8080 "));
        assert!(laptop.sh("curl -si --noproxy '*' 127.0.0.1:8080").contains(" Lab"));

        let said = laptop.sh(
            "printf '#!/bin/sh\\nexec vsup controller inventory \"$@\"\\n' >inventory; chmod +x inventory
             export LC_ALL=C.UTF-8 ANSIBLE_REMOTE_TMP=/run/lab/remote
             export ANSIBLE_SSH_ARGS='-F none' ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3
             ansible -i inventory -m ping connected </dev/null 2>&1 | cat",
        );
        assert!(said.contains("Site-1 | SUCCESS"), "{said}");

        // The right is for one connection. Without it, the same server lets nobody in.
        let direct = format!(
            "ssh -F none -p8422 -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@{} true",
            branch.tunnel_up()
        );
        let refused = finish(controller.host.command("sh").args(["-c", &direct]));
        assert_eq!(refused.code, 255, "{refused:?}");
        laptop.sh("sed -i 's|KnownHostsCommand .*|KnownHostsCommand /bin/true|' config");
        finish(laptop.program("ssh").args(["-F", "config", "Site-1.vsup", "true"]))
            .refused(255, "Host key verification failed");
    });
}

#[test]
fn a_login_goes_through_another_member_and_through_a_hub() {
    lab(|| {
        let fleet = Fleet::start(2, &(noc_config() + OPERATORS));
        let [one, two] = &fleet.controllers[..] else { unreachable!() };
        // No tunnel can come to the member that the laptop calls.
        one.host
            .sh("nft 'add table ip ike; add chain ip ike in { type filter hook input priority 0; }
                          add rule ip ike in udp dport {500, 4500} drop'");
        write("hub.yaml", two.vsup("enroll HUB1 --chassis-id H --hub").succeeded());
        let hub = Controller::started(
            fleet.switch.host("hub", 3),
            &format!("{HUB}login: {{operators: true, record: true}}\n"),
        );
        let _direct = two.called_by("DIRECT", Host::BRANCH);
        let _spoke = hub.called_by("SPOKE", fleet.switch.host("spoke", 101));
        let laptop = Laptop::with_token(laptop_host(&fleet.switch), one, "ann");
        for (name, address) in [("DIRECT", "192.0.2.100"), ("SPOKE", "192.0.2.101")] {
            one.until_listed(name, |listed| {
                listed["connected"] == true && listed["login"].is_object()
            });
            let addresses = finish(&mut laptop.ssh(name, "ip -br address")).succeeded();
            assert!(addresses.contains(address), "{addresses}");
            let history = two.history_with(name, "logged out");
            assert!(history.contains("token ann") && history.contains("192.0.2.60"), "{history}");
        }
        assert_eq!(fleet.holder_of("DIRECT"), 1);
        hub.history_with("SPOKE", "logged out");
        let raised = fleet.sink.got_one("the alarm", |event| event["branch"] == "DIRECT").json();
        assert_eq!(raised["ssh"], "vsup controller ssh DIRECT");
    });
}

#[test]
fn a_healthy_box_is_summoned_first() {
    lab(|| {
        let (controller, switch) =
            Controller::main(&format!("{}{OPERATORS}check_in: 8s\n", noc_config()));
        let branch = controller.checked_in_by("B1", Host::BRANCH);
        let laptop = Laptop::with_token(laptop_host(&switch), &controller, "ann");
        controller.hear("B1", 1);
        controller.until_listed("B1", |listed| listed["connected"] == false);
        let Ran { code, out, err } = finish(&mut laptop.ssh("B1", "id -u"));
        assert_eq!((code, &*out), (0, "0\n"), "{err}");
        assert!(err.contains("so it is summoned") && err.contains("within "), "{err}");
        assert!(!branch.status().in_maintenance());
    });
}

#[test]
fn the_end_of_a_token_a_session_a_role_or_a_scope_ends_its_logins() {
    lab(|| {
        let config = noc_config() + OPERATORS;
        let (controller, switch) = Controller::main(&config);
        let _provider = Provider::start(&switch.host("server", 50));
        let _branch = controller.called_by("B1", Host::BRANCH);
        controller.vsup("enroll B1 --label customer=bank").succeeded();
        let host = laptop_host(&switch);
        let laptops = [
            Laptop::with_token(host, &controller, "robot"),
            Laptop::signed_in(host, "ann+noc"),
            Laptop::signed_in(host, "bob+bank"),
            Laptop::signed_in(host, "cat+noc"),
        ];
        let without_role =
            Controller::MAIN.to_owned() + &config.replace("group: noc", "group: night");
        let endings: [&dyn Fn(); 4] = [
            &|| drop(controller.vsup("token revoke robot").succeeded()),
            &|| drop(laptops[1].vsup("signout").succeeded()),
            &|| drop(controller.vsup("enroll B1 --label customer=shop").succeeded()),
            &|| controller.reload_with(&without_role),
        ];
        let mut logins = laptops.each_ref().map(|laptop| Login::of(&mut laptop.ssh("B1", "cat")));
        for (index, end) in endings.iter().enumerate() {
            end();
            logins[index].until_ended();
            logins[index + 1..].iter_mut().for_each(Login::assert_alive);
            assert_ne!(finish(&mut laptops[index].ssh("B1", "true")).code, 0);
        }
        until("every login to have its end", || {
            let sessions = crate::audited_logins::sessions(&controller);
            sessions.len() == 4 && sessions.iter().all(|session| session["ended_at"] != json!(null))
        });
    });
}

#[test]
fn a_box_that_does_not_take_operators_still_wants_a_listed_key() {
    lab(|| {
        let (controller, switch) = Controller::main(&(noc_config() + &operator_login()));
        let _branch = controller.called_by("B1", Host::BRANCH);
        let laptop = Laptop::with_token(laptop_host(&switch), &controller, "ann");
        finish(&mut laptop.ssh("B1", "true")).refused(255, "Permission denied");
        assert_eq!(laptop.vsup(&format!("ssh B1 {OPERATOR} id -u")).succeeded(), "0\n");
    });
}

#[test]
fn a_hub_checks_the_scope_against_its_own_labels_and_stays_unnamed() {
    lab(|| {
        let (main, switch) = Controller::main(OPERATORS);
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id H --hub").succeeded());
        let hub = Controller::started(switch.host("hub", 3), &format!("{HUB}{OPERATORS}"));
        hub.vsup("enroll SPOKE --chassis-id SN-SPOKE --label customer=bank").succeeded();
        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |listed| listed["login"].is_object());
        let bank = Caller::new(&main, "bank --role operator --label customer=bank");
        assert_eq!(bank.vsup("ssh SPOKE -F none id -u").succeeded(), "0\n");
        for path in ["branches", "branches/SPOKE/history", "audit"] {
            let shown = bank.get(path).done().to_string();
            assert!(shown.contains("SPOKE") || path.ends_with("history"), "{shown}");
            assert!(!shown.contains("HUB1"), "{shown}");
        }
        hub.vsup("enroll SPOKE --label customer=shop").succeeded();
        bank.vsup("ssh SPOKE -F none id -u").refused(255, "no longer in your scope");
        assert_eq!(main.vsup("ssh SPOKE -F none id -u").succeeded(), "0\n");
    });
}

#[test]
fn a_login_that_loses_its_box_or_its_controller_ends_and_is_audited() {
    lab(|| {
        let config = noc_config() + OPERATORS;
        let (controller, switch) = Controller::main(&config);
        let mut branch = controller.called_by("Büro/2", Host::BRANCH);
        let laptop = Laptop::with_token(laptop_host(&switch), &controller, "ann");
        let host = laptop.sh("vsup controller ssh-config >config; vsup controller inventory | grep -om1 'Bro2+[0-9a-f]*'");
        let host = format!("{}.vsup", host.trim());
        let open = || Login::of(laptop.program("ssh").args(["-F", "config", &host, "cat"]));
        let until_ended = |mut login: Login, count: usize| {
            login.until_ended();
            until("its audit", || {
                controller.vsup("audit").out.matches("logged out").count() == count
            });
        };

        let login = open();
        controller.reload_with(&format!("{}{config}", Controller::MAIN));
        until_ended(login, 1);
        until("the API", || laptop.vsup("whoami").code == 0);

        let login = open();
        branch.end(SIGTERM);
        branch.start();
        branch.tunnel_up();
        until_ended(login, 2);

        let login = open();
        controller.vsup("replace Büro/2 --chassis-id NEW").succeeded();
        until_ended(login, 3);
    });
}

#[test]
fn a_mistake_in_the_config_blocks_no_rescue_and_operators_can_be_turned_off() {
    lab(|| {
        let (controller, _switch) = Controller::main(OPERATORS);
        let _branch = controller.called_by("B1", Host::BRANCH);
        let log_in = || controller.vsup("ssh B1 -F none -o BatchMode=yes id -u");
        controller.configure(&format!("{}{OPERATORS}chek_in: 1h\n", Controller::MAIN));
        let Ran { out, err, .. } = log_in();
        assert!(out == "0\n" && err.contains("chek_in"), "{out}{err}");
        controller.vsup("enroll B2 --chassis-id 2").refused(78, "chek_in");

        controller.reload_with(&format!("{}login: {{operators: false}}\n", Controller::MAIN));
        controller.until_listed("B1", |listed| listed["connected"] == true);
        log_in().refused(255, "Permission denied");
    });
}
