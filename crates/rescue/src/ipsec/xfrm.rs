//! The kernel's IPsec (XFRM) tables: tests for ESP support, removes what a killed charon left, and
//! adds the policies that block traffic other than vsup's.
//!
//! Offsets are those of the structs in `linux/xfrm.h`.

use std::collections::HashSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, sockopt};

use crate::net::namespace;
use crate::net::namespace::Namespace;
use crate::wan::netlink::TcpService;

const NEW_SA: u16 = 0x10;
const DELETE_SA: u16 = 0x11;
const GET_SA: u16 = 0x12;
const NEW_POLICY: u16 = 0x13;
const DELETE_POLICY: u16 = 0x14;
const GET_POLICY: u16 = 0x15;
const TEMPLATE_ATTRIBUTE: u16 = 5;
const AEAD_ATTRIBUTE: u16 = 18;
const MARK_ATTRIBUTE: u16 = 21;
const OUTBOUND: u8 = 1;
const BLOCK: u8 = 1;
/// The priority of the blocking policies. The lowest number wins, and charon's are far higher.
const BLOCK_PRIORITY: u32 = 1;
const HEADER_BYTES: usize = 16;
const ANY_REQID: RangeInclusive<u32> = 0..=u32::MAX;

// The size and field offsets of `struct xfrm_usersa_info`.
const SA_BYTES: usize = 217_usize.next_multiple_of(align_of::<u64>());
const SA_DESTINATION_AND_SPI: std::ops::Range<usize> = 56..76;
const SA_PROTOCOL: usize = 76;
const SA_SOURCE: usize = 80;
const SA_REQID: usize = 208;
const SA_FAMILY: usize = 212;
// The size and field offsets of `struct xfrm_userpolicy_info`, which starts with a selector.
const POLICY_BYTES: usize = 164_usize.next_multiple_of(align_of::<u64>());
const SELECTOR_BYTES: usize = 56;
const SELECTOR_SOURCE: usize = 16;
const SELECTOR_PORT_AND_MASK: usize = 32;
const SELECTOR_FAMILY: usize = 40;
const SELECTOR_PREFIX: usize = 42;
const SELECTOR_PROTOCOL: usize = 44;
const POLICY_PRIORITY: usize = 152;
const POLICY_INDEX_AND_DIRECTION: std::ops::Range<usize> = 156..161;
const POLICY_DIRECTION: usize = 160;
const POLICY_ACTION: usize = 161;
// The field offsets of `struct xfrm_user_tmpl`.
const TEMPLATE_DESTINATION: usize = 0;
const TEMPLATE_SOURCE: usize = 28;
const TEMPLATE_REQID: usize = 44;

/// Tests whether the kernel supports ESP. The only reliable test is to add an SA, so this adds one
/// that matches no traffic, and removes it.
pub async fn try_esp(namespace: Option<&Namespace>) -> Result<()> {
    let mut sa = vec![0; SA_BYTES];
    let destination_and_spi =
        [[192, 0, 2, 0], [0; 4], [0; 4], [0; 4], fastrand::u32(256..).to_be_bytes()];
    sa[SA_DESTINATION_AND_SPI].copy_from_slice(destination_and_spi.as_flattened());
    sa[SA_PROTOCOL] = libc::IPPROTO_ESP as u8;
    sa[SA_REQID..][..4].copy_from_slice(&super::swanctl::REQID.to_ne_bytes());
    sa[SA_FAMILY..][..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());

    let name = b"rfc4106(gcm(aes))";
    let key_bits = 160_u32;
    let icv_bits = 128_u32;
    let padding = vec![0; 64 - name.len()];
    let cipher =
        [name, &padding[..], &key_bits.to_ne_bytes(), &icv_bits.to_ne_bytes(), &[0; 20]].concat();
    let attribute = [(4 + cipher.len() as u16).to_ne_bytes(), AEAD_ATTRIBUTE.to_ne_bytes()];

    let request = [&sa, attribute.as_flattened(), &cipher].concat();
    Xfrm::with(namespace, move |xfrm| {
        xfrm.ask(NEW_SA, libc::NLM_F_ACK, &request).and(xfrm.delete_sa(&sa))
    })
    .await
}

/// Whether the kernel has lost all SAs or all policies with this reqid, as after
/// `ip xfrm state flush`. charon does not notice such a loss.
pub async fn is_flushed(namespace: Option<&Namespace>, reqid: u32) -> bool {
    let reqids = reqid..=reqid;
    let flushed =
        move |xfrm: &Xfrm| Ok(xfrm.sas(&reqids)?.is_empty() || xfrm.policies(&reqids)?.is_empty());
    Xfrm::with(namespace, flushed).await.unwrap_or(false)
}

