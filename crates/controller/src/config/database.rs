//! Parses the URL of a PostgreSQL database. Error messages never quote the URL, since it may hold a
//! password.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use vsup_model::text::{MASK, deserialize_from_text};

pub const TLS_CHOICES: &str = "add sslmode=verify-full&sslrootcert=FILE to the URL to check the \
     server against your own authority or its self-signed certificate, sslmode=verify-ca if the \
     certificate has another name, sslmode=require to encrypt for any server, or \
     sslmode=disable to send every key in plain text";
const INVALID: &str = "write a URL like postgres://vsup@db.example.net/vsup, with only \
                       parameters that the manual lists";
const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, PartialEq)]
pub struct DatabaseUrl {
    /// The connection settings for each host that the URL lists.
    pub servers: Vec<Server>,
}

#[derive(Clone, PartialEq)]
pub struct Server {
    pub connection: Config,
    /// How the server's certificate is verified. If `None`, any certificate is accepted, as long as
    /// the server holds its private key.
    pub verification: Option<Verification>,
    /// The certificate and key files (`sslcert` and `sslkey`) with which the controller
    /// authenticates to the server.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verification {
    /// The file of CA certificates to verify the server against. If `None`, the system's CA
    /// certificates are used.
    pub authorities: Option<PathBuf>,
    pub checks_name: bool,
}

/// The URL's `sslmode`, `sslrootcert`, `sslcert` and `sslkey`. They are parsed here because
/// tokio-postgres does not handle certificates itself.
#[derive(Default)]
struct TlsParameters {
    mode: Option<String>,
    root: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl FromStr for DatabaseUrl {
    type Err = &'static str;
    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let after_scheme = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
        let after_scheme = after_scheme.ok_or(INVALID)?;
        // If a password contained an unescaped @, the part after the @ would be read as a host name
        // and leaked in a DNS lookup.
        if url.matches('@').count() > 1 {
            return Err("the URL has more than one @; in a password or a name, write it as %40");
        }
        let hosts_start = after_scheme.find('@').map_or(0, |at| at + 1);
        let (account, rest) = after_scheme.split_at(hosts_start);
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, name) = rest.split_once('/').unwrap_or((rest, ""));

        let mut tls = TlsParameters::default();
        // As in libpq, the parameters `host` and `port` override the hosts and ports before the
        // `?`.
        let (mut hosts, mut ports) = split_hosts(hosts);
        let mut addresses = String::new();
        let mut others = Vec::new();
        for parameter in query.split('&') {
            // libpq reads `+` literally, but the form decoder would turn it into a space, so escape
            // it.
            let escaped = parameter.replace('+', "%2B");
            let Some((key, value)) = url::form_urlencoded::parse(escaped.as_bytes()).next() else {
                continue;
            };
            match &*key {
                "sslmode" => tls.mode = Some(value.into_owned()),
                "sslrootcert" => tls.root = Some(value.into_owned()),
                "sslcert" => tls.cert = Some(value.into_owned()),
                "sslkey" => tls.key = Some(value.into_owned()),
                "host" => hosts = value.into_owned(),
                "port" => ports = value.into_owned(),
                "hostaddr" => addresses = value.into_owned(),
                "sslpassword" => {
                    return Err("vsup cannot decrypt sslkey; store the key with no password");
                }
                "sslcrl" | "sslcrldir" => {
                    return Err("vsup reads no list of revoked certificates; remove sslcrl");
                }
                "passfile" | "service" => {
                    return Err(
                        "vsup reads no passfile or service file; put their values in the URL",
                    );
                }
                "gssencmode" if value == "disable" => {}
                "gssencmode" | "krbsrvname" | "gsslib" => {
                    return Err("vsup has no GSSAPI; use a password or a certificate");
                }
                _ => others.push(parameter),
            }
        }
        let parse = |part: String| part.parse::<Config>().map_err(|_| INVALID);
        let mut listed = Config::new();
        for address in addresses.split(',').filter(|address| !address.is_empty()) {
            listed.hostaddr(address.parse().map_err(|_| "hostaddr must be IP addresses")?);
        }
        let hosts = if hosts.is_empty() { &addresses } else { &hosts };
        for host in hosts.split(',').filter(|host| !host.is_empty()) {
            listed.host(host);
        }
        for port in ports.split(',') {
            listed.port(if port.is_empty() {
                DEFAULT_PORT
            } else {
                port.parse().map_err(|_| INVALID)?
            });
        }
        let common = parse(format!("postgres://{account}/{name}?{}", others.join("&")))?;
        if listed.get_hosts().is_empty() || common.get_user().is_none() {
            return Err(
                "the URL needs a user and a host, as in postgres://vsup@db.example.net/vsup",
            );
        }
        Ok(Self { servers: servers(&listed, &common, &tls)? })
    }
}

