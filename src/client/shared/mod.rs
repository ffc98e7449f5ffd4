//! What all clients share: buffers, the memory gauge, what Redis has said about unknown commands, and the
//! writes of clients that have hung up. Of the rest of `client`, it may use only `replies`.

mod cursors;
pub mod departure;
pub mod memory;
pub mod unknown;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use bytes::BytesMut;
use futures_util::future::LocalBoxFuture;

use self::{cursors::Cursors, departure::Departures, memory::Memory, unknown::UnknownCommands};
use super::replies::Spares;
use crate::{
    cache::{Cache, Caller},
    resp::Request,
    stats::Throttle,
};

/// Answers for snowshed itself.
pub trait Console {
    /// The `# Snowshed` section of `INFO`.
    fn info(&self) -> String;
    /// The reply to a `SNOWSHED` command from a caller who may use it.
    fn command<'a>(self: Rc<Self>, caller: &'a Caller, request: &'a Request) -> LocalBoxFuture<'a, Vec<u8>>;
    /// The setting `max_memory`, which a reload may change.
    fn max_memory(&self) -> Option<u64>;
}

pub struct Shared {
    pub cache: Rc<Cache>,
    pub console: Rc<dyn Console>,
    pub redis_version: Rc<RefCell<String>>,
    /// Every client reads into this, so that an idle one has no buffer.
    pub inbox: RefCell<BytesMut>,
    pub memory: Memory,
    pub spares: Spares,
    pub unknown_commands: UnknownCommands,
    pub cursors: Cursors,
    pub held_reads: Cell<usize>,
    /// How many of the held reads the coordinator knows of. The others are deferred.
    pub started_reads: Cell<usize>,
    pub departures: Rc<Departures>,
    /// Whether Redis has refused an `EXEC` and perhaps stayed in the transaction. From then on, no transaction
    /// goes on a shared connection.
    pub is_exec_unreliable: Cell<bool>,
    pub cluster_warning: Throttle,
    pub eviction_warning: Throttle,
    pub disconnect_warning: Throttle,
}

impl Shared {
    pub fn new(cache: Rc<Cache>, console: Rc<dyn Console>) -> Self {
        Self {
            cache,
            console,
            redis_version: Rc::new(RefCell::new("7.0.0".into())),
            inbox: RefCell::default(),
            memory: Memory::new(),
            spares: Spares::default(),
            unknown_commands: UnknownCommands::default(),
            cursors: Cursors::default(),
            held_reads: Cell::new(0),
            started_reads: Cell::new(0),
            departures: Rc::default(),
            is_exec_unreliable: Cell::new(false),
            cluster_warning: Throttle::default(),
            eviction_warning: Throttle::default(),
            disconnect_warning: Throttle::default(),
        }
    }
}
