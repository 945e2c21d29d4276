//! Keys and secrets stay out of places that others read.
