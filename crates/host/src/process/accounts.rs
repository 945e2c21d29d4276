//! Looks up users and groups in the local files only, because a directory server may be
//! unreachable.

use anyhow::{Context, Result};

use crate::sys::fork::Account;

pub struct User {
    pub name: String,
    pub home: String,
    pub shell: String,
    pub account: Account,
}

/// Looks up a user and a group, each by name or by numeric id. If `user` is `None`, looks up the
/// user that vsup runs as. If `group` is `None`, uses the user's primary group.
pub fn look_up(user: Option<&str>, group: Option<&str>) -> Result<User> {
    let read = |path| std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let passwd = read("/etc/passwd");
    let groups = read("/etc/group");
    let own = nix::unistd::geteuid().to_string();
    find(&passwd.unwrap_or_default(), &groups.unwrap_or_default(), user.unwrap_or(&own), group)
}

fn find(passwd: &str, groups: &str, user: &str, group: Option<&str>) -> Result<User> {
    let listed = passwd.lines().find_map(|line| match *line.split(':').collect::<Vec<_>>() {
        [name, _, uid, gid, _, home, shell] if name == user || uid == user => {
            Some((name, uid.parse().ok()?, gid.parse().ok()?, home, shell))
        }
        _ => None,
    });
    let unlisted = || user.parse().ok().map(|id: u32| (user, id, id, "/", "/bin/sh"));
    let (name, uid, own_gid, home, shell) =
        listed.or_else(unlisted).with_context(|| format!("no user `{user}` in /etc/passwd"))?;

    let groups = groups.lines().filter_map(|line| match *line.split(':').collect::<Vec<_>>() {
        [name, _, gid, members] => Some((name, gid.parse::<u32>().ok()?, members)),
        _ => None,
    });
    let gid = match group {
        None => own_gid,
        Some(group) => {
            let named = groups.clone().find(|(name, ..)| *name == group).map(|(_, gid, _)| gid);
            let gid = named.or_else(|| group.parse().ok());
            gid.with_context(|| format!("no group `{group}` in /etc/group"))?
        }
    };
    let joined = groups.filter(|(.., members)| members.split(',').any(|member| member == name));
    let groups = std::iter::once(gid).chain(joined.map(|(_, gid, _)| gid)).collect();
    let account = Account { uid, gid, groups };
    Ok(User { name: name.into(), home: home.into(), shell: shell.into(), account })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_its_groups_and_an_unknown_name_is_an_error() {
        let passwd = "root:x:0:0::/root:/bin/sh\napp:x:70:71::/srv:/bin/false\n";
        let groups = "app:x:71:\nnet:x:9:other,app\nlog:x:4:application\n";
        let account = |user, group| find(passwd, groups, user, group).map(|user| user.account);
        assert_eq!(
            account("app", None).unwrap(),
            Account { uid: 70, gid: 71, groups: vec![71, 9] }
        );
        assert_eq!(account("70", Some("log")).unwrap().gid, 4);
        assert_eq!(
            account("500", None).unwrap(),
            Account { uid: 500, gid: 500, groups: vec![500] }
        );
        assert!(account("ap", None).is_err() && account("app", Some("no")).is_err());
    }
}
