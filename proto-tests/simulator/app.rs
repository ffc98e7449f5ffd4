//! A cache-aside application: one instance beside each sidecar, with its client library's connections.

use std::{collections::VecDeque, time::Duration};

use snowshed::protect::coordinator::Library;

use crate::{
    checks::Promise,
    database::Database,
    env::{self, Env, Key, Keys, LOOPBACK},
    redis::{Command, Value, Values},
    sidecar,
    world::Setup,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Connections {
    /// This many requests run at once, each on its worker's own connection.
    Workers(usize),
    /// It lends the connection that came back last. A blocking client in an event loop is a pool of one.
    BlockingPool(usize),
    RaisingPool(usize),
    Shared,
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub connections: Connections,
    pub library: Library,
    pub timeout: Duration,
    /// How often it reads a key again after a nil, before it asks the database.
    pub rereads: u32,
    pub fills_with_nx: bool,
    /// How long a reply takes to be acted on.
    pub lag: Duration,
}

#[derive(Debug)]
pub enum Message {
    Answered(u64, Answer),
    TimedOut(u64),
    /// A request's query has ended, with a row unless it was killed.
    Loaded(usize, Option<u32>),
}

#[derive(Debug)]
pub enum Answer {
    Values(Values),
    Done,
    Error,
}

#[derive(Clone, Debug)]
pub struct Visit {
    pub keys: Keys,
    /// What its queries take, as a multiple of the usual.
    pub cost: f64,
    /// Its caller cancels a command that takes this long.
    pub gives_up: Option<Duration>,
    pub tally: usize,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub times: Vec<Duration>,
    pub queries: usize,
    pub failed: usize,
    /// Reads of a row that had been invalidated before they began.
    pub old: usize,
}

impl Tally {
    pub fn quantile(&self, share: f64) -> Duration {
        let mut times = self.times.clone();
        *times.select_nth_unstable((self.times.len() as f64 * share) as usize).1
    }

    pub fn p99(&self) -> Duration {
        self.quantile(0.99)
    }
}

impl std::fmt::Debug for Tally {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { times, queries, failed, old } = self;
        let (reads, p50, p99) = (times.len(), self.quantile(0.5), self.p99());
        write!(
            out,
            "{reads} reads, {queries} queries, {failed} failed, {old} old, p50 {p50:.1?}, p99 {p99:.1?}"
        )
    }
}

struct Request {
    instance: usize,
    began: Duration,
    /// `None` for an edit or a flush.
    visit: Option<Visit>,
    /// The oldest row of each key that is not out of date, or for an edit the new one.
    rows: Vec<u32>,
    command: Command,
    connection: Option<u64>,
    rereads: u32,
    to_load: Vec<Key>,
}

#[derive(Default)]
struct Instance {
    idle: VecDeque<u64>,
    lent: usize,
    queue: VecDeque<usize>,
}

pub struct App {
    pub database: Database,
    pub tallies: Vec<Tally>,
    pub unfinished: usize,
    pub client: Client,
    ttl: Duration,
    is_fenced: bool,
    instances: foldhash::HashMap<usize, Instance>,
    requests: Vec<Option<Request>>,
    calls: foldhash::HashMap<u64, usize>,
    last_id: u64,
    invalidated: foldhash::HashMap<Key, u32>,
}

impl App {
    pub fn new(setup: &Setup) -> Self {
        let database = Database::new(setup.query_times, setup.capacity);
        let (client, ttl, is_fenced) = (setup.client, setup.ttl, setup.policy.is_some_and(|it| it.fence));
        let (tallies, unfinished, instances, requests, calls, last_id, invalidated) = Default::default();
        Self {
            database,
            tallies,
            unfinished,
            client,
            ttl,
            is_fenced,
            instances,
            requests,
            calls,
            last_id,
            invalidated,
        }
    }

    pub fn visit(&mut self, instance: usize, visit: Visit, env: &mut Env) {
        let rows = visit.keys.iter().map(|key| self.invalidated.get(key).copied().unwrap_or(0)).collect();
        self.begin(instance, Command::Get(visit.keys.clone()), Some(visit), rows, env);
    }

    pub fn edit(&mut self, instance: usize, key: Key, env: &mut Env) {
        let row = self.database.edit(key);
        self.begin(instance, Command::Delete(key), None, vec![row], env);
    }

    pub fn flush(&mut self, instance: usize, env: &mut Env) {
        self.begin(instance, Command::Flush, None, Vec::new(), env);
    }

    /// Its requests are lost with it.
    pub fn crash(&mut self, instance: usize) {
        for request in &mut self.requests {
            self.unfinished -= usize::from(request.take_if(|request| request.instance == instance).is_some());
        }
    }

    fn begin(
        &mut self,
        instance: usize,
        command: Command,
        visit: Option<Visit>,
        rows: Vec<u32>,
        env: &mut Env,
    ) {
        let (began, rereads, to_load) = (env.now, self.client.rereads, Vec::new());
        self.requests.push(Some(Request {
            instance,
            began,
            visit,
            rows,
            command,
            connection: None,
            rereads,
            to_load,
        }));
        self.unfinished += 1;
        self.call(self.requests.len() - 1, env);
    }

