//! A program that uses a controller's API with a token.

use std::process::Command;

use serde_json::Value;

use super::{Controller, DIR, Host, Ran, finish, path, until};

/// The console's default address.
pub const LOCAL_URL: &str = "http://127.0.0.1:8471";

/// The holder of a token, on a controller's host.
pub struct Caller {
    pub host: Host,
    pub token: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// Null if the answer is not JSON.
    pub body: Value,
}

impl Caller {
    /// `arguments` follow `token create`.
    #[track_caller]
    pub fn new(controller: &Controller, arguments: &str) -> Self {
        let token = controller.vsup(&format!("token create {arguments}")).succeeded();
        until("the API", || controller.host.sh("ss -Hltn").contains(":8471 "));
        Self { host: controller.host, token: token.trim().into() }
    }

    /// `request` is a method and a path, such as `GET status`.
    #[track_caller]
    pub fn send(&self, request: &str, body: &str) -> Answer {
        let (method, path) = request.split_once(' ').unwrap();
        let mut curl = self.host.command("curl");
        curl.args(["-sS", "--noproxy", "*", "-w", "\n%{http_code}", "-X", method]);
        if !self.token.is_empty() {
            curl.args(["--oauth2-bearer", &self.token]);
        }
        if !body.is_empty() {
            curl.args(["--json", body]);
        }
        let printed = finish(curl.arg(format!("{LOCAL_URL}/api/v1/{path}"))).succeeded();
        let (body, status) = printed.rsplit_once('\n').unwrap();
        Answer { status: status.parse().unwrap(), body: body.parse().unwrap_or_default() }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        self.send(&format!("GET {path}"), "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send(&format!("POST {path}"), &body.to_string())
    }

    /// One field of each item of a list, page by page. `path` must have a query.
    #[track_caller]
    pub fn pages(&self, path: &str, field: &str) -> Vec<Vec<Value>> {
        let mut pages = Vec::new();
        let mut cursor = String::new();
        loop {
            let page = self.get(&format!("{path}{cursor}")).done();
            let items = page["items"].as_array().unwrap();
            pages.push(items.iter().map(|item| item[field].clone()).collect());
            let Some(next) = page["next"].as_str() else { return pages };
            cursor = format!("&cursor={next}");
        }
    }

    /// `vsup controller` over the API, with no config.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(path("bin/vsup"));
        command.current_dir(DIR).env("VSUP_URL", LOCAL_URL).env("VSUP_TOKEN", &self.token);
        command.arg("controller").args(arguments.split(' '));
        command
    }

    pub fn vsup(&self, arguments: &str) -> Ran {
        finish(&mut self.command(arguments))
    }
}

impl Answer {
    #[track_caller]
    pub fn done(self) -> Value {
        assert_eq!(self.status, 200, "{self:#?}");
        self.body
    }

    #[track_caller]
    pub fn refused(self, status: u16, kind: &str, cause: &str) {
        let message = self.body["message"].as_str().unwrap_or_default();
        assert!(
            self.status == status && self.body["kind"] == kind && message.contains(cause),
            "wanted {status}, {kind} and {cause:?}: {self:#?}"
        );
    }
}