/// Removes the SAs and policies with these reqids. Returns the virtual IPs that they were for.
pub async fn remove(
    namespace: Option<&Namespace>,
    reqids: RangeInclusive<u32>,
) -> Result<Vec<IpAddr>> {
    Xfrm::with(namespace, move |xfrm| {
        for sa in xfrm.sas(&reqids)? {
            xfrm.delete_sa(&sa)?;
        }
        let mut addresses = Vec::new();
        for policy in xfrm.policies(&reqids)? {
            xfrm.delete_policy(&policy)?;
            if policy[POLICY_INDEX_AND_DIRECTION].last() == Some(&OUTBOUND) {
                addresses.extend(source_of(&policy));
            }
        }
        Ok(addresses)
    })
    .await
}

/// Adds IPsec policies that block the packets that the box sends or forwards to `services`, unless
/// the packet's mark has `bit` set. Marked packets go on to charon's policies or routes. Safe to
/// repeat.
pub async fn block_unmarked(services: Vec<TcpService>, bit: u32) -> Result<()> {
    let block = move |xfrm: &Xfrm| {
        for service in services {
            let request = [blocking_policy(service), lacks_mark(bit)].concat();
            match xfrm.ask(NEW_POLICY, libc::NLM_F_ACK, &request) {
                Err(error) if error.downcast_ref() != Some(&Errno::EEXIST) => return Err(error),
                Ok(_) | Err(_) => {}
            }
        }
        Ok(())
    };
    Xfrm::with(None, block).await.context("cannot add an IPsec policy")
}

/// Removes what [`block_unmarked`] has added for this bit.
pub async fn unblock(bit: u32) -> Result<()> {
    Xfrm::with(None, move |xfrm| {
        let mark = lacks_mark(bit);
        for policy in xfrm.ask(GET_POLICY, libc::NLM_F_DUMP, &[])? {
            let attributes = policy.get(POLICY_BYTES..).unwrap_or_default();
            if attribute(attributes, MARK_ATTRIBUTE) == mark.get(4..)
                && policy[POLICY_ACTION] == BLOCK
            {
                xfrm.delete(DELETE_POLICY, &[policy_id(&policy), mark.clone()].concat())?;
            }
        }
        Ok(())
    })
    .await
}

