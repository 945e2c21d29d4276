//! What an offer carries, and when a branch takes it.
