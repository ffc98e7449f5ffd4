//! What a connection remembers, beyond its user, database and protocol.

use std::{cell::RefMut, rc::Rc};

use super::{Client, subscriber::Subscriptions, transaction::Transaction};
use crate::{
    cache::TxState,
    resp::Request,
    upstream::{Batch, Link},
};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ReplyMode {
    #[default]
    On,
    Off,
    SkipNext,
}

pub struct Watch {
    pub link: Rc<Link>,
    pub slot: u16,
    /// Its slot moved between two `WATCH`es.
    pub is_broken: bool,
}

#[derive(Default)]
pub struct State {
    pub name: Vec<u8>,
    /// The attributes and values of `CLIENT SETINFO`.
    pub library: Vec<(Vec<u8>, Vec<u8>)>,
    pub reply_mode: ReplyMode,
    pub tracking: Option<Request>,
    pub watch: Option<Watch>,
    pub transaction: Option<Box<Transaction>>,
    pub subscriptions: Option<Box<Subscriptions>>,
}

impl State {
    #[inline]
    pub fn tx_state(&self) -> TxState {
        match (&self.transaction, &self.watch) {
            (Some(_), _) => TxState::Queued,
            (None, Some(_)) => TxState::Watching,
            (None, None) => TxState::Alone,
        }
    }

    /// Whether a connection that has closed held state that no other could take over.
    pub fn is_lost(&self, is_cluster: bool) -> bool {
        let is_listening = |it: &Subscriptions| self.tracking.is_some() || it.is_listening();
        self.watch.as_ref().is_some_and(|watch| !watch.link.is_open())
            || self.transaction.as_ref().is_some_and(|transaction| transaction.is_lost())
            // Tracking is turned on in every connection that is opened later.
            || self.tracking.is_some() && is_cluster
            || self.subscriptions.as_ref().is_some_and(|it| is_listening(it) && it.has_lost_a_link())
    }

    fn setup(&self) -> Batch {
        let mut setup = Batch::default();
        if !self.name.is_empty() {
            setup = setup.and(&[b"CLIENT", b"SETNAME", &self.name]);
        }
        for (attribute, value) in &self.library {
            setup = setup.and(&[b"CLIENT", b"SETINFO", attribute, value]);
        }
        self.tracking.iter().fold(setup, Batch::then)
    }
}

impl Client {
    /// Not to be kept across an `await`.
    pub(super) fn state(&self) -> RefMut<'_, State> {
        RefMut::map(self.state.borrow_mut(), |state| &mut **state.get_or_insert_default())
    }

    /// Gives it connections of its own for good. Nothing may be in flight on shared ones.
    pub(super) fn pin(&self) {
        let setup = self.state().setup();
        self.session().pin(setup);
    }

    /// Back to shared connections, if nothing keeps it on its own.
    pub(super) fn share(&self) {
        if self.tx_state() == TxState::Alone {
            self.session().share();
        }
    }

    /// Whether the next command's reply is dropped.
    #[inline]
    pub(super) fn take_muting(&self) -> bool {
        let mut state = self.state.borrow_mut();
        let Some(mode) = state.as_mut().map(|state| &mut state.reply_mode) else { return false };
        let is_muted = *mode != ReplyMode::On;
        if *mode == ReplyMode::SkipNext {
            *mode = ReplyMode::On;
        }
        is_muted
    }
}
