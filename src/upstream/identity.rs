//! Clients with the same credentials, database and protocol share connections.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use super::{Batch, CONNECTION_NAME, Link, Listener, Node, Upstream, link::Opening, pool};
use crate::config::Credentials;

const CAPABILITIES_TTL: Duration = Duration::from_secs(10);
const AUTHENTICATED_FOR: Duration = Duration::from_secs(600);
const IDLE: Duration = Duration::from_secs(60);
/// A user with `nopass` accepts any number of passwords.
const MAX_IDLE: usize = 256;

/// A way to see whether a string is an envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peek {
    /// `GETRANGE`, of the header.
    Header,
    /// `GETRANGE`, of everything.
    Range,
    Get,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WriteCapabilities {
    /// And every command that snowshed's scripts use.
    pub scripts: bool,
    pub leases: bool,
    pub psetex: bool,
}

/// What Redis lets a user do, as far as it has been asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// `Some(None)`: it may not read strings at all.
    pub peek: Option<Option<Peek>>,
    pub write: Option<WriteCapabilities>,
}

pub struct Account {
    pub credentials: Option<Credentials>,
    /// As Redis last said, for when it cannot be asked.
    pub may_see_info: Cell<bool>,
    pub may_administer: Cell<bool>,
    /// Shared by the two spellings of one login.
    accepted: Rc<Cell<Option<Instant>>>,
    capabilities: Cell<Option<(Instant, Capabilities)>>,
}

impl Account {
    pub fn is_same_login(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.accepted, &other.accepted)
    }

    #[inline]
    pub fn capabilities(&self, now: Instant) -> Capabilities {
        self.capabilities
            .get()
            .filter(|(until, _)| now < *until)
            .map(|(_, capabilities)| capabilities)
            .unwrap_or_default()
    }

    pub fn learn(&self, news: Capabilities, now: Instant) {
        let (until, known) = self
            .capabilities
            .get()
            .filter(|(until, _)| now < *until)
            .unwrap_or((now + CAPABILITIES_TTL, news));
        self.capabilities.set(Some((
            until,
            Capabilities { peek: news.peek.or(known.peek), write: news.write.or(known.write) },
        )));
    }

    pub fn forget_capabilities(&self) {
        self.capabilities.set(None);
    }

    /// An open connection outlives its password, so this cannot undo a refusal.
    #[inline]
    pub fn note_in_use(&self, now: Instant) {
        self.accepted.update(|accepted| accepted.and(Some(now)));
    }

    pub(super) fn note_accepted(&self, now: Instant) {
        self.accepted.set(Some(now));
    }

    pub fn note_refused(&self) {
        self.accepted.set(None);
    }

    /// Redis took these credentials recently enough to honour them while it is down.
    pub fn is_authenticated(&self, now: Instant) -> bool {
        self.accepted.get().is_some_and(|at| now < at + AUTHENTICATED_FOR)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Main,
    /// The main one, unless that has stalled.
    Reads,
    Spare,
    /// Apart, since `CLIENT PAUSE WRITE` stops whatever is behind a lease.
    Leases,
}

struct Lanes {
    node: Rc<Node>,
    links: [Option<Rc<Link>>; 3],
    pool: OnceCell<pool::Pool>,
}

pub struct Identity {
    pub account: Rc<Account>,
    pub db: u32,
    pub resp3: bool,
    lanes: RefCell<Vec<Lanes>>,
    last_wanted: Cell<Instant>,
}

impl Identity {
    /// An open link, which may still be connecting.
    #[inline]
    pub fn link(&self, node: &Rc<Node>, lane: Lane) -> Rc<Link> {
        let index = match lane {
            Lane::Reads => return self.link(node, self.lane_for(node, false, Instant::now())),
            Lane::Main => 0,
            Lane::Spare => 1,
            Lane::Leases => 2,
        };
        self.with_lanes(node, |lanes| match &mut lanes.links[index] {
            Some(link) if link.is_open() => link.clone(),
            place => {
                let opening = self.opening(node);
                let asks_time = opening.asks_time || lane == Lane::Main;
                place.insert(Link::open(node, Opening { asks_time, ..opening })).clone()
            }
        })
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
        Link::open(node, self.opening(node))
    }

    /// A link from the pool, to which it returns if it is dropped clean.
    pub fn dedicated_link(&self, node: &Rc<Node>, listener: Weak<dyn Listener>) -> Rc<Link> {
        let pool = self.with_lanes(node, |lanes| lanes.pool.get_or_init(pool::new).clone());
        Link::open(node, Opening { pool: Some(pool), listener: Some(listener), ..self.opening(node) })
    }

    #[inline]
    fn with_lanes<T>(&self, node: &Rc<Node>, act: impl FnOnce(&mut Lanes) -> T) -> T {
        let mut all = self.lanes.borrow_mut();
        let index = all.iter().position(|lanes| Rc::ptr_eq(&lanes.node, node)).unwrap_or_else(|| {
            all.retain(|lanes| !lanes.node.is_retired.get());
            all.push(Lanes { node: node.clone(), links: Default::default(), pool: OnceCell::new() });
            all.len() - 1
        });
        act(&mut all[index])
    }

