//! Keeps the fills that Redis is not there to take, and afterwards deletes the older values that it may hold.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use smallvec::SmallVec;

use crate::{
    cache::expiry::rewrite::write_value,
    command::{Class, Command},
    resp::{encode, reply},
    upstream::{Batch, Failure, Identity, Lane, Node, Upstream},
};

const MAX_KEYS: usize = 100_000;
const MAX_FILLERS_OF_A_KEY: usize = 8;
const MAX_NAME_BYTES: usize = 16 << 20;
const MAX_VALUE_BYTES: usize = 32 << 20;

type Name = (u32, Box<[u8]>);

/// A key that was filled here, so that Redis may hold an older value.
struct Filled {
    /// The users who filled the key. Any one of them may be the only one who may delete it.
    by: SmallVec<[Filler; 1]>,
    at: Instant,
    /// The value as Redis would return it, and the time until which it is served.
    frame: Option<(Vec<u8>, Instant)>,
}

struct Filler {
    identity: Rc<Identity>,
    /// Whether the value that is kept is the very one that this user wrote.
    may_read: bool,
}

impl Filler {
    fn is(&self, other: &Identity) -> bool {
        self.identity.account.is_same_login(&other.account)
    }
}

pub struct Fills {
    upstream: Rc<Upstream>,
    filled: RefCell<foldhash::HashMap<Name, Filled>>,
    name_bytes: Cell<usize>,
    value_bytes: Cell<usize>,
    is_tidying: Cell<bool>,
}

impl Fills {
    pub fn new(upstream: Rc<Upstream>) -> Rc<Self> {
        let (name_bytes, value_bytes) = Default::default();
        Rc::new(Self {
            upstream,
            filled: RefCell::default(),
            name_bytes,
            value_bytes,
            is_tidying: false.into(),
        })
    }

    fn drop_value(&self, filled: &mut Filled) {
        let size = filled.frame.take().map_or(0, |(frame, _)| frame.len());
        self.value_bytes.update(|bytes| bytes - size);
    }

    pub fn keep(&self, by: Rc<Identity>, key: &[u8], value: &[u8], ttl: Duration, now: Instant) {
        let (mut all, name) = (self.filled.borrow_mut(), (by.db, key.into()));
        if !all.contains_key(&name) {
            if all.len() >= MAX_KEYS || self.name_bytes.get() + key.len() > MAX_NAME_BYTES {
                return;
            }
            self.name_bytes.update(|bytes| bytes + key.len());
        }
        let filled = all.entry(name).or_insert(Filled { by: SmallVec::new(), at: now, frame: None });
        let (mut frame, mut until) = (Vec::new(), now + ttl);
        write_value(&mut frame, value, None);
        filled.at = now;
        filled.by.retain(|filler| !filler.is(&by));
        match &filled.frame {
            // Users who share a key would otherwise keep evicting each other's fills.
            Some((kept, ends)) if *kept == frame && now < *ends => until = until.min(*ends),
            _ => filled.by.iter_mut().for_each(|filler| filler.may_read = false),
        }
        self.drop_value(filled);
        if filled.by.len() < MAX_FILLERS_OF_A_KEY {
            filled.by.push(Filler { identity: by, may_read: true });
        }
        if self.value_bytes.get() + frame.len() <= MAX_VALUE_BYTES {
            self.value_bytes.update(|bytes| bytes + frame.len());
            filled.frame = Some((frame, until));
        }
    }

    pub fn read(&self, reader: &Identity, key: &[u8], now: Instant) -> Vec<u8> {
        let all = self.filled.borrow();
        let own = all
            .get(&(reader.db, key.into()))
            .filter(|filled| filled.by.iter().any(|filler| filler.may_read && filler.is(reader)));
        let frame = own.and_then(|filled| filled.frame.as_ref()).filter(|(_, until)| now < *until);
        frame.map_or(encode::nil(reader.resp3), |(frame, _)| frame).to_vec()
    }

    /// A write ends what was filled here, whether or not Redis gets it.
    pub fn evict(&self, db: u32, command: &Command) {
        if !command.writes || self.is_empty() {
            return;
        }
        let mut all = self.filled.borrow_mut();
        if command.class == Class::Flush {
            all.values_mut().for_each(|filled| self.drop_value(filled));
        }
        for key in command.keys() {
            if let Some(filled) = all.get_mut(&(db, key.into())) {
                self.drop_value(filled);
            }
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.filled.borrow().is_empty()
    }

    /// Whether Redis may hold a value for one of the keys that is older than a fill acknowledged here.
    #[inline]
    pub fn has_outdated(&self, db: u32, command: &Command) -> bool {
        let filled = self.filled.borrow();
        !filled.is_empty() && command.keys().any(|key| filled.contains_key(&(db, key.into())))
    }

    pub async fn delete_outdated(&self, db: u32, command: &Command) -> Result<(), Failure> {
        if self.has_outdated(db, command) {
            join_all(command.keys().map(|key| self.delete_older((db, key.into()))))
                .await
                .into_iter()
                .try_for_each(|outcome| outcome)?;
        }
        Ok(())
    }

    /// Deletes the key as this user, and returns whether Redis allowed that. A refusal is not worth a retry.
    async fn delete_as(&self, filler: Rc<Identity>, key: &[u8]) -> Result<bool, Failure> {
        match self.upstream.exchange(&filler, Lane::Main, Some(key), &Batch::of(&[b"DEL", key])).await {
            Ok(frame) if Node::is_outage_reply(&frame) => {
                self.upstream.node_for(Some(key)).inspect(|node| node.note_outage_reply(&frame, filler, key));
                Err(Failure::Refused(frame.into()))
            }
            Ok(frame) if reply::has_code(&frame, "BUSY") => Err(Failure::Refused(frame.into())),
            Err(failure) if !failure.locks_out() => Err(failure),
            outcome => Ok(outcome.is_ok_and(|frame| !reply::is_error(&frame))),
        }
    }

    async fn delete_older(&self, name: Name) -> Result<(), Failure> {
        let fillers = |filled: &Filled| filled.by.iter().map(|it| it.identity.clone()).collect::<Vec<_>>();
        let Some((fillers, at)) = self.filled.borrow().get(&name).map(|it| (fillers(it), it.at)) else {
            return Ok(());
        };
        for filler in fillers {
            if self.delete_as(filler, &name.1).await? {
                break;
            }
        }
        let mut all = self.filled.borrow_mut();
        if let Some(mut filled) =
            all.get(&name).is_some_and(|filled| filled.at == at).then(|| all.remove(&name)).flatten()
        {
            self.drop_value(&mut filled);
            self.name_bytes.update(|bytes| bytes - name.1.len());
        }
        Ok(())
    }

    pub fn sweep(self: &Rc<Self>, now: Instant) {
        let mut recovered = Vec::new();
        for (name, filled) in self.filled.borrow_mut().iter_mut() {
            let is_back = !self.upstream.is_breaker_open(Some(&name.1));
            if is_back || filled.frame.as_ref().is_some_and(|(_, until)| now >= *until) {
                self.drop_value(filled);
            }
            recovered.extend((is_back && !self.is_tidying.get()).then(|| name.clone()));
        }
        if !recovered.is_empty() {
            self.is_tidying.set(true);
            let store = self.clone();
            tokio::task::spawn_local(async move {
                for names in recovered.chunks(500) {
                    join_all(names.iter().map(|name| store.delete_older(name.clone()))).await;
                }
                store.filled.borrow_mut().shrink_to_fit();
                store.is_tidying.set(false);
            });
        }
    }
}
