//! What a sidecar and Redis say to each other about a budget. `cache/scripts/budget.lua` is Redis's side.

use crate::protect::{coordinator::ids::RuleId, envelope::UnixMillis};

/// Whose fills a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Rule(RuleId),
    AllRules,
}

#[derive(Clone, Debug)]
pub enum BudgetCall {
    /// Read the controller's state, to see whether the cap is engaged.
    Look,
    Sync(Box<BudgetSync>),
}

/// Gives back permits, asks for others, and perhaps replaces the controller's state, all at once.
/// Permits go by *tickets*, which are numbers of the sidecar's own.
#[derive(Clone, Debug, Default)]
pub struct BudgetSync {
    pub sidecar: u64,
    /// The operator's limit, if there is one.
    pub fixed_limit: Option<usize>,
    /// The state that the sidecar last saw. If Redis has another, `proposed` is not stored.
    pub expected: Vec<u8>,
    /// A new state, and for how many milliseconds to keep it. It begins with `1:<limit>:`, where a limit
    /// of zero is none.
    pub proposed: Option<(Vec<u8>, u64)>,
    /// How many permits other sidecars last had, and for how many milliseconds to count them if Redis
    /// turns out to have been flushed.
    pub others: (usize, u64),
    pub returned: Vec<u64>,
    /// Permits that are in use without Redis's knowledge, each with the milliseconds that it has left.
    pub taken: Vec<(u64, u64)>,
    pub wanted: Vec<WantedPermit>,
}

#[derive(Clone, Copy, Debug)]
pub struct WantedPermit {
    pub ticket: u64,
    /// The fleet's queue is in order of arrival. This is negative for a read that gives way to others.
    pub waited_ms: i64,
    /// When the permit ends if the sidecar dies.
    pub length_ms: u64,
}

#[derive(Clone, Debug)]
pub enum BudgetReply {
    /// The controller's state, which is empty if Redis has none.
    Looked(Vec<u8>),
    Synced(BudgetSynced),
    /// Redis is down, full or paused, or no user may do this.
    Failed,
}

#[derive(Clone, Debug)]
pub struct BudgetSynced {
    pub time: UnixMillis,
    pub state: Vec<u8>,
    /// Redis did not know this sidecar, so it may lack permits that the sidecar told it of.
    pub was_unknown: bool,
    pub in_use: usize,
    pub queued: usize,
    /// How many have used the budget lately.
    pub sidecars: usize,
    /// For each wanted ticket, how many are ahead of it, or `None` if it has its permit.
    pub places: Vec<Option<usize>>,
}
