//! Hosts, the cables between them, and the commands that run on them.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;

use super::{TIMEOUT, path, until_ok};

#[derive(Clone, Copy)]
pub struct Host {
    pub name: &'static str,
}

impl Host {
    pub const BRANCH: Self = Self { name: "branch" };

    pub fn new(name: &'static str) -> Self {
        sh(&format!("ip netns add {name}; ip -n {name} link set lo up"));
        Self { name }
    }

    /// Joins two hosts by a cable. Both ends are up, with no address.
    pub fn wire(&self, port: &str, other: &Self, other_port: &str) {
        let here = self.namespace();
        let there = other.namespace();
        sh(&format!("ip link add {port} netns {here} type veth peer {other_port} netns {there}"));
        self.sh(&format!("ip link set {port} up"));
        other.sh(&format!("ip link set {other_port} up"));
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        if self.name == Self::BRANCH.name {
            return Command::new(program);
        }
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.name)).arg(program);
        command
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        finish(self.command("sh").args(["-ec", script])).succeeded()
    }

    /// Runs `work` on this host. Sockets that it makes stay there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            if self.name != Self::BRANCH.name {
                let namespace = File::open(format!("/run/netns/{}", self.name)).unwrap();
                setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            }
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Opens a TCP connection from this host to the branch, and sends data both ways.
    #[track_caller]
    pub fn connect_to_branch(&self, address: IpAddr) -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let target = listener.local_addr().unwrap();
        let mut here = self.within(|| TcpStream::connect_timeout(&target, TIMEOUT)).unwrap();
        let (mut there, _) = listener.accept().unwrap();
        let pass = |from: &mut TcpStream, to: &mut TcpStream| {
            let mut received = [0; 5];
            from.write_all(b"hello").unwrap();
            to.set_read_timeout(Some(TIMEOUT)).unwrap();
            to.read_exact(&mut received).unwrap();
            assert_eq!(&received, b"hello");
        };
        pass(&mut here, &mut there);
        pass(&mut there, &mut here);
        (here, there)
    }

    fn namespace(&self) -> &'static str {
        if self.name == Self::BRANCH.name { "1" } else { self.name }
    }
}

/// A script on the branch.
#[track_caller]
pub fn sh(script: &str) -> String {
    Host::BRANCH.sh(script)
}

/// A finished command.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    Ran {
        code: output.status.code().unwrap_or(-1),
        out: String::from_utf8_lossy(&output.stdout).into_owned(),
        err: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.out
    }

    #[track_caller]
    pub fn refused(self, code: i32, cause: &str) {
        assert!(
            self.code == code && self.err.contains(cause),
            "wanted {code} and {cause:?}: {self:#?}"
        );
    }
}

/// A background process. What it prints goes to `NAME.out`, which a failing test shows.
pub struct Process(Child);

impl Process {
    pub fn start(name: &str, command: &mut Command) -> Self {
        let log = File::options().append(true).create(true).open(path(&format!("{name}.out")));
        let log = log.unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        Self(child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")))
    }

    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        super::signal(self.pid(), signal);
        self.wait(TIMEOUT)
    }

    #[track_caller]
    pub fn wait(&mut self, limit: Duration) -> ExitStatus {
        until_ok("a process to end", limit, || self.0.try_wait().unwrap().ok_or("running"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
