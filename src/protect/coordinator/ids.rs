//! The names by which the coordinator knows reads, rules and shapes.

/// The driver chooses these ids, and gives later reads higher ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ReadId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RuleId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeId {
    pub rule: RuleId,
    pub(super) index: usize,
}

/// Where on its connection a command stood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub connection: u64,
    /// Commands that were received together, as a pipeline is, have the same number here.
    pub batch: u64,
    /// How many bytes the connection had sent before the command.
    pub offset: u64,
    /// The command's place in the connection's replies.
    pub seq: u64,
}
