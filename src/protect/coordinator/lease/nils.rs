//! The nils that this sidecar has given for one subject, and that no write has answered yet.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::protect::coordinator::ids::{Origin, ReadId};

const MAX_LISTED: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Nil {
    pub origin: Origin,
    pub at: Instant,
    /// The read whose permit is freed when a write answers this nil.
    pub read: ReadId,
    /// Whether the key has been deleted or filled since, so that this nil's row may be out of date.
    pub is_void: bool,
    /// Whether the caller was given an error in place of the nil.
    pub is_error: bool,
    /// Whether it is the only nil of its subject and of its read, so that its fill times the database.
    pub is_sample: bool,
}

#[derive(Default)]
pub struct Nils {
    /// The nils that are kept one by one, the oldest first.
    listed: SmallVec<[Nil; 1]>,
    /// How many more there are: those past the bound, and those for a caller that was only looking again.
    unlisted: usize,
    /// The time of the latest nil. It is kept apart, because events that arrive together
    /// are not always reported in the order of their times.
    newest: Option<Instant>,
    /// A fill time that may be wrong, because several nils were open and the write may have answered any of
    /// them. It is learned only if a second write follows.
    pub unconfirmed: Option<Duration>,
    /// The longest that any nil has waited for its write.
    pub slowest: Duration,
    last_answer: Option<Instant>,
}

impl Nils {
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.unlisted == 0
    }

    pub fn newest(&self) -> Option<Instant> {
        self.newest.filter(|_| !self.is_empty())
    }

    pub fn newest_listed(&self) -> Option<&Nil> {
        self.listed.last()
    }

    pub fn oldest_valid(&self) -> Option<Instant> {
        self.listed.iter().find(|nil| !nil.is_void).map(|nil| nil.at)
    }

    /// Finds the latest nil that was given on this connection.
    pub fn on(&self, connection: u64) -> Option<&Nil> {
        self.listed.iter().rfind(|nil| nil.origin.connection == connection)
    }

    pub fn add(&mut self, nil: Nil) {
        if self.listed.len() == MAX_LISTED {
            return self.add_unlisted(nil.at);
        }
        self.newest = self.newest.max(Some(nil.at));
        self.listed.push(nil);
    }

    pub fn add_unlisted(&mut self, now: Instant) {
        (self.unlisted, self.newest) = (self.unlisted + 1, self.newest.max(Some(now)));
    }

    /// Marks the nils that were given up to `moment`, whose callers may write a row that is out of date.
    pub fn outdate(&mut self, moment: Instant) {
        self.listed.iter_mut().take_while(|nil| nil.at <= moment).for_each(|nil| nil.is_void = true);
    }

    /// Takes the nil that a write on this connection most likely answers. That is the connection's own,
    /// unless it is far too recent for a fill, as when a pool has lent the connection to another caller.
    pub fn answer(&mut self, connection: u64, typical: Option<Duration>, now: Instant) -> Option<Nil> {
        if self.listed.is_empty() {
            self.unlisted = self.unlisted.saturating_sub(1);
            return None;
        }
        let is_own = |nil: &Nil| {
            nil.origin.connection == connection && now >= nil.at + typical.unwrap_or_default() / 2
        };
        // A caller that was given an error is less likely to be the writer than one that was given nil.
        let (index, _) =
            self.listed.iter().enumerate().min_by_key(|(_, nil)| (nil.is_error, !is_own(nil)))?;
        self.last_answer = Some(now);
        self.slowest = self.slowest.max(now - self.listed[index].at);
        Some(self.listed.remove(index))
    }

    pub fn was_answered_since(&self, since: Instant) -> bool {
        self.last_answer.is_some_and(|at| at >= since)
    }

    /// If the answered nil's permit has run out, its caller may have died, and the write be a later nil's.
    /// Either way there is one query fewer, so the result names that later nil's permit, to be freed.
    pub fn pass_on_permit(&mut self, mut answered: Nil, has_permit: impl Fn(ReadId) -> bool) -> Nil {
        if let Some(later) =
            self.listed.iter_mut().find(|nil| !has_permit(answered.read) && has_permit(nil.read))
        {
            std::mem::swap(&mut answered.read, &mut later.read);
            (answered.is_sample, later.is_sample) = (false, false);
        }
        answered
    }

    /// Drops valid nils that are older than `valid`, and void ones that are older than `void`. Says when
    /// the next one is to be dropped.
    pub fn forget(&mut self, valid: Duration, void: Duration, now: Instant) -> Option<Instant> {
        let ends = |nil: &Nil| nil.at + if nil.is_void { void } else { valid };
        let outlived = self.listed.iter().take_while(|nil| now >= ends(nil)).count();
        self.listed.drain(..outlived);
        let unlisted_end =
            self.newest.map(|newest| newest + void).filter(|end| now < *end && self.unlisted > 0);
        if unlisted_end.is_none() {
            self.unlisted = 0;
        }
        self.listed.first().map(ends).or(unlisted_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_nil_is_never_older_than_another() {
        let (earlier, mut nils) = (Instant::now(), Nils::default());
        let later = earlier + Duration::from_millis(1);
        [later, earlier].into_iter().for_each(|at| nils.add_unlisted(at));
        assert_eq!(nils.newest(), Some(later));
    }
}
