//! The parsers that are vsup's own. `make fuzz` gives them to libFuzzer, and a test to seeded
//! mutations. Each panics if its parser breaks a rule.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    pub seeds: &'static [&'static [u8]],
}

pub const TARGETS: [Target; 10] = [
    Target {
        name: "vendor",
        run: vsup_versa::fuzz,
        seeds: &[include_bytes!("../../config/versa.set"), include_bytes!("../../config/versa.conf")],
    },
    Target { name: "env", run: vsup_host::process::env_file::fuzz, seeds: &[include_bytes!("../../tests/lab/data/app.env")] },
    Target {
        name: "notify",
        run: vsup_model::notice::fuzz,
        seeds: &[b"MAINPID=7\nREADY=1\nSTATUS=up\nWATCHDOG_USEC=9000000\nEXTEND_TIMEOUT_USEC=3599999999"],
    },
    Target {
        name: "sealed",
        run: vsup_host::store::sealed::fuzz,
        seeds: &[b"vsup test 1\n{\"a\":[1]}", include_bytes!("../../tests/formats/process.1")],
    },
    Target { name: "stream", run: vsup_rescue::ipsec::stream::fuzz, seeds: &[b"\0\x02\0\x03\xff\0\x05esp\0\x09\0\0\0\0ike"] },
    Target {
        name: "dhcp",
        run: dhcp,
        seeds: &[
            b"\x35\x01\x01\x3d\x0da@example.net\xff",
            b"ip=192.0.2.7\nsubnet=255.255.255.0\nrouter=192.0.2.1\ndns=192.0.2.1 192.0.2.2\n\
              serverid=192.0.2.1\nstaticroutes=198.51.100.0/24 192.0.2.9",
        ],
    },
    Target {
        name: "ipv6",
        run: vsup_rescue::wan::ipv6::fuzz,
        seeds: &[
            b"\x86\0\0\0\x40\xc0\x07\x08\0\0\0\0\0\0\0\0\
              \x03\x04\x40\xc0\0\0\x0e\x10\0\0\x0e\x10\0\0\0\0\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\0\
              \x19\x03\0\0\0\0\x0e\x10\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01\
              \x26\x02\x07\x08\0\x64\xff\x9b\0\0\0\0\0\0\0\0",
            b"\0\x02\0\x02id\0\x03\0\x28vsup\0\0\0\0\0\0\0\0\0\x05\0\x18\
              \x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x07\0\0\x0e\x10\0\0\x0e\x10",
        ],
    },
    Target {
        name: "control",
        run: control,
        seeds: &[
            br#""status""#,
            br#"{"reload_service":"app"}"#,
            br#"{"order":{"hold":{"secs":60,"nanos":0}}}"#,
            br#"{"order":{"change":{"begin":{"paths":["/etc/a"],"within":{"secs":600,"nanos":0},"undo":"true","auto":true}}}}"#,
            br#"{"clear":{"branch":"A","alarm":"branch-silent","who":"noc"}}"#,
            br#"{"summon":{"branch":"A","length":{"secs":3600,"nanos":0},"who":"noc"}}"#,
        ],
    },
    Target {
        name: "heartbeat",
        run: vsup_model::heartbeat::fuzz,
        seeds: &[b"\0\0\0\x3c\x01\x02offertagcookie78summons"],
    },
    Target {
        name: "join",
        run: vsup_model::join::fuzz,
        seeds: &[br#"{"hardware":{"serial":"SN-1","model":"Box","macs":["02:00:00:00:00:01"]},"disk_of":"B1",
            "key":"0000000000000000000000000000000000000000000000000000000000000000"}"#],
    },
];

fn dhcp(input: &[u8]) {
    vsup_controller::fuzz_dhcp(input);
    vsup_rescue::wan::dhcp::fuzz(input);
}

fn control(input: &[u8]) {
    request::<vsup_branch::branch::protocol::Request>(input);
    request::<vsup_controller::Request>(input);
}

/// A request that a daemon has understood must mean the same once it is written and read again.
fn request<Request: Serialize + DeserializeOwned>(input: &[u8]) {
    let again =
        |bytes: &[u8]| serde_json::to_vec(&serde_json::from_slice::<Request>(bytes).ok()?).ok();
    if let Some(understood) = again(input) {
        assert_eq!(again(&understood), Some(understood));
    }
}

#[test]
fn every_parser_keeps_its_rules_under_seeded_mutations() {
    for Target { name, run, seeds } in TARGETS {
        for seed in vsup_testing::seeds(0..2000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut input = rng.choice(seeds).unwrap().to_vec();
            for _ in 0..rng.usize(..6) {
                let start = rng.usize(..=input.len());
                let from = rng.usize(..=input.len());
                let end = input.len().min(start + rng.usize(..4));
                let piece = if rng.bool() {
                    vec![rng.u8(..)]
                } else {
                    input[from..].iter().take(rng.usize(..20)).copied().collect()
                };
                input.splice(start..end, piece);
            }
            assert!(std::panic::catch_unwind(|| run(&input)).is_ok(), "{name}, VSUP_SEEDS={seed}");
        }
    }
}
