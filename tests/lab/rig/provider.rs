//! A real OpenID Connect provider. `tests/provider/provider.js` says who can sign in there.

use serde_json::Value;

use super::{DIR, Host, NOC_URL, Process, certify, shipped, until, write};

const INSTALLED: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/provider");

pub struct Provider {
    _process: Process,
}

impl Provider {
    pub const ISSUER: &str = "https://192.0.2.50:9443";

    /// `host` must have the address 192.0.2.50.
    pub fn start(host: &Host) -> Self {
        assert!(std::fs::exists(INSTALLED).unwrap(), "`make provider` installs the provider");
        certify("id", "IP:192.0.2.50");
        write("provider.js", shipped("tests/provider/provider.js"));
        std::os::unix::fs::symlink(
            format!("{INSTALLED}/node_modules"),
            super::path("node_modules"),
        )
        .unwrap();
        let mut node = host.command(format!("{INSTALLED}/node"));
        node.args([
            &format!("{DIR}/provider.js"),
            DIR,
            Self::ISSUER,
            &format!("{NOC_URL}/callback"),
        ]);
        let process = Process::start("provider", &mut node);
        until("the provider", || host.sh("ss -Hltn").contains(":9443 "));
        Self { _process: process }
    }

    /// Has the provider put these claims in its ID tokens, in place of the true ones.
    pub fn falsify(&self, claims: Value) {
        write("false-claims.json", claims.to_string());
    }
}
