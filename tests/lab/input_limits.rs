//! Input at and past its limits, through the real binary.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::intake::{connect_to_intake, event, post};
use crate::rig::*;

#[test]
fn a_config_of_1_mib_loads_and_one_byte_more_is_refused() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        let pid = branch.running("app");
        let config = read("branch/vsup.yaml");
        let pad_to = |bytes: usize| {
            write("branch/vsup.yaml", config.clone() + &"#".repeat(bytes - config.len()))
        };
        pad_to(1 << 20);
        branch.vsup("reload").succeeded();
        pad_to((1 << 20) + 1);
        for command in ["check", "reload"] {
            branch.vsup(command).refused(78, "exceeds the limit of 1 MiB");
        }
        assert_eq!(branch.running("app"), pid);
    });
}

#[test]
fn a_log_line_over_64_kib_is_split_and_loses_nothing() {
    lab(|| {
        let lines = ["a".repeat(64 << 10), "b".repeat((128 << 10) + 5), "end\n".into()];
        write("lines", lines.join("\n"));
        let branch = Branch::started("services: {app: {command: 'cat /run/lab/lines; sleep 600'}}");
        until("the last line", || branch.vsup("logs app").out.ends_with(" end\n"));
        let logged = branch.json("logs app");
        let lengths =
            logged.as_array().unwrap().iter().map(|entry| entry["line"].as_str().unwrap().len());
        assert_eq!(lengths.collect::<Vec<_>>(), [64 << 10, 64 << 10, 64 << 10, 5, 3]);
    });
}

#[test]
fn a_key_file_that_ends_in_a_newline_opens_the_tunnel() {
    lab(|| {
        let _staging = staging();
        let branch = Branch::started(Branch::APP);
        for ending in ["\n", "\r\n"] {
            write("key", format!("{KEY}{ending}"));
            branch.import(&SNAPSHOT.replace(&format!("psk: {KEY}"), "psk_file: key"));
            assert!(branch.json("drill")["management_ip"].is_string());
        }
    });
}

#[test]
fn slow_clients_of_the_intake_keep_nobody_out_and_are_dropped() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let _branch = controller.called_by("A", Host::BRANCH);
        let start = "POST /v1/alarms HTTP/1.1\r\nhost: lab\r\n";
        let beginnings =
            [format!("{start}slow: "), format!("{start}content-length: 60000\r\n\r\n")];
        let begin = |beginning: &String| {
            let mut client = connect_to_intake();
            client.write_all(beginning.as_bytes()).unwrap();
            client.set_nonblocking(true).unwrap();
            client
        };
        let mut slow: Vec<_> = beginnings.iter().cycle().take(60).map(begin).collect();
        assert_eq!(post(&Host::BRANCH, "-m 15", event("A", "10.255.64.1", 1, "raised")), 200);

        let is_served = |client: &mut TcpStream| {
            let waits = client
                .read(&mut [0])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
            waits && client.write_all(b" ").is_ok()
        };
        slow.retain_mut(is_served);
        assert!(!slow.is_empty());
        until_ok("clients that trickle to be dropped", Duration::from_secs(60), || {
            slow.retain_mut(is_served);
            if slow.is_empty() { Ok(()) } else { Err(slow.len()) }
        });
    });
}
