//! Takes in what came of a command, whichever way it was sent: a write is noted, and an outage answered.

use std::time::Instant;

use super::writes;
use crate::{
    cache::{
        Cache,
        context::{Context, TxState},
    },
    command::{Class, Command},
    protect::coordinator::Effect,
    resp::reply,
    upstream::{Failure, Node, Session},
};

pub struct Completion<'c> {
    pub cache: &'c Cache,
    pub session: &'c Session,
}

pub enum Settled {
    Served,
    /// Redis serves no key for now. This has the reply to give in place of its error, if a rule allows one.
    Outage(Option<Vec<u8>>),
}

impl Settled {
    pub fn in_outage(self) -> Option<Vec<u8>> {
        if let Self::Outage(answer) = self { answer } else { None }
    }
}

impl Completion<'_> {
    /// Takes in the folded reply to a command that was sent at `sent`.
    #[inline]
    pub fn settle(&self, command: &Command, reply: &[u8], context: &Context, sent: Instant) -> Settled {
        self.evict_copies(command, context.now);
        if !(reply::is_error(reply) && Node::is_outage_reply(reply)) {
            if command.writes && (command.class == Class::Flush || !self.cache.misses.coordinator().is_idle())
            {
                writes::note_write(self.cache, command, reply, context, sent);
            }
            if command.writes && self.cache.rules().has_fence() {
                self.cache.fencer().note_write(
                    command,
                    reply,
                    &self.cache.rules(),
                    &self.session.current(),
                    context,
                );
            }
            self.cache.outage.note_acknowledged(context.db, command);
            return Settled::Served;
        }
        // A script may have made the error up.
        let key = command.keys().next().filter(|_| command.class != Class::Script);
        if let Some(node) = key.and_then(|key| self.cache.upstream.node_for(Some(key))) {
            node.note_outage_reply(reply, self.session.identity(), command.key());
        }
        Settled::Outage(self.answer_in_outage(command, context))
    }

    /// What a client is told after a command got no reply.
    pub async fn recover(
        &self,
        command: &Command,
        context: Context,
        failure: Failure,
    ) -> Result<Vec<u8>, Failure> {
        self.evict_copies(command, Instant::now());
        self.cache.upstream.router.check_health(command.keys().next()).await;
        if !self.cache.upstream.is_any_breaker_open() {
            writes::note_lost_write(self.cache, command, &context);
        }
        let answer = self.answer_in_outage(command, &context).ok_or(failure)?;
        Ok(Box::pin(self.cache.outage.add_replica_values(&self.session.identity(), command, answer)).await)
    }

    /// Counts a read whose client gets an error or is disconnected, because Redis is down.
    #[cold]
    pub fn count_failed_read(&self, command: &Command) {
        let (rules, db) = (self.cache.rules(), self.session.current().db);
        for key in command.keys().filter(|_| command.is_lookup()) {
            self.cache.telemetry.see_failed_read(db, key, rules.find(db, key));
        }
    }

    #[inline]
    fn evict_copies(&self, command: &Command, now: Instant) {
        if command.writes
            && let Some(local) = &*self.cache.local()
        {
            local.evict(command, now);
        }
    }

    fn answer_in_outage(&self, command: &Command, context: &Context) -> Option<Vec<u8>> {
        let (cache, identity, now) = (self.cache, self.session.identity(), Instant::now());
        let awaits_fill = |key: &[u8]| {
            cache.misses.coordinator().expects_fill(cache.key_id(identity.db, key), context.connection, now)
        };
        let reply = match context.tx_state {
            TxState::Alone => cache.outage.answer(&identity, command, awaits_fill, now),
            _ => None,
        };
        if reply.is_none() {
            cache.outage.evict(identity.db, command);
        } else if command.writes {
            for key in command.keys() {
                let id = cache.key_id(identity.db, key);
                cache.misses.note_write(id, context.connection, now, Effect::Stored, now);
            }
        }
        reply
    }
}
