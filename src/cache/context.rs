//! The circumstances in which a command is planned, or its reply is read.

use std::time::Instant;

use crate::upstream::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxState {
    Alone,
    /// An `EXEC` of ours would clear the client's watch.
    Watching,
    /// Inside the client's `MULTI`, where nothing can be tried again.
    Queued,
}

/// Who sends a command, and when.
#[derive(Clone, Copy)]
pub struct Context {
    pub connection: u64,
    pub db: u32,
    pub resp3: bool,
    pub tx_state: TxState,
    pub capabilities: Capabilities,
    /// Later commands on the same keys are waiting, so an extra script is cheaper than a round trip.
    pub avoids_retries: bool,
    /// It goes alone, so a plan that may need a second try saves nothing.
    pub is_slow_path: bool,
    pub now: Instant,
}
