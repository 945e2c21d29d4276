//! Debian's PostgreSQL, started by a test. The store's tests, the lab and the benchmark share it.
#![allow(dead_code, reason = "each uses a part")]

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};

pub const PASSWORD: &str = "hunter2-of-the-lab";

/// A PostgreSQL server with the database `vsup`, whose owner `vsup` is no superuser.
pub struct Cluster {
    pub directory: PathBuf,
    /// A command that enters the server's host, such as `nsenter`. If this is empty, the server
    /// listens only on a Unix socket.
    enter: Vec<String>,
    server: Option<Child>,
}

impl Cluster {
    pub fn new(directory: &Path, enter: &[&str]) -> Self {
        let mut cluster = Self::at(directory, enter);
        cluster.run("initdb --no-sync -E UTF8 --locale=C -U postgres -A trust -D data");
        let rules =
            "local all all trust\nlocal replication all trust\nhost all all all scram-sha-256\n";
        std::fs::write(directory.join("data/pg_hba.conf"), rules).unwrap();
        cluster.start("");
        cluster.sql_in("postgres", &format!("CREATE USER vsup PASSWORD '{PASSWORD}'"));
        cluster.sql_in("postgres", "CREATE DATABASE vsup OWNER vsup");
        cluster
    }

    /// A standby that has all up to now, and gets nothing more.
    pub fn standby(&self, directory: &Path, enter: &[&str]) -> Self {
        let mut standby = Self::at(directory, enter);
        standby.run(&format!(
            "pg_basebackup --no-sync -c fast -U postgres -D data -h {}",
            self.directory.display()
        ));
        std::fs::write(directory.join("data/standby.signal"), "").unwrap();
        standby.start("");
        standby
    }

    /// `settings` are split at spaces.
    pub fn start(&mut self, settings: &str) {
        let addresses = if self.enter.is_empty() { "" } else { "*" };
        let line = format!(
            "postgres -D data -k {} --listen_addresses={addresses} --shared_buffers=16MB \
             --dynamic_shared_memory_type=mmap {settings}",
            self.directory.display()
        );
        let log = std::fs::File::create(self.directory.with_extension("out")).unwrap();
        self.server = Some(self.command(&line).stdout(Stdio::null()).stderr(log).spawn().unwrap());
        let deadline = Instant::now() + Duration::from_secs(60);
        let ready = format!("pg_isready -q -U postgres -h {}", self.directory.display());
        while !self.command(&ready).status().unwrap().success() {
            assert!(Instant::now() < deadline, "PostgreSQL does not start");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Stops the server at once, as in a crash.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            kill(Pid::from_raw(server.id() as i32), Signal::SIGQUIT).unwrap();
            server.wait().unwrap();
        }
    }

    #[track_caller]
    pub fn sql(&self, statement: &str) -> String {
        self.sql_in("vsup", statement)
    }

    /// Dumps the database as plain statements, which [`Cluster::sql`] takes.
    pub fn dump(&self) -> String {
        let line = format!("pg_dump --inserts -U postgres -h {} vsup", self.directory.display());
        let dump = succeed(&mut self.command(&line));
        let is_statement = |line: &&str| !line.is_empty() && !line.starts_with(['\\', '-']);
        dump.lines().filter(is_statement).map(|line| format!("{line}\n")).collect()
    }

    #[track_caller]
    fn sql_in(&self, database: &str, statement: &str) -> String {
        let psql =
            format!("psql -XAt -U postgres -h {} -d {database} -c", self.directory.display());
        succeed(self.command(&psql).arg(statement))
    }

    fn at(directory: &Path, enter: &[&str]) -> Self {
        std::fs::create_dir_all(directory).unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(directory, Some(65534), Some(65534)).unwrap();
        }
        Self {
            directory: directory.into(),
            enter: enter.iter().map(|word| (*word).into()).collect(),
            server: None,
        }
    }

    #[track_caller]
    fn run(&self, line: &str) {
        succeed(&mut self.command(line));
    }

    fn command(&self, line: &str) -> Command {
        let versions = std::fs::read_dir("/usr/lib/postgresql").expect("install postgresql");
        let programs = versions
            .map(|version| version.unwrap().path().join("bin"))
            .filter(|bin| bin.join("initdb").exists());
        // PostgreSQL refuses to run as root, so root runs it as nobody.
        let user = if geteuid().is_root() {
            "setpriv --reuid=65534 --regid=65534 --clear-groups"
        } else {
            ""
        };
        let line =
            format!("{} {user} {}/{line}", self.enter.join(" "), programs.max().unwrap().display());
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.directory);
        command
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop();
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
