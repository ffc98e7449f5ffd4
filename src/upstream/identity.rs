//! Clients with the same credentials, database and protocol share connections.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use super::{
    Account, Link, Listener, Node, Upstream,
    link::{Opening, Purpose},
    pool::{Mode, Pool},
};
use crate::config::Credentials;

const IDLE: Duration = Duration::from_secs(10);
/// For credentials whose user has since logged in with others.
const IDLE_IF_OUTDATED: Duration = Duration::from_secs(1);
/// A user with `nopass` accepts any number of passwords.
const MAX_IDLE: usize = 256;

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
    pool: Rc<Pool>,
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
        self.with_lanes(node, |lanes| match &lanes.links[index] {
            Some(link) if link.is_open() => link.clone(),
            _ => self.open_lane(lanes, index),
        })
    }

    /// While Redis lets no new connection in, the main one serves for the others.
    #[cold]
    fn open_lane(&self, lanes: &mut Lanes, index: usize) -> Rc<Link> {
        let main = lanes.links[0].clone().filter(|main| main.is_open());
        if let Some(main) = main.clone().filter(|_| lanes.pool.is_locked_out()) {
            return main;
        }
        let mut opening = self.opening(&lanes.node, Purpose::Shared);
        opening.asks_time |= index == 0;
        opening.fallback = main.as_ref().map(Rc::downgrade).unwrap_or_default();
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
        let account = Rc::new(Account::new(credentials.clone(), twin));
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
        let mut accepted: Vec<_> = accounts.values().filter(|it| it.last_accepted().is_some()).collect();
        accepted.sort_by_key(|account| std::cmp::Reverse(account.last_accepted()));
        accepted.iter().map(|account| account.credentials.clone()).collect()
    }

    /// Has Redis judge again the connected accounts that could use `INFO` or `SNOWSHED` in an outage.
    pub(super) async fn review_operators(self: &Rc<Self>) {
        let is_due = |account: &&Rc<Account>| {
            Rc::strong_count(account) > 1 && account.rights.has_any() && account.last_accepted().is_some()
        };
        let due: Vec<_> = self.identities.accounts.borrow().values().filter(is_due).cloned().collect();
        for account in due {
            drop(self.check_account(&account).await);
        }
    }

    pub fn forget_capabilities(&self) {
        self.identities.accounts.borrow().values().for_each(|account| account.permissions.forget());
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

    /// Later commands take new connections to this server. The old ones finish what they were sent.
    pub(super) fn reconnect(&self, node: &Rc<Node>) {
        node.generation.update(|generation| generation + 1);
        node.auth_links.take();
        for identity in self.identities.identities.borrow().values() {
            identity.lanes.borrow_mut().retain(|lanes| !Rc::ptr_eq(&lanes.node, node));
        }
        self.identities.accounts.borrow().values().for_each(|account| account.pool(node).close_all());
        self.control.close_all_to(&node.address);
        self.begin_epoch();
        self.doubt_features();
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
        let mut latest_logins = foldhash::HashMap::<_, Option<Instant>>::default();
        for account in accounts.values() {
            let latest = latest_logins.entry(account.user()).or_default();
            *latest = account.last_accepted().max(*latest);
        }
        let mut kept = 0..MAX_IDLE;
        identities.retain(|_, identity| {
            let (account, is_in_use) = (&identity.account, Rc::strong_count(identity) > 1);
            if is_in_use {
                identity.last_wanted.set(now);
            }
            let is_outdated = account.last_accepted() < latest_logins.get(&account.user()).copied().flatten();
            let idle = if is_outdated { IDLE_IF_OUTDATED } else { IDLE };
            is_in_use || now < identity.last_wanted.get() + idle && kept.next().is_some()
        });
        drop(latest_logins);
        let mut kept = 0..MAX_IDLE;
        accounts.retain(|_, account| {
            let is_in_use = Rc::strong_count(account) > 1;
            account.close_idle(is_in_use);
            is_in_use || account.is_authenticated(now) && kept.next().is_some()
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
