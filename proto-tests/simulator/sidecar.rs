//! Drives a real coordinator as `cache/misses.rs`, `read.rs`, `records.rs` and `writes.rs` do.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use snowshed::protect::{
    coordinator::{
        Action, Cancel, Coordinator, Effect, Event, FENCE_MEMORY, Figures, Miss, Misses, Origin, Outcome,
        Outcomes, Policy, Presence, ReadId, Reader, Record, Report, RuleId, Seen, Topic,
    },
    envelope::UnixMillis,
    rules::Caps,
};

use crate::{
    app::{self, Answer, Client},
    checks::{Excuses, Promise},
    connection::{Connection, Entry, Stage},
    env::{self, Env, Fault, Key, Keys, MS},
    link::{Lane, Link},
    redis::{Command, Reply, Values},
    world::Setup,
};

const CLAIM_TIMEOUT: Duration = Duration::from_millis(80);
/// A read that is sent round this often is answered with what it has.
const MAX_REREADS: u32 = 7;

#[derive(Debug)]
pub enum Message {
    Call { connection: u64, call: u64, command: Command },
    HangUp { connection: u64 },
    Replied(Purpose, Reply),
    Timer,
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Call {
        connection: u64,
        call: u64,
        sent: Duration,
    },
    Reread(ReadId),
    /// `SET NX` does not say whose the lease is, so it may take a second look.
    Write {
        version: u64,
        unless: Option<Record>,
    },
    Poll {
        version: u64,
    },
    Nothing,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// Or filled.
    Missed,
    Held,
}

struct Read {
    origin: Origin,
    keys: Keys,
    /// Redis's latest reply, and when it was judged.
    values: Values,
    looked: Duration,
    arrived: Duration,
    cancelled: Option<Cancel>,
    has_stalled_others: bool,
    rereads: u32,
}

pub struct Sidecar {
    id: usize,
    /// Without one it is a plain connection to Redis.
    policy: Option<Policy>,
    client: Client,
    pub coordinator: Coordinator,
    pub rule: RuleId,
    /// The most that has happened since this was last taken.
    pub activity: Option<Activity>,
    link: Link,
    connections: foldhash::HashMap<u64, Connection>,
    reads: BTreeMap<ReadId, Read>,
    last_read: u64,
    /// The subjects that the coordinator may name.
    named: foldhash::HashSet<Key>,
    /// Each key's writes to its record. The first is under way.
    steps: foldhash::HashMap<Key, VecDeque<(Command, u64)>>,
    answers: VecDeque<(ReadId, Outcomes)>,
    timer: Option<Duration>,
}

impl Sidecar {
    pub fn new(id: usize, setup: &Setup) -> Self {
        let mut coordinator = Coordinator::new((id as u64 + 1) << 40);
        coordinator.set_caps(Caps::default(), true);
        let rule = setup.policy.map(|policy| coordinator.define("cache:*", policy)).unwrap_or_default();
        let (policy, client, link) = (setup.policy, setup.client, Link::new(id, setup.network));
        let (connections, reads, last_read, named, steps, answers, timer) = Default::default();
        Self {
            id,
            policy,
            client,
            coordinator,
            rule,
            activity: None,
            link,
            connections,
            reads,
            last_read,
            named,
            steps,
            answers,
            timer,
        }
    }

    pub fn receive(&mut self, message: Message, env: &mut Env) {
        match message {
            Message::Call { connection, call, command } => self.forward(connection, call, command, env),
            Message::HangUp { connection } => {
                let closed = self.connections.remove(&connection).unwrap_or_default();
                closed.held().for_each(|(read, _)| self.cancel(read, Cancel::HungUp, env));
                self.coordinator.note_closed(connection);
            }
            Message::Replied(purpose, reply) => self.take_reply(purpose, reply, env),
            Message::Timer if self.timer.take_if(|due| *due <= env.now).is_some() => {
                self.handle(Event::Timeout, env);
                let next = self.coordinator.next_timeout().map(|next| env.time(next));
                let moves_on = next.is_none_or(|next| next > env.now);
                env.checks.require(Promise::TimerMovesOn, moves_on, || format!("it is set for {next:?}"));
            }
            Message::Timer => {}
        }
        self.send_answers(env);
    }

    pub fn learn(&mut self, lessons: Vec<(Topic, Figures)>, env: &mut Env) {
        if !lessons.is_empty() {
            self.handle(Event::Learned { rule: self.rule, lessons }, env);
            self.send_answers(env);
        }
    }

    fn send_answers(&mut self, env: &mut Env) {
        while let Some((read, outcomes)) = self.answers.pop_front() {
            self.answer(read, &outcomes, env);
        }
    }

