//! What follows, and what must not, from renames, imports, replacements and a new pool.

use std::time::Duration;

use vsup_model::alarm::Alarm;

use super::{Host, NONE, check_in};
use crate::enrolment::Enrolment;
use crate::operations::enrol::{Replace, Rotate};
use crate::store::enrolment;
use crate::store::enrolment::Subset;

#[test]
fn renames_that_swap_names_pass_no_alarm_on() {
    let [here, peer] = [Host::new(), Host::new()];
    here.enrol("EAST");
    here.enrol("WEST");
    peer.import_from(&here);
    here.raise("WEST");
    peer.raise("WEST");
    for (name, new_name) in [("WEST", "SPARE"), ("EAST", "WEST"), ("SPARE", "EAST")] {
        here.rename(name, new_name);
    }
    // The peer gets all the renames in one change.
    peer.import_from(&here);

    for host in [&here, &peer] {
        assert_eq!(&*host.branch("EAST").chassis_id, "SN-WEST");
        assert_eq!((host.alarms("EAST"), host.alarms("WEST")), (vec![Alarm::Maintenance], vec![]));
        assert_eq!(host.history("WEST"), NONE);
    }
    let told = |host: &Host| host.pages().join(",").replace("branch-in-maintenance-mode ", "");
    assert_eq!(told(&here), "+WEST,-WEST,+SPARE,-SPARE,+EAST");
    assert_eq!(told(&peer), "+WEST,-WEST,+EAST");
}

#[test]
fn a_rotation_on_one_peer_and_a_label_on_the_other_both_hold_after_an_import_each_way() {
    for (is_finished_early, first_importer) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let peers = [Host::new(), Host::new()];
        let [rotating, labelling] = &peers;
        let exchange = || {
            peers[first_importer].import_from(&peers[1 - first_importer]);
            peers[1 - first_importer].import_from(&peers[first_importer]);
        };
        rotating.enrol("A");
        labelling.import_from(rotating);
        let old_key = rotating.branch("A").key_fingerprints().next().unwrap();
        rotating.run(Rotate { name: "A".into() });
        let next = rotating.branch("A").next.unwrap();
        labelling.label("A", "Oslo");
        if !is_finished_early {
            exchange();
            assert_eq!(labelling.branch("A").next.as_ref(), Some(&next));
        }

        let store = rotating.open();
        let finish = |all: &mut Enrolment| Ok(all.finish_rotation("A", &next.identity));
        let finished = store
            .database
            .write(|tx| enrolment::change(tx, &store.config, "noc", Subset::All, finish));
        assert!(finished.unwrap().0);
        exchange();
        for peer in &peers {
            let branch = peer.branch("A");
            assert_eq!((&branch.key, &branch.next), (&next.key, &None));
            assert_eq!(Vec::from_iter(branch.labels.into_values()), ["Oslo"]);
            assert!(peer.enrolment().revoked.contains(&old_key));
        }
    }
}

#[test]
fn an_ipv6_pool_is_widened_from_64_bits_to_48() {
    let management = |pool| format!("{{address: '2001:db8:ffff::1', pool: '{pool}'}}");
    let (finished, addresses) = std::sync::mpsc::channel();
    // A search through the pool would never end, so this runs on a thread that can be left behind.
    std::thread::spawn(move || {
        let host = Host::with(&management("2001:db8:0:ff::/64"), "");
        host.enrol("A");
        host.configure(&management("2001:db8::/48"), "");
        host.enrol("B");
        finished.send(["A", "B"].map(|name| host.branch(name).management_ip.to_string()))
    });
    let addresses = addresses.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_eq!(addresses, ["2001:db8:0:ff::1", "2001:db8:0:ff::2"]);
}

#[test]
fn a_first_check_in_queues_no_clears_unless_the_record_is_from_a_backup() {
    let [host, peer, restored] = [Host::new(), Host::new(), Host::new()];
    host.enrol("A");
    peer.import_from(&host);
    for host in [&host, &peer] {
        host.hear("A", check_in(None));
        assert_eq!(host.pages(), NONE);
    }
    restored.restore(host.backup());
    restored.hear("A", check_in(None));
    assert!(restored.pages().contains(&"-branch-in-maintenance-mode A".into()));
}

#[test]
fn a_replacement_after_a_revocation_keeps_the_id_the_labels_and_the_history() {
    let host = Host::new();
    host.label("A", "Oslo");
    host.raise("A");
    let old = host.branch("A");
    host.revoke("A");
    let history = host.history("A");
    assert!(history[0].starts_with("raised branch-in-maintenance-mode"), "{history:?}");
    assert_eq!(host.names(), NONE);

    host.run(Replace { name: "A".into(), chassis_id: "SN-NEW".parse().unwrap(), join: false });
    let new = host.branch("A");
    assert_eq!((new.id, &new.labels, new.management_ip), (old.id, &old.labels, old.management_ip));
    assert!(new.key != old.key && new.identity != old.identity);
    assert!(host.history("A").starts_with(&history));
    assert_eq!(host.alarms("A"), []);
}

#[test]
fn peers_come_to_one_boot_key_and_no_import_or_restore_gives_it_to_the_next_box() {
    let [here, peer, late] = [Host::new(), Host::new(), Host::new()];
    here.enrol("A");
    peer.import_from(&here);
    late.import_from(&here);
    here.give_boot_key("A");
    peer.give_boot_key("A");
    here.import_from(&late);
    late.import_from(&here);
    let boot = here.branch("A").boot;
    assert!(boot.is_some() && peer.branch("A").boot == boot && late.branch("A").boot == boot);

    let backup = here.backup();
    here.run(Replace { name: "A".into(), chassis_id: "SN-NEW".parse().unwrap(), join: false });
    here.restore(backup);
    here.import_from(&peer);
    late.import_from(&here);
    assert_eq!([here.branch("A").boot, late.branch("A").boot], [None, None]);
}
