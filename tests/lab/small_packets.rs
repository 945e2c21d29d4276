//! Paths that carry small packets and drop large ones.
