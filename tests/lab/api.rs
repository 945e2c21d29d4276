//! The HTTP API, its tokens, and the command line over it.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::rig::*;

/// Tells the story of a controller with SQLite, and again of one with PostgreSQL.
pub fn on_each_store(story: impl FnOnce(&Controller)) {
    labs(
        || vec!["sqlite".into(), "postgres".into()],
        |store| {
            let config = "check_in: 15m\n";
            if store == "sqlite" {
                let (controller, _switch) = Controller::main(config);
                return story(&controller);
            }
            let fleet = Fleet::start(1, config);
            story(&fleet.controllers[0]);
        },
    );
}

#[test]
fn a_token_is_stored_hashed_and_works_until_it_expires_or_is_revoked() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let admin = Caller::new(&controller, "boss --role admin");
        let made = admin.post("tokens", json!({"name": "ci", "role": "viewer"})).done();
        let ci = Caller { token: made["token"].as_str().unwrap().into(), ..admin };
        ci.get("status").done();
        let again = admin.post("tokens", json!({"name": "ci", "role": "admin"}));
        again.refused(409, "conflict", "there is a token ci");

        let hash = sh(&format!("printf %s {} | sha256sum | cut -c-64", ci.token));
        let listed = admin.get("tokens").done();
        assert_eq!(listed["items"][1]["created_by"], "token boss");
        assert!(![hash.trim(), &ci.token].iter().any(|text| listed.to_string().contains(text)));
        let files_with = |text: &str| sh(&format!("cd {DIR}; grep -rlF {text} main* || true"));
        assert!(files_with(hash.trim()).contains("store.sqlite"));
        assert_eq!(files_with(ci.token.trim_start_matches("vsup_")), "");

        let brief = Caller::new(&controller, "brief --role viewer --expires 1s");
        until("the token to expire", || brief.get("status").status != 200);
        brief.get("status").refused(401, "unauthenticated", "expired at");
        Caller::new(&controller, "brief --role viewer").get("status").done();

        controller.vsup("backup /run/lab/backup").succeeded();
        admin.post("tokens/ci/revoke", json!({})).done();
        ci.get("status").refused(401, "unauthenticated", "revoked at");
        controller.vsup("restore /run/lab/backup").succeeded();
        controller.end(SIGTERM);
        controller.start();
        Caller::new(&controller, "ci --role viewer").get("status").done();
        ci.get("status").refused(401, "unauthenticated", "revoked at");
        let states = admin.vsup("token list").succeeded();
        let count = |state| states.matches(state).count();
        assert_eq!([" valid", " expired", " revoked"].map(count), [3, 1, 1], "{states}");

        let mistyped = Caller { token: format!("{}0", admin.token), ..admin };
        mistyped.get("status").refused(401, "unauthenticated", "not known");
    });
}

#[test]
fn a_branch_is_enrolled_acknowledged_and_revoked_in_the_names_of_the_tokens() {
    on_each_store(|controller| {
        let admin = Caller::new(controller, "portal --role admin");
        let operator = Caller::new(controller, "pager --role operator");
        let issued =
            admin.post("branches", json!({"name": "Zürich 1/2%", "chassis_id": "SN1"})).done();
        let path = "branches/Z%C3%BCrich%201%2F2%25";
        let mut branch = Branch::on(Host::BRANCH, Branch::APP);
        branch.import(issued["snapshot"].as_str().unwrap());
        branch.start();
        branch.crash("app", 4);
        until("the alarm", || operator.get(path).done()["alarms"] == json!([MAINTENANCE]));

        let acknowledged = operator.post(&format!("{path}/ack"), json!({"note": "T-7"})).done();
        assert_eq!(acknowledged, json!({"acknowledged": [MAINTENANCE]}));
        let listed = &operator.get("branches").done()["items"][0];
        assert_eq!(listed["id"], issued["id"]);
        assert_eq!([&listed["ack"]["who"], &listed["ack"]["note"]], ["token pager", "T-7"]);
        assert!(controller.swanctl("--list-sas").contains("ESTABLISHED"));

        admin.send(&format!("POST {path}/revoke"), "").done();
        until("the tunnel to end", || !controller.swanctl("--list-sas").contains("ESTABLISHED"));
        assert_eq!(operator.get("branches").done(), json!({"items": [], "next": null}));
        assert_eq!(operator.get("branches?revoked=true").done()["items"][0]["id"], issued["id"]);
        assert!(operator.get(&format!("{path}/history")).done().to_string().contains("T-7"));
        let actors = operator.pages(&path.replace("branches/", "audit?branch="), "who");
        assert_eq!(actors, [["token portal", "token pager", "token portal"]]);
    });
}