    /// Sends the request's command, once it has a connection.
    fn call(&mut self, id: usize, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        let instance = self.instances.entry(request.instance).or_default();
        self.last_id += 1;
        let call = self.last_id;
        let connection = match (request.connection, self.client.connections) {
            (Some(connection), _) => connection,
            (_, Connections::Shared) => 0,
            (_, Connections::RaisingPool(size)) if instance.lent >= size => return self.end(id, true, env),
            (_, Connections::Workers(size) | Connections::BlockingPool(size)) if instance.lent >= size => {
                return instance.queue.push_back(id);
            }
            (_, connections) => {
                // Workers take turns, so each of them is used before any is used again.
                let is_unused = matches!(connections, Connections::Workers(size) if instance.lent + instance.idle.len() < size);
                instance.lent += 1;
                *request.connection.insert(instance.idle.pop_back_if(|_| !is_unused).unwrap_or(call))
            }
        };
        self.calls.insert(call, id);
        let message = sidecar::Message::Call { connection, call, command: request.command.clone() };
        env.send(env.now + LOOPBACK, env::Message::Sidecar(request.instance, message));
        let gives_up = request.visit.as_ref().and_then(|visit| visit.gives_up);
        if matches!(request.command, Command::Get(_)) {
            let timeout = gives_up.unwrap_or(self.client.timeout).min(self.client.timeout);
            env.send(env.now + timeout, env::Message::App(Message::TimedOut(call)));
        }
    }

    fn give_back(&mut self, id: usize, is_broken: bool, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        let Some(connection) = request.connection.take() else { return };
        let instance = self.instances.entry(request.instance).or_default();
        instance.lent -= 1;
        if is_broken {
            let message = sidecar::Message::HangUp { connection };
            env.send(env.now + LOOPBACK, env::Message::Sidecar(request.instance, message));
        } else if matches!(self.client.connections, Connections::Workers(_)) {
            instance.idle.push_front(connection);
        } else {
            instance.idle.push_back(connection);
        }
        if let Some(next) = instance.queue.pop_front() {
            self.call(next, env);
        }
    }

    pub fn receive(&mut self, message: Message, env: &mut Env) {
        match message {
            Message::TimedOut(call) => {
                let Some(id) = self.calls.remove(&call) else { return };
                self.give_back(id, true, env);
                self.end(id, true, env);
            }
            Message::Answered(call, answer) => {
                let Some(id) = self.calls.remove(&call) else { return };
                if !matches!(self.client.connections, Connections::Workers(_)) {
                    self.give_back(id, false, env);
                }
                match answer {
                    Answer::Values(values) => self.take_values(id, &values, env),
                    Answer::Done => self.load_next(id, env),
                    Answer::Error => self.end(id, true, env),
                }
            }
            Message::Loaded(id, None) => self.end(id, true, env),
            Message::Loaded(id, Some(row)) => {
                let Some(request) = &mut self.requests[id] else { return };
                let Some(key) = request.to_load.pop().filter(|key| key.has_row) else {
                    return self.load_next(id, env);
                };
                let value = Value { row, due: env.now + self.ttl * 3 / 4, expires: env.now + self.ttl };
                request.command = Command::Set { key, value, is_nx: self.client.fills_with_nx, fence: None };
                self.call(id, env);
            }
        }
    }

    fn take_values(&mut self, id: usize, values: &Values, env: &mut Env) {
        let Some(Request { visit: Some(visit), rows, rereads, to_load, .. }) = &mut self.requests[id] else {
            return;
        };
        if *rereads > 0 && values.iter().any(Option::is_none) {
            *rereads -= 1;
            return self.call(id, env);
        }
        for ((key, value), least) in visit.keys.iter().zip(values).zip(rows) {
            let is_old = value.is_some_and(|value| value.row < *least);
            self.tallies[visit.tally].old += usize::from(is_old);
            let is_kept =
                !is_old || !self.is_fenced || env.checks.has_local_leases || env.checks.has_repeated_nils;
            env.checks.require(Promise::NoOldRowUnderAFence, is_kept, || format!("{key:?} has {value:?}"));
            to_load.extend(value.is_none().then_some(*key));
        }
        self.load_next(id, env);
    }

    fn load_next(&mut self, id: usize, env: &mut Env) {
        let Some(request) = &self.requests[id] else { return };
        if let Command::Delete(key) = request.command {
            let least = self.invalidated.entry(key).or_default();
            *least = request.rows[0].max(*least);
        }
        let Some((key, visit)) = request.to_load.last().zip(request.visit.as_ref()) else {
            return self.end(id, false, env);
        };
        self.tallies[visit.tally].queries += 1;
        self.database.begin(id, *key, visit.cost, env);
    }

    fn end(&mut self, id: usize, has_failed: bool, env: &mut Env) {
        self.give_back(id, false, env);
        let Some(request) = self.requests[id].take() else { return };
        self.unfinished -= 1;
        if let Some(visit) = request.visit {
            self.tallies[visit.tally].times.push(env.now - request.began);
            self.tallies[visit.tally].failed += usize::from(has_failed);
        }
    }
}
