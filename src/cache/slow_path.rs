//! Runs one command step by step, where the pipelined path cannot finish it in one round trip.

use std::time::Instant;

use futures_util::future::{join, join_all};

use super::{
    caller::Caller,
    capabilities::Prober,
    context::{Context, TxState},
    fold::{Folded, cannot_unwrap, envelope_in, withheld},
    invalidation,
    plan::{Plan, Step, Treatment, write_peeks, write_void},
    scripts::{self, Call},
    split::Split,
    writes,
};
use crate::{
    command::{Class, Command},
    protect::{coordinator::Effect, own_keys::lease_name},
    resp::{
        Request, encode,
        reply::{self, Frames},
    },
    upstream::{Batch, Failure, Identity, Lane, Node, Peek},
};

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";
/// Of more leases than this, few exist, and it is cheaper to ask first.
const LEASES_AT_ONCE: usize = 64;

impl Caller {
    /// The command's reply; that of a lookup is still to be opened.
    pub async fn execute(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let (upstream, identity, rules) =
            (&self.cache.upstream, self.session.identity(), self.cache.rules().clone());
        if invalidation::rules_of(&rules, identity.db, command).next().is_none() {
            return self.execute_in_parts(command, tx_state).await;
        }
        let changes = Box::pin(invalidation::learn_changes(upstream, &identity, &rules, command));
        let steps = Box::pin(self.execute_in_parts(command, tx_state));
        if !command.is_read() {
            changes.await;
            return steps.await;
        }
        let reply = join(changes, steps).await.1?;
        Box::pin(invalidation::remove_outdated(upstream, &identity, &rules, command, &reply)).await;
        Ok(reply)
    }

    async fn execute_in_parts(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let Some(split) = Split::of(&self.cache.upstream, command) else {
            return self.execute_whole(command, tx_state).await;
        };
        let parts = split.parts().map(async |part| self.execute_whole(&part, tx_state).await);
        Ok(split.merge(&join_all(parts).await.into_iter().collect::<Result<Vec<_>, _>>()?))
    }

    async fn execute_whole(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let (cache, sent) = (&self.cache, Instant::now());
        let attempt = async {
            cache.outage.delete_outdated(self.session.identity().db, command).await?;
            self.attempt(command, tx_state).await
        };
        match attempt.await {
            Ok(reply) if Node::is_outage_reply(&reply) => {
                Ok(self.note_outage_reply(command, tx_state, reply))
            }
            Ok(reply) => {
                writes::acknowledged(cache, command, &reply, &self.context(tx_state, Instant::now()), sent);
                Ok(reply)
            }
            Err(failure) => self.recover(command, tx_state, failure).await,
        }
    }