#[test]
fn pages_have_each_item_once_although_the_fleet_changes_between_them() {
    on_each_store(|controller| {
        let admin = Caller::new(controller, "boss --role admin");
        for (name, site) in [("b", "x"), ("Ä", "x"), ("C", "y"), ("a-1", "x"), ("A2", "y")] {
            let branch = json!({"name": name, "chassis_id": name, "labels": {"site": site}});
            admin.post("branches", branch).done();
        }
        let names = |path| json!(admin.pages(path, "branch"));
        assert_eq!(names("branches?limit=2"), json!([["a-1", "A2"], ["b", "C"], ["Ä"]]));
        assert_eq!(names("branches?limit=1&label=site%3Dy"), json!([["A2"], ["C"]]));
        assert_eq!(names("branches?label=site%3Dy&label=site%3Dx"), json!([[]]));
        assert_eq!(admin.pages("audit?limit=2", "what").concat(), admin.pages("audit?", "what")[0]);
        assert_eq!(names("audit?since=2999-01-01T00:00:00Z"), json!([[]]));

        let first = admin.get("branches?limit=2").done();
        admin.post("branches/A2/revoke", json!({})).done();
        admin.post("branches/a-1/revoke", json!({})).done();
        let rest =
            admin.get(&format!("branches?cursor={}", first["next"].as_str().unwrap())).done();
        assert_eq!(rest["items"][0]["branch"], "b");
    });
}

