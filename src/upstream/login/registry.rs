//! Keeps the accounts and identities that clients have used lately, and closes the connections of the rest.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use super::{account::Account, identity::Identity};
use crate::{
    config::Credentials,
    stats::SidecarCounters,
    upstream::{
        control::ControlClient,
        link::{Link, Node},
    },
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// The shorter limit for credentials whose user has since logged in with newer ones.
const IDLE_TIMEOUT_IF_OUTDATED: Duration = Duration::from_secs(1);
/// Unused logins have to be bounded, because a user with `nopass` accepts any number of passwords.
const MAX_IDLE: usize = 256;

/// Returns the same login with or without the user `default`, which `AUTH` may leave out and `HELLO` may not.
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

pub struct Logins {
    pub(in crate::upstream) control: ControlClient,
    pub(in crate::upstream) counters: Rc<SidecarCounters>,
    accounts: RefCell<foldhash::HashMap<Option<Credentials>, Rc<Account>>>,
    identities: RefCell<foldhash::HashMap<IdentityKey, Rc<Identity>>>,
    /// How many accounts and identities there may be before they are swept ahead of time.
    sweep_at: Cell<usize>,
    epoch: Cell<u64>,
}

impl Logins {
    pub fn new(control: ControlClient, counters: Rc<SidecarCounters>) -> Self {
        let (accounts, identities, sweep_at, epoch) = Default::default();
        Self { control, counters, accounts, identities, sweep_at, epoch }
    }

    /// A number that changes whenever a command might take another connection than the one before it.
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.get()
    }

    pub fn begin_epoch(&self) {
        self.epoch.update(|epoch| epoch + 1);
    }

    pub fn account(&self, credentials: Option<Credentials>) -> Rc<Account> {
        self.make_room();
        let mut accounts = self.accounts.borrow_mut();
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
        let (mut identities, now) = (self.identities.borrow_mut(), Instant::now());
        let new = || Rc::new(Identity::new(account.clone(), db, resp3));
        let identity = identities.entry((Rc::as_ptr(account), db, resp3)).or_insert_with(new);
        identity.last_wanted.set(now);
        identity.clone()
    }

    /// The credentials that Redis has accepted lately, the latest first.
    pub fn accepted_credentials(&self) -> Vec<Option<Credentials>> {
        let accounts = self.accounts.borrow();
        let mut accepted: Vec<_> = accounts.values().filter(|it| it.last_accepted().is_some()).collect();
        accepted.sort_by_key(|account| std::cmp::Reverse(account.last_accepted()));
        accepted.iter().map(|account| account.credentials.clone()).collect()
    }

    /// The connected accounts that could use `INFO` or `SNOWSHED` in an outage.
    pub fn operators(&self) -> Vec<Rc<Account>> {
        let is_due = |account: &&Rc<Account>| {
            Rc::strong_count(account) > 1 && account.rights.has_any() && account.last_accepted().is_some()
        };
        self.accounts.borrow().values().filter(is_due).cloned().collect()
    }

    pub fn forget_capabilities(&self) {
        self.accounts.borrow().values().for_each(|account| account.permissions.forget());
    }

    /// Takes a shared link out of service, for a `WAIT` to have. Others move on to a new one.
    pub fn withdraw(&self, link: &Rc<Link>) {
        if self.identities.borrow().values().any(|identity| identity.withdraw(link)) {
            self.begin_epoch();
        }
    }

    /// Later commands take new connections to this server. The old ones finish what they were sent.
    pub fn reconnect(&self, node: &Rc<Node>) {
        node.generation.update(|generation| generation + 1);
        self.identities.borrow().values().for_each(|identity| identity.drop_links_to(node));
        self.accounts.borrow().values().for_each(|account| account.pool(node).close_all());
        self.control.close_all_to(&node.address);
        self.begin_epoch();
    }

    pub fn open_main_links(&self) -> Vec<Rc<Link>> {
        self.identities.borrow().values().flat_map(|identity| identity.open_main_links()).collect()
    }

    /// Closes the connections that no client has wanted for a while.
    pub fn sweep(&self, now: Instant) {
        let Self { accounts, identities, sweep_at, .. } = self;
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
            let idle = if is_outdated { IDLE_TIMEOUT_IF_OUTDATED } else { IDLE_TIMEOUT };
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
        let Self { accounts, identities, sweep_at, .. } = self;
        if accounts.borrow().len() + identities.borrow().len() > sweep_at.get().max(MAX_IDLE) {
            self.sweep(Instant::now());
        }
    }
}
