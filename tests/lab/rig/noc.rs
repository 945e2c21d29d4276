//! A console that serves HTTPS to the network, and the people who use it from their own machines.

use std::process::Command;

use super::{
    Controller, DIR, Host, Process, Provider, Ran, TIMEOUT, finish, path, read, sh, until, write,
};

pub const NOC_URL: &str = "https://192.0.2.1:8443";

/// Makes `NAME.pem` and `NAME.key`, signed by `ca.pem`, for these subject alternative names.
pub fn certify(name: &str, addresses: &str) {
    sh(&format!(
        "cd {DIR}; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
         [ -e ca.pem ] || openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.pem
         openssl req -x509 $key -subj /CN={name} -CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem \
             -addext subjectAltName={addresses} -addext basicConstraints=CA:FALSE"
    ));
}

/// Installs xterm.js for this lab alone.
pub fn install_emulator() {
    let fetched = concat!(env!("CARGO_MANIFEST_DIR"), "/target/xterm");
    assert!(std::fs::exists(fetched).unwrap(), "`make test` fetches xterm.js");
    sh(&format!(
        "mount -t tmpfs none /usr/local/share; install -Dt /usr/local/share/vsup/xterm '{fetched}'/*"
    ));
}

/// The part of a controller's config that serves [`NOC_URL`] and signs people in at the
/// [`Provider`]. The group `noc` operates the fleet, and the group `bank` one customer's branches.
pub fn noc_config() -> String {
    install_emulator();
    certify("web", "IP:192.0.2.1,IP:192.0.2.2");
    write("oidc-secret", "the lab's secret\n");
    let issuer = Provider::ISSUER;
    format!(
        "url: {NOC_URL}
web: 0.0.0.0:8443
web_tls: {{cert: {DIR}/web.pem, key: {DIR}/web.key}}
operators:
  oidc: {{issuer: '{issuer}', client_id: vsup, client_secret_file: {DIR}/oidc-secret, ca: {DIR}/ca.pem}}
  roles:
    - {{group: noc, role: operator}}
    - {{group: bank, role: operator, labels: {{customer: bank}}}}
    - {{user: boss@example.net, role: admin}}
"
    )
}

/// Someone who visits pages with curl, which keeps their cookies.
pub struct Visitor {
    host: Host,
    jar: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// Where a redirect leads.
    pub location: String,
    pub page: String,
}

impl Visitor {
    pub fn new(host: Host) -> Self {
        Self { host, jar: format!("{DIR}/cookies-{:x}", fastrand::u64(..)) }
    }

    #[track_caller]
    pub fn signed_in(host: Host, login: &str) -> Self {
        let visitor = Self::new(host);
        let reply = visitor.get(&visitor.callback_for(login));
        assert_eq!(reply.status, 303, "{reply:#?}");
        visitor
    }

    /// Signs in at the provider, and returns the URL to which that sends the browser back.
    #[track_caller]
    pub fn callback_for(&self, login: &str) -> String {
        let mut url = format!("{NOC_URL}/signin");
        for _ in 0..12 {
            if url.starts_with(&format!("{NOC_URL}/callback")) {
                return url;
            }
            let mut reply = self.get(&url);
            if reply.status == 200 {
                let prompt =
                    if reply.page.contains("name=\"password\"") { "login" } else { "consent" };
                let login = login.replace('+', "%2B");
                reply = self.post(&url, &format!("prompt={prompt}&login={login}&password=any"));
            }
            assert!(!reply.location.is_empty(), "{url}: {reply:#?}");
            url = reply.location;
        }
        panic!("the provider keeps redirecting, last to {url}");
    }

    #[track_caller]
    pub fn get(&self, url: &str) -> Reply {
        self.send(url, &[])
    }

    /// Sends a form as if from the site's own page.
    #[track_caller]
    pub fn post(&self, url: &str, form: &str) -> Reply {
        self.send(url, &["-H", "Sec-Fetch-Site: same-origin", "-d", form])
    }

