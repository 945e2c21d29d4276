//! Checks that the sample of each plain JSON format can be read without losing a field.

use serde_json::Value;
use vsup_model::config::dirs::Dirs;
use vsup_model::journal::{Entry, Kind};
use vsup_model::time::WallTime;
use vsup_testing::samples::{assert_kept, samples};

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
        let stored: Value = sample.parse().unwrap();
        let mut opened = as_json(Dirs::last_used(&config).unwrap());
        opened["version"] = stored["version"].clone();
        assert_kept(&stored, &opened, "dirs");
    }
}
