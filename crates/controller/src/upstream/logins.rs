//! A hub's end of the [channel](crate::logins::channel): lets the main controller's operators log
//! in to the hub's branches.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::DuplexStream;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;
use vsup_rescue::ipsec::initiator::Initiator;
use vsup_rescue::login;
use vsup_rescue::login::grant::SigningKey;

use crate::link::Link;
use crate::logins::AnyStream;
use crate::logins::channel::{self, Receiver, Request};
use crate::logins::way::{Connection, Progress, REPORT_EVERY};
use crate::operations::logins::way_to;
use crate::responder::Gateway;
use crate::store::arrivals::Content;
use crate::store::ledgers;
use crate::store::logins::Entrance;

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The two ends of the hub's tunnel to its main controller.
#[derive(Clone, PartialEq)]
pub struct Ends {
    pub own: IpAddr,
    /// The main controller's management address.
    pub main: IpAddr,
    pub key: SigningKey,
}

#[derive(Clone)]
struct Hub {
    gateway: Rc<Gateway>,
    ends: watch::Receiver<Option<Ends>>,
}

/// Listens on the hub's management IP, from the time that `ends` is first set.
pub async fn serve(
    gateway: &Rc<Gateway>,
    initiator: &Initiator,
    mut ends: watch::Receiver<Option<Ends>>,
) {
    let hub = Hub { gateway: gateway.clone(), ends: ends.clone() };
    let own_of = |ends: &Option<Ends>| ends.as_ref().map(|ends| ends.own);
    loop {
        let own = own_of(&ends.borrow_and_update());
        let serving = async {
            let Some(own) = own else { return std::future::pending().await };
            let rescue = initiator.namespace().context("there is no rescue namespace")?;
            let listener = login::listen(&rescue, SocketAddr::new(own, channel::PORT)).await?;
            gateway.warnings.set("channel", None);
            channel::serve(listener, hub.clone()).await
        };
        let failure = tokio::select! {
            _ = ends.wait_for(|ends| own_of(ends) != own) => continue,
            Err(error) = serving => error,
        };
        gateway.warnings.set("channel", Some(format!("no login through this hub: {failure:#}")));
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

impl Receiver for Hub {
    async fn key(&self, peer: IpAddr) -> Result<SigningKey> {
        let ends = self.ends.borrow().clone().context("there is no tunnel")?;
        ensure!(peer == ends.main, "it is not the main controller");
        Ok(ends.key)
    }

    async fn connect(&self, request: Request) -> Result<(AnyStream, Entrance)> {
        let Request::LogIn { branch, scope, grant, origin } = request else {
            bail!("this controller is a hub")
        };
        let Gateway { link, roster, config, .. } = &*self.gateway;
        let id = roster.connected_at(branch).context("the branch has no tunnel to its hub")?;
        let config = config.clone();
        let way = link.query(move |tx| {
            let ledger = ledgers::load(tx, &[id])?.pop().context("the branch is not enrolled")?;
            ensure!(
                scope.includes(&ledger.subject.labels),
                "the branch is no longer in your scope"
            );
            way_to(tx, &config, ledger, None, scope)
        });
        let Connection { stream, progress, .. } =
            way.await?.connect(grant.id, &grant.who, &origin).await?;
        let entrance = progress.entrance;
        // The box itself reports a login with a key.
        if entrance != Entrance::Operator {
            return Ok((stream, entrance));
        }
        link.record(Content::Login(progress.news(false).into())).await?;
        let (near_end, far_end) = tokio::io::duplex(64 << 10);
        spawn_local(carry_audited(link.clone(), progress, far_end, stream));
        Ok((Box::new(near_end), entrance))
    }
}

/// Carries an operator's login, and records how long it lasts.
async fn carry_audited(
    link: Link,
    progress: Progress,
    mut one: DuplexStream,
    mut other: AnyStream,
) {
    let mut carrying = pin!(tokio::io::copy_bidirectional(&mut one, &mut other));
    while timeout(REPORT_EVERY, &mut carrying).await.is_err() {
        link.note(Content::Login(progress.news(false).into()));
    }
    link.note(Content::Login(progress.news(true).into()));
}
