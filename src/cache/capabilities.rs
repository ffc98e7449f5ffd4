//! Asks Redis what a user may do, so that snowshed's additions never make a command fail.

use std::time::Instant;

use super::{Caller, Context, Plan, Step, TxState, scripts};
use crate::{
    command::Command,
    protect::own_keys,
    resp::reply,
    upstream::{Batch, Capabilities, Failure, Lane, Peek, WriteCapabilities},
};

impl Caller {
    /// Never [`Step::Probe`].
    pub async fn plan(&self, command: &Command, mut context: Context) -> Result<(Step, Plan), Failure> {
        loop {
            context.now = Instant::now();
            let mut plan = Plan::default();
            match self.cache.plan(command, &context, &mut plan) {
                // A read must not wait behind the script, which a pause of writes would stop.
                Step::Probe if context.capabilities.peek.is_none() => {
                    context.capabilities.peek = Some(self.probe_peek(command.key()).await?)
                }
                Step::Probe => {
                    context.capabilities.write = Some(self.probe_writes(command, context.db).await?)
                }
                step => return Ok((step, plan)),
            }
        }
    }

    pub(super) async fn peek_allowed(&self, key: &[u8]) -> Result<Option<Peek>, Failure> {
        match self.context(TxState::Alone, Instant::now()).capabilities.peek {
            Some(known) => Ok(known),
            None => self.probe_peek(key).await,
        }
    }

    async fn ask(&self, lane: Lane, key: &[u8], question: &[&[u8]]) -> Result<Vec<u8>, Failure> {
        self.session.ask_aside(lane, Some(key), &Batch::of(question)).await
    }

    async fn probe_peek(&self, key: &[u8]) -> Result<Option<Peek>, Failure> {
        let peek = if !is_forbidden(&self.ask(Lane::Reads, key, &[b"GETRANGE", key, b"0", b"0"]).await?) {
            Some(Peek::Header)
        } else {
            (!is_forbidden(&self.ask(Lane::Reads, key, &[b"GET", key]).await?)).then_some(Peek::Get)
        };
        self.session.current().account.learn(Capabilities { peek: Some(peek), write: None }, Instant::now());
        Ok(peek)
    }

    async fn probe_writes(&self, command: &Command, db: u32) -> Result<WriteCapabilities, Failure> {
        let key = command.keys().find(|key| self.cache.rules().may_be_wrapped(db, key)).unwrap_or_default();
        let lease = own_keys::lease_name(key, self.cache.upstream.is_cluster());
        let answer = self
            .ask(Lane::Main, key, &[b"EVAL", scripts::CAPABILITIES.source().as_bytes(), b"0", key, &lease])
            .await?;
        let capabilities = match reply::integer(&answer) {
            Some(bits @ 1..) => {
                WriteCapabilities { scripts: true, leases: bits & 2 != 0, psetex: bits & 4 != 0 }
            }
            None if !is_forbidden(&answer) => return Ok(WriteCapabilities::default()),
            // Redis checks the permission, and then refuses this TTL.
            _ => WriteCapabilities {
                psetex: !is_forbidden(&self.ask(Lane::Main, key, &[b"PSETEX", key, b"0", b""]).await?)
                    && !is_forbidden(&self.ask(Lane::Main, key, &[b"SETEX", key, b"0", b""]).await?),
                ..WriteCapabilities::default()
            },
        };
        self.session
            .current()
            .account
            .learn(Capabilities { peek: None, write: Some(capabilities) }, Instant::now());
        Ok(capabilities)
    }
}

/// The command itself is, whatever the key.
fn is_forbidden(frame: &[u8]) -> bool {
    reply::mentions(frame, "permissions to run") || reply::mentions(frame, "unknown command")
}
