//! Every command of Redis 7.0, and later ones that delete strings or cache in hashes. Redis itself describes the rest.

use std::sync::LazyLock;

use super::{Channels, Class, Connection as C, HashOp, Inspect as I, Keys, SetForm, Spec};
use crate::resp::{self, Request};

const NONE: Keys = Keys::None;
const FIRST: Keys = Keys::At(1);
const SECOND: Keys = Keys::At(2);
const TWO: Keys = Keys::Range { first: 1, last: 2, step: 1 };
const ALL: Keys = Keys::Range { first: 1, last: -1, step: 1 };
const ALL_BUT_LAST: Keys = Keys::Range { first: 1, last: -2, step: 1 };
const PAIRS: Keys = Keys::Range { first: 1, last: -1, step: 2 };

const fn read(class: Class, keys: Keys) -> Spec {
    Spec { class, keys, writes: false }
}

const fn write(class: Class, keys: Keys) -> Spec {
    Spec { class, keys, writes: true }
}

const fn connection(command: C) -> Spec {
    read(Class::Connection(command), NONE)
}

const GET: Spec = read(Class::Get, FIRST);
const SET: Spec = write(Class::Set(SetForm::Set), FIRST);
const SETEX: Spec = write(Class::Set(SetForm::SetEx), FIRST);
const UNKNOWN: Spec = write(Class::Unknown, NONE);

