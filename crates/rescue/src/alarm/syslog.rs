//! Syslog as in RFC 5424, with the alarm element of RFC 5674.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixDatagram;
use tokio::time::timeout;
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Severity};
use vsup_model::config::consumers::Syslog;
use vsup_model::text::printable;

use crate::net;

/// The directory of journald's sockets. A syslog socket that resolves into it, as `/dev/log` does
/// under systemd, gets the traditional syslog format, because journald does not parse RFC 5424.
const JOURNALD: &str = "/run/systemd/journal";
const DAEMON_FACILITY: u8 = 3;
/// The id of vsup's own structured-data element in a syslog message. 32473 is the enterprise number
/// that RFC 5612 sets aside for examples.
const OWN_ELEMENT: &str = "vsup@32473";

pub async fn send(server: &Syslog, event: &AlarmEvent) -> Result<()> {
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    let is_journald = match server {
        Syslog::Local(path) => path.canonicalize().is_ok_and(|socket| socket.starts_with(JOURNALD)),
        Syslog::Udp(_) | Syslog::Tcp(_) => false,
    };
    let message = message(event, &hostname.to_string_lossy(), is_journald);
    match server {
        Syslog::Local(path) => {
            let sent = UnixDatagram::unbound()?.send_to(message.as_bytes(), &**path).await;
            sent.with_context(|| format!("cannot send to {}", path.display()))?;
        }
        Syslog::Udp(server) => {
            let mut sent = Ok(());
            for address in net::addresses(server).await? {
                sent = send_datagram(address, &message).await;
                if sent.is_ok() {
                    break;
                }
            }
            sent.with_context(|| format!("cannot send to {server}"))?;
        }
        Syslog::Tcp(server) => {
            let mut stream = net::connect(server).await?;
            // Prefix the message with its length (octet counting, RFC 6587).
            stream.write_all(format!("{} {message}", message.len()).as_bytes()).await?;
            stream.shutdown().await?;
            // Wait for the server to close. A clean close means that it read the whole message, and
            // a reset means that it did not.
            timeout(Duration::from_secs(2), stream.read(&mut [0])).await.unwrap_or(Ok(0))?;
        }
    }
    Ok(())
}

/// Sends `message` over UDP, and waits 20 ms for an ICMP error. UDP has no acknowledgements, so
/// that error is the only sign that no syslog server listens on the port.
async fn send_datagram(address: SocketAddr, message: &str) -> io::Result<()> {
    let socket = net::udp_to(address).await?;
    socket.send(message.as_bytes()).await?;
    let _ = timeout(Duration::from_millis(20), socket.ready(tokio::io::Interest::ERROR)).await;
    socket.take_error()?.map_or(Ok(()), Err)
}

fn message(event: &AlarmEvent, hostname: &str, is_journald: bool) -> String {
    let level = match (event.state, event.severity) {
        (AlarmState::Cleared, _) => 5,
        (AlarmState::Raised, Severity::Critical) => 1,
        (AlarmState::Raised, Severity::Major) => 2,
        (AlarmState::Raised, Severity::Minor) => 3,
        (AlarmState::Raised, Severity::Warning) => 4,
    };
    let probable_cause = match event.alarm {
        Alarm::Maintenance => "softwareError",
        Alarm::RescueFailed | Alarm::CutOff => "connectionEstablishmentError",
        Alarm::RescueNotReady => "lossOfRedundancy",
        Alarm::Silent => "lossOfSignal",
        Alarm::Duplicate => "duplicateInformation",
        Alarm::AuthFailed => "authenticationFailure",
        Alarm::RolledBack => "configurationOrCustomizationError",
        Alarm::Unknown(_) => "other",
    };
    let alarm = [
        ("resource", event.branch.clone()),
        ("probableCause", probable_cause.into()),
        ("perceivedSeverity", event.perceived_severity()),
    ];
    let mut own = vec![
        ("alarm", event.alarm.to_string()),
        ("id", event.id.clone()),
        ("chassis_id", event.chassis_id.clone()),
    ];
    own.extend(event.management_ip.map(|address| ("management_ip", address.to_string())));
    own.extend(event.via.as_ref().map(|via| ("hub", via.hub.clone())));
    own.extend(event.labels.iter().map(|(name, value)| (&**name, value.clone())));

    let valid_host = !hostname.is_empty() && hostname.chars().all(|c| c.is_ascii_graphic());
    let detail = match (event.state, event.ssh()) {
        (AlarmState::Cleared, _) => String::new(),
        (AlarmState::Raised, None) => format!(": {}", event.cause.summary()),
        (AlarmState::Raised, Some(ssh)) => format!(": {}; {ssh}", event.cause.summary()),
    };
    let priority = DAEMON_FACILITY * 8 + level;
    let text = format!("{}{detail}", event.text);
    let text = printable(&text);
    let elements = element("alarm", &alarm) + &element(OWN_ELEMENT, &own);
    if is_journald {
        return format!("<{priority}>vsup: {text} {elements}");
    }
    let hostname = if valid_host { hostname } else { "-" };
    format!("<{priority}>1 {} {hostname} vsup - {} {elements} {text}", event.time, event.alarm)
}

fn element(id: &str, parameters: &[(&str, String)]) -> String {
    let parameter = |(name, value): &(&str, String)| {
        let value = printable(value).replace('\\', "\\\\").replace('"', "\\\"").replace(']', "\\]");
        format!(" {name}=\"{value}\"")
    };
    format!("[{id}{}]", parameters.iter().map(parameter).collect::<String>())
}
