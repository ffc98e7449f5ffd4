//! Lets callers who arrive together share one question to Redis.

use std::{cell::RefCell, time::Instant};

use tokio::sync::Semaphore;

/// An answer serves every caller that had arrived before its question was asked, so nobody is given one that
/// is older than their own need.
pub struct SharedAnswer<T> {
    turns: Semaphore,
    /// When the latest question was asked, and its answer.
    latest: RefCell<Option<(Instant, T)>>,
}

impl<T: Clone> SharedAnswer<T> {
    /// At most `at_once` questions are under way at a time.
    pub fn new(at_once: usize) -> Self {
        Self { turns: Semaphore::new(at_once), latest: RefCell::default() }
    }

    pub async fn get(&self, ask: impl Future<Output = T>) -> T {
        let arrived = Instant::now();
        let _turn = self.turns.acquire().await;
        if let Some((_, answer)) = self.latest.borrow().as_ref().filter(|(asked, _)| *asked > arrived) {
            return answer.clone();
        }
        let (asked, answer) = (Instant::now(), ask.await);
        self.latest.replace(Some((asked, answer.clone())));
        answer
    }
}
