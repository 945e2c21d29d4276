//! One connection to the database: takes in the other controllers' changes, and sends this one's.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep, timeout};
use vsup_host::store::off_loop;
use vsup_model::config::snapshot_rules::MAX_ENTRIES;
use vsup_policy::alarm_queue::ConsumerKey;

use super::{DATABASE, Role, Tunnel, Tunnels, agreement};
use crate::alarm_intake::is_orphan;
use crate::enrolment::Member;
use crate::policy::alarm_table::AlarmTable;
use crate::policy::sharing::{Mirror, SharedRecord};
use crate::store::postgres::{BATCH, Connection, Position, Postgres};
use crate::store::{Scope, Store};
use crate::{ITSELF, Shared, now};

/// A controller that dies sends no notice, so the others look this often.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// After an exchange that takes longer, the controller works alone until one does not.
const SLOW: Duration = Duration::from_secs(2);
/// A controller that is cut off or stopped loses its duties after this long.
const IDLE_LIMIT: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// Another controller may reach a consumer that this one has failed to for this long.
const FAILING_LIMIT: Duration = Duration::from_secs(15);
const LEADER: &str = "leader";

type Mirrors = BTreeMap<ConsumerKey, Mirror>;

struct Session<'a> {
    shared: &'a Shared,
    store: &'a Arc<Postgres>,
    mirrors: &'a mut Mirrors,
    db: Connection,
    /// Of the enrolment, and of the records.
    position: Option<Position>,
    revision: i64,
    /// Records that this connection has not yet seen in the database.
    unseen: HashSet<String>,
    /// How many local commits there were when the outbox was last read, and what it held.
    committed: Option<u64>,
    sent_lines: Vec<u64>,
    leads: bool,
    /// Each with when it last had no failing delivery.
    consumers: BTreeMap<ConsumerKey, Instant>,
    /// Those that it has failed to reach, each with until when it leaves the lock to the others.
    abstains_until: BTreeMap<ConsumerKey, Instant>,
    /// The enrolment's serial number when the leader last cleared up after it.
    settled: Option<u64>,
}

pub async fn serve(shared: Rc<Shared>, store: Arc<Postgres>) {
    let mut mirrors = Mirrors::new();
    loop {
        let Err(error) = run(&shared, &store, &mut mirrors).await;
        go_offline(&shared, format!("{error:#}"));
        shared.membership.other_tunnels.take();
        sleep(HEARTBEAT).await;
    }
}

fn go_offline(shared: &Shared, why: String) {
    shared.warnings.set(DATABASE, Some(format!("this controller works alone: {why}")));
    shared.alarms.merge(AlarmTable::correct_merged);
    set_role(shared, Role::Offline);
}

fn set_role(shared: &Shared, role: Role) {
    shared.membership.role.send_if_modified(|it| std::mem::replace(it, role) != *it);
}

/// Also says whether it was quick.
async fn watched<T>(shared: &Shared, work: impl Future<Output = Result<T>>) -> Result<(T, bool)> {
    let mut work = pin!(work);
    if let Ok(outcome) = timeout(SLOW, &mut work).await {
        return Ok((outcome?, true));
    }
    if *shared.membership.role.borrow() != Role::Offline {
        go_offline(shared, "the database is slow to answer".into());
    }
    Ok((work.await?, false))
}

async fn run(shared: &Shared, store: &Arc<Postgres>, mirrors: &mut Mirrors) -> Result<Infallible> {
    let (membership, (db, _)) = (&shared.membership, watched(shared, join(shared, store)).await?);
    mirrors.iter_mut().for_each(|(key, mirror)| shared.alarms.table().doubt(key, mirror));
    membership.own_tunnels.borrow_mut().clear();
    let unseen = shared.alarms.table().branches().keys().cloned().collect();
    let mut session = Session {
        shared,
        store,
        mirrors,
        db,
        position: None,
        revision: 0,
        unseen,
        committed: None,
        sent_lines: Vec::new(),
        leads: false,
        consumers: BTreeMap::new(),
        abstains_until: BTreeMap::new(),
        settled: None,
    };
    let mut wanted = membership.wanted.subscribe();
    loop {
        let (began, count) = (Instant::now(), *wanted.borrow_and_update());
        if watched(shared, session.exchange()).await?.1 {
            if *membership.role.borrow() == Role::Offline {
                tracing::info!("the database is in use again");
            }
            shared.warnings.set(DATABASE, None);
            set_role(shared, session.role());
            membership.served.send_replace(count);
        } else {
            session.resign().await?;
        }
        // In a crowd, exchanges get larger in place of more frequent.
        let pause = sleep(began.elapsed().clamp(SHORTEST_PAUSE, HEARTBEAT / 2));
        session.empty_outbox().await?;
        pause.await;
        tokio::select! {
            _ = wanted.changed() => {}
            () = session.db.notified.notified() => {}
            () = sleep(HEARTBEAT) => {}
        }
    }
}

