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
use vsup_model::time::WallTime;

use crate::net;

/// The directory of journald's sockets. A syslog socket that resolves into it, as `/dev/log` does
/// under systemd, gets the traditional syslog format, because journald does not parse RFC 5424.
const JOURNALD: &str = "/run/systemd/journal";
const DAEMON_FACILITY: u8 = 3;
/// The id of vsup's own structured-data element in a syslog message. 32473 is the enterprise number
/// that RFC 5612 sets aside for examples.
pub const OWN_ELEMENT: &str = "vsup@32473";

pub struct Message {
    /// The facility times eight, plus the severity.
    pub priority: u8,
    pub time: WallTime,
    pub kind: String,
    /// The structured data, made by [`element`].
    pub elements: String,
    pub text: String,
}

pub async fn send(server: &Syslog, event: &AlarmEvent) -> Result<()> {
    send_all(server, &[message(event)]).await
}

pub async fn send_all(server: &Syslog, messages: &[Message]) -> Result<()> {
    let hostname = nix::unistd::gethostname().unwrap_or_default();
    let is_journald = match server {
        Syslog::Local(path) => path.canonicalize().is_ok_and(|socket| socket.starts_with(JOURNALD)),
        Syslog::Udp(_) | Syslog::Tcp(_) => false,
    };
    let line = |message: &Message| message.line(&hostname.to_string_lossy(), is_journald);
    let lines: Vec<_> = messages.iter().map(line).collect();
    match server {
        Syslog::Local(path) => {
            let socket = UnixDatagram::unbound()?;
            let context = || format!("cannot send to {}", path.display());
            socket.connect(&**path).with_context(context)?;
            for line in &lines {
                socket.send(line.as_bytes()).await.with_context(context)?;
            }
        }
        Syslog::Udp(server) => {
            let mut sent = Ok(());
            for address in net::addresses(server).await? {
                sent = send_datagrams(address, &lines).await;
                if sent.is_ok() {
                    break;
                }
            }
            sent.with_context(|| format!("cannot send to {server}"))?;
        }
        Syslog::Tcp(server) => {
            let mut stream = net::connect(server).await?;
            // Prefix each message with its length (octet counting, RFC 6587).
            for line in &lines {
                stream.write_all(format!("{} {line}", line.len()).as_bytes()).await?;
            }
            stream.shutdown().await?;
            // Wait for the server to close. A clean close means that it read the whole message, and
            // a reset means that it did not.
            timeout(Duration::from_secs(2), stream.read(&mut [0])).await.unwrap_or(Ok(0))?;
        }
    }
    Ok(())
}

/// Sends `lines` over UDP, and waits 20 ms for an ICMP error. UDP has no acknowledgements, so
/// that error is the only sign that no syslog server listens on the port.
async fn send_datagrams(address: SocketAddr, lines: &[String]) -> io::Result<()> {
    let socket = net::udp_to(address).await?;
    for line in lines {
        socket.send(line.as_bytes()).await?;
    }
    let _ = timeout(Duration::from_millis(20), socket.ready(tokio::io::Interest::ERROR)).await;
    socket.take_error()?.map_or(Ok(()), Err)
}

fn message(event: &AlarmEvent) -> Message {
    let level = match (event.state, event.severity) {
        (AlarmState::Cleared, _) => 5,
        (AlarmState::Raised, _) if event.ack.is_some() => 5,
        (AlarmState::Raised, Severity::Critical) => 1,
        (AlarmState::Raised, Severity::Major) => 2,
        (AlarmState::Raised, Severity::Minor) => 3,
        (AlarmState::Raised, Severity::Warning) => 4,
    };
    let probable_cause = match event.alarm {
        Alarm::Maintenance => "softwareError",
        Alarm::RescueFailed | Alarm::CutOff => "connectionEstablishmentError",
        Alarm::RescueNotReady | Alarm::WanFailed => "lossOfRedundancy",
        Alarm::Silent | Alarm::ControllerDown => "lossOfSignal",
        Alarm::Duplicate => "duplicateInformation",
        Alarm::AuthFailed => "authenticationFailure",
        Alarm::RolledBack => "configurationOrCustomizationError",
        Alarm::Moved | Alarm::Unknown(_) => "other",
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
    own.extend(event.ack.as_ref().map(|ack| ("acknowledged", ack.to_string())));
    own.extend(event.labels.iter().map(|(name, value)| (&**name, value.clone())));

    let detail = match (event.state, event.ssh()) {
        (AlarmState::Cleared, _) => String::new(),
        (AlarmState::Raised, None) => format!(": {}", event.cause.summary()),
        (AlarmState::Raised, Some(ssh)) => format!(": {}; {ssh}", event.cause.summary()),
    };
    Message {
        priority: DAEMON_FACILITY * 8 + level,
        time: event.time,
        kind: event.alarm.to_string(),
        elements: element("alarm", &alarm) + &element(OWN_ELEMENT, &own),
        text: format!("{}{detail}", event.text),
    }
}

impl Message {
    fn line(&self, hostname: &str, is_journald: bool) -> String {
        let Self { priority, time, kind, elements, text } = self;
        let text = printable(text);
        if is_journald {
            return format!("<{priority}>vsup: {text} {elements}");
        }
        let is_valid = !hostname.is_empty() && hostname.chars().all(|c| c.is_ascii_graphic());
        let hostname = if is_valid { hostname } else { "-" };
        format!("<{priority}>1 {time} {hostname} vsup - {kind} {elements} {text}")
    }
}

pub fn element(id: &str, parameters: &[(&str, String)]) -> String {
    let parameter = |(name, value): &(&str, String)| {
        let value = printable(value).replace('\\', "\\\\").replace('"', "\\\"").replace(']', "\\]");
        format!(" {name}=\"{value}\"")
    };
    format!("[{id}{}]", parameters.iter().map(parameter).collect::<String>())
}
