//! One client's connection: its commands in, and its replies out, in order.

mod barrier;
mod cluster;
mod departure;
mod dispatch;
mod fast_path;
mod finish;
mod login;
mod notices;
mod order;
mod outlet;
mod pump;
mod receive;
mod replies;
mod state;
mod subscriber;
mod transaction;
mod unknown;
mod wait;

use std::{
    cell::{Cell, OnceCell, RefCell},
    future::poll_fn,
    rc::{Rc, Weak},
    task::{Poll, Waker},
};

use bytes::BytesMut;
use futures_util::future::LocalBoxFuture;

use crate::{
    cache::{Cache, Caller, TxState},
    command::Learned,
    config::Address,
    resp::Request,
    stats::Throttle,
    upstream::{Identity, Lane, Link, Listener, Session, Stream, Upstream},
};

/// Answers for snowshed itself.
pub trait Console {
    /// The `# Snowshed` section of `INFO`.
    fn info(&self) -> String;
    /// The reply to a `SNOWSHED` command from a caller who may use it.
    fn command<'a>(self: Rc<Self>, caller: &'a Caller, request: &'a Request) -> LocalBoxFuture<'a, Vec<u8>>;
}

/// What all clients share.
pub struct Service {
    pub cache: Rc<Cache>,
    /// As last seen, for the `HELLO`s that are answered while Redis is down.
    pub redis_version: RefCell<String>,
    console: Rc<dyn Console>,
    clients: RefCell<foldhash::HashMap<u64, Weak<Client>>>,
    next_id: Cell<u64>,
    /// Every client reads into this, so that an idle one has no buffer.
    inbox: RefCell<BytesMut>,
    spares: replies::Spares,
    learned: RefCell<foldhash::HashMap<Vec<u8>, Learned>>,
    held_reads: Cell<usize>,
    departures: Rc<departure::Departures>,
    cluster_warning: Throttle,
}

pub struct Peer {
    /// Where it reached this sidecar.
    pub reached: Rc<Address>,
    /// On another host, while protected mode is on.
    pub is_remote: bool,
}

impl Service {
    pub fn new(cache: Rc<Cache>, console: Rc<dyn Console>) -> Rc<Self> {
        Rc::new(Self {
            cache,
            redis_version: RefCell::new("7.0.0".into()),
            console,
            clients: RefCell::default(),
            next_id: Cell::new(1),
            inbox: RefCell::default(),
            spares: Default::default(),
            learned: RefCell::default(),
            held_reads: Cell::new(0),
            departures: Rc::default(),
            cluster_warning: Throttle::default(),
        })
    }

    /// Serves one client until it is done.
    pub fn serve(self: &Rc<Self>, stream: Stream, peer: Peer) -> impl Future<Output = ()> + use<> {
        let mut pump = pump::Pump::new(Client::new(self, stream, peer));
        poll_fn(move |cx| pump.poll(cx))
    }

    /// Frees the place of a client that has hung up and still waits for Redis. False if there is none.
    pub fn make_room(&self) -> bool {
        self.departures.drop_oldest()
    }

    /// Takes no more commands; each client is closed once it has its replies.
    pub fn wind_down(&self) {
        let clients: Vec<_> = self.clients.borrow().values().filter_map(Weak::upgrade).collect();
        clients.iter().for_each(|client| client.stop_reading());
    }
}

struct Client {
    service: Rc<Service>,
    caller: Rc<Caller>,
    reached: Rc<Address>,
    /// `None` once its task has ended.
    socket: RefCell<Option<outlet::Socket>>,
    replies: RefCell<replies::Replies>,
    order: RefCell<order::Order>,
    /// Most clients have none.
    state: RefCell<Option<Box<state::State>>>,
    waker: OnceCell<Waker>,
    /// Which connections its commands in flight are on.
    route: Cell<(u64, Lane)>,
    /// The batch in which a command had to wait for one that might need a second try.
    stalled_batch: Cell<u64>,
    is_remote: Cell<bool>,
    /// Redis has accepted its credentials, or its lack of any.
    is_admitted: Cell<bool>,
    /// It waits for something that may never happen.
    is_blocked: Cell<bool>,
    /// Its own connection has just had a reply, which its task has yet to see.
    has_fresh_reply: Cell<bool>,
    /// Its task has no command to start and no barrier command to run.
    is_resting: Cell<bool>,
    /// No more of its commands are run.
    is_closing: Cell<bool>,
}

impl Client {
    fn new(service: &Rc<Service>, stream: Stream, peer: Peer) -> Rc<Self> {
        let (id, upstream) = (service.next_id.replace(service.next_id.get() + 1), &service.cache.upstream);
        Rc::new_cyclic(|this: &Weak<Self>| {
            service.clients.borrow_mut().insert(id, this.clone());
            let listener: Weak<dyn Listener> = this.clone();
            let session = Session::new(upstream.clone(), upstream.anonymous(), listener);
            Self {
                service: service.clone(),
                caller: Rc::new(Caller::new(service.cache.clone(), session, id)),
                reached: peer.reached,
                socket: Some(outlet::Socket::new(stream)).into(),
                replies: RefCell::default(),
                order: RefCell::default(),
                state: RefCell::default(),
                waker: OnceCell::new(),
                route: Cell::new((0, Lane::Main)),
                stalled_batch: Cell::new(0),
                is_remote: Cell::new(peer.is_remote),
                is_admitted: Cell::new(false),
                is_blocked: Cell::new(false),
                has_fresh_reply: Cell::new(false),
                is_resting: Cell::new(false),
                is_closing: Cell::new(false),
            }
        })
    }

    #[inline]
    fn cache(&self) -> &Rc<Cache> {
        &self.service.cache
    }

    #[inline]
    fn upstream(&self) -> &Rc<Upstream> {
        &self.service.cache.upstream
    }

    #[inline]
    fn session(&self) -> &Session {
        &self.caller.session
    }

    fn identity(&self) -> Rc<Identity> {
        self.session().identity()
    }

    #[inline]
    fn tx_state(&self) -> TxState {
        self.state.borrow().as_ref().map_or(TxState::Alone, |state| state.tx_state())
    }

    fn watching(&self) -> Option<Rc<Link>> {
        self.state.borrow().as_ref()?.watch.as_ref().map(|watch| watch.link.clone())
    }

    #[inline]
    fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake_by_ref();
        }
    }

    /// For barrier commands only: they are polled whenever anything happens to their client.
    async fn until(&self, condition: impl Fn() -> bool) {
        poll_fn(|_| if condition() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Commands that have already arrived are still run, as Redis would run them.
    fn stop_reading(&self) {
        self.caller.has_left.set(true);
        self.order.borrow_mut().settle_all();
        self.wake();
    }

    /// Hangs up after the replies that are due.
    fn close(&self) {
        self.is_closing.set(true);
        self.stop_reading();
    }

    fn leave(&self) {
        self.close();
        self.service.clients.borrow_mut().remove(&self.caller.id);
        self.socket.take();
        self.session().close();
        self.state.take();
        self.caller.set_congested(false);
    }
}
