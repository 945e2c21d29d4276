//! `vsup controller inventory`, which prints the branches as an Ansible inventory. Ansible
//! evaluates templates in inventory text, so names and labels are reduced to safe characters first.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use vsup_host::cli::out;
use vsup_model::label::folded;
use vsup_model::text::shell_word;
use vsup_rescue::login;

use super::client::Client;
use super::lists::{all_branches, status};
use super::order_args::Filters;
use super::ssh::{host_for_ssh, proxy_option};
use crate::branch_state::State;
use crate::enrolment::Branch;
use crate::logins::SSH_PORT;
use crate::operations::lists::Status;
use crate::report::BranchReport;

pub fn print(client: &Client, only: Option<&str>) -> Result<()> {
    let status = status(client)?;
    // A state's group is there even while it is empty, so that a playbook can name it.
    let states = State::all().iter().filter(|state| **state != State::Revoked);
    let mut groups = BTreeMap::from_iter(states.map(|state| (group_of(state), Vec::new())));
    let mut hosts = BTreeMap::new();
    for branch in all_branches(client, &Filters::default(), false)?
        .iter()
        .filter(|branch| branch.management_ip.is_some())
    {
        let host = host_name(&branch.branch);
        // Each label also has a group that ignores case and spacing, as a scope does.
        let labels = branch.labels.iter().flat_map(|(name, value)| {
            [value.to_string(), folded(value)].map(|value| {
                format!("{name}_{}", value.replace(|c: char| !c.is_alphanumeric(), "_"))
            })
        });
        let states = branch.states.iter().map(group_of);
        for group in BTreeSet::from_iter(labels.chain(states).chain(["branches".into()])) {
            groups.entry(group).or_default().push(host.clone());
        }
        hosts.insert(host, variables(client, &status, branch)?);
    }
    let mut inventory: Value =
        groups.into_iter().map(|(name, hosts)| (name, json!({ "hosts": hosts }))).collect();
    match only {
        Some(host) => inventory = hosts.remove(host).unwrap_or(json!({})),
        None => inventory["_meta"] = json!({ "hostvars": hosts }),
    }
    out::raw(&format!("{inventory:#}\n")).map(drop)
}

fn group_of(state: &State) -> String {
    state.to_string().replace('-', "_")
}

fn host_name(name: &str) -> String {
    let is_plain = name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    if is_plain { name.into() } else { Branch::slug(name) }
}

fn variables(client: &Client, status: &Status, branch: &BranchReport) -> Result<Value> {
    let assumed = status.login_port.filter(|_| branch.last_seen.is_none());
    let port = branch.login.as_ref().map(|server| server.port.get()).or(assumed);
    let mut variables =
        json!({ "ansible_host": branch.management_ip, "ansible_port": port.unwrap_or(SSH_PORT) });
    variables["vsup_id"] = branch.id.clone().into();
    if let Some(host) = host_for_ssh(branch).filter(|_| branch.login.is_some()) {
        variables["ansible_host"] = host.into();
    }
    if port.is_some() {
        variables["ansible_user"] = "root".into();
    }
    let mut options: Vec<_> =
        branch.login.iter().flat_map(|server| login::trust_options(&server.host_key)).collect();
    options.extend(proxy_option(client, status, branch)?);
    if !options.is_empty() {
        let words: Vec<_> = options.iter().map(|option| shell_word(option)).collect();
        variables["ansible_ssh_common_args"] = words.join(" ").into();
    }
    Ok(variables)
}
