//! Formats an alarm event as a line of the controller's alarm log.

use std::fmt::Write;

use vsup_model::alarm::AlarmEvent;
use vsup_model::text::printable;
use vsup_model::time::WallTime;

/// Formats the event as one line, without a newline at the end.
pub fn of(event: &AlarmEvent, tenant: &str, received: WallTime) -> String {
    let mut fields = vec![
        ("applianceName", event.branch.clone()),
        ("tenantName", tenant.to_owned()),
        ("alarmType", event.alarm.to_string()),
        ("alarmKey", event.branch.clone()),
        ("generateTime", event.time.unix_seconds().to_string()),
        ("alarmSeverity", event.perceived_severity()),
        ("alarmSeqNo", event.seq.to_string()),
        (
            "managementIp",
            event.management_ip.map(|address| address.to_string()).unwrap_or_default(),
        ),
        ("chassisId", event.chassis_id.clone()),
        ("eventId", event.id.clone()),
    ];
    fields.extend(event.via.as_ref().map(|via| ("hubName", via.hub.clone())));
    let mut line = format!("{}+0000 alarmLog", received.plain().trim_end_matches('Z'));
    for (key, value) in fields {
        let _ = write!(line, ", {key}={}", escaped(&value));
    }
    for (name, value) in &event.labels {
        let _ = write!(line, ", label_{name}={}", escaped(value));
    }
    for (key, value) in [("alarmCause", &event.cause.summary()), ("alarmText", &event.text)] {
        let _ = write!(line, ", {key}=\"{}\"", escaped(value));
    }
    line
}

/// Percent-encodes `,` and `=`, since programs that read the log split at them even inside quotes.
fn escaped(value: &str) -> String {
    let mut text = String::with_capacity(value.len());
    for c in printable(value).chars() {
        match c {
            ',' | '=' | '"' | '%' => _ = write!(text, "%{:02X}", c as u8),
            _ => text.push(c),
        }
    }
    text
}
