//! Carries messages between a real coordinator, its clients and Redis, as `cache/miss/driver.rs` does.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use smallvec::SmallVec;
use snowshed::protect::{
    coordinator::{
        Action, Backlog, Cancel, Coordinator, Effect, Event, Miss, MissKind, Misses, Origin, Outcome,
        Outcomes, Presence, ReadId, Reader, Report, RuleId, Seen, Settings, SharedTimes, Tuning,
    },
    envelope::UnixMillis,
    fence::Fence,
    recent::KeyId,
};

use crate::{
    checks::Promise,
    connection::Connection,
    env::{Env, Fault},
    expiry::Expiry,
    keys::{Key, Keys, Value, Values},
    link::{Lane, Link},
    message::{Command, Message, Purpose, Reply, ToApp, ToSidecar},
    records::{Records, Step},
    setup::{Client, FENCED_LEASE, MS, Setup},
};

/// What may prompt a sidecar to exchange lessons.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// A read has missed, or a key was filled.
    Missed,
    Held,
}

struct Read {
    origin: Origin,
    keys: Keys,
    /// Redis's latest reply, and the keys that had no fresh value in it.
    values: Values,
    missed: SmallVec<[KeyId; 1]>,
    arrived: Duration,
    cancelled: Option<Cancel>,
    is_stalling: bool,
    outcomes: Outcomes,
}

pub struct Sidecar {
    id: usize,
    /// Without one it is a plain connection to Redis.
    policy: Option<Settings>,
    client: Client,
    pub coordinator: Coordinator,
    pub rule: RuleId,
    /// The most that has happened since this was last taken.
    pub activity: Option<Activity>,
    link: Link,
    records: Records,
    fence: Fence,
    expiry: Expiry,
    connections: foldhash::HashMap<u64, Connection>,
    reads: BTreeMap<ReadId, Read>,
    last_read: u64,
    /// The subjects that the coordinator may name.
    named: foldhash::HashSet<Key>,
    answers: VecDeque<(ReadId, Outcomes)>,
    timer: Option<Duration>,
}

fn subjects(keys: &Keys) -> SmallVec<[KeyId; 1]> {
    keys.iter().map(|key| key.subject()).collect()
}

impl Sidecar {
    pub fn new(id: usize, setup: &Setup) -> Self {
        let mut coordinator = (setup.coordinator)((id as u64 + 1) << 40);
        Self {
            id,
            policy: setup.policy,
            client: setup.client_of(id),
            rule: setup.policy.map(|policy| coordinator.define("cache:*", policy)).unwrap_or_default(),
            coordinator,
            activity: None,
            link: Link::new(id, setup.network),
            records: Records::default(),
            fence: Fence::default(),
            expiry: Expiry::new(setup),
            connections: Default::default(),
            reads: BTreeMap::new(),
            last_read: 0,
            named: Default::default(),
            answers: VecDeque::new(),
            timer: None,
        }
    }

    pub fn receive(&mut self, message: ToSidecar, env: &mut Env) {
        match message {
            ToSidecar::Call { connection, call, commands } => {
                let roll = self.expiry.roll(&mut env.dice);
                commands.into_iter().for_each(|command| self.forward(connection, call, command, roll, env));
            }
            ToSidecar::HangUp { connection } => {
                let closed = self.connections.remove(&connection).unwrap_or_default();
                closed.held.reads().for_each(|read| self.cancel(*read, Cancel::HungUp, env));
            }
            ToSidecar::Replied(purpose, reply) => self.take_reply(purpose, reply, env),
            ToSidecar::Timer if self.timer.take_if(|due| *due <= env.now).is_some() => {
                self.handle(Event::Timeout, env);
                let next = self.coordinator.next_timeout().map(|next| env.time(next));
                let moves_on = next.is_none_or(|next| next > env.now);
                env.checks.require(Promise::TimerMovesOn, moves_on, || format!("it is set for {next:?}"));
            }
            ToSidecar::Timer => {}
        }
        self.send_answers(env);
    }