    /// What a client is told after a command got no reply.
    pub async fn recover(
        &self,
        command: &Command,
        tx_state: TxState,
        failure: Failure,
    ) -> Result<Vec<u8>, Failure> {
        if let Some(local) = self.cache.local().as_ref().filter(|_| command.writes) {
            local.evict(command, Instant::now());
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

    fn answer_in_outage(&self, command: &Command, tx_state: TxState) -> Option<Vec<u8>> {
        let (cache, identity, now) = (&self.cache, self.session.identity(), Instant::now());
        let awaits_fill = |key: &[u8]| {
            cache.misses.coordinator().expects_fill(cache.key_id(identity.db, key), self.id, now)
        };
        let reply = match tx_state {
            TxState::Alone => cache.outage.answer(&cache.rules(), &identity, command, awaits_fill, now),
            _ => None,
        };
        if reply.is_none() {
            cache.outage.evict(identity.db, command);
        } else if command.writes {
            for key in command.keys() {
                cache.misses.note_write(cache.key_id(identity.db, key), self.id, now, Effect::Stored, now);
            }
        }
        reply
    }

    async fn attempt(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let context = Context { is_slow_path: true, ..self.context(tx_state, Instant::now()) };
        let plan = self.plan_after_probes(command, context).await?;
        let treatment = match plan.check() {
            Some(treatment) => treatment,
            None => match self.run(&plan, command, tx_state).await? {
                Ok(reply) => return Ok(reply),
                Err(treatment) => treatment,
            },
        };
        let remedies = match self.remedies(command, treatment, plan.bare(), tx_state).await? {
            Ok(remedies) => remedies,
            Err(refusal) => return Ok(refusal),
        };
        for plan in remedies {
            if let Ok(reply) = self.run(&plan, command, tx_state).await? {
                return Ok(reply);
            }
        }
        Ok(withheld())
    }

    /// The plans to try in turn, or the reply if there is none.
    async fn remedies(
        &self,
        command: &Command,
        treatment: Treatment,
        mut bare: Plan,
        tx_state: TxState,
    ) -> Result<Result<Vec<Plan>, Vec<u8>>, Failure> {
        if command.class == Class::GetRange {
            bare.steps.insert(0, Step::Peek(Peek::Range));
            return Ok(Ok(vec![bare]));
        }
        let identity = self.session.identity();
        let keys: Vec<_> = bare.keys.iter().map(|&at| command.request.arg(at as usize)).collect();
        let treated = |is_atomic| {
            let mut plan = bare.clone();
            plan.treat(treatment, is_atomic, self.cache.upstream.is_cluster(), Call::Whole);
            plan
        };
        let atomic_first = || match tx_state == TxState::Alone && command.class != Class::Blocking {
            true => vec![treated(true), treated(false)],
            false => vec![treated(false)],
        };
        let may_script = identity.account.permissions.at(Instant::now()).write.map(|it| it.scripts);
        let is_in_the_way = self.finds_envelope(&identity, &keys, treatment).await?;
        if !is_in_the_way && command.class == Class::Blocking && self.finds_string(&identity, &keys).await? {
            // Sent again, it would wait for the element that it has just passed up.
            return Ok(Err(encode::error_reply(WRONG_TYPE)));
        }
        match (is_in_the_way, may_script) {
            (false, _) if treatment <= Treatment::Purge || may_script != Some(true) => {}
            // Purging ahead of a fill would leave its readers without the stale value for a moment.
            (true, Some(true)) if treatment <= Treatment::Purge && matches!(command.class, Class::Set(_)) => {
                return Ok(Ok(atomic_first()));
            }
            _ => match self.treat(&identity, &keys, treatment).await? {
                Ok(()) => return Ok(Ok(atomic_first())),
                // A replica refuses the command too, in its own words.
                Err(refusal) if command.writes && reply::mentions(&refusal, "READONLY") => {}
                Err(refusal) if is_in_the_way => return Ok(Err(refusal)),
                Err(_) => {}
            },
        }
        if command.looks_into_strings()
            && let Some(peek) = Prober(&self.session).peek(command.key()).await?
        {
            bare.witness(command, treatment, peek, false);
        }
        Ok(Ok(vec![bare]))
    }

    async fn run(
        &self,
        plan: &Plan,
        command: &Command,
        tx_state: TxState,
    ) -> Result<Result<Vec<u8>, Treatment>, Failure> {
        let writes = command.writes || plan.steps.iter().any(|step| matches!(step, Step::Treat(..)));
        let frames = self.session.exchange(command.keys().next(), &plan.batch(command), writes).await?;
        Ok(match self.fold(plan, command, &frames, &self.context(tx_state, Instant::now())) {
            Folded::Reply(reply) => Ok(reply.into_owned()),
            Folded::Retry(treatment) => Err(treatment),
        })
    }

    /// Unwraps the keys ahead of a `WATCH` or an `EXEC`, on a shared connection.
    /// The error is the reply to give if an envelope remains that `needed` would have removed.
    pub async fn clear_envelopes(
        &self,
        db: u32,
        keys: &[&[u8]],
        needed: Treatment,
    ) -> Result<Result<(), Vec<u8>>, Failure> {
        let identity = self.cache.upstream.identity(&self.session.identity().account, db, false);
        if self.finds_envelope(&identity, keys, needed.max(Treatment::Unwrap)).await? {
            let outcome = self.treat(&identity, keys, needed).await?;
            let remains = needed == Treatment::Lift || outcome.is_err();
            if remains && self.finds_envelope(&identity, keys, needed).await? {
                return Ok(outcome.and(Err(cannot_unwrap(b"not allowed"))));
            }
            if needed == Treatment::Purge && outcome.is_ok() {
                // It might expire before the command runs.
                return self.treat(&identity, keys, Treatment::Unwrap).await;
            }
        }
        Ok(Ok(()))
    }

    /// Tells the fleet that a transaction deletes these keys. Like any lease, that is only a hint.
    pub async fn void_leases(&self, db: u32, keys: &[&[u8]]) {
        let upstream = &self.cache.upstream;
        let (identity, in_cluster) =
            (upstream.identity(&self.session.identity().account, db, false), upstream.is_cluster());
        let ask = async |batch| upstream.exchange(&identity, Lane::Main, keys.first().copied(), &batch).await;
        let void = async |some: &[&[u8]]| {
            if keys.len() > LEASES_AT_ONCE {
                let leases: Vec<_> = some.iter().map(|key| lease_name(key, in_cluster)).collect();
                if ask(Batch::from(&Request::new(b"EXISTS", &leases))).await.is_ok_and(|it| it == b":0\r\n") {
                    return;
                }
            }
            let mut batch = Batch { frames: some.len() as u32, ..Batch::default() };
            some.iter().for_each(|key| write_void(&mut batch.bytes, key, in_cluster));
            drop(ask(batch).await);
        };
        join_all(keys.chunks(LEASES_AT_ONCE).map(void)).await;
    }

    /// Whether any of the keys holds an envelope that the treatment would change.
    async fn finds_envelope(
        &self,
        identity: &Identity,
        keys: &[&[u8]],
        treatment: Treatment,
    ) -> Result<bool, Failure> {
        let Some(&first) = keys.first() else { return Ok(false) };
        let frames = self.peek_at(identity, keys).await?;
        let time = self.cache.upstream.time_at(first, Instant::now());
        Ok(Frames(&frames).filter_map(envelope_in).any(|seen| treatment.would_change(seen, time)))
    }

    async fn finds_string(&self, identity: &Identity, keys: &[&[u8]]) -> Result<bool, Failure> {
        let frames = self.peek_at(identity, keys).await?;
        Ok(frames.is_empty() || Frames(&frames).filter_map(reply::bulk).any(|start| !start.is_empty()))
    }

    /// A frame for each key, or none if the user may not read strings.
    async fn peek_at(&self, identity: &Identity, keys: &[&[u8]]) -> Result<Vec<u8>, Failure> {
        let Some(&first) = keys.first() else { return Ok(Vec::new()) };
        let Some(peek) = Prober(&self.session).peek(first).await? else { return Ok(Vec::new()) };
        let mut batch = Batch { frames: keys.len() as u32, ..Batch::default() };
        write_peeks(&mut batch.bytes, keys.iter().copied(), peek);
        self.cache.upstream.exchange(identity, Lane::Reads, Some(first), &batch).await
    }

    async fn treat(
        &self,
        identity: &Identity,
        keys: &[&[u8]],
        treatment: Treatment,
    ) -> Result<Result<(), Vec<u8>>, Failure> {
        let mut batch = Batch { frames: 1, ..Batch::default() };
        scripts::TREAT.write(&mut batch.bytes, Call::Whole, keys.iter().copied(), &[treatment.name()]);
        let outcome =
            self.cache.upstream.exchange(identity, Lane::Main, keys.first().copied(), &batch).await?;
        if !reply::is_error(&outcome) {
            return Ok(Ok(()));
        }
        // The user may have lost its scripts. A refusal of one key, or a replica's, says nothing of the kind.
        let permissions = &identity.account.permissions;
        if reply::mentions(&outcome, " run ")
            && permissions.at(Instant::now()).write.is_some_and(|it| it.scripts)
        {
            permissions.forget();
        }
        Ok(Err(cannot_unwrap(&outcome)))
    }
}
