//! The state that the controller's tasks around charon share, and the methods by which they record
//! the tunnels and refused calls that charon reports.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use vsup_host::logging::output::Output;
use vsup_host::logging::warnings::Warnings;
use vsup_host::process::Reaper;
use vsup_host::sys::clock;
use vsup_model::route::Carrier;
use vsup_model::time::Moment;
use vsup_rescue::wan::netlink::Netlink;

use super::tls;
use crate::beats::Beats;
use crate::config::ControllerConfig;
use crate::enrolment::Branch;
use crate::link::Link;
use crate::now;
use crate::policy::load::Load;
use crate::policy::signs::Sign;
use crate::roster::Roster;
use crate::store::arrivals::Content;
use crate::store::members::Tunnel;

/// The least time between two records of refused calls for one identity. Anyone can claim an
/// identity, so without a limit a stranger could flood the store.
const NOTE_EVERY: Duration = Duration::from_secs(5);

pub struct Gateway {
    pub config: Arc<ControllerConfig>,
    pub reaper: Reaper,
    pub output: Rc<Output>,
    pub netlink: Netlink,
    /// The warnings about problems that hinder the controller at present, by topic.
    pub warnings: Warnings,
    pub stopping: watch::Sender<bool>,
    pub roster: Rc<Roster>,
    pub link: Link,
    pub load: RefCell<Load>,
    pub beats: Beats,
    /// Whether charon runs and has its settings.
    pub takes_tunnels: Cell<bool>,
    pub(super) tls_callers: tls::Callers,
    /// When a refused call was last noted, for each identity that a branch has or has had.
    refused_at: RefCell<HashMap<String, Moment>>,
}

impl Gateway {
    pub fn new(link: Link, roster: Rc<Roster>, output: Output) -> anyhow::Result<Self> {
        Ok(Self {
            config: link.store.config.clone(),
            reaper: Reaper::start()?,
            output: output.into(),
            netlink: Netlink::open()?,
            warnings: link.warnings.clone(),
            stopping: watch::Sender::new(false),
            roster,
            link,
            load: RefCell::default(),
            beats: Beats::new(),
            takes_tunnels: Cell::new(false),
            tls_callers: tls::Callers::default(),
            refused_at: RefCell::default(),
        })
    }

    pub async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    pub(super) fn saw_tunnel(&self, name: &str) {
        if let Some(branch) = self.roster.branches.borrow().named(name) {
            let tunnel = self.tunnel_of(&branch, &HashMap::new()).map(|(_, tunnel)| tunnel);
            let carrier = tunnel.as_ref().and_then(|tunnel| tunnel.carrier);
            let address = tunnel.and_then(|tunnel| tunnel.address);
            self.link.note(Content::sign(&branch, Sign::Connected { carrier, address }));
        }
        self.roster.connects.send_replace(());
    }

    /// Records each tunnel that has opened or closed. `ages` has the ages of the tunnels that
    /// charon has just listed, by their numbers.
    pub(super) fn report_tunnels(&self, ages: &HashMap<u32, Duration>) {
        let moved = self.roster.branches.borrow_mut().take_moved();
        let branches = self.roster.branches.borrow();
        for id in moved {
            self.link
                .note_tunnel(id, branches.get(id).and_then(|branch| self.tunnel_of(&branch, ages)));
        }
    }

    pub(super) fn saw_wrong_key(&self, identity: &str) {
        let branch = self.roster.branches.borrow().with_id(identity);
        if let Some(branch) = branch.filter(|_| self.is_due(identity)) {
            self.link.note(Content::sign(&branch, Sign::WrongKey));
        }
    }

    /// Records a refused call if `identity` belongs to a branch's withdrawn key. The caller has
    /// only claimed `identity` and not proved it, so it may be any text.
    pub(super) fn saw_refused_identity(&self, identity: &str) {
        let owner = self.roster.branches.borrow().former_owner(identity);
        if let Some(branch) = owner.filter(|_| self.is_due(identity)) {
            self.link.note(Content::OldKeyCalled { branch, identity: identity.into() });
        }
    }

    /// The address that a tunnel comes from, whose remote end charon knows as `origin`.
    pub fn real_address(&self, origin: SocketAddr) -> Option<IpAddr> {
        if tls::is_synthetic_address(origin.ip()) {
            self.tls_callers.real_address(origin)
        } else {
            Some(origin.ip())
        }
    }

    fn is_due(&self, identity: &str) -> bool {
        let now = now().at;
        let mut refused_at = self.refused_at.borrow_mut();
        let last = refused_at.get(&identity.to_lowercase());
        let is_due = last.is_none_or(|last| now.since(*last) >= NOTE_EVERY);
        if is_due {
            refused_at.insert(identity.to_lowercase(), now);
        }
        is_due
    }

    fn tunnel_of(&self, branch: &Branch, ages: &HashMap<u32, Duration>) -> Option<(u32, Tunnel)> {
        let (number, origin) = self.roster.branches.borrow().newest_tunnel(branch)?;
        let is_tls = |origin: SocketAddr| tls::is_synthetic_address(origin.ip());
        let carrier = origin.map(|origin| if is_tls(origin) { Carrier::Tls } else { Carrier::Udp });
        let address = origin.and_then(|origin| self.real_address(origin));
        let since = clock::wall().minus(ages.get(&number).copied().unwrap_or_default());
        let member = self.config.own.address.to_string();
        Some((number, Tunnel { branch_id: branch.id, member, since, carrier, address }))
    }
}
