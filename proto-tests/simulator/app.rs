//! A cache-aside application, with one instance beside each sidecar.

use std::time::Duration;

use smallvec::SmallVec;

use crate::{
    checks::Promise,
    database::Database,
    env::Env,
    keys::{Key, Keys, Values},
    message::{Command, Message, OnMiss, ToApp, ToSidecar, Visit},
    pool::{Loan, Pool},
    setup::{Connections, LOOPBACK, Setup, Storage},
    tally::{Duplicates, Tally},
};

/// Keys, each with a version of its row.
type Rows = SmallVec<[(Key, u32); 1]>;

/// What the application has been told is done, and so may expect of any later read of a key.
#[derive(Clone, Copy, Default)]
struct Acknowledged {
    row: u32,
    /// When the latest delete was sent.
    deleted: Duration,
}

enum Stage {
    /// With what was acknowledged of each key when the request began, and how many rereads are left.
    Reading(SmallVec<[Acknowledged; 1]>, u32),
    /// These two have the number of the request's query.
    Loading(usize, Rows),
    Filling(usize, Rows),
    /// The rows have changed, and Redis is being told.
    Changing(Rows),
}

struct Request {
    instance: usize,
    began: Duration,
    /// `None` for a change.
    visit: Option<Visit>,
    stage: Stage,
    commands: Vec<Command>,
    connection: Option<u64>,
    /// Its latest call, and when that was sent.
    call: (u64, Duration),
}

pub struct App {
    pub setup: Setup,
    pub database: Database,
    pub tallies: Vec<Tally>,
    pub unfinished: usize,
    pools: foldhash::HashMap<usize, Pool>,
    requests: Vec<Option<Box<Request>>>,
    /// The request that awaits each call.
    calls: Vec<Option<usize>>,
    rows: foldhash::HashMap<Key, u32>,
    acknowledged: foldhash::HashMap<Key, Acknowledged>,
    duplicates: Duplicates,
    crashed: Vec<usize>,
}

impl App {
    pub fn new(setup: Setup) -> Self {
        let database = Database::new(setup.capacity);
        let (tallies, unfinished, pools, requests, calls, rows, acknowledged, duplicates, crashed) =
            Default::default();
        Self {
            setup,
            database,
            tallies,
            unfinished,
            pools,
            requests,
            calls,
            rows,
            acknowledged,
            duplicates,
            crashed,
        }
    }

    pub fn visit(&mut self, instance: usize, visit: Visit, env: &mut Env) {
        let known = visit.keys.iter().map(|key| self.acknowledged.get(key).copied().unwrap_or_default());
        let rereads = if visit.on_miss == OnMiss::Fill { self.setup.client_of(instance).rereads } else { 0 };
        let stage = Stage::Reading(known.collect(), rereads);
        let commands = match visit.is_pipelined {
            true => visit.keys.iter().map(|key| Command::Get([*key].into())).collect(),
            false => vec![Command::Get(visit.keys.clone())],
        };
        if let Some(after) = visit.gives_up {
            env.send(env.now + after, Message::App(ToApp::Cancelled(self.requests.len())));
        }
        self.begin(instance, Some(visit), stage, commands, env);
    }

    pub fn edit(&mut self, instance: usize, key: Key, env: &mut Env) {
        self.purge(instance, &[key], [key].into(), env);
    }

    pub fn write_through(&mut self, instance: usize, key: Key, env: &mut Env) {
        let rows = self.change(&[key]);
        let commands = self.writes(&rows, false);
        self.begin(instance, None, Stage::Changing(rows), commands, env);
    }

    /// Changes the rows of `keys`, and deletes the keys in `cached`.
    pub fn purge(&mut self, instance: usize, keys: &[Key], cached: Keys, env: &mut Env) {
        let stage = Stage::Changing(self.change(keys));
        self.begin(instance, None, stage, cached.into_iter().map(Command::Delete).collect(), env);
    }

    pub fn flush(&mut self, instance: usize, env: &mut Env) {
        self.begin(instance, None, Stage::Changing(Rows::new()), vec![Command::Flush], env);
    }

