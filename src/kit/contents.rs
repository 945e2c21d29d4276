//! Works out which of the box's files belong in the kit, and where.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_host::process::find_program;
use vsup_rescue::ipsec::charon;
use vsup_rescue::ipsec::program::Build;

use crate::programs;

/// The running binary, which is the one that has passed the drill.
pub const VSUP: &str = "/proc/self/exe";
/// What the kit takes from the box, unless BusyBox has it.
const TOOLS: &str = "sh echo cat chmod cp dd df dmesg grep ln ls mkdir mount mv rm sed sleep sync tar \
                     udhcpc umount";
/// The programs that newer releases of OpenSSH start for each connection.
const SSHD_HELPERS: [&str; 2] = ["sshd-session", "sshd-auth"];
const SSHD_HELPER_DIRS: [&str; 5] = [
    "/usr/lib/openssh",
    "/usr/libexec/openssh",
    "/usr/libexec/ssh",
    "/usr/lib/ssh",
    "/usr/libexec",
];
/// Where pppd has a directory of plugins for its version.
const PPPD_PLUGIN_DIRS: [&str; 2] = ["/usr/lib/pppd", "/usr/lib64/pppd"];
/// The libraries that glibc loads as it runs, so that `ldd` does not list them.
const LOADED_BY_LIBC: [&str; 3] = ["libgcc_s.so.1", "libnss_files.so.2", "libnss_dns.so.2"];

#[derive(Default)]
pub struct Contents {
    /// For each file of the kit, by its path in the kit, the box's file that it is a copy of.
    pub files: BTreeMap<PathBuf, PathBuf>,
    /// The names in the kit's `bin` that are links to BusyBox.
    pub applets: Vec<String>,
}

/// The box's programs that the kit needs whatever BusyBox has, by their names in the kit.
pub fn main_programs(charon: &Path) -> Vec<(&'static str, PathBuf)> {
    let installed = |name| Some((name, find_program(name)?));
    let others = ["sshd", "ssh", "busybox", "pppd"].into_iter().filter_map(installed);
    [("vsup", VSUP.into()), (Build::of(charon).name(), charon.to_owned())]
        .into_iter()
        .chain(others)
        .collect()
}

impl Contents {
    pub fn survey(charon: &Path) -> Result<Self> {
        let mut contents = Self::default();
        if let Some(busybox) = find_program("busybox") {
            let applets = programs::output(programs::command(busybox).arg("--list"))?;
            contents.applets = applets.lines().map(String::from).collect();
        }
        let lacking =
            TOOLS.split(' ').filter(|tool| !contents.applets.iter().any(|name| name == tool));
        let tools = lacking.filter_map(|name| Some((name, find_program(name)?)));
        for (name, program) in Vec::from_iter(tools.chain(main_programs(charon))) {
            contents.applets.retain(|applet| applet != name);
            contents.files.insert(Path::new("bin").join(name), program);
        }
        for dir in SSHD_HELPER_DIRS {
            for helper in SSHD_HELPERS {
                contents.add_in_place(Path::new(dir).join(helper));
            }
        }
        for plugin in plugins_of(charon)? {
            contents.add_in_place(plugin);
        }
        for version in PPPD_PLUGIN_DIRS.iter().flat_map(std::fs::read_dir).flatten().flatten() {
            contents.add_in_place(version.path().join("pppoe.so"));
        }
        contents.add_libraries(charon)?;
        Ok(contents)
    }

    /// Adds a file that is looked for by its full path, if the box has it.
    fn add_in_place(&mut self, file: PathBuf) {
        if file.is_file() {
            self.files.insert(relative(&file), file);
        }
    }

    /// Puts every library beside the C library. The loader looks there, with no `ld.so.cache`.
    fn add_libraries(&mut self, charon: &Path) -> Result<()> {
        let mut libraries = Vec::new();
        for program in self.files.values() {
            libraries.extend(libraries_of(program)?);
        }
        let is_libc = |library: &&Library| library.name.starts_with("libc.");
        let libc = libraries.iter().find(is_libc).and_then(|libc| libc.file.parent());
        let libc_dir = libc
            .with_context(|| format!("ldd finds no C library for {}", charon.display()))?
            .to_owned();
        for Library { name, file } in libraries {
            self.files.insert(relative(&libc_dir.join(name)), file);
        }
        for name in LOADED_BY_LIBC {
            self.add_in_place(libc_dir.join(name));
        }
        Ok(())
    }
}

struct Library {
    /// The name that a program asks for. For the loader, that is a full path.
    name: String,
    file: PathBuf,
}

/// The plugins that vsup has charon load. They are in a directory beside libstrongswan.
fn plugins_of(charon: &Path) -> Result<Vec<PathBuf>> {
    let libraries = libraries_of(charon)?;
    let main = libraries.iter().find(|library| library.name.starts_with("libstrongswan."));
    let Some(dir) = main.and_then(|library| library.file.parent()) else { return Ok(Vec::new()) };
    let names = [charon::PLUGINS, charon::NETWORK_PLUGINS, "kernel-libipsec"].join(" ");
    let file =
        |name: &str| dir.join(format!("plugins/libstrongswan-{}.so", name.trim_end_matches('!')));
    Ok(names.split_whitespace().map(file).collect())
}

fn libraries_of(program: &Path) -> Result<Vec<Library>> {
    let mut ldd = programs::command("ldd");
    if program == Path::new(VSUP) {
        ldd.arg(format!("/proc/{}/exe", std::process::id()));
    } else {
        ldd.arg(program);
    }
    // ldd fails for a static program or a script, which need no library.
    let listed = ldd.output().context("cannot run ldd")?.stdout;
    Ok(String::from_utf8_lossy(&listed).lines().filter_map(parse_library).collect())
}

fn parse_library(line: &str) -> Option<Library> {
    let (line, _address) = line.trim().rsplit_once(" (0x")?;
    let (name, file) = line.split_once(" => ").unwrap_or((line, line));
    file.starts_with('/').then(|| Library { name: name.into(), file: file.into() })
}

fn relative(path: &Path) -> PathBuf {
    path.strip_prefix("/").unwrap_or(path).to_owned()
}
