//! One client's connection: its commands in, and its replies out, in order.
//!
//! `read` splits off commands, and `dispatch` gives each to `pipeline`, which sends it to Redis, or to the
//! part of `state` or `special` that serves it. All of them work on a `connection::Client`, which holds the
//! socket, the `replies` and what is `shared` among clients. They reach the optional features only
//! through `features`. Each may use only those named after it here: `read`, `lookahead`, `dispatch`, `state`,
//! `pipeline`, `special`, `connection`, `features`, `shared`, `replies`.

mod connection;
mod dispatch;
mod features;
mod lookahead;
mod open_port;
mod pipeline;
mod read;
mod replies;
mod shared;
mod socket;
mod special;
mod state;
mod task;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

pub use shared::Console;

use crate::{cache::Cache, config::Address, upstream::Stream};

const UPKEEP: Duration = Duration::from_secs(1);

pub struct Service {
    /// Redis's version as it was last seen, for the `HELLO`s that are answered while Redis is down.
    pub redis_version: Rc<RefCell<String>>,
    shared: Rc<shared::Shared>,
    clients: Rc<connection::Clients>,
    next_id: Cell<u64>,
}

pub struct Peer {
    /// The address at which the client reached this sidecar.
    pub reached: Rc<Address>,
    /// Whether the client is on another host, while protected mode is on.
    pub is_remote: bool,
}

impl Service {
    pub fn new(cache: Rc<Cache>, console: Rc<dyn Console>) -> Rc<Self> {
        shared::memory::keep_large_buffers();
        let shared = Rc::new(shared::Shared::new(cache, console));
        let redis_version = shared.redis_version.clone();
        let service = Rc::new(Self { redis_version, shared, clients: Rc::default(), next_id: Cell::new(1) });
        tokio::task::spawn_local(service.clone().keep_up());
        tokio::task::spawn_local(service.clone().announce_outages());
        service
    }

    /// Tells every client when a server has gone away, unless a rule hides outages from them.
    async fn announce_outages(self: Rc<Self>) {
        let upstream = &self.shared.cache.upstream;
        loop {
            upstream.server_lost.notified().await;
            if !features::are_outages_hidden(upstream) {
                self.clients.0.borrow().values().for_each(|client| client.note_outage());
            }
        }
    }

    async fn keep_up(self: Rc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP).await;
            shared::memory::release_free_pages();
            self.clients.keep_within_memory(&self.shared);
        }
    }

    /// Serves one client until it is done.
    pub fn serve(&self, stream: Stream, peer: Peer) -> impl Future<Output = ()> + use<> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        let dispatcher = dispatch::Dispatcher::new(peer.is_remote, |listener| {
            connection::Client::new(
                self.shared.clone(),
                self.clients.clone(),
                id,
                stream,
                peer.reached,
                listener,
            )
        });
        let (client, mut reader) = (dispatcher.client.clone(), read::Reader::new(dispatcher));
        open_port::serve(client, move |cx| reader.poll(cx))
    }

    /// Frees the place of a client that has hung up and still waits for Redis, and says whether there was
    /// one.
    pub fn make_room(&self) -> bool {
        self.shared.departures.drop_oldest()
    }

    /// Takes no more commands; each client is closed once it has its replies.
    pub fn wind_down(&self) {
        self.clients.0.borrow().values().for_each(|client| client.stop_reading());
    }
}
