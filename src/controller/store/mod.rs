//! What a controller keeps on disk.

pub mod board_file;
pub mod enrolment;
