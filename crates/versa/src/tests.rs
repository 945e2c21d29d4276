use vsup_model::snapshot::{Credential, Proposals, Psk, Snapshot};

use super::*;

pub const SET: &str = include_str!("../../../config/versa.set");
pub const BRACES: &str = include_str!("../../../config/versa.conf");
pub const KEY: &str = "\"replace this example key\"";
const FLAGS: &str = "--subnet 10.255.0.0/24 --interface vni-0/0=eth1";
const NO_TRANSFORM: &str = include_str!("no-transform.set");
const OVER_HOST_ROUTES: &str = "--subnet 10.255.0.0/24 --host-routes";
const PROFILE: &str = "set orgs org-services Example ipsec vpn-profile Staging";

#[derive(clap::Parser)]
struct Flags {
    #[arg(long, default_value = SnapshotName::POSTSTAGING)]
    name: SnapshotName,
    #[command(flatten)]
    supplied: Supplied,
}

fn import(bytes: impl Into<Vec<u8>>, flags: &str) -> Result<Imported, String> {
    let flags: Flags =
        clap::Parser::parse_from(["vsup"].into_iter().chain(flags.split_whitespace()));
    let text = vsup_model::config::input::decode(&bytes.into()).0.into_owned();
    parse(Path::new("c"), &text, &flags.name, &flags.supplied).map_err(|error| error.to_string())
}

pub fn snapshot(bytes: impl Into<Vec<u8>>) -> Result<Snapshot, String> {
    import(bytes, FLAGS).map(|imported| imported.snapshot)
}

pub fn psk(key: &str) -> Psk {
    Psk::new(key.into()).unwrap()
}

fn with(text: &str, more_flags: &str) -> Imported {
    import(text, &format!("{FLAGS} {more_flags}")).unwrap()
}

#[test]
fn both_samples_give_what_the_yaml_form_would() {
    let yaml = "
branch: BRANCH1
chassis_id: SN-0042
auth: {id: branch1@example.net, psk: replace this example key}
controllers:
  - address: 192.0.2.1
    id: staging@example.net
    subnets: [10.255.0.0/24]
    remote_psk: replace the controller's key
wans: [{interface: eth1, vlan: 111, address: 198.51.100.7/24, gateway: 198.51.100.1}]
proposals: {ike: [aes256-sha256-ecp256], esp: [aes128gcm16]}
";
    let expected = vsup_rescue::snapshot::yaml_form::parse(Path::new("s"), yaml).unwrap();
    assert!(!recognises(yaml));
    for sample in [SET, BRACES] {
        assert!(recognises(sample));
        assert_eq!(snapshot(sample).unwrap(), expected);
    }
}

