//! Measures vsup's own traffic on a WAN: its bytes of IP, and how long an answer takes.

use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use crate::net::Stream;

const UDP_HEADER: usize = 8;
/// With the timestamp option.
const TCP_HEADER: usize = 32;
/// The packets that open and close a TCP connection.
const TCP_HANDSHAKES: usize = 7;

#[derive(Default)]
pub struct Gauge {
    bytes: Cell<u64>,
    round_trip: Cell<Duration>,
}

impl Gauge {
    pub fn add(&self, bytes: u64) {
        self.bytes.set(self.bytes.get() + bytes);
    }

    pub fn count_datagram(&self, remote: IpAddr, payload: &[u8]) {
        self.add((ip_header(remote) + UDP_HEADER + payload.len()) as u64);
    }

    /// Returns the bytes since the last call.
    pub fn take_bytes(&self) -> u64 {
        self.bytes.take()
    }

    pub fn has_bytes(&self) -> bool {
        self.bytes.get() > 0
    }

    /// The longest that an answer has taken.
    pub fn round_trip(&self) -> Duration {
        self.round_trip.get()
    }

    pub fn answered(&self, asked: Instant) {
        self.round_trip.set(self.round_trip().max(asked.elapsed()));
    }

    /// Times an exchange of one round trip, if it succeeds.
    pub async fn time<T, E>(&self, exchange: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let asked = Instant::now();
        exchange.await.inspect(|_| self.answered(asked))
    }
}

fn ip_header(remote: IpAddr) -> usize {
    if remote.is_ipv4() { 20 } else { 40 }
}

/// A TCP stream whose bytes are counted. The headers are reckoned, as one acknowledgement for each
/// segment.
pub struct Counted {
    stream: Box<dyn Stream>,
    gauge: Rc<Gauge>,
    headers: usize,
    segment: usize,
}

impl Counted {
    pub fn new(stream: Box<dyn Stream>, remote: IpAddr, segment: usize, gauge: Rc<Gauge>) -> Self {
        let headers = ip_header(remote) + TCP_HEADER;
        gauge.add((TCP_HANDSHAKES * headers) as u64);
        Self { stream, gauge, headers, segment }
    }

    fn count(&self, bytes: usize) {
        self.gauge.add((bytes + 2 * self.headers * bytes.div_ceil(self.segment)) as u64);
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.count(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        self.count(written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