    pub fn learn(&mut self, shapes: Vec<(Vec<u8>, SharedTimes)>, env: &mut Env) {
        if !shapes.is_empty() {
            self.handle(Event::Learned { rule: self.rule, shapes }, env);
            self.send_answers(env);
        }
    }

    /// Counts its reads, flights, permits and names.
    pub fn leftovers(&self) -> [usize; 4] {
        let Backlog { reads, flights, permits } = self.coordinator.backlog();
        [reads + self.reads.len(), flights, permits, self.named.len()]
    }

    /// Sends a client's command on to Redis. A write keeps the share `roll` of its TTL.
    fn forward(&mut self, id: u64, call: u64, mut command: Command, roll: f64, env: &mut Env) {
        let connection = self.connections.entry(id).or_default();
        let (seq, sent) = (connection.next_seq(), connection.sent);
        connection.push(call, if let Command::Get(keys) = &command { keys.clone() } else { Keys::new() });
        let mut overtake = |key: Key, fill_at| {
            connection.later_writes.note_write(key.subject(), seq, sent);
            connection.held.overtake(key.subject(), fill_at)
        };
        let overtaken = match &mut command {
            Command::Set { key, ttl, fence, .. } => {
                *ttl = ttl.mul_f64(roll);
                if self.policy.is_some_and(|policy| policy.fence) {
                    *fence = Some(self.fence.check(key.subject(), env.instant(env.now)));
                }
                let is_fill = self.coordinator.nil_on(key.subject(), id).is_some_and(|nil| nil.seq < sent);
                overtake(*key, is_fill.then_some(seq))
            }
            Command::Delete(key) => overtake(*key, None),
            Command::Flush => {
                connection.later_writes.note_flush(seq);
                connection.held.reads().copied().collect()
            }
            _ => Vec::new(),
        };
        overtaken.into_iter().for_each(|read| self.cancel(read, Cancel::Overtaken, env));
        self.link.send(Lane::Commands, Purpose::Client { connection: id, seq, sent: env.now }, command, env);
    }

    fn take_reply(&mut self, purpose: Purpose, reply: Reply, env: &mut Env) {
        match (purpose, reply) {
            (Purpose::Client { connection, seq, sent }, Reply::Values(values)) => {
                self.begin_read(connection, seq, sent, values, env)
            }
            (Purpose::Client { connection, seq, sent }, reply) => {
                let sent = env.instant(sent);
                if let Reply::Wrote(key, effect @ (Effect::Stored | Effect::Fenced)) = reply
                    && self.fence.note_write(key.subject(), effect == Effect::Stored, env.instant(env.now))
                {
                    self.link.send(Lane::Commands, Purpose::Nothing, Command::Delete(key), env);
                }
                match reply {
                    Reply::Wrote(key, effect) if self.knows(key, env) => {
                        self.handle(Event::Wrote { subject: key.subject(), connection, sent, effect }, env)
                    }
                    Reply::Flushed => self.handle(Event::Flushed { db: None, sent }, env),
                    _ => {}
                }
                self.reply(connection, seq, Some(Values::new()), false, env);
            }
            (Purpose::Reread(id), Reply::Values(values)) => {
                let may_reread = |read: &&Read| matches!(read.cancelled, None | Some(Cancel::InTheWay));
                let Some(keys) = self.reads.get(&id).filter(may_reread).map(|read| read.keys.clone()) else {
                    return;
                };
                let misses = self.misses(self.reads[&id].origin.connection, &keys, &values, env);
                let missed = misses.iter().map(|miss| miss.subject).collect();
                self.reads.entry(id).and_modify(|read| (read.values, read.missed) = (values, missed));
                self.handle(Event::Reread { read: id, misses }, env);
            }
            (Purpose::Write { version, unless: Some(ours) }, Reply::Observed(key, seen, _))
                if seen != Seen::Taken(ours) =>
            {
                self.link.send(
                    Lane::Commands,
                    Purpose::Write { version, unless: None },
                    Command::Look(key),
                    env,
                );
            }
            (Purpose::Write { version, .. }, Reply::Observed(key, record, value)) => {
                self.observe(key, version, record, value, env);
                self.records.note_written(key, &mut self.link, env);
            }
            (Purpose::Marks(id), Reply::Marks(marks)) => {
                let now = env.instant(env.now);
                marks
                    .into_iter()
                    .for_each(|(key, mark)| self.fence.note_nil(key.subject(), mark, FENCED_LEASE, now));
                let outcomes = self.reads.get_mut(&id).map(|read| std::mem::take(&mut read.outcomes));
                self.answer(id, &outcomes.unwrap_or_default(), env);
            }
            (_, Reply::Budget(scope, reply)) => self.handle(Event::Budget { scope, reply }, env),
            (Purpose::Poll { version }, Reply::Observed(key, record, value)) => {
                if env.fault == Some(Fault::ReleaseFreesEveryWaiter)
                    && record == Seen::Absent
                    && value.is_none()
                {
                    let waiters = self.reads.values().filter(|read| read.keys.contains(&key));
                    waiters.for_each(|_| env.checks.note_leased_nil(self.id, key, env.now));
                }
                self.observe(key, version, record, value, env);
            }
            _ => {}
        }
    }

