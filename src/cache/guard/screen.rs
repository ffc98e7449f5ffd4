//! Decides, before any lease is taken, which of a read's misses get the marker.

use std::{rc::Rc, time::Instant};

use super::{Filter, Guard};
use crate::{cache::rules::ActiveRule, protect::guard::is_malformed};

/// A filter with the ids to ask it about, and the position of each among the misses.
type Question<'k> = (Rc<Filter>, Vec<&'k [u8]>, Vec<usize>);

/// For each key that Redis is known to lack, whether it gets its rule's marker. Judge a miss only once,
/// however often its key is read again.
pub async fn screen(guard: &Guard, db: u32, misses: &[(&ActiveRule, &[u8])]) -> Vec<bool> {
    let (mut refused, mut questions) = (vec![false; misses.len()], Vec::<Question>::new());
    for (at, &(rule, key)) in misses.iter().enumerate() {
        if is_malformed(rule, key) {
            refused[at] = refuse(guard, db, misses[at], None);
        } else if let Some((filter, id)) = guard.place_of(rule, key) {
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
        for ((id, at), lacks) in ids.into_iter().zip(positions).zip(answer.await) {
            refused[at] = lacks && refuse(guard, db, misses[at], Some(id));
        }
    }
    refused
}

/// Returns false if the key is spared. Only a filter can be out of date, so only an id that it lacks gets a
/// second chance.
fn refuse(guard: &Guard, db: u32, (rule, key): (&ActiveRule, &[u8]), unlisted_id: Option<&[u8]>) -> bool {
    let now = Instant::now();
    let is_lifted = |id| rule.state.refused_ids.borrow_mut().lift_refusal(guard.key_id(0, id), now);
    if rule.absence.as_ref().is_some_and(|absence| absence.shadow) {
        rule.counters().refusals_shadowed.add_one();
    } else if unlisted_id.is_some_and(is_lifted) {
        rule.counters().refusals_lifted.add_one();
    } else {
        return true;
    }
    let (mut spared, id) = (guard.spared.borrow_mut(), guard.key_id(db, key));
    let times = spared.get(id, now).unwrap_or(0);
    spared.note(id, times.saturating_add(1), now);
    false
}
