//! Defines the arguments of the `vsup` command. The doc comments in this file become the help text
//! and the man pages.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use vsup_host::cli::Session;
use vsup_model::name::{ServiceName, SnapshotName};
use vsup_model::time::{Period, Span, WallTime};

/// Supervises a branch appliance's services, and calls home over IPsec when they keep crashing
#[derive(Parser)]
#[command(name = "vsup", version)]
pub struct Cli {
    #[command(flatten)]
    pub session: Session,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the supervisor in the foreground; SIGTERM stops it, SIGHUP reloads
    Run {
        /// Start services once basic.target is reached; call the controller if not within this time
        #[arg(long, value_name = "DURATION")]
        wait_for_boot: Option<Period>,
        /// For an init other than systemd: report how the last boot ended, and mind a late `state_dir`
        #[arg(long, conflicts_with = "wait_for_boot")]
        at_boot: bool,
    },
    /// Show the branch on one screen; exits 0 healthy, 1 degraded, 2 maintenance, 3 not running
    Status {
        /// Show this service in full; exits 0 if it is ready, and 1 if not
        name: Option<ServiceName>,
        /// Wait this long for the branch to be healthy, or the service ready
        #[arg(long, value_name = "DURATION")]
        wait: Option<Span>,
    },
    /// Validate the config and the snapshots, offline
    Check,
    /// Manage the snapshots that the tunnel is made from
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Forget this box's snapshots, host key, alarms and WANs, before a disk image is taken; a join
    /// snapshot stays
    Reset,
    /// Start a service at once, with the services that it needs
    Start(Named),
    /// Stop a service, until `start` or a reboot
    Stop(Named),
    /// Restart a service at once, with the services that need it
    Restart(Named),
    /// Read the config again, and restart only what changed; or have one service reload
    Reload {
        /// Reload only this service, which must have a `reload` setting or be a systemd unit
        name: Option<ServiceName>,
    },
    /// Re-execute into the installed binary; services and the tunnel run on
    Upgrade,
    /// Stop the services in order, end the supervisor, and wait for that; for an init's shutdown
    Quit,
    /// Show what services printed
    Logs {
        /// A service, or `vsup`, `charon` or `undo`; all services by default
        name: Option<ServiceName>,
        #[command(flatten)]
        tail: Tail,
    },
    /// Show failures with their last lines, mode changes, and what operators did
    Events {
        /// Only events since a time, such as 2026-01-05T03:00:00Z, or within a period, such as 2h
        #[arg(long, value_name = "WHEN", value_parser = since)]
        since: Option<WallTime>,
        /// Only events about this service
        #[arg(long, value_name = "NAME")]
        service: Option<ServiceName>,
        #[command(flatten)]
        tail: Tail,
    },
    /// Show the tunnel's security associations
    Tunnel,
    /// Enter, leave or hold maintenance mode
    #[command(subcommand)]
    Maintenance(MaintenanceCommand),
    /// Test the rescue tunnel, alarm and login, without touching any service
    Drill,
    /// Make a change that undoes itself, unless it is confirmed in time
    #[command(subcommand)]
    Change(ChangeCommand),
    /// Set up a rescue from the initramfs, and check that a boot is sound
    #[command(subcommand)]
    Boot(BootCommand),
    /// The steps that vsup's scripts take in an initramfs
    #[command(subcommand, hide = true)]
    Initramfs(InitramfsCommand),
    /// Note how vsup.service has ended, and have the kit's vsup started if the installed one is broken
    #[command(hide = true)]
    StandIn { installed: PathBuf },
    /// Write a support bundle as tar.gz, with secrets masked; needs no running supervisor
    Bundle {
        /// The file to write, or - for standard output
        file: PathBuf,
    },
    /// The staging controller; its config is /etc/vsup/controller.yaml, if that exists
    Controller,
}

/// Parses `--since`: a duration, a time or a date. A date means midnight UTC, because events are
/// shown in UTC.
fn since(text: &str) -> Result<WallTime, String> {
    if let Ok(Span(span)) = text.parse() {
        let now = vsup_host::sys::clock::wall();
        return Ok(WallTime(now.0.saturating_sub(span.as_millis() as i64)));
    }
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    if let Ok(start_of_day) = format!("{text}T00:00:00Z").parse() {
        return Ok(start_of_day);
    }
    Err("write a duration such as 2h, a date, or a time such as 2026-01-05T03:00:00Z".into())
}

#[derive(Args)]
pub struct Named {
    /// The service's name
    pub name: ServiceName,
}

