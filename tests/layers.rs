//! Imports point one way, and the decisions stay pure.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::collections::BTreeSet;
use std::path::Path;

/// From the top down. A module may import those of its own layer and below, but never in a circle.
const LAYERS: [&[&str]; 5] = [
    &["main", "cli", "fuzz", "rotation_tests"],
    &["branch", "controller"],
    &["ipsec", "wan", "login", "alarm", "snapshot", "probe", "ipc", "systemd"],
    &["process", "store", "logging", "net"],
    &["config", "model", "sys"],
];

/// What the policies of both programs use.
const SHARED_RULES: [&str; 6] = [
    "ipsec/rounds.rs",
    "ipsec/route_list.rs",
    "alarm/queue.rs",
    "model/backoff.rs",
    "model/policy.rs",
    "model/retry_limiter.rs",
];

struct Source {
    /// Relative to `src`.
    path: String,
    code: String,
}

impl Source {
    fn module(&self) -> &str {
        self.path.split(['/', '.']).next().unwrap()
    }

    fn is_test(&self) -> bool {
        self.path.contains("tests")
    }

    /// The other top-level modules that it names, by `crate::` or by climbing with `super::`.
    fn imports(&self) -> BTreeSet<&'static str> {
        let depth = self.path.split('/').count() - usize::from(self.path.ends_with("mod.rs"));
        let roots = ["crate::".to_owned(), "super::".repeat(depth)];
        let paths = roots.iter().flat_map(|root| self.code.split(root.as_str()).skip(1));
        let names = paths.flat_map(|path| match path.strip_prefix('{') {
            Some(group) => words(group.split(';').next().unwrap()).collect::<Vec<_>>(),
            None => words(path).take(1).collect(),
        });
        let known = |name| LAYERS.concat().into_iter().find(|module| *module == name);
        names.filter_map(known).filter(|module| *module != self.module()).collect()
    }
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_')
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut pending, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            let path = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
            sources.push(Source { path, code: code.collect::<Vec<_>>().join("\n") });
        }
    }
    sources
}

fn layer(module: &str) -> usize {
    let found = LAYERS.iter().position(|layer| layer.contains(&module));
    found.unwrap_or_else(|| panic!("{module} belongs to no layer"))
}

#[test]
fn imports_point_down_and_form_no_circle() {
    let sources = sources();
    let mut edges = BTreeSet::new();
    for source in &sources {
        let own = layer(source.module());
        for import in source.imports() {
            assert!(layer(import) >= own, "{} imports {import}, from a higher layer", source.path);
            edges.insert((source.module(), import));
        }
    }
    for programs in [("branch", "controller"), ("controller", "branch")] {
        assert!(!edges.contains(&programs), "one program imports the other: {programs:?}");
    }
    assert!(edges.contains(&("branch", "ipsec")), "the scan finds no imports");
    while let Some(&(_, leaf)) =
        edges.iter().find(|(_, to)| edges.iter().all(|(from, _)| from != to))
    {
        edges.retain(|(_, to)| *to != leaf);
    }
    assert!(edges.is_empty(), "these imports form a circle: {edges:?}");
}

#[test]
fn the_scan_sees_every_way_to_write_an_import() {
    for (path, code) in [
        ("policy/a.rs", "use crate::store::Sealed;"),
        ("policy/a.rs", "use crate::{model::Moment, store};"),
        ("policy/a/b.rs", "super::super::super::store::write()"),
        ("policy/mod.rs", "use super::store;"),
    ] {
        assert!(
            Source { path: path.into(), code: code.into() }.imports().contains("store"),
            "{code}"
        );
    }
}

#[test]
fn the_policy_has_no_io_no_clock_and_no_tokio() {
    let impure = [
        "tokio",
        "nix",
        "libc",
        "tracing",
        "fs",
        "io",
        "thread",
        "env",
        "sys",
        "Instant",
        "SystemTime",
    ];
    let sources = sources();
    let shared = SHARED_RULES.map(|path| sources.iter().find(|it| it.path == path).expect(path));
    let policies = sources.iter().filter(|it| it.path.contains("policy/") && !it.is_test());
    for source in policies.chain(shared) {
        assert_eq!(
            words(&source.code).find(|word| impure.contains(word)),
            None,
            "in {}",
            source.path
        );
    }
}

#[test]
fn only_sys_is_unsafe() {
    assert!(include_str!("../Cargo.toml").contains("unsafe_code = \"deny\""));
    for source in sources().iter().filter(|source| source.module() != "sys") {
        // The compiler refuses it anywhere that does not name this lint.
        assert!(!words(&source.code).any(|word| word == "unsafe_code"), "{}", source.path);
    }
}
