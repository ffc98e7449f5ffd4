//! What is known about one set of credentials.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use super::{capabilities::Permissions, rights::OperatorRights};
use crate::{
    config::Credentials,
    upstream::{
        link::{Failure, Node, Pool},
        shared_answer::SharedAnswer,
    },
};

const AUTHENTICATED_FOR: Duration = Duration::from_secs(600);
const AUTH_CHECKS_AT_ONCE: usize = 8;

pub struct Account {
    pub credentials: Option<Credentials>,
    pub rights: Rc<OperatorRights>,
    /// When Redis last accepted the credentials.
    accepted: Rc<Cell<Option<Instant>>>,
    pub permissions: Permissions,
    /// Redis's reply to a new connection with these credentials.
    pub(in crate::upstream) auth_check: SharedAnswer<Result<Vec<u8>, Failure>>,
    pools: RefCell<Vec<(Rc<Node>, Rc<Pool>)>>,
}

impl Account {
    /// `AUTH password` and `AUTH default password` are one login. `twin` is the account of the other spelling,
    /// with which this one shares its rights and the time of its acceptance.
    pub(in crate::upstream) fn new(credentials: Option<Credentials>, twin: Option<&Rc<Self>>) -> Self {
        Self {
            credentials,
            rights: twin.map(|twin| twin.rights.clone()).unwrap_or_default(),
            accepted: twin.map(|twin| twin.accepted.clone()).unwrap_or_default(),
            permissions: Permissions::default(),
            auth_check: SharedAnswer::new(AUTH_CHECKS_AT_ONCE),
            pools: RefCell::default(),
        }
    }

    pub(in crate::upstream) fn user(&self) -> Option<&[u8]> {
        self.credentials.as_ref().map(|it| it.user.as_deref().unwrap_or(b"default"))
    }

    pub(in crate::upstream) fn pool(&self, node: &Rc<Node>) -> Rc<Pool> {
        let mut pools = self.pools.borrow_mut();
        if let Some((_, pool)) = pools.iter().find(|(known, _)| Rc::ptr_eq(known, node)) {
            return pool.clone();
        }
        let pool = Rc::new(Pool::new(node.manager.clone(), self.credentials.is_some()));
        pools.push((node.clone(), pool.clone()));
        pool
    }

    /// Closes unused pooled connections. Once no client is left, the one in reserve is closed too.
    pub(in crate::upstream) fn close_idle(&self, has_clients: bool) {
        let mut pools = self.pools.borrow_mut();
        pools.retain(|(node, _)| has_clients && !node.is_retired.get());
        pools.iter().for_each(|(_, pool)| pool.sweep());
    }

    pub(in crate::upstream) fn last_accepted(&self) -> Option<Instant> {
        self.accepted.get()
    }

    pub fn is_same_login(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.accepted, &other.accepted)
    }

    /// Counts use of the account as a fresh acceptance. This never undoes a refusal, because an open
    /// connection keeps working after its password has changed.
    #[inline]
    pub fn note_in_use(&self, now: Instant) {
        self.accepted.update(|accepted| accepted.and(Some(now)));
    }

    pub(in crate::upstream) fn note_accepted(&self, now: Instant) {
        self.accepted.set(Some(now));
        self.pools.borrow().iter().for_each(|(_, pool)| pool.note_login(None));
    }

    pub fn note_refused(&self) {
        self.accepted.set(None);
    }

    /// Whether Redis accepted these credentials recently enough for them to be honoured while it is down.
    pub fn is_authenticated(&self, now: Instant) -> bool {
        self.accepted.get().is_some_and(|at| now < at + AUTHENTICATED_FOR)
    }
}
