//! Controllers that share a database.

use serde_json::Value;

use super::{Branch, Cluster, Controller, Host, PASSWORD, Sink, Switch, path, until};

pub struct Fleet {
    pub switch: Switch,
    /// At 192.0.2.50, with the database and the one consumer.
    pub server: Host,
    pub database: Cluster,
    pub sink: Sink,
    /// At 192.0.2.1 and so on.
    pub controllers: Vec<Controller>,
}

impl Fleet {
    /// Starts the database, the consumer and `count` controllers, with `more` in each config.
    pub fn start(count: usize, more: &str) -> Self {
        let switch = Switch::new();
        let server = switch.host("server", 50);
        let database = Cluster::new(&path("database"), &["nsenter", "--net=/run/netns/server"]);
        let sink = Sink::start(&server, "192.0.2.50:8080");
        let started = |(name, number)| {
            Controller::started(switch.host(name, number), &Self::config(number, more))
        };
        let controllers =
            ["one", "two", "three"].into_iter().zip(1..).take(count).map(started).collect();
        let fleet = Self { switch, server, database, sink, controllers };
        fleet.controllers.iter().for_each(Controller::until_in_step);
        fleet
    }

    pub fn config(number: u8, more: &str) -> String {
        Controller::MAIN.replace("192.0.2.1", &format!("192.0.2.{number}"))
            + &format!("database: postgres://vsup:{PASSWORD}@192.0.2.50/vsup?sslmode=disable\n")
            + "alarms: [{webhook: 'http://192.0.2.50:8080/'}]\n"
            + more
    }

    /// A healthy branch, which has been enrolled on the first controller.
    #[track_caller]
    pub fn branch(&self, name: &str, host: Host) -> Branch {
        let mut branch = Branch::on(host, Branch::APP);
        branch.import(&self.controllers[0].enroll(name));
        self.until_all_list(name, |_| true);
        branch.start();
        branch
    }

    #[track_caller]
    pub fn until_all_list(&self, name: &str, holds: impl Fn(&Value) -> bool) {
        for controller in &self.controllers {
            controller.until_listed(name, &holds);
        }
    }

    /// The index of the controller that has the branch's tunnel.
    #[track_caller]
    pub fn holder_of(&self, name: &str) -> usize {
        let listed = self.controllers[0].until_listed(name, |listed| listed["connected"] == true);
        listed["controller"].as_str().unwrap().replace("192.0.2.", "").parse::<usize>().unwrap() - 1
    }

    /// The events that the consumer has accepted, in order.
    pub fn events(&self) -> Vec<Value> {
        self.sink
            .posts()
            .iter()
            .filter(|post| post.answered < 300)
            .map(|post| post.json())
            .collect()
    }

    /// Drops all that passes between a controller and the database, or lets it pass again.
    pub fn cut_off(&self, index: usize, is_cut: bool) {
        let cut = "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }
                          add chain ip cut out { type filter hook output priority 0; }
                          add rule ip cut in tcp sport 5432 drop; add rule ip cut out tcp dport 5432 drop'";
        let mend = "nft delete table ip cut";
        self.controllers[index].host.sh(if is_cut { cut } else { mend });
    }
}

impl Controller {
    /// Waits until the controller uses its database.
    #[track_caller]
    pub fn until_in_step(&self) {
        until("the database to be in use", || {
            // The second refusal is the last release's, from which some tests upgrade.
            let refusal = self.vsup("clear nobody").err;
            ["is not enrolled", "no such active alarm"].iter().any(|words| refusal.contains(words))
                && !self.vsup("branches").err.contains("works alone")
        });
    }

    #[track_caller]
    pub fn until_alone(&self) {
        until("it to work alone", || self.vsup("branches").err.contains("works alone"));
    }
}
