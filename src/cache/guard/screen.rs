//! Decides, before any lease is taken, which of a read's misses get the marker.

use std::{rc::Rc, time::Instant};

use super::Filter;
use crate::{
    cache::read::{Miss, Outcome, Read},
    protect::guard,
};

/// A filter with the ids to ask it about, and the position of each among the misses.
type Question<'k> = (Rc<Filter>, Vec<&'k [u8]>, Vec<usize>);

impl Read {
    /// Judges each miss once, however often its key is read again.
    pub(in crate::cache) async fn screen(&self, misses: &mut [Miss]) {
        let (cache, mut questions) = (&self.caller.cache, Vec::<Question>::new());
        for (at, miss) in misses.iter_mut().enumerate().filter(|(_, miss)| miss.needs_screening()) {
            miss.is_screened = true;
            let key = self.key(miss);
            // A stored value always wins, and during an outage nobody knows whether there is one.
            if miss.stale.is_some() || cache.upstream.is_out(Some(key)) {
                continue;
            } else if guard::is_malformed(&miss.rule, key) {
                self.refuse(miss, None);
            } else if let Some((filter, id)) = cache.guard.place_of(&miss.rule, key) {
                match questions.iter_mut().find(|(asked, ..)| Rc::ptr_eq(asked, &filter)) {
                    Some((_, ids, positions)) => {
                        ids.push(id);
                        positions.push(at);
                    }
                    None => questions.push((filter, vec![id], vec![at])),
                }
            }
        }
        let answers: Vec<_> = questions.iter().map(|(filter, ids, _)| filter.lacks(ids)).collect();
        for ((_, ids, positions), answer) in questions.into_iter().zip(answers) {
            for ((id, at), _) in ids.into_iter().zip(positions).zip(answer.await).filter(|(_, lacks)| *lacks)
            {
                self.refuse(&mut misses[at], Some(id));
            }
        }
    }

    /// Only a filter can be out of date, so only the id that it lacks gets a second chance.
    fn refuse(&self, miss: &mut Miss, unlisted_id: Option<&[u8]>) {
        let (cache, rule, now) = (&self.caller.cache, &miss.rule, Instant::now());
        let is_lifted = |id| rule.state.appeals.borrow_mut().lifts(cache.key_id(0, id), now);
        if rule.absence.as_ref().is_some_and(|absence| absence.shadow) {
            rule.counters().refusals_shadowed.add_one();
        } else if unlisted_id.is_some_and(is_lifted) {
            rule.counters().refusals_lifted.add_one();
        } else {
            miss.outcome = Some(Outcome::Absent);
            return;
        }
        let mut spared = cache.guard.spared.borrow_mut();
        let times = spared.get(miss.id, now).unwrap_or(0);
        spared.note(miss.id, times.saturating_add(1), now);
    }
}

impl Miss {
    pub(in crate::cache) fn needs_screening(&self) -> bool {
        self.rule.absence.is_some() && !self.is_screened
    }
}