#[derive(Args)]
pub struct Tail {
    /// Keep showing new output as it is added
    #[arg(short, long)]
    pub follow: bool,
    /// Start with only the last COUNT lines or events
    #[arg(short = 'n', long, value_name = "COUNT")]
    pub lines: Option<usize>,
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Validate a snapshot and store it, with the key files that it names
    Import(Import),
    /// List the snapshots, in the order in which they are tried
    List,
    /// Show a snapshot
    Show(Shown),
    /// Print the swanctl config of a snapshot
    Render {
        #[command(flatten)]
        shown: Shown,
        /// Which of the snapshot's controllers to print the config for, counted from 1
        #[arg(long, value_name = "NUMBER", default_value = "1")]
        controller: std::num::NonZeroUsize,
    },
    /// Remove a snapshot
    Remove(Which),
}

#[derive(Args)]
pub struct Import {
    /// A YAML snapshot, or a Versa-style configuration in set or brace form
    pub file: PathBuf,
    /// The name to store the snapshot under
    #[arg(long, default_value = SnapshotName::POSTSTAGING)]
    pub name: SnapshotName,
    /// In a rescue login, import another box's snapshot even though that ends the login
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub supplied: Box<vsup_versa::Supplied>,
}

#[derive(Args)]
pub struct Which {
    /// The snapshot; may be left out where that is not ambiguous
    #[arg(value_name = "NAME")]
    pub positional: Option<SnapshotName>,
    /// The snapshot's name, given as an option instead
    #[arg(long, conflicts_with = "positional")]
    pub name: Option<SnapshotName>,
}

#[derive(Args)]
pub struct Shown {
    #[command(flatten)]
    pub which: Which,
    /// Show the secret keys instead of masking them
    #[arg(long, alias = "secrets")]
    pub show_secrets: bool,
}

#[derive(Subcommand)]
pub enum MaintenanceCommand {
    /// Enter maintenance mode, and hold it for an hour
    Enter,
    /// Leave maintenance mode, and end any hold
    Leave {
        /// Leave even though the branch is not healthy
        #[arg(long)]
        force: bool,
    },
    /// Stay in maintenance mode with the tunnel open, and pause the retries of critical services
    Hold {
        /// How long to stay in maintenance mode, such as 30m or 2h
        duration: Period,
    },
    /// End the hold that keeps the branch in maintenance mode
    Release,
}

#[derive(Subcommand)]
pub enum ChangeCommand {
    /// Save files and directories, before you change them
    Begin {
        /// Put the saved files back after this long, unless the change is confirmed
        #[arg(long, value_name = "DURATION", default_value = "10m")]
        within: Period,
        /// A line for /bin/sh, to run once the saved files are back, such as "netplan apply"
        #[arg(long, value_name = "COMMAND")]
        undo: Option<String>,
        /// Confirm once the critical services, `reachable` and a drill work as they did before
        #[arg(long)]
        auto: bool,
        /// The files and directories to save; they need not exist yet
        #[arg(value_name = "PATH", required_unless_present = "undo")]
        paths: Vec<PathBuf>,
    },
    /// Keep the change; fails if it has been undone
    Confirm,
    /// Undo the open change now
    Undo,
    /// Show the open change, or how the last one ended
    Status {
        /// Wait this long for the change to end; exits 0 only if it was confirmed
        #[arg(long, value_name = "DURATION")]
        wait: Option<Span>,
    },
}

#[derive(Subcommand)]
pub enum BootCommand {
    /// Put a rescue in the initramfs, have the watchdog fed, and have a panic reboot the box
    Enable,
    /// Take back all that `enable` has done
    Disable,
    /// Show the kit, the initramfs, the watchdog and what a panic does; exits 0 if all are in order
    Status,
    /// Exit 0 once this boot is healthy and a drill has given a shell
    Check {
        /// Keep trying for this long
        #[arg(long, value_name = "DURATION")]
        wait: Option<Span>,
        /// After a failure, reboot once nobody is logged in; where that cannot help, keep trying
        #[arg(long)]
        reboot: bool,
    },
    /// In a rescue from the initramfs, try the boot again now, even though you are logged in
    Continue,
}

#[derive(Subcommand)]
pub enum InitramfsCommand {
    /// Leave a watcher behind, which calls home if the boot fails or stalls
    Start,
    /// Be that watcher
    Watch,
    /// Call home about a failure, and return when the boot should be tried again
    Failed {
        #[command(flatten)]
        console: Console,
        reason: String,
    },
    /// Start the watchdog, for systemd to take over
    Arm,
    /// Return once the boot may go on; exits 75 if the root must be mounted again
    Leave {
        #[command(flatten)]
        console: Console,
        root: PathBuf,
        init: String,
    },
}

#[derive(Args)]
pub struct Console {
    /// The command that gives someone at the console a shell; empty if they may have none
    #[arg(long = "console", value_name = "COMMAND")]
    pub shell: String,
}
