//! The arguments of `vsup controller`. Their doc comments are the help text and the man pages.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use encoding_rs::Encoding;
use vsup_host::cli::Session;
use vsup_model::alarm::Alarm;
use vsup_model::endpoint::{Host, HostPort};
use vsup_model::label::Assignment;
use vsup_model::name::{InterfaceName, Label};
use vsup_model::snapshot::WanAddress;
use vsup_model::time::{Span, WallTime};

use crate::operations::Role;
use crate::operations::tokens::DEFAULT_LIFETIME;

/// The commands of `vsup` that need the controller's program
#[derive(Parser)]
#[command(name = "vsup", bin_name = "vsup", version)]
pub struct Cli {
    #[command(flatten)]
    pub session: Session,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Validate the config and the snapshots, offline
    Check,
    /// The staging controller; its config is /etc/vsup/controller.yaml, if that exists
    #[command(subcommand)]
    Controller(ControllerCommand),
}

#[derive(Subcommand)]
pub enum ControllerCommand {
    /// Run the controller in the foreground; SIGHUP reloads, and keeps the tunnels
    Run,
    /// Give a branch its key and management IP, and print its snapshot; safe to repeat
    Enroll(Box<Enroll>),
    /// Withdraw a branch's key, and end its tunnel; its history and labels are kept
    Revoke {
        /// The branch
        branch: String,
    },
    /// List the branches, those in maintenance first
    Branches {
        /// Only those with this label; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<Assignment>,
        /// List the revoked branches in place of the enrolled ones
        #[arg(long)]
        revoked: bool,
    },
    /// Print Ansible's dynamic inventory, with a group for each label
    Inventory {
        /// All of it, as without this flag
        #[arg(long)]
        list: bool,
        /// Only the variables of this host
        #[arg(long, value_name = "NAME", conflicts_with = "list")]
        host: Option<String>,
    },
    /// Give a branch a new name; it keeps its key, address and history, and its box needs no change
    Rename {
        /// Its present name
        old: String,
        /// Its new name
        new: Label,
    },
    /// Give a swapped box a new key under the same name and address, also after `revoke`, and print its snapshot
    Replace {
        /// The branch
        branch: String,
        /// The new appliance's serial number
        #[arg(long, value_name = "ID")]
        chassis_id: Label,
    },
    /// Show everyone that you are on a branch's alarms, until they end
    Ack {
        /// The branch
        branch: String,
        /// Such as a ticket's number
        note: Vec<String>,
    },
    /// Show who has changed the fleet, when and how, the oldest first
    Audit {
        /// Only what was done to this branch
        branch: Option<String>,
        /// Only the last so many
        #[arg(short = 'n', long, value_name = "COUNT")]
        lines: Option<usize>,
        /// Only from this time on: a duration before now such as 7d, a date, or an RFC 3339 time
        #[arg(long, value_name = "TIME", value_parser = since)]
        since: Option<WallTime>,
    },
    /// Log in to a branch through its tunnel, and check its host key
    Ssh {
        /// The branch
        branch: String,
        /// For ssh: options, and then a command
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<std::ffi::OsString>,
    },
    /// Clear the alarms of a branch that will not clear them itself
    Clear {
        /// The branch
        branch: String,
        /// One alarm; all by default
        alarm: Option<Alarm>,
    },
    /// Have a branch open its tunnel at its next check-in, and keep it; it stops no service
    Summon {
        /// The branch
        branch: String,
        /// For how long; 0s ends a summons
        #[arg(long = "for", value_name = "DURATION", default_value = "1h")]
        length: Span,
    },
    /// Give a branch a new key at its next check-in; the old one works until the new is proven
    Rotate {
        /// The branch
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        branch: Option<String>,
        /// Every branch
        #[arg(long)]
        all: bool,
    },
    /// Show what a branch has reported, the oldest first
    History {
        /// The branch
        branch: String,
    },
    /// List the controllers that share the database
    Members,
    /// Take a controller that is gone for good out of the fleet, and so out of the snapshots
    Retire {
        /// Its `address`
        address: Host,
    },
    /// Let the next reload or start take the config, although it cuts branches off
    AcceptConfig,
    /// Move this controller's SQLite store into the database that its config names
    Migrate,
    /// For `ssh`: connects standard input and output through another controller
    #[command(hide = true)]
    Jump { controller: Host, target: SocketAddr, beyond: Option<IpAddr> },
    /// Write a consistent copy of the store, keys included
    Backup {
        /// Where to
        file: PathBuf,
    },
    /// Put a backup back; keys and revocations since the backup are kept
    Restore {
        /// A file that `backup` wrote, or one of the daily backups
        file: PathBuf,
    },
    /// Make, list and revoke tokens for the API
    #[command(subcommand)]
    Token(TokenCommand),
    /// Write out the enrolment, keys included, for a peer to import
    Export {
        /// Where to; standard output by default
        file: Option<PathBuf>,
    },
    /// Take on a peer's branches and revocations
    Import {
        /// An export, or - for standard input; or the directory of snapshots that `enroll` wrote
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token and print it; it cannot be shown again
    Create {
        /// The audit log names the token's actions by this
        name: String,
        /// A viewer reads; an operator also acknowledges, clears and summons; an admin does everything
        #[arg(long)]
        role: Role,
        /// How long the token lasts, up to a year
        #[arg(long, value_name = "DURATION", default_value = DEFAULT_LIFETIME)]
        expires: String,
    },
    /// List the tokens
    List,
    /// End a token at once
    Revoke {
        /// The token's name
        name: String,
    },
}

#[derive(Args)]
pub struct Enroll {
    /// The branch's name
    #[arg(required_unless_present = "csv", conflicts_with_all = ["csv", "out", "dry_run", "encoding"])]
    pub branch: Option<Label>,
    /// The appliance's serial number; needed the first time
    #[arg(long, value_name = "ID", conflicts_with = "csv")]
    pub chassis_id: Option<Label>,
    /// Let it relay the alarms of its own branches
    #[arg(long, conflicts_with = "csv")]
    pub hub: bool,
    /// A label, such as region=north; may be repeated, and an empty value removes it
    #[arg(long = "label", value_name = "NAME=VALUE", conflicts_with = "csv")]
    pub labels: Vec<Assignment>,
    #[command(flatten)]
    pub wan: WanFlags,
    /// Enrol every row of a spreadsheet with the columns branch and chassis_id
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// That of the spreadsheet, if it is not UTF-8, such as windows-1252
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// Where to write each row's snapshot
    #[arg(long, value_name = "DIR", required_unless_present_any = ["branch", "dry_run"])]
    pub out: Option<PathBuf>,
    /// Check the spreadsheet, and write nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct WanFlags {
    /// The port of its WAN, which replaces those that it had
    #[arg(long, value_name = "NAME", conflicts_with = "csv")]
    pub interface: Option<InterfaceName>,
    /// On that port, such as 198.51.100.7/24; dhcp by default
    #[arg(long, requires = "interface")]
    pub address: Option<WanAddress>,
    /// The VLAN on that port
    #[arg(long, value_name = "ID", requires = "interface")]
    pub vlan: Option<u16>,
    /// The router behind that port
    #[arg(long, value_name = "ADDRESS", requires = "address")]
    pub gateway: Option<IpAddr>,
    /// A DNS server; may be repeated
    #[arg(long, value_name = "ADDRESS", requires = "interface", value_delimiter = ',')]
    pub dns: Vec<IpAddr>,
    /// An HTTP proxy, for the TLS carrier
    #[arg(long, value_name = "HOST:PORT", requires = "interface")]
    pub proxy: Option<HostPort>,
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or("name one such as windows-1252")
}

fn since(text: &str) -> Result<WallTime, &'static str> {
    let ago = text.parse().map(|Span(duration)| vsup_host::sys::clock::wall().minus(duration)).ok();
    let time = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).ok();
    time.or(ago).ok_or("write a duration such as 7d, a date such as 2026-01-05, or a time such as 2026-01-05T03:00:00Z")
}