    /// Reads, flights, permits and names.
    pub fn leftovers(&self) -> [usize; 4] {
        let [reads, flights, permits] = self.coordinator.load();
        [reads + self.reads.len(), flights, permits, self.named.len()]
    }

    fn forward(&mut self, id: u64, call: u64, mut command: Command, env: &mut Env) {
        let (now, connection) = (env.instant(env.now), self.connections.entry(id).or_default());
        let first_unsent = connection.entries.front().map_or(call, |entry| entry.call);
        let (keys, written) = match &mut command {
            Command::Get(keys) => (keys.clone(), None),
            Command::Set { key, fence, value, .. } => {
                let is_fenced = self.policy.is_some_and(|policy| policy.fence);
                *fence = is_fenced.then(|| self.coordinator.fence(key.subject(), id, now).0);
                value.due = if self.policy.is_some() { value.due } else { value.expires };
                let nil = self.coordinator.nil_on(key.subject(), id);
                (Keys::new(), nil.is_none_or(|nil| nil.seq >= first_unsent).then_some(*key))
            }
            Command::Delete(key) => (Keys::new(), Some(*key)),
            _ => (Keys::new(), None),
        };
        let is_overtaken = |entry: &Entry| written.is_some_and(|key| entry.keys.contains(&key));
        connection.entries.iter_mut().for_each(|entry| entry.is_overtaken |= is_overtaken(entry));
        let overtaken: Vec<_> = connection.held().filter(|it| it.1.is_overtaken).map(|it| it.0).collect();
        connection.entries.push_back(Entry {
            call,
            keys,
            sent: env.now,
            is_overtaken: false,
            stage: Stage::AtRedis,
        });
        overtaken.into_iter().for_each(|read| self.cancel(read, Cancel::Overtaken, env));
        self.link.send(Lane::Commands, Purpose::Call { connection: id, call, sent: env.now }, command, env);
    }

    fn take_reply(&mut self, purpose: Purpose, reply: Reply, env: &mut Env) {
        match (purpose, reply) {
            (Purpose::Call { connection, call, .. }, Reply::Values(values)) => {
                self.begin_read(connection, call, values, env)
            }
            (Purpose::Call { connection, call, sent }, reply) => {
                match reply {
                    Reply::Wrote(key, Effect::Deleted) => env.checks.note_delete(self.id, key, sent),
                    Reply::Wrote(key, _) => env.checks.note_write(self.id, key, env.now),
                    _ => {}
                }
                let sent = env.instant(sent);
                match reply {
                    Reply::Wrote(key, effect) if self.knows(key, env) => {
                        self.handle(Event::Wrote { subject: key.subject(), connection, sent, effect }, env)
                    }
                    Reply::Flushed => self.handle(Event::Flushed { db: None, sent }, env),
                    _ => {}
                }
                self.reply(connection, call, Answer::Done, env);
            }
            (Purpose::Reread(id), Reply::Values(values)) => {
                let may_reread = |read: &&mut Read| matches!(read.cancelled, None | Some(Cancel::InTheWay));
                let Some(read) = self.reads.get_mut(&id).filter(may_reread) else { return };
                (read.looked, read.rereads) = (env.now, read.rereads + 1);
                read.values.clone_from(&values);
                let keys = read.keys.clone();
                let misses = self.misses(&keys, &values, env);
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
                self.handle(Event::Observed { subject: key.subject(), version, record, value }, env);
                self.steps.entry(key).or_default().pop_front();
                self.take_step(key, env);
            }
            (Purpose::Poll { version }, Reply::Observed(key, record, value)) => {
                if env.fault == Some(Fault::ReleaseFreesEveryWaiter)
                    && (record, value) == (Seen::Absent, Presence::Absent)
                {
                    let waiters: Vec<_> =
                        self.reads.iter().filter(|it| it.1.keys.contains(&key)).map(|it| *it.0).collect();
                    waiters
                        .into_iter()
                        .for_each(|read| self.handle(Event::Cancelled { read, why: Cancel::Overtaken }, env));
                }
                self.handle(Event::Observed { subject: key.subject(), version, record, value }, env);
            }
            _ => {}
        }
    }

    fn is_fenced(&self) -> bool {
        self.policy.is_some_and(|policy| policy.fence)
    }

    fn knows(&self, key: Key, env: &Env) -> bool {
        !self.coordinator.is_idle() && !self.coordinator.ignores(key.subject(), env.instant(env.now))
    }

