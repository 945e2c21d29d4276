//! Withdraws keys from a charon that has outlived its controller.

use std::collections::HashSet;

use anyhow::Result;
use vsup_rescue::ipsec::sa;
use vsup_rescue::ipsec::settings::Section;
use vsup_rescue::ipsec::vici::Vici;

use super::{ResponderRecord, record_file};
use crate::config::ControllerConfig;
use crate::enrolment::{Branch, Enrolment};
use crate::policy::admission::keys::handle;
use crate::policy::admission::shared_connection::is_shared;

/// If charon is still running without its controller, unloads each key and connection that belongs
/// to no enrolled branch, and ends their tunnels. The closure `enrolment` loads the enrolled
/// branches, and is called only if charon is running.
pub fn withdraw_ended_keys(
    config: &ControllerConfig,
    enrolment: impl FnOnce() -> Result<Enrolment>,
) -> Result<()> {
    let record: Option<ResponderRecord> = record_file(config).not_held().read()?;
    let Some(socket) = record.and_then(|record| Some(record.charon?.socket)) else { return Ok(()) };
    if std::os::unix::net::UnixStream::connect(&socket).is_err() {
        return Ok(());
    }
    let callers: Vec<_> = enrolment()?.branches().flat_map(Branch::all_credentials).collect();
    let handles: HashSet<_> = callers.iter().map(handle).collect();
    let identities: HashSet<_> =
        callers.iter().map(|caller| caller.identity.to_lowercase()).collect();
    let named = |key: &str, value: &str| Section::default().with(key, value);
    let is_ended = |name: &&str| !is_shared(name) && !handles.contains(*name);
    vsup_host::sys::run_daemon(async {
        let mut vici = Vici::connect(&socket).await?;
        let kinds = [
            ("get-shared", "keys", "unload-shared", "id"),
            ("get-conns", "conns", "unload-conn", "name"),
        ];
        for (list, field, unload, key) in kinds {
            for name in vici.request(list, &Section::default()).await?.list(field).filter(is_ended)
            {
                // Ignore a refusal by charon: a controller that is just starting may have unloaded
                // this key or connection first.
                vici.request_all(&[(unload, named(key, name))]).await?;
            }
        }
        vici.subscribe("list-sa").await?;
        for (connection, tunnel) in sa::list(&mut vici).await? {
            let identity = tunnel.text("remote-id").unwrap_or_default().to_lowercase();
            if is_ended(&&*connection) || !identities.contains(&identity) {
                let number = named("ike-id", tunnel.text("uniqueid").unwrap_or_default());
                // Ignore errors: charon refuses the request if the tunnel has ended meanwhile.
                let _ = vici.request("terminate", &number.with("force", "yes")).await;
            }
        }
        Ok(())
    })
}
