//! What is done to a command's keys in a round trip of its own, on a shared connection.

use std::{rc::Rc, time::Instant};

use futures_util::future::OptionFuture;

use crate::{
    cache::{
        miss::voids,
        plan::{
            capabilities::PermissionChecker,
            fold::{cannot_unwrap, envelope_in},
            steps::write_peeks,
            treatment::Treatment,
        },
        scripts::Call,
    },
    resp::reply::{self, Frames},
    upstream::{Batch, Failure, Identity, Lane, Session, Upstream},
};

pub struct Envelopes<'c> {
    pub upstream: &'c Rc<Upstream>,
    pub session: &'c Session,
}

impl Envelopes<'_> {
    /// Unwraps the keys ahead of a `WATCH` or an `EXEC`.
    /// The error is the reply to give if an envelope remains that `needed` would have removed.
    pub async fn clear(
        self,
        db: u32,
        keys: &[&[u8]],
        needed: Treatment,
    ) -> Result<Result<(), Vec<u8>>, Failure> {
        let identity = self.upstream.identity(&self.session.identity().account, db, false);
        if self.finds_envelope(&identity, keys, needed.max(Treatment::Unwrap)).await? {
            // A purge alone would leave an envelope that may expire before the command runs.
            let outcome = self.treat(&identity, keys, Treatment::Unwrap).await?;
            let remains = needed == Treatment::UnwrapAll || outcome.is_err();
            if remains && self.finds_envelope(&identity, keys, needed).await? {
                return Ok(outcome.and(Err(cannot_unwrap(b"not allowed"))));
            }
        }
        Ok(Ok(()))
    }

    /// Tells the fleet that a transaction deletes these keys, which in a Cluster share a slot.
    pub async fn void_leases(self, db: u32, keys: &[&[u8]]) {
        let (upstream, in_cluster) = (self.upstream, self.upstream.is_cluster());
        let identity = upstream.identity(&self.session.identity().account, db, false);
        let mut found = Vec::new();
        if keys.len() >= voids::WORTH_A_SEARCH {
            let mut search = Batch { frames: 1, ..Batch::default() };
            voids::write_search(&mut search.bytes, keys.iter().copied(), in_cluster);
            found =
                upstream.exchange(&identity, Lane::Main, Some(keys[0]), &search).await.unwrap_or_default();
        }
        OptionFuture::from(voids::void_found(upstream, identity, keys.iter().copied(), &found)).await;
    }

    /// Whether any of the keys holds an envelope that the treatment would change.
    pub async fn finds_envelope(
        &self,
        identity: &Identity,
        keys: &[&[u8]],
        treatment: Treatment,
    ) -> Result<bool, Failure> {
        let Some(&first) = keys.first() else { return Ok(false) };
        let frames = self.peek_at(identity, keys).await?;
        let time = self.upstream.time_at(first, Instant::now());
        Ok(Frames(&frames).filter_map(envelope_in).any(|seen| treatment.would_change(seen, time)))
    }

    pub async fn finds_string(&self, identity: &Identity, keys: &[&[u8]]) -> Result<bool, Failure> {
        let frames = self.peek_at(identity, keys).await?;
        Ok(frames.is_empty() || Frames(&frames).filter_map(reply::bulk).any(|start| !start.is_empty()))
    }

    /// Reads each key's header. The result is empty if the user may not read strings.
    async fn peek_at(&self, identity: &Identity, keys: &[&[u8]]) -> Result<Vec<u8>, Failure> {
        let Some(&first) = keys.first() else { return Ok(Vec::new()) };
        let Some(peek) = PermissionChecker(self.session).peek(first).await? else { return Ok(Vec::new()) };
        let mut batch = Batch { frames: keys.len() as u32, ..Batch::default() };
        write_peeks(&mut batch.bytes, keys.iter().copied(), peek);
        self.upstream.exchange(identity, Lane::Reads, Some(first), &batch).await
    }

    pub async fn treat(
        &self,
        identity: &Identity,
        keys: &[&[u8]],
        treatment: Treatment,
    ) -> Result<Result<(), Vec<u8>>, Failure> {
        // This may run long before the command, so it must not leave a bare value that starts with the magic.
        let (script, arguments) = treatment.min(Treatment::Unwrap).script();
        let batch = script.batch(Call::Whole, keys, arguments);
        let outcome = self.upstream.exchange(identity, Lane::Main, keys.first().copied(), &batch).await?;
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
