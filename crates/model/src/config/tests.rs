use std::path::Path;
use std::time::{Duration, Instant};

use super::*;

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(Path::new("vsup.yaml"), text).map_err(|error| error.to_string())
}

fn with_service(lines: &str) -> String {
    format!("services:\n  app:\n    command: [/bin/app]\n{lines}")
}

#[test]
fn only_the_command_is_required() {
    let config = parse(&with_service("")).unwrap();
    assert_eq!(config.dirs.state, Path::new("/var/lib/vsup"));
    assert_eq!((config.maintenance.restarts, config.maintenance.window.as_secs()), (4, 900));
    assert!(config.services[0].critical);
    assert_eq!(config.services[0].start_timeout, Duration::from_secs(90));
}

#[test]
fn each_mistake_gets_its_line_and_a_fix() {
    let cases = [
        ("    critcal: false\n", "vsup.yaml:4:", "did you mean `critical`?"),
        ("    command: [b]\n", "vsup.yaml:4:", "duplicate key `command`; keep one"),
        ("  app:\n    command: [b]\n", "vsup.yaml:4:", "duplicate key `app`"),
        ("    critical: maybe\n", "vsup.yaml:4:", "write true or false"),
        ("    start_timeout: 90\n", "vsup.yaml:4:", "a number and a unit"),
        ("    user:\n", "vsup.yaml:4:", "the value is empty"),
        ("    type: daemon\n    needs: [db]\n", "vsup.yaml:5:", "no service `db`"),
        ("    needs: app\n", "vsup.yaml:4:", "app -> app is a cycle"),
        ("    stop:\n      signal: TREM\n", "vsup.yaml:5:", "such as TERM"),
        ("    stop:\n      kill: every\n", "vsup.yaml:5:", "use one of all, main"),
        ("    health: {every: 1s}\n", "vsup.yaml:4:", "exactly one of"),
        ("    type: oneshot\n    ready: notify\n", "vsup.yaml:5:", "remove this key"),
        ("  db:\n    critical: true\n", "vsup.yaml:4:", "`command` is missing"),
        ("    after: app\n", "vsup.yaml:4:", "app -> app is a cycle"),
        ("    reload: HOP\n", "vsup.yaml:4:", "not a signal"),
        ("    unit: app\n", "vsup.yaml:3:", "set ExecStart= there"),
        ("  db:\n    unit: db\n    user: x\n", "vsup.yaml:6:", "remove this key, and set User="),
        ("  db:\n    unit: db.socket\n", "vsup.yaml:5:", "name a .service"),
        ("  db:\n    unit: db@.service\n", "vsup.yaml:5:", "name an instance"),
        ("  db:\n    unit: --all\n", "vsup.yaml:5:", "not the name of a unit"),
        ("  a: {unit: db}\n  b: {unit: db.service}\n", "vsup.yaml:5:", "a watches this unit too"),
        ("  ../x:\n    command: a\n", "vsup.yaml:4:", "not a valid name"),
        ("\tuser: x\n", "vsup.yaml:4:", "indent with spaces"),
        ("maintenance:\n  restarts: 0\n", "vsup.yaml:5:", "from 1 up"),
        ("reserved_memory: max\n", "vsup.yaml:4:", "write a size"),
        ("run_dir: run\n", "vsup.yaml:4:", "start it with /"),
        ("    runtime_dir: vsup\n", "vsup.yaml:4:", "vsup's own /run/vsup"),
        ("    runtime_dir: /tmp\n", "vsup.yaml:4:", "directory of its own"),
    ];
    for (lines, place, fix) in cases {
        let error = parse(&with_service(lines)).unwrap_err();
        assert!(error.starts_with(place) && error.contains(fix), "{lines:?} gave {error}");
    }
}

