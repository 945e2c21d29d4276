//! A box whose charon is missing or cannot start.
