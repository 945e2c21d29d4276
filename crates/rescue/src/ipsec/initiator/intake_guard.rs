//! Blocks every local process but vsup from connecting to the controllers' intakes, the HTTP ports
//! that receive alarms and check-ins.
//!
//! A controller identifies a branch only by its tunnel. Anyone who could connect to the intake from
//! the management IP could therefore clear the branch's alarms and be offered its snapshot. The
//! block is in the kernel before charon dials, and stays until charon has ended, even if vsup dies.

use anyhow::Result;
use ipnet::IpNet;
use vsup_model::alarm::INTAKE_PORT;
use vsup_model::route::Route;

use super::Context;
use crate::ipsec::xfrm;
use crate::wan::netlink::TcpService;

impl Context {
    /// Blocks everyone but vsup from the alarm intakes. Safe to repeat, and restores any missing
    /// part of the block. A failure is also shown as a warning in `status`.
    pub(super) async fn guard_intakes(&self, route: &Route) -> Result<()> {
        let intakes = self.intakes_behind(route);
        let guarded = match self.namespace() {
            Some(rescue) => rescue.keep_box_from(&intakes).await,
            None => self.guard_in_box(&intakes).await,
        };
        let warning = |error| format!("others on this box may post as the branch: {error:#}");
        self.program.warnings.set("intake", guarded.as_ref().err().map(warning));
        guarded
    }

    /// Returns the addresses and ports of the alarm intakes, of any known controller, that may be
    /// reachable through this route's tunnel.
    pub(super) fn intakes_behind(&self, route: &Route) -> Vec<TcpService> {
        let subnets: Vec<IpNet> = route.controller.subnets.iter().map(|subnet| subnet.0).collect();
        let own_snapshot = route.snapshot.controllers.iter();
        let mut addresses: Vec<_> =
            own_snapshot.filter_map(|listed| listed.alarm_url.as_ref()?.socket()).collect();
        addresses.extend(self.known_intakes.borrow().iter());
        addresses.retain(|intake| subnets.iter().any(|subnet| subnet.contains(&intake.ip())));
        addresses.sort();
        addresses.dedup();
        let mut intakes: Vec<_> = addresses.into_iter().map(TcpService::from).collect();

        // A vsup controller listens on `INTAKE_PORT` even if the snapshot does not say so. Unless
        // the snapshot names that port, block it on all of the tunnel's subnets.
        let named = route.controller.alarm_url.as_ref().and_then(|url| url.socket());
        if named.is_none_or(|intake| intake.port() != INTAKE_PORT) {
            for network in subnets {
                intakes.push(TcpService { network: network.trunc(), port: INTAKE_PORT });
            }
        }
        intakes
    }

    /// Blocks the alarm intakes when there is no rescue namespace. Uses IPsec policies, since a
    /// socket that is bound to a device bypasses routing rules. Also adds routing rules, as a
    /// fallback for when the kernel lacks IPsec policies or someone flushes them.
    async fn guard_in_box(&self, intakes: &[TcpService]) -> Result<()> {
        self.wans.claim_tables();
        let blocked = xfrm::block_unmarked(intakes.to_vec(), self.program.role.mark).await;
        // Ignore a failure to add the routing rules. In some user namespaces a rule cannot cover
        // all user ids, and the IPsec policies work without the rules.
        let _ = self.wans.refuse_users(intakes).await;
        blocked
    }
}