    fn opening(&self, node: &Node) -> Opening {
        let mut handshake = Batch::default();
        if let Some(credentials) = &self.account.credentials {
            handshake = handshake.and(&credentials.auth_command());
        }
        if self.resp3 {
            handshake = handshake.and(&[b"HELLO", b"3"]);
        }
        if self.db != 0 {
            handshake = handshake.and(&[b"SELECT", self.db.to_string().as_bytes()]);
        }
        // Unlike `CLIENT SETNAME`, this needs no permission.
        let protocol = if self.resp3 { b"3" } else { b"2" };
        let naming = Some([&b"HELLO"[..], protocol, b"SETNAME", CONNECTION_NAME.as_bytes()]);
        Opening { handshake, naming, asks_time: !node.clock.is_set(), ..Opening::default() }
    }
}

/// `AUTH password` logs in as `default`, a name that `HELLO` has to spell out.
fn other_spelling(credentials: &Credentials) -> Option<Credentials> {
    const DEFAULT: &[u8] = b"default";
    let user = match credentials.user.as_deref() {
        None => Some(DEFAULT.into()),
        Some(DEFAULT) => None,
        Some(_) => return None,
    };
    Some(Credentials { user, password: credentials.password.clone() })
}

type IdentityKey = (*const Account, u32, bool);

#[derive(Default)]
pub struct Registry {
    accounts: RefCell<foldhash::HashMap<Option<Credentials>, Rc<Account>>>,
    identities: RefCell<foldhash::HashMap<IdentityKey, Rc<Identity>>>,
    sweep_at: Cell<usize>,
}

impl Upstream {
    pub fn account(&self, credentials: Option<Credentials>) -> Rc<Account> {
        self.make_room();
        let mut accounts = self.identities.accounts.borrow_mut();
        if let Some(known) = accounts.get(&credentials) {
            return known.clone();
        }
        let twin = credentials.as_ref().and_then(other_spelling).and_then(|twin| accounts.get(&Some(twin)));
        let account = Rc::new(Account {
            credentials: credentials.clone(),
            may_see_info: false.into(),
            may_administer: false.into(),
            accepted: twin.map(|twin| twin.accepted.clone()).unwrap_or_default(),
            capabilities: None.into(),
        });
        accounts.insert(credentials, account.clone());
        account
    }

    pub fn identity(&self, account: &Rc<Account>, db: u32, resp3: bool) -> Rc<Identity> {
        self.make_room();
        let (mut identities, now) = (self.identities.identities.borrow_mut(), Instant::now());
        let new = || {
            Rc::new(Identity {
                account: account.clone(),
                db,
                resp3,
                lanes: RefCell::default(),
                last_wanted: now.into(),
            })
        };
        let identity = identities.entry((Rc::as_ptr(account), db, resp3)).or_insert_with(new);
        identity.last_wanted.set(now);
        identity.clone()
    }

    /// What every client starts as.
    pub fn anonymous(&self) -> Rc<Identity> {
        self.identity(&self.account(None), 0, false)
    }

    /// The identity for snowshed's own work.
    pub fn own_identity(&self, db: u32) -> Rc<Identity> {
        self.identity(&self.account(self.control.credentials()), db, false)
    }

    /// Those that Redis has taken lately, the latest first.
    pub(super) fn accepted_credentials(&self) -> Vec<Option<Credentials>> {
        let accounts = self.identities.accounts.borrow();
        let mut accepted: Vec<_> = accounts.values().filter(|it| it.accepted.get().is_some()).collect();
        accepted.sort_by_key(|account| std::cmp::Reverse(account.accepted.get()));
        accepted.iter().map(|account| account.credentials.clone()).collect()
    }

    pub fn forget_capabilities(&self) {
        self.identities.accounts.borrow().values().for_each(|account| account.forget_capabilities());
    }

    /// Takes a shared link out of service, for a `WAIT` to have. Others move on to a new one.
    pub fn withdraw(&self, link: &Rc<Link>) {
        for identity in self.identities.identities.borrow().values() {
            for lanes in identity.lanes.borrow_mut().iter_mut() {
                if lanes.links.iter_mut().any(|lane| lane.take_if(|it| Rc::ptr_eq(it, link)).is_some()) {
                    self.begin_epoch();
                }
            }
        }
    }

    /// Those that are open.
    pub(super) fn main_links(&self) -> Vec<Rc<Link>> {
        let mut links = Vec::new();
        for identity in self.identities.identities.borrow().values() {
            links.extend(identity.lanes.borrow().iter().filter_map(|lanes| lanes.links[0].clone()));
        }
        links.retain(|link| link.is_open());
        links
    }

    /// Closes the connections that no client has wanted for a while.
    pub(super) fn sweep_identities(&self, now: Instant) {
        let Registry { accounts, identities, sweep_at } = &self.identities;
        let (mut accounts, mut identities) = (accounts.borrow_mut(), identities.borrow_mut());
        let mut kept = 0..MAX_IDLE;
        identities.retain(|_, identity| {
            Rc::strong_count(identity) > 1 || now < identity.last_wanted.get() + IDLE && kept.next().is_some()
        });
        let mut kept = 0..MAX_IDLE;
        accounts.retain(|_, account| {
            Rc::strong_count(account) > 1 || account.is_authenticated(now) && kept.next().is_some()
        });
        sweep_at.set((accounts.len() + identities.len()) * 2);
    }

    fn make_room(&self) {
        let Registry { accounts, identities, sweep_at } = &self.identities;
        if accounts.borrow().len() + identities.borrow().len() > sweep_at.get().max(MAX_IDLE) {
            self.sweep_identities(Instant::now());
        }
    }
}
