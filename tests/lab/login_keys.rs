//! Login keys that a controller withdraws and gives back.
