//! Requests for charon, sent in batches. Under load each round trip waits behind every handshake.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;

use super::REQIDS;
use super::seats::Origin;
use crate::controller::enrolment::Branch;
use crate::model::snapshot::Controller;
use crate::tunnel::settings::Section;
use crate::tunnel::swanctl;
use crate::tunnel::vici::Vici;

pub const LOBBY: &str = "lobby";
const TEMPLATE: &str = include_str!("../../../swanctl/controller.conf.in");
const ESP: &str = "aes256gcm16-aes128gcm16-ecp256, aes256gcm16-aes128gcm16, default";

#[derive(Default)]
pub struct Orders(Vec<(&'static str, Section)>);

impl Orders {
    pub fn load_lobby(&mut self, own: &Controller) -> Result<()> {
        let none = ["remote_id", "remote_addrs", "pool", "subnets", "esp", "reqid"];
        self.load_connection(own, LOBBY, none.map(|key| (key, None)))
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
        let remote = match origin {
            Origin::Anywhere => None,
            // charon parses a subnet once, but an address at every handshake.
            Origin::Only(address) => Some(IpNet::from(address).to_string()),
        };
        let subnets: Vec<_> = own.subnets.iter().map(ToString::to_string).collect();
        let values = [
            ("remote_id", Some(branch.id.to_string())),
            ("remote_addrs", remote),
            ("pool", Some(name.to_owned())),
            ("subnets", Some(subnets.join(","))),
            ("esp", Some(ESP.to_owned())),
            ("reqid", Some(reqid(branch.management_ip).to_string())),
        ];
        self.load_connection(own, name, values)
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
        values: [(&str, Option<String>); 6],
    ) -> Result<()> {
        let values = [&values[..], &[("local_id", Some(own.id.to_string()))]].concat();
        let filled = Section::from_template(TEMPLATE, &values)?;
        let (_, connection) = filled.sections_of("connections").next().context("bad template")?;
        self.0.push(("load-conn", swanctl::connection_message(name, connection, "")));
        Ok(())
    }
}

fn reqid(address: IpAddr) -> u32 {
    let bits = match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => address.to_bits() as u32,
    };
    REQIDS.start() | bits & (REQIDS.end() - REQIDS.start())
}
