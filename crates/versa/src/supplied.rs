//! The command-line flags that supply or override values when a Versa-style configuration is
//! imported. The fields' doc comments are the help text.

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use vsup_model::endpoint::{Host, HttpUrl, Subnet};
use vsup_model::name::{InterfaceName, Label};
use vsup_model::snapshot::{Identity, Proposal};

#[derive(Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "For a Versa-style configuration")]
pub struct Supplied {
    /// A management network behind the controller; may be repeated
    #[arg(long = "subnet", value_name = "NETWORK")]
    pub subnets: Vec<Subnet>,
    /// The controller's URL for alarms; its address must be within a --subnet
    #[arg(long, value_name = "URL")]
    pub alarm_url: Option<HttpUrl>,
    /// The Linux name of a WAN port, such as vni-0/0=eth1; may be repeated
    #[arg(long = "interface", value_name = "PORT=NAME")]
    pub interfaces: Vec<PortName>,
    /// The gateway for the static WAN whose network contains this address; may be repeated
    #[arg(long = "gateway", value_name = "ADDRESS")]
    pub gateways: Vec<IpAddr>,
    /// Import no WAN, and use the host's routes as they are
    #[arg(long, conflicts_with_all = ["interfaces", "gateways"])]
    pub host_routes: bool,
    /// The device to import, if the file holds several
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// The vpn-profile to import, as NAME or ORG/NAME
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,
    /// The branch's name
    #[arg(long, value_name = "NAME")]
    pub branch: Option<Label>,
    /// The branch's chassis id
    #[arg(long, value_name = "ID")]
    pub chassis_id: Option<Label>,
    /// The branch's IKE identity
    #[arg(long)]
    pub id: Option<Identity>,
    /// A controller's address; may be repeated
    #[arg(long = "controller", value_name = "HOST")]
    pub controllers: Vec<Host>,
    /// The controller's IKE identity
    #[arg(long, value_name = "ID")]
    pub controller_id: Option<Identity>,
    /// A file that holds the branch's key
    #[arg(long, value_name = "FILE")]
    pub psk_file: Option<PathBuf>,
    /// A file that holds the controller's key
    #[arg(long, value_name = "FILE")]
    pub remote_psk_file: Option<PathBuf>,
    /// IKE algorithms, in strongSwan's notation; may be repeated
    #[arg(long = "ike-proposal", value_name = "PROPOSAL")]
    pub ike: Vec<Proposal>,
    /// ESP algorithms, in strongSwan's notation; may be repeated
    #[arg(long = "esp-proposal", value_name = "PROPOSAL")]
    pub esp: Vec<Proposal>,
}

#[derive(Clone, PartialEq)]
pub struct PortName {
    /// Versa's name for a port, such as `vni-0/0`, or for one of the port's logical interfaces
    /// (units), such as `vni-0/0.1`.
    pub vendor: String,
    pub linux: InterfaceName,
}

impl FromStr for PortName {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((vendor, linux)) if !vendor.is_empty() => {
                Ok(Self { vendor: vendor.into(), linux: linux.parse()? })
            }
            _ => Err("write it like vni-0/0=eth1".into()),
        }
    }
}
