//! Lets clients who log in together share one question to Redis about their credentials.

use std::{cell::RefCell, time::Instant};

use tokio::sync::Semaphore;

use crate::upstream::link::Failure;

const AT_ONCE_PER_ACCOUNT: usize = 8;

pub type Answer = Result<Vec<u8>, Failure>;

/// One answer does for every client of an account that had arrived when it was asked for.
pub struct SharedCheck {
    turns: Semaphore,
    latest: RefCell<Option<(Instant, Answer)>>,
}

impl Default for SharedCheck {
    fn default() -> Self {
        Self { turns: Semaphore::new(AT_ONCE_PER_ACCOUNT), latest: RefCell::default() }
    }
}

impl SharedCheck {
    pub async fn answer(&self, ask: impl Future<Output = Answer>) -> Answer {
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