    fn observe(&mut self, key: Key, version: u64, record: Seen, value: Option<Value>, env: &mut Env) {
        let value = if self.expiry.is_fresh(key, value) { Presence::Present } else { Presence::Absent };
        env.checks.note_seen(self.id, key, record, env.now);
        self.handle(Event::Observed { subject: key.subject(), version, record, value }, env);
    }

    fn knows(&self, key: Key, env: &Env) -> bool {
        !self.coordinator.is_idle() && !self.coordinator.ignores(key.subject(), env.instant(env.now))
    }

    /// Reports the hits among these values, and describes the rest.
    fn misses(&mut self, connection: u64, keys: &Keys, values: &Values, env: &mut Env) -> Misses {
        let mut misses = Misses::new();
        for (&key, &value) in
            keys.iter().zip(values).filter(|_| self.policy.is_some()).collect::<SmallVec<[_; 1]>>()
        {
            let (subject, name, now) = (key.subject(), key.shape_name().as_bytes(), env.instant(env.now));
            if let Some(value) = value {
                self.expiry.note_hit(key, value, env.now, || {
                    let shape = self.coordinator.shape_of(self.rule, name, now);
                    self.coordinator.shape(shape).fills.typical()
                });
            }
            if self.expiry.is_fresh(key, value) && !self.coordinator.expects_second_look(subject, connection)
            {
                if self.knows(key, env) {
                    self.handle(Event::Hit { subject }, env);
                }
            } else if misses.iter().all(|miss| miss.subject != subject) {
                misses.push(Miss {
                    subject,
                    db: 0,
                    shape: self.coordinator.shape_of(self.rule, name, now),
                    kind: if value.is_some() { MissKind::Stale } else { MissKind::Absent },
                    name_len: 16,
                    time: UnixMillis(env.now.as_millis() as u64),
                });
            }
        }
        self.named.extend(misses.iter().map(|miss| Key::of(miss.subject)));
        misses
    }