fn blocking_policy(TcpService { network, port }: TcpService) -> Vec<u8> {
    let (family, destination) = match network.addr() {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let mut policy = vec![0; POLICY_BYTES];
    policy[..destination.len()].copy_from_slice(&destination);
    let port_and_mask = [port.to_be_bytes(), [0xff; 2]];
    policy[SELECTOR_PORT_AND_MASK..][..4].copy_from_slice(port_and_mask.as_flattened());
    policy[SELECTOR_FAMILY..][..2].copy_from_slice(&(family as u16).to_ne_bytes());
    policy[SELECTOR_PREFIX] = network.prefix_len();
    policy[SELECTOR_PROTOCOL] = libc::IPPROTO_TCP as u8;
    policy[POLICY_PRIORITY..][..4].copy_from_slice(&BLOCK_PRIORITY.to_ne_bytes());
    policy[POLICY_DIRECTION] = OUTBOUND;
    policy[POLICY_ACTION] = BLOCK;
    policy
}

/// Builds the netlink attribute that limits a policy to packets whose mark lacks `bit`. The
/// attribute holds the value 0, with `bit` as the mask.
fn lacks_mark(bit: u32) -> Vec<u8> {
    let header = [12_u16.to_ne_bytes(), MARK_ATTRIBUTE.to_ne_bytes()];
    [header.as_flattened(), &[0; 4], &bit.to_ne_bytes()].concat()
}

fn policy_id(policy: &[u8]) -> Vec<u8> {
    [&policy[..SELECTOR_BYTES], &policy[POLICY_INDEX_AND_DIRECTION], &[0; 3]].concat()
}

/// Removes the policies with this priority, and the SAs that they lead to.
pub async fn remove_by_priority(priority: u32) -> Result<()> {
    Xfrm::with(None, move |xfrm| remove_with_priority(xfrm, priority)).await
}

fn remove_with_priority(xfrm: &Xfrm, priority: u32) -> Result<()> {
    let mut policies = xfrm.policies(&ANY_REQID)?;
    policies.retain(|policy| field(policy, POLICY_PRIORITY) == Some(priority.to_ne_bytes()));
    // Match SAs by their addresses as well as their reqid, since another IKE daemon may use the
    // same reqids.
    let ends = |bytes: &[u8], [source, destination, reqid]: [usize; 3]| {
        Some((
            field::<16>(bytes, source)?,
            field::<16>(bytes, destination)?,
            field::<4>(bytes, reqid)?,
        ))
    };
    let of_policy =
        |policy| ends(template(policy)?, [TEMPLATE_SOURCE, TEMPLATE_DESTINATION, TEMPLATE_REQID]);
    let policy_ends: HashSet<_> =
        policies.iter().map(Vec::as_slice).filter_map(of_policy).collect();
    for sa in xfrm.sas(&ANY_REQID)? {
        let sa_ends = ends(&sa, [SA_SOURCE, SA_DESTINATION_AND_SPI.start, SA_REQID]);
        if sa_ends.is_some_and(|sa_ends| policy_ends.contains(&sa_ends)) {
            xfrm.delete_sa(&sa)?;
        }
    }
    for policy in &policies {
        xfrm.delete_policy(policy)?;
    }
    Ok(())
}

fn template(policy: &[u8]) -> Option<&[u8]> {
    attribute(policy.get(POLICY_BYTES..)?, TEMPLATE_ATTRIBUTE)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn is_among(reqid: Option<[u8; 4]>, reqids: &RangeInclusive<u32>) -> bool {
    reqid.is_some_and(|reqid| reqids.contains(&u32::from_ne_bytes(reqid)))
}

fn source_of(selector: &[u8]) -> Option<IpAddr> {
    match i32::from(u16::from_ne_bytes(field(selector, SELECTOR_FAMILY)?)) {
        libc::AF_INET => field::<4>(selector, SELECTOR_SOURCE).map(IpAddr::from),
        _ => field::<16>(selector, SELECTOR_SOURCE).map(IpAddr::from),
    }
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

struct Xfrm(OwnedFd);

impl Xfrm {
    /// Opens an XFRM netlink socket in `namespace`, and runs `work` with it on another thread. The
    /// event loop must not wait for it: a dump can be long, and the ESP test may load kernel
    /// modules.
    async fn with<T: Send + 'static>(
        namespace: Option<&Namespace>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let fd = namespace::within(namespace, vsup_host::sys::fd::xfrm_socket)?;
        socket::setsockopt(&fd, sockopt::ReceiveTimeout, &nix::sys::time::TimeVal::new(5, 0))?;
        vsup_host::store::off_loop(move || work(&Self(fd))).await
    }

    fn sas(&self, reqids: &RangeInclusive<u32>) -> Result<Vec<Vec<u8>>> {
        let mut sas = self.ask(GET_SA, libc::NLM_F_DUMP, &[])?;
        sas.retain(|sa| sa.len() >= SA_BYTES && is_among(field(sa, SA_REQID), reqids));
        Ok(sas)
    }

    fn policies(&self, reqids: &RangeInclusive<u32>) -> Result<Vec<Vec<u8>>> {
        let reqid_of = |policy: &[u8]| field(template(policy)?, TEMPLATE_REQID);
        let mut policies = self.ask(GET_POLICY, libc::NLM_F_DUMP, &[])?;
        policies.retain(|policy| is_among(reqid_of(policy), reqids));
        Ok(policies)
    }

    fn delete_sa(&self, sa: &[u8]) -> Result<()> {
        let id = [&sa[SA_DESTINATION_AND_SPI], &sa[SA_FAMILY..][..2], &[sa[SA_PROTOCOL], 0]];
        self.delete(DELETE_SA, &id.concat())
    }

    fn delete_policy(&self, policy: &[u8]) -> Result<()> {
        self.delete(DELETE_POLICY, &policy_id(policy))
    }

    /// Deletes an SA or a policy. One that is gone already is no error, since it may have expired
    /// after it was listed.
    fn delete(&self, kind: u16, id: &[u8]) -> Result<()> {
        match self.ask(kind, libc::NLM_F_ACK, id) {
            Err(error) if matches!(error.downcast_ref(), Some(Errno::ESRCH | Errno::ENOENT)) => {
                Ok(())
            }
            deleted => deleted.map(drop),
        }
    }

    /// Sends one netlink request, and returns the payloads of the answers, up to the
    /// acknowledgement or the end of the dump.
    fn ask(&self, kind: u16, flags: i32, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let length = ((HEADER_BYTES + payload.len()) as u32).to_ne_bytes();
        let flags = ((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes();
        let request = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], payload].concat();
        socket::send(self.0.as_raw_fd(), &request, MsgFlags::empty())?;
        let mut answers = Vec::new();
        let mut buffer = vec![0; 32 << 10];
        loop {
            let count = match socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Err(Errno::EINTR) => continue,
                count => count?,
            };
            let mut rest = &buffer[..count];
            while let Some(length) = field(rest, 0).map(|bytes| u32::from_ne_bytes(bytes) as usize)
            {
                let payload = rest.get(HEADER_BYTES..length).context("short netlink message")?;
                match field(rest, 4).map(u16::from_ne_bytes).map(i32::from) {
                    Some(libc::NLMSG_DONE | libc::NLMSG_ERROR) => {
                        return match field(payload, 0).map_or(0, i32::from_ne_bytes) {
                            0 => Ok(answers),
                            error => Err(Errno::from_raw(-error).into()),
                        };
                    }
                    _ => answers.push(payload.to_vec()),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

#[test]
fn no_request_is_made_on_the_event_loop() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().max_blocking_threads(1).build().unwrap().block_on(async {
        // Occupy the only blocking thread, so that `is_flushed` could finish at once only by doing
        // its work on the event loop's thread.
        let (release, held) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || held.recv());
        let mut asked = std::pin::pin!(is_flushed(None, 1));
        assert_eq!(futures_util::FutureExt::now_or_never(&mut asked), None);
        drop(release);
        asked.await;
    });
}
