//! What Redis lets one user do, as far as it has been asked.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use tokio::sync::Mutex;

/// How long an answer is believed. An ACL may be changed where no sidecar sees it.
pub const TRUSTED_FOR: Duration = Duration::from_secs(10);
const MAX_SCOPES: usize = 256;

/// A way to see whether a string is an envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peek {
    /// A `GETRANGE` reads just the header.
    Header,
    /// A `GETRANGE` reads the whole value.
    Range,
    Get,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteCapabilities {
    /// Whether the user may run scripts, and every command that snowshed's scripts use.
    pub scripts: bool,
    pub evalsha: bool,
    /// Whether the user may run both `PSETEX` and `SETEX`.
    pub psetex: bool,
    pub expire: bool,
}

/// The commands that a user may run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// This is `None` if Redis has to be asked, and `Some(None)` if the user may not read strings at all.
    pub peek: Option<Option<Peek>>,
    pub write: Option<WriteCapabilities>,
}

/// What a command that snowshed adds to a client's needs of a key's ACL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Redis asks for reading and writing on every key that a script declares.
    Script,
}

/// One key or a prefix of keys, and whether the user has one kind of access to them.
pub struct Scope {
    pub access: Access,
    pub start: Vec<u8>,
    /// Whether `start` is a prefix of keys, rather than one whole key.
    pub is_prefix: bool,
    pub is_allowed: bool,
}

/// Redis's answers about one user, each with the time until which it is believed.
#[derive(Default)]
pub struct Permissions {
    peek: Cell<Option<(Instant, Option<Peek>)>>,
    write: Cell<Option<(Instant, WriteCapabilities)>>,
    scopes: RefCell<Vec<Scope>>,
    scopes_until: Cell<Option<Instant>>,
    /// These locks are held while Redis is asked. Reads have their own, since a pause of writes stops a
    /// script.
    pub asking_about_reads: Mutex<()>,
    pub asking_about_writes: Mutex<()>,
}

impl Permissions {
    #[inline]
    pub fn at(&self, now: Instant) -> Capabilities {
        Capabilities { peek: current(self.peek.get(), now), write: current(self.write.get(), now) }
    }

    /// Whether the user could not run scripts when that was last asked, however long ago.
    pub fn has_lacked_scripts(&self) -> bool {
        self.write.get().is_some_and(|(_, known)| !known.scripts)
    }

    /// Returns the previous answer, even if it had lapsed.
    pub fn learn_peek(&self, peek: Option<Peek>, until: Instant) -> Option<Option<Peek>> {
        self.peek.replace(Some((until, peek))).map(|(_, before)| before)
    }

    /// Returns the previous answer, even if it had lapsed.
    pub fn learn_writes(&self, write: WriteCapabilities, until: Instant) -> Option<WriteCapabilities> {
        self.write.replace(Some((until, write))).map(|(_, before)| before)
    }

    /// Whether the user has this access to the key, or `None` if Redis has to be asked.
    pub fn allows(&self, access: Access, key: &[u8], now: Instant) -> Option<bool> {
        self.scopes_until.get().filter(|until| now < *until)?;
        let scopes = self.scopes.borrow();
        let covers = |it: &&Scope| {
            it.access == access && if it.is_prefix { key.starts_with(&it.start) } else { key == it.start }
        };
        let verdict = scopes.iter().filter(covers).map(|scope| scope.is_allowed).max();
        verdict.or((scopes.len() >= MAX_SCOPES).then_some(false))
    }

    pub fn scopes_known(&self) -> usize {
        self.scopes.borrow().len()
    }

    pub fn learn_scope(&self, scope: Scope, now: Instant) {
        if self.scopes_until.get().is_none_or(|until| until <= now) {
            self.scopes.take();
            self.scopes_until.set(Some(now + TRUSTED_FOR));
        }
        self.scopes.borrow_mut().push(scope);
    }

    pub fn forget(&self) {
        let now = Instant::now();
        self.peek.update(|known| known.map(|(_, peek)| (now, peek)));
        self.write.update(|known| known.map(|(_, write)| (now, write)));
        self.scopes_until.set(None);
    }
}

#[inline]
fn current<T>(known: Option<(Instant, T)>, now: Instant) -> Option<T> {
    known.filter(|(until, _)| now < *until).map(|(_, what)| what)
}
