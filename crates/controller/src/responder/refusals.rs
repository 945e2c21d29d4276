//! Reads why charon refused a caller from charon's log, since VICI has no event for a refusal.
//!
//! The lines come from charon's log pipe, not from VICI. Over VICI, a dead controller would send
//! charon into a loop, logging a new line about each line that it cannot deliver.

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal<'a> {
    WrongKey(&'a str),
    KeyMissing(&'a str),
    NoLease,
}

/// Parses a line of charon's log, and returns the refusal that it reports, if any. A line starts
/// with a thread number and a subsystem, as in `07[IKE] `.
pub fn parse(line: &str) -> Option<Refusal<'_>> {
    let message = line.split_once("] ")?.1;
    if matches!(message, "DHCP DISCOVER timed out" | "DHCP REQUEST timed out") {
        return Some(Refusal::NoLease);
    }
    if let Some(rest) = message.strip_prefix("no trusted ") {
        return Some(Refusal::WrongKey(rest.split_once(" key found for '")?.1.strip_suffix('\'')?));
    }
    let remote_id = |start, end| {
        let ids: &str = message.strip_prefix(start)?.strip_suffix(end)?;
        Some(ids.split_once("' - '")?.1)
    };
    let wrong_key = remote_id("tried ", "', but MAC mismatched").map(Refusal::WrongKey);
    wrong_key.or_else(|| remote_id("no shared key found for '", "'").map(Refusal::KeyMissing))
}

#[test]
fn a_caller_cannot_name_another_branch_in_its_own_identity() {
    let line = |id| format!("07[IKE] tried 1 shared key for 'main' - '{id}', but MAC mismatched");
    assert_eq!(parse(&line("a@example.net")), Some(Refusal::WrongKey("a@example.net")));
    assert_eq!(parse(&line("x' - 'a")), Some(Refusal::WrongKey("x' - 'a")));
    assert_eq!(parse(&format!("07[CFG] looking for peer configs matching x[{}]", line("a"))), None);
    assert_eq!(
        parse("11[IKE] no shared key found for 'main' - 'a'"),
        Some(Refusal::KeyMissing("a"))
    );
}
