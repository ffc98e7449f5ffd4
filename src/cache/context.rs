//! The circumstances in which a command is planned, or its reply is read.

use std::time::Instant;

use crate::upstream::{Access, Capabilities, Session, WriteCapabilities};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxState {
    Alone,
    /// The client has a `WATCH`, which an `EXEC` of snowshed's own would clear.
    Watching,
    /// The command is inside the client's `MULTI`, where nothing can be tried again.
    Queued,
}

/// What Redis must be asked about the user before the command can be planned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Peek,
    Writes,
    /// Whether the user has this access to the key at this position.
    Access(Access, u32),
}

pub type Planned<T = ()> = Result<T, Question>;

/// Who sends a command, and when.
#[derive(Clone, Copy)]
pub struct Context {
    pub connection: u64,
    pub db: u32,
    pub resp3: bool,
    pub tx_state: TxState,
    pub capabilities: Capabilities,
    /// Whether later commands on the same keys are waiting, so that an extra script is cheaper than a round trip.
    pub avoids_retries: bool,
    /// Whether the command is sent alone, so that no other command would wait for its second try.
    pub is_slow_path: bool,
    /// Whether the command's transaction only reads and watches nothing, so that a miss in it can be held.
    pub is_repeatable: bool,
    /// Whether the command's transaction is so large that a shared script is cheaper than a peek at each key.
    pub shares_scripts: bool,
    /// Redis ran the command at some moment between this and `now`.
    pub sent: Instant,
    pub now: Instant,
}

impl Context {
    #[inline]
    pub(super) fn new(session: &Session, connection: u64, tx_state: TxState, now: Instant) -> Self {
        let identity = session.current();
        Self {
            connection,
            db: identity.db,
            resp3: identity.resp3,
            tx_state,
            capabilities: identity.account.permissions.at(now),
            avoids_retries: false,
            is_slow_path: false,
            is_repeatable: false,
            shares_scripts: false,
            sent: now,
            now,
        }
    }

    #[inline]
    pub(super) fn write_capabilities(&self) -> Planned<WriteCapabilities> {
        self.capabilities.write.ok_or(Question::Writes)
    }
}