    /// `options` are curl's.
    #[track_caller]
    pub fn send(&self, url: &str, options: &[&str]) -> Reply {
        let mut curl = self.host.command("curl");
        curl.args(["-sS", "--noproxy", "*", "-b", &self.jar, "-c", &self.jar]).args(options);
        if url.starts_with("https") {
            curl.arg("--cacert").arg(path("ca.pem"));
        }
        let printed = finish(curl.args(["-w", "\n%{http_code} %{redirect_url}", url])).succeeded();
        let (page, last) = printed.rsplit_once('\n').unwrap();
        let (status, location) = last.split_once(' ').unwrap();
        Reply { status: status.parse().unwrap(), location: location.into(), page: page.into() }
    }
}

impl Reply {
    #[track_caller]
    pub fn refused(self, status: u16, cause: &str) {
        assert!(
            self.status == status && self.page.contains(cause),
            "wanted {status} and {cause:?}: {self:#?}"
        );
    }
}

/// An account on a machine that has no route to any branch, no key and no config.
pub struct Laptop {
    pub host: Host,
    home: String,
    token: Option<String>,
}

impl Laptop {
    pub fn new(host: Host, user: &str) -> Self {
        Self { host, home: user.into(), token: None }
    }

    /// Uses an operator's token of this name, in place of a sign-in.
    #[track_caller]
    pub fn with_token(host: Host, controller: &Controller, name: &str) -> Self {
        let token = controller.vsup(&format!("token create {name} --role operator")).succeeded();
        until("the API", || controller.host.sh("ss -Hltn").contains(":8443 "));
        Self { host, home: name.into(), token: Some(token.trim().into()) }
    }

    #[track_caller]
    pub fn signed_in(host: Host, login: &str) -> Self {
        let laptop = Self::new(host, &login.replace('+', "-"));
        let (mut waiting, request, code) = laptop.begin_sign_in();
        let form = format!("request={request}&code={}", code.to_lowercase());
        let reply = Visitor::signed_in(host, login).post(&format!("{NOC_URL}/confirm"), &form);
        assert_eq!(reply.status, 200, "{reply:#?}");
        assert!(waiting.wait(TIMEOUT).success());
        laptop
    }

    /// Starts `signin`, and returns it with the request in its link and the code that it shows.
    #[track_caller]
    pub fn begin_sign_in(&self) -> (Process, String, String) {
        let name = format!("{}-signin-{:x}", self.home, fastrand::u32(..));
        let process = Process::start(&name, &mut self.command(&format!("signin {NOC_URL}")));
        let said = || read(&format!("{name}.out"));
        until("the code", || said().contains("the code ") && said().ends_with('\n'));
        let word_after = |words: &str| {
            said().split_once(words).unwrap().1.split_whitespace().next().unwrap().to_owned()
        };
        (process, word_after(&format!("{NOC_URL}/confirm?request=")), word_after("the code "))
    }

    pub fn program(&self, program: &str) -> Command {
        let mut command = self.host.command(program);
        let home = path(&self.home);
        std::fs::create_dir_all(&home).unwrap();
        command.current_dir(&home).env("HOME", &home).env("VSUP_CA", path("ca.pem"));
        if let Some(token) = &self.token {
            command.env("VSUP_URL", NOC_URL).env("VSUP_TOKEN", token);
        }
        command
    }

    /// `arguments` follow `vsup controller`, and are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program("vsup");
        command.arg("controller").args(arguments.split(' '));
        command
    }

    pub fn vsup(&self, arguments: &str) -> Ran {
        finish(&mut self.command(arguments))
    }

    /// `vsup controller ssh`, with no key. `command` is one argument.
    pub fn ssh(&self, name: &str, command: &str) -> Command {
        let mut ssh = self.command(&format!("ssh {name} -F none -o BatchMode=yes"));
        ssh.arg(command);
        ssh
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        finish(self.program("sh").args(["-ec", script])).succeeded()
    }
}
