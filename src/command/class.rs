//! The classes into which commands fall. Commands of one class are served in the same way.

use super::keys::Keys;

/// What the table says about one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    pub class: Class,
    pub keys: Keys,
    /// Whether Redis may replicate the command, and so pauses it during a failover.
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Get,
    MGet,
    /// A read that also sets the TTL.
    GetEx,
    /// A write of one string. `Set::parse` reads the arguments of each form.
    Set(SetForm),
    MSet,
    MSetNx,
    MSetEx,
    /// `DEL` or `UNLINK`, or an `EXPIRE` whose time is up at once.
    Delete,
    GetDel,
    /// A delete that compares the value first.
    DeleteIf,
    /// `EXPIRE` or `PEXPIRE`, with the milliseconds in its unit.
    Expire(u16),
    ExpireAt(u16),
    /// A question about a key, which for an envelope is answered from its header.
    Inspect(Inspect),
    GetRange,
    /// A command that handles a value without looking into it, such as `RENAME`.
    Whole,
    /// A command that looks into strings, or might, such as `APPEND`.
    Bytes,
    Script,
    /// A command such as `INCR`, which fails harmlessly on an envelope but might work on the value inside.
    Numeric,
    /// The hash commands that caches use. They fail on any string.
    Hash(HashOp),
    /// A command for lists or another type, or one of the other hash commands. It fails on any string.
    Typed,
    Blocking,
    /// A command that touches neither a value nor the connection.
    Plain,
    Flush,
    Keys,
    Scan,
    RandomKey,
    Info,
    Bloom,
    Snowshed,
    Connection(Connection),
    /// A command that is not in the table, about which Redis has to be asked.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashOp {
    Lookup,
    Store,
    Add,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetForm {
    Set,
    SetEx,
    PSetEx,
    SetNx,
    GetSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inspect {
    Count,
    Ttl,
    Pttl,
    ExpireTime,
    PExpireTime,
    Strlen,
    Type,
    /// A command such as `MEMORY USAGE`, which describes storage. Its reply is nil once the key has expired.
    Storage,
}

/// Commands that read or change the connection itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    Auth,
    Hello,
    Select,
    Reset,
    Quit,
    SetName,
    GetName,
    SetInfo,
    Reply,
    Tracking,
    /// A command that turns a flag of the connection on or off.
    Switch,
    /// Valkey's `CLIENT CAPA`, with which a client offers to follow `-REDIRECT`.
    Capabilities,
    /// A command after which the client needs a connection of its own.
    Pin,
    /// A request to be told when the server will move, which is the sidecar's concern and not its client's.
    MaintenanceNotices,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Wait,
    Subscribe(Channels),
    Unsubscribe(Channels),
    Monitor,
    Sync,
    /// A replica's acknowledgement, which gets no reply.
    ReplicaAck,
    /// A command such as `SCRIPT KILL`, which must get past the script or the pause that it ends.
    Interrupt,
    /// An HTTP request, which a web page may have aimed at this port.
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    Named,
    Patterns,
    Sharded,
}
