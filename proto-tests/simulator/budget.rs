//! Redis's side of a budget, as `cache/scripts/budget.lua` has it.

use std::{collections::BTreeMap, time::Duration};

use snowshed::protect::{
    coordinator::{BudgetCall, BudgetReply, BudgetSync, BudgetSynced},
    envelope::UnixMillis,
};

/// How long a permit is kept for a sidecar that has yet to hear of it.
const UNCLAIMED_MS: u64 = 300;
const MEMBERSHIP_MS: u64 = 60_000;

/// A sidecar, and one of its tickets.
type Ticket = (u64, u64);

#[derive(Default)]
pub struct Budget {
    /// The controller's state, and when it expires.
    state: (Vec<u8>, u64),
    /// When each permit expires, and when each queued ticket's read arrived.
    permits: BTreeMap<Ticket, u64>,
    queue: Vec<(i64, Ticket)>,
    members: BTreeMap<u64, u64>,
}

impl Budget {
    pub fn serve(&mut self, call: BudgetCall, now: Duration) -> BudgetReply {
        let now = now.as_millis() as u64;
        if now >= self.state.1 {
            self.state.0.clear();
        }
        match call {
            BudgetCall::Look => BudgetReply::Looked(self.state.0.clone()),
            BudgetCall::Sync(sync) => BudgetReply::Synced(self.sync(*sync, now)),
        }
    }

    fn sync(&mut self, sync: BudgetSync, now: u64) -> BudgetSynced {
        if self.members.is_empty() {
            self.permits.extend((0..sync.others.0 as u64).map(|number| ((0, number), now + sync.others.1)));
        }
        let was_unknown =
            self.members.insert(sync.sidecar, now).is_none_or(|last| now >= last + MEMBERSHIP_MS);
        if let Some((state, keep_ms)) = sync.proposed
            && (self.state.0 == sync.expected || self.state.0.is_empty() && was_unknown)
        {
            self.state = (state, now + keep_ms);
        }
        let own = |ticket: u64| (sync.sidecar, ticket);
        self.permits
            .retain(|ticket, ends| now < *ends && !sync.returned.iter().any(|it| own(*it) == *ticket));
        self.permits.extend(sync.taken.iter().map(|(ticket, left)| (own(*ticket), now + left)));
        let settled = sync.returned.iter().chain(sync.taken.iter().map(|(ticket, _)| ticket));
        settled.for_each(|settled| self.queue.retain(|(_, ticket)| *ticket != own(*settled)));
        let place_of = |queue: &[(i64, Ticket)], ticket| queue.iter().position(|it| it.1 == own(ticket));
        for wanted in &sync.wanted {
            if !self.permits.contains_key(&own(wanted.ticket))
                && place_of(&self.queue, wanted.ticket).is_none()
            {
                let entry = (now as i64 - wanted.waited_ms, own(wanted.ticket));
                self.queue.insert(self.queue.partition_point(|other| *other < entry), entry);
            }
        }
        let automatic =
            String::from_utf8_lossy(&self.state.0).split(':').nth(1).and_then(|it| it.parse().ok());
        let limit = automatic.filter(|limit| *limit > 0).into_iter().chain(sync.fixed_limit).min();
        let room = limit.unwrap_or(usize::MAX).saturating_sub(self.permits.len()).min(self.queue.len());
        self.permits.extend(self.queue.drain(..room).map(|(_, ticket)| (ticket, now + UNCLAIMED_MS)));
        let places = sync.wanted.iter().map(|wanted| {
            self.permits.entry(own(wanted.ticket)).and_modify(|ends| *ends = now + wanted.length_ms);
            place_of(&self.queue, wanted.ticket)
        });
        BudgetSynced {
            places: places.collect(),
            time: UnixMillis(now),
            state: self.state.0.clone(),
            was_unknown,
            in_use: self.permits.len(),
            queued: self.queue.len(),
            sidecars: self.members.len(),
        }
    }
}