#[test]
fn each_mistake_gets_a_typed_error() {
    on_each_store(|controller| {
        let admin = Caller::new(controller, "boss --role admin");
        controller.enroll("B1");
        let large = json!({"note": "x".repeat(70_000)}).to_string();
        let invalid = [
            ("GET branches?limit=0", "", "`limit`"),
            ("GET branches?limit=many", "", "digit"),
            ("GET branches?cursor=1", "", "`cursor`"),
            ("GET branches?lable=a", "", "lable"),
            ("GET branches/%FF", "", "UTF-8"),
            ("POST branches/B1/revoke", r#"{"name": "B2"}"#, "`name`"),
            ("POST branches/B1/revoke?dry_run=true", "", "query"),
            ("POST branches", "[]", "JSON object"),
            ("POST branches", "{}", "`name`"),
            ("POST branches", r#"{"name": "B2"}"#, "chassis"),
            ("POST tokens", r#"{"name": "a b", "role": "admin"}"#, "name"),
            ("POST tokens", r#"{"name": "a", "role": "root"}"#, "root"),
            ("POST tokens", r#"{"name": "a", "role": "admin", "expires": "400d"}"#, "year"),
        ];
        for (request, body, cause) in invalid {
            admin.send(request, body).refused(400, "invalid", cause);
        }
        admin.get("branches/B2").refused(404, "not_found", "B2 is not enrolled");
        admin.get("branches/%00").refused(404, "not_found", "is not enrolled");
        admin.get("twigs").refused(404, "not_found", "openapi.json");
        admin.send("DELETE branches/B1", "").refused(405, "invalid", "method");
        let twin = json!({"name": "B2", "chassis_id": "SN-B1"});
        admin.post("branches", twin).refused(409, "conflict", "B1");
        admin.send("POST branches/B1/ack", "").refused(409, "conflict", "no such active alarm");
        admin.send("POST branches/B1/ack", &large).refused(413, "too_large", "64 KiB");
        admin.send("POST restore", "junk").refused(422, "invalid_file", "no whole backup");
        admin.post("import", json!({"export": "junk"})).refused(422, "invalid_file", "export");
        let sheet = admin.post("sheets", json!({"csv": "branch,chassis_id\nB2,\nB3,\n"}));
        assert_eq!(sheet.body["details"].as_array().map(Vec::len), Some(2), "{sheet:?}");
        assert_eq!(admin.pages("branches?", "branch"), [["B1"]]);
    });
}

#[test]
fn without_the_database_a_token_still_reads_and_a_revoked_one_stays_out() {
    lab(|| {
        let mut fleet = Fleet::start(2, "");
        let [one, two] = &fleet.controllers[..] else { unreachable!() };
        let admin = Caller { host: two.host, ..Caller::new(one, "boss --role admin") };
        let former = Caller { host: two.host, ..Caller::new(one, "former --role admin") };
        former.post("branches", json!({"name": "B1", "chassis_id": "1"})).done();
        admin.post("tokens/former/revoke", json!({})).done();
        fleet.database.stop();
        assert_eq!(admin.pages("branches?", "branch"), [["B1"]]);
        former.get("branches").refused(401, "unauthenticated", "revoked at");
        admin.post("branches/B1/revoke", json!({})).refused(503, "unavailable", "database");
    });
}

#[test]
fn the_command_line_works_over_the_api() {
    on_each_store(|controller| {
        let admin = Caller::new(controller, "boss --role admin");
        let enroll = "enroll B/1? --chassis-id 1 --label site=x --interface eth0 --vlan 7";
        assert_eq!(admin.vsup(enroll).succeeded(), controller.vsup(enroll).succeeded());
        write("sheet.csv", "branch,chassis_id\nB2,SN2\nB3,SN3\n");
        admin.vsup("enroll --csv sheet.csv --out out").succeeded();
        assert_eq!(sh("grep -l 'Management IP' /run/lab/out/* | wc -l"), "2\n");
        for command in ["branches --json", "branches --label site=x", "audit --since 1h", "export"]
        {
            let remote = admin.vsup(command).succeeded();
            assert!(remote.contains("B/1?"), "{remote}");
            assert_eq!(remote, controller.vsup(command).succeeded());
        }
        admin.vsup("export export").succeeded();
        assert!(admin.vsup("import export").succeeded().contains("3 in all"));

        admin.vsup("backup backup").succeeded();
        assert_eq!(path("backup").metadata().unwrap().mode() & 0o777, 0o600);
        admin.vsup("rename B/1? B1").succeeded();
        admin.vsup("revoke B2").succeeded();
        let restored: Value = admin.vsup("restore backup --json").succeeded().parse().unwrap();
        assert_eq!(restored["enrolled"], 2);
        assert_eq!(admin.pages("branches?", "branch"), [["B/1?", "B3"]]);
        let audit = controller.vsup("audit").succeeded();
        for what in ["exported", "made a backup", "restored"] {
            let is_it = |line: &str| line.contains(what) && line.contains("token boss");
            assert!(audit.lines().any(is_it), "{what}: {audit}");
        }
        assert_eq!(sh("find /run/lab/*/state -name '.tmp*'"), "");

        admin.vsup("revoke B9").refused(1, "B9 is not enrolled");
        admin.vsup("restore sheet.csv").refused(78, "sheet.csv: this is no whole backup");
        let viewer = Caller::new(controller, "wall --role viewer");
        viewer.vsup("revoke B3").refused(77, "needs the role admin");
        viewer.vsup("restore backup").refused(77, "needs the role admin");
        viewer.vsup("backup denied").refused(77, "needs the role admin");
        assert_eq!(sh("find /run/lab -name 'denied*'"), "");
        finish(viewer.command("branches").env_remove("VSUP_TOKEN")).refused(77, "VSUP_TOKEN");
    });
}

#[test]
fn from_another_host_the_command_line_needs_tls_that_it_can_verify() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll("B1");
        sh("cd /run/lab; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            for ca in ca other; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
            openssl req -x509 $key -subj /CN=noc -CA ca.pem -CAkey ca.key -keyout noc.key -out noc.pem \
                -addext subjectAltName=IP:192.0.2.1 -addext basicConstraints=CA:FALSE");
        let tls = "OPENSSL-LISTEN:8443,fork,verify=0,cert=/run/lab/noc.pem,key=/run/lab/noc.key";
        let mut socat = controller.host.command("socat");
        let _proxy = Process::start("proxy", socat.args([tls, "TCP:127.0.0.1:8471"]));
        until("the proxy", || controller.host.sh("ss -Hltn").contains(":8443 "));
        let laptop = Caller { host: Host::BRANCH, ..Caller::new(&controller, "me --role viewer") };
        let list =
            |url, ca| finish(laptop.command("branches").env("VSUP_URL", url).env("VSUP_CA", ca));
        assert!(list("https://192.0.2.1:8443", "ca.pem").succeeded().contains("SN-B1"));
        assert!(list("https://192.0.2.1:8443/api/v1/", "ca.pem").succeeded().contains("SN-B1"));
        list("https://192.0.2.1:8443", "other.pem").refused(1, "certificate");
        list("http://192.0.2.1:8443", "ca.pem").refused(64, "plain http");
    });
}

#[test]
fn a_restore_that_a_reload_cuts_off_leaves_no_copy_of_the_keys() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let admin = Caller::new(&controller, "boss --role admin");
        let mut upload = controller.host.within(|| TcpStream::connect("127.0.0.1:8471")).unwrap();
        let head = format!("Authorization: Bearer {}\r\nContent-Length: 9999", admin.token);
        write!(upload, "POST /api/v1/restore HTTP/1.1\r\n{head}\r\n\r\nhalf of the keys").unwrap();
        let is_on_disk =
            || !sh("grep -rl 'half of the keys' /run/lab/main/state || true").is_empty();
        until("the upload", is_on_disk);
        controller.reload_with(Controller::MAIN);
        until("the copy to go", || !is_on_disk());
    });
}

