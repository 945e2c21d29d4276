//! How the connection to the database is protected.
