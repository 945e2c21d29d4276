//! Outgoing network connections, for both health probes and alarm delivery.

pub mod http;
pub mod lines;
pub mod namespace;
pub mod tls;
pub mod tunnel_end;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UdpSocket};
use vsup_model::endpoint::{Host, HostPort};

/// The delay between tries of two addresses, as RFC 8305 recommends.
const STAGGER: std::time::Duration = std::time::Duration::from_millis(250);

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// Resolves `target` by the host's own resolver. Returns at least one address.
pub async fn addresses(target: &HostPort) -> Result<Vec<SocketAddr>> {
    match &target.host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, target.port)]),
        Host::Name(name) => {
            let found = tokio::net::lookup_host((name.as_str(), target.port)).await;
            let found: Vec<_> = found.with_context(|| format!("cannot resolve {name}"))?.collect();
            ensure!(!found.is_empty(), "{name} has no address");
            Ok(found)
        }
    }
}

/// Connects to `target`. Its addresses are tried at staggered times, so a silent address delays the
/// next only briefly.
pub async fn connect(target: &HostPort) -> Result<TcpStream> {
    let tries = addresses(target).await?.into_iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                tokio::time::sleep(STAGGER * turn).await;
            }
            TcpStream::connect(address).await
        })
    });
    let stream = futures_util::future::select_ok(tries).await.map(|(stream, _)| stream);
    stream.with_context(|| format!("cannot connect to {target}"))
}

pub async fn udp_to(peer: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(peer).await?;
    Ok(socket)
}
