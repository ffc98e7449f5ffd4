//! Everything that the models say to each other. They meet only here, so none imports another's peer.

use std::time::Duration;

use snowshed::protect::{
    coordinator::{BudgetCall, BudgetReply, Effect, ReadId, Record, Scope, Seen},
    fence::Check,
};

use crate::keys::{Key, Keys, Value, Values};

#[derive(Debug)]
pub enum Message {
    Act(Act),
    App(ToApp),
    Sidecar(usize, ToSidecar),
    Redis(Packet),
    /// This sidecar may exchange lessons.
    Share(usize),
    Database(ToDatabase),
}

/// What happens to a site. The number is the instance that it happens at.
#[derive(Clone, Debug)]
pub enum Act {
    Visit(usize, Visit),
    /// The row changes, and its key is deleted.
    Edit(usize, Key),
    /// The row changes, and its key is overwritten.
    WriteThrough(usize, Key),
    /// The rows change and are purged by tag, which deletes only the keys that Redis has at that moment.
    Purge(usize, Keys),
    Flush(usize),
    /// The instance and its sidecar are replaced by new ones.
    Crash(usize),
    /// Queries take this many times as long as before.
    SlowDown(f64),
}

/// A request that reads some keys.
#[derive(Clone, Debug)]
pub struct Visit {
    pub keys: Keys,
    /// Whether it sends one command for each key, instead of one `MGET`.
    pub is_pipelined: bool,
    pub on_miss: OnMiss,
    /// What its query takes, as a multiple of the usual.
    pub cost: f64,
    /// Its caller cancels it after this long, whether it is waiting for Redis or for the database.
    pub gives_up: Option<Duration>,
    /// The index of the tally that it counts in.
    pub tally: usize,
}

impl Visit {
    pub fn new(keys: Keys, cost: f64, tally: usize) -> Self {
        Self { keys, is_pipelined: false, on_miss: OnMiss::Fill, cost, gives_up: None, tally }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnMiss {
    /// It loads all its missing rows with one query, and caches them.
    Fill,
    /// It queues a job, in which a worker at this instance reads the keys again and fills them.
    Delegate { worker: usize, after: Duration },
    /// The nil is its answer, as for a poller.
    Nothing,
}

#[derive(Debug)]
pub enum ToApp {
    /// A call has all its replies: the values that it read, or `None` after an error.
    Answered(u64, Option<Values>),
    TimedOut(u64),
    /// These three name a request.
    Loaded(usize),
    Killed(usize),
    Cancelled(usize),
    /// A worker at this instance takes up a job.
    Job(usize, Visit),
}

#[derive(Debug)]
pub enum ToSidecar {
    /// A call is a pipeline of commands, which the client awaits together.
    Call {
        connection: u64,
        call: u64,
        commands: Vec<Command>,
    },
    HangUp {
        connection: u64,
    },
    Replied(Purpose, Reply),
    Timer,
}

#[derive(Debug)]
pub enum ToDatabase {
    Progress,
    Kill(Query),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    /// On the database's clock of work done, which runs slower when it is crowded.
    pub ends: Duration,
    pub request: usize,
}

/// A command on its way to Redis.
#[derive(Debug)]
pub struct Packet {
    pub sidecar: usize,
    pub purpose: Purpose,
    pub command: Command,
    /// When its reply reaches the sidecar.
    pub returns: Duration,
}

/// Why a sidecar sent a command. It comes back with the reply.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Client {
        connection: u64,
        seq: u64,
        sent: Duration,
    },
    Reread(ReadId),
    /// The read has its outcomes, and is answered once the marks of its keys are known.
    Marks(ReadId),
    /// A write of a lease's record. `SET NX` does not say whose the lease is, so it may take a second look.
    Write {
        version: u64,
        unless: Option<Record>,
    },
    Poll {
        version: u64,
    },
    Nothing,
}

#[derive(Clone, Debug)]
pub enum Command {
    Get(Keys),
    Set {
        key: Key,
        row: u32,
        ttl: Duration,
        is_nx: bool,
        fence: Option<Check>,
    },
    /// The second half of a hash's fill. The model has already applied the TTL with the first.
    Expire,
    Delete(Key),
    Flush,
    Swap {
        key: Key,
        replacing: Seen,
        record: Record,
        may_be_absent: bool,
        lifespan: Duration,
    },
    Release(Key, Record),
    Look(Key),
    /// Reads the fence's marks.
    Marks(Keys),
    Budget(Scope, BudgetCall),
}

#[derive(Debug)]
pub enum Reply {
    Values(Values),
    Wrote(Key, Effect),
    Observed(Key, Seen, Option<Value>),
    Marks(Vec<(Key, u64)>),
    Budget(Scope, BudgetReply),
    Flushed,
    Done,
}
