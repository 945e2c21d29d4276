use std::path::{Path, PathBuf};
use std::process::Command;

use vsup_model::config::dirs::Dirs;

use super::{Exempt, Saved};

struct Scene {
    _directory: tempfile::TempDir,
    home: PathBuf,
    exempt: Exempt,
}

impl Scene {
    fn new(script: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().canonicalize().unwrap();
        let own = |name| home.join("etc").join(name);
        let dirs = Dirs { state: own("state"), run: own("run"), log: own("log") };
        let scene =
            Self { exempt: Exempt::new(&dirs, &own("vsup.yaml")), home, _directory: directory };
        scene.sh(&format!("mkdir etc; {script}"));
        scene
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let ran =
            Command::new("sh").arg("-ec").arg(script).current_dir(&self.home).output().unwrap();
        assert!(ran.status.success(), "{ran:?}");
        String::from_utf8_lossy(&ran.stdout).into_owned()
    }

    fn save(&self, paths: &[&str]) -> anyhow::Result<(Saved, Vec<String>)> {
        let paths: Vec<_> = paths.iter().map(|path| self.home.join(path)).collect();
        let (saved, warnings) = Saved::take(&paths, &self.exempt, &self.home.join("copies"))?;
        Ok((serde_json::from_str(&serde_json::to_string(&saved)?)?, warnings))
    }

    fn restore(&self, saved: &Saved) -> Vec<String> {
        let [copies, rejected] = ["copies", "rejected"].map(|name| self.home.join(name));
        saved.restore(&self.exempt, &copies, &rejected).unwrap().failures
    }

    fn listing(&self) -> String {
        self.sh("find etc -printf '%p %y %m %U:%G %l' -type f -printf ' %n ' -exec cksum {} ';' \
                 -o -printf '\n' | sort")
    }

    fn rejected(&self, path: &str) -> String {
        self.sh(&format!("cat rejected{}/{path}", self.home.display()))
    }
}

const KINDS: [&str; 6] = [
    ":",
    "echo one >etc/x; chmod 4750 etc/x",
    "echo two >etc/x; chown 7:8 etc/x",
    "ln -s fixed etc/x; chown -h 7:8 etc/x",
    "ln etc/fixed etc/x",
    "mkdir -p etc/x/y; chmod 710 etc/x; echo deep >etc/x/y/\"$(printf 'a\\n\\377')\"",
];

#[test]
fn each_kind_of_file_comes_back_in_place_of_each_other() {
    for (before, after) in KINDS.iter().flat_map(|before| KINDS.map(|after| (before, after))) {
        let scene = Scene::new(&format!("echo fixed >etc/fixed; {before}"));
        let listing = scene.listing();
        let (saved, _) = scene.save(&["etc"]).unwrap();
        assert_eq!(saved.stamp(&scene.exempt).unwrap(), saved.stamp);
        scene.sh(&format!("rm -rf etc/x; {after}"));
        assert!(*before == after || saved.stamp(&scene.exempt).unwrap() != saved.stamp);
        for _ in 0..2 {
            assert_eq!(scene.restore(&saved), [""; 0], "{before}, then {after}");
            assert_eq!(scene.listing(), listing, "{before}, then {after}");
        }
    }
}

#[test]
fn what_was_changed_or_added_is_kept_and_vsups_own_files_are_left_alone() {
    let scene =
        Scene::new("mkdir etc/state; echo old | tee etc/a etc/state/s >etc/.vsup.yaml.paths");
    let (saved, _) = scene.save(&["etc", "etc/a", "new/file"]).unwrap();
    scene.sh("mkdir new; echo new | tee etc/a etc/b etc/state/s new/file >etc/.vsup.yaml.paths");
    assert_eq!(scene.restore(&saved), [""; 0]);
    assert_eq!(scene.sh("cat etc/a etc/state/s etc/.vsup.yaml.paths; ls new"), "old\nnew\nnew\n");
    assert_eq!(["etc/a", "etc/b", "new/file"].map(|path| scene.rejected(path)), ["new\n"; 3]);
}

#[test]
fn a_named_link_brings_its_file_and_other_names_of_a_file_see_the_old_content() {
    let scene = Scene::new("echo old >real; ln real other; ln -s ../real etc/link; ln -s etc dir");
    let (saved, warnings) = scene.save(&["etc/link", "dir"]).unwrap();
    assert!(warnings.concat().contains("only the link is saved"), "{warnings:?}");
    scene.sh("echo new >etc/link; rm -r etc");
    assert_eq!(scene.restore(&saved), [""; 0]);
    assert_eq!(scene.sh("cat etc/link other"), "old\nold\n");
}

