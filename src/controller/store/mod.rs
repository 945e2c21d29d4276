//! What a controller keeps on disk.

pub mod alarm_file;
pub mod enrolment;
