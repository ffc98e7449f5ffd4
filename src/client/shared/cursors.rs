//! One `SCAN` cursor for a whole Cluster: a node's own cursor, with the node's position in its low bits.

use std::cell::RefCell;

use quick_cache::unsync::Cache;

const POSITIONS: u64 = 1024;
/// In place of a position, this says that the other bits are the number of a cursor that is kept here.
const KEPT: u64 = POSITIONS - 1;
const MAX_KEPT: usize = 4096;

/// Keeps the nodes' cursors that leave no room for a position, since clients read a cursor into 64 bits.
#[derive(Default)]
pub struct Cursors(RefCell<Option<Cache<u64, (usize, u64)>>>);

impl Cursors {
    pub fn join(&self, position: usize, own: u64) -> u64 {
        if let Some(cursor) = own.checked_mul(POSITIONS).filter(|_| (position as u64) < KEPT) {
            return cursor + position as u64;
        }
        let cursor = rand::random::<u64>() >> 1 | KEPT;
        self.0.borrow_mut().get_or_insert_with(|| Cache::new(MAX_KEPT)).insert(cursor, (position, own));
        cursor
    }

    /// Gives the node's position and its own cursor, unless another sidecar kept them or they are forgotten.
    pub fn split(&self, cursor: u64) -> Option<(usize, u64)> {
        match cursor % POSITIONS {
            KEPT => self.0.borrow().as_ref()?.peek(&cursor).copied(),
            position => Some((position as usize, cursor / POSITIONS)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cursor_comes_back_and_a_small_one_on_any_sidecar() {
        let (here, elsewhere) = (Cursors::default(), Cursors::default());
        for (parts, is_portable) in
            [((0, 0), true), ((2, 1 << 50), true), ((2, u64::MAX), false), ((1023, 5), false)]
        {
            let cursor = here.join(parts.0, parts.1);
            assert_eq!(
                [here.split(cursor), elsewhere.split(cursor)],
                [Some(parts), is_portable.then_some(parts)]
            );
        }
    }
}
