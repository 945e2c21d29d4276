//! A vendor configuration as the source of a snapshot.

use crate::rig::*;

#[test]
fn an_imported_configuration_with_two_keys_brings_up_the_tunnel() {
    lab(|| {
        let (responder, sink) = staging();
        // strongSwan signs with the key whose ids fit best.
        let own_key = "secrets {\n ike-own {\n id-a = staging@example.net\n \
                       id-b = branch1@example.net\n secret = \"replace the controller's key\"\n }";
        let algorithms = "esp_proposals = aes128gcm16\n local_ts";
        let config = Responder::sample().replace("secrets {", own_key);
        responder.load(&config.replace("local_ts", algorithms));

        let untagged = shipped("config/versa.set").replace("vlan-id 111", "vlan-id 0");
        write("capture", untagged.replace("198.51.100.7", "192.0.2.2").replace('\n', "\r\n"));
        write("snapshot.yaml", SNAPSHOT);
        let mut branch = Branch::new(Branch::APP);
        let flags = "--subnet 10.255.0.0/24 --interface vni-0/0=wan0 \
                     --alarm-url http://10.255.0.1:8470/v1/alarms";
        branch.vsup("snapshot import /run/lab/capture").refused(78, "--interface vni-0/0=");
        branch.vsup(&format!("snapshot import /run/lab/snapshot.yaml {flags}")).refused(64, "YAML");
        assert_eq!(branch.json("snapshot list"), serde_json::json!([]));
        branch.vsup(&format!("snapshot import /run/lab/capture {flags}")).succeeded();

        branch.start();
        branch.crash("app", 4);
        assert_eq!(sink.got(MAINTENANCE, "raised").json()["chassis_id"], "SN-0042");
        assert_eq!(responder.leases(), [branch.tunnel_up()]);
        let sas = responder.sas();
        assert!(sas.contains("dh-group=ECP_256") && sas.contains("encr-alg=AES_GCM_16"), "{sas}");
    });
}