/// `a|b` is a subcommand, and `a|` stands for all the other subcommands of `a`.
#[rustfmt::skip]
const ROWS: &[(Spec, &str)] = &[
    (GET, "get"),
    (SET, "set"),
    (read(Class::MGet, ALL), "mget"),
    (write(Class::GetEx, FIRST), "getex"),
    (SETEX, "setex"),
    (write(Class::Set(SetForm::PSetEx), FIRST), "psetex"),
    (write(Class::Set(SetForm::SetNx), FIRST), "setnx"),
    (write(Class::Set(SetForm::GetSet), FIRST), "getset"),
    (write(Class::MSet, PAIRS), "mset"),
    (write(Class::MSetNx, PAIRS), "msetnx"),
    (write(Class::Delete, ALL), "del unlink"),
    (write(Class::GetDel, FIRST), "getdel"),
    (write(Class::DeleteIf, FIRST), "delex delifeq"),
    (write(Class::Expire(1000), FIRST), "expire"),
    (write(Class::Expire(1), FIRST), "pexpire"),
    (write(Class::ExpireAt(1000), FIRST), "expireat"),
    (write(Class::ExpireAt(1), FIRST), "pexpireat"),
    (read(Class::Inspect(I::Count), ALL), "exists touch"),
    (read(Class::Inspect(I::Ttl), FIRST), "ttl"),
    (read(Class::Inspect(I::Pttl), FIRST), "pttl"),
    (read(Class::Inspect(I::ExpireTime), FIRST), "expiretime"),
    (read(Class::Inspect(I::PExpireTime), FIRST), "pexpiretime"),
    (read(Class::Inspect(I::Strlen), FIRST), "strlen"),
    (read(Class::Inspect(I::Type), FIRST), "type"),
    (read(Class::Inspect(I::Storage), SECOND), "memory|usage object|idletime object|freq object|refcount"),
    (read(Class::GetRange, FIRST), "getrange substr"),

    (read(Class::Whole, FIRST), "dump"),
    (read(Class::Whole, SECOND), "object|encoding debug|object debug|sdslen"),
    (read(Class::Whole, Keys::Range { first: 2, last: -1, step: 1 }), "debug|digest-value"),
    (write(Class::Whole, FIRST), "persist move restore restore-asking"),
    (write(Class::Whole, TWO), "rename renamenx copy"),
    (write(Class::Whole, Keys::Migrate), "migrate"),
    (read(Class::Bytes, FIRST), "getbit bitcount bitpos bitfield_ro"),
    (read(Class::Bytes, TWO), "lcs"),
    (write(Class::Bytes, FIRST), "append setrange setbit bitfield"),
    (write(Class::Bytes, Keys::Range { first: 2, last: -1, step: 1 }), "bitop"),
    (read(Class::Script, Keys::Counted(2)), "eval_ro evalsha_ro fcall_ro"),
    (write(Class::Script, Keys::Counted(2)), "eval evalsha fcall"),
    (write(Class::Numeric, FIRST), "incr decr incrby decrby incrbyfloat pfadd"),
    (write(Class::Numeric, ALL), "pfcount pfmerge"),
    (write(Class::Numeric, SECOND), "pfdebug"),

    (read(Class::Hash(HashOp::Lookup), FIRST), "hget hmget hgetall"),
    (write(Class::Hash(HashOp::Lookup), FIRST), "hgetex"),
    (write(Class::Hash(HashOp::Store), FIRST), "hset hmset hsetex"),
    (write(Class::Hash(HashOp::Add), FIRST), "hsetnx"),
    (write(Class::Hash(HashOp::Delete), FIRST), "hdel"),
    (read(Class::Typed, FIRST), "hkeys hvals hlen hexists hstrlen hrandfield hscan \
        lindex llen lpos lrange scard sismember smismember smembers srandmember sscan sort_ro \
        zcard zcount zlexcount zmscore zrandmember zrange zrangebylex zrangebyscore zrank zrevrange \
        zrevrangebylex zrevrangebyscore zrevrank zscan zscore xlen xpending xrange xrevrange \
        geodist geohash geopos geosearch georadius_ro georadiusbymember_ro"),
    (write(Class::Typed, FIRST), "hincrby hincrbyfloat \
        linsert lpop lpush lpushx lrem lset ltrim rpop rpush rpushx sadd spop srem \
        zadd zincrby zpopmax zpopmin zrem zremrangebylex zremrangebyrank zremrangebyscore \
        xack xadd xautoclaim xclaim xdel xsetid xtrim geoadd"),
    (read(Class::Typed, ALL), "sdiff sinter sunion"),
    (write(Class::Typed, ALL), "sdiffstore sinterstore sunionstore"),
    (write(Class::Typed, TWO), "lmove rpoplpush smove zrangestore geosearchstore"),
    (read(Class::Typed, Keys::Counted(1)), "sintercard zdiff zinter zintercard zunion"),
    (write(Class::Typed, Keys::Counted(1)), "lmpop zmpop"),
    (write(Class::Typed, Keys::Store), "zdiffstore zinterstore zunionstore"),
    (write(Class::Typed, Keys::MayStore), "sort georadius georadiusbymember"),
    (read(Class::Typed, SECOND), "xinfo|"),
    (write(Class::Typed, SECOND), "xgroup|"),
    (write(Class::Blocking, ALL_BUT_LAST), "blpop brpop bzpopmin bzpopmax"),
    (write(Class::Blocking, TWO), "blmove brpoplpush"),
    (write(Class::Blocking, Keys::Counted(2)), "blmpop bzmpop"),
    (read(Class::Blocking, Keys::Streams), "xread"),
    (write(Class::Blocking, Keys::Streams), "xreadgroup"),

    (read(Class::Plain, NONE), "ping echo time dbsize lastsave save bgsave bgrewriteaof role lolwut \
        replicaof slaveof failover pfselftest acl| cluster| command| config| debug| function| latency| \
        memory| module| object| pubsub| script| slowlog| client|pause client|unblock \
        client|getredir client|trackinginfo client|help"),
    (write(Class::Plain, NONE), "publish function|load function|delete function|flush function|restore"),
    (write(Class::Plain, FIRST), "spublish"),
    (write(Class::Flush, NONE), "flushall flushdb swapdb"),
    (read(Class::Keys, NONE), "keys cluster|getkeysinslot"),
    (read(Class::Scan, NONE), "scan clusterscan"),
    (read(Class::RandomKey, NONE), "randomkey"),
    (read(Class::Info, NONE), "info"),
    (read(Class::Bloom, FIRST), "bf.exists bf.mexists"),
    (write(Class::Bloom, FIRST), "bf.add bf.madd"),
    (read(Class::Snowshed, NONE), "snowshed"),

    (connection(C::Auth), "auth"),
    (connection(C::Hello), "hello"),
    (connection(C::Select), "select"),
    (connection(C::Reset), "reset"),
    (connection(C::Quit), "quit"),
    (connection(C::SetName), "client|setname"),
    (connection(C::GetName), "client|getname"),
    (connection(C::SetInfo), "client|setinfo"),
    (connection(C::Reply), "client|reply"),
    (connection(C::Tracking), "client|tracking"),
    (connection(C::Switch), "client|no-touch client|no-evict"),
    (connection(C::Capabilities), "client|capa"),
    (connection(C::Pin), "client| script|debug debug|protocol asking readonly readwrite replconf|"),
    (connection(C::MaintenanceNotices), "client|maint_notifications"),
    (connection(C::Multi), "multi"),
    (connection(C::Exec), "exec"),
    (connection(C::Discard), "discard"),
    (read(Class::Connection(C::Watch), ALL), "watch"),
    (connection(C::Unwatch), "unwatch"),
    (connection(C::Wait), "wait waitaof"),
    (connection(C::Subscribe(Channels::Named)), "subscribe"),
    (connection(C::Subscribe(Channels::Patterns)), "psubscribe"),
    (read(Class::Connection(C::Subscribe(Channels::Sharded)), ALL), "ssubscribe"),
    (connection(C::Unsubscribe(Channels::Named)), "unsubscribe"),
    (connection(C::Unsubscribe(Channels::Patterns)), "punsubscribe"),
    (read(Class::Connection(C::Unsubscribe(Channels::Sharded)), ALL), "sunsubscribe"),
    (connection(C::Monitor), "monitor"),
    (connection(C::Sync), "sync psync"),
    (connection(C::ReplicaAck), "replconf|ack replconf|getack"),
    (connection(C::Interrupt), "script|kill function|kill function|stats shutdown client|unpause"),
    (connection(C::Http), "post host:"),
];

