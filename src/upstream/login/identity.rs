//! Clients with the same credentials, database and protocol share connections.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    time::Instant,
};

use super::account::Account;
use crate::upstream::link::{Link, Listener, Login, Mode, Node, Opening, Pool, Purpose};

/// Which of an identity's shared links to one server a command takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Main,
    /// The main link, or the spare one while the main one has stalled.
    Reads,
    Spare,
    /// Leases have a link of their own, since `CLIENT PAUSE WRITE` stops whatever is queued behind one.
    Leases,
}

struct Lanes {
    node: Rc<Node>,
    /// The main link, the spare one, and the one for leases.
    links: [Option<Rc<Link>>; 3],
    pool: Rc<Pool>,
}

pub struct Identity {
    pub account: Rc<Account>,
    pub db: u32,
    pub resp3: bool,
    lanes: RefCell<Vec<Lanes>>,
    pub(super) last_wanted: Cell<Instant>,
}

impl Identity {
    pub(super) fn new(account: Rc<Account>, db: u32, resp3: bool) -> Self {
        Self { account, db, resp3, lanes: RefCell::default(), last_wanted: Instant::now().into() }
    }

    /// An open link, which may still be connecting.
    #[inline]
    pub fn link(&self, node: &Rc<Node>, lane: Lane) -> Rc<Link> {
        let index = match lane {
            Lane::Reads => return self.link(node, self.lane_for(node, false, Instant::now())),
            Lane::Main => 0,
            Lane::Spare => 1,
            Lane::Leases => 2,
        };
        self.with_lanes(node, |lanes| match &lanes.links[index] {
            Some(link) if link.is_open() => link.clone(),
            _ => self.open_lane(lanes, index),
        })
    }

    /// Opens a lane's link. While Redis refuses new logins, the main link serves for the other lanes too.
    #[cold]
    fn open_lane(&self, lanes: &mut Lanes, index: usize) -> Rc<Link> {
        let main = lanes.links[0].clone().filter(|main| main.is_open());
        if let Some(main) = main.clone().filter(|_| lanes.pool.is_locked_out()) {
            return main;
        }
        let mut opening = self.opening(&lanes.node, Purpose::Shared);
        opening.asks_time |= index == 0;
        opening.fallback = main.map(|main| Rc::downgrade(&main.pipe)).unwrap_or_default();
        lanes.links[index].insert(Link::open(&lanes.node, opening)).clone()
    }

    /// The main lane, unless a large reply is coming in on it or, for a read, it has stalled.
    #[inline]
    pub fn lane_for(&self, node: &Rc<Node>, writes: bool, now: Instant) -> Lane {
        let is_held_up =
            |link: &Rc<Link>| (link.is_clogged() || !writes && link.is_stalled(now)) && link.is_open();
        if self.with_lanes(node, |lanes| lanes.links[0].as_ref().is_some_and(is_held_up)) {
            Lane::Spare
        } else {
            Lane::Main
        }
    }

    /// A link for one user alone, closed when it is dropped.
    pub fn private_link(&self, node: &Rc<Node>) -> Rc<Link> {
        Link::open(node, self.opening(node, Purpose::Private))
    }

    /// A link from the pool, to which it returns if it is dropped clean.
    pub fn dedicated_link(&self, node: &Rc<Node>, listener: Weak<dyn Listener>) -> Rc<Link> {
        Link::open(node, Opening { listener: Some(listener), ..self.opening(node, Purpose::Dedicated) })
    }

    #[inline]
    fn with_lanes<T>(&self, node: &Rc<Node>, act: impl FnOnce(&mut Lanes) -> T) -> T {
        let mut all = self.lanes.borrow_mut();
        let index = all.iter().position(|lanes| Rc::ptr_eq(&lanes.node, node)).unwrap_or_else(|| {
            all.retain(|lanes| !lanes.node.is_retired.get());
            all.push(Lanes { node: node.clone(), links: Default::default(), pool: self.account.pool(node) });
            all.len() - 1
        });
        act(&mut all[index])
    }

    /// Stops sharing this link, and says whether it was one of this identity's.
    pub(super) fn withdraw(&self, link: &Rc<Link>) -> bool {
        let mut all = self.lanes.borrow_mut();
        let mut links = all.iter_mut().flat_map(|lanes| &mut lanes.links);
        links.any(|lane| lane.take_if(|it| Rc::ptr_eq(it, link)).is_some())
    }

    pub(super) fn drop_links_to(&self, node: &Rc<Node>) {
        self.lanes.borrow_mut().retain(|lanes| !Rc::ptr_eq(&lanes.node, node));
    }

    pub(super) fn open_main_links(&self) -> Vec<Rc<Link>> {
        self.lanes
            .borrow()
            .iter()
            .filter_map(|lanes| lanes.links[0].clone())
            .filter(|link| link.is_open())
            .collect()
    }
}

impl Login for Identity {
    fn opening(&self, node: &Rc<Node>, purpose: Purpose) -> Opening {
        Opening {
            credentials: self.account.credentials.clone(),
            mode: Mode { db: self.db, resp3: self.resp3 },
            asks_time: !node.clock.is_set(),
            pool: Some(self.account.pool(node)),
            ..Opening::bare(purpose)
        }
    }
}
