//! The policy on a fake clock.

mod window;
mod world;
