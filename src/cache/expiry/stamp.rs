//! A new TTL for a key that may be in an envelope, as `scripts/stamp.lua` applies it.

use crate::{
    cache::scripts::{self, Call},
    command::{Class, Command},
    protect::ttl::Timing,
};

/// What `stamp.lua` replies in place of an `EXPIRE`'s 1, if it has done more than run the command.
pub const STAMPED: &[u8] = b":2\r\n";

/// The type of a key that has just been filled, and so gets jitter although it has no envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adopt {
    String = 1,
    Hash = 2,
}

#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub timing: Timing,
    pub adopts: Option<Adopt>,
    /// Whether the value is to be in an envelope. If not, any envelope is removed.
    pub wraps: bool,
}

impl Stamp {
    /// The TTL as it was asked for, on the plain value.
    pub fn exact(asked_ms: u64) -> Self {
        let timing = Timing { asked_ms, fresh_ms: asked_ms, stale_ms: 0 };
        Self { timing, adopts: None, wraps: false }
    }

    /// Appends the script, which runs the command. Its argument is packed, to keep a transaction small.
    pub fn write(&self, out: &mut Vec<u8>, call: Call, command: &Command) {
        let form = match command.class {
            Class::Expire(1000) => 1,
            Class::Expire(_) => 2,
            _ => 3,
        };
        let Timing { asked_ms, fresh_ms, stale_ms } = self.timing;
        let mut packed = vec![form, self.adopts.map_or(0, |what| what as u8), self.wraps.into()];
        for millis in [fresh_ms, stale_ms] {
            packed.extend_from_slice(&millis.to_be_bytes()[2..]);
        }
        packed.extend(format!("{}\0", if form == 1 { asked_ms / 1000 } else { asked_ms }).bytes());
        scripts::STAMP.write(out, call, command.keys(), &[&packed]);
    }
}
