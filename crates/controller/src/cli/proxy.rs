//! `vsup controller proxy`, which ssh runs as its `ProxyCommand`. It connects standard input and
//! output to a branch's SSH server.

use std::sync::mpsc;

use anyhow::{Context, Result};
use tokio::io::{stdin, stdout};
use tokio::signal::unix::{SignalKind, signal};
use vsup_host::cli::out;
use vsup_host::sys;
use vsup_model::text::printable;

use super::client::{Client, Target, who};
use super::ssh::await_tunnel;
use crate::logins::way::{Connection, REPORT_EVERY, Way};
use crate::logins::websocket;
use crate::operations::logins::{LogIn, NoteLogin};
use crate::store::logins::LoginNews;

pub fn run(client: &Client, name: &str) -> Result<()> {
    await_tunnel(client, name)?;
    let log_in = LogIn { name: name.into() };
    let Target::Remote(remote) = &client.target else { return from_this_host(client, log_in) };
    sys::run_daemon(async {
        let mut socket = remote.open_socket(&log_in).await?;
        let carried = websocket::carry(&mut socket, stdin(), stdout(), show).await;
        carried
            .ok()
            .context("the connection to the controller is lost; was it reloaded or stopped?")?;
        websocket::close(socket, None).await;
        Ok(())
    })
}

/// Connects in this process, so that root's login outlasts a reload or a crash of the controller.
fn from_this_host(client: &Client, log_in: LogIn) -> Result<()> {
    let way = client.call(log_in)?;
    let (sender, receiver) = mpsc::channel();
    let carrying =
        std::thread::Builder::new().spawn(move || sys::run_daemon(carry(way, sender)))?;
    for news in receiver {
        if let Err(error) = client.call(NoteLogin { news }) {
            client.warn(vec![format!("this login is only in the branch's journal: {error:#}")]);
        }
    }
    carrying.join().ok().context("the connection has failed")?
}

async fn carry(way: Way, news: mpsc::Sender<LoginNews>) -> Result<()> {
    // ssh ends its proxy by a signal, after which the login's end must still be recorded.
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let Connection { stream, progress, notice } =
        way.connect(fastrand::u64(..).into(), &who(), &origin()).await?;
    notice.as_deref().map(show);
    let (mut from_box, mut to_box) = tokio::io::split(stream);
    let reporting = async {
        while news.send(progress.news(false)).is_ok() {
            tokio::time::sleep(REPORT_EVERY).await;
        }
    };
    let mut input = stdin();
    let mut output = stdout();
    tokio::select! {
        biased;
        () = reporting => {}
        _ = tokio::io::copy(&mut input, &mut to_box) => {}
        _ = tokio::io::copy(&mut from_box, &mut output) => {}
        _ = hang_up.recv() => {}
        _ = terminate.recv() => {}
    }
    let _ = news.send(progress.news(true));
    Ok(())
}

/// Where root's login comes from: the SSH client by which root came to this host, if that is known.
fn origin() -> String {
    let client = std::env::var("SSH_CLIENT").unwrap_or_default();
    let address = client.split(' ').next().and_then(|word| word.parse::<std::net::IpAddr>().ok());
    address.map_or("the controller".into(), |address| {
        format!("the controller, and before that {address}")
    })
}

fn show(notice: &str) {
    // ssh may have put the terminal in raw mode, where a line needs its carriage return.
    out::problem(&format!("\rvsup: {}\r", printable(notice)));
}
