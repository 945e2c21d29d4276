//! Holds each format to its samples in `tests/formats`, named `KIND.VERSION[.REMARK]`.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::sealed::Format;
use crate::config::dirs::Dirs;
use crate::model::journal::{Entry, Kind};
use crate::model::time::WallTime;

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// The samples of every version. There must be one of the `current` version.
fn samples(kind: &str, current: u64) -> Vec<String> {
    let named = |path: &Path, start: &str| {
        format!("{}.", path.file_name().unwrap().display()).starts_with(start)
    };
    let mut files = files_under(in_project("tests/formats"));
    files.retain(|path| named(path, &format!("{kind}.")));
    let is_current = |path: &PathBuf| named(path, &format!("{kind}.{current}."));
    assert!(files.iter().any(is_current), "add the sample tests/formats/{kind}.{current}");
    files.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

/// A later release may add fields, but may drop or change none.
pub fn assert_kept(stored: &Value, opened: &Value, place: &str) {
    match (stored, opened) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, field) in fields {
                assert_kept(field, &opened[name], &format!("{place}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(kept)) if items.len() == kept.len() => {
            items.iter().zip(kept).for_each(|(item, kept)| assert_kept(item, kept, place));
        }
        _ => assert_eq!(stored, opened, "{place} is lost"),
    }
}

impl Format {
    pub fn assert_samples_open_whole<T: Serialize + DeserializeOwned>(self) {
        let text = samples(self.kind, self.version.into()).concat();
        // A change log's sample holds several seals.
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        for sample in lines.chunks(2).map(<[_]>::concat) {
            let opened = serde_json::to_value(self.open::<T>(sample.as_bytes()).unwrap()).unwrap();
            assert_kept(&self.open(sample.as_bytes()).unwrap(), &opened, self.kind);
        }
    }
}

#[test]
fn every_format_is_held_to_its_samples() {
    let files = files_under(in_project("src")).into_iter();
    let code: String = files
        .filter(|path| !path.starts_with(in_project("src/store")))
        .map(|path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned())
        .collect();
    let formats = code.matches(" Format { kind").count();
    let tested = code.matches(".assert_samples_open_whole::<").count();
    assert_eq!(formats, tested, "each format must test its samples");
    assert!(formats >= 12, "the scan finds only {formats} formats");
}

#[test]
#[should_panic(expected = "state.hold is lost")]
fn a_dropped_field_is_noticed() {
    assert_kept(&serde_json::json!({"hold": 1}), &serde_json::json!({"held": 1}), "state");
}

#[test]
fn journal_samples_open_whole() {
    let version = Entry::new(WallTime(0), Kind::Mode, "").version;
    for line in samples("events", version.into()).concat().lines() {
        let opened = serde_json::to_value(serde_json::from_str::<Entry>(line).unwrap()).unwrap();
        assert_kept(&serde_json::from_str(line).unwrap(), &opened, "events");
    }
}

#[test]
fn samples_of_the_note_on_directories_open_whole() {
    let as_json = |dirs: Dirs| serde_json::from_slice::<Value>(&dirs.as_note().unwrap()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("vsup.yaml");
    for sample in samples("dirs", as_json(Dirs::branch())["version"].as_u64().unwrap()) {
        std::fs::write(Dirs::note_path(&config), &sample).unwrap();
        let (stored, mut opened): (Value, _) =
            (sample.parse().unwrap(), as_json(Dirs::last_used(&config).unwrap()));
        opened["version"] = stored["version"].clone();
        assert_kept(&stored, &opened, "dirs");
    }
}