    /// The instance's requests are lost with it.
    pub fn crash(&mut self, instance: usize) {
        self.crashed.push(instance);
        for request in &mut self.requests {
            self.unfinished -= usize::from(request.take_if(|request| request.instance == instance).is_some());
        }
    }

    pub fn receive(&mut self, message: ToApp, env: &mut Env) {
        match message {
            ToApp::Answered(call, answer) => {
                let Some(id) = self.calls[call as usize].take() else { return };
                let Some(request) = &self.requests[id] else { return };
                if !matches!(self.setup.client_of(request.instance).connections, Connections::Workers(_)) {
                    self.give_back(id, false, env);
                }
                match answer {
                    Some(values) => self.take_answer(id, &values, env),
                    None => self.end(id, true, env),
                }
            }
            ToApp::TimedOut(call) => {
                let Some(id) = self.calls[call as usize].take() else { return };
                self.give_back(id, true, env);
                self.end(id, true, env);
            }
            ToApp::Cancelled(id) => {
                let Some(request) = &self.requests[id] else { return };
                let is_awaiting =
                    self.calls.get_mut(request.call.0 as usize).and_then(Option::take).is_some();
                self.give_back(id, is_awaiting, env);
                self.end(id, false, env);
            }
            ToApp::Loaded(id) => self.fill(id, env),
            ToApp::Killed(id) => self.end(id, true, env),
            ToApp::Job(instance, visit) => {
                self.unfinished -= 1;
                if !self.crashed.contains(&instance) {
                    self.visit(instance, visit, env);
                }
            }
        }
    }

    fn change(&mut self, keys: &[Key]) -> Rows {
        keys.iter()
            .map(|key| (*key, *self.rows.entry(*key).and_modify(|row| *row += 1).or_insert(1)))
            .collect()
    }

    fn writes(&self, rows: &Rows, is_nx: bool) -> Vec<Command> {
        let (ttl, is_hash) = (self.setup.ttl, self.setup.storage == Storage::Hash);
        let write = |&(key, row): &(Key, u32)| {
            [Command::Set { key, row, ttl, is_nx, fence: None }]
                .into_iter()
                .chain(is_hash.then_some(Command::Expire))
        };
        rows.iter().flat_map(write).collect()
    }

    fn begin(
        &mut self,
        instance: usize,
        visit: Option<Visit>,
        stage: Stage,
        commands: Vec<Command>,
        env: &mut Env,
    ) {
        let (began, call) = (env.now, (u64::MAX, env.now));
        self.requests.push(Some(Box::new(Request {
            instance,
            began,
            visit,
            stage,
            commands,
            connection: None,
            call,
        })));
        self.unfinished += 1;
        self.call(self.requests.len() - 1, env);
    }

    /// Sends the request's commands, once it has a connection.
    fn call(&mut self, id: usize, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        if request.commands.is_empty() {
            return self.take_answer(id, &Values::new(), env);
        }
        let (client, pool) =
            (self.setup.client_of(request.instance), self.pools.entry(request.instance).or_default());
        let connection =
            match request.connection.map_or_else(|| pool.lend(client.connections), Loan::Connection) {
                Loan::Connection(connection) => connection,
                Loan::MustWait => return pool.queue.push_back(id),
                Loan::Refused => return self.end(id, true, env),
            };
        let call = self.calls.len() as u64;
        self.calls.push(Some(id));
        request.connection = (client.connections != Connections::Shared).then_some(connection);
        request.call = (call, env.now);
        let message = ToSidecar::Call { connection, call, commands: request.commands.clone() };
        env.send(env.now + LOOPBACK, Message::Sidecar(request.instance, message));
        if matches!(request.stage, Stage::Reading(..)) {
            env.send(env.now + client.timeout, Message::App(ToApp::TimedOut(call)));
        }
    }