/// Splits a URL's host list, such as `one:5433,two`, into comma-separated hosts (`one,two`) and
/// ports (`5433,`), the form that the parameters `host` and `port` use.
fn split_hosts(list: &str) -> (String, String) {
    let (hosts, ports): (Vec<_>, Vec<_>) = list
        .split(',')
        .map(|one| one.rsplit_once(':').filter(|_| !one.ends_with(']')).unwrap_or((one, "")))
        .map(|(host, port)| {
            (percent_decode_str(host.trim_matches(['[', ']'])).decode_utf8_lossy(), port)
        })
        .unzip();
    (hosts.join(","), ports.join(","))
}

/// Builds separate connection settings for each host in the URL, because the default TLS mode
/// depends on whether the host is this machine.
fn servers(
    listed: &Config,
    common: &Config,
    tls: &TlsParameters,
) -> Result<Vec<Server>, &'static str> {
    let hosts = listed.get_hosts();
    let addresses = listed.get_hostaddrs();
    let ports = listed.get_ports();
    if !addresses.is_empty() && addresses.len() != hosts.len() {
        return Err("give one hostaddr for each host, or none");
    }
    if ports.len() > 1 && ports.len() != hosts.len() {
        return Err("give one port for each host, as in db1.example.net:5433,db2.example.net:5433");
    }
    let mut servers = Vec::new();
    for (index, host) in hosts.iter().enumerate() {
        let mut connection = common.clone();
        connection.port(*ports.get(index).or(ports.first()).unwrap_or(&DEFAULT_PORT));
        let (mode, verification) = match (host, addresses.get(index)) {
            (Host::Tcp(name), Some(address)) => {
                connection.host(name).hostaddr(*address);
                tls.for_host(address.is_loopback())?
            }
            (Host::Tcp(name), None) => {
                connection.host(name);
                let is_loopback = name.parse().is_ok_and(|address: IpAddr| address.is_loopback());
                tls.for_host(is_loopback || name.eq_ignore_ascii_case("localhost"))?
            }
            (Host::Unix(_), Some(_)) => return Err("a Unix socket has no hostaddr; remove one"),
            (Host::Unix(directory), None) => {
                connection.host_path(directory);
                // A Unix socket uses no TLS. As in libpq, invalid TLS parameters are still an
                // error.
                tls.for_host(true)?;
                (SslMode::Disable, None)
            }
        };
        connection.ssl_mode(mode);
        servers.push(Server {
            connection,
            verification,
            client_certificate: tls.client_certificate()?,
        });
    }
    Ok(servers)
}

impl TlsParameters {
    fn client_certificate(&self) -> Result<Option<(PathBuf, PathBuf)>, &'static str> {
        match (&self.cert, &self.key) {
            (None, None) => Ok(None),
            (Some(cert), Some(key)) if cert.starts_with('/') && key.starts_with('/') => {
                Ok(Some((cert.into(), key.into())))
            }
            _ => Err("give both sslcert and sslkey, each as an absolute path"),
        }
    }

    fn for_host(&self, is_local: bool) -> Result<(SslMode, Option<Verification>), &'static str> {
        let file = self.root.as_deref().filter(|root| *root != "system").map(PathBuf::from);
        if file.as_ref().is_some_and(|path| !path.is_absolute()) {
            return Err("sslrootcert must be an absolute path, or `system`");
        }
        let has_root = self.root.is_some();
        let checks_name = match self.mode.as_deref() {
            None if is_local && !has_root => return Ok((SslMode::Prefer, None)),
            Some("disable") => return Ok((SslMode::Disable, None)),
            // For `allow`, libpq tries plain text first and then TLS. Treating it as `prefer`
            // reverses that order, but can connect to the same servers.
            Some("allow" | "prefer") => return Ok((SslMode::Prefer, None)),
            Some("require") if !has_root => return Ok((SslMode::Require, None)),
            None | Some("verify-full") => true,
            Some("verify-ca" | "require") if file.is_some() => false,
            Some("verify-ca" | "require") => {
                return Err("anyone can get a certificate from the system's authorities; \
                            use sslmode=verify-full, or name your own with sslrootcert=FILE");
            }
            Some(_) => {
                return Err(
                    "sslmode must be verify-full, verify-ca, require, prefer, allow or disable",
                );
            }
        };
        Ok((SslMode::Require, Some(Verification { authorities: file, checks_name })))
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(MASK)
    }
}

