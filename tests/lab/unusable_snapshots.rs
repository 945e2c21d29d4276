//! What can never connect is refused while someone is there to mend it.

use crate::rig::*;

fn import(branch: &Branch, snapshot: &str) -> Ran {
    branch.vsup(&format!("snapshot import {}", write("snapshot.yaml", snapshot).display()))
}

fn with_proposals(proposals: &str) -> String {
    format!("{SNAPSHOT}proposals: {proposals}\n")
}

#[test]
fn import_refuses_proposals_that_the_installed_strongswan_cannot_use() {
    lab(|| {
        let branch = Branch::new(&format!("tunnel: {{esp: userspace}}\n{}", Branch::APP));
        for (proposals, cause) in [
            (
                "{ike: [aes256-sha265-ecp256]}",
                "aes256-sha265-ecp256: algorithm 'sha265' not recognized",
            ),
            ("{ike: [aes256-sha256-ecp256, aes256-sha256]}", "is mandatory in IKE proposals"),
            ("{esp: [aes256gcm61]}", "the ESP proposal aes256gcm61: algorithm"),
            ("{ike: [serpent256-sha256-ecp256]}", "lacks SERPENT_CBC_256"),
            ("{esp: [twofish-sha256]}", "lacks TWOFISH_CBC_128"),
        ] {
            import(&branch, &with_proposals(proposals)).refused(78, cause);
        }
        assert_eq!(branch.json("snapshot list"), serde_json::json!([]));

        let one_works = with_proposals("{ike: [serpent256-sha256-ecp256, default]}");
        assert!(import(&branch, &one_works).err.contains("lacks SERPENT_CBC_256"));
        let sound = "{ike: [serpent256-aes256-sha256-x25519, chacha20poly1305-prfsha256-modp2048], \
                     esp: [aes128gcm16-ecp256-noesn, aes128ctr-aesxcbc]}";
        let imported = import(&branch, &with_proposals(sound));
        assert_eq!((imported.code, &*imported.err), (0, ""));
        assert!(!sh("ls /run").contains("vsup") && pids_of("charon-systemd").is_empty());
    });
}

#[test]
fn import_refuses_a_key_that_is_not_its_certificates() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        let files = "cert: cert.pem\n  key: KEY.pem\n  ca: cert.pem";
        let snapshot = SNAPSHOT.replace(&format!("psk: {KEY}"), files);
        for kind in ["ecdsa --size 521", "ed448", "rsa --size 1024"] {
            sh(&format!("cd {DIR}; for key in own other; do pki --gen --type {kind} --outform pem >$key.pem; done
                pki --self --ca --in own.pem --dn CN=B --san branch1@example.net --outform pem >cert.pem"));
            import(&branch, &snapshot.replace("KEY", "other")).refused(78, "not the key of");
            let imported = import(&branch, &snapshot.replace("KEY", "own"));
            assert_eq!((imported.code, &*imported.err), (0, ""), "{kind}");
            branch.vsup("snapshot remove").succeeded();
        }
        let other_id = snapshot.replace("KEY", "own").replace("branch1@", "branch2@");
        assert!(import(&branch, &other_id).err.contains("does not bear the id branch2@"));
    });
}

#[test]
fn check_refuses_a_stored_snapshot_that_cannot_connect_and_a_box_with_no_esp() {
    lab(|| {
        // The import has no charon to ask about the proposals, so it goes through.
        let branch = Branch::new(&format!("tunnel: {{charon: /no/charon}}\n{}", Branch::APP));
        branch.import(&with_proposals("{ike: [aes256-sha265-ecp256]}"));
        branch.configure(Branch::APP);
        branch.vsup("check").refused(78, "snapshot BRANCH-POSTSTAGING can never connect");
        branch.import(SNAPSHOT);
        branch.vsup("check").succeeded();

        sh("mount --bind /dev/null /usr/lib/ipsec/plugins/libstrongswan-kernel-libipsec.so");
        // The VM has the box whose kernel lacks ESP too.
        branch.configure(&format!("tunnel: {{esp: userspace}}\n{}", Branch::APP));
        branch.vsup("check").refused(78, "install libcharon-extra-plugins");
        assert!(import(&branch, SNAPSHOT).err.contains("no userspace ESP"));
    });
}
