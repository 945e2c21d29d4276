//! A member's end of the [channel](super::channel): passes the other members' logins into its own
//! tunnels.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::Type;
use vsup_rescue::login::grant::SigningKey;

use super::channel::{self, PORT, Receiver, Request};
use super::{AnyStream, way};
use crate::link::Link;
use crate::roster::Roster;
use crate::store::fleet;
use crate::store::logins::Entrance;
use crate::udp_port::bind_any;

const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Member {
    link: Link,
    roster: Rc<Roster>,
}

pub async fn serve(link: Link, roster: Rc<Roster>) {
    let member = Member { link, roster };
    let warnings = &member.link.warnings;
    loop {
        let serving = async {
            let socket = bind_any(Type::STREAM, PORT)?;
            socket.listen(128)?;
            warnings.set("channel", None);
            channel::serve(socket.into(), member.clone()).await
        };
        let warning = |error| {
            format!("no login by way of this controller: cannot use TCP port {PORT}: {error:#}")
        };
        warnings.set("channel", serving.await.err().map(warning));
        tokio::time::sleep(RETRY_AFTER).await;
    }
}

impl Receiver for Member {
    async fn key(&self, _: IpAddr) -> Result<SigningKey> {
        self.link.query(fleet::channel_key).await?.context("this member has no key yet")
    }

    async fn connect(&self, request: Request) -> Result<(AnyStream, Entrance)> {
        let Request::Forward(target) = request else { bail!("this controller is no hub") };
        ensure!(self.roster.connected_at(target.ip()).is_some(), "the tunnel has just closed");
        let stream = way::dial(self.link.store.config.management_address, target).await?;
        Ok((Box::new(stream), Entrance::Connection))
    }
}
