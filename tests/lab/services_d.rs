//! Services in files of their own.

use nix::sys::signal::SIGKILL;

use crate::rig::*;

const DB: &str = "services:\n  db:\n    command: [sleep, '600']\n";

#[test]
fn services_d_is_read_with_the_config_and_kept_with_the_last_good_one() {
    lab(|| {
        for name in ["db.yaml", ".db.yaml", "db.yaml.dpkg-old"] {
            write(&format!("branch/services.d/{name}"), DB);
        }
        let mut branch = Branch::started(&format!("{}    needs: db\n", Branch::APP));
        let pids = [branch.running("db"), branch.running("app")];
        let web = "services:\n  web:\n    command: [sleep, '600']\n";
        for (name, text, error) in [
            (
                "web.yaml",
                DB,
                "web.yaml:2: services.db: /run/lab/branch/services.d/db.yaml has this",
            ),
            ("web.yaml", &web.replace("web", "app"), "vsup.yaml has this name too"),
            (
                "web.yaml",
                &format!("{web}    after: no\n"),
                "web.yaml:4: services.web.after: there is no",
            ),
            ("web.yaml", &format!("{web}login: off\n"), "web.yaml:4:"),
            ("web.yaml", "", "web.yaml: the file is empty"),
            ("web.yml", web, "web.yml: rename it"),
        ] {
            let file = write(&format!("branch/services.d/{name}"), text);
            branch.vsup("reload").refused(78, error);
            std::fs::remove_file(file).unwrap();
        }
        write("branch/services.d/web.yaml", web);
        assert_eq!(branch.json("reload")["added"][0], "web");
        branch.running("web");

        write("branch/services.d/db.yaml", "");
        branch.end(SIGKILL);
        branch.start();
        assert_eq!([branch.running("db"), branch.running("app")], pids);
        assert!(branch.status().warns("last good config"));
    });
}
