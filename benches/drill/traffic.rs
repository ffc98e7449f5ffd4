//! Shares requests out among the application's workers.

use std::{
    iter,
    sync::{
        Condvar, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use crate::{
    app::{Request, Worker},
    support::in_parallel,
};

/// Requests `ids` at a fixed rate from `start`, however slow the answers get.
pub fn paced(workers: Vec<Worker>, ids: &[usize], per_second: usize, start: Instant) -> Vec<Request> {
    paced_until(workers, ids, per_second, start, |_| false)
}

/// As [`paced`], but no request begins after `is_last` has been true of one that ended.
pub fn paced_until(
    workers: Vec<Worker>,
    ids: &[usize],
    per_second: usize,
    start: Instant,
    is_last: impl Fn(&Request) -> bool + Sync,
) -> Vec<Request> {
    let due = |turn: usize| start + Duration::from_secs(turn as u64) / per_second as u32;
    share_out(workers, ids, due, is_last)
}

/// Requests `ids` as fast as they are answered.
pub fn flood(workers: Vec<Worker>, ids: &[usize]) -> Vec<Request> {
    share_out(workers, ids, |_| Instant::now(), |_| false)
}

/// Late enough for every worker's thread to be running by then.
pub fn shortly() -> Instant {
    Instant::now() + Duration::from_millis(500)
}

fn share_out(
    workers: Vec<Worker>,
    ids: &[usize],
    due: impl Fn(usize) -> Instant + Sync,
    is_last: impl Fn(&Request) -> bool + Sync,
) -> Vec<Request> {
    let (next, stop) = (AtomicUsize::new(0), Stop::default());
    let served = in_parallel(workers, |mut worker| {
        let turns = iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let requests = turns.map_while(|turn| {
            let (id, due) = (*ids.get(turn)?, due(turn));
            (!stop.comes_before(due)).then(|| worker.serve(id, due))
        });
        requests.inspect(|request| stop.signal_if(is_last(request))).collect::<Vec<_>>()
    });
    served.concat()
}

/// Idle workers sleep until turns that are seconds away, so stopping has to wake them.
#[derive(Default)]
struct Stop {
    is_signalled: Mutex<bool>,
    changed: Condvar,
}

impl Stop {
    fn signal_if(&self, condition: bool) {
        if condition {
            *self.is_signalled.lock().unwrap() = true;
            self.changed.notify_all();
        }
    }

    /// Waits for the signal or for `moment`, whichever is first.
    fn comes_before(&self, moment: Instant) -> bool {
        let wait = moment.saturating_duration_since(Instant::now());
        *self
            .changed
            .wait_timeout_while(self.is_signalled.lock().unwrap(), wait, |is_signalled| !*is_signalled)
            .unwrap()
            .0
    }
}