/// Runs a script with the programs that `make test-api` installs. `$URL` and `$TOKEN` lead to the API.
#[track_caller]
fn with_tools(caller: &Caller, script: &str) -> String {
    let tools = concat!(env!("CARGO_TARGET_TMPDIR"), "/api-tools/bin");
    assert!(std::fs::exists(tools).unwrap(), "run this with `make test-api`");
    let script =
        format!("export PATH='{tools}':$PATH NO_PROXY='*' PYTHONDONTWRITEBYTECODE=1\n{script}");
    let mut shell = caller.host.command("sh");
    shell.current_dir(DIR).env("URL", format!("{LOCAL_URL}/api/v1")).env("TOKEN", &caller.token);
    let Ran { code, out, err } = finish(shell.args(["-ec", &script]));
    assert_eq!(code, 0, "{out}{err}");
    out
}

#[test]
#[ignore = "needs programs from PyPI; `make test-api` runs it"]
fn a_generated_client_enrols_lists_acknowledges_and_revokes() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let _branch = controller.called_by("B1", Host::BRANCH);
        write("use_client.py", shipped("tests/api/use_client.py"));
        with_tools(
            &Caller::new(&controller, "generated --role admin"),
            "openapi-python-client generate --url $URL/openapi.json --meta none \
                --output-path vsup_client --fail-on-warning
             python use_client.py",
        );
        assert_eq!(controller.branches().len(), 1);
        assert_eq!(controller.branches()[0]["ack"]["who"], "token generated");
    });
}

#[test]
#[ignore = "needs programs from PyPI; `make test-api` runs it"]
fn schemathesis_finds_no_server_error_and_no_answer_outside_the_document() {
    on_each_store(|controller| {
        let _branch = controller.called_by("B1", Host::BRANCH);
        let admin = Caller::new(controller, "fuzzer --role admin");
        // A name that is drawn at random is never a branch's, and would only ever get a 404.
        write(
            "schemathesis.toml",
            r#"[[operations]]
            include-path-regex = '^/branches/.name.(/(history|ack|clear|summon|rotate|replace))?$'
            parameters = { "path.name" = "B1" }"#,
        );
        let run = format!(
            "schemathesis run $URL/openapi.json --header \"Authorization: Bearer $TOKEN\" --no-color \
                --checks not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance \
                --phases coverage,fuzzing --max-examples 50 --seed {} --no-shrink \
                --generation-database none --suppress-health-check all",
            setting("VSUP_SEED").unwrap_or(1)
        );
        // `revoke_token` comes last, since it may end the token that the run uses.
        print!("{}", with_tools(&admin, &format!("{run} --exclude-operation-id revoke_token")));
        assert_eq!(admin.get("status").done()["is_running"], true);
        print!("{}", with_tools(&admin, &format!("{run} --include-operation-id revoke_token")));
        let log = read(&format!("{}.out", controller.host.name));
        assert!(!log.contains("panicked") && !log.contains("works alone"), "{log}");
    });
}