    fn misses(&mut self, keys: &Keys, values: &Values, env: &mut Env) -> Misses {
        let (now, time) = (env.now, UnixMillis(env.now.as_millis() as u64));
        let is_fresh = |at: &usize| values[*at].is_some_and(|value| now < value.due);
        for key in (0..keys.len()).filter(is_fresh).map(|at| keys[at]) {
            if self.knows(key, env) {
                self.handle(Event::Hit { subject: key.subject() }, env);
            }
        }
        let describe = |at: usize| {
            let key = keys[at];
            self.named.insert(key);
            let shape = self.coordinator.shape_of(self.rule, key.shape_name().as_bytes(), env.instant(now));
            Miss {
                subject: key.subject(),
                db: 0,
                shape,
                has_stale: values[at].is_some(),
                is_field: false,
                name_len: 16,
                time,
            }
        };
        (0..keys.len()).filter(|at| !is_fresh(at)).map(describe).collect()
    }

    fn begin_read(&mut self, connection: u64, call: u64, values: Values, env: &mut Env) {
        let Some(entry) = self.connections.get_mut(&connection).and_then(|it| it.entry(call)) else { return };
        let (keys, arrived, cancelled) =
            (entry.keys.clone(), entry.sent, entry.is_overtaken.then_some(Cancel::Overtaken));
        let misses = if self.policy.is_some() { self.misses(&keys, &values, env) } else { Misses::new() };
        if misses.is_empty() {
            return self.reply(connection, call, Answer::Values(values), env);
        }
        self.last_read += 1;
        let (id, origin) =
            (ReadId(self.last_read), Origin { connection, batch: call, offset: call, seq: call });
        self.connections.entry(connection).or_default().hold(call, id);
        let read = Read {
            origin,
            keys,
            values,
            looked: env.now,
            arrived,
            cancelled,
            has_stalled_others: false,
            rereads: 0,
        };
        self.reads.insert(id, read);
        let reader =
            Reader { origin, arrived: env.instant(arrived), library: self.client.library, cancelled };
        env.trace(format_args!("    call {call} is {id:?}"));
        self.handle(Event::Missed { read: id, reader, misses }, env);
    }

    fn cancel(&mut self, id: ReadId, why: Cancel, env: &mut Env) {
        if let Some(read) = self.reads.get_mut(&id).filter(|it| it.cancelled.is_none_or(|known| why < known))
        {
            read.cancelled = Some(why);
            env.trace(format_args!("    {id:?} is cancelled: {why:?}"));
            self.handle(Event::Cancelled { read: id, why }, env);
        }
    }

