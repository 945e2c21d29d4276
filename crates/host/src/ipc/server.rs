//! The daemon's end of the control socket.

use std::collections::{HashMap, VecDeque};
use std::fmt::Debug;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::timeout;

use super::{Privileged, Refusal, socket_path};
use crate::store::{atomic, held, lock};

const UNKNOWN: &str = "this daemon does not know the command: a controller takes only `vsup controller` \
    commands and SIGHUP, and an outdated supervisor needs `vsup upgrade`";
pub(super) const MAX_REQUEST_BYTES: u64 = 64 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit on open connections. Root and vsup's own user share one such limit, and all other
/// users share another. At the limit the oldest connection is closed, so idle clients block nobody.
const MAX_CLIENTS: usize = 128;

pub struct Reply(oneshot::Sender<Vec<u8>>);

impl Reply {
    pub fn send(self, answer: Result<impl Serialize, Refusal>) {
        let _ = self.0.send(encoded(answer));
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }
}

/// The client that sent a request, for logging.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub pid: i32,
}

/// A guard that deletes the control socket's files when it is dropped.
pub struct Listening(PathBuf);

impl Drop for Listening {
    fn drop(&mut self) {
        for dir in lock::with_spare(&self.0) {
            let _ = std::fs::remove_file(socket_path(&dir));
        }
    }
}

/// Listens for commands on the control socket in `run_dir`, and passes each request to `forward`.
/// The caller must hold the lock on `run_dir`, because an existing socket is removed as stale.
pub fn listen<Request: DeserializeOwned + Privileged + Debug + 'static>(
    run_dir: &Path,
    forward: impl AsyncFn(Request, Caller, Reply) + 'static,
) -> Result<Listening> {
    let forward = Rc::new(forward);
    let mut acceptors = HashMap::<PathBuf, AbortHandle>::new();
    let mut bind_missing = move |dir: &Path| {
        let path = socket_path(dir);
        if acceptors.contains_key(&path) && path.exists() {
            return Ok(());
        }
        let bind = || {
            atomic::remove_if_present(&path)?;
            let listener = UnixListener::bind(&path)?;
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        let acceptor = spawn_local(accept(listener, forward.clone())).abort_handle();
        if let Some(replaced) = acceptors.insert(path, acceptor) {
            replaced.abort();
        }
        Ok(())
    };
    let dir = run_dir.to_owned();
    held::keep_in_run_dir(move || lock::in_run_dirs(&dir, &mut bind_missing))?;
    Ok(Listening(run_dir.to_owned()))
}

async fn accept<Request: DeserializeOwned + Privileged + Debug + 'static>(
    listener: UnixListener,
    forward: Rc<impl AsyncFn(Request, Caller, Reply) + 'static>,
) {
    let mut clients: [VecDeque<AbortHandle>; 2] = Default::default();
    loop {
        let accepted =
            listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream)));
        let Ok((peer, stream)) = accepted else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let caller = Caller { uid: peer.uid(), pid: peer.pid().unwrap_or_default() };
        let trusted = [0, nix::unistd::geteuid().as_raw()].contains(&caller.uid);
        let clients = &mut clients[usize::from(trusted)];
        clients.retain(|client| !client.is_finished());
        if clients.len() == MAX_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let forward = forward.clone();
        let serving = async move { serve(stream, caller, trusted, &*forward).await };
        clients.push_back(spawn_local(serving).abort_handle());
        tokio::task::yield_now().await;
    }
}

async fn serve<Request: DeserializeOwned + Privileged + Debug>(
    mut stream: UnixStream,
    caller: Caller,
    trusted: bool,
    forward: &impl AsyncFn(Request, Caller, Reply),
) {
    let limit = if trusted { Request::MAX_BYTES } else { MAX_REQUEST_BYTES };
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(limit));
    let Ok(Ok(length @ 1..)) = timeout(CLIENT_TIMEOUT, reader.read_until(b'\n', &mut line)).await
    else {
        return;
    };
    let refused = |refusal| encoded(Err::<(), _>(refusal));
    let answer = match serde_json::from_slice::<Request>(&line) {
        Ok(request) if trusted || request.is_public() => {
            let (reply, answer) = oneshot::channel();
            forward(request, caller, Reply(reply)).await;
            let Ok(answer) = answer.await else { return };
            answer
        }
        Ok(request) => {
            tracing::warn!("refused {request:?} from uid {}, pid {}", caller.uid, caller.pid);
            refused(Refusal::Denied)
        }
        Err(_) if length as u64 == limit => refused(Refusal::Failed(format!(
            "the request exceeds the limit of {} KiB",
            limit >> 10
        ))),
        Err(_) => refused(Refusal::Failed(UNKNOWN.into())),
    };
    let _ = timeout(CLIENT_TIMEOUT, stream.write_all(&answer)).await;
}

fn encoded(answer: Result<impl Serialize, Refusal>) -> Vec<u8> {
    let mut line = serde_json::to_vec(&answer).unwrap_or_default();
    line.push(b'\n');
    line
}
