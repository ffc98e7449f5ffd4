//! A cache-aside application. All it knows of snowshed is a port number.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::{
    origin::Origin,
    support::{
        client::{Client, Reply},
        in_parallel, report,
        server::Server,
    },
};

/// What the application caches for a post that does not exist.
pub const NOT_FOUND: &str = "__NULL__";
/// What a rule may answer with when the database is too busy to ask.
pub const PLACEHOLDER: &str = "try again shortly";
/// The default of redis-py 8, as which the application introduces itself.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    Snowshed,
}

impl Route {
    pub const BOTH: [Self; 2] = [Self::Direct, Self::Snowshed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Snowshed => "snowshed",
        }
    }
}

/// An empty Redis, with sidecars in front of it unless the route is direct.
pub struct Cache {
    pub sidecars: Vec<Server>,
    pub redis: Server,
}

impl Cache {
    pub fn start(route: Route, sidecars: usize, settings: &str) -> Self {
        Self::start_with(route, sidecars, |redis| Server::snowshed(redis, settings))
    }

    /// `sidecar` is given Redis's port.
    pub fn start_with(route: Route, sidecars: usize, sidecar: impl Fn(u16) -> Server) -> Self {
        let redis = Server::redis();
        let sidecars = if route == Route::Direct { 0 } else { sidecars };
        Self { sidecars: (0..sidecars).map(|_| sidecar(redis.port())).collect(), redis }
    }

    pub fn client(&self) -> Client {
        self.sidecars.first().unwrap_or(&self.redis).client()
    }

    /// Connected, and spread evenly over the sidecars.
    pub fn workers<'a>(&self, count: usize, origin: &'a Origin, ttl: Duration) -> Vec<Worker<'a>> {
        let servers = self.sidecars.iter().cycle().chain(std::iter::repeat(&self.redis));
        let worker = |server: &Server| {
            let mut connection = connect(server.port()).expect("the cache takes a connection");
            // A connection's first command also pays for its admission.
            connection.call(&["PING"]);
            Worker {
                port: server.port(),
                connection: Some(connection),
                origin,
                ttl: ttl.as_secs().to_string(),
            }
        };
        servers.take(count).map(worker).collect()
    }

    /// Writes the posts in one go, as a deploy script would.
    pub fn prime(&self, ids: impl Iterator<Item = usize>, ttl: Duration) {
        let keys: Vec<String> = ids.map(key).collect();
        self.client().call_for_each("SET", &keys, &["the body of a post", "EX", &ttl.as_secs().to_string()]);
    }
}

pub fn key(id: usize) -> String {
    format!("post:{id}")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Cached,
    Placeholder,
    /// The read was nil, so the worker asked the origin and sent a fill at this moment.
    Filled(Instant),
    /// The read failed, so the worker asked the origin.
    CacheError,
    /// The read was nil and the origin gave no answer, so nothing was cached.
    OriginTimeout,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub port: u16,
    pub due: Instant,
    pub answered: Instant,
    pub outcome: Outcome,
}

impl Request {
    /// From when it was due, so that time spent waiting for a free worker counts.
    pub fn latency(&self) -> Duration {
        self.answered - self.due
    }
}

pub fn latency_quantile(requests: &[Request], share: f64) -> String {
    report::time(report::quantile(requests.iter().map(Request::latency), share))
}

/// One thread of the application, with its own connection.
pub struct Worker<'a> {
    port: u16,
    connection: Option<Client>,
    origin: &'a Origin,
    ttl: String,
}

impl Worker<'_> {
    pub fn serve(&mut self, id: usize, due: Instant) -> Request {
        sleep_until(due);
        let key = key(id);
        let outcome = match self.call(&["GET", &key]) {
            Ok(Some(value)) if value == PLACEHOLDER => Outcome::Placeholder,
            Ok(Some(_)) => Outcome::Cached,
            Ok(None) => {
                self.origin.load(id).map_or(Outcome::OriginTimeout, |row| self.fill(&key, row.as_deref()))
            }
            Err(_) => {
                let _ = self.origin.load(id);
                Outcome::CacheError
            }
        };
        Request { port: self.port, due, answered: Instant::now(), outcome }
    }

    fn fill(&mut self, key: &str, row: Option<&str>) -> Outcome {
        let (sent, ttl) = (Instant::now(), self.ttl.clone());
        // The page can be served whether or not the cache takes the fill.
        let _ = self.call(&["SET", key, row.unwrap_or(NOT_FOUND), "EX", &ttl]);
        Outcome::Filled(sent)
    }

    /// Reconnects after a broken connection, as client libraries do.
    fn call(&mut self, command: &[&str]) -> Reply {
        let mut connection = self.connection.take().map_or_else(|| connect(self.port), Ok)?;
        let reply = connection.try_call(command);
        if reply.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::Other) {
            self.connection = Some(connection);
        }
        reply
    }
}

fn connect(port: u16) -> io::Result<Client> {
    let mut client = Client::try_connect(port)?;
    client.set_read_timeout(READ_TIMEOUT)?;
    for (attribute, value) in [("LIB-NAME", "redis-py"), ("LIB-VER", "8.2.1")] {
        // Redis before 7.2 answers with an error, which redis-py ignores.
        let _ = client.try_call(&["CLIENT", "SETINFO", attribute, value]);
    }
    Ok(client)
}

/// Requests `ids` at a fixed rate from `start`, however slow the answers get.
pub fn traffic(workers: Vec<Worker>, ids: &[usize], per_second: usize, start: Instant) -> Vec<Request> {
    let due = |turn: usize| start + Duration::from_secs(turn as u64) / per_second as u32;
    share_out(workers, ids, due)
}

/// Requests `ids` as fast as they are answered.
pub fn flood(workers: Vec<Worker>, ids: &[usize]) -> Vec<Request> {
    share_out(workers, ids, |_| Instant::now())
}

fn share_out(workers: Vec<Worker>, ids: &[usize], due: impl Fn(usize) -> Instant + Sync) -> Vec<Request> {
    let next = AtomicUsize::new(0);
    let served = in_parallel(workers, |mut worker| {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        turns.map_while(|turn| Some(worker.serve(*ids.get(turn)?, due(turn)))).collect::<Vec<_>>()
    });
    served.concat()
}

/// Late enough for every worker's thread to be running by then.
pub fn shortly() -> Instant {
    Instant::now() + Duration::from_millis(500)
}

pub fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}
