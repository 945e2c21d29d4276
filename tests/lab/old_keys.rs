//! Keys that have ended, and still call.
