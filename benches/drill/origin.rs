//! The database as the application sees it: a pool of connections, with a record of every call.

use std::{
    collections::VecDeque,
    sync::{Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

/// A query was killed, or never got a connection.
pub struct Timeout;

/// Looks up a post by its id.
pub type Connection = Box<dyn FnMut(usize) -> Result<Option<String>, Timeout> + Send>;

pub struct Origin {
    pool: Mutex<Pool>,
    pool_timeout: Duration,
    calls: Mutex<Vec<Call>>,
}

struct Pool {
    idle: Vec<Connection>,
    /// First come, first served, as in most connection pools.
    queue: VecDeque<mpsc::SyncSender<Connection>>,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub asked: Instant,
    /// When it got a connection.
    pub started: Instant,
    pub ended: Instant,
}

impl Origin {
    pub fn new(connections: impl IntoIterator<Item = Connection>) -> Self {
        let pool = Pool { idle: connections.into_iter().collect(), queue: VecDeque::new() };
        Self { pool: Mutex::new(pool), pool_timeout: Duration::from_secs(60), calls: Mutex::default() }
    }

    pub fn with_pool_timeout(self, pool_timeout: Duration) -> Self {
        Self { pool_timeout, ..self }
    }

    /// A database in which every post exists and takes `query_time` to read.
    pub fn stand_in(connections: usize, query_time: Duration) -> Self {
        let query = move |id| {
            thread::sleep(query_time);
            Ok(Some(format!("the body of post {id}")))
        };
        Self::new((0..connections).map(|_| Box::new(query) as Connection))
    }

    pub fn load(&self, id: usize) -> Result<Option<String>, Timeout> {
        let asked = Instant::now();
        let mut connection = self.borrow()?;
        let started = Instant::now();
        let row = connection(id);
        let call = Call { asked, started, ended: Instant::now() };
        self.give_back(connection);
        self.calls.lock().unwrap().push(call);
        row
    }

    /// The calls that have ended since this was last asked.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }

    fn borrow(&self) -> Result<Connection, Timeout> {
        let mut pool = self.pool.lock().unwrap();
        if let Some(connection) = pool.idle.pop() {
            return Ok(connection);
        }
        // With no buffer, a connection cannot be left with a waiter that has just given up.
        let (sender, receiver) = mpsc::sync_channel(0);
        pool.queue.push_back(sender);
        drop(pool);
        receiver.recv_timeout(self.pool_timeout).map_err(|_| Timeout)
    }

    fn give_back(&self, mut connection: Connection) {
        let mut pool = self.pool.lock().unwrap();
        while let Some(waiter) = pool.queue.pop_front() {
            let Err(mpsc::SendError(unwanted)) = waiter.send(connection) else { return };
            connection = unwanted;
        }
        pool.idle.push(connection);
    }
}

/// How many calls are in flight after each moment at which that changes. Queued calls count.
pub fn load_over_time(calls: &[Call]) -> Vec<(Instant, usize)> {
    overlaps(calls.iter().map(|call| (call.asked, call.ended)))
}

pub fn peak_in_flight(calls: &[Call]) -> usize {
    peak(&load_over_time(calls))
}

/// Only the calls that hold a connection.
pub fn peak_running(calls: &[Call]) -> usize {
    peak(&overlaps(calls.iter().map(|call| (call.started, call.ended))))
}

fn peak(levels: &[(Instant, usize)]) -> usize {
    levels.iter().map(|&(_, level)| level).max().unwrap_or(0)
}

fn overlaps(spans: impl Iterator<Item = (Instant, Instant)>) -> Vec<(Instant, usize)> {
    let mut steps: Vec<(Instant, isize)> = spans.flat_map(|(from, to)| [(from, 1), (to, -1)]).collect();
    steps.sort();
    let mut level = 0;
    let levels = steps.into_iter().map(|(moment, step)| {
        level += step;
        (moment, level.max(0) as usize)
    });
    levels.collect()
}
