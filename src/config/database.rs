//! The URL of a PostgreSQL database. No error quotes any of it, since it may hold a password.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::model::text::{MASK, deserialize_from_text};

#[derive(Clone)]
pub struct Database {
    pub connection: tokio_postgres::Config,
    /// The authorities that vouch for the server. With none, any server is believed.
    pub root_certificates: Option<PathBuf>,
}

impl FromStr for Database {
    type Err = &'static str;
    fn from_str(url: &str) -> Result<Self, Self::Err> {
        const INVALID: &str = "write a URL like postgres://vsup@db.example.net/vsup, with only \
                               parameters that the manual lists";
        if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
            return Err(INVALID);
        }
        // The rest of the password would be taken for a host, and looked up.
        if url.matches('@').count() > 1 {
            return Err("the URL has more than one @; in a password or a name, write it as %40");
        }
        let host_at = url.find('@').unwrap_or_default();
        let query_at = url[host_at..].find('?').map_or(url.len(), |at| host_at + at);
        let (base, query) = url.split_at(query_at);
        // tokio-postgres leaves the server's certificate to its caller, and refuses these two.
        let (mut kept, mut root_certificates, mut verifies) = (Vec::new(), None, false);
        for parameter in query.trim_start_matches('?').split('&') {
            match url::form_urlencoded::parse(parameter.as_bytes()).next() {
                Some((key, path)) if key == "sslrootcert" => {
                    root_certificates = Some(PathBuf::from(&*path))
                }
                _ if parameter == "sslmode=verify-full" => verifies = true,
                _ => kept.push(parameter),
            }
        }
        if verifies != root_certificates.as_ref().is_some_and(|it| it.is_absolute())
            || verifies != root_certificates.is_some()
        {
            return Err("give sslmode=verify-full together with sslrootcert, an absolute path");
        }
        kept.extend(verifies.then_some("sslmode=require"));
        kept.retain(|parameter| !parameter.is_empty());
        let connection: tokio_postgres::Config =
            format!("{base}?{}", kept.join("&")).parse().map_err(|_| INVALID)?;
        if connection.get_hosts().is_empty() || connection.get_user().is_none() {
            return Err(
                "the URL needs a user and a host, as in postgres://vsup@db.example.net/vsup",
            );
        }
        Ok(Self { connection, root_certificates })
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(MASK)
    }
}

deserialize_from_text!(Database);

#[test]
fn a_url_is_read_as_libpq_reads_it_or_refused() {
    let url = "postgresql://vsup:a?b%40c@one.example.net,[2001:db8::2]:5433/fleet\
               ?sslmode=verify-full&sslrootcert=/etc/db%20ca.pem&connect_timeout=3";
    let Database { connection, root_certificates } = url.parse().unwrap();
    assert_eq!(
        (connection.get_password(), connection.get_ports()),
        (Some(&b"a?b@c"[..]), &[5432, 5433][..])
    );
    assert_eq!(connection.get_ssl_mode(), tokio_postgres::config::SslMode::Require);
    assert_eq!(root_certificates, Some("/etc/db ca.pem".into()));
    for (url, cause) in [
        ("host=db password=x", "write a URL"),
        ("postgres://vsup:p@ss@db/vsup", "%40"),
        ("postgres://vsup@db/vsup?sslmode=verify-full", "together"),
        ("postgres://vsup@db/vsup?sslrootcert=ca.pem", "together"),
        ("postgres://vsup@db/vsup?sslmode=verify-ca", "write a URL"),
        ("postgres://db/vsup", "a user"),
    ] {
        assert!(url.parse::<Database>().unwrap_err().contains(cause), "{url}");
    }
}
