//! Saves copies of files before a config change, so that the change can be undone. If the paths
//! cannot be saved, fails before writing any copy.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::statvfs;
use vsup_model::text::fingerprint;

use super::entry::{Entry, sha256};
use super::places::Places;
use super::{
    Attributes, Exempt, Item, Kind, MAX_BYTES, MAX_ITEMS, Saved, sync_file_system, within,
};
use crate::store::atomic::Durability;
use crate::store::mounts::resolved;
use crate::store::{atomic, if_present};

const BLOCK: u64 = 4096;
/// The disk space that a save requires in addition to the copies. It is for the record of the
/// config change, and for the state that vsup writes during the change.
const SPARE_BYTES: u64 = 1 << 20;
/// The most symlinks to follow, which matches the kernel's limit.
const MAX_LINKS: usize = 40;
const KERNEL_DIRS: [&str; 3] = ["/proc", "/sys", "/dev"];

type Listing = Vec<(PathBuf, Option<Metadata>)>;

impl Saved {
    /// Saves the `named` paths, with their content copied into the directory `copies`. Returns the
    /// saved metadata and any warnings. The copies are synced to disk when this returns.
    pub fn take(named: &[PathBuf], exempt: &Exempt, copies: &Path) -> Result<(Self, Vec<String>)> {
        let mut roots = Vec::new();
        let mut warnings = Vec::new();
        for path in named {
            let added = add_roots(path, exempt, &mut roots, &mut warnings);
            added.with_context(|| format!("cannot save {}", path.display()))?;
        }
        roots.sort();
        roots.dedup_by(|later, earlier| later.starts_with(earlier));
        let parents: BTreeSet<_> = roots.iter().flat_map(|root| root.ancestors().skip(1)).collect();
        let parents = parents.into_iter().filter(|parent| parent.is_dir()).filter_map(|parent| {
            Some((parent.into(), Attributes::of(&File::open(parent).ok()?).ok()?))
        });
        let mut saved = Self {
            parents: parents.collect(),
            places: Places::around(&roots.iter().map(PathBuf::as_path).collect::<Vec<_>>())?,
            roots: roots.into_iter().map(Into::into).collect(),
            ..Self::default()
        };
        let listing = saved.list(exempt)?;
        ensure!(
            listing.len() <= MAX_ITEMS,
            "the paths hold more than {MAX_ITEMS} files; name fewer"
        );
        require_room(&listing, copies)?;
        saved.stamp = stamp(&listing);
        let mut names = HashMap::new();
        for (path, metadata) in listing {
            let kind = match metadata {
                None => Ok(Kind::Absent),
                Some(file) => match names.entry((file.dev(), file.ino())).or_insert(path.clone()) {
                    first if file.is_file() && *first != path => {
                        Ok(Kind::HardLink(first.clone().into()))
                    }
                    _ => copy(&path, &file, copies),
                },
            };
            let kind = kind.with_context(|| format!("cannot save {}", path.display()))?;
            saved.items.push(Item { path: path.into(), kind });
        }
        sync_file_system(copies)?;
        Ok((saved, warnings))
    }

    /// A fingerprint that changes whenever anything at the saved paths changes.
    pub fn stamp(&self, exempt: &Exempt) -> Result<u64> {
        Ok(stamp(&self.list(exempt)?))
    }

    /// Lists everything at and below the saved top-level paths, each item after its parent
    /// directory. Stops once the list is longer than `MAX_ITEMS`.
    fn list(&self, exempt: &Exempt) -> Result<Listing> {
        let mut pending: Vec<_> = self.roots.iter().rev().map(PathBuf::from).collect();
        let mut listing = Listing::new();
        while listing.len() <= MAX_ITEMS
            && let Some(path) = pending.pop()
        {
            let context = || format!("cannot read {}", path.display());
            let metadata = if_present(path.symlink_metadata()).with_context(context)?;
            if metadata.as_ref().is_some_and(Metadata::is_dir) {
                let children = Entry::at(&path).and_then(|entry| entry.children(&path));
                let children = children.with_context(context)?.into_iter().rev();
                pending.extend(children.filter(|child| !exempt.has(child)));
            }
            listing.push((path, metadata));
        }
        Ok(listing)
    }
}

