//! Holds each format to its samples in `tests/formats`, named `KIND.VERSION[.REMARK]`.

use std::path::{Path, PathBuf};

use serde_json::Value;

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// The samples of every version. There must be one of the `current` version.
pub fn samples(kind: &str, current: u64) -> Vec<String> {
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
            for (item, kept) in items.iter().zip(kept) {
                assert_kept(item, kept, place);
            }
        }
        _ => assert_eq!(stored, opened, "{place} is lost"),
    }
}

/// Opens each sample of a sealed format as `$type`, and demands that no field is lost.
#[macro_export]
macro_rules! assert_samples_open_whole {
    ($format:expr, $type:ty) => {
        let text = $crate::samples::samples($format.kind, $format.version.into()).concat();
        // A change log's sample holds several seals.
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        for sample in lines.chunks(2).map(<[_]>::concat) {
            let stored = $format.open(sample.as_bytes()).unwrap();
            let opened = $format.open::<$type>(sample.as_bytes()).unwrap();
            let opened = serde_json::to_value(opened).unwrap();
            $crate::samples::assert_kept(&stored, &opened, $format.kind);
        }
    };
}

#[test]
#[should_panic(expected = "state.hold is lost")]
fn a_dropped_field_is_noticed() {
    assert_kept(&serde_json::json!({"hold": 1}), &serde_json::json!({"held": 1}), "state");
}