    /// Returns the request's connection to its pool, or closes it if a reply is still to come on it.
    fn give_back(&mut self, id: usize, must_close: bool, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        let Some(connection) = request.connection.take() else { return };
        let pool = self.pools.entry(request.instance).or_default();
        pool.take_back((!must_close).then_some(connection));
        if must_close {
            env.send(
                env.now + LOOPBACK,
                Message::Sidecar(request.instance, ToSidecar::HangUp { connection }),
            );
        }
        if let Some(next) =
            std::iter::from_fn(|| pool.queue.pop_front()).find(|id| self.requests[*id].is_some())
        {
            self.call(next, env);
        }
    }

    fn take_answer(&mut self, id: usize, values: &Values, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        match &mut request.stage {
            Stage::Reading(_, rereads) if *rereads > 0 && values.iter().any(Option::is_none) => {
                *rereads -= 1;
                return self.call(id, env);
            }
            Stage::Reading(..) => return self.take_values(id, values, env),
            Stage::Loading(query, rows) | Stage::Filling(query, rows) => {
                rows.iter()
                    .for_each(|row| self.duplicates.note_cached(*query, *row, env.now, &mut self.tallies));
            }
            Stage::Changing(rows) => {
                for (key, row) in rows {
                    let known = self.acknowledged.entry(*key).or_default();
                    known.row = known.row.max(*row);
                    if request
                        .commands
                        .iter()
                        .any(|it| matches!(it, Command::Delete(deleted) if deleted == key))
                    {
                        known.deleted = known.deleted.max(request.call.1);
                    }
                }
            }
        }
        self.end(id, false, env);
    }

    fn take_values(&mut self, id: usize, values: &Values, env: &mut Env) {
        let Some(request) = &mut self.requests[id] else { return };
        let (Some(visit), Stage::Reading(known, _)) = (&request.visit, &request.stage) else { return };
        let (mut missing, mut has_old_row) = (Rows::new(), false);
        for ((key, value), known) in visit.keys.iter().zip(values).zip(known) {
            let Some(value) = value else {
                let row = (*key, self.rows.get(key).copied().unwrap_or(0));
                missing.extend((!missing.contains(&row)).then_some(row));
                continue;
            };
            let is_newer = value.stored >= known.deleted;
            env.checks
                .require(Promise::NoValueFromBeforeADelete, is_newer, || format!("{key:?} has {value:?}"));
            has_old_row |= value.row < known.row;
            let is_allowed = value.row >= known.row || !self.setup.is_fenced();
            env.checks.require(Promise::NoOldRowUnderAFence, is_allowed, || format!("{key:?} has {value:?}"));
        }
        self.tallies[visit.tally].old += usize::from(has_old_row);
        match visit.on_miss {
            OnMiss::Fill if !missing.is_empty() => {
                let times = missing.iter().map(|(key, _)| self.setup.query_times[usize::from(key.shape) % 3]);
                self.database.begin(id, times.max().unwrap_or_default().mul_f64(visit.cost), env);
                self.tallies[visit.tally].queries += 1;
                let deadline = request.call.1 + self.setup.client_of(request.instance).timeout;
                request.stage =
                    Stage::Loading(self.duplicates.note_query(&missing, deadline, visit.tally), missing);
                return;
            }
            OnMiss::Delegate { worker, after } if !missing.is_empty() => {
                let job = Visit { on_miss: OnMiss::Fill, gives_up: None, ..visit.clone() };
                self.unfinished += 1;
                env.send(env.now + after, Message::App(ToApp::Job(worker, job)));
            }
            _ => {}
        }
        self.end(id, false, env);
    }

    /// Caches what the request's query found.
    fn fill(&mut self, id: usize, env: &mut Env) {
        let Some(mut request) = self.requests[id].take() else { return };
        if let Stage::Loading(query, mut rows) = request.stage {
            rows.retain(|(key, _)| key.has_row);
            request.commands = self.writes(&rows, self.setup.client_of(request.instance).fills_with_nx);
            request.stage = Stage::Filling(query, rows);
        }
        self.requests[id] = Some(request);
        self.call(id, env);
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
