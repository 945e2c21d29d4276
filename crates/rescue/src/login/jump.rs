//! Forwards an engineer's connection through a hub to the rescue login of one of its branches.
//!
//! The caller sends a management IP and a newline, and the hub then copies bytes both ways. The
//! engineer needs no account on the hub, and the hub cannot read the login.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub const PORT: u16 = 8423;
/// The environment variable that makes vsup act as ssh's proxy command. It holds the hub's address
/// and the branch's address, with a space between them.
const VARIABLE: &str = "VSUP_JUMP";
const MAX_CONNECTIONS: usize = 256;
const MAX_LINE_BYTES: u64 = 160;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(50);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Caller = BufReader<TcpStream>;

/// Accepts connections on `listener`, and forwards each to a branch's login. `target_of` reads the
/// caller's request, and returns the address to forward the connection to.
pub async fn serve(
    listener: TcpListener,
    target_of: impl AsyncFn(&mut Caller) -> Result<SocketAddr> + Clone + 'static,
) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            caller = accept(&listener), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn_local(pass_on(caller, target_of.clone()));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Accepts a connection. Waits and retries after an error, such as a lack of descriptors, so that
/// the error does not end the open logins.
async fn accept(listener: &tokio::net::TcpListener) -> TcpStream {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok((caller, _)) => return caller,
            Err(_) if has_warned => {}
            Err(error) => tracing::warn!("a login by the jump has to wait: {error}"),
        }
        has_warned = true;
        tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
    }
}

pub async fn read_line(caller: &mut Caller) -> Result<String> {
    let mut line = String::new();
    caller.take(MAX_LINE_BYTES).read_line(&mut line).await?;
    Ok(line.trim().to_owned())
}

async fn pass_on(
    caller: TcpStream,
    target_of: impl AsyncFn(&mut Caller) -> Result<SocketAddr>,
) -> Result<()> {
    SockRef::from(&caller)
        .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    caller.set_nodelay(true)?;
    let mut caller = BufReader::new(caller);
    let login = timeout(CONNECT_TIMEOUT, target_of(&mut caller)).await??;
    let mut branch = timeout(CONNECT_TIMEOUT, TcpStream::connect(login)).await??;
    branch.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut caller, &mut branch).await?;
    Ok(())
}

/// The `ProxyCommand` option that makes ssh reach `branch` by running this program.
pub fn option(hub: IpAddr, branch: IpAddr) -> Result<String> {
    let program = std::env::current_exe()?;
    Ok(proxy_option(&["env", &format!("{VARIABLE}={hub} {branch}"), &program.to_string_lossy()]))
}

pub fn proxy_option(command: &[&str]) -> String {
    let words: Vec<_> = command.iter().map(|word| vsup_model::text::shell_word(word)).collect();
    // Double each `%`, since ssh expands `%` before it hands the command to a shell.
    format!("-oProxyCommand={}", words.join(" ").replace('%', "%%"))
}

/// If ssh started this process as its `ProxyCommand`, connects standard input and output to the
/// branch through the hub, until the connection ends. Returns `None` in any other process.
pub fn connect_if_asked() -> Option<Result<()>> {
    let addresses = std::env::var(VARIABLE).ok()?;
    let (hub, branch) = addresses.split_once(' ')?;
    let connect = || -> Result<()> {
        let hub = (hub.parse::<IpAddr>()?, PORT).into();
        pass_standard_streams(
            std::net::TcpStream::connect_timeout(&hub, CONNECT_TIMEOUT)?,
            Some(branch.parse()?),
        )
    };
    Some(connect().with_context(|| format!("cannot reach {branch} through the hub at {hub}")))
}

/// Passes bytes between `stream` and the standard input and output. If `stream` leads to a hub,
/// `beyond` is the branch to ask the hub for.
pub fn pass_standard_streams(
    mut stream: std::net::TcpStream,
    beyond: Option<IpAddr>,
) -> Result<()> {
    stream.set_nodelay(true)?;
    if let Some(branch) = beyond {
        stream.write_all(format!("{branch}\n").as_bytes())?;
    }
    let sending = stream.try_clone()?;
    vsup_host::sys::spawn_thread("jump", move || {
        let _ = copy(io::stdin(), &sending).and(sending.shutdown(std::net::Shutdown::Write));
    })?;
    Ok(copy(stream, io::stdout())?)
}

/// Copies until the end of `from`. Unlike `io::copy`, this holds nothing back in a buffer.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 16 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).and_then(|()| to.flush())?,
        }
    }
}