deserialize_from_text!(DatabaseUrl);

#[test]
fn a_url_is_read_as_libpq_reads_it_or_refused() {
    let url = "postgresql://vsup:a?b%40c@one.example.net,[2001:db8::2]:5433/fleet\
               ?sslmode=verify-full&sslrootcert=/etc/db%20c+a.pem&connect_timeout=3";
    let DatabaseUrl { servers } = url.parse().unwrap();
    let expected = [("one.example.net", 5432), ("2001:db8::2", 5433)];
    assert_eq!(servers.len(), expected.len());
    for (Server { connection, verification, .. }, (host, port)) in servers.into_iter().zip(expected)
    {
        assert_eq!(connection.get_hosts(), [Host::Tcp(host.into())]);
        assert_eq!(connection.get_ports(), [port]);
        assert_eq!(connection.get_password(), Some(&b"a?b@c"[..]));
        assert_eq!(connection.get_dbname(), Some("fleet"));
        assert_eq!(connection.get_connect_timeout().unwrap().as_secs(), 3);
        assert_eq!(verification.unwrap().authorities, Some("/etc/db c+a.pem".into()));
    }
    for (url, cause) in [
        ("host=db password=x", "write a URL"),
        ("postgres://vsup:p@ss@db/vsup", "%40"),
        ("postgres://vsup@db/vsup?sslrootcert=ca.pem", "absolute"),
        ("postgres://vsup@db/vsup?sslmode=verify-ca", "sslrootcert=FILE"),
        ("postgres://vsup@db/vsup?sslmode=require&sslrootcert=system", "sslrootcert=FILE"),
        ("postgres://vsup@db/vsup?sslcert=/own.pem", "both sslcert and sslkey"),
        ("postgres://vsup@db/vsup?passfile=/root/.pgpass", "no passfile"),
        ("postgres://vsup@%2Frun/vsup?sslmode=", "must be verify-full"),
        ("postgres://vsup@%2Frun/vsup?hostaddr=192.0.2.1", "no hostaddr"),
        ("postgres://vsup@one,two/vsup?hostaddr=127.0.0.1", "one hostaddr for each"),
        ("postgres://vsup@db/vsup?port=5433,5434", "one port for each"),
        ("postgres://db/vsup", "a user"),
    ] {
        assert!(url.parse::<DatabaseUrl>().unwrap_err().contains(cause), "{url}");
    }
}

#[test]
fn with_no_sslmode_each_host_but_this_machine_is_verified() {
    for (rest, expected) in [
        ("db.example.net/vsup", &[true][..]),
        ("localhost,127.0.0.2,[::1],%2Frun/vsup", &[false; 4]),
        ("localhost,192.0.2.1,%2Frun,localhost.example.net/vsup", &[false, true, false, true]),
        ("localhost/vsup?host=192.0.2.1", &[true]),
        ("localhost,db.example.net/vsup?hostaddr=192.0.2.1,127.0.0.1", &[true, false]),
        ("localhost/vsup?host%61ddr=192.0.2.1", &[true]),
        ("localhost/vsup?sslrootcert=system", &[true]),
        ("db.example.net/vsup?channel_binding=require", &[true]),
    ] {
        let DatabaseUrl { servers } = format!("postgres://vsup@{rest}").parse().unwrap();
        let is_verified = |server: &Server| {
            server.connection.get_ssl_mode() == SslMode::Require
                && server.verification
                    == Some(Verification { authorities: None, checks_name: true })
        };
        assert_eq!(servers.iter().map(is_verified).collect::<Vec<_>>(), expected, "{rest}");
    }
}
