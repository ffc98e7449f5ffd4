//! The connections that a client library keeps to its sidecar.

use std::collections::VecDeque;

use crate::setup::Connections;

#[derive(Default)]
pub struct Pool {
    idle: VecDeque<u64>,
    lent: usize,
    opened: u64,
    /// The requests that wait for a connection.
    pub queue: VecDeque<usize>,
}

pub enum Loan {
    Connection(u64),
    MustWait,
    Refused,
}

impl Pool {
    pub fn lend(&mut self, kind: Connections) -> Loan {
        let reused = match kind {
            Connections::Shared => return Loan::Connection(0),
            Connections::RaisingPool(size) if self.lent >= size => return Loan::Refused,
            Connections::Workers(size) | Connections::BlockingPool(size) if self.lent >= size => {
                return Loan::MustWait;
            }
            // Workers take turns, so each of them is used before any is used again.
            Connections::Workers(size) if self.lent + self.idle.len() < size => None,
            Connections::Workers(_) => self.idle.pop_front(),
            Connections::BlockingPool(_) | Connections::RaisingPool(_) => self.idle.pop_back(),
        };
        self.lent += 1;
        self.opened += u64::from(reused.is_none());
        Loan::Connection(reused.unwrap_or(self.opened))
    }

    /// Takes back a connection, which is `None` if it was closed.
    pub fn take_back(&mut self, connection: Option<u64>) {
        self.lent -= 1;
        self.idle.extend(connection);
    }
}
