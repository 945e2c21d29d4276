//! Parses the messages that a daemon sends through systemd's sd_notify protocol, such as `READY=1`.

use std::time::Duration;

/// The most extra time that a daemon can request through sd_notify. Without a limit, a daemon could
/// delay a rescue for ever.
pub const MAX_EXTENSION: Duration = Duration::from_secs(3600);

/// One line of an sd_notify message. If a message has several lines, they take effect in the order
/// of these variants, whatever their order in the message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    MainPid(i32),
    Status(String),
    WatchdogPeriod(Duration),
    Reloading,
    Ready,
    Stopping,
    Alive,
    WatchdogTrigger,
    Extend(Duration),
}

impl Notice {
    /// Parses an sd_notify message into its notices, in the order in which they take effect.
    /// Unknown or malformed lines are skipped, as the protocol asks.
    pub fn all_in(message: &[u8]) -> Vec<Self> {
        let text = String::from_utf8_lossy(message);
        let mut notices: Vec<Self> = text.split(['\n', '\0']).filter_map(Self::of).collect();
        notices.sort();
        notices
    }

    fn of(line: &str) -> Option<Self> {
        let micros = |text: &str| text.parse().ok().map(Duration::from_micros);
        Some(match line.split_once('=')? {
            ("MAINPID", pid) => Self::MainPid(pid.parse().ok()?),
            ("STATUS", text) => Self::Status(text.into()),
            ("WATCHDOG_USEC", period) => Self::WatchdogPeriod(micros(period)?),
            ("RELOADING", "1") => Self::Reloading,
            ("READY", "1") => Self::Ready,
            ("STOPPING", "1") => Self::Stopping,
            ("WATCHDOG", "1") => Self::Alive,
            ("WATCHDOG", "trigger") => Self::WatchdogTrigger,
            ("EXTEND_TIMEOUT_USEC", time) => Self::Extend(micros(time)?.min(MAX_EXTENSION)),
            _ => return None,
        })
    }
}

/// Checks this parser's invariants for `make fuzz`. Panics if `input` breaks one.
pub fn fuzz(input: &[u8]) {
    for notice in Notice::all_in(input) {
        match notice {
            Notice::Status(text) => {
                assert!(!text.contains('\n'))
            }
            Notice::Extend(time) => assert!(time <= MAX_EXTENSION),
            // vsup adds the period to the current time, so the sum must not overflow.
            Notice::WatchdogPeriod(time) => {
                assert!(std::time::Instant::now().checked_add(time).is_some())
            }
            _ => {}
        }
    }
}

#[test]
fn a_new_main_process_takes_effect_before_readiness_and_junk_is_left_out() {
    let message = b"READY=1\nREADY=0\nMAINPID=x\nFDSTORE=1\n\xff\nSTATUS=a=b\nMAINPID=7";
    let expected = [Notice::MainPid(7), Notice::Status("a=b".into()), Notice::Ready];
    assert_eq!(Notice::all_in(message), expected);
}
