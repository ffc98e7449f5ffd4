//! Stands in for a Redis that is down, for the rules that ask for it, and tidies up afterwards.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::{Cache, Caller, TxState, plan::write_value};
use crate::{
    command::{Class, Command, Expiry, Set},
    protect::{rules::OnOutage, ttl},
    resp::{encode, reply},
    upstream::{Batch, Failure, Identity, Lane, Node},
};

const LONGEST_KEPT: Duration = Duration::from_secs(5);
const MAX_KEYS: usize = 100_000;
const MAX_FILLERS_OF_A_KEY: usize = 8;
const MAX_NAME_BYTES: usize = 16 << 20;
const MAX_VALUE_BYTES: usize = 32 << 20;

type Name = (u32, Box<[u8]>);

/// A key that was filled here, so that Redis may hold an older value.
struct Filled {
    /// Any one of them may be the only one who may delete it.
    by: SmallVec<[Filler; 1]>,
    at: Instant,
    /// As Redis would return it, and until when it is served.
    frame: Option<(Vec<u8>, Instant)>,
}

struct Filler {
    identity: Rc<Identity>,
    /// The value is the very one that this user wrote.
    may_read: bool,
}

impl Filler {
    fn is(&self, other: &Identity) -> bool {
        self.identity.account.is_same_login(&other.account)
    }
}

#[derive(Default)]
pub(super) struct Store {
    filled: RefCell<foldhash::HashMap<Name, Filled>>,
    name_bytes: Cell<usize>,
    value_bytes: Cell<usize>,
    is_tidying: Cell<bool>,
}

impl Store {
    fn drop_value(&self, filled: &mut Filled) {
        let size = filled.frame.take().map_or(0, |(frame, _)| frame.len());
        self.value_bytes.update(|bytes| bytes - size);
    }

