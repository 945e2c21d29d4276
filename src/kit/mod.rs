//! Makes the rescue kit, and keeps it current. [`vsup_rescue::kit`] runs programs from it.

mod contents;
pub mod stand_in;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use contents::Contents;
use nix::sys::statvfs::statvfs;
use vsup_host::store::atomic;
use vsup_model::config::dirs::Dirs;
use vsup_rescue::kit::{Kit, SUMS, sums, view};

use crate::stamp::Stamp;

/// How much of the disk a new copy must leave free, for the state and the logs.
const SPARE_BYTES: u64 = 16 << 20;

#[derive(PartialEq, Eq)]
pub enum Checked {
    Current,
    /// The kit differs from the box, and a new copy waits for its drill.
    Drafted,
}

/// The kit that the box's files would make now.
struct Wanted {
    contents: Contents,
    /// The checksum of each file, by its path in the kit.
    sums: BTreeMap<PathBuf, String>,
}

/// Compares the kit with the box's files, and writes a draft if they differ.
pub fn check(dirs: &Dirs, charon: &Path) -> Result<Checked> {
    let kept = Kit::kept(&dirs.state);
    let draft = Kit::draft(&dirs.state);
    let stamp = stamp_of(&kept, charon);
    if stamp.is_noted(dirs, "kit") {
        return Ok(Checked::Current);
    }
    let wanted = Wanted::survey(charon)?;
    if wanted.is_in(&kept) {
        atomic::remove_dir_if_present(&draft.dir)?;
        stamp.note(dirs, "kit");
        return Ok(Checked::Current);
    }
    if !wanted.is_in(&draft) {
        let written = wanted.write(&draft, &kept);
        if written.is_err() {
            let _ = atomic::remove_dir_if_present(&draft.dir);
        }
        written.with_context(|| format!("cannot write {}", draft.dir.display()))?;
    }
    Ok(Checked::Drafted)
}

/// Makes the draft, which has passed its drill, the kit.
pub fn keep_draft(dirs: &Dirs) -> Result<()> {
    atomic::replace_dir(&Kit::draft(&dirs.state).dir, &Kit::kept(&dirs.state).dir)
}

pub fn remove(dirs: &Dirs) -> Result<()> {
    for kit in [Kit::draft(&dirs.state), Kit::kept(&dirs.state)] {
        atomic::remove_if_present(&kit.dir.join(SUMS))?;
        atomic::remove_dir_if_present(&kit.dir)?;
    }
    Ok(())
}

/// Covers the kit's files and their originals, so that a check-in need not read them all again.
fn stamp_of(kit: &Kit, charon: &Path) -> Stamp {
    let programs = contents::main_programs(charon).into_iter().map(|(_, program)| program);
    let listed = [SUMS, sums::SOURCES].map(|list| sums::listed(kit, list).unwrap_or_default());
    let listed = listed.into_iter().flatten().map(|(path, _)| kit.dir.join(path));
    Stamp::of(programs.chain(listed).chain([kit.bin()]))
}

impl Wanted {
    fn survey(charon: &Path) -> Result<Self> {
        let contents = Contents::survey(charon)?;
        let sum = |(path, source): (&PathBuf, &PathBuf)| Ok((path.clone(), sums::of(source)?));
        let sums = contents.files.iter().map(sum).collect::<Result<_>>()?;
        Ok(Self { contents, sums })
    }

    fn is_in(&self, kit: &Kit) -> bool {
        let is_link = |applet: &String| kit.bin().join(applet).is_symlink();
        let is_executable = |path: &PathBuf| {
            kit.dir.join(path).metadata().is_ok_and(|file| file.permissions().mode() & 0o100 != 0)
        };
        fs::read_to_string(kit.dir.join(SUMS)).is_ok_and(|list| list == self.list())
            && kit.dir.join(view::MOUNT_POINT).is_dir()
            && self.contents.applets.iter().all(is_link)
            && self.sums.keys().all(is_executable)
            && matches!(sums::damaged(kit), Ok(None))
    }

    fn list(&self) -> String {
        self.sums.iter().map(|(path, sum)| sums::line(sum, path)).collect()
    }

    /// Writes the files that have changed, and links those that have not to the ones in `kept`.
    fn write(&self, draft: &Kit, kept: &Kit) -> Result<()> {
        atomic::remove_dir_if_present(&draft.dir)?;
        fs::create_dir_all(draft.dir.join(view::MOUNT_POINT))?;
        let mut changed = Vec::new();
        let mut sources = String::new();
        for (path, source) in &self.contents.files {
            let sum = self.sums.get(path).context("a file has no checksum")?;
            let copy = draft.dir.join(path);
            let earlier = kept.dir.join(path);
            fs::create_dir_all(copy.parent().unwrap_or(&draft.dir))?;
            let is_unchanged = sums::of(&earlier).is_ok_and(|found| found == *sum);
            if !is_unchanged || fs::hard_link(&earlier, &copy).is_err() {
                changed.push((source, copy, sum));
            }
            if source != Path::new(contents::VSUP) {
                sources += &sums::line(sum, source);
            }
        }
        let sizes = changed.iter().flat_map(|(source, ..)| source.metadata());
        require_room(&draft.dir, sizes.map(|file| file.len()).sum())?;
        for (source, copy, sum) in changed {
            fs::copy(source, &copy)?;
            ensure!(sums::of(&copy)? == *sum, "{} has changed meanwhile", source.display());
        }
        for path in self.sums.keys() {
            fs::set_permissions(draft.dir.join(path), Permissions::from_mode(0o755))?;
        }
        for applet in &self.contents.applets {
            symlink("busybox", draft.bin().join(applet))?;
        }
        fs::write(draft.dir.join(sums::SOURCES), sources)?;
        Ok(fs::write(draft.dir.join(SUMS), self.list())?)
    }
}

fn require_room(dir: &Path, bytes: u64) -> Result<()> {
    let disk = statvfs(dir)?;
    let free = (disk.blocks_available() as u128).saturating_mul(disk.fragment_size() as u128);
    let needed = bytes + SPARE_BYTES;
    ensure!(free >= needed.into(), "it would leave less than {} MiB free", SPARE_BYTES >> 20);
    Ok(())
}
