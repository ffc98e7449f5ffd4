//! Where a command's keys are.

use smallvec::{SmallVec, smallvec};

use crate::resp::{Request, integer};

pub type KeyPositions = SmallVec<[u32; 4]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    None,
    At(u8),
    /// A range of arguments. As in the reply to `COMMAND`, a negative `last` counts from the end.
    Range {
        first: u8,
        last: i8,
        step: u8,
    },
    /// The argument at this position says how many keys follow it.
    Counted(u8),
    /// The first argument says how many keys follow it, each with a value.
    CountedPairs,
    /// A destination, then counted sources.
    Store,
    /// The first argument, and the one after any `STORE` or `STOREDIST`.
    MayStore,
    /// The first half of what follows `STREAMS`.
    Streams,
    Migrate,
}

impl Keys {
    /// Returns only the positions that the request has. Redis refuses a command that lacks the rest.
    #[inline(always)]
    pub fn positions(self, request: &Request) -> KeyPositions {
        match self {
            Self::At(position) if usize::from(position) < request.arity() => smallvec![position.into()],
            Self::None | Self::At(_) => KeyPositions::new(),
            _ => self.search(request),
        }
    }

    fn search(self, request: &Request) -> KeyPositions {
        let arity = request.arity() as u32;
        let is = |position: u32, word| request.arg_is(position as usize, word);
        let counted = |position: u32| {
            let count = integer(request.arg(position as usize)).and_then(|count| u32::try_from(count).ok());
            let end = count.and_then(|count| count.checked_add(position + 1)).filter(|&end| end <= arity);
            position + 1..end.unwrap_or(0)
        };
        let first = 1..arity.min(2);
        match self {
            Self::None | Self::At(_) => self.positions(request),
            Self::Range { first, last, step } => {
                let end =
                    if last < 0 { arity.saturating_add_signed(i32::from(last) + 1) } else { last as u32 + 1 };
                (first.into()..end.min(arity)).step_by(step.max(1).into()).collect()
            }
            Self::Counted(position) => counted(position.into()).collect(),
            Self::CountedPairs => {
                let keys = counted(1).len() as u32;
                (2..2 + 2 * keys).step_by(2).filter(|_| 2 + 2 * keys <= arity).collect()
            }
            Self::Store => first.chain(counted(2)).collect(),
            Self::MayStore => {
                first.chain((3..arity).rfind(|&at| is(at - 1, "store") || is(at - 1, "storedist"))).collect()
            }
            Self::Streams => {
                // A group or a consumer may itself be called "streams".
                let options = if is(1, "group") { 4 } else { 1 };
                let start = (options..arity).find(|&at| is(at, "streams")).map_or(arity, |at| at + 1);
                (start..start + (arity - start) / 2).collect()
            }
            Self::Migrate if !request.arg(3).is_empty() => smallvec![3],
            Self::Migrate => (6..arity).find(|&at| is(at, "keys")).map_or(0..0, |at| at + 1..arity).collect(),
        }
    }
}