#[test]
fn what_a_terminal_adds_changes_nothing() {
    let wipe = "\x08".repeat(8);
    for sample in [SET, BRACES] {
        let before_each_line =
            |debris: &str| sample.replace('\n', &format!("\n{debris}")) + "[ok]\n";
        let session = format!(
            "Last login: it's \"today\n[admin@b1: ~] $ cli\nadmin@b1-cli> show configuration | nomore\n\
             {sample}[ok][2026-01-05 03:12:44]\n\n[edit]\nadmin@b1-cli(config)% "
        );
        let (head, tail) = sample.split_once("Harbour").unwrap();
        for capture in [
            session.clone().into_bytes(),
            format!("\u{feff}{}", session.replace('\n', "\r\n")).into(),
            session.replace('\n', "\r").into(),
            format!("\u{feff}{session}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            [head.as_bytes(), b"Z\xfcrich", tail.as_bytes()].concat(),
            before_each_line("\t  ").into(),
            before_each_line("--More--").into(),
            before_each_line("\x1b[7m--More--(42%)\x1b[27m\r\x1b[K").into(),
            before_each_line(&format!("--More--{wipe}        {wipe}")).into(),
            sample.replace("BRANCH1", "\x1b]0;title\x07BRANX\x08CH\x1b[0m1").into(),
        ] {
            assert_eq!(snapshot(capture), snapshot(sample));
        }
    }
}

#[test]
fn a_device_prefix_is_dropped_and_several_devices_need_a_choice() {
    let of = |name: &str| SET.replace("\nset ", &format!("\nset devices device {name} config "));
    let nested = format!("devices {{\n device a {{\n config {{\n{BRACES}}}\n}}\n}}\n");
    assert_eq!((snapshot(of("a")), snapshot(nested)), (snapshot(SET), snapshot(SET)));
    let both = of("a") + &of("b").replace("BRANCH1", "BRANCH2");
    assert!(snapshot(both.clone()).unwrap_err().contains("(a, b); give --device"));
    assert_eq!(&*with(&both, "--device b").snapshot.branch, "BRANCH2");
}

#[test]
fn a_capture_that_is_not_whole_is_refused() {
    let until =
        |sample: &str, end: &str| sample[..sample.find(end).unwrap() + end.len()].to_owned();
    for (capture, cause) in [
        (until(BRACES, "mod-none;\n"), "this { never closes"),
        (until(SET, "replace this"), "this quote never closes"),
        (until(SET, "group mod1"), "cut off inside this value"),
        (until(SET, "[ vni"), "inside a [ list"),
        (format!("{SET}--More--"), "at the pager"),
        (format!("{SET}Aborted: by user\n"), "aborted"),
        (format!("{SET}\0\0\0\0"), "NUL bytes"),
        (BRACES.replacen("interfaces {", "", 1), "closes nothing"),
        (BRACES.replace("SN-0042", "SN-\n0042"), "lacks its `;`"),
        (SET.replace("vlan-id 111", "description \"a"), "is not closed"),
        ("a {\n".repeat(65), "limit of 64"),
        ((0..20_001).map(|n| format!("{PROFILE}{n}\n")).collect(), "limit of 20000"),
    ] {
        let error = snapshot(capture).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_key_that_is_not_the_real_one_is_refused_and_not_repeated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "real\n").unwrap();
    for (key, cause) in [
        ("********", "masked"),
        ("<hidden>", "masked"),
        ("\"$8$c2VjcmV0\"", "encrypted"),
        ("c2VjcmV0 lost quotes", "several words"),
        ("“c2VjcmV0”", "quotes around"),
        ("\"\"", "empty"),
    ] {
        for capture in [SET.replace(KEY, key), BRACES.replace(KEY, key)] {
            let error = snapshot(capture.clone()).unwrap_err();
            assert!(error.contains(cause) && error.contains("--psk-file"), "{error}");
            assert!(!error.contains("c2VjcmV0"), "{error}");
            let mended = with(&capture, &format!("--psk-file {}", file.path().display()));
            assert_eq!(mended.snapshot.credential, Credential::Psk(psk("real")));
        }
    }
}

#[test]
fn one_error_names_every_flag_that_is_needed() {
    let capture = format!(
        "{PROFILE} vpn-type branch-staging-sdwan ike group mod99 transform aes256-sha256\n\
         {PROFILE} ipsec transform esp-rot13\nset interfaces vni-0/0 unit 0 family inet dhcp\n"
    );
    let error = import(capture, "").err().unwrap();
    let flags = "subnet branch chassis-id id psk-file controller-id remote-psk-file controller \
                 interface ike-proposal esp-proposal";
    assert!(error.starts_with("c: 11 problems:"), "{error}");
    for (line, flag) in error.split(". (").zip(flags.split(' ')) {
        assert!(line.contains(&format!("give --{flag}")), "{flag}: {line}");
    }
}

#[test]
fn the_name_picks_the_profile() {
    let pre = SET.replace("Staging", "Pre").replace("-staging-", "-prestaging-");
    let both = format!("{SET}{}", pre.replace("192.0.2.1", "192.0.2.9"));
    let dials = |flags| with(&both, flags).snapshot.controllers[0].address.to_string();
    assert_eq!(dials(""), "192.0.2.1");
    assert_eq!(dials("--name BRANCH-PRESTAGING"), "192.0.2.9");
    assert_eq!(dials("--profile Example/Pre"), "192.0.2.9");
    assert!(with(&pre, "").warnings[0].contains("using Example/Pre"));
    let twins = snapshot(format!("{SET}{}", SET.replace("Staging", "Twin"))).unwrap_err();
    assert!(twins.contains("--profile with one of: Example/Staging, Example/Twin"), "{twins}");
}

#[test]
fn equal_keys_give_no_remote_psk_and_weak_algorithms_a_warning() {
    let capture = SET.replace("the controller's", "this example").replace("mod19", "mod2");
    let imported = with(&capture, "--alarm-url http://10.255.0.1/");
    assert_eq!(imported.snapshot.controllers[0].remote_psk, None);
    assert_eq!(imported.warnings, ["proposal aes256-sha256-modp1024 is weak: modp1024"]);
}

#[test]
fn wans_follow_the_flags() {
    let both = import(SET, &format!("--interface vni-0/1=eth2 {FLAGS}")).unwrap().snapshot.wans;
    let both: Vec<_> = both.iter().map(|wan| format!("{wan} {}", wan.address)).collect();
    assert_eq!(both, ["eth1.111 198.51.100.7/24", "eth2 dhcp"]);
    assert_eq!(import(SET, "--subnet 10.255.0.0/24 --host-routes").unwrap().snapshot.wans, []);
    let unrouted = SET.replace("0.0.0.0/0", "203.0.113.0/24");
    assert!(snapshot(unrouted.clone()).unwrap_err().contains("give --gateway"));
    assert_eq!(Ok(with(&unrouted, "--gateway 198.51.100.1").snapshot), snapshot(SET));
}

#[test]
fn groups_without_transforms_get_the_usual_ones() {
    let imported = import(NO_TRANSFORM, OVER_HOST_ROUTES).unwrap();
    let Proposals { ike, esp } = imported.snapshot.proposals;
    assert_eq!([&*ike[0], &*esp[0]], ["aes256-sha256-ecp384"; 2]);
    assert!(imported.warnings.iter().any(|warning| warning.contains("names no `ike transform`")));
}

#[test]
fn every_transform_of_the_vendors_has_a_proposal() {
    let listing = |line: String| {
        import(format!("{NO_TRANSFORM}{PROFILE} {line}\n"), OVER_HOST_ROUTES)
            .unwrap()
            .snapshot
            .proposals
    };
    let ciphers_and_hashes = ["aes128", "aes256"].into_iter().flat_map(|cipher| {
        ["md5", "sha1", "sha256", "sha384", "sha512"].map(|hash| format!("{cipher}-{hash}"))
    });
    for name in ciphers_and_hashes.chain(["3des-md5".into(), "3des-sha1".into()]) {
        assert_eq!(*listing(format!("ike transform {name}")).ike[0], format!("{name}-ecp384"));
        assert_eq!(
            *listing(format!("ipsec transform esp-{name}")).esp[0],
            format!("{name}-ecp384")
        );
    }
    for (name, proposal) in [
        ("aes128-ctr-sha1", "aes128ctr-sha1"),
        ("aes128-ctr-xcbc", "aes128ctr-aesxcbc"),
        ("aes128-gcm", "aes128gcm16"),
        ("aes256-gcm", "aes256gcm16"),
        ("null-md5", "null-md5"),
    ] {
        assert_eq!(
            *listing(format!("ipsec transform esp-{name}")).esp[0],
            format!("{proposal}-ecp384")
        );
    }
}