/// Adds `named` to the paths to save. If it is a symlink to a file, adds the target too, because an
/// editor writes through the link.
fn add_roots(
    named: &Path,
    exempt: &Exempt,
    roots: &mut Vec<PathBuf>,
    warnings: &mut Vec<String>,
) -> Result<()> {
    ensure!(named.is_absolute(), "the path is not absolute");
    let enters = named.as_os_str().as_encoded_bytes().ends_with(b"/");
    let root = match named.parent().zip(named.file_name()) {
        Some((parent, name)) if !enters => resolved(parent).join(name),
        Some(_) | None => resolved(named),
    };
    let is_kernels = |path: &Path| {
        KERNEL_DIRS.iter().any(|dir| path.starts_with(dir)) && !path.starts_with("/dev/shm")
    };
    ensure!(root.parent().is_some(), "name the files that the change touches");
    ensure!(!is_kernels(&root), "it is the kernel's; put it back with --undo");
    ensure!(!exempt.has(&root), "it is vsup's own");
    match if_present(root.symlink_metadata())?.map(|metadata| metadata.file_type()) {
        None => warnings.push(format!("{} does not exist, so an undo removes it", named.display())),
        Some(kind) if kind.is_symlink() && root.is_dir() => warnings.push(format!(
            "{0} is a link to a directory, and only the link is saved; name {0}/ for what it holds",
            named.display()
        )),
        Some(kind) if kind.is_symlink() => {
            let targets = std::iter::successors(target_of(&root), |link| target_of(link));
            roots.extend(
                targets.take(MAX_LINKS).filter(|target| !is_kernels(target) && !exempt.has(target)),
            );
        }
        Some(kind) if kind.is_file() || kind.is_dir() => {}
        Some(_) => bail!("it is no file, directory or link"),
    }
    // Also save each symlink along the named path, because the path reaches the saved file only
    // while those links are unchanged.
    for above in named.components().collect::<PathBuf>().ancestors().skip(usize::from(!enters)) {
        let Some((parent, name)) = above.parent().zip(above.file_name()) else { continue };
        let link = resolved(parent).join(name);
        if link.is_symlink() && !is_kernels(&link) && !exempt.has(&link) {
            roots.push(link);
        }
    }
    roots.push(root);
    Ok(())
}

/// The target of `link`, following just that one link. The target need not exist.
fn target_of(link: &Path) -> Option<PathBuf> {
    let target = link.parent()?.join(fs::read_link(link).ok()?);
    Some(resolved(target.parent()?).join(target.file_name()?))
}

/// Fails unless the disk has room for twice the files' size, because an undo also keeps the files
/// that it replaces.
fn require_room(listing: &Listing, copies: &Path) -> Result<()> {
    let present = || listing.iter().flat_map(|(_, metadata)| metadata);
    let bytes = present()
        .filter(|metadata| metadata.is_file())
        .map(Metadata::len)
        .fold(0, u64::saturating_add);
    ensure!(bytes <= MAX_BYTES, "the paths hold more than {} MiB; name fewer", MAX_BYTES >> 20);
    let needed = 2 * (bytes + BLOCK * present().count() as u64) + SPARE_BYTES;
    let place = copies.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(copies);
    let disk = statvfs(place)?;
    let free = disk.blocks_available() as u64 * disk.fragment_size() as u64;
    ensure!(
        free >= needed,
        "there is too little room in {}: {} KiB are free, and {} are needed",
        place.display(),
        free >> 10,
        needed >> 10
    );
    atomic::make_dir(copies, 0o700, Durability::ThisBoot)
}

fn copy(path: &Path, metadata: &Metadata, copies: &Path) -> Result<Kind> {
    let entry = Entry::at(path)?;
    if metadata.is_symlink() {
        let target = fs::read_link(&entry.path)?.into();
        return Ok(Kind::Symlink { target, owner: (metadata.uid(), metadata.gid()) });
    }
    if !metadata.is_file() && !metadata.is_dir() {
        return Ok(Kind::Special);
    }
    let attributes = Attributes::of(&entry.open(false)?)?;
    if metadata.is_dir() {
        return Ok(Kind::Directory { attributes, is_mount: entry.is_mount(metadata)? });
    }
    let content = entry.content()?;
    let copy = within(copies, path);
    ensure!(content.len() as u64 == metadata.len(), "it is being written to");
    if let Some(parent) = copy.parent() {
        fs::create_dir_all(parent)?;
    }
    atomic::create(&copy)?.write_all(&content)?;
    Ok(Kind::File { attributes, sha256: sha256(&content), inode: metadata.ino() })
}

/// Hashes the listed files' metadata. Directory timestamps are ignored, because vsup's own files in
/// a directory change them too.
fn stamp(listing: &Listing) -> u64 {
    let each = listing.iter().map(|(path, metadata)| {
        let facts = metadata.as_ref().map(|file| {
            let written = (!file.is_dir()).then(|| (file.len(), file.ctime(), file.ctime_nsec()));
            (file.mode(), file.uid(), file.gid(), written)
        });
        fingerprint(format!("{path:?} {facts:?}"))
    });
    each.fold(0, u64::wrapping_add)
}
