//! Keeps the controller's charon running, and adopts it after a crash of the controller.

pub mod addresses;
pub mod dhcp;
mod gateway;
pub mod orphan;
mod refusals;
mod requests;
mod session;
pub mod tls;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
pub use gateway::Gateway;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Receiver;
use vsup_host::process::Launch;
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::config::Esp;
use vsup_rescue::ipsec::charon::{Charon, ConfigDir, EspIn, Profile};
use vsup_rescue::ipsec::program::Program;
use vsup_rescue::ipsec::settings::Section;
use vsup_rescue::ipsec::vici::Hung;
use vsup_rescue::ipsec::{charon, xfrm};
use vsup_rescue::wan::netlink::Table;

use super::fence::Fence;
use crate::config::ControllerConfig;

/// The topic under which the controller sets a warning while no branch can connect.
pub const RESPONDER: &str = "responder";
const FORMAT: Format = Format { kind: "responder", version: 1 };
const TABLE: Table = Table { id: 8473, priority: 211 };
/// Each branch's SAs carry a reqid from this range, so that vsup can find them in the kernel after
/// charon is killed.
const REQIDS: RangeInclusive<u32> = 0x7500_0000..=0x75ff_ffff;
/// The priority of the kernel's IPsec policies for tunnels on charon's shared connections. vsup
/// finds those policies by this priority, since charon picks their reqids itself. The number is
/// close to the priorities that charon would choose.
const SHARED_PRIORITY: u32 = 368_473;

#[derive(Default, Serialize, Deserialize)]
struct ResponderRecord {
    charon: Option<charon::CharonRecord>,
    /// The controller's management address, if vsup added it to the loopback interface.
    added_address: Option<IpAddr>,
    /// The addresses that vsup added for the management subnets.
    #[serde(default)]
    subnet_addresses: Vec<IpAddr>,
}

pub struct Responder {
    gateway: Rc<Gateway>,
    charon: Option<Charon>,
    refusals: Receiver<String>,
    fence: Fence,
}

fn record_file(config: &ControllerConfig) -> Sealed {
    Sealed::for_this_boot(FORMAT, &config.dirs.run.join("responder"))
}

fn update_record(gateway: &Gateway, change: impl FnOnce(&mut ResponderRecord)) {
    let file = record_file(&gateway.config);
    let mut record = file.read().ok().flatten().unwrap_or_default();
    change(&mut record);
    if let Err(error) = file.write(&record) {
        tracing::warn!("{error:#}");
    }
}

impl Responder {
    /// Takes over the charon of an earlier controller process, if it is still running. Call this
    /// before the first `.await`, since the reaper of child processes can run from then on.
    pub fn adopt(gateway: &Rc<Gateway>) -> Self {
        let mut charon = None;
        update_record(gateway, |record| {
            charon =
                record.charon.clone().and_then(|record| Charon::adopt(&gateway.reaper, record));
        });
        gateway.roster.has_adopted_charon.set(charon.is_some());
        let unwanted = match gateway.config.tunnel.esp {
            Esp::Auto => None,
            Esp::Kernel => Some(EspIn::Userspace),
            Esp::Userspace => Some(EspIn::Kernel),
        };
        if let Some(charon) = charon.as_mut().filter(|charon| Some(charon.record.esp) == unwanted) {
            charon.child.signal(nix::sys::signal::SIGTERM);
        }
        let refusals = gateway.output.subscribe("charon", |line| refusals::parse(line).is_some());
        Self { gateway: gateway.clone(), charon, refusals, fence: Fence::new(gateway) }
    }

