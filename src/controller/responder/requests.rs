//! Requests for charon, sent in batches. Under load each round trip waits behind every handshake.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;

use super::loaded_connections::Origin;
use super::{REQIDS, SHARED_PRIORITY, dhcp};
use crate::controller::enrolment::Branch;
use crate::ipsec::settings::Section;
use crate::ipsec::swanctl;
use crate::ipsec::vici::Vici;
use crate::model::snapshot::Controller;

const TEMPLATE: &str = include_str!("../../../swanctl/controller.conf.in");
const OPTIONAL: [&str; 7] =
    ["remote_id", "remote_addrs", "pool", "subnets", "esp", "reqid", "priority"];
const ESP: &str = "aes256gcm16-aes128gcm16-ecp256, aes256gcm16-aes128gcm16, default";

#[derive(Default)]
pub struct Requests(Vec<(&'static str, Section)>);

impl Requests {
    pub fn load_lobby(&mut self, own: &Controller, name: &str, leases: bool) -> Result<()> {
        let mut values = Vec::new();
        if leases {
            values.extend(tunnel(own, dhcp::POOL));
            values.push(("priority", SHARED_PRIORITY.to_string()));
        }
        self.load_connection(own, name, &values)
    }

    pub fn load(
        &mut self,
        own: &Controller,
        name: &str,
        branch: &Branch,
        origin: Origin,
    ) -> Result<()> {
        let pool = Section::default().with("addrs", IpNet::from(branch.management_ip).to_string());
        self.0.push(("load-pool", Section::default().with_section(name, pool)));
        let mut values = tunnel(own, name).to_vec();
        values.push(("remote_id", branch.id.to_string()));
        values.push(("reqid", reqid(branch.management_ip).to_string()));
        if let Origin::Only(address) = origin {
            // charon parses a subnet once, but an address at every handshake.
            values.push(("remote_addrs", IpNet::from(address).to_string()));
        }
        self.load_connection(own, name, &values)
    }

    /// charon searches its keys from the one last loaded.
    pub fn put_key_first(&mut self, name: &str, branch: &Branch) {
        self.0.push(("load-shared", super::keys::message(name, branch)));
    }

    pub fn unload(&mut self, name: &str) {
        self.0.push(("unload-conn", Section::default().with("name", name)));
    }

    pub fn unload_pool(&mut self, name: &str) {
        self.0.push(("unload-pool", Section::default().with("name", name)));
    }

    /// Tells the branch, but does not wait for its answer.
    pub fn terminate(&mut self, by: &str, which: &str) {
        self.0.push(("terminate", Section::default().with(by, which).with("force", "yes")));
    }

    pub async fn send(&mut self, vici: &mut Vici) -> Result<()> {
        let orders = std::mem::take(&mut self.0);
        let answers = vici.request_all(&orders).await?;
        // charon refuses to end a tunnel that is gone, or to drop a pool that it never had.
        let may_fail = |command| matches!(command, "terminate" | "unload-pool");
        let mut binding =
            orders.iter().zip(answers).filter(|((command, _), _)| !may_fail(*command));
        binding.try_for_each(|(_, answer)| answer.map(drop))
    }

    fn load_connection(
        &mut self,
        own: &Controller,
        name: &str,
        given: &[(&str, String)],
    ) -> Result<()> {
        let value_of = |key| given.iter().find(|(name, _)| *name == key).map(|it| it.1.clone());
        let mut values = OPTIONAL.map(|key| (key, value_of(key))).to_vec();
        values.push(("local_id", Some(own.id.to_string())));
        let filled = Section::from_template(TEMPLATE, &values)?;
        let (_, connection) = filled.sections_of("connections").next().context("bad template")?;
        self.0.push(("load-conn", swanctl::connection_message(name, connection, "")));
        Ok(())
    }
}

fn tunnel(own: &Controller, pool: &str) -> [(&'static str, String); 3] {
    let subnets: Vec<_> = own.subnets.iter().map(ToString::to_string).collect();
    [("pool", pool.to_owned()), ("subnets", subnets.join(",")), ("esp", ESP.to_owned())]
}

fn reqid(address: IpAddr) -> u32 {
    let bits = match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => address.to_bits() as u32,
    };
    REQIDS.start() | bits & (REQIDS.end() - REQIDS.start())
}
