//! A cache-aside application, as it is and with two hand-written defences against stampedes.
//! All it knows of snowshed is a port number.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use crate::{
    connection::{Connection, Endpoint, READ_TIMEOUT},
    origin::Origin,
    support::report,
};

/// What the application caches for a post that does not exist.
pub const NOT_FOUND: &str = "__NULL__";
/// What a rule may answer with when the database is too busy to ask.
pub const PLACEHOLDER: &str = "try again shortly";

/// This is longer than any query may take, so a lock never lapses under its holder.
pub const LOCK_TTL: Duration = Duration::from_secs(3);
pub const LOCK_POLL: Duration = Duration::from_millis(50);
/// A reader may wait as long for a lock as it could for a sidecar's reply.
pub const LOCK_WAIT: Duration = READ_TIMEOUT;
const UNLOCK: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

pub fn key(id: usize) -> String {
    format!("post:{id}")
}

/// What one instance of the application does about a miss. Its workers each have a clone.
#[derive(Clone)]
pub enum OnMiss {
    /// Every reader that misses runs the query.
    Query,
    /// The instance runs one query for a key at a time, and its other readers share the result.
    Singleflight(Arc<Flights>),
    /// The reader that takes a lock in Redis runs the query, and the others poll.
    Lock,
}

/// An instance's queries that are under way, by the post's id.
pub type Flights = Mutex<HashMap<usize, Arc<OnceLock<Outcome>>>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Cached,
    Placeholder,
    /// The read was nil, so the origin was asked and a fill was sent at this moment.
    Filled(Instant),
    /// The read failed, so the worker asked the origin.
    CacheError,
    /// The read was nil and the origin gave no answer, so nothing was cached.
    OriginTimeout,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub endpoint: Endpoint,
    pub due: Instant,
    pub answered: Instant,
    pub outcome: Outcome,
}

impl Request {
    /// From when it was due, so that time spent waiting for a free worker counts.
    pub fn latency(&self) -> Duration {
        self.answered - self.due
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::CacheError | Outcome::OriginTimeout)
    }
}

pub fn latency_quantile(requests: &[Request], share: f64) -> String {
    report::time(report::quantile(requests.iter().map(Request::latency), share))
}

/// One thread of the application.
pub struct Worker<'a> {
    connection: Connection,
    origin: &'a Origin,
    ttl: String,
    on_miss: OnMiss,
}

impl<'a> Worker<'a> {
    pub fn new(endpoint: Endpoint, origin: &'a Origin, ttl: Duration, on_miss: OnMiss) -> Self {
        Self::with(Connection::open(endpoint), origin, ttl, on_miss)
    }

    pub fn with(connection: Connection, origin: &'a Origin, ttl: Duration, on_miss: OnMiss) -> Self {
        Self { connection, origin, ttl: ttl.as_secs().to_string(), on_miss }
    }

    pub fn serve(&mut self, id: usize, due: Instant) -> Request {
        sleep_until(due);
        let outcome = self.read(id).unwrap_or_else(|| match self.on_miss.clone() {
            OnMiss::Query => self.query_and_fill(id),
            OnMiss::Singleflight(flights) => self.join_flight(id, &flights),
            OnMiss::Lock => self.lock_or_poll(id).unwrap_or_else(|_| self.bypass_cache(id)),
        });
        Request { endpoint: self.connection.endpoint(), due, answered: Instant::now(), outcome }
    }

    /// Returns `None` for a miss.
    fn read(&mut self, id: usize) -> Option<Outcome> {
        match self.connection.call(&["GET", &key(id)]) {
            Ok(Some(value)) if value == PLACEHOLDER => Some(Outcome::Placeholder),
            Ok(value) => value.map(|_| Outcome::Cached),
            Err(_) => Some(self.bypass_cache(id)),
        }
    }

    fn bypass_cache(&self, id: usize) -> Outcome {
        let _ = self.origin.load(id);
        Outcome::CacheError
    }

    fn query_and_fill(&mut self, id: usize) -> Outcome {
        let Ok(row) = self.origin.load(id) else { return Outcome::OriginTimeout };
        let sent = Instant::now();
        // The page can be served whether or not the cache takes the fill.
        let _ =
            self.connection.call(&["SET", &key(id), row.as_deref().unwrap_or(NOT_FOUND), "EX", &self.ttl]);
        Outcome::Filled(sent)
    }

    /// Another reader may have filled the key between this reader's miss and its turn to query.
    fn read_again_or_query(&mut self, id: usize) -> Outcome {
        self.read(id).unwrap_or_else(|| self.query_and_fill(id))
    }

    /// As with Go's singleflight, the readers of a flight share its failure too.
    fn join_flight(&mut self, id: usize, flights: &Flights) -> Outcome {
        let flight = Arc::clone(flights.lock().unwrap().entry(id).or_default());
        *flight.get_or_init(|| {
            let outcome = self.read_again_or_query(id);
            flights.lock().unwrap().remove(&id);
            outcome
        })
    }

    /// The lock is released after a failed query too, so that the next poller takes over at once.
    fn lock_or_poll(&mut self, id: usize) -> io::Result<Outcome> {
        let (lock, token) = (format!("lock:{}", key(id)), rand::random::<u64>().to_string());
        let lock_ttl = LOCK_TTL.as_millis().to_string();
        let deadline = Instant::now() + LOCK_WAIT;
        while Instant::now() < deadline {
            if self.connection.call(&["SET", &lock, &token, "NX", "PX", &lock_ttl])?.is_some() {
                let outcome = self.read_again_or_query(id);
                // A lock that cannot be released lapses by itself.
                let _ = self.connection.call(&["EVAL", UNLOCK, "1", &lock, &token]);
                return Ok(outcome);
            }
            thread::sleep(LOCK_POLL);
            if let Some(outcome) = self.read(id) {
                return Ok(outcome);
            }
        }
        Ok(self.query_and_fill(id))
    }
}

pub fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}
