//! Which misses may be refused, which refusals are lifted, and which writes show that a row may exist.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{recent::KeyId, rules::Rule};
use crate::{
    command::{Class, Command, Expiry, Set, SetForm},
    resp,
};

const SECOND: Duration = Duration::from_secs(1);
const LIFTED_PER_SECOND: usize = 10;
/// This is as many ids as a hash table of 2^17 places holds, in about a megabyte.
const MAX_PER_TABLE: usize = 114_688;

/// Whether the key fails its rule's `valid` or `range`.
pub fn is_malformed(rule: &Rule, key: &[u8]) -> bool {
    let number = || str::from_utf8(rule.id_of(key)?).ok()?.parse::<i64>().ok();
    rule.absence.as_ref().is_some_and(|absence| {
        absence.range.as_ref().is_some_and(|range| number().is_none_or(|id| !range.contains(&id)))
            || absence.valid.as_ref().is_some_and(|valid| !valid.is_match(key))
    })
}

/// Whether the command can change a TTL, but neither stores nor deletes.
pub fn only_moves_expiry(command: &Command) -> bool {
    match command.class {
        Class::Expire(_) => resp::integer(command.request.arg(2)).is_some_and(|ttl| ttl > 0),
        Class::GetEx => true,
        Class::Whole => command.is("persist"),
        _ => false,
    }
}

/// Whether the command has a place for a relative TTL, so that a marker's can be shortened before it is sent.
pub fn can_carry_ttl(command: &Command) -> bool {
    let Class::Set(form @ (SetForm::Set | SetForm::SetEx | SetForm::PSetEx)) = command.class else {
        return false;
    };
    Set::parse(form, &command.request)
        .is_some_and(|set| matches!(set.expiry, Expiry::Never | Expiry::AfterMs(_)))
}

/// Remembers what a filter refused, so that a row which nobody announced is found in the end.
#[derive(Default)]
pub struct RefusedIds {
    /// When each id was first refused, in milliseconds since `epoch`. The id's hash and the time are cut to
    /// 32 bits to save room. When `newer` is full, it replaces `older`.
    newer: foldhash::HashMap<u32, u32>,
    older: foldhash::HashMap<u32, u32>,
    epoch: Option<Instant>,
    lifted: VecDeque<Instant>,
}

impl RefusedIds {
    /// Notes a refusal, and says whether it is lifted: the id was first refused over a second ago, and few
    /// others have been lifted lately.
    pub fn lift_refusal(&mut self, id: KeyId, now: Instant) -> bool {
        let (id, millis) = (id.0 as u32, (now - *self.epoch.get_or_insert(now)).as_millis() as u32);
        let first = self.newer.get(&id).or(self.older.get(&id)).copied().unwrap_or(millis);
        if self.newer.len() >= MAX_PER_TABLE {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(id, first);
        while self.lifted.pop_front_if(|at| now > *at + SECOND).is_some() {}
        let is_due = Duration::from_millis(millis.wrapping_sub(first).into()) >= SECOND;
        let is_lifted = is_due && self.lifted.len() < LIFTED_PER_SECOND;
        self.lifted.extend(is_lifted.then_some(now));
        is_lifted
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn asking_often_does_not_put_off_the_second_chance() {
        let (start, mut refused_ids) = (Instant::now(), RefusedIds::default());
        let lifted = [0, 400, 999, 1000]
            .map(|ms| refused_ids.lift_refusal(KeyId(7), start + Duration::from_millis(ms)));
        assert_eq!(lifted, [false, false, false, true]);
    }

    #[test]
    fn a_scan_neither_grows_the_table_nor_hides_an_id_that_is_in_demand() {
        let (start, mut refused_ids) = (Instant::now(), RefusedIds::default());
        for id in 0..MAX_PER_TABLE as u64 * 3 {
            assert!(!refused_ids.lift_refusal(KeyId(if id % 100_000 == 0 { 0 } else { id }), start));
        }
        assert!(refused_ids.newer.capacity() + refused_ids.older.capacity() <= 2 * MAX_PER_TABLE);
        assert_eq!([0, 1].map(|id| refused_ids.lift_refusal(KeyId(id), start + SECOND)), [true, false]);
    }

    proptest! {
        #[test]
        fn no_second_has_more_than_ten_lifted(pauses in vec(0..60_u64, 100..400)) {
            let (mut now, mut refused_ids, mut lifted) = (Instant::now(), RefusedIds::default(), Vec::new());
            for (turn, pause) in (0..).zip(pauses) {
                now += Duration::from_millis(pause);
                lifted.extend(refused_ids.lift_refusal(KeyId(turn % 20), now).then_some(now));
            }
            prop_assert!(lifted.len() >= 10);
            prop_assert!(lifted.windows(11).all(|run| run[10] - run[0] > SECOND));
        }
    }
}
