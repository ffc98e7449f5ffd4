//! Opens the reply to a `GET`, `GETEX` or `MGET`. A hit ends here.

use std::{cell::RefCell, rc::Rc};

use smallvec::SmallVec;

use crate::{
    cache::{
        context::{Context, TxState},
        expiry::{history::KeyHistory, refresh::Kind},
        loader::Loader,
        miss::driver::MissDriver,
        plan::fold::UNREADABLE,
        rules::{ActiveRule, ActiveRules},
        telemetry::Telemetry,
    },
    command::{Class, Command},
    protect::{
        envelope::{self, Lifetime, Stored},
        recent::KeyId,
        refresh::Verdict,
        ttl,
    },
    resp::{Sink, encode, reply},
    stats::Throttle,
    upstream::Upstream,
};

/// What a read has found under one key.
#[derive(Clone, Copy)]
pub enum Found<'a> {
    /// A value with no envelope. This is its whole frame, which is passed on as it is.
    Plain(&'a [u8]),
    /// The value from an envelope.
    Fresh(&'a [u8], Option<Lifetime>),
    /// The value from an envelope that is past its `expire_at`.
    Stale(&'a [u8], Lifetime),
    /// A hot key's value, which Redis is about to drop. One reader is told nil in its place.
    Due(&'a [u8]),
    Nothing,
}

/// One key of a read.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub key: &'a [u8],
    pub rule: Option<&'a Rc<ActiveRule>>,
    pub found: Found<'a>,
    /// Whether Redis itself has replied nil.
    pub is_nil: bool,
    /// Whether the read is a `GETEX`, which renews the TTL.
    is_renewed: bool,
    /// Whether the value is due, but this reader must not be the one to refresh it.
    is_spared: bool,
}

pub type Items<'a> = SmallVec<[Item<'a>; 1]>;

impl<'a> Item<'a> {
    /// Whether the coordinator has to decide what the caller is told.
    #[inline]
    fn needs_coordinator(&self, context: &Context) -> bool {
        context.tx_state == TxState::Alone && self.missed_under().is_some()
    }

    /// The rule that decides what the caller is told, if the key has no fresh value.
    #[inline]
    pub fn missed_under(&self) -> Option<&'a Rc<ActiveRule>> {
        self.rule.filter(|_| !self.is_spared && !matches!(self.found, Found::Plain(_) | Found::Fresh(..)))
    }
}

/// The reply that is given instead of any values.
pub enum ErrorReply<'a> {
    FromRedis(&'a [u8]),
    Unreadable,
}

impl ErrorReply<'_> {
    pub fn reply(&self) -> Vec<u8> {
        match self {
            Self::FromRedis(frame) => frame.to_vec(),
            Self::Unreadable => encode::error_reply(UNREADABLE),
        }
    }
}

/// Judges the values that Redis returns, and counts what their readers are given.
pub struct Lookup<'c> {
    pub rules: &'c RefCell<Rc<ActiveRules>>,
    pub upstream: &'c Upstream,
    pub history: &'c KeyHistory,
    pub misses: &'c Rc<MissDriver>,
    pub loader: &'c Loader,
    pub telemetry: &'c Telemetry,
    pub uncovered_warning: &'c Throttle,
}

