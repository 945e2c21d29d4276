//! Probes a SIP server with an OPTIONS request, over UDP or TCP. Any final response, even an error,
//! shows that the server is alive.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{setsockopt, sockopt};
use rsip::headers::{self, UntypedHeader};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UdpSocket;
use vsup_model::config::probe::{SipTarget, SipTransport};
use vsup_model::failure::Health;
use vsup_rescue::net;

/// The first and the longest retransmission interval: T1 and T2 in RFC 3261.
const FIRST_RESEND: Duration = Duration::from_millis(500);
const LONGEST_RESEND: Duration = Duration::from_secs(4);

/// Probes `target`. There is no time limit here, so the caller must set one.
pub async fn options(target: &SipTarget) -> Result<Health> {
    let status = match target.transport {
        SipTransport::Udp => over_udp(target).await,
        SipTransport::Tcp => over_tcp(target).await,
    };
    // The error names only the server, since the URI may hold a password.
    Ok(match status.with_context(|| format!("cannot probe sip:{}", target.server))? {
        503 => Health::Degraded("SIP 503".into()),
        _ => Health::Good,
    })
}

async fn over_udp(target: &SipTarget) -> Result<u16> {
    let addresses = net::addresses(&target.server).await?;
    let asks = addresses.into_iter().map(|server| Box::pin(ask_udp(target, server)));
    Ok(futures_util::future::select_ok(asks).await?.0)
}

/// Sends OPTIONS over UDP, repeats it until a final response comes, and returns the status code.
/// The socket is left unconnected, because a server may answer from another port or address.
async fn ask_udp(target: &SipTarget, server: SocketAddr) -> Result<u16> {
    let socket = UdpSocket::bind((net::udp_to(server).await?.local_addr()?.ip(), 0)).await?;
    // Ask the kernel to report ICMP errors, such as "port unreachable". Without this option, an
    // unconnected socket would not learn that the server's port is closed.
    match server {
        SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
        SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
    }
    let call_id = token();
    let request = request(target, "UDP", socket.local_addr()?, &call_id);
    let mut wait = FIRST_RESEND;
    let mut response = vec![0; 8 << 10];
    loop {
        socket.send_to(request.as_bytes(), server).await?;
        let answered = async {
            loop {
                let (length, from) = socket.recv_from(&mut response).await?;
                let response = response.get(..length).unwrap_or_default();
                let is_ours =
                    from == server || memchr::memmem::find(response, call_id.as_bytes()).is_some();
                if is_ours && let Some(status) = status_of(response) {
                    return Ok(status);
                }
            }
        };
        if let Ok(outcome) = tokio::time::timeout(wait, answered).await {
            return outcome;
        }
        wait = (wait * 2).min(LONGEST_RESEND);
    }
}

async fn over_tcp(target: &SipTarget) -> Result<u16> {
    let mut stream = net::connect(&target.server).await?;
    let request = request(target, "TCP", stream.local_addr()?, &token());
    stream.write_all(request.as_bytes()).await?;
    let mut lines = BufReader::new(stream.take(64 << 10)).split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        if let Some(status) = status_of(&line) {
            return Ok(status);
        }
    }
    bail!("the connection closed with no SIP response")
}

fn token() -> String {
    format!("{:016x}", fastrand::u64(..))
}

fn request(target: &SipTarget, transport: &str, local: SocketAddr, call_id: &str) -> String {
    // Use untyped headers, because rsip's typed headers cannot hold an IPv6 address.
    let headers: Vec<rsip::Header> = vec![
        headers::Via::new(format!("SIP/2.0/{transport} {local};branch=z9hG4bK{};rport", token()))
            .into(),
        headers::MaxForwards::new("70").into(),
        headers::From::new(format!("<sip:vsup@{local}>;tag={}", token())).into(),
        headers::To::new(format!("<{}>", target.uri)).into(),
        headers::CallId::new(call_id).into(),
        headers::CSeq::new("1 OPTIONS").into(),
        headers::ContentLength::new("0").into(),
    ];
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    format!("{} {} {}\r\n{headers}\r\n", rsip::Method::Options, target.uri, rsip::Version::V2)
}

/// Returns the status code if `response` is a final SIP response. Only the status line is parsed.
/// The rsip parser rejects headers that span several lines, which would fail the probe and get a
/// healthy server restarted.
fn status_of(response: &[u8]) -> Option<u16> {
    let mut words = response.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let version = words.next()?;
    if !version.eq_ignore_ascii_case(b"SIP/2.0") {
        return None;
    }
    let status = std::str::from_utf8(words.next()?).ok()?.parse().ok()?;
    (200..700).contains(&status).then_some(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_of_a_response_counts_and_an_echo_does_not() {
        let compact = b"SIP/2.0 404 Not Here\r\nv: SIP/2.0/UDP\r\n [2001:db8::1]\r\ni: x\r\n\r\n";
        assert_eq!(status_of(compact), Some(404));
        assert_eq!(status_of(b"\r\nsip/2.0 503\n"), Some(503));
        assert_eq!(status_of(b"OPTIONS sip:192.0.2.1 SIP/2.0\r\n"), None);
        assert_eq!(status_of(b"HTTP/1.1 200 OK\r\n"), None);
    }

    #[test]
    fn the_request_is_one_that_a_sip_parser_accepts() {
        let target = "sip:192.0.2.1:5060".parse().unwrap();
        let text = request(&target, "UDP", "192.0.2.2:4000".parse().unwrap(), "1");
        let parsed = rsip::Request::try_from(text.as_str()).unwrap();
        assert_eq!((parsed.method, parsed.headers.iter().count()), (rsip::Method::Options, 7));
    }
}
