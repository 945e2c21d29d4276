//! Walks every route of the API and the console with each role and scope. The routes come from the
//! OpenAPI document and the console's own table, so a new one fails here until it is listed.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use vsup_controller::web::routes::{self, Target};

use crate::api::on_each_store;
use crate::audited_logins::until_session;
use crate::joining;
use crate::rig::*;

const ROLES: [&str; 3] = ["viewer", "operator", "admin"];
/// What only the other customer's branch has, in its name, chassis id, labels and address.
const SECRETS: [&str; 2] = ["zebra", "10.255.64.1"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Needs {
    Nothing,
    /// The role, on any part of the fleet.
    Role(&'static str),
    /// The role, with no limit by labels.
    WholeFleet(&'static str),
}
use Needs::{Nothing, Role, WholeFleet};

/// Each route of the API, with a body that it accepts. Those that end something come last.
const API: [(&str, Needs, &str); 47] = [
    ("GET status", Role("viewer"), ""),
    ("GET whoami", Role("viewer"), ""),
    ("GET branches", Role("viewer"), ""),
    ("GET branches/{name}", Role("viewer"), ""),
    ("GET branches/{name}/history", Role("viewer"), ""),
    ("GET audit", Role("viewer"), ""),
    ("GET sessions", Role("viewer"), ""),
    ("GET pending", Role("viewer"), ""),
    ("GET members", WholeFleet("viewer"), ""),
    ("GET incidents", Role("viewer"), ""),
    ("POST gate", Role("viewer"), r#"{"target": {"all": true}}"#),
    ("POST ack", Role("operator"), r#"{"target": {"all": true}}"#),
    ("POST summon", Role("operator"), r#"{"target": {"all": true}}"#),
    ("POST mutes", Role("operator"), r#"{"target": {"state": "alarm"}, "for": "1h"}"#),
    ("GET mutes", Role("viewer"), ""),
    ("POST mutes/{mute}/unmute", Role("operator"), "{}"),
    ("GET sessions/{id}/recording", Role("operator"), ""),
    ("POST branches/{name}/prepare-login", Role("operator"), "{}"),
    ("GET branches/{name}/login", Role("operator"), ""),
    ("POST branches/{name}/ack", Role("operator"), "{}"),
    ("POST branches/{name}/summon", Role("operator"), "{}"),
    ("POST branches/{name}/clear", Role("operator"), "{}"),
    ("POST clear", Role("operator"), r#"{"target": {"all": true}}"#),
    ("POST branches", Role("admin"), r#"{"name": "Own", "labels": {"site": "x"}}"#),
    ("POST sheets", Role("admin"), r#"{"csv": "branch,chassis_id\nOwn,1\n"}"#),
    ("POST branches/{name}/rotate", Role("admin"), "{}"),
    ("POST rotate-all", Role("admin"), "{}"),
    ("POST branches/{name}/rename", Role("admin"), r#"{"new_name": "Own"}"#),
    ("POST branches/{name}/replace", Role("admin"), r#"{"chassis_id": "2"}"#),
    ("POST branches/{name}/revoke", Role("admin"), "{}"),
    ("POST pending/{chassis_id}/reject", Role("admin"), "{}"),
    ("POST pending/{chassis_id}/approve", Role("admin"), r#"{"name": "New"}"#),
    ("POST join-keys", WholeFleet("admin"), r#"{"name": "new"}"#),
    ("GET join-keys", WholeFleet("admin"), ""),
    ("POST join-keys/{name}/revoke", WholeFleet("admin"), "{}"),
    ("POST export", WholeFleet("admin"), "{}"),
    ("POST import", WholeFleet("admin"), r#"{"export": "junk"}"#),
    ("POST backup", WholeFleet("admin"), ""),
    ("POST restore", WholeFleet("admin"), "junk"),
    ("POST members/{address}/retire", WholeFleet("admin"), "{}"),
    ("POST migrate", WholeFleet("admin"), "{}"),
    ("POST accept-config", WholeFleet("admin"), "{}"),
    ("POST tokens", WholeFleet("admin"), r#"{"name": "new", "role": "viewer"}"#),
    ("GET tokens", WholeFleet("admin"), ""),
    ("POST tokens/{name}/revoke", WholeFleet("admin"), "{}"),
    ("POST users/{user}/signout", WholeFleet("admin"), "{}"),
    ("POST signout", Role("viewer"), "{}"),
];

/// Each route of the console, with its query and its form.
const CONSOLE: [(&str, Needs, &str); 33] = [
    ("GET console.css", Nothing, ""),
    ("GET console.js", Nothing, ""),
    ("GET terminal.js", Nothing, ""),
    ("GET icon.svg", Nothing, ""),
    ("GET signin", Nothing, ""),
    ("GET callback", Nothing, ""),
    ("GET ", Role("viewer"), ""),
    ("GET branch?name={name}", Role("viewer"), ""),
    ("GET incidents", Role("viewer"), ""),
    ("GET order?do=ack&state=alarm", Role("operator"), ""),
    ("POST order?do=mute&state=alarm", Role("operator"), "for=1h"),
    ("GET mutes", Role("viewer"), ""),
    ("POST unmute", Role("operator"), "id=01234567"),
    ("GET audit", Role("viewer"), ""),
    ("GET branches.csv", Role("viewer"), ""),
    ("GET branches.json", Role("viewer"), ""),
    ("GET metrics", Role("viewer"), ""),
    ("GET sessions", Role("viewer"), ""),
    ("GET pending", Role("viewer"), ""),
    ("GET confirm", Role("viewer"), ""),
    ("GET replay?id={id}", Role("operator"), ""),
    ("GET recording?id={id}", Role("operator"), ""),
    ("GET terminal?name={name}", Role("operator"), ""),
    ("GET xterm.js", Role("operator"), ""),
    ("GET xterm.css", Role("operator"), ""),
    ("GET terminal.ws?name={name}", Role("operator"), ""),
    ("POST ack?name={name}", Role("operator"), "note=x"),
    ("POST summon?name={name}", Role("operator"), "for=1h"),
    ("POST clear?name={name}", Role("operator"), "alarm=branch-in-maintenance-mode"),
    ("POST reject", Role("admin"), "chassis_id=Yacht-new"),
    ("POST approve", Role("admin"), "chassis_id=Yacht-new&name=New"),
    ("POST confirm", Role("viewer"), "request=x"),
    ("POST signout", Role("viewer"), "x"),
];

/// A branch's name, and the id of a recorded login to it.
struct Subject {
    name: &'static str,
    id: String,
}

#[derive(Debug)]
struct Walker {
    token: String,
    role: Option<&'static str>,
    is_scoped: bool,
}

impl Walker {
    /// Nobody, then each role with a scope, then each role with none.
    fn all(controller: &Controller) -> Vec<Self> {
        let mut all = vec![Self { token: String::new(), role: None, is_scoped: true }];
        // The scope has another case and another kind of space than the branch's label.
        for (is_scoped, scope) in [(true, " --label customer=ACME\u{2009}bank"), (false, "")] {
            for role in ROLES {
                let arguments = format!("{role}-{is_scoped} --role {role}{scope}");
                let token = Caller::new(controller, &arguments).token;
                all.push(Self { token, role: Some(role), is_scoped });
            }
        }
        all
    }

    fn may(&self, needs: Needs) -> bool {
        let rank = |role| ROLES.iter().position(|known| Some(*known) == role);
        match needs {
            Nothing => true,
            Role(role) => rank(self.role) >= rank(Some(role)),
            WholeFleet(role) => !self.is_scoped && self.may(Role(role)),
        }
    }

    #[track_caller]
    fn send(&self, prefix: &str, request: &str, body: &str, subject: &Subject) -> Reply {
        let (method, path) = request.split_once(' ').unwrap();
        let path = path.replace("{name}", subject.name).replace("{id}", &subject.id);
        let path = path.replace("{chassis_id}", &format!("{}-new", subject.name));
        let path = path
            .replace("{address}", "192.0.2.9")
            .replace("{user}", "ann")
            .replace("{mute}", "01234567");
        let mut options = vec!["-X", method, "-H", "Sec-Fetch-Site: same-origin"];
        if self.role.is_some() {
            options.extend(["--oauth2-bearer", &self.token]);
        }
        if !body.is_empty() {
            options.extend([if body.starts_with('{') { "--json" } else { "-d" }, body]);
        }
        // The lab's own host is at another address than the controller's.
        Visitor::new(Host::BRANCH).send(&format!("http://192.0.2.1:8471/{prefix}{path}"), &options)
    }
}

/// Enrols a branch of another customer and one of the scoped walkers' own. Both raise an alarm, and
/// have a recorded login.
fn two_customers(controller: &Controller, switch: &Switch) -> ([Subject; 2], Vec<Branch>) {
    let mut branches = Vec::new();
    let subjects = [
        (
            "Zebra",
            "zebra-sn --label customer=Zebra --label zebra_site=x",
            switch.host("other", 101),
        ),
        ("Own", "1 --label customer=Acme\u{a0}Bank", switch.host("own", 102)),
    ]
    .map(|(name, chassis_and_labels, host)| {
        let enroll = format!("enroll {name} --chassis-id {chassis_and_labels}");
        let mut branch = Branch::on(host, Branch::APP);
        branch.import(&controller.vsup(&enroll).succeeded());
        branch.start();
        branch.crash("app", 4);
        branches.push(branch);
        controller.until_listed(name, |listed| listed["login"].is_object());
        controller.vsup(&format!("ssh {name} -F none echo {name}")).succeeded();
        let login =
            until_session(controller, |it| it["branch"] == name && it["recorded_bytes"] != 0);
        Subject { name, id: login["id"].as_str().unwrap().into() }
    });
    // Each customer also has a box that asks to join.
    for (name, customer, host) in [
        ("Zebra", "Zebra", switch.host("third", 103)),
        ("Own", "Acme\u{a0}Bank", switch.host("fourth", 104)),
    ] {
        let image =
            joining::image(controller, &format!("{name}-image --label customer={customer}"));
        branches.push(joining::booted(host, &image, &format!("{name}-new")));
    }
    joining::until_pending(controller, 2);
    (subjects, branches)
}

#[track_caller]
fn assert_tells_nothing(what: &str, page: &str) {
    for secret in SECRETS {
        assert!(!page.to_lowercase().contains(secret), "{what} shows {secret}: {page}");
    }
}

fn walk(controller: &Controller, switch: &Switch, prefix: &str, routes: &[(&str, Needs, &str)]) {
    let ([other, own], _branches) = two_customers(controller, switch);
    let unknown = Subject { name: "Yacht", id: "0123456789abcdef".into() };
    let others_state = || {
        let listed = controller.until_listed(other.name, |_| true);
        let state =
            ["id", "alarms", "ack", "summoned", "muted_until", "rotating", "labels", "chassis_id"];
        state.map(|field| listed[field].clone())
    };
    let walkers = Walker::all(controller);
    for (request, needs, body) in routes {
        let before = others_state();
        for walker in &walkers {
            let what = format!("{request} by {walker:?}");
            let reply = walker.send(prefix, request, body, &own);
            let refusal = if walker.role.is_some() { 403 } else { 401 };
            if walker.may(*needs) {
                assert!(
                    matches!(reply.status, 200 | 303 | 400 | 404 | 409 | 422),
                    "{what}: {reply:#?}"
                );
            } else {
                assert_eq!(reply.status, refusal, "{what}: {reply:#?}");
            }
            if !walker.is_scoped {
                continue;
            }
            assert_tells_nothing(&what, &reply.page);
            if ["{name}", "{id}", "{chassis_id}"].iter().any(|part| request.contains(part)) {
                let [foreign, missing] = [&other, &unknown].map(|subject| {
                    let Reply { status, page, .. } = walker.send(prefix, request, body, subject);
                    (status, page.replace(subject.name, "NAME").replace(&subject.id, "ID"))
                });
                let without_times = |page: &str| page.replace(|c: char| c.is_ascii_digit(), "");
                assert_eq!(
                    (foreign.0, without_times(&foreign.1)),
                    (missing.0, without_times(&missing.1)),
                    "{what}"
                );
                let has_access = walker.may(*needs);
                assert_eq!(foreign.0, if has_access { 404 } else { refusal }, "{what}");
                assert!(!has_access || reply.status != 404, "{what}: {reply:#?}");
            }
            assert_eq!(others_state(), before, "{what}");
        }
    }
}

fn on_the_network(story: impl FnOnce(&Controller, &Switch)) {
    let config = "web: 0.0.0.0:8471\ncheck_in: 15m\nlogin: {operators: true, record: true}\n";
    labs(
        || vec!["sqlite".into(), "postgres".into()],
        |store| {
            if store == "sqlite" {
                let (controller, switch) = Controller::main(config);
                return story(&controller, &switch);
            }
            let fleet = Fleet::start(1, config);
            story(&fleet.controllers[0], &fleet.switch);
        },
    );
}

#[test]
fn every_route_of_the_api_keeps_to_role_and_scope() {
    on_the_network(|controller, switch| {
        let document = Caller::new(controller, "reader --role viewer").get("openapi.json").done();
        let mut documented = BTreeSet::new();
        for (path, methods) in document["paths"].as_object().unwrap() {
            for (method, operation) in methods.as_object().unwrap() {
                let description = operation["description"].as_str().unwrap();
                let (_, needs) = description.rsplit_once("Needs the role ").unwrap();
                let role = ROLES.into_iter().find(|role| needs.starts_with(role)).unwrap();
                let needs =
                    if needs.contains("whole fleet") { WholeFleet(role) } else { Role(role) };
                documented.insert((format!("{} {}", method.to_uppercase(), &path[1..]), needs));
            }
        }
        assert_eq!(documented, API.map(|(request, needs, _)| (request.to_owned(), needs)).into());
        for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
            let (target, _) = reference.split_once('"').unwrap();
            assert!(document.pointer(target).is_some(), "the document lacks {target}");
        }
        walk(controller, switch, "api/v1/", &API);
    });
}

#[test]
fn every_route_of_the_console_keeps_to_role_and_scope() {
    on_the_network(|controller, switch| {
        install_emulator();
        let served = routes::ALL.iter().map(|route| {
            (
                format!("{} {}", route.method, &route.path[1..]),
                matches!(route.target, Target::Public(_)),
            )
        });
        let listed = CONSOLE.map(|(request, needs, _)| {
            (request.split('?').next().unwrap().to_owned(), needs == Nothing)
        });
        assert_eq!(BTreeSet::from_iter(served), listed.into());
        walk(controller, switch, "", &CONSOLE);
    });
}

#[test]
fn a_scoped_admin_neither_takes_another_customers_branch_nor_gives_one_away() {
    on_each_store(|controller| {
        controller.vsup("enroll Zebra --chassis-id zebra-sn --label customer=Zebra").succeeded();
        let admin = Caller::new(controller, "bank --role admin --label customer=bank");
        admin.vsup("enroll Own --chassis-id 1 --label customer=Bank").succeeded();
        let before = controller.vsup("branches --json").succeeded();
        write("take.csv", "branch,chassis_id,label_customer\nZebra,2,bank\n");
        write("twin.csv", "branch,chassis_id,label_customer\nNew,zebra-sn,bank\n");
        for command in [
            "enroll Zebra",
            "enroll Zebra --label customer=bank",
            "enroll New --chassis-id zebra-sn --label customer=bank",
            "enroll New --chassis-id 3 --label customer=shop",
            "enroll Hub --chassis-id 4 --hub --label customer=bank",
            "enroll Own --label customer=shop",
            "enroll --csv take.csv --out out",
            "enroll --csv twin.csv --out out",
            "replace Own --chassis-id zebra-sn",
            "rename Own Zebra",
        ] {
            let Ran { code, out, err } = admin.vsup(command);
            assert!(![0, 64].contains(&code), "{command}: {out}{err}");
            let typed = command.to_owned()
                + command.split(' ').nth(2).map(read).unwrap_or_default().as_str();
            for secret in ["Zebra", "zebra-sn"].iter().filter(|secret| !typed.contains(**secret)) {
                assert!(!(out.clone() + &err).contains(secret), "{command}: {out}{err}");
            }
            assert_eq!(controller.vsup("branches --json").succeeded(), before, "{command}");
        }
        for query in ["branches?label=customer%3DZebra", "branches?revoked=true"] {
            assert_eq!(admin.get(query).done()["items"], json!([]));
        }
        for query in ["audit?branch=Zebra", "sessions?branch=Zebra"] {
            admin.get(query).refused(404, "not_found", "Zebra");
        }
    });
}

#[test]
fn a_consumer_with_only_hears_of_its_own_branches() {
    lab(|| {
        let (controller, switch) = Controller::main(
            "alarms:\n- {webhook: 'http://192.0.2.100:8001/', only: {customer: ACME bank}}\n\
             - {webhook: 'http://192.0.2.100:8002/'}\n",
        );
        let customer = Sink::start(&Host::BRANCH, "192.0.2.100:8001");
        let noc = Sink::start(&Host::BRANCH, "192.0.2.100:8002");
        let _other = controller.called_by("OTHER", switch.host("other", 101));
        controller
            .vsup("enroll OWN --chassis-id SN-OWN --label customer=Acme\u{a0}Bank")
            .succeeded();
        let _own = controller.called_by("OWN", switch.host("own", 102));
        let branches = |sink: &Sink| {
            sink.got_one("the later alarm", |event| event["branch"] == "OWN");
            let mut names =
                Vec::from_iter(sink.posts().iter().map(|post| post.json()["branch"].clone()));
            names.dedup();
            Value::from(names)
        };
        assert_eq!(branches(&customer), json!(["OWN"]));
        assert_eq!(branches(&noc), json!(["OTHER", "OWN"]));
    });
}