    fn begin_read(&mut self, id: u64, seq: u64, arrived: Duration, values: Values, env: &mut Env) {
        let Some(entry) = self.connections.get(&id).map(|connection| connection.entry(seq)) else { return };
        let (keys, origin) =
            (entry.keys.clone(), Origin { connection: id, batch: entry.call, offset: seq, seq });
        let misses = self.misses(id, &keys, &values, env);
        if misses.is_empty() {
            return self.reply(id, seq, Some(values), false, env);
        }
        self.last_read += 1;
        let (read, connection) = (ReadId(self.last_read), self.connections.entry(id).or_default());
        connection.held.insert(seq, &subjects(&keys), connection.next_seq(), read);
        let cancelled = connection.later_writes.overtake(seq, &subjects(&keys)).then_some(Cancel::Overtaken);
        let missed = misses.iter().map(|miss| miss.subject).collect();
        self.reads.insert(
            read,
            Read {
                origin,
                keys,
                values,
                missed,
                arrived,
                cancelled,
                is_stalling: false,
                outcomes: Outcomes::new(),
            },
        );
        let reader = Reader {
            origin,
            arrived: env.instant(arrived),
            library: self.client.library,
            cancelled,
            has_unleased: false,
        };
        env.trace(format_args!("    call {} is {read:?}", origin.batch));
        self.handle(Event::Missed { read, reader, misses }, env);
        self.watch_blocked_replies(id, env);
    }

    fn cancel(&mut self, id: ReadId, why: Cancel, env: &mut Env) {
        if let Some(read) = self.reads.get_mut(&id).filter(|it| it.cancelled.is_none_or(|known| why < known))
        {
            read.cancelled = Some(why);
            env.trace(format_args!("    {id:?} is cancelled: {why:?}"));
            self.handle(Event::Cancelled { read: id, why }, env);
        }
    }

    fn send_answers(&mut self, env: &mut Env) {
        while let Some((read, outcomes)) = self.answers.pop_front() {
            let nils: Keys =
                outcomes.iter().filter(|it| it.1 != Outcome::Stale).map(|it| Key::of(it.0)).collect();
            if self.policy.is_some_and(|policy| policy.fence) && !nils.is_empty() {
                self.reads.entry(read).and_modify(|read| read.outcomes = outcomes);
                self.link.send(Lane::Commands, Purpose::Marks(read), Command::Marks(nils), env);
            } else {
                self.answer(read, &outcomes, env);
            }
        }
    }

