//! Runs one command step by step, where the pipelined path cannot finish it in one round trip.

use std::time::Instant;

use futures_util::future::{OptionFuture, join, join_all};

use super::{commands::Commands, completion::Completion, envelopes::Envelopes};
use crate::{
    cache::{
        Cache,
        context::{Context, TxState},
        invalidated_by,
        plan::{
            capabilities::PermissionChecker,
            fold::{Folded, withheld},
            split::Split,
            steps::{Form, Plan, Step},
            treatment::Treatment,
        },
        scripts::Call,
    },
    command::{Class, Command},
    resp::{encode, reply},
    upstream::{Failure, Peek, Session},
};

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";

pub struct SlowPath<'c> {
    pub cache: &'c Cache,
    pub session: &'c Session,
    pub connection: u64,
}

impl SlowPath<'_> {
    /// Runs the command and returns its reply. The values of a lookup are still to be opened.
    pub async fn execute(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let (upstream, identity, rules) =
            (&self.cache.upstream, self.session.identity(), self.cache.rules().clone());
        if invalidated_by::rules_of(&rules, identity.db, command).next().is_none() {
            return self.execute_in_parts(command, tx_state).await;
        }
        let changes = Box::pin(invalidated_by::learn_changes(upstream, &identity, &rules, command));
        let steps = Box::pin(self.execute_in_parts(command, tx_state));
        if !command.is_read() {
            changes.await;
            return steps.await;
        }
        let reply = join(changes, steps).await.1?;
        Box::pin(invalidated_by::remove_outdated(upstream, &identity, &rules, command, &reply)).await;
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
        let (cache, sent) = (self.cache, Instant::now());
        let attempt = async {
            cache.outage.delete_outdated(self.session.identity().db, command).await?;
            self.attempt(command, tx_state).await
        };
        let completion = Completion { cache, session: self.session };
        let (outcome, context) = (attempt.await, self.context(tx_state));
        match outcome {
            Ok(reply) => Ok(completion.settle(command, &reply, &context, sent).in_outage().unwrap_or(reply)),
            Err(failure) => completion.recover(command, context, failure).await,
        }
    }

    fn context(&self, tx_state: TxState) -> Context {
        Context::new(self.session, self.connection, tx_state, Instant::now())
    }

    fn commands(&self) -> Commands<'_> {
        Commands { cache: self.cache, session: self.session }
    }

    async fn attempt(&self, command: &Command, tx_state: TxState) -> Result<Vec<u8>, Failure> {
        let context = Context { is_slow_path: true, ..self.context(tx_state) };
        let plan = self.commands().plan_after_asking(command, context).await?;
        let treatment = match plan.check() {
            Some(treatment) => treatment,
            None => match self.run(&plan, command, tx_state).await? {
                Ok(reply) => return Ok(reply),
                Err(treatment) => treatment,
            },
        };
        let remedies = match self.remedies(command, treatment, plan.without_precautions(), tx_state).await? {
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
        let (identity, envelopes) =
            (self.session.identity(), Envelopes { upstream: &self.cache.upstream, session: self.session });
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
        let is_in_the_way = envelopes.finds_envelope(&identity, &keys, treatment).await?;
        if !is_in_the_way
            && command.class == Class::Blocking
            && envelopes.finds_string(&identity, &keys).await?
        {
            // Sent again, it would wait for the element that it has just passed up.
            return Ok(Err(encode::error_reply(WRONG_TYPE)));
        }
        match (is_in_the_way, may_script) {
            (false, _) if treatment.only_purges() || may_script != Some(true) => {}
            // Purging ahead of a fill would leave its readers without the stale value for a moment.
            (true, Some(true)) if treatment.only_purges() && matches!(command.class, Class::Set(_)) => {
                return Ok(Ok(atomic_first()));
            }
            _ => match envelopes.treat(&identity, &keys, treatment).await? {
                Ok(()) => return Ok(Ok(atomic_first())),
                // A replica refuses the command too, in its own words.
                Err(refusal) if command.writes && reply::mentions(&refusal, "READONLY") => {}
                Err(refusal) if is_in_the_way => return Ok(Err(refusal)),
                Err(_) => {}
            },
        }
        if command.looks_into_strings()
            && let Some(peek) = PermissionChecker(self.session).peek(command.key()).await?
        {
            bare.add_peeks(command, treatment, peek, false);
        }
        Ok(Ok(vec![bare]))
    }

    async fn run(
        &self,
        plan: &Plan,
        command: &Command,
        tx_state: TxState,
    ) -> Result<Result<Vec<u8>, Treatment>, Failure> {
        let writes = command.writes || plan.treatment().is_some();
        let (key, sent) = (command.keys().next(), Instant::now());
        let mut frames = self.session.exchange(key, &plan.batch(command), writes).await?;
        if let &Form::Stamped(stamp, Call::ByHash) = plan.form()
            && reply::is_error(plan.own_frame(&frames))
        {
            let mut whole = plan.clone();
            whole.replace_form(Form::Stamped(stamp, Call::Whole));
            frames = self.session.exchange(key, &whole.batch(command), writes).await?;
        }
        OptionFuture::from(self.commands().void_found_leases(plan, command, &frames)).await;
        Ok(match self.commands().fold(plan, command, &frames, &Context { sent, ..self.context(tx_state) }) {
            Folded::Reply(reply) => Ok(reply.into_owned()),
            Folded::Retry(treatment) => Err(treatment),
        })
    }
}
