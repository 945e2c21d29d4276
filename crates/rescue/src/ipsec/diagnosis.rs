//! Reads the cause of a failed attempt from charon's log, since charon returns the same error for
//! every failure.

use vsup_model::route::{NO_ANSWER, Refusal, Step, StepError};
use vsup_model::snapshot::Credential;
use vsup_model::time::WallTime;

pub const RECEIVED: &str = "received packet";

const BEYOND_CONSTRAINTS: &str =
    "authentication failed: the controller's certificate breaks its authority's constraints";

/// Phrases that charon logs when it lacks an algorithm. charon notices the lack only when it first
/// uses the algorithm, which may be before it sends any packet.
const LACKS_ALGORITHM: [&str; 2] = ["not supported", "nonce generator"];

/// Phrases in charon's log that mean that the kernel refused the keys or the controller refused an
/// address, each with the kind of refusal and the message to report. A match here wins over any
/// match in `CAUSES`.
const REFUSALS: [(&str, Refusal, &str); 2] = [
    (
        "unable to install inbound and outbound IPsec SA",
        Refusal::KernelEsp,
        "the kernel refused the ESP keys; set `tunnel.esp: userspace`",
    ),
    ("INTERNAL_ADDRESS_FAILURE", Refusal::NoAddress, "the controller has no management IP to give"),
];

/// Phrases in charon's log, each with the step that failed and the message to report. The first
/// entry whose phrase occurs in the log is used.
const CAUSES: [(&str, Step, &str); 13] = [
    ("FAILED_CP_REQUIRED", Step::Tunnel, "the controller has no management IP of this family"),
    ("TS_UNACCEPT", Step::Tunnel, "the controller refused the snapshot's subnets"),
    ("no acceptable traffic selectors", Step::Tunnel, "the controller gave no management IP"),
    ("NO_PROPOSAL_CHOSEN notify, no CHILD_SA", Step::Tunnel, "no ESP proposal in common"),
    (
        "NO_PROPOSAL_CHOSEN",
        Step::Ike,
        "no IKE proposal in common, or no connection for this branch",
    ),
    (
        "AUTHENTICATION_FAILED",
        Step::Authentication,
        "authentication failed: the controller refused this branch's key or id",
    ),
    (
        "MAC mismatched",
        Step::Authentication,
        "authentication failed: the controller's key is not the snapshot's",
    ),
    (
        "constraint check failed",
        Step::Authentication,
        "authentication failed: the controller's id is not the snapshot's",
    ),
    (
        "certificate was revoked",
        Step::Authentication,
        "authentication failed: the controller's certificate has been revoked",
    ),
    ("name constraint", Step::Authentication, BEYOND_CONSTRAINTS),
    ("violates constraint", Step::Authentication, BEYOND_CONSTRAINTS),
    (
        "no trusted",
        Step::Authentication,
        "authentication failed: the snapshot's ca did not issue the controller's certificate",
    ),
    (
        "no private key found",
        Step::Authentication,
        "authentication failed: the branch's certificate does not bear its id",
    ),
];

pub fn of(log: &[String], credential: &Credential, now: WallTime) -> StepError {
    let find = |phrase: &str| log.iter().find(|line| line.contains(phrase));
    if let Some((_, refusal, cause)) = REFUSALS.iter().find(|(phrase, ..)| find(phrase).is_some()) {
        return StepError { refusal: Some(*refusal), ..Step::Tunnel.failed(cause) };
    }
    let known = CAUSES.iter().find(|(phrase, ..)| find(phrase).is_some());
    if let Some(line) = find("certificate invalid (valid from") {
        let validity = line.split_once('(').map_or("", |(_, rest)| rest.trim_end_matches(')'));
        return Step::Authentication
            .failed(format!("the clock says {now}, but a certificate is {validity}"));
    }
    if let (Some((_, Step::Authentication, _)), Credential::Certificate(own)) = (known, credential)
        && !(own.not_before..=own.not_after).contains(&now)
    {
        return Step::Authentication.failed(format!(
            "the clock says {now}, but the branch's certificate is valid from {} to {}",
            own.not_before, own.not_after
        ));
    }
    if let Some((_, step, cause)) = known {
        return step.failed(cause);
    }
    if let Some(line) = LACKS_ALGORITHM.into_iter().find_map(find) {
        return Step::Charon.failed(format!("the installed strongSwan lacks an algorithm: {line}"));
    }
    if let Some(line) = find("error writing to socket") {
        return Step::Wan.failed(line);
    }
    match (find(RECEIVED), find("retransmit"), log.last()) {
        (None, ..) | (.., None) => Step::Ike.failed(NO_ANSWER),
        (Some(_), Some(_), _) => StepError {
            refusal: Some(Refusal::Stalled),
            ..Step::Ike.failed("no answer after the controller's first reply")
        },
        (Some(_), None, Some(last)) => Step::Ike.failed(last),
    }
}
