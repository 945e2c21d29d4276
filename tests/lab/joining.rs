//! Boxes that join the fleet from one image.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

pub const CONFIG: &str = "check_in: 2s\nlogin: {operators: true}\n";

/// Makes a join key with these arguments, and returns its snapshot.
#[track_caller]
pub fn image(controller: &Controller, arguments: &str) -> String {
    controller.vsup(&format!("join-key create {arguments}")).succeeded()
}

/// A box that is not yet started. Its firmware reports `serial`.
pub fn flashed(host: Host, image: &str, serial: &str) -> Branch {
    let branch = hardware(host, serial);
    branch.import(image);
    branch
}

pub fn hardware(host: Host, serial: &str) -> Branch {
    let file = write(&format!("{}.serial", host.name), format!("{serial}\n"));
    Branch::on(host, &format!("chassis_id: {{file: {}}}\n{}", file.display(), Branch::APP))
}

pub fn booted(host: Host, image: &str, serial: &str) -> Branch {
    let mut branch = flashed(host, image, serial);
    branch.start();
    branch
}

#[track_caller]
pub fn until_pending(controller: &Controller, count: usize) -> Vec<Value> {
    until_ok(&format!("{count} pending boxes"), TIMEOUT, || {
        let boxes: Vec<Value> =
            serde_json::from_str(&controller.vsup("pending --json").succeeded()).unwrap();
        if boxes.len() == count { Ok(boxes) } else { Err(boxes) }
    })
}

#[track_caller]
pub fn until_rescuable(controller: &Controller, name: &str) -> Value {
    controller.until_listed(name, |listed| listed["rescuable"] == true)
}

#[track_caller]
pub fn until_waiting_for(branch: &Branch, what: &str) -> Value {
    let waits = |status: &Status| {
        status.0["join"]["waiting_for"].as_str().is_some_and(|text| text.contains(what))
    };
    branch.until(&format!("the box to wait for {what}"), waits).0["join"].clone()
}

#[track_caller]
pub fn assert_gives_a_shell(controller: &Controller, name: &str, address: &str) {
    let addresses = controller.vsup(&format!("ssh {name} -F none -o BatchMode=yes ip -br address"));
    assert!(addresses.out.contains(address), "{addresses:?}");
}

/// The private key that the box has stored, as the line of its PEM text and as its seed in hex.
fn private_key(host: &Host) -> [String; 2] {
    let script = format!(
        "line=$(grep -aoh 'MC4CAQAw[A-Za-z0-9+/]*' /run/lab/{}/state/snapshots/BRANCH-POSTSTAGING.a)
         echo $line; echo $line | base64 -d | tail -c32 | od -An -tx1 | tr -d ' \\n'",
        host.name
    );
    Vec::from_iter(sh(&script).lines().map(String::from)).try_into().unwrap()
}

#[test]
fn a_listed_box_joins_by_itself_and_no_store_has_its_key_after_a_rotation_either() {
    lab(|| {
        let (controller, _switch) = Controller::main(CONFIG);
        let image = image(&controller, "golden --label batch=7 --uses 1");
        assert!(!image.contains("branch:") && !image.contains("chassis_id:"), "{image}");
        controller.vsup("enroll B1 --chassis-id SN-1 --join --label site=x").succeeded();
        let listed = controller.until_listed("B1", |listed| listed["awaited"] == true);
        assert_eq!(listed["rescuable_reason"], "its box has not joined yet");

        let branch = booted(Host::BRANCH, &image, "SN-1");
        let service = branch.running("app");
        let joined = until_rescuable(&controller, "B1");
        assert_eq!(joined["labels"], json!({"batch": "7", "site": "x"}));
        assert_eq!(joined["management_ip"], listed["management_ip"]);
        assert_eq!((branch.running("app"), &branch.status().0["join"]), (service, &Value::Null));
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
        assert!(controller.vsup("join-key list").out.contains("used up"));

        let first = private_key(&Host::BRANCH);
        controller.vsup("summon B1 --for 0s").succeeded();
        controller.vsup("rotate B1").succeeded();
        controller.vsup("join-key revoke golden").succeeded();
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        let second = private_key(&Host::BRANCH);
        assert_ne!(first, second);
        controller.vsup("export /run/lab/main/export").succeeded();
        controller.vsup("backup /run/lab/main/backup").succeeded();
        write("main/printed", controller.vsup("enroll B1").succeeded());
        write("main/shown", branch.vsup("snapshot show --show-secrets").succeeded());
        for secret in first.iter().chain(&second) {
            assert!(secret.len() == 64, "{secret}");
            assert_eq!(sh(&format!("grep -rlFD skip {secret} /run/lab/main || true")), "");
        }
        assert_eq!(sh("find /run/lab/branch/state -name 'application*'"), "");
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
    });
}

