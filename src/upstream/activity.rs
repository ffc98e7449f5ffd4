//! Lets background work rest while the sidecar is idle. Some services bill by the command.

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;

use crate::stats::SidecarCounters;

/// The counters are polled, so that the data path has nobody to wake.
const TICK: Duration = Duration::from_millis(100);

pub struct Activity {
    counters: Rc<SidecarCounters>,
    seen: u64,
}

impl Activity {
    pub(super) fn new(counters: Rc<SidecarCounters>) -> Self {
        Self { counters, seen: 0 }
    }

    /// Whether a command has come, a dashboard has looked or a connection to Redis has broken since this was last asked.
    pub fn take(&mut self) -> bool {
        let count = self.count();
        std::mem::replace(&mut self.seen, count) != count
    }

    /// The number of such events so far.
    pub(super) fn count(&self) -> u64 {
        let SidecarCounters { commands, dashboard_refreshes, upstream_failures, .. } = &*self.counters;
        commands.get() + dashboard_refreshes.get() + upstream_failures.get()
    }

    /// Waits until there is such an event.
    pub async fn next(&mut self) {
        while !self.take() {
            sleep(TICK).await;
        }
    }
}
