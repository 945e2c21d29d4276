//! The arguments of `vsup controller`. Their doc comments are the help text and the man pages.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use encoding_rs::Encoding;
use vsup_host::cli::Session;
use vsup_model::endpoint::Host;
use vsup_model::label::Assignment;
use vsup_model::login_report::LoginId;
use vsup_model::name::{InterfaceName, Label};
use vsup_model::snapshot::Identity;
use vsup_model::time::{Span, WallTime};
use vsup_model::wan::{Budget, WanAddress};

use super::order_args::{self, Filters};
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
    Controller(Box<ControllerCommand>),
}

#[derive(Subcommand)]
pub enum ControllerCommand {
    /// Write a config with the recommended settings, and print the next steps
    Init(Init),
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
        #[command(flatten)]
        filters: Filters,
        /// List the revoked branches in place of the enrolled ones
        #[arg(long)]
        revoked: bool,
    },
    /// Print Ansible's dynamic inventory, with a group for each label and each state
    Inventory {
        /// Print the whole inventory, which is also the default
        #[arg(long)]
        list: bool,
        /// Print only the variables of this host
        #[arg(long, value_name = "NAME", conflicts_with = "list")]
        host: Option<String>,
    },
    /// Give a branch a new name; it keeps its key, address and history, and its box needs no change
    Rename {
        /// The branch's present name
        old: String,
        /// The branch's new name
        new: Label,
    },
    /// Move a branch, even a revoked one, to a new box: same name and address, new key; print its
    /// snapshot
    Replace {
        /// The branch
        branch: String,
        /// The new appliance's serial number
        #[arg(long, value_name = "ID")]
        chassis_id: Label,
        /// Make no key, and admit the new box once when it asks to join
        #[arg(long)]
        join: bool,
    },
    /// Make, list and revoke the keys with which boxes from one image ask to join
    #[command(subcommand)]
    JoinKey(JoinKeyCommand),
    /// List the boxes that ask to join
    Pending {
        /// List the rejected boxes in place of those that wait
        #[arg(long)]
        rejected: bool,
    },
    /// Admit a box that asks to join; under an enrolled name, it replaces that branch's box
    Approve {
        /// The box, as `pending` lists it
        chassis_id: String,
        /// The branch's name
        name: Label,
        /// The fingerprint that `vsup status` shows on the box; needed if two boxes claim one serial
        #[arg(long)]
        fingerprint: Option<String>,
        /// A label, such as region=north; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<Assignment>,
    },
    /// Turn down a box that asks to join; `approve` takes that back
    Reject {
        /// The box, as `pending` lists it
        chassis_id: String,
        /// The fingerprint of the box's key; needed if two boxes claim one serial
        #[arg(long)]
        fingerprint: Option<String>,
    },
    /// List the active alarms, grouped by their cause
    Incidents,
    /// Mark active alarms as being handled by you, until they end
    Ack(order_args::Ack),
    /// Keep the alarms of some branches from the consumers for a time; what outlasts that is then sent
    Mute(order_args::Mute),
    /// List the mutes that are in force or planned
    Mutes,
    /// End a mute
    Unmute {
        /// The mute's id, as `mutes` lists it
        id: String,
    },
    /// Wait until some branches have checked in anew, healthy and rescuable; else name the others
    Gate(order_args::Gate),
    /// Show who has changed the fleet, when and how, the oldest first
    Audit {
        /// Show only the entries about this branch
        branch: Option<String>,
        /// Show only the last COUNT entries
        #[arg(short = 'n', long, value_name = "COUNT")]
        lines: Option<usize>,
        /// Show only entries from this time on: a duration ago such as 7d, a date, or an RFC 3339
        /// time
        #[arg(long, value_name = "TIME", value_parser = since)]
        since: Option<WallTime>,
        /// Show only the entries that have each of these words
        #[arg(long, value_name = "WORDS")]
        search: Option<String>,
    },
    /// Sign in to a controller as yourself; the other commands then go to that controller
    Signin {
        /// The controller's `url`, such as https://noc.example.net
        url: String,
    },
    /// End your session, and the logins that are open under it
    Signout {
        /// End every session of this person in place of your own; needs the role admin
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// Show who the controller takes you for, and your roles
    Whoami,
    /// List the rescue logins, the oldest first
    Sessions {
        /// List only the logins to this branch
        branch: Option<String>,
        /// List only the last COUNT logins
        #[arg(short = 'n', long, value_name = "COUNT")]
        lines: Option<usize>,
    },
    /// Show what a login's shells printed: in time on a terminal, and otherwise as plain text
    Replay {
        /// The login's id, as `sessions` lists it
        id: LoginId,
        /// Print the recording as an asciicast file, for asciinema's player
        #[arg(long)]
        cast: bool,
    },
    /// Print a block for ~/.ssh/config, with which ssh, scp and sftp reach BRANCH.vsup
    SshConfig,
    /// Connect standard input and output to a branch's SSH server, as ssh's ProxyCommand
    Proxy {
        /// The branch, with or without the ending .vsup
        branch: String,
        /// The branch's name is given in hex
        #[arg(long, hide = true)]
        hex: bool,
    },
    /// Print a branch's host key, as ssh's KnownHostsCommand
    KnownHost {
        /// The branch, with or without the ending .vsup
        branch: String,
    },
    /// Log in to a branch and check its host key; a healthy branch is summoned first
    Ssh {
        /// The branch
        branch: String,
        /// Arguments to pass to ssh: options, and then a command
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<std::ffi::OsString>,
    },
    /// Clear alarms that their branches will not clear themselves
    Clear(order_args::Clear),
    /// Have branches open their tunnels and keep them open; no service is stopped
    Summon(order_args::Summon),
    /// Give a branch a new key at its next check-in; the old key works until the branch uses the
    /// new one
    Rotate {
        /// The branch
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        branch: Option<String>,
        /// Give a new key to every branch and hub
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
    /// Remove a permanently stopped controller from the fleet and from the branches' snapshots
    Retire {
        /// The `address` in that controller's config
        address: Host,
    },
    /// Allow the next reload or start to use a changed config, even though it cuts branches off
    AcceptConfig,
    /// Move this controller's SQLite store into the database that its config names
    Migrate,
    /// Write a consistent copy of the store, keys included
    Backup {
        /// The file to write the backup to
        file: PathBuf,
    },
    /// Restore a backup; keys that were issued or revoked since the backup stay issued or revoked
    Restore {
        /// A file that `backup` wrote, or one of the daily backups
        file: PathBuf,
    },
    /// Make, list and revoke tokens for the API
    #[command(subcommand)]
    Token(TokenCommand),
    /// Write out the enrolled branches and their keys, for another controller to import
    Export {
        /// The file to write the export to; standard output by default
        file: Option<PathBuf>,
    },
    /// Merge another controller's branches and revocations into this controller's store
    Import {
        /// An export, or - for standard input; or the directory of snapshots that `enroll` wrote
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token and print it; it cannot be shown again
    Create {
        /// The token's name, which the audit log shows beside each of its actions
        name: String,
        /// A viewer reads; an operator also acknowledges, clears, mutes, summons and logs in; an admin
        /// does everything
        #[arg(long)]
        role: Role,
        /// Limit the token to the branches with this label; may be repeated, and all must match
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<Assignment>,
        /// How long the token lasts, up to a year
        #[arg(long, value_name = "DURATION", default_value = DEFAULT_LIFETIME)]
        expires: String,
    },
    /// List the tokens
    List,
    /// Revoke a token, so that it stops working at once
    Revoke {
        /// The token's name
        name: String,
    },
}

#[derive(Subcommand)]
pub enum JoinKeyCommand {
    /// Make a join key, and print the snapshot that goes into an image; it cannot be shown again
    Create {
        /// The key's name, such as that of the image
        name: String,
        /// A label for each branch whose box joins with this key; may be repeated
        #[arg(long = "label", value_name = "NAME=VALUE")]
        labels: Vec<Assignment>,
        /// How long the key admits boxes, up to a year; for ever by default
        #[arg(long, value_name = "DURATION")]
        expires: Option<String>,
        /// How many boxes the key admits; any number by default
        #[arg(long, value_name = "COUNT")]
        uses: Option<std::num::NonZeroU32>,
    },
    /// List the join keys
    List,
    /// Revoke a join key; boxes that have joined do not notice
    Revoke {
        /// The key's name
        name: String,
    },
}

#[derive(Args)]
pub struct Init {
    /// The address or DNS name that branches dial
    #[arg(long, value_name = "ADDRESS")]
    pub address: Host,
    /// The controller's name in IKE; no mail is sent to it
    #[arg(long, default_value = "staging@vsup.internal")]
    pub id: Identity,
    /// A .pub file whose key may also log in to every branch; may be repeated
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Enroll {
    /// The branch's name
    #[arg(required_unless_present = "csv", conflicts_with_all = ["csv", "out", "dry_run", "encoding", "columns"])]
    pub branch: Option<Label>,
    /// The appliance's serial number; needed the first time
    #[arg(long, value_name = "ID", conflicts_with = "csv")]
    pub chassis_id: Option<Label>,
    /// Make the branch a hub, which may relay the alarms of its own branches
    #[arg(long, conflicts_with = "csv")]
    pub hub: bool,
    /// Make no key, and admit the box once when it asks to join with this chassis id
    #[arg(long, conflicts_with_all = ["hub", "out"])]
    pub join: bool,
    /// A label, such as region=north; may be repeated, and an empty value removes it
    #[arg(long = "label", value_name = "NAME=VALUE", conflicts_with = "csv")]
    pub labels: Vec<Assignment>,
    #[command(flatten)]
    pub wan: WanFlags,
    /// Enrol every row of a spreadsheet with the columns branch and chassis_id
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// The spreadsheet's character encoding, such as windows-1252, if it is not UTF-8
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// The heading of the column that holds a field, such as branch=Name; may be repeated, and an
    /// empty heading means that no column does
    #[arg(long = "column", value_name = "FIELD=HEADING", value_parser = column)]
    pub columns: Vec<(String, String)>,
    /// The directory to write each row's snapshot to
    #[arg(long, value_name = "DIR", required_unless_present_any = ["branch", "dry_run", "join"])]
    pub out: Option<PathBuf>,
    /// Check the spreadsheet, and write nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct WanFlags {
    /// The network port of the branch's WAN; this WAN replaces the branch's earlier ones
    #[arg(long, value_name = "NAME", conflicts_with = "csv")]
    pub interface: Option<InterfaceName>,
    /// The branch's address on the WAN port, such as 198.51.100.7/24; dhcp by default
    #[arg(long, requires = "interface")]
    pub address: Option<WanAddress>,
    /// The VLAN id to use on the WAN port
    #[arg(long, value_name = "ID", requires = "interface")]
    pub vlan: Option<u16>,
    /// The address of the router on the WAN
    #[arg(long, value_name = "ADDRESS", requires = "address")]
    pub gateway: Option<IpAddr>,
    /// A DNS server; may be repeated
    #[arg(long, value_name = "ADDRESS", requires = "interface", value_delimiter = ',')]
    pub dns: Vec<IpAddr>,
    /// An HTTP proxy for the branch to use when its tunnel runs over TLS
    #[arg(long, value_name = "[USER:PASSWORD@]HOST:PORT", requires = "interface")]
    pub proxy: Option<String>,
    /// The user with which the branch dials PPPoE on the WAN port
    #[arg(long, value_name = "NAME", requires_all = ["interface", "pppoe_password_file"])]
    pub pppoe_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE", requires = "pppoe_user")]
    pub pppoe_password_file: Option<PathBuf>,
    /// What routine calls may cost on this WAN in a month, such as 20MB
    #[arg(long, value_name = "BUDGET", requires = "interface")]
    pub metered: Option<Budget>,
}

fn column(text: &str) -> Result<(String, String), &'static str> {
    let (field, heading) = text.split_once('=').ok_or("write one such as branch=Name")?;
    Ok((field.into(), heading.into()))
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or("name one such as windows-1252")
}

fn since(text: &str) -> Result<WallTime, &'static str> {
    let ago = text.parse().map(|Span(duration)| vsup_host::sys::clock::wall().minus(duration)).ok();
    let time = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).ok();
    time.or(ago).ok_or("write a duration such as 7d, a date such as 2026-01-05, or a time such as 2026-01-05T03:00:00Z")
}
