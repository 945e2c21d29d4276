//! What a branch and a hub both use to reach a controller: IPsec, WANs, the rescue login, snapshots
//! and alarm delivery.
#![forbid(unsafe_code)]

pub mod alarm;
pub mod helpers;
pub mod ipsec;
pub mod kit;
pub mod login;
pub mod net;
pub mod snapshot;
pub mod wan;