impl Lookup<'_> {
    /// Appends the client's reply, unless a protected key has missed and needs a `Read`.
    #[inline]
    pub fn open(&self, command: &Command, frames: &[u8], context: &Context, out: &mut impl Sink) -> bool {
        if command.class != Class::MGet {
            return self.open_one(command.key(), frames, context, out);
        }
        let rules = self.rules.borrow();
        let needs_coordinator = |item: &Item| item.needs_coordinator(context);
        match self.look_until(&rules, command, frames, context, needs_coordinator) {
            Ok(items) if items.last().is_some_and(needs_coordinator) => return false,
            Ok(items) => {
                encode::array(out, items.len());
                items.iter().for_each(|item| self.write_item(item, context, out));
            }
            Err(error) => out.extend_from_slice(&error.reply()),
        }
        true
    }

    /// Does what [`Self::open`] does, for the one key of a `GET`.
    #[inline(always)]
    pub fn open_one(&self, key: &[u8], frame: &[u8], context: &Context, out: &mut impl Sink) -> bool {
        match self.look_at(&self.rules.borrow(), key, frame, false, context) {
            Ok(item) if item.needs_coordinator(context) => return false,
            Ok(item) => self.write_item(&item, context, out),
            Err(error) => out.extend_from_slice(&error.reply()),
        }
        true
    }

    /// Judges what Redis has returned for each of the command's keys.
    pub fn look<'a>(
        &self,
        rules: &'a ActiveRules,
        command: &'a Command,
        frames: &'a [u8],
        context: &Context,
    ) -> Result<Items<'a>, ErrorReply<'a>> {
        self.look_until(rules, command, frames, context, |_| false)
    }

    #[inline]
    fn look_until<'a>(
        &self,
        rules: &'a ActiveRules,
        command: &'a Command,
        frames: &'a [u8],
        context: &Context,
        is_last: impl Fn(&Item) -> bool,
    ) -> Result<Items<'a>, ErrorReply<'a>> {
        let mut values = match command.class {
            Class::MGet => Some(reply::elements(frames).ok_or(ErrorReply::FromRedis(frames))?),
            _ => None,
        };
        let mut items = Items::with_capacity(command.positions.len());
        for key in command.keys() {
            let frame = values.as_mut().map_or(frames, |values| values.take_frames(1));
            let mut item = self.look_at(rules, key, frame, command.positions.len() > 1, context)?;
            item.is_renewed = command.class == Class::GetEx;
            // Another `GETEX` is another caller's on a shared connection, and may have the old value.
            if let (Found::Stale(_, old), false) = (item.found, item.is_renewed)
                && self.history.has_failed_to_renew(key, old, context)
            {
                item.found = Found::Nothing;
            }
            items.push(item);
            if is_last(&item) {
                break;
            }
        }
        Ok(items)
    }

    #[inline(always)]
    fn look_at<'a>(
        &self,
        rules: &'a ActiveRules,
        key: &'a [u8],
        frame: &'a [u8],
        is_one_of_many: bool,
        context: &Context,
    ) -> Result<Item<'a>, ErrorReply<'a>> {
        let rule = rules.find(context.db, key);
        let (mut found, value) = match reply::bulk(frame).map(envelope::open) {
            None if reply::is_nil(frame) => (Found::Nothing, &[][..]),
            None => return Err(ErrorReply::FromRedis(frame)),
            Some(Stored::Unreadable) => return Err(ErrorReply::Unreadable),
            Some(Stored::Plain(value)) => (Found::Plain(frame), value),
            Some(Stored::Wrapped(header, value)) => {
                rule.inspect(|rule| rule.note_envelope(context.now));
                let judge = |lifetime| self.judge_age(rule.map(Rc::as_ref), key, value, lifetime, context);
                (header.lifetime.map_or(Found::Fresh(value, None), judge), value)
            }
        };
        let mut is_spared = false;
        if let Some(rule) = rule.filter(|_| !matches!(found, Found::Nothing)) {
            let id = self.history.id(context.db, key);
            if rule.jitter.early {
                self.history.note_hit(id, is_one_of_many, context);
            }
            let may_be_due = rule.refreshes_early() && !matches!(found, Found::Stale(..));
            if may_be_due && !ttl::is_counter(value) && self.is_due(rule, id, key, rule.fill_nx, context) {
                found = Found::Due(value);
                is_spared = rule.is_marker(value) || self.misses.refresh.is_promised(id, context.now);
            } else if self.misses.expects_second_look(id, context.connection) {
                found = Found::Due(value);
            }
        }
        Ok(Item { key, rule, found, is_nil: reply::is_nil(frame), is_renewed: false, is_spared })
    }

    /// Counts a read that found a value, and says whether the key is due for an early refresh.
    /// `needs_script` says that its fill would not overwrite the old value, so that a script must remove that.
    #[inline(always)]
    pub fn is_due(
        &self,
        rule: &Rc<ActiveRule>,
        id: KeyId,
        key: &[u8],
        needs_script: bool,
        context: &Context,
    ) -> bool {
        let verdict = self.misses.refresh.note_read(id, context.sent, context.now);
        if verdict == Verdict::LookUp {
            self.look_up_ttl(rule, id, key, needs_script, context);
        }
        verdict == Verdict::Due
    }

    #[cold]
    fn look_up_ttl(
        &self,
        rule: &Rc<ActiveRule>,
        id: KeyId,
        key: &[u8],
        needs_script: bool,
        context: &Context,
    ) {
        let (refresh, &Context { db, now, .. }) = (&self.misses.refresh, context);
        // A shape that has never been seen filled may be no cached copy at all.
        let fill_time = self.misses.fill_time(rule, key, now);
        let is_resting = rule.state.lookups_rest_until.get().is_some_and(|until| now < until);
        if fill_time.is_zero() || is_resting || refresh.kind(id, now) != Kind::Copy {
            return;
        }
        let reader = match rule.state.last_reader() {
            Some(account) => self.upstream.identity(&account, db, false),
            None => self.upstream.own_identity(db),
        };
        if !(needs_script && reader.account.permissions.has_lacked_scripts()) {
            let (refresh, rule, key) = (refresh.clone(), rule.clone(), key.to_vec());
            tokio::task::spawn_local(
                async move { refresh.look_up(id, &key, &rule, &reader, fill_time).await },
            );
        }
    }

    #[inline(always)]
    fn judge_age<'a>(
        &self,
        rule: Option<&ActiveRule>,
        key: &[u8],
        value: &'a [u8],
        lifetime: Lifetime,
        context: &Context,
    ) -> Found<'a> {
        let time = self.upstream.time_at(key, context.now);
        let Some(rule) = rule else {
            if self.uncovered_warning.allows(context.now) {
                tracing::warn!(
                    "a key that no rule covers is in an envelope; run `snowshed unwrap` for such keys"
                );
            }
            let is_valid = time <= lifetime.expire_at || lifetime.ends_at_ttl();
            return if is_valid { Found::Fresh(value, Some(lifetime)) } else { Found::Nothing };
        };
        if rule.is_outdated(context.db, key, &lifetime) {
            Found::Nothing
        } else if time <= lifetime.expire_at || rule.observe && lifetime.ends_at_ttl() {
            // A rule that only observes refreshes nothing early.
            Found::Fresh(value, Some(lifetime))
        } else if (lifetime.ends_at_ttl() || time <= ttl::served_until(rule, lifetime))
            && !rule.is_marker(value)
        {
            Found::Stale(value, lifetime)
        } else {
            Found::Nothing
        }
    }

    /// Writes a hit as its value, and anything else as nil.
    #[inline(always)]
    pub fn write_item(&self, item: &Item, context: &Context, out: &mut impl Sink) {
        let see = |is_miss| self.telemetry.see_read(context.db, item.key, item.rule, is_miss);
        let lifetime = match item.found {
            Found::Plain(frame) => {
                out.extend_from_slice(frame);
                None
            }
            Found::Fresh(value, lifetime) => {
                encode::bulk(out, value);
                lifetime
            }
            Found::Due(value) => return self.write_due(item, value, context, out),
            // A transaction takes no lease, so it has no reason to be told nil early.
            Found::Stale(value, lifetime) if lifetime.ends_at_ttl() && context.tx_state != TxState::Alone => {
                return self.write_due(item, value, context, out);
            }
            Found::Stale(..) | Found::Nothing => {
                if let (Found::Stale(_, old), true) = (item.found, item.is_renewed) {
                    self.history.note_failed_to_renew(item.key, old, context);
                }
                if let Some(rule) = item.rule {
                    rule.counters().misses.add_one();
                    if context.tx_state != TxState::Alone {
                        self.misses.note_unprotected(rule, item.key, context.now);
                    }
                }
                see(true);
                return out.extend_from_slice(encode::nil(context.resp3));
            }
        };
        see(false);
        if let Some(rule) = item.rule {
            self.note_hit(rule, item.key, lifetime, context);
        }
    }

    /// The coordinator is not told of this hit, since that would end the lease of the key's refresh.
    fn write_due(&self, item: &Item, value: &[u8], context: &Context, out: &mut impl Sink) {
        item.rule.inspect(|rule| rule.counters().hits.add_one());
        self.telemetry.see_read(context.db, item.key, item.rule, false);
        encode::bulk(out, value);
    }

    #[inline(always)]
    fn note_hit(&self, rule: &Rc<ActiveRule>, key: &[u8], lifetime: Option<Lifetime>, context: &Context) {
        rule.counters().hits.add_one();
        self.misses.note_hit(|| self.history.id(context.db, key), context.now);
        if let Some(lifetime) = lifetime.filter(|_| rule.loader.is_some()) {
            self.loader.note_read(self.history.id(context.db, key), context.db, key, lifetime, context.now);
        }
    }
}
