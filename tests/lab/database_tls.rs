//! Which PostgreSQL servers a controller believes, beside those that psql believes.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection, StreamOwned, SupportedProtocolVersion};

use crate::rig::*;

/// Makes `NAME.crt` and `NAME.key` for several names. The certificates `manual` and `version1` are
/// made as PostgreSQL's manual shows.
fn make_certificates() {
    write("hosts", "127.0.0.1 localhost\n192.0.2.50 db.example.net other.example.net\n");
    sh("cd /run/lab; mount --bind hosts /etc/hosts
        new() { name=$1; shift; openssl req -nodes -keyout $name.key -out $name.crt \"$@\"; }
        curve='-newkey ec -pkeyopt ec_paramgen_curve:P-256'
        new ca -x509 $curve -subj /CN=ca
        new stranger -x509 $curve -subj /CN=stranger
        new issued -x509 $curve -subj /CN=db -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=DNS:db.example.net -addext basicConstraints=CA:FALSE
        new manual -x509 -newkey rsa:2048 -subj /CN=db.example.net
        new named -x509 $curve -subj /CN=other.example.net -addext subjectAltName=DNS:db.example.net
        new version1 -new $curve -subj /CN=db.example.net
        cp version1.crt request
        openssl x509 -req -in request -CA ca.crt -CAkey ca.key -out version1.crt
        openssl x509 -req -in request -key version1.key -days -1 -out expired.crt
        cp version1.key expired.key; chown 65534 *.key");
}

fn serve_with(database: &mut Cluster, certificate: &str, more: &str) {
    database.stop();
    let files = format!("{DIR}/{certificate}");
    database
        .start(&format!("--ssl=on --ssl_cert_file={files}.crt --ssl_key_file={files}.key {more}"));
}

/// `rest` is what follows the `@`.
fn url(rest: &str) -> String {
    format!("postgres://vsup:{PASSWORD}@{}", rest.replace("ROOT=", "sslrootcert=/run/lab/"))
}

/// A command that needs the database.
fn enroll(rest: &str) -> Command {
    let config = format!("{}database: '{}'\n", Controller::MAIN, url(rest));
    Controller::new(Host::BRANCH, &config).command("enroll B1 --chassis-id 1")
}

#[track_caller]
fn assert_like_psql(rest: &str, connects: bool) {
    let psql = finish(Command::new("psql").args(["-Xc", "SELECT 1", &url(rest)]).env("HOME", DIR));
    let vsup = finish(&mut enroll(rest));
    assert_eq!([psql.code == 0, vsup.code == 0], [connects; 2], "{rest}: {psql:#?} {vsup:#?}");
}

#[test]
fn with_no_sslmode_another_host_gets_nothing_until_it_is_verified() {
    lab(|| {
        make_certificates();
        let mut fleet = Fleet::start(0, "");
        let remote = [
            "db.example.net/vsup",
            "localhost,db.example.net/vsup",
            "%2Fnowhere,db.example.net/vsup",
            "localhost/vsup?hostaddr=192.0.2.50",
            "db.example.net/vsup?channel_binding=require",
        ];
        let assert_refused = |cause| {
            for rest in remote {
                let ran = finish(&mut enroll(rest));
                for choice in ["sslmode=verify-full", "sslmode=require", "sslmode=disable"] {
                    assert!(ran.err.contains(choice), "{rest}: {ran:#?}");
                }
                ran.refused(1, cause);
            }
        };
        assert_refused("server does not support TLS");
        serve_with(&mut fleet.database, "issued", "--log_connections=on");
        assert_refused("invalid peer certificate");
        assert!(!read("database.out").contains("user=vsup"));

        // The system's authorities are the default.
        let trusting = |rest| finish(enroll(rest).env("SSL_CERT_FILE", path("ca.crt")));
        trusting("db.example.net/vsup").succeeded();
        trusting("db.example.net/vsup?sslmode=verify-full&sslrootcert=system").succeeded();
        trusting("other.example.net/vsup").refused(1, "not valid for name");
        assert!(read("database.out").contains("SSL enabled"));
    });
}

#[test]
fn a_controller_that_cannot_verify_its_database_still_rescues() {
    lab(|| {
        let mut fleet = Fleet::start(1, "");
        let branch = fleet.branch("B1", Host::BRANCH);
        let controller = &mut fleet.controllers[0];
        controller.end(nix::sys::signal::SIGTERM);
        controller.configure(&Fleet::config(1, "").replace("?sslmode=disable", ""));
        controller.start();
        until("the choices", || controller.vsup("branches").err.contains("sslmode=verify-full"));
        branch.crash("app", 4);
        fleet.sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn a_database_on_this_machine_needs_no_tls() {
    lab(|| {
        let _database = Cluster::new(&path("database"), &["env"]);
        for (rest, connects) in [
            ("localhost/vsup", true),
            ("127.0.0.1/vsup", true),
            ("db.example.net/vsup?hostaddr=127.0.0.1", true),
            ("/vsup?host=/run/lab/database", true),
            ("%2Frun%2Flab%2Fdatabase,192.0.2.50/vsup", true),
            ("%2Frun%2Flab%2Fdatabase/vsup?sslmode=verify-full", true),
            ("127.0.0.1/vsup?sslmode=prefer", true),
            ("127.0.0.1/vsup?sslmode=require", false),
            ("127.0.0.1/vsup?channel_binding=require", false),
        ] {
            assert_like_psql(rest, connects);
        }
    });
}

#[test]
fn each_sslmode_believes_the_servers_that_psql_believes() {
    lab(|| {
        make_certificates();
        let mut fleet = Fleet::start(0, "");
        let mut compare = |certificate, settings, cases: &[(&str, &str, bool)]| {
            serve_with(&mut fleet.database, certificate, settings);
            for (host, mode, connects) in cases {
                assert_like_psql(&format!("{host}.example.net/vsup?sslmode={mode}"), *connects);
            }
        };
        let bound = ("db", "require&channel_binding=require", true);
        let issued = [
            bound,
            ("db", "disable", true),
            ("db", "prefer", true),
            ("db", "verify-full&ROOT=ca.crt", true),
            ("db", "verify-full&ROOT=ca.crt&hostaddr=192.0.2.50", true),
            ("db", "verify-full&ROOT=stranger.crt", false),
            ("db", "disable&sslmode=verify-full&ROOT=stranger.crt", false),
            ("other", "verify-full&ROOT=ca.crt", false),
            ("other.example.net,db", "verify-ca&ROOT=ca.crt", true),
            ("other", "verify-ca&ROOT=stranger.crt", false),
            ("other", "require&ROOT=ca.crt", true),
            ("db", "require&ROOT=stranger.crt", false),
        ];
        compare("issued", "", &issued);
        let self_signed = [
            bound,
            ("db", "verify-full&ROOT=manual.crt", true),
            ("other", "verify-full&ROOT=manual.crt", false),
            ("other", "verify-ca&ROOT=manual.crt", true),
            ("db", "verify-full&ROOT=ca.crt", false),
        ];
        let named = [
            ("db", "verify-full&ROOT=named.crt", true),
            ("other", "verify-full&ROOT=named.crt", false),
        ];
        compare("named", "", &named);
        compare("expired", "", &[bound, ("db", "verify-full&ROOT=expired.crt", false)]);
        for settings in ["", "--ssl_max_protocol_version=TLSv1.2"] {
            compare("manual", settings, &self_signed);
            compare("version1", settings, &[bound]);
        }
        let version1 = [
            ("db", "verify-full&ROOT=ca.crt", true),
            ("db", "verify-full&ROOT=stranger.crt", false),
            ("other", "verify-full&ROOT=ca.crt", false),
            ("other", "verify-ca&ROOT=ca.crt", true),
        ];
        compare("version1", "", &version1);
    });
}

#[test]
fn a_client_certificate_and_a_port_mean_what_they_mean_to_psql() {
    lab(|| {
        make_certificates();
        sh("cd /run/lab; for name in vsup other; do
                openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=$name -CA ca.crt -CAkey ca.key \
                    -addext basicConstraints=CA:FALSE -keyout $name.key -out $name.crt
            done");
        let mut fleet = Fleet::start(0, "");
        write("database/data/pg_hba.conf", "local all all trust\nhostssl all all all cert\n");
        serve_with(&mut fleet.database, "issued", "--ssl_ca_file=/run/lab/ca.crt");
        let url = |name: &str, port: u16| {
            format!(
                "db.example.net:1/vsup?port={port}&sslmode=verify-full&ROOT=ca.crt\
                 &sslcert=/run/lab/{name}.crt&sslkey=/run/lab/{name}.key"
            )
        };
        assert_like_psql(&url("vsup", 5432), true);
        assert_like_psql(&url("vsup", 5433), false);
        assert_like_psql(&url("other", 5432), false);
    });
}

/// A server that shows `issued.crt` and signs with `key`. The flag says whether a client has spoken
/// to it after the handshake.
fn mock_server(key: &str, version: &'static SupportedProtocolVersion) -> (u16, Arc<AtomicBool>) {
    #[expect(deprecated, reason = "vsup is built with no other provider")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ServerConfig::builder_with_provider(provider.into());
    let builder = builder.with_protocol_versions(&[version]).unwrap().with_no_client_auth();
    let key = PrivateKeyDer::from_pem_file(path(key)).unwrap();
    let key = builder.crypto_provider().key_provider.load_private_key(key).unwrap();
    let chain = vec![CertificateDer::from_pem_file(path("issued.crt")).unwrap()];
    let shown = SingleCertAndKey::from(CertifiedKey::new(chain, key));
    let config = Arc::new(builder.with_cert_resolver(Arc::new(shown)));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let was_believed = Arc::new(AtomicBool::new(false));
    let flag = was_believed.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            // The client asks for TLS in 8 bytes.
            let _ = stream.read_exact(&mut [0; 8]).and_then(|()| stream.write_all(b"S"));
            let mut tls = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            flag.fetch_or(tls.read_exact(&mut [0]).is_ok(), Ordering::SeqCst);
        }
    });
    (port, was_believed)
}

#[test]
fn a_server_that_lacks_its_certificates_key_is_refused_in_every_mode() {
    lab(|| {
        make_certificates();
        for version in rustls::ALL_VERSIONS {
            for (key, is_its_own) in [("stranger.key", false), ("issued.key", true)] {
                let (port, was_believed) = mock_server(key, version);
                for mode in [
                    "channel_binding=require",
                    "sslmode=require&channel_binding=require",
                    "sslmode=prefer",
                    "sslmode=require",
                    "sslmode=verify-ca&ROOT=ca.crt",
                    "sslmode=verify-full&ROOT=ca.crt",
                ] {
                    let rest = format!("db.example.net:{port}/vsup?hostaddr=127.0.0.1&{mode}");
                    let mut psql = Command::new("psql");
                    psql.args(["-Xl", &url(&rest)]).env("HOME", DIR);
                    for mut client in [psql, enroll(&rest)] {
                        let ran = finish(&mut client);
                        let believes = was_believed.swap(false, Ordering::SeqCst);
                        assert_eq!(believes, is_its_own, "{version:?}, {key}, {mode}: {ran:#?}");
                    }
                }
            }
        }
    });
}