    pub async fn serve(mut self) {
        let gateway = self.gateway.clone();
        let serving = async {
            loop {
                let Err(error) = self.run().await;
                gateway.takes_tunnels.set(false);
                gateway.warnings.set(RESPONDER, Some(format!("no branch can connect: {error:#}")));
                gateway.roster.branches.borrow_mut().forget_tunnels();
                gateway.report_tunnels(&Default::default());
                // Only a hung charon is replaced. After any other error, charon keeps its tunnels
                // and the controller reconnects to it.
                if let Some(charon) = self.charon.as_mut().filter(|_| error.is::<Hung>()) {
                    charon.stop().await;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.charon.take_if(|charon| {
                    error.is::<Hung>() || charon.child.wait().now_or_never().is_some()
                });
            }
        };
        tokio::select! {
            () = gateway.stopped() => {}
            () = serving => {}
        }
        let mut cleaned = Ok(());
        if let Some(charon) = &mut self.charon {
            charon.stop().await;
        }
        if self.charon.is_some() || self.fence.is_ours() {
            cleaned = self.withdraw().await;
        }
        let released = cleaned.and(addresses::release(&gateway).await);
        released.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }

    async fn run(&mut self) -> Result<std::convert::Infallible> {
        let mut launch = Launch::default();
        launch.output = self.gateway.output.for_helper("charon");
        // charon blocks if its log pipe fills up while no controller reads it. Enlarge the pipe to
        // hold the log of some 500 handshakes.
        if let Some(pipe) = &launch.output
            && let Err(error) = nix::fcntl::fcntl(&**pipe, nix::fcntl::F_SETPIPE_SZ(1 << 20))
        {
            tracing::debug!("charon's log pipe keeps its size: {error}");
        }
        if self.charon.is_none() {
            if let Err(taken) = ensure_ports_are_free() {
                // The IKE ports are taken, so clean up only if this controller set up the firewall
                // table (the fence). Otherwise another controller may hold the ports, and own the
                // routes and the table.
                if self.fence.is_ours() {
                    self.withdraw().await?;
                }
                return Err(taken);
            }
            self.clean_kernel().await?;
        }
        self.fence.raise().await;
        if self.charon.is_none() {
            let config = &self.gateway.config;
            let fleet = self.gateway.roster.branches.borrow().ids().len();
            let program = Program::find(&config.tunnel)?;
            let dir = ConfigDir::prepare(
                &config.dirs.run,
                &profile(fleet),
                EspIn::choose(config.tunnel.esp, None).await,
                program.build,
            )?;
            let charon = Charon::spawn(&self.gateway.reaper, launch, &program, &dir)?;
            update_record(&self.gateway, |record| record.charon = Some(charon.record.clone()));
            self.charon = Some(charon);
        }
        let charon = self.charon.as_mut().context("no charon")?;
        session::serve(&self.gateway, charon, &mut self.refusals).await
    }

    /// Removes the IPsec state and routes that a stopped charon left in the kernel, and then the
    /// firewall table that filters traffic from branches.
    async fn withdraw(&mut self) -> Result<()> {
        self.clean_kernel().await?;
        self.fence.lower().await;
        Ok(())
    }

    async fn clean_kernel(&self) -> Result<()> {
        // Ignore errors: a kernel without IPsec tables refuses the request, but has nothing to
        // remove.
        let _ = xfrm::remove(None, REQIDS).await;
        let _ = xfrm::remove_by_priority(SHARED_PRIORITY).await;
        self.gateway.netlink.flush(&[TABLE]).await
    }
}

/// Fails if the IKE ports are taken. charon itself would only log the conflict, and keep running
/// without receiving anything.
fn ensure_ports_are_free() -> Result<()> {
    for port in [500, 4500] {
        std::net::UdpSocket::bind(("0.0.0.0", port)).with_context(|| {
            format!("cannot use UDP port {port}; is another IKE daemon running?")
        })?;
    }
    Ok(())
}

/// charon's settings for a fleet of this size.
fn profile(fleet: usize) -> Profile {
    // Make charon's routing rule skip packets with this firewall mark. charon can then find its
    // route to a branch with one lookup, instead of listing all routes.
    let netlink = Section::default().with("fwmark", format!("!{:#x}", 0x7500_0000 | TABLE.id));
    let plugins = Section::default()
        .with_section("kernel-netlink", netlink)
        .with_section(dhcp::PLUGIN, dhcp::plugin_settings());
    // Reserve threads, so that handshakes waiting for a DHCP lease leave charon able to read the
    // lease, answer DPD and answer vsup. Four critical threads are always busy, and with userspace
    // ESP so are four medium threads.
    let reserved = Section::default().with("critical", "6").with("high", "1").with("medium", "5");
    // strongSwan advises 5 to 20 tunnels for each row of its table.
    let rows = (fleet / 16).next_power_of_two().max(1024);
    // Beyond these, charon ignores new callers, and so finishes the handshakes that it has begun.
    let half_open = (fleet / 100).clamp(2000, 10_000);
    let tuning = Section::default()
        .with("ikesa_table_size", rows.to_string())
        .with("ikesa_table_segments", (rows / 64).min(256).to_string())
        .with("init_limit_half_open", half_open.to_string())
        .with("init_limit_job_load", half_open.to_string())
        // Set charon's flood limits high: after an outage many branches call at once, some of them
        // from one address behind a carrier's NAT.
        .with("block_threshold", "500")
        .with("cookie_threshold", "500")
        .with("cookie_threshold_ip", "100")
        .with("half_open_timeout", "15")
        .with_section("processor", Section::default().with_section("priority_threads", reserved))
        .with_section("plugins", plugins);
    Profile {
        ports: (500, 4500),
        table: TABLE,
        installs_routes: true,
        threads: 20,
        more_plugins: &[dhcp::PLUGIN],
        extra: tuning,
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, ResponderRecord);
}
