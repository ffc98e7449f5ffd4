//! The nils that this sidecar has given for one subject, and that no write has answered yet.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::event::{Origin, ReadId};

const MAX_GRANTS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct NilGrant {
    pub origin: Origin,
    pub at: Instant,
    /// Whose permit a write frees.
    pub read: ReadId,
    /// That of the lease's record, if Redis has one.
    pub epoch: Option<u64>,
    /// The key has been deleted or filled since.
    pub is_void: bool,
    /// Its caller was given it at once, and no other nil with it.
    pub is_alone: bool,
}

/// What `fence` does with a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fence {
    /// It answers no nil.
    NotAFill,
    /// Redis has no record of the lease, and nothing here speaks against the fill.
    Store,
    /// Only if the lease's record still has this epoch.
    StoreIf(u64),
    /// It may answer a repeated nil, so only if the key has not been deleted since its fill.
    Replace,
    Drop,
}

#[derive(Default)]
pub struct Nils {
    /// The oldest first.
    grants: SmallVec<[NilGrant; 1]>,
    /// Those past the bound.
    unlisted: usize,
    newest: Option<Instant>,
    /// Since when one of them may have led to an outdated row. Callers are anonymous, so it could be
    /// any, until all are answered.
    doubted: Option<Instant>,
    repeats: Option<Repeats>,
    /// The age of the oldest when the first write came during this doubt.
    took: Option<Duration>,
    abandoned: Option<Abandoned>,
}

/// Nils in doubt whose connections have closed. Only a caller that connects for each command could
/// still answer one, and so only a write on a connection that has had no nil.
#[derive(Clone, Copy)]
struct Abandoned {
    newest: Instant,
    /// The connection that has last answered its own.
    filler: Option<u64>,
}

/// Nils that were taken for a caller's second. Mostly no write answers them, so they put no fill in
/// doubt. But on a pooled or shared connection, each may have been another caller's first.
#[derive(Clone, Copy)]
struct Repeats {
    count: usize,
    newest: Instant,
    /// A fill from their time has been dropped.
    are_void: bool,
}