    fn answer(&mut self, id: ReadId, outcomes: &Outcomes, env: &mut Env) {
        let (Some(mut read), Some(policy)) = (self.reads.remove(&id), self.policy) else {
            return env.checks.require(Promise::AnsweredOnce, false, || format!("{id:?} is answered again"));
        };
        let (held, deadline) = (
            env.now - read.arrived,
            policy.wait.unwrap_or(Tuning::default().longest_wait) + self.link.slack(),
        );
        env.trace(format_args!(
            "ANSWER at sidecar {} on {}: {:?} after {held:.1?}: {:?}",
            self.id,
            read.origin.connection,
            read.keys,
            outcomes.iter().map(|it| it.1).collect::<Vec<_>>()
        ));
        env.checks.require(Promise::AnsweredInTime, held <= deadline, || format!("{id:?} took {held:?}"));
        for (key, value) in read.keys.iter().zip(&mut read.values) {
            let outcome = outcomes.iter().find(|it| it.0 == key.subject()).map(|it| it.1);
            let is_complete = read.cancelled.is_some()
                || outcome == Some(Outcome::Reload)
                || read.missed.contains(&key.subject()) == outcome.is_some();
            env.checks.require(Promise::AnsweredOnce, is_complete, || format!("{key:?} has {outcome:?}"));
            value.take_if(|_| outcome.is_some_and(Outcome::is_nil));
        }
        let Origin { connection, seq, .. } = read.origin;
        let Some(open) = self.connections.get_mut(&connection) else { return };
        let has_peers = open.held.remove(seq, &subjects(&read.keys));
        let is_refused = outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Overflow);
        self.reply(connection, seq, (!is_refused).then_some(read.values), has_peers, env);
    }

    fn reply(&mut self, id: u64, seq: u64, reply: Option<Values>, has_peers: bool, env: &mut Env) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.fill(seq, reply, (!has_peers).then(|| env.instant(env.now)));
        while let Some((call, answer)) = connection.next_answer() {
            env.send(env.now + self.client.lag, Message::App(ToApp::Answered(call, answer)));
        }
        self.watch_blocked_replies(id, env);
    }

    fn watch_blocked_replies(&mut self, id: u64, env: &mut Env) {
        let Some(blockers) = self.connections.get_mut(&id).and_then(Connection::blockers) else { return };
        for (read, since) in blockers.stalling {
            if self.reads.get_mut(&read).is_some_and(|read| !std::mem::replace(&mut read.is_stalling, true)) {
                env.trace(format_args!("    {read:?} keeps a reply waiting"));
                self.handle(Event::Stalled { read, since }, env);
            }
        }
        blockers.in_the_way.into_iter().for_each(|read| self.cancel(read, Cancel::InTheWay, env));
    }

    fn handle(&mut self, event: Event, env: &mut Env) {
        // A rule that never holds records no leases, so only a write shows that one of its own has ended.
        if let Event::Wrote { subject, .. } | Event::Hit { subject } = event
            && self.policy.is_some_and(|policy| policy.wait == Some(Duration::ZERO))
        {
            env.checks.note_lease_ended(self.id, Key::of(subject));
        }
        if matches!(event, Event::Missed { .. } | Event::Reread { .. } | Event::Wrote { .. }) {
            self.activity = self.activity.max(Some(Activity::Missed));
        }
        let observed =
            if let Event::Observed { subject, .. } = event { Some(Key::of(subject)) } else { None };
        let mut actions = Vec::new();
        self.coordinator.handle(event, env.instant(env.now), &mut actions);
        for action in actions {
            env.trace(format_args!("    {action:?}"));
            env.checks.note_action(self.id, &action, observed, &self.named, env.now);
            self.act(action, env);
        }
        let (permits, most) =
            (self.coordinator.backlog().permits, self.policy.and_then(|it| it.caps.max_fills));
        let is_within_cap = most.is_none_or(|most| permits <= most);
        env.checks.require(Promise::PermitsBalance, is_within_cap, || format!("{permits} are out"));
        let next = self.coordinator.next_timeout().map(|next| env.time(next));
        if let Some(next) = next.filter(|next| self.timer.is_none_or(|set| *next < set)) {
            self.timer = Some(next);
            // Tokio's timers fall on whole milliseconds.
            let fires = MS * next.as_nanos().div_ceil(MS.as_nanos()) as u32;
            env.send(fires, Message::Sidecar(self.id, ToSidecar::Timer));
        }
    }

    fn act(&mut self, action: Action, env: &mut Env) {
        let (link, records) = (&mut self.link, &mut self.records);
        match action {
            Action::Claim { subject, version, replacing, record } => {
                let step = Step::Write { version, replacing, record, may_be_absent: true };
                records.push(Key::of(subject), step, link, env);
            }
            Action::TakeOver { subject, version, replacing, record } => {
                let step =
                    Step::Write { version, replacing: Seen::Taken(replacing), record, may_be_absent: false };
                records.push(Key::of(subject), step, link, env);
            }
            Action::Release { subject, record } => {
                records.push(Key::of(subject), Step::Release(record), link, env)
            }
            Action::Poll { subject, version } => {
                link.send(Lane::Commands, Purpose::Poll { version }, Command::Look(Key::of(subject)), env)
            }
            Action::Reread { read } => link.send(
                Lane::Commands,
                Purpose::Reread(read),
                Command::Get(self.reads[&read].keys.clone()),
                env,
            ),
            Action::Budget { scope, call } => {
                link.send(Lane::Commands, Purpose::Nothing, Command::Budget(scope, call), env)
            }
            Action::Answer { read, outcomes } => self.answers.push_back((read, outcomes)),
            Action::Forget { subject } => drop(self.named.remove(&Key::of(subject))),
            Action::Report(Report::Held { .. } | Report::HoldsCut { .. }) => {
                self.activity = Some(Activity::Held)
            }
            Action::Report(_) => {}
            Action::Load { .. } => unreachable!("no rule has a loader"),
        }
    }
}
