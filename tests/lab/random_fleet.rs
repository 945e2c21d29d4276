//! Random commands, kills, restores and outages of the database, over three real controllers.
//!
//! `VSUP_FLEET_STEPS` sets their number, and `VSUP_SEED` repeats the choices of an earlier run.

use fastrand::Rng;
use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::rig::*;

const HOSTS: [&str; 4] = ["h1", "h2", "h3", "h4"];

struct Site {
    /// The branch's id, which outlasts a rename.
    id: Value,
    branch: Branch,
    /// Whether a `revoke` has exited 0.
    is_revoked: bool,
}

struct Run {
    fleet: Fleet,
    sites: Vec<Site>,
    rng: Rng,
    dump: String,
    is_database_stopped: bool,
    is_cut_off: [bool; 3],
}

impl Run {
    fn start(seed: u64) -> Self {
        let fleet = Fleet::start(3, &operator_login());
        let site = |(name, number)| {
            let branch = fleet.branch(name, fleet.switch.host(name, number));
            let id = fleet.controllers[0].until_listed(name, |_| true)["id"].clone();
            Site { id, branch, is_revoked: false }
        };
        let sites = HOSTS.into_iter().zip(101..).map(site).collect();
        fleet.controllers[0].vsup("backup /run/lab/backup").succeeded();
        let dump = fleet.database.dump();
        let rng = Rng::with_seed(seed);
        Self { fleet, sites, rng, dump, is_database_stopped: false, is_cut_off: [false; 3] }
    }

    fn step(&mut self, number: u64) {
        let at = self.rng.usize(..3);
        let which = self.rng.usize(..HOSTS.len());
        let choice = self.rng.u8(..16);
        println!("step {number}: choice {choice}, controller {at}, site {which}");
        let controller = &mut self.fleet.controllers[at];
        let site = &mut self.sites[which];
        // A command may be refused during an outage. The end of the run shows what it has left.
        let on_site = |command: &str, rest: &str| {
            let listed = controller.branches().into_iter().find(|listed| listed["id"] == site.id);
            let name = listed?["branch"].as_str()?.to_owned();
            Some(controller.vsup(format!("{command} {name} {rest}").trim()).code == 0)
        };
        match choice {
            0..=2 => drop(site.branch.vsup("maintenance enter")),
            3 => drop(site.branch.vsup("maintenance leave --force")),
            4 => drop(on_site("rename", &format!("name{number}"))),
            5 => drop(on_site("ack", "seen")),
            6 => drop(on_site("rotate", "")),
            // Two of the sites stay enrolled.
            7 if which < 2 => site.is_revoked |= on_site("revoke", "") == Some(true),
            7 | 8 => {
                controller.end(SIGKILL);
                controller.start();
            }
            9 => drop(controller.vsup("backup /run/lab/backup")),
            10 => drop(controller.vsup("restore /run/lab/backup")),
            11 => {
                self.is_cut_off[at] ^= true;
                self.fleet.cut_off(at, self.is_cut_off[at]);
            }
            _ if self.is_database_stopped || self.is_cut_off[at] => self.mend(),
            12 => {
                self.fleet.database.stop();
                self.is_database_stopped = true;
            }
            13 => self.dump = self.fleet.database.dump(),
            _ => self.restore_dump(),
        }
    }

    fn restore_dump(&self) {
        let database = &self.fleet.database;
        database.sql("ALTER USER vsup NOLOGIN");
        database
            .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'vsup'");
        database.sql("DROP SCHEMA vsup CASCADE");
        database.sql(&self.dump);
        database.sql("ALTER USER vsup LOGIN");
    }

    fn mend(&mut self) {
        if std::mem::take(&mut self.is_database_stopped) {
            self.fleet.database.start("");
        }
        for at in 0..3 {
            if std::mem::take(&mut self.is_cut_off[at]) {
                self.fleet.cut_off(at, false);
            }
        }
        self.fleet.controllers.iter().for_each(Controller::until_in_step);
    }

    /// The names under which the consumer's last word on the maintenance alarm is a raise.
    fn raised_at_consumer(&self) -> Vec<Value> {
        let mut raised = Vec::new();
        for event in self.fleet.events().iter().filter(|event| event["alarm"] == MAINTENANCE) {
            raised.retain(|name| *name != event["branch"]);
            raised.extend((event["state"] == "raised").then(|| event["branch"].clone()));
        }
        raised.sort_by_key(Value::to_string);
        raised
    }
}

#[test]
fn a_random_run_ends_with_a_shell_on_each_enrolled_box_and_none_on_a_revoked_one() {
    lab(|| {
        let seed = setting("VSUP_SEED").unwrap_or_else(|| fastrand::u64(..));
        println!("VSUP_SEED={seed}");
        let mut run = Run::start(seed);
        for number in 0..setting("VSUP_FLEET_STEPS").unwrap_or(20) {
            run.step(number);
        }
        run.mend();

        let mut enrolled = Vec::new();
        for (site, controller) in run.sites.iter().zip(run.fleet.controllers.iter().cycle()) {
            site.branch.vsup("maintenance enter").succeeded();
            let listed = controller.branches().into_iter().find(|listed| listed["id"] == site.id);
            let Some(listed) = listed else {
                site.branch.blocked_by("refused this branch's key");
                continue;
            };
            assert!(!site.is_revoked, "{listed} has come back");
            let name = listed["branch"].as_str().unwrap();
            until_ok("a shell", 2 * TIMEOUT, || {
                let ran = finish(&mut controller.ssh(name, "id -u"));
                if ran.out == "0\n" { Ok(()) } else { Err(ran) }
            });
            run.fleet.until_all_list(name, |listed| listed["alarms"] == json!([MAINTENANCE]));
            enrolled.push(listed["branch"].clone());
        }
        assert!(enrolled.len() >= 2, "only {enrolled:?} are enrolled");
        enrolled.sort_by_key(Value::to_string);
        until_ok("the consumer to be right", TIMEOUT, || {
            let raised = run.raised_at_consumer();
            if raised == enrolled { Ok(()) } else { Err((raised, &enrolled)) }
        });
    });
}
