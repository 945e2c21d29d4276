//! Carries IKE and ESP packets in a byte stream, framed as in RFC 9329. Each packet has the same
//! form as the payload of a UDP datagram to port 4500.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::AsyncReadExt;

use crate::net::Stream;

const PREFIX: &[u8; 6] = b"IKETCP";
const LENGTH_BYTES: usize = 2;
/// The largest frame, which is well above any IKE message with its certificates.
const MAX_FRAME_BYTES: usize = 16 << 10;
/// The size limit of the send queue. Packets that do not fit are dropped, as on a congested link.
const MAX_UNSENT_BYTES: usize = 256 << 10;
const NAT_KEEPALIVE: &[u8] = &[0xff];

pub struct Framed<S> {
    stream: S,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl<S: Stream> Framed<S> {
    pub fn originate(stream: S) -> Self {
        Self { stream, received: Vec::new(), unsent: PREFIX.to_vec() }
    }

    pub async fn accept(mut stream: S) -> io::Result<Self> {
        let mut prefix = [0; PREFIX.len()];
        stream.read_exact(&mut prefix).await?;
        if prefix != *PREFIX {
            return Err(malformed());
        }
        Ok(Self { stream, received: Vec::new(), unsent: Vec::new() })
    }

    /// Queues a packet. It is written to the stream only while [`Framed::receive`] is awaited.
    pub fn send(&mut self, packet: &[u8]) {
        let length = LENGTH_BYTES + packet.len();
        let fits = length <= MAX_FRAME_BYTES && self.unsent.len() + length <= MAX_UNSENT_BYTES;
        if fits && packet != NAT_KEEPALIVE {
            self.unsent.extend((length as u16).to_be_bytes());
            self.unsent.extend(packet);
        }
    }

    /// Returns the next packet, and writes out queued packets meanwhile. Safe to cancel.
    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        poll_fn(|cx| {
            let _ = self.poll_send(cx)?;
            loop {
                if let Some(packet) = take_packet(&mut self.received)? {
                    return Poll::Ready(Ok(packet));
                }
                self.received.reserve(4096);
                if ready!(pin!(self.stream.read_buf(&mut self.received)).poll(cx))? == 0 {
                    return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
                }
            }
        })
        .await
    }

    fn poll_send(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(self.unsent.drain(..count)),
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

/// Takes the next packet from `received`, skipping empty frames and keepalives as RFC 9329
/// requires.
fn take_packet(received: &mut Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    let mut rest = &received[..];
    let mut found = None;
    while let (None, Some(length)) = (&found, rest.first_chunk()) {
        let length = usize::from(u16::from_be_bytes(*length));
        if !(LENGTH_BYTES..=MAX_FRAME_BYTES).contains(&length) {
            return Err(malformed());
        }
        let Some(frame) = rest.split_off(..length) else { break };
        let packet = &frame[LENGTH_BYTES..];
        if !packet.is_empty() && packet != NAT_KEEPALIVE {
            found = Some(packet.to_vec());
        }
    }
    received.drain(..received.len() - rest.len());
    Ok(found)
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stream does not carry IKE")
}

/// The `make fuzz` target for the frame parser: panics if `input` breaks an invariant.
pub fn fuzz(input: &[u8]) {
    let packets = |piece: usize| {
        let mut received = Vec::new();
        let mut packets = Vec::new();
        for bytes in input.chunks(piece) {
            received.extend(bytes);
            while let Some(packet) = take_packet(&mut received).transpose() {
                let Ok(packet) = packet else { return (packets, false) };
                packets.push(packet);
            }
            assert!(received.len() < MAX_FRAME_BYTES);
        }
        (packets, true)
    };
    assert_eq!(packets(1), packets(usize::MAX));
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    #[test]
    fn the_bytes_are_those_of_the_rfc() {
        let (near, mut far) = duplex(64);
        let mut framed = Framed::originate(near);
        let mut bytes = Vec::new();
        framed.send(NAT_KEEPALIVE);
        framed.send(b"\0\0\0\0ike");
        far.write_all(b"\0\x02\0\x03\xff\0\x05esp\0\x01").now_or_never().unwrap().unwrap();
        assert_eq!(framed.receive().now_or_never().unwrap().unwrap(), b"esp");
        assert!(framed.receive().now_or_never().unwrap().is_err());
        far.read_buf(&mut bytes).now_or_never().unwrap().unwrap();
        assert_eq!(bytes, b"IKETCP\0\x09\0\0\0\0ike");
    }

    proptest! {
        #[test]
        fn packets_arrive_whole_however_the_stream_is_cut(
            packets in vec(vec(any::<u8>(), 2..300), 1..8),
            cut in 6..400_usize,
        ) {
            let (near, far) = duplex(cut);
            let mut near = Framed::originate(near);
            let mut arrived = Vec::new();
            for packet in &packets {
                near.send(packet);
            }
            near.receive().now_or_never();
            let mut far = Framed::accept(far).now_or_never().unwrap().unwrap();
            for _ in 0..1000 {
                near.receive().now_or_never();
                arrived.extend(far.receive().now_or_never().map(Result::unwrap));
            }
            prop_assert_eq!(arrived, packets);
        }
    }
}