    fn answer(&mut self, id: ReadId, outcomes: &Outcomes, env: &mut Env) {
        let (Some(mut read), Some(policy)) = (self.reads.remove(&id), self.policy) else {
            return env.checks.require(Promise::AnsweredOnce, false, || format!("{id:?} is answered again"));
        };
        let (held, longest) =
            (env.now - read.arrived, policy.patience(self.client.library) + self.link.slack());
        env.checks.require(Promise::AnsweredInTime, held <= longest, || format!("{id:?} took {held:?}"));
        let is_refused = outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Overflow);
        let was_cancelled = read.cancelled.is_some() || read.rereads >= MAX_REREADS;
        let connection = self.connections.get_mut(&read.origin.connection);
        let follows_a_nil = connection.is_some_and(|it| std::mem::replace(&mut it.has_had_a_nil, true));
        let excuses = Excuses { was_cancelled, has_stalled_others: read.has_stalled_others, follows_a_nil };
        env.checks.note_wait(held);
        for (key, value) in read.keys.iter().zip(&mut read.values) {
            let outcome = outcomes.iter().find(|it| it.0 == key.subject()).map(|it| it.1);
            let is_fresh = value.is_some_and(|value| read.looked < value.due);
            let is_complete = read.cancelled.is_some() || is_fresh == outcome.is_none();
            env.checks.require(Promise::AnsweredOnce, is_complete, || format!("{key:?} has {outcome:?}"));
            if let Some(nil) = outcome.filter(|outcome| outcome.is_nil() && !is_refused) {
                env.checks.note_nil(self.id, *key, nil, excuses, env.now);
                *value = None;
            }
        }
        let answer = if is_refused { Answer::Error } else { Answer::Values(read.values) };
        self.reply(read.origin.connection, read.origin.seq, answer, env);
    }

    fn reply(&mut self, id: u64, call: u64, answer: Answer, env: &mut Env) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        for (call, answer) in connection.fill(call, answer, env.now) {
            env.send(env.now + self.client.lag, env::Message::App(app::Message::Answered(call, answer)));
        }
        let (stalling, in_the_way) = connection.blockers();
        for (read, since) in stalling {
            self.reads.entry(read).and_modify(|read| read.has_stalled_others = true);
            env.trace(format_args!("    {read:?} keeps a reply waiting"));
            self.handle(Event::Stalled { read, since: env.instant(since) }, env);
        }
        in_the_way.into_iter().for_each(|read| self.cancel(read, Cancel::InTheWay, env));
    }

    fn handle(&mut self, event: Event, env: &mut Env) {
        if let Event::Observed { subject, record: Seen::Taken(record), .. } = event {
            env.checks.note_followed(self.id, Key::of(subject), record);
        }
        if matches!(event, Event::Missed { .. } | Event::Reread { .. } | Event::Wrote { .. }) {
            self.activity = self.activity.max(Some(Activity::Missed));
        }
        let mut actions = Vec::new();
        self.coordinator.handle(event, env.instant(env.now), &mut actions);
        actions.into_iter().for_each(|action| self.act(action, env));
        let (permits, most) = (self.coordinator.load()[2], self.policy.and_then(|it| it.caps.max_fills));
        let is_within_cap = most.is_none_or(|most| permits <= most);
        env.checks.require(Promise::PermitsBalance, is_within_cap, || format!("{permits} are out"));
        let next = self.coordinator.next_timeout().map(|next| env.time(next));
        if let Some(next) = next.filter(|next| self.timer.is_none_or(|set| *next < set)) {
            self.timer = Some(next);
            // Tokio's timers fall on whole milliseconds.
            let fires = MS * next.as_nanos().div_ceil(MS.as_nanos()) as u32;
            env.send(fires, env::Message::Sidecar(self.id, Message::Timer));
        }
    }

    fn act(&mut self, action: Action, env: &mut Env) {
        env.trace(format_args!("    {action:?}"));
        if matches!(action, Action::Report(Report::Held { .. } | Report::HoldsCut { .. })) {
            self.activity = Some(Activity::Held);
        }
        let swap = |subject, replacing, record, may_be_absent| Command::Swap {
            key: Key::of(subject),
            replacing,
            record,
            may_be_absent,
            lifespan: Duration::ZERO,
        };
        let (subject, step, version) = match action {
            Action::Claim { subject, version, replacing, record } => {
                (subject, swap(subject, replacing, record, true), version)
            }
            Action::TakeOver { subject, version, replacing, record } => {
                (subject, swap(subject, Seen::Taken(replacing), record, false), version)
            }
            Action::Release { subject, record } => (subject, Command::Release(Key::of(subject), record), 0),
            Action::Poll { subject, version } => {
                return self.link.send(
                    Lane::Commands,
                    Purpose::Poll { version },
                    Command::Look(Key::of(subject)),
                    env,
                );
            }
            Action::Reread { read } => {
                let keys = self.reads[&read].keys.clone();
                return self.link.send(Lane::Commands, Purpose::Reread(read), Command::Get(keys), env);
            }
            Action::Answer { read, outcomes } => return self.answers.push_back((read, outcomes)),
            Action::Forget { subject } => {
                self.named.remove(&Key::of(subject));
                return;
            }
            Action::Report(Report::Held { subject, .. }) => {
                return env.checks.note_held(self.id, Key::of(subject), self.is_fenced());
            }
            Action::Report(report) => return env.checks.has_local_leases |= report == Report::KeptLocal,
            Action::Load { .. } => unreachable!("no rule has a loader"),
        };
        let key = Key::of(subject);
        env.checks
            .require(Promise::NothingIsLeft, self.named.contains(&key), || format!("{key:?} was forgotten"));
        let steps = self.steps.entry(key).or_default();
        steps.push_back((step, version));
        if steps.len() == 1 {
            self.take_step(key, env);
        }
    }

    fn take_step(&mut self, key: Key, env: &mut Env) {
        let steps = self.steps.entry(key).or_default();
        while let Some((release, _)) = steps.pop_front_if(|step| matches!(step.0, Command::Release(..))) {
            self.link.send(Lane::Leases, Purpose::Nothing, release, env);
        }
        let Some(&(Command::Swap { replacing, record, may_be_absent, .. }, version)) = steps.front() else {
            return drop(self.steps.remove(&key));
        };
        let ends = Duration::from_millis(record.started.0 + record.length_ms);
        let lifespan = if self.is_fenced() { FENCE_MEMORY } else { ends.saturating_sub(env.now).max(MS) };
        let swap = Command::Swap { key, replacing, record, may_be_absent, lifespan };
        let purpose = Purpose::Write { version, unless: (replacing == Seen::Absent).then_some(record) };
        if self.link.is_paused(CLAIM_TIMEOUT, env) {
            self.link.send(Lane::Leases, Purpose::Nothing, swap, env);
            let silence = Reply::Observed(key, Seen::Unknown, Presence::Absent);
            let message = Message::Replied(Purpose::Write { version, unless: None }, silence);
            env.send(env.now + CLAIM_TIMEOUT, env::Message::Sidecar(self.id, message));
        } else {
            self.link.send(Lane::Leases, purpose, swap, env);
        }
    }
}
