//! Forwards a login to a branch through the controller that has the branch's tunnel.
//!
//! That controller sends a random challenge. The caller answers with the branch's management IP, a
//! port, and a signature over the challenge, the IP and the port. The signature is made with the
//! branch's key, which only the controllers and that branch have.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use socket2::Type;
use tokio::io::AsyncWriteExt;
use vsup_host::logging::warnings::Warnings;
use vsup_rescue::login::jump;
use vsup_rescue::login::jump::{CONNECT_TIMEOUT, Caller, PORT};

use crate::enrolment::Branch;
use crate::peers::bind_any;
use crate::roster::Roster;

/// A prefix for the branch's key when it signs a challenge, so that a signature made with that key
/// for another purpose is not valid here.
const PURPOSE: &[u8] = b"vsup jump 1";

pub async fn serve(roster: Rc<Roster>, warnings: Warnings) {
    loop {
        let serving = async {
            let socket = bind_any(Type::STREAM, PORT)?;
            socket.listen(128)?;
            warnings.set("jump", None);
            let roster = roster.clone();
            jump::serve(socket.into(), async move |caller: &mut Caller| {
                admit(&roster, caller).await
            })
            .await
        };
        let warning = |error| {
            format!("no login by way of this controller: cannot use TCP port {PORT}: {error:#}")
        };
        warnings.set("jump", serving.await.err().map(warning));
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn admit(roster: &Roster, caller: &mut Caller) -> Result<SocketAddr> {
    let random: [u8; 16] = generate(&SystemRandom::new()).ok().context("no random bytes")?.expose();
    let challenge = hex::encode(random);
    caller.write_all(format!("{challenge}\n").as_bytes()).await?;
    let line = jump::read_line(caller).await?;
    let (target, signature) = line.split_once(' ').context("no signature")?;
    let target: SocketAddr = target.parse()?;
    let signed = format!("{challenge} {target}");
    let branches = roster.branches.borrow();
    let branch = branches.with_address(target.ip()).context("no branch has that address")?;
    hmac::verify(&key_of(branch), signed.as_bytes(), &hex::decode(signature)?)
        .ok()
        .context("a wrong signature")?;
    ensure!(branches.is_connected(branch), "no tunnel");
    Ok(target)
}

pub fn sign(branch: &Branch, challenge: &str, port: u16) -> String {
    let signed = format!("{challenge} {}", SocketAddr::new(branch.management_ip, port));
    hex::encode(hmac::sign(&key_of(branch), signed.as_bytes()))
}

fn key_of(branch: &Branch) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &[PURPOSE, branch.key.reveal()].concat())
}

/// Opens a TCP connection to the branch at `target` through `controller`, for ssh's proxy command.
/// `sign` returns the signature for the controller's challenge.
pub fn connect(
    controller: &str,
    target: SocketAddr,
    sign: impl FnOnce(String) -> Result<String>,
) -> Result<TcpStream> {
    let mut connected = Err(anyhow!("it has no address"));
    for address in (controller, PORT).to_socket_addrs()? {
        connected =
            connected.or_else(|_| Ok(TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?));
    }
    let mut stream = connected?;
    let mut challenge = String::new();
    stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    // Dropping this `BufReader` loses no data, because the controller sends nothing after the
    // challenge until it has the answer.
    BufReader::new(&stream).take(64).read_line(&mut challenge)?;
    stream.write_all(format!("{target} {}\n", sign(challenge.trim().to_owned())?).as_bytes())?;
    stream.set_read_timeout(None)?;
    Ok(stream)
}