enum Entry {
    Command(Spec),
    HasSubcommands,
}

static BY_NAME: LazyLock<foldhash::HashMap<&[u8], Entry>> = LazyLock::new(|| {
    let mut by_name = foldhash::HashMap::default();
    for (spec, names) in ROWS {
        for name in names.split_whitespace() {
            by_name.insert(name.as_bytes(), Entry::Command(*spec));
            if let Some(container) = name.strip_suffix('|') {
                by_name.insert(container.as_bytes(), Entry::HasSubcommands);
            }
        }
    }
    by_name
});

#[inline(always)]
pub fn lookup(request: &Request) -> Spec {
    match request.arg(0) {
        b"GET" | b"get" => GET,
        b"SET" | b"set" => SET,
        b"SETEX" | b"setex" => SETEX,
        name if name.contains(&b'|') => UNKNOWN,
        name => search(name, request).unwrap_or(UNKNOWN),
    }
}

fn search(name: &[u8], request: &Request) -> Option<Spec> {
    let command = |parts: &[&[u8]]| match entry(parts)? {
        Entry::Command(spec) => Some(*spec),
        Entry::HasSubcommands => None,
    };
    match entry(&[name])? {
        Entry::HasSubcommands => command(&[name, b"|", request.arg(1)]).or_else(|| command(&[name, b"|"])),
        Entry::Command(spec) if spec.keys == Keys::Streams => {
            let blocks = (1..request.arity()).any(|at| request.arg_is(at, "block"));
            Some(Spec { class: if blocks { Class::Blocking } else { Class::Typed }, ..*spec })
        }
        Entry::Command(spec) if is_a_plain_delete(spec.class, request) => Some(write(Class::Delete, FIRST)),
        // A deadline may delete the key.
        Entry::Command(Spec { class: Class::GetEx, .. })
            if request.arg_is(2, "exat") || request.arg_is(2, "pxat") =>
        {
            Some(write(Class::Bytes, FIRST))
        }
        Entry::Command(Spec { class: Class::Hash(op), .. }) if first_field(*op, request).is_none() => {
            Some(write(Class::Typed, FIRST))
        }
        Entry::Command(spec) if request.arg_is(0, "eval") && declares_no_writes(request.arg(1)) => {
            Some(read(spec.class, spec.keys))
        }
        Entry::Command(spec) => Some(*spec),
    }
}

/// Where a hash command's fields begin. `None` for an `HGETEX` or `HSETEX` that is malformed, has a condition,
/// or has a deadline or a TTL that may delete its fields.
pub(super) fn first_field(op: HashOp, request: &Request) -> Option<usize> {
    if !request.arg_is(0, "hgetex") && !request.arg_is(0, "hsetex") {
        return Some(2);
    }
    let number = |at| resp::integer(request.arg(at)).filter(|number| *number > 0);
    let keyword = if request.arg_is(2, "ex") || request.arg_is(2, "px") {
        number(3).map(|_| 4)?
    } else {
        2 + usize::from(request.arg_is(2, "persist") || request.arg_is(2, "keepttl"))
    };
    let (first, step) = (keyword + 2, if op == HashOp::Store { 2 } else { 1 });
    let arguments = usize::try_from(number(keyword + 1)?).ok()?.checked_mul(step)?;
    (request.arg_is(keyword, "fields") && request.arity() - first == arguments).then_some(first)
}

/// Redis runs a script that starts with `#!lua flags=no-writes` on a replica and during a pause of writes.
fn declares_no_writes(script: &[u8]) -> bool {
    let Some(script) = script.strip_prefix(b"#!") else { return false };
    let shebang = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let lists = shebang.split(u8::is_ascii_whitespace).filter_map(|word| word.strip_prefix(b"flags="));
    lists.flat_map(|list| list.split(|&byte| byte == b',')).any(|flag| flag == b"no-writes")
}

/// Whether the command acts and replies as a `DEL` of its key does.
fn is_a_plain_delete(class: Class, request: &Request) -> bool {
    match (class, request.arity()) {
        (Class::Expire(_) | Class::ExpireAt(_), 3) => {
            resp::integer(request.arg(2)).is_some_and(|time| time <= 0)
        }
        (Class::DeleteIf, 2) => request.arg_is(0, "delex"),
        _ => false,
    }
}

fn entry(parts: &[&[u8]]) -> Option<&'static Entry> {
    let (mut name, mut length) = ([0; 32], 0);
    for part in parts {
        name.get_mut(length..length + part.len())?.copy_from_slice(part);
        length += part.len();
    }
    name.make_ascii_lowercase();
    BY_NAME.get(&name[..length])
}
