//! The examples that the package ships.

use crate::rig::*;

#[test]
fn every_yaml_example_is_valid() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
        let names = examples.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let names: Vec<_> = names.filter(|name| name.ends_with(".yaml")).collect();
        assert!(names.len() >= 4, "{names:?}");
        for name in names {
            println!("config/{name}");
            let example = shipped(&format!("config/{name}"));
            if name.starts_with("snapshot") {
                branch.import(&example);
            } else {
                branch.configure(&example);
                branch.vsup("check").succeeded();
            }
        }
    });
}