#[test]
fn a_link_on_the_way_to_a_named_path_comes_back() {
    for named in ["current/file", "current/"] {
        let scene =
            Scene::new("mkdir v1 v2; echo old >v1/file; echo new >v2/file; ln -s v1 current");
        let (saved, _) = scene.save(&[named]).unwrap();
        scene.sh("ln -sfn v2 current");
        assert_eq!(scene.restore(&saved), [""; 0]);
        assert_eq!(scene.sh("cat current/file v2/file"), "old\nnew\n");
    }
}

#[test]
fn extended_attributes_come_back() {
    let scene = Scene::new("echo old >etc/a");
    let file = scene.home.join("etc/a");
    xattr::set(&file, "user.old", b"1").unwrap();
    let (saved, _) = scene.save(&["etc/a"]).unwrap();
    scene.sh("rm etc/a; echo old >etc/a");
    xattr::set(&file, "user.new", b"2").unwrap();
    assert_eq!(scene.restore(&saved), [""; 0]);
    let value = |name| xattr::get(&file, name).unwrap();
    assert_eq!([value("user.old"), value("user.new")], [Some(b"1".into()), None]);
}

#[test]
fn a_parent_that_has_become_a_link_and_a_damaged_copy_each_fail_alone() {
    let scene = Scene::new("mkdir etc/d other; echo old | tee etc/d/a etc/b other/a >etc/c");
    let (saved, _) = scene.save(&["etc/d/a", "etc/b", "etc/c"]).unwrap();
    scene.sh("rm -r etc/d; ln -s ../other etc/d; echo new | tee other/a etc/b >etc/c
              echo damaged >copies$PWD/etc/b");
    let failures = scene.restore(&saved).concat();
    assert!(
        failures.contains("is now a link") && failures.contains("copy is damaged"),
        "{failures}"
    );
    assert_eq!(scene.sh("cat other/a etc/b etc/c"), "new\nnew\nold\n");
}

#[test]
fn what_cannot_be_saved_is_refused_with_nothing_written() {
    let scene = Scene::new(
        "mkfifo pipe; truncate -s 65M large; mkdir many; cd many; seq 10000 | xargs touch",
    );
    for (path, cause) in [
        ("pipe", "no file, directory or link"),
        ("large", "more than 64 MiB"),
        ("many", "more than 10000 files"),
        ("etc/state/x", "vsup's own"),
        ("/proc/sys/net", "the kernel's"),
        ("/", "name the files"),
    ] {
        let error = format!("{:#}", scene.save(&[path]).unwrap_err());
        assert!(error.contains(cause), "{error}");
        assert!(!Path::exists(&scene.home.join("copies")));
    }
}

#[test]
fn each_link_of_a_chain_comes_back_and_so_does_the_absence_of_its_target() {
    let scene = Scene::new("ln -s middle etc/link; ln -s ../etc/absent etc/middle");
    let listing = scene.listing();
    let (saved, _) = scene.save(&["etc/link"]).unwrap();
    scene.sh("echo new >etc/link; ln -sf elsewhere etc/middle");
    assert_eq!((scene.restore(&saved), scene.listing()), (vec![], listing));
}

#[test]
fn a_removed_parent_comes_back_as_it_was_and_a_new_pipe_stays() {
    let scene =
        Scene::new("mkdir -m 700 etc/private etc/d; chown 7:8 etc/private; : >etc/private/k");
    let (saved, _) = scene.save(&["etc/private/k", "etc/d"]).unwrap();
    scene.sh("mkfifo etc/d/pipe");
    let listing = scene.listing();
    scene.sh("rm -r etc/private");
    assert_eq!((scene.restore(&saved), scene.listing()), (vec![], listing));
}

#[test]
fn an_added_file_that_is_too_large_to_copy_is_kept_all_the_same() {
    let scene = Scene::new(":");
    let (saved, _) = scene.save(&["etc"]).unwrap();
    scene.sh("echo data >etc/large; truncate -s 70M etc/large");
    assert_eq!((scene.restore(&saved), scene.sh("ls etc")), (vec![], String::new()));
    assert_eq!(scene.rejected("etc/large").len(), 70 << 20);
}

#[test]
fn a_running_program_with_two_names_is_replaced() {
    let scene = Scene::new("echo old >etc/app; ln etc/app other");
    let (saved, _) = scene.save(&["etc"]).unwrap();
    scene.sh("cat /bin/sleep >etc/app; chmod +x etc/app");
    let mut program = Command::new(scene.home.join("etc/app")).arg("60").spawn().unwrap();
    let failures = scene.restore(&saved);
    program.kill().and_then(|()| program.wait()).unwrap();
    assert_eq!((failures, scene.sh("cat etc/app")), (vec![], "old\n".into()));
}