async fn join(shared: &Shared, store: &Arc<Postgres>) -> Result<Connection> {
    let entered = enter_as_member(shared, store).await;
    // One that may not join still follows revocations.
    let loaded = shared.load_enrolment().await;
    entered.and(loaded)?;
    let db = Connection::open(&store.database, IDLE_LIMIT).await?;
    db.register(&shared.config.own.address.to_string()).await.map(|()| db)
}

async fn enter_as_member(shared: &Shared, store: &Arc<Postgres>) -> Result<()> {
    let store = store.clone();
    let member = Member {
        controller: shared.config.own.clone(),
        consumers: shared.alarms.consumers.clone(),
        settings: agreement::settings(&shared.config),
    };
    // With no limit of its own, since the first copy of a large fleet may take any time.
    let entered = tokio::task::spawn_blocking(move || {
        store.change(ITSELF, Scope::Only(&[], None), &mut |enrolment| {
            let members = &mut enrolment.common.members;
            members.insert(member.controller.address.to_string(), member.clone());
            ensure!(
                members.len() <= MAX_ENTRIES,
                "a fleet may have {MAX_ENTRIES} controllers; `retire` one"
            );
            Ok(())
        })
    });
    entered.await?.map(drop)
}

impl Session<'_> {
    fn role(&self) -> Role {
        Role::Member { leads: self.leads, consumers: self.consumers.keys().cloned().collect() }
    }

    async fn exchange(&mut self) -> Result<()> {
        if !matches!(*self.shared.membership.role.borrow(), Role::Member { .. }) {
            self.shared.alarms.merge(|table| table.contest_unsettled(self.mirrors.values()));
        }
        self.take_duties().await?;
        self.follow_enrolment().await?;
        self.follow_tunnels().await?;
        self.follow_alarms().await?;
        self.send().await
    }

    async fn take_duties(&mut self) -> Result<()> {
        let (shared, now, mut failing) = (self.shared, Instant::now(), Vec::new());
        let has_others = !shared.membership.other_tunnels.borrow().is_empty();
        for (key, since) in &mut self.consumers {
            match shared.alarms.table().queues().get(key).filter(|queue| queue.is_failing()) {
                Some(queue) if now <= *since + FAILING_LIMIT || queue.is_sending() => {}
                Some(_) => failing.extend(has_others.then(|| key.clone())),
                None => *since = now,
            }
        }
        for key in failing {
            self.consumers.remove(&key);
            if *shared.membership.role.borrow() != Role::Offline {
                set_role(shared, self.role());
            }
            shared.alarms.merge(|table| table.reset_backoff(&key));
            self.db.unlock(&key.0).await?;
            self.abstains_until.insert(key, now + 3 * HEARTBEAT);
        }
        self.leads = self.leads || self.db.try_lock(LEADER).await?;
        self.abstains_until.retain(|_, until| now < *until);
        for key in shared.alarms.consumers.iter().filter(|it| !self.abstains_until.contains_key(it))
        {
            if !self.consumers.contains_key(key) && self.db.try_lock(&key.0).await? {
                self.consumers.insert(key.clone(), now);
            }
        }
        Ok(())
    }

    async fn resign(&mut self) -> Result<()> {
        (self.leads, self.consumers, self.settled) = Default::default();
        self.db.unlock_all().await
    }

    async fn follow_enrolment(&mut self) -> Result<()> {
        let (shared, head) = (self.shared, Some(self.db.head().await?));
        if self.position != head {
            let store = self.store.clone();
            let is_current = move || Ok(store.replica.position()?.0 == head);
            if !off_loop(is_current).await? {
                let store = self.store.clone();
                tokio::task::spawn_blocking(move || store.refresh()).await??;
            }
            shared.load_enrolment().await?;
            self.position = head;
            if !self.is_entered() {
                enter_as_member(shared, self.store).await?;
            }
        }
        // Each record here was merged before that reading, so none is of a branch that it missed.
        let serial = Some(*shared.enrolled.borrow());
        if self.leads && std::mem::replace(&mut self.settled, serial) != serial {
            shared.alarms.follow_enrolment(shared.branches.borrow().enrolment());
        }
        Ok(())
    }

    /// A `retire` may have crossed with this member's start.
    fn is_entered(&self) -> bool {
        let branches = self.shared.branches.borrow();
        let own =
            branches.enrolment().common.members.get(&self.shared.config.own.address.to_string());
        own.is_some_and(|member| !member.settings.is_empty())
    }

    async fn follow_tunnels(&mut self) -> Result<()> {
        let (known, own) =
            (&self.shared.membership.other_tunnels, self.shared.config.own.address.to_string());
        let running = self.db.controllers().await?;
        known.borrow_mut().retain(|name, _| running.iter().any(|it| it.0 == *name));
        for (name, id) in running.into_iter().filter(|(name, _)| *name != own) {
            if known.borrow().get(&name).is_none_or(|(seen, _)| *seen != id) {
                let tunnels = self.db.tunnels(&name).await?;
                known.borrow_mut().insert(name, (id, tunnels));
            }
        }
        Ok(())
    }

    /// Queues and records are read as of one moment, so that each event comes with its record.
    async fn follow_alarms(&mut self) -> Result<()> {
        let keys: Vec<_> = self.shared.alarms.table().queues().keys().cloned().collect();
        for (gone, _) in
            self.mirrors.extract_if(.., |key, _| !keys.contains(key)).collect::<Vec<_>>()
        {
            self.db.drop_queue(&gone).await?;
        }
        self.db.begin_reading().await?;
        let mut queues = Vec::new();
        for key in keys {
            let (mirror, delivers) =
                (self.mirrors.entry(key.clone()).or_default(), self.consumers.contains_key(&key));
            let listed = if delivers || !mirror.is_empty() {
                self.db.queue(&key).await?
            } else {
                Vec::new()
            };
            let new: Vec<_> =
                listed.iter().copied().filter(|it| delivers && !mirror.has(*it)).collect();
            let fetched = self.db.events(&key, &new).await?;
            queues.push((fetched, listed, key));
        }
        self.merge_records().await?;
        self.shared.alarms.merge(|table| {
            self.unseen.drain().for_each(|name| table.share(&name));
            for (fetched, listed, key) in queues {
                table.follow_queue(
                    &key,
                    self.mirrors.entry(key.clone()).or_default(),
                    &listed,
                    fetched,
                );
            }
            table.correct_merged();
        });
        self.db.end_reading().await
    }

    async fn merge_records(&mut self) -> Result<()> {
        loop {
            let records = self.db.records_since(&mut self.revision).await?;
            let (is_last, branches) = (records.len() < BATCH, self.shared.branches.borrow());
            self.shared.alarms.merge(|table| {
                for (name, record) in records {
                    self.unseen.remove(&name);
                    let branch = branches.enrolment().get(&name).filter(|it| *it.name == name);
                    // It may have been renamed or revoked while its controller was cut off.
                    if let SharedRecord::Kept(record) = &record
                        && is_orphan(branches.enrolment(), &name, record)
                    {
                        self.settled = None;
                    }
                    let before = table.branches().get(&name).cloned();
                    table.merge(&name, record, branch.is_some());
                    if let Some((branch, after)) = branch.zip(table.branches().get(&name)) {
                        self.shared.presence.borrow_mut().follow(
                            now(),
                            &branch.name,
                            before.as_ref(),
                            after,
                        );
                    }
                }
            });
            if is_last {
                return Ok(());
            }
        }
    }

    async fn send(&mut self) -> Result<()> {
        let (shared, committed) = (self.shared, Some(self.shared.alarms.commits()));
        let mut lines = None;
        if std::mem::replace(&mut self.committed, committed) != committed {
            let store = self.store.clone();
            lines =
                Some(off_loop(move || store.replica.outbox()).await?).filter(|it| !it.1.is_empty());
        }
        let tunnels =
            Some(self.own_tunnels()).filter(|it| *it != *shared.membership.own_tunnels.borrow());
        let changes = |(key, mirror): (&ConsumerKey, &Mirror)| {
            (key.clone(), shared.alarms.table().queue_changes(key, mirror))
        };
        if lines.is_none()
            && tunnels.is_none()
            && !shared.alarms.table().has_unshared()
            && self.mirrors.iter().map(changes).all(|(_, it)| it.is_empty())
        {
            return Ok(());
        }
        self.db.begin_sharing().await?;
        self.merge_records().await?;
        if let Some((lines, numbers)) = lines {
            self.db.put_lines(&lines).await?;
            self.sent_lines = numbers;
        }
        // With no wait before the records are taken, so that each event goes with its record.
        let queues: Vec<_> = self.mirrors.iter().map(changes).collect();
        let records = shared.alarms.merge(|table| table.take_unshared(now().wall));
        let sending = async {
            for batch in records.chunks(BATCH) {
                self.revision = self.db.put_records(batch).await?;
            }
            for (key, changes) in &queues {
                self.db.put_queue(key, changes).await?;
            }
            if let Some(tunnels) = tunnels {
                self.db.put_tunnels(&tunnels).await?;
                shared.membership.own_tunnels.replace(tunnels);
            }
            self.db.commit().await
        };
        sending.await.inspect_err(|_| {
            shared.alarms.merge(|table| records.iter().for_each(|(name, _)| table.share(name)));
        })?;
        for (key, changes) in queues {
            self.mirrors.entry(key).or_default().stored(&changes);
        }
        Ok(())
    }

    async fn empty_outbox(&mut self) -> Result<()> {
        let (store, numbers) = (self.store.clone(), std::mem::take(&mut self.sent_lines));
        if numbers.is_empty() {
            return Ok(());
        }
        // It may hold more than was read.
        self.committed = None;
        off_loop(move || store.replica.sent(&numbers)).await
    }

    fn own_tunnels(&self) -> Tunnels {
        let (branches, sent) =
            (self.shared.branches.borrow(), self.shared.membership.own_tunnels.borrow());
        let tunnel = |branch: &crate::enrolment::Branch| {
            let origin = self.shared.origin_here(&branches, branch)?;
            let known = sent.get(&branch.management_ip).filter(|it| it.origin == origin).copied();
            Some((branch.management_ip, known.unwrap_or(Tunnel { origin, since: now().wall })))
        };
        branches.connected().filter_map(tunnel).collect()
    }
}
