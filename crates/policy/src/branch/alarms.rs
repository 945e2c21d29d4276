//! A branch's alarms: which are active, and which events each receiver has yet to get.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Cause, Delivery};
use vsup_model::journal::Kind;
use vsup_model::snapshot::ControllerKey;
use vsup_model::status::AlarmsStatus;
use vsup_model::time::Moment;

use super::{Action, AttemptId, Consumer, Context};
use crate::alarm_queue::{ConsumerKey, Queue};
use crate::rounds::Tunnel;

const CAPACITY: usize = 64;
const SILENT_RESENDS: u32 = 3;
/// How often active alarms are re-sent to a controller that says that it keeps them.
const RESEND_KEPT_EVERY: Duration = Duration::from_secs(5 * 60);
/// How long a controller may fail to accept alarms before the branch tries another. It is longer
/// than a controller's restart.
const FAILING_LIMIT: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Controller(ControllerKey),
    Consumer(ConsumerKey),
}

/// The identity that the branch puts in its alarm events.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub branch: &'a str,
    pub chassis_id: &'a str,
    pub management_ip: Option<IpAddr>,
}

impl<'a> From<&'a Tunnel> for Sender<'a> {
    fn from(tunnel: &'a Tunnel) -> Self {
        Self {
            branch: &tunnel.route.snapshot.branch,
            chassis_id: &tunnel.route.snapshot.chassis_id,
            management_ip: Some(tunnel.address),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Alarms {
    epoch: String,
    seq: u64,
    active: BTreeMap<Alarm, AlarmEvent>,
    controllers: BTreeMap<ControllerKey, ControllerQueue>,
    consumers: BTreeMap<ConsumerKey, Queue>,
    /// Whether `branch-rolled-back` is active and no controller has yet answered the latest event
    /// that raised it.
    is_rollback_untold: bool,
    #[serde(skip)]
    connection: Option<Connection>,
    #[serde(skip)]
    left: LeftIntakes,
    /// The controllers that the branch's snapshots list with an `alarm_url`.
    #[serde(skip)]
    listed: Vec<ControllerKey>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ControllerQueue {
    queue: Queue,
    /// The alarms that this controller may have seen raised, and must therefore be sent clear
    /// events for.
    told: BTreeSet<Alarm>,
}

/// The controllers that the branch disconnected from, one after another, because they failed to
/// accept alarms.
#[derive(Clone, Debug, Default)]
struct LeftIntakes {
    times: u32,
    /// The controllers to skip until every controller has been tried.
    controllers: BTreeSet<ControllerKey>,
}

#[derive(Clone, Debug)]
struct Connection {
    id: AttemptId,
    controller: ControllerKey,
    /// How many times the active alarms were re-sent since traffic last arrived through the tunnel.
    unanswered_rounds: u32,
    /// Whether traffic has arrived through the tunnel since the last delivery ended.
    was_heard: bool,
    /// Since when the controller has accepted no alarm, although the tunnel works.
    failing_since: Option<Moment>,
    resent_at: Moment,
    /// Whether the controller keeps each alarm that it was sent since `resent_at`, if it was sent any.
    keeps_alarms: Option<bool>,
}

impl Alarms {
    /// Drops the queues of removed alarm consumers, and gives each new consumer a queue that holds
    /// the active alarms.
    pub fn list_consumers(&mut self, consumers: &[Consumer]) {
        self.consumers.retain(|key, _| consumers.iter().any(|consumer| consumer.key == *key));
        for consumer in consumers {
            self.consumers.entry(consumer.key.clone()).or_insert_with(|| {
                let mut queue = Queue::default();
                for event in self.active.values() {
                    queue.push(event.clone(), CAPACITY);
                }
                queue
            });
        }
    }

    pub fn list_controllers(&mut self, listed: Vec<ControllerKey>) {
        self.listed = listed;
    }

    /// Drops the queues of controllers that no snapshot lists. The connected controller's queue is
    /// kept until its tunnel ends.
    pub fn drop_unlisted_controllers(&mut self, cx: &mut Context) {
        // Keep a queue if its controller is listed or connected. If no controller is listed at all,
        // keep every queue, because the next imported snapshot may well name the same controllers.
        self.controllers.retain(|key, controller| {
            let connected =
                self.connection.as_ref().is_some_and(|connection| connection.controller == *key);
            let kept = self.listed.is_empty() || self.listed.contains(key) || connected;
            let unsettled =
                !controller.told.is_empty() || !controller.queue.undelivered().is_empty();
            if !kept && unsettled {
                let text = format!("no snapshot lists {} now; clear its alarms there", key.0);
                cx.record(Kind::Alarm, text);
            }
            kept
        });
    }

    pub fn raise(&mut self, cx: &mut Context, alarm: Alarm, sender: Sender, cause: Cause) {
        if self.active.get(&alarm).is_some_and(|old| old.branch != sender.branch) {
            self.clear(cx, alarm);
        }
        let event = self.event(cx, alarm, AlarmState::Raised, sender, cause);
        let detail = match event.management_ip {
            Some(address) if alarm != Alarm::RolledBack => address.to_string(),
            Some(_) | None => event.cause.reason.clone(),
        };
        cx.record(Kind::Alarm, format!("raised {alarm}: {detail}"));
        if alarm == Alarm::RolledBack {
            self.is_rollback_untold = true;
        }
        if let Some(connection) = &self.connection {
            let controller = self.controllers.entry(connection.controller.clone()).or_default();
            controller.told.insert(alarm);
            controller.queue.push(event.clone(), CAPACITY);
        }
        for queue in self.consumers.values_mut() {
            queue.push(event.clone(), CAPACITY);
        }
        self.active.insert(alarm, event);
    }

    pub fn clear(&mut self, cx: &mut Context, alarm: Alarm) {
        let Some(raise) = self.active.remove(&alarm) else { return };
        let AlarmEvent { branch, chassis_id, management_ip, cause, .. } = raise;
        let sender = Sender { branch: &branch, chassis_id: &chassis_id, management_ip };
        let event = self.event(cx, alarm, AlarmState::Cleared, sender, cause);
        cx.record(Kind::Alarm, format!("cleared {alarm}"));
        if alarm == Alarm::RolledBack {
            self.is_rollback_untold = false;
        }
        for controller in self.controllers.values_mut() {
            if controller.told.remove(&alarm) {
                controller.queue.push(event.clone(), CAPACITY);
            }
        }
        for queue in self.consumers.values_mut() {
            queue.push(event.clone(), CAPACITY);
        }
    }

    pub fn active(&self, alarm: Alarm) -> Option<&AlarmEvent> {
        self.active.get(&alarm)
    }

    /// Returns the active alarms for a check-in's report, with the epoch (the random id of this
    /// branch's series of events) and the sequence number of the latest event.
    pub fn standing(&self) -> (Vec<Alarm>, String, u64) {
        (self.active.keys().copied().collect(), self.epoch.clone(), self.seq)
    }

    /// Records which controller is connected, and queues the active alarms that it has not been
    /// sent. Skips the `outdated` alarm, which the working tunnel shows to be out of date.
    pub fn follow(&mut self, tunnel: Option<&Tunnel>, outdated: Option<Alarm>) {
        let tunnel = tunnel.filter(|tunnel| tunnel.route.controller.alarm_url.is_some());
        let Some(tunnel) = tunnel else {
            self.connection = None;
            return;
        };
        let key = tunnel.route.controller.key();
        let controller = self.controllers.entry(key.clone()).or_default();
        if self.connection.as_ref().is_none_or(|connection| connection.id != tunnel.id) {
            controller.queue.reconnect();
            self.connection = Some(Connection {
                id: tunnel.id,
                controller: key,
                unanswered_rounds: 0,
                was_heard: false,
                failing_since: None,
                resent_at: Moment::default(),
                keeps_alarms: None,
            });
        }
        for (alarm, event) in &self.active {
            let is_queued =
                || controller.queue.undelivered().values().any(|queued| queued.id == event.id);
            // `told` lists the alarms that this controller may have seen, but it may have seen only
            // an earlier rollback. So also queue the rollback alarm if no controller has answered
            // the latest one.
            let is_news = self.is_rollback_untold && *alarm == Alarm::RolledBack && !is_queued();
            if Some(*alarm) != outdated && (controller.told.insert(*alarm) || is_news) {
                controller.queue.push(event.clone(), CAPACITY);
            }
        }
    }

    pub fn heard(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.unanswered_rounds = 0;
            connection.was_heard = true;
        }
    }

    pub fn note_kept(&mut self, is_kept: bool) {
        if let Some(connection) = &mut self.connection {
            *connection.keeps_alarms.get_or_insert(true) &= is_kept;
        }
    }

    /// Whether so many alarm re-sends went unanswered that the tunnel's data (ESP) packets must be
    /// getting dropped. IKE's dead peer detection misses this, because it tests only IKE packets.
    pub fn tunnel_is_one_way(&self) -> bool {
        self.connection
            .as_ref()
            .is_some_and(|connection| connection.unanswered_rounds > SILENT_RESENDS)
    }

    /// When to give up on the connected controller, if it is failing to accept alarms. The wait
    /// doubles with each switch of controller, because all of them may be failing.
    pub fn intake_deadline(&self) -> Option<Moment> {
        let since = self.connection.as_ref()?.failing_since?;
        Some(since + FAILING_LIMIT * (1 << self.left.times.min(MAX_DOUBLINGS)))
    }

    /// Records that the branch gives up on `controller` for failing to accept alarms. Returns the
    /// controllers that the next attempts should skip.
    pub fn leave_intake(&mut self, controller: ControllerKey) -> &BTreeSet<ControllerKey> {
        let LeftIntakes { times, controllers } = &mut self.left;
        self.connection = None;
        *times = times.saturating_add(1);
        // Reset the skip list to just this controller if every controller is on it, or if this one
        // was on it already, which means that the others are unreachable.
        let was_left_before = !controllers.insert(controller.clone());
        if was_left_before || self.listed.iter().all(|listed| controllers.contains(listed)) {
            *controllers = [controller].into();
        }
        controllers
    }

    pub fn forget_left_intakes(&mut self) {
        self.left = LeftIntakes::default();
    }

    pub fn send_due(&mut self, cx: &mut Context, tunnel: Option<&Tunnel>, consumers: &[Consumer]) {
        for consumer in consumers {
            let Some(queue) = self.consumers.get_mut(&consumer.key) else { continue };
            if consumer.needs_resends {
                queue.repeat(cx, self.active.values());
            }
            if let Some(event) = queue.next(cx) {
                let to = Destination::Consumer(consumer.key.clone());
                cx.act(Action::Send { to, event: Box::new(event) });
            }
        }
        let (Some(connection), Some(tunnel)) = (&mut self.connection, tunnel) else { return };
        let ControllerQueue { queue, told } =
            self.controllers.entry(connection.controller.clone()).or_default();
        queue.drop_refused_under_other_names();
        // A tunnel that carries traffic only one way is detected by counting unanswered re-sends.
        // If no alarm is active there would be none, so re-send the first undelivered event
        // instead.
        let watched =
            if told.is_empty() { queue.undelivered().values().next().cloned() } else { None };
        let active = self.active.values().filter(|event| told.contains(&event.alarm));
        let may_resend = connection.keeps_alarms != Some(true)
            || cx.reached(connection.resent_at + RESEND_KEPT_EVERY);
        if may_resend && queue.repeat(cx, active.chain(&watched)) {
            connection.unanswered_rounds += 1;
            connection.resent_at = cx.now;
            connection.keeps_alarms = None;
        }
        if let Some(event) = queue.next(cx) {
            let to = Destination::Controller(connection.controller.clone());
            cx.act(Action::Send { to, event: Box::new(as_sent_through(event, tunnel)) });
        }
    }

    pub fn delivered(&mut self, cx: &mut Context, to: &Destination, id: &str, outcome: Delivery) {
        if matches!(to, Destination::Controller(_)) && !matches!(outcome, Delivery::Failed(_)) {
            self.heard();
            self.is_rollback_untold &=
                self.active(Alarm::RolledBack).is_some_and(|raise| raise.id != id);
        }
        if let (Destination::Controller(key), Some(connection)) = (to, &mut self.connection)
            && *key == connection.controller
        {
            let was_heard = std::mem::take(&mut connection.was_heard);
            if !matches!(outcome, Delivery::Failed(_)) {
                connection.failing_since = None;
                self.left = LeftIntakes::default();
            } else if was_heard {
                connection.failing_since.get_or_insert(cx.now);
            }
        }
        let queue = match to {
            Destination::Controller(key) => {
                self.controllers.get_mut(key).map(|controller| &mut controller.queue)
            }
            Destination::Consumer(key) => self.consumers.get_mut(key),
        };
        if let Some(queue) = queue {
            queue.delivered(cx, id, outcome);
        }
    }

    /// Lets queued events go to the connected controller at once, by clearing the retry delay and
    /// the last delivery error.
    pub fn retry_now(&mut self) {
        if let Some(connection) = &self.connection
            && let Some(controller) = self.controllers.get_mut(&connection.controller)
        {
            controller.queue.reset_backoff();
        }
    }

    /// Whether events for `to` are still queued or in flight. Returns the delivery error if sending
    /// them is failing.
    pub fn backlog(&self, to: &Destination) -> Result<bool, String> {
        let queue = match to {
            Destination::Controller(key) => {
                self.controllers.get(key).map(|controller| &controller.queue)
            }
            Destination::Consumer(key) => self.consumers.get(key),
        };
        let Some(queue) = queue else { return Ok(false) };
        let busy = queue.is_sending() || !queue.undelivered().is_empty();
        match queue.error() {
            Some(error) if busy => Err(error.to_owned()),
            Some(_) | None => Ok(busy),
        }
    }

    /// Sends a drill's test event, and returns its id. The event repeats the current state of
    /// `branch-rescue-not-ready`, so it is harmless to any consumer.
    pub fn send_drill(&mut self, cx: &mut Context, to: Destination, tunnel: &Tunnel) -> String {
        let (state, cause) = match self.active.get(&Alarm::RescueNotReady) {
            Some(raise) => (AlarmState::Raised, raise.cause.clone()),
            None => (AlarmState::Cleared, Cause::because("drill")),
        };
        let event = self.event(cx, Alarm::RescueNotReady, state, tunnel.into(), cause);
        let id = event.id.clone();
        let controller = self.controllers.entry(tunnel.route.controller.key()).or_default();
        controller.queue.await_answer(&id);
        cx.act(Action::Send { to, event: Box::new(AlarmEvent { drill: true, ..event }) });
        id
    }

    /// The controllers that have undelivered events. If no controller has answered the last
    /// rollback alarm, returns all listed controllers, because any of them may receive it.
    pub fn controllers_with_backlog(&self) -> Vec<ControllerKey> {
        if self.is_rollback_untold {
            return self.listed.clone();
        }
        let waiting = self
            .controllers
            .iter()
            .filter(|(_, controller)| !controller.queue.undelivered().is_empty());
        waiting.map(|(key, _)| key.clone()).collect()
    }

    pub fn status(&self, now: Moment, consumers: &[Consumer]) -> AlarmsStatus {
        let controllers = self.controllers.iter();
        let controllers = controllers.filter_map(|(key, controller)| {
            controller.queue.status(now, format!("controller {}", key.0))
        });
        let consumers = consumers.iter().filter_map(|consumer| {
            self.consumers.get(&consumer.key)?.status(now, consumer.label.clone())
        });
        let queues: Vec<_> = controllers.chain(consumers).collect();
        AlarmsStatus {
            active: self.active.keys().copied().collect(),
            undelivered: queues.iter().map(|queue| queue.undelivered).sum(),
            queues,
        }
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        fn controllers(alarms: &Alarms) -> impl Iterator<Item = impl PartialEq> {
            alarms
                .controllers
                .iter()
                .map(|(key, controller)| (key, &controller.told, controller.queue.undelivered()))
        }
        fn consumers(alarms: &Alarms) -> impl Iterator<Item = impl PartialEq> {
            alarms.consumers.iter().map(|(key, queue)| (key, queue.undelivered()))
        }
        (self.seq, self.is_rollback_untold) == (stored.seq, stored.is_rollback_untold)
            && controllers(self).eq(controllers(stored))
            && consumers(self).eq(consumers(stored))
    }

    fn event(
        &mut self,
        cx: &mut Context,
        alarm: Alarm,
        state: AlarmState,
        sender: Sender,
        cause: Cause,
    ) -> AlarmEvent {
        if self.epoch.is_empty() {
            self.epoch = format!("{:016x}", cx.rng.u64(..));
        }
        self.seq += 1;
        AlarmEvent {
            id: cx.new_event_id(),
            epoch: self.epoch.clone(),
            seq: self.seq,
            alarm,
            state,
            severity: alarm.severity(),
            branch: sender.branch.to_owned(),
            chassis_id: sender.chassis_id.to_owned(),
            management_ip: sender.management_ip,
            time: cx.wall,
            text: alarm.text(state, sender.branch),
            cause,
            drill: false,
            via: None,
            login: None,
            ssh: None,
            release: None,
            ack: None,
            labels: Default::default(),
        }
    }
}

/// Rewrites `event` with the tunnel's branch name, chassis id and address. A queued event may hold
/// older values, which the controller would reject.
fn as_sent_through(event: AlarmEvent, tunnel: &Tunnel) -> AlarmEvent {
    let Sender { branch, chassis_id, management_ip } = tunnel.into();
    AlarmEvent {
        text: event.alarm.text(event.state, branch),
        branch: branch.to_owned(),
        chassis_id: chassis_id.to_owned(),
        management_ip,
        ..event
    }
}
