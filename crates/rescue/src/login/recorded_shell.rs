//! Runs a rescue shell as a child process, and copies what it prints both to the operator and to
//! the [recording](super::recording). What the operator types is not recorded.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use encoding_rs::{Decoder, UTF_8};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SIGWINCH, SigSet};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};
use vsup_host::sys::spawn_thread;
use vsup_model::login_report::CastKind;

use super::recording::{Recording, Settings};

/// The environment variable that tells the child to make its standard input its controlling
/// terminal.
pub const TERMINAL_VARIABLE: &str = "VSUP_LOGIN_TERMINAL";
const CHUNK_BYTES: usize = 4096;
/// How many more reads of the terminal follow the shell's exit. They empty the terminal's buffer,
/// and the limit keeps a talkative background job from holding the login open.
const READS_AFTER_EXIT: usize = 64;

/// Runs `shell`, and exits this process with its status. Returns only if the shell was not
/// started, so that the caller can start one without a recording.
pub fn run(shell: Command, settings: &Settings) -> Result<std::convert::Infallible> {
    // Block the signal before any thread starts, or that thread would take a resize and drop it.
    let _ = SigSet::from(SIGWINCH).thread_block();
    let recording = Arc::new(Recording::start(settings)?);
    // sshd passes the operator's command, if there is one, as `-c COMMAND`.
    if let Some(command) = std::env::args_os().nth(2) {
        let shown = format!("# {}\n", command.to_string_lossy()).replace('\n', "\r\n");
        for part in Vec::from_iter(shown.chars()).chunks(CHUNK_BYTES / 4) {
            recording.add(CastKind::Output, part.iter().collect());
        }
    }
    let mut child = if io::stdout().is_terminal() {
        on_a_terminal(shell, settings, &recording)?
    } else {
        through_pipes(shell, &recording)?
    };
    let status = child.wait().ok();
    recording.finish();
    let code =
        status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
    std::process::exit(code.unwrap_or(255))
}

/// Prepares this process to become the shell. It gets resizes again, and in the child that [`run`]
/// starts, the recorded terminal becomes its controlling one.
pub fn take_terminal() -> Result<()> {
    SigSet::from(SIGWINCH).thread_unblock()?;
    if std::env::var_os(TERMINAL_VARIABLE).is_some() {
        nix::unistd::setsid()?;
        rustix::process::ioctl_tiocsctty(io::stdin())?;
    }
    Ok(())
}

/// Runs the shell on a second terminal, and copies between that and the operator's until the shell
/// exits.
fn on_a_terminal(
    mut shell: Command,
    settings: &Settings,
    recording: &Arc<Recording>,
) -> Result<Child> {
    // Use the acceptor's own `/dev`, since the box's may be what is broken.
    let multiplexer = format!("/proc/{}/root/dev/ptmx", settings.acceptor_pid);
    let master =
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(multiplexer);
    let master = Arc::new(master.context("cannot open a terminal")?);
    unlockpt(&master)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = tcgetattr(io::stdin())?;
    tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    copy_size(&master, recording);

    shell.env(TERMINAL_VARIABLE, "1");
    shell.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    let child = shell.spawn()?;
    drop(shell);
    modes.make_raw();
    let _ = tcsetattr(io::stdin(), OptionalActions::Now, &modes);

    let resized = master.clone();
    let resize_recording = recording.clone();
    let _ = spawn_thread("resizes", move || {
        while SigSet::from(SIGWINCH).wait().is_ok() {
            copy_size(&resized, &resize_recording);
        }
    });
    let typed_into = master.clone();
    let _ = spawn_thread("keys", move || drop(io::copy(&mut io::stdin(), &mut &*typed_into)));
    copy_until_exit(&master, &child, recording);
    Ok(child)
}

fn copy_size(master: &File, recording: &Recording) {
    if let Ok(size) = tcgetwinsize(io::stdout()) {
        let _ = tcsetwinsize(master, size);
        if size.ws_col > 0 && size.ws_row > 0 {
            recording.add(CastKind::Resize, format!("{}x{}", size.ws_col, size.ws_row));
        }
    }
}

fn copy_until_exit(master: &File, child: &Child, recording: &Recording) {
    let mut output = Tee::new(recording, "\n");
    let exit = vsup_host::sys::proc::pidfd_open(child.id().cast_signed()).ok();
    let mut reads_left = READS_AFTER_EXIT;
    while reads_left > 0 {
        let watched = std::iter::once(master.as_fd()).chain(exit.as_ref().map(AsFd::as_fd));
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        if poll(&mut watched, PollTimeout::NONE).is_err() {
            continue;
        }
        let is_ready = |index: usize| watched.get(index).and_then(PollFd::any).unwrap_or_default();
        if !is_ready(0) || !output.copy_chunk(master, io::stdout()) {
            return;
        }
        reads_left -= usize::from(is_ready(1));
    }
}

/// Runs a command that has no terminal, and copies its output until it closes both streams.
fn through_pipes(mut shell: Command, recording: &Arc<Recording>) -> Result<Child> {
    let (mut errors, errors_end) = io::pipe()?;
    let (copying, copied) = std::sync::mpsc::channel::<()>();
    let errors_recording = recording.clone();
    spawn_thread("errors", move || {
        let mut tee = Tee::new(&errors_recording, "\r\n");
        while tee.copy_chunk(&mut errors, io::stderr()) {}
        drop(copying);
    })?;
    let mut child = shell.stdout(Stdio::piped()).stderr(errors_end).spawn()?;
    drop(shell);
    if let Some(mut output) = child.stdout.take() {
        let mut tee = Tee::new(recording, "\r\n");
        while tee.copy_chunk(&mut output, io::stdout()) {}
    }
    let _ = copied.recv();
    Ok(child)
}

/// Passes one stream of output on unchanged, and records it as text.
struct Tee<'a> {
    recording: &'a Recording,
    decoder: Decoder,
    /// What a line feed is recorded as. A player needs the carriage return that a terminal adds.
    line_end: &'static str,
}

impl<'a> Tee<'a> {
    fn new(recording: &'a Recording, line_end: &'static str) -> Self {
        Self { recording, decoder: UTF_8.new_decoder_without_bom_handling(), line_end }
    }

    /// Copies what one read gives. Returns whether both sides are still open.
    fn copy_chunk(&mut self, mut from: impl Read, mut to: impl Write) -> bool {
        let mut buffer = [0; CHUNK_BYTES];
        let Ok(count @ 1..) = from.read(&mut buffer) else { return false };
        let mut text = String::with_capacity(4 * CHUNK_BYTES);
        let _ = self.decoder.decode_to_string(&buffer[..count], &mut text, false);
        self.recording.add(CastKind::Output, text.replace('\n', self.line_end));
        to.write_all(&buffer[..count]).and_then(|()| to.flush()).is_ok()
    }
}
