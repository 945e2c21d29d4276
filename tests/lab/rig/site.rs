//! One branch behind a provider's router, and its controller, which has a TLS port.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{Branch, Controller, Internet, MAINTENANCE, finish, operator_login, until, until_ok};

pub struct RemoteSite {
    pub branch: Branch,
    pub controller: Controller,
    pub snapshot: String,
}

impl RemoteSite {
    /// `address` is the controller's, and `more` is added to its config.
    pub fn new(internet: &Internet, address: &str, more: &str, wans: &[&str]) -> Self {
        let config = Controller::MAIN.replace("192.0.2.1", address) + &operator_login() + more;
        let controller = Controller::started(internet.controller, &(config + "tls_port: 443\n"));
        until("the TLS port", || controller.host.sh("ss -Hltn").contains(":443 "));
        let snapshot = format!("{}wans: [{}]\n", controller.enroll("B1"), wans.join(", "));
        Self { branch: Branch::with_snapshot(Branch::APP, &snapshot), controller, snapshot }
    }

    pub fn over(internet: &Internet, wans: &[&str]) -> Self {
        Self::new(internet, "192.0.2.1", "", wans)
    }

    /// Crashes the service, and waits for the alarm and a shell.
    #[track_caller]
    pub fn is_rescued(&self) {
        self.branch.crash("app", 4);
        self.has_alarm_within(super::TIMEOUT);
        self.has_shell();
    }

    /// Returns the time at which the alarm was seen.
    #[track_caller]
    pub fn has_alarm_within(&self, limit: Duration) -> Instant {
        until_ok("the alarm", limit, || {
            let is_raised = self.controller.branches()[0]["alarms"] == json!([MAINTENANCE]);
            if is_raised { Ok(Instant::now()) } else { Err(self.branch.status()) }
        })
    }

    #[track_caller]
    pub fn has_shell(&self) {
        assert_eq!(finish(&mut self.controller.ssh("B1", "id -u")).succeeded(), "0\n");
    }
}
