//! The way home: IPsec, WANs, the rescue login, snapshots and alarm delivery. A branch and a hub
//! share all of it.
#![forbid(unsafe_code)]

pub mod alarm;
pub mod helpers;
pub mod ipsec;
pub mod login;
pub mod net;
pub mod snapshot;
pub mod wan;
