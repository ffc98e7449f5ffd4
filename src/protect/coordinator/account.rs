//! What protection has saved and cost, for operators. No decision depends on it.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    pub saved: u64,
    /// The sum of the holds that ended in a query after all.
    pub held_in_vain: Duration,
    unmerged: [u64; Reason::ALL.len()],
}

impl Account {
    pub fn unmerged(&self, why: Reason) -> u64 {
        self.unmerged[why as usize]
    }

    pub(super) fn note_nil(&mut self, unmerged: Option<Reason>, held: Duration) {
        self.held_in_vain += held;
        if let Some(why) = unmerged {
            self.unmerged[why as usize] += 1;
        }
    }
}

/// Why a miss was not merged with another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reason {
    /// The fill was late, or waiting for this shape has lately been in vain.
    NoFill,
    /// The key already had `max_held` waiters, or the client's pool seems to be used up.
    PoolFull,
    /// Holding the read would have delayed other replies on its connection.
    SharedConnection,
    /// The fill takes longer than the client, or `wait`, allows.
    ClientTimeout,
    /// The caller, or its batch, is itself the one that has to fill.
    OwnFill,
    /// A kind of read that takes no lease, such as a script's.
    UnprotectedRead,
    /// The read was cancelled, it reloads the row, or `wait` is zero.
    Other,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::NoFill,
        Self::PoolFull,
        Self::SharedConnection,
        Self::ClientTimeout,
        Self::OwnFill,
        Self::UnprotectedRead,
        Self::Other,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::NoFill => "no_fill",
            Self::PoolFull => "pool_full",
            Self::SharedConnection => "shared_connection",
            Self::ClientTimeout => "client_timeout",
            Self::OwnFill => "own_fill",
            Self::UnprotectedRead => "unprotected_read",
            Self::Other => "other",
        }
    }
}