#[test]
fn errors_never_repeat_a_secret() {
    for lines in [
        "    env: TOKEN=hunter2\n",
        "    env: [TOKEN=hunter2]\n",
        "    env: {TOKEN=hunter2}\n",
        "    env: {TOKEN: a,hunter2}\n",
        "    env: {TOKEN: [hunter2]}\n",
        "    health: {http: 'htp://u:hunter2@example.net'}\n",
    ] {
        let error = parse(&with_service(lines)).unwrap_err();
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn errors_never_repeat_the_part_of_a_proxys_password_that_a_comma_has_cut_off() {
    for proxy in ["u:a,hunter2@proxy.example.net:3128", "u:a,hunter2,b@proxy.example.net:3128"] {
        let text = format!("wans: [{{interface: wan0, proxy: {proxy}}}]");
        let parsed = super::yaml::parse("s.yaml".as_ref(), &text, |_: serde_yaml::Value| Ok(()));
        let error = parsed.unwrap_err().to_string();
        assert!(error.starts_with("s.yaml:1: wans[0]: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_words_in_a_bad_value_do_not_choose_the_advice() {
    let error = parse(&with_service("    start_timeout: a while longer\n")).unwrap_err();
    assert!(error.ends_with("such as 500ms, 30s or 15m"), "{error}");
}

#[test]
fn an_inherited_delay_gives_way_to_the_services_own() {
    let delays = |own: &str| {
        let service = with_service(&format!("    restart: {{{own}}}\n"));
        let config = parse(&format!("restart: {{delay: 5s, max_delay: 20s}}\n{service}"))?;
        let restart = config.services[0].restart;
        Ok::<_, String>((restart.delay.as_secs(), restart.max_delay.as_secs()))
    };
    assert_eq!(delays(""), Ok((5, 20)));
    assert_eq!(delays("delay: 30s"), Ok((30, 30)));
    assert_eq!(delays("max_delay: 2s"), Ok((2, 2)));
    assert!(delays("delay: 3s, max_delay: 2s").unwrap_err().contains("shorter than delay"));
}

#[test]
fn values_that_look_like_numbers_keep_their_spelling() {
    let text = "services:\n  007:\n    command: [app, 0x10, 1.50, no]\n    env: {PIN: 0042}\n";
    let config = parse(text).unwrap();
    let service = &config.services[0];
    assert_eq!(&*service.name, "007");
    assert_eq!(service.run().unwrap().command.arguments, ["0x10", "1.50", "no"]);
    assert_eq!(service.run().unwrap().context.env[0].1.reveal(), "0042");
}

#[test]
fn a_file_cut_off_before_its_services_is_invalid() {
    for text in ["", "# vsup\n", "run_dir: /run/x\n", "services:\n", "services:\n  app:\n"] {
        assert!(parse(text).is_err(), "{text:?}");
    }
    assert!(parse("services: {}").unwrap().services.is_empty());
}

#[test]
fn services_come_after_what_they_need() {
    let text = "services:\n  a: {command: x, needs: [c]}\n  b: {command: x}\n  c: {command: x}\n";
    let config = parse(text).unwrap();
    let names: Vec<&str> = config.services.iter().map(|service| &*service.name).collect();
    assert_eq!(names, ["c", "a", "b"]);
}

#[test]
fn oversized_shapes_are_refused_quickly() {
    let mut aliases = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        let previous = vec![format!("*a{}", level - 1); 9].join(", ");
        aliases += &format!("a{level}: &a{level} [{previous}]\n");
    }
    let long_alias = format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(100_000));
    let many: String = (0..1001).map(|n| format!("  s{n}: {{command: x}}\n")).collect();
    let cases = [
        (aliases, "aliases"),
        (long_alias, "aliases"),
        ("[".repeat(1 << 20), "limit of 64"),
        (format!("a: {}1{}", "[".repeat(70), "]".repeat(70)), "limit of 64"),
        (format!("services:\n{many}"), "the limit is 1000"),
    ];
    for (text, cause) in cases {
        let started = Instant::now();
        let error = parse(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
        assert!(started.elapsed() < Duration::from_secs(10), "{cause}");
    }
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let text = "services:\r\n  app:\r\n    command: [/bin/é]\r\n";
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| {
        format!("{mark}{text}").encode_utf16().flat_map(bytes).collect::<Vec<u8>>()
    };
    let saved = [
        format!("\u{feff}{text}").into_bytes(),
        utf16("\u{feff}", u16::to_le_bytes),
        utf16("\u{feff}", u16::to_be_bytes),
    ];
    for bytes in saved {
        let text = input::text_of(Path::new("f"), &bytes).unwrap();
        assert_eq!(parse(&text).unwrap().services[0].run().unwrap().command.program, "/bin/é");
    }
    let latin1 = input::text_of(Path::new("f"), b"a: b\nc: \xe9\n").unwrap_err();
    assert_eq!(latin1.to_string(), "f:2: the text is not UTF-8; save the file as UTF-8");
    let unmarked = input::text_of(Path::new("f"), &utf16("", u16::to_le_bytes)).unwrap_err();
    assert!(unmarked.to_string().ends_with(" as UTF-8"), "{unmarked}");
}

#[test]
fn numbers_and_booleans_may_be_quoted_as_templates_write_them() {
    let text = "maintenance: {restarts: \"4\", send_output: 'True'}
tunnel: {any_port: 'true'}
services:
  app: {command: x, critical: 'false', owns_wan: 'true', health: {exec: x, failures: '2'}}";
    let read = |text: &str| format!("{:?}", Config::parse("vsup.yaml".as_ref(), text).unwrap());
    assert_eq!(read(text), read(&text.replace(['"', '\''], "")));
    let error = Config::parse("vsup.yaml".as_ref(), &text.replace("'2'", "'0'")).unwrap_err();
    assert!(error.to_string().starts_with("vsup.yaml:4:"), "{error}");
}

#[test]
fn the_seventeenth_consumer_is_refused_before_any_later_one_is_looked_at() {
    let hooks: String = (0..17).map(|n| format!("  - webhook: http://192.0.2.1/{n}\n")).collect();
    let text = with_service(&format!("alarms:\n{hooks}  - webhook: http://192.0.2.1/0\n"));
    assert!(parse(&text).unwrap_err().to_string().contains("list at most 16"));
}