#[test]
fn other_boxes_wait_together_until_they_are_approved_or_rejected() {
    lab(|| {
        let (controller, switch) = Controller::main(CONFIG);
        let _old = controller.checked_in_by("OLD", switch.host("old", 103));
        let image = image(&controller, "golden");
        let mut one = booted(Host::BRANCH, &image, "SN-1");
        let filler = booted(switch.host("filler", 101), &image, "To be filled by O.E.M.");
        let other_filler = booted(switch.host("other", 102), &image, "To be filled by O.E.M.");
        let waiting = until_pending(&controller, 3);
        for (branch, address) in
            [(&one, "192.0.2.100"), (&filler, "192.0.2.101"), (&other_filler, "192.0.2.102")]
        {
            let own = until_waiting_for(branch, "approval");
            let listed =
                waiting.iter().find(|listed| listed["chassis_id"] == own["chassis_id"]).unwrap();
            assert_eq!(
                [&listed["fingerprint"], &listed["address"]],
                [&own["fingerprint"], &json!(address)]
            );
            assert!(branch.vsup("status").out.contains(own["fingerprint"].as_str().unwrap()));
        }
        let fingerprint = until_waiting_for(&one, "approval")["fingerprint"].clone();
        assert_has_sample("application.1", read("branch/state/application.a"));

        controller.vsup("reject SN-1").succeeded();
        until_waiting_for(&one, "rejection");
        until_pending(&controller, 2);
        controller.vsup("approve SN-2 B1").refused(1, "no box SN-2 waits");
        controller.vsup("approve sn-1 B1 --label site=x").succeeded();
        one.end(SIGKILL);
        one.start();
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
        assert_eq!(until_rescuable(&controller, "B1")["chassis_id"], "SN-1");
        assert!(controller.vsup("audit B1").out.contains(fingerprint.as_str().unwrap()));

        // A box that is broken before it has joined is rescued once it is approved.
        filler.crash("app", 4);
        let own_id =
            until_waiting_for(&filler, "approval")["chassis_id"].as_str().unwrap().to_owned();
        assert!(own_id.starts_with("box-"), "{own_id}");
        controller.vsup(&format!("approve {own_id} B2")).succeeded();
        controller.until_listed("B2", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_gives_a_shell(&controller, "B2", "192.0.2.101");

        controller.vsup("join-key revoke golden").succeeded();
        until_pending(&controller, 0);
        // The box may ask once more, and hear of the revocation, before its tunnel is ended.
        other_filler.until("the box to be turned away", |status| {
            let waiting_for = status.0["join"]["waiting_for"].as_str().unwrap_or_default();
            waiting_for.contains("a tunnel") || waiting_for.contains("golden is revoked")
        });
        controller.hear("OLD", 2);
        controller.hear("B1", 2);
    });
}

#[test]
fn a_join_tunnel_leads_to_the_join_endpoint_alone() {
    lab(|| {
        let config = format!("{CONFIG}web: 0.0.0.0:8471\n");
        let allowing = Controller::MAIN.replace("/18}", "/18, allow: ['10.255.0.1:80']}");
        let switch = Switch::new();
        let controller = Controller::started(switch.host("main", 1), &(allowing + &config));
        let _allowed = Sink::start(&controller.host, "10.255.0.1:80");
        let branch = booted(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        until_waiting_for(&branch, "approval");
        let status_of = |target: &str| {
            let curl = format!(
                "curl -s --noproxy '*' -m 2 -o /dev/null -w '%{{http_code}}' -d {{}} 10.255.0.1:{target} || true"
            );
            crate::intake::as_vsup(&Host::BRANCH, || sh(&curl))
        };
        let targets = ["8470/v1/alarms", "8470/v1/check-ins", "80", "8471"];
        assert_eq!(targets.map(status_of), ["403", "403", "000", "000"]);
        assert_eq!(pids_of("vsup-login"), [0; 0]);

        let tunnel = branch.tunnel_up();
        // A box that asks in the middle of the reload is refused, and rightly opens a new tunnel.
        signal(branch.pid(), nix::sys::signal::SIGSTOP);
        controller.reload_with(&format!("{}{config}", Controller::MAIN));
        controller.vsup("approve SN-1 B1").succeeded();
        signal(branch.pid(), nix::sys::signal::SIGCONT);
        until_rescuable(&controller, "B1");
        assert_eq!(branch.journal_with("joined").matches(&format!("as {tunnel}")).count(), 1);
    });
}

#[test]
fn a_peer_that_learns_of_a_box_late_neither_has_it_join_again_nor_fails_to_reach_it() {
    lab(|| {
        let (mut main, peer, _switch) =
            Controller::pair("check_in: 1h\nheartbeat: 1s\nlogin: {operators: true}\n");
        main.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let image = image(&main, "golden");
        let export = || {
            main.vsup("export /run/lab/keys").succeeded();
            peer.vsup("import /run/lab/keys").succeeded();
        };
        export();
        let branch = booted(Host::BRANCH, &image, "SN-1");
        until_rescuable(&main, "B1");
        branch.recovered();
        export();
        assert_eq!(main.vsup("pending --json").succeeded().trim(), "[]");

        main.end(SIGTERM);
        until_rescuable(&peer, "B1");
        assert_gives_a_shell(&peer, "B1", "192.0.2.100");
    });
}

#[test]
fn a_key_that_has_expired_admits_nobody_and_a_box_says_so() {
    lab(|| {
        let (controller, _switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let mut branch = booted(Host::BRANCH, &image(&controller, "old --expires 1ms"), "SN-1");
        until_waiting_for(&branch, "old is expired");
        until_pending(&controller, 0);
        controller.vsup("join-key create old").refused(1, "there is a join key old");
        branch.end(SIGTERM);
        branch.import(&image(&controller, "new"));
        branch.start();
        until_rescuable(&controller, "B1");
    });
}

#[test]
fn a_box_keeps_no_snapshot_whose_drill_fails() {
    lab(|| {
        let (controller, _switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let mut branch = flashed(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        sh("mount --bind /bin/false /usr/sbin/sshd");
        branch.start();
        until_waiting_for(&branch, "a drill that passes");
        assert_eq!(branch.json("snapshot list").as_array().unwrap().len(), 1);
        controller.until_listed("B1", |listed| listed["rescuable"] == false);
        sh("umount /usr/sbin/sshd");
        until_rescuable(&controller, "B1");
    });
}

#[test]
fn a_box_joins_over_tls_on_a_port_that_nothing_names() {
    lab(|| {
        let internet = Internet::new();
        let config = format!("{}{CONFIG}tls_port: 443\n", Controller::MAIN);
        let controller = Controller::started(internet.controller, &config);
        controller.host.sh(
            "nft 'add table ip site; add chain ip site in { type filter hook input priority 0; }
                                 add rule ip site in iif eth0 udp dport {500, 4500} drop'",
        );
        let _dhcp = internet.serve("198.51.100.7");
        let config = format!(
            "chassis_id: {{command: echo SN-1}}\ntunnel: {{any_port: true}}\n{}",
            Branch::APP
        );
        let branch = Branch::with_snapshot(&config, &image(&controller, "golden"));
        let waiting = until_pending(&controller, 1);
        assert_eq!(waiting[0]["address"], "198.51.100.7");
        controller.vsup("approve SN-1 B1").succeeded();
        until_rescuable(&controller, "B1");
        assert_eq!(branch.json("drill")["login"], "proven");
    });
}

#[test]
fn a_box_whose_wan_owner_has_died_joins_over_the_wan_that_its_image_names() {
    lab(|| {
        let internet = Internet::new();
        let controller =
            Controller::started(internet.controller, &format!("{}{CONFIG}", Controller::MAIN));
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let image = image(&controller, "golden")
            + "wans: [{interface: wan0, address: 198.51.100.7/24, gateway: 198.51.100.1}]\n";
        let config = "chassis_id: SN-1\nrestart: {delay: 20ms, max_delay: 20ms}\nservices: {dataplane: {command: 'exit 1', owns_wan: true}}";
        let _branch = Branch::with_snapshot(config, &image);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_gives_a_shell(&controller, "B1", "198.51.100.7");
    });
}

#[test]
fn a_box_joins_again_after_a_restore_from_before_it_joined() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(CONFIG);
        let image = image(&controller, "golden");
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        controller.vsup("backup /run/lab/backup").succeeded();
        let _branch = booted(Host::BRANCH, &image, "SN-1");
        until_rescuable(&controller, "B1");
        controller.end(SIGTERM);
        sh("rm -r /run/lab/main/state");
        controller.vsup("restore /run/lab/backup").succeeded();
        controller.until_listed("B1", |listed| listed["awaited"] == true);
        controller.start();
        until_ok("the box to join again", 2 * TIMEOUT, || {
            let listed = controller.branches();
            (listed[0]["rescuable"] == true).then_some(()).ok_or(listed)
        });
    });
}

#[test]
fn a_box_is_approved_in_a_browser_on_one_member_and_joins_through_another() {
    lab(|| {
        let fleet = Fleet::start(2, &(noc_config() + CONFIG));
        let [one, two] = &fleet.controllers[..] else { unreachable!() };
        let _provider = Provider::start(&fleet.server);
        let image = image(two, "golden");
        let hostile = "<img/src=x>\"'&";
        let _rejected = booted(fleet.switch.host("odd", 101), &image, hostile);
        until_pending(one, 1);
        let branch = booted(Host::BRANCH, &image, "SN-1");
        let fingerprint =
            until_waiting_for(&branch, "approval")["fingerprint"].as_str().unwrap().to_owned();

        let browser = Browser::start(fleet.server, 1280, false);
        browser.open(&format!("{NOC_URL}/pending"));
        crate::terminal::sign_in(&browser, "boss");
        browser.until_text("#boxes", hostile);
        browser.take_picture("pending");
        browser.click(".waiting .reject");
        until("the rejection", || !browser.text("#boxes").contains(hostile));
        browser.until_text("#boxes", &fingerprint);
        browser.click(&format!("#box-{fingerprint} [name=name]"));
        // However soon after the rejection, what follows typing is no second tap.
        browser.value("Date.now = () => Number(sessionStorage.submitted)");
        browser.press(&format!("Harbour 1{}", Browser::ENTER));
        browser.until_text("h1", "Harbour 1");
        fleet.until_all_list("Harbour 1", |listed| listed["rescuable"] == true);
        assert!(two.vsup("audit").out.contains("boss@example.net"));
        assert_eq!(
            two.vsup("pending --rejected --json").succeeded().parse::<Value>().unwrap()[0]["chassis_id"],
            hostile
        );
    });
}

#[test]
fn fillers_and_changed_serials_are_refused_and_netboxs_export_is_enrolled_by_name() {
    lab(|| {
        let controller = Controller::new(Host::BRANCH, &format!("{}{CONFIG}", Controller::MAIN));
        let enrol = |csv: &str, options: &str| {
            write("list.csv", csv);
            controller.vsup(&format!("enroll --csv /run/lab/list.csv {options}"))
        };
        for filler in shipped("tests/lab/data/filler-serials.txt").lines() {
            finish(controller.command("enroll B1 --chassis-id").arg(filler))
                .refused(64, "unprogrammed firmware");
            enrol(&format!("branch,chassis_id\nB1,{filler}\n"), "--join").refused(78, "row 2");
        }
        let fleet = || {
            Value::from_iter(
                controller
                    .branches()
                    .iter()
                    .map(|it| json!([it["branch"], it["chassis_id"], it["awaited"]])),
            )
        };
        assert_eq!(fleet(), json!([]));

        let netbox = shipped("tests/lab/data/netbox-devices.csv");
        let (heading, rows) = netbox.split_once('\n').unwrap();
        let shouted = format!("{}\n{rows}", heading.to_uppercase());
        for (csv, options) in
            [(&shouted, "--join"), (&netbox, "--join"), (&netbox, "--join --column branch=Name")]
        {
            enrol(csv, options).succeeded();
            assert_eq!(
                fleet(),
                json!([["harbour-gw1", "SN-701", true], ["harbour-gw2", "SN-702", true]])
            );
        }
        let ambiguous = "Site;Device;Tag\nHarbour;gw3;SN-703\n";
        enrol(ambiguous, "--dry-run").refused(78, "--column");
        enrol(ambiguous, "--dry-run --column branch=Devise --column chassis_id=Tag")
            .refused(78, "`Devise`");
        enrol(ambiguous, "--dry-run --column brunch=Device").refused(64, "`brunch` is no field");
        enrol(ambiguous, "--out /run/lab/out --column branch=device --column chassis_id=Tag")
            .succeeded();
        assert_eq!(fleet()[0], json!(["gw3", "SN-703", false]));

        enrol("branch,chassis_id\ngw3,SN-704\n", "--join")
            .refused(78, "whose key would go on working");
        enrol("branch,chassis_id\nharbour-gw1,SN-705\n", "--join").succeeded();
        assert_eq!(fleet()[1], json!(["harbour-gw1", "SN-705", true]));
    });
}
