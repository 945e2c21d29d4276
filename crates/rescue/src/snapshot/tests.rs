use vsup_model::config::snapshot_rules::warnings;
use vsup_model::snapshot::Credential;

use super::*;

const SNAPSHOT: &str = "\
branch: BRANCH1
chassis_id: 0042
auth:
  id: branch1@example.net
  psk: 0x1e3
controllers:
  - address: 192.0.2.1
    id: staging@example.net
    subnets: [10.255.0.0/24]
    alarm_url: http://10.255.0.1:8470/v1/alarms
";

fn parse(text: &str) -> Result<Snapshot, String> {
    yaml_form::parse(Path::new("s.yaml"), text).map_err(|error| error.to_string())
}

fn key_of(snapshot: &Snapshot) -> &[u8] {
    match &snapshot.credential {
        Credential::Psk(key) => key.reveal(),
        Credential::Certificate(_) => panic!("not a PSK"),
    }
}

#[test]
fn a_key_or_chassis_id_that_looks_like_a_number_stays_text() {
    let snapshot = parse(SNAPSHOT).unwrap();
    assert_eq!((&*snapshot.chassis_id, key_of(&snapshot)), ("0042", &b"0x1e3"[..]));
}

#[test]
fn each_mistake_gets_its_line_and_a_fix() {
    for (good, bad, line, fix) in [
        ("psk: 0x1e3", "psk:", 5, "the value is empty"),
        ("psk: 0x1e3", "psk: ''", 5, "the key is empty"),
        ("psk: 0x1e3", "psk: !abc", 5, "put it in quotes"),
        ("psk: 0x1e3", "psk: a\n  psk: b", 6, "duplicate key `psk`"),
        ("branch:", "```yaml\nbranch:", 1, "Markdown fence"),
        ("  psk:", "\tpsk:", 5, "with a tab"),
        ("chassis_id: ", "chassis_id:\u{a0}", 2, "no-break space"),
        ("psk: 0x1e3", "pks: a", 5, "did you mean `psk`?"),
        ("psk: 0x1e3", "cert: a.pem", 3, "all of cert, key and ca"),
        ("psk: 0x1e3", "psk_file: /missing", 5, "/missing: cannot read"),
        ("id: staging@example.net", "id: '%any'", 8, "more than one peer"),
        ("id: staging@example.net", "id: 0.0.0.0", 8, "more than one peer"),
        ("id: staging@example.net", "id: '*@example.net'", 8, "more than one peer"),
        ("id: staging@example.net", r#"id: "a\n}\ninclude b""#, 8, "printable ASCII"),
        ("192.0.2.1", "192.0.2.300", 7, "neither an IP address nor a DNS name"),
        ("192.0.2.1", "192.0.2.1,192.0.2.2", 7, "neither an IP address nor a DNS name"),
        ("[10.255.0.0/24]", "[]", 9, "at least one"),
        ("http://10.255.0.1", "http://192.0.2.1", 10, "within subnets"),
        ("alarms\n", "alarms\nwans:\n  - {interface: a, vlan: 5000}", 12, "1 to 4094"),
        ("alarms\n", "alarms\nproposals: {ike: ['a, b']}", 11, "not one proposal"),
    ] {
        let error = parse(&SNAPSHOT.replace(good, bad)).unwrap_err();
        assert!(error.starts_with(&format!("s.yaml:{line}:")) && error.contains(fix), "{error}");
    }
}

#[test]
fn a_key_with_an_unseen_space_is_kept_with_a_warning() {
    let snapshot = parse(&SNAPSHOT.replace("0x1e3", "a\u{a0}b")).unwrap();
    assert_eq!(key_of(&snapshot), "a\u{a0}b".as_bytes());
    assert!(warnings(&snapshot)[0].contains("no-break"));
}

#[test]
fn a_key_file_loses_only_what_an_editor_added() {
    let dir = tempfile::tempdir().unwrap();
    let text = SNAPSHOT.replace("psk: 0x1e3", "psk_file: key");
    for (stored, key) in [
        (&b" a b \n"[..], &b" a b "[..]),
        (b"\xef\xbb\xbfkey\r\n", b"key"),
        (b"\xff\xfek\0e\0y\0\r\0\n\0", b"key"),
        (b"\x01\x80\n", b"\x01\x80\n"),
    ] {
        std::fs::write(dir.path().join("key"), stored).unwrap();
        assert_eq!(key_of(&yaml_form::parse(&dir.path().join("s.yaml"), &text).unwrap()), key);
    }
}

#[test]
fn sealed_snapshots_come_back_whole_and_in_order() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::new(dir.path(), &dir.path().join("vsup.yaml"));
    let snapshot = parse(SNAPSHOT).unwrap();
    for name in ["A", "BRANCH-PRESTAGING", "BRANCH-POSTSTAGING"] {
        store.save(&name.parse().unwrap(), &snapshot).unwrap();
    }
    let stored = store.load().unwrap();
    let names: Vec<&str> = stored.usable.iter().map(|(name, _)| &**name).collect();
    assert_eq!(names, ["BRANCH-POSTSTAGING", "BRANCH-PRESTAGING", "A"]);
    assert_eq!(*stored.usable[0].1, snapshot);
}
