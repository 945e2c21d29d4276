//! The decisions of a branch and of a hub, as pure state machines. An event and the time go in;
//! actions and the next deadline come out. Nothing here does I/O or reads a clock.
#![forbid(unsafe_code)]

pub mod alarm_queue;
pub mod backoff;
pub mod beats;
pub mod branch;
pub mod context;
pub mod retry_limiter;
pub mod rounds;
pub mod route_list;
pub mod upstream;