    fn keep(&self, by: Rc<Identity>, key: &[u8], value: &[u8], ttl: Duration, now: Instant) {
        let (mut all, name) = (self.filled.borrow_mut(), (by.db, key.into()));
        if !all.contains_key(&name) {
            if all.len() >= MAX_KEYS || self.name_bytes.get() + key.len() > MAX_NAME_BYTES {
                return;
            }
            self.name_bytes.update(|bytes| bytes + key.len());
        }
        let filled = all.entry(name).or_insert(Filled { by: SmallVec::new(), at: now, frame: None });
        let (mut frame, mut until) = (Vec::new(), now + ttl.min(LONGEST_KEPT));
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

    fn read(&self, reader: &Identity, key: &[u8], now: Instant) -> Vec<u8> {
        let all = self.filled.borrow();
        let own = all
            .get(&(reader.db, key.into()))
            .filter(|filled| filled.by.iter().any(|filler| filler.may_read && filler.is(reader)));
        let frame = own.and_then(|filled| filled.frame.as_ref()).filter(|(_, until)| now < *until);
        frame.map_or(encode::nil(reader.resp3), |(frame, _)| frame).to_vec()
    }

    fn evict(&self, db: u32, command: &Command) {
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
}

impl Caller {
    /// What a client is told after a command got no reply.
    pub async fn recover(
        &self,
        command: &Command,
        tx_state: TxState,
        failure: Failure,
    ) -> Result<Vec<u8>, Failure> {
        if command.writes {
            self.cache.evict_copies(command, Instant::now());
        }
        self.cache.upstream.examine_for(command.keys().next()).await;
        self.answer_in_outage(command, tx_state).ok_or(failure)
    }

    /// What a client is told after Redis has said that it serves no key for now.
    pub fn note_outage_reply(&self, command: &Command, tx_state: TxState, reply: Vec<u8>) -> Vec<u8> {
        // A script may have made the error up.
        let key = command.keys().next().filter(|_| command.class != Class::Script);
        if let Some(node) = key.and_then(|key| self.cache.upstream.node_for(Some(key))) {
            node.note_outage_reply(&reply, self.session.identity(), command.key());
        }
        self.answer_in_outage(command, tx_state).unwrap_or(reply)
    }

    /// The reply that Redis is not there to give.
    fn answer_in_outage(&self, command: &Command, tx_state: TxState) -> Option<Vec<u8>> {
        let reply = self.serve_locally(command, tx_state);
        if reply.is_none() {
            self.cache.evict_local_fills(self.session.identity().db, command);
        }
        reply
    }

    fn serve_locally(&self, command: &Command, tx_state: TxState) -> Option<Vec<u8>> {
        let (cache, identity, now) = (&self.cache, self.session.identity(), Instant::now());
        let rules = cache.rules().clone();
        let rule_of = |key| {
            rules
                .find(identity.db, key)
                .filter(|rule| rule.on_outage == OnOutage::Miss && cache.upstream.is_out(Some(key)))
        };
        let is_served = tx_state == TxState::Alone
            && identity.account.is_authenticated(now)
            && command.keys().all(|key| rule_of(key).is_some());
        let read = |key| cache.outage.read(&identity, key, now);
        let (context, key) = (self.context(tx_state, now), command.keys().next().filter(|_| is_served)?);
        let fills: Vec<_> = match command.class {
            Class::Get if command.request.arity() == 2 => return Some(read(key)),
            Class::MGet => return Some(encode::array_reply(&command.keys().map(read).collect::<Vec<_>>())),
            Class::MSet if command.request.arity() % 2 == 1 => {
                command.stored_values().map(|(key, value)| (key, value, LONGEST_KEPT)).collect()
            }
            Class::Set(form) => {
                let set = Set::parse(form, &command.request).filter(|set| !set.depends_on_old_value())?;
                let ttl = match set.expiry {
                    Expiry::AfterMs(ms) => Duration::from_millis(ms),
                    Expiry::Never if set.is_plain_overwrite() => LONGEST_KEPT,
                    _ => return None,
                };
                (set.is_plain_overwrite() || rule_of(key)?.fill_nx && !ttl::is_counter(set.value))
                    .then(|| vec![(key, set.value, ttl)])?
            }
            _ => return None,
        };
        if !fills
            .iter()
            .all(|(key, ..)| cache.flights.expect_fill(cache.key_id(identity.db, key), self.id, now))
        {
            return None;
        }
        for (key, value, ttl) in fills {
            let absence = rule_of(key)?.absence.as_ref().filter(|absence| absence.marker == value);
            let ttl = absence.map_or(ttl, |absence| ttl.min(absence.ttl));
            cache.outage.keep(identity.clone(), key, value, ttl, now);
            cache.note_stored(cache.key_id(identity.db, key), &context);
        }
        Some(reply::OK.into())
    }
}

impl Cache {
    #[inline]
    pub fn has_any_outdated(&self) -> bool {
        !self.outage.filled.borrow().is_empty()
    }

    /// A write ends what was filled here, whether or not Redis gets it.
    pub fn evict_local_fills(&self, db: u32, command: &Command) {
        if command.writes && self.has_any_outdated() {
            self.outage.evict(db, command);
        }
    }

    /// Redis may hold a value for one of the keys that is older than a fill acknowledged here.
    #[inline]
    pub fn has_outdated(&self, db: u32, command: &Command) -> bool {
        let filled = self.outage.filled.borrow();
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

    /// Says whether Redis let this user do it. If not, trying again would not change its mind.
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
        let Some((fillers, at)) = self.outage.filled.borrow().get(&name).map(|it| (fillers(it), it.at))
        else {
            return Ok(());
        };
        for filler in fillers {
            if self.delete_as(filler, &name.1).await? {
                break;
            }
        }
        let mut all = self.outage.filled.borrow_mut();
        if let Some(mut filled) =
            all.get(&name).is_some_and(|filled| filled.at == at).then(|| all.remove(&name)).flatten()
        {
            self.outage.drop_value(&mut filled);
            self.outage.name_bytes.update(|bytes| bytes - name.1.len());
        }
        Ok(())
    }

    pub(super) fn sweep_outage_store(self: &Rc<Self>, now: Instant) {
        let (store, mut recovered) = (&self.outage, Vec::new());
        for (name, filled) in store.filled.borrow_mut().iter_mut() {
            let is_back = !self.upstream.is_out(Some(&name.1));
            if is_back || filled.frame.as_ref().is_some_and(|(_, until)| now >= *until) {
                store.drop_value(filled);
            }
            recovered.extend((is_back && !store.is_tidying.get()).then(|| name.clone()));
        }
        if !recovered.is_empty() {
            store.is_tidying.set(true);
            let cache = self.clone();
            tokio::task::spawn_local(async move {
                for names in recovered.chunks(500) {
                    join_all(names.iter().map(|name| cache.delete_older(name.clone()))).await;
                }
                cache.outage.filled.borrow_mut().shrink_to_fit();
                cache.outage.is_tidying.set(false);
            });
        }
    }
}
