//! A box that has strongSwan's plain `charon`, and no `charon-systemd`.

use serde_json::json;

use crate::rig::*;

#[test]
fn a_branch_and_its_controller_run_it_beside_a_system_charon() {
    lab(|| {
        sh("mount --bind /dev/null /usr/sbin/charon-systemd; echo 1 >/run/charon.pid");
        let (controller, _switch) = Controller::main(&operator_login());
        let branch = controller.called_by("B1", Host::BRANCH);
        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
        assert_eq!(sh("pgrep -xc charon; cat /run/charon.*"), "2\n1\n");
        until("its log", || branch.vsup("logs charon -n 200").out.contains("established"));

        let charon = branch.charon_pid();
        branch.vsup("upgrade").succeeded();
        branch.tunnel_up();
        assert_eq!(branch.charon_pid(), charon);
        kill(charon);
        until("a login", || finish(&mut controller.ssh("B1", "true")).code == 0);
        branch.vsup("maintenance leave --force").succeeded();
        controller.until_listed("B1", |listed| listed["alarms"] == json!([]));
        branch.recovered();
        assert_eq!(pids_of("charon"), [0; 0]);
    });
}