impl Nils {
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty() && self.unlisted == 0
    }

    pub fn newest(&self) -> Option<Instant> {
        self.newest.filter(|_| !self.is_empty())
    }

    pub fn doubted_since(&self) -> Option<Instant> {
        self.doubted
    }

    /// How long those in doubt take to be answered. A dropped fill is timed nowhere else.
    pub fn took(&self) -> Option<Duration> {
        self.took
    }

    pub fn oldest_valid(&self) -> Option<Instant> {
        self.grants.iter().find(|grant| !grant.is_void).map(|grant| grant.at)
    }

    /// The nil that a fill on this connection surely answers. With a pool it often comes on a connection
    /// that got another, and the older of several may be a failed query's, or a caller's that read again.
    pub fn surely_answered(&self, connection: u64, is_pooled: bool) -> Option<Instant> {
        let mut valid = self.grants.iter().filter(|grant| !grant.is_void);
        let oldest = valid.next()?;
        match valid.next() {
            None => Some(oldest.at),
            _ if !is_pooled && oldest.origin.connection == connection => {
                self.on(connection).map(|own| own.at)
            }
            _ => None,
        }
    }

    pub fn len(&self) -> usize {
        self.grants.len() + self.unlisted
    }

    /// The latest on this connection.
    pub fn on(&self, connection: u64) -> Option<&NilGrant> {
        self.grants.iter().rfind(|grant| grant.origin.connection == connection)
    }

    pub fn add(&mut self, grant: NilGrant) {
        if grant.is_void || self.grants.first().is_some_and(|first| first.epoch != grant.epoch) {
            self.doubted = self.doubted.or(Some(grant.at));
        }
        self.newest = Some(grant.at);
        // This one's fill may be taken for theirs.
        self.repeats.iter_mut().for_each(|repeats| repeats.are_void = false);
        if self.grants.len() < MAX_GRANTS {
            self.grants.push(grant);
        } else {
            self.unlisted += 1;
        }
    }

    pub fn add_repeat(&mut self, now: Instant) {
        let count = self.repeats.map_or(0, |repeats| repeats.count) + 1;
        self.repeats = Some(Repeats { count, newest: now, are_void: false });
    }

    pub fn void_repeats(&mut self) {
        self.repeats.iter_mut().for_each(|repeats| repeats.are_void = true);
    }

    /// Those that were given until `moment` may be answered with a row that is no longer current.
    pub fn outdate(&mut self, moment: Instant) {
        for grant in self.grants.iter_mut().take_while(|grant| grant.at <= moment) {
            grant.is_void = true;
            self.doubted = self.doubted.or(Some(moment));
        }
    }

    /// Ends a doubt that began by `moment`, if the callers that it concerns have gone.
    pub fn abandon(&mut self, moment: Instant, is_open: impl Fn(u64) -> bool) {
        let Some((since, newest)) = self.doubted.filter(|since| *since <= moment).zip(self.newest) else {
            return;
        };
        let may_write =
            |grant: &NilGrant| (grant.is_void || grant.at <= since) && is_open(grant.origin.connection);
        if !self.grants.iter().any(may_write) {
            *self = Self { abandoned: Some(Abandoned { newest, filler: None }), ..Self::default() };
        }
    }

    pub fn may_be_abandoned_one(&self, connection: u64) -> bool {
        self.abandoned.is_some_and(|it| it.filler != Some(connection)) && self.on(connection).is_none()
    }

    /// Takes the one that a write on this connection most likely answers: its own, unless that is far too
    /// recent for a fill. A pool lends the connection that it was given back last.
    pub fn answer(&mut self, connection: u64, typical: Option<Duration>, now: Instant) -> Option<NilGrant> {
        if self.may_be_abandoned_one(connection) {
            return None;
        }
        self.abandoned.iter_mut().for_each(|abandoned| abandoned.filler = Some(connection));
        if self.is_empty() {
            self.repeats.iter_mut().for_each(|repeats| repeats.count -= 1);
            self.repeats.take_if(|repeats| repeats.count == 0);
        }
        let took = self.took.or(self.grants.first().map(|oldest| now - oldest.at));
        let is_own = |grant: &NilGrant| {
            grant.origin.connection == connection
                && typical.is_none_or(|typical| now >= grant.at + typical / 2)
        };
        let own = self.grants.iter().position(is_own);
        let position = own.or((self.unlisted == 0 && !self.is_empty()).then_some(0));
        self.unlisted = self.unlisted.saturating_sub(position.is_none().into());
        let grant = position.map(|position| self.grants.remove(position));
        self.doubted.take_if(|_| self.grants.is_empty() && self.unlisted == 0);
        self.took = took.filter(|_| self.doubted.is_some());
        grant
    }

    /// Drops those that have outlived the lifespan of their kind, and says when the next one will have.
    pub fn forget(&mut self, valid: Duration, void: Duration, now: Instant) -> Option<Instant> {
        let ends = |grant: &NilGrant| grant.at + if grant.is_void { void } else { valid };
        let outlived = self.grants.iter().take_while(|grant| now >= ends(grant)).count();
        self.grants.drain(..outlived);
        let last_ends = self.newest.map(|newest| newest + if self.doubted.is_some() { void } else { valid });
        if last_ends.is_some_and(|at| now >= at) {
            self.unlisted = 0;
        }
        self.doubted.take_if(|since| now >= *since + void || self.grants.is_empty() && self.unlisted == 0);
        self.took.take_if(|_| self.doubted.is_none());
        self.repeats.take_if(|repeats| now >= repeats.newest + void);
        let repeats_end = self.repeats.map(|repeats| repeats.newest + void);
        self.abandoned.take_if(|abandoned| now >= abandoned.newest + void);
        let abandoned_end = self.abandoned.map(|abandoned| abandoned.newest + void);
        self.grants
            .first()
            .map(ends)
            .or(last_ends.filter(|_| self.unlisted > 0))
            .or(repeats_end)
            .or(abandoned_end)
    }

    pub fn fence(&self) -> Fence {
        match self.grants.first().map(|grant| grant.epoch) {
            _ if self.is_empty() => match self.repeats {
                None => Fence::NotAFill,
                Some(Repeats { are_void: false, .. }) => Fence::Replace,
                Some(Repeats { are_void: true, .. }) => Fence::Drop,
            },
            _ if self.doubted.is_some() => Fence::Drop,
            Some(Some(epoch)) => Fence::StoreIf(epoch),
            _ => Fence::Store,
        }
    }
}
