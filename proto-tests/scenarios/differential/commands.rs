//! The commands that the dice choose from.
//!
//! Lower-case words are filled in: `k` a key, `v` a value, `n` a small number, `s` and `ms` a TTL that
//! outlasts the test, `at` and `msat` such a deadline, `dump` a serialised string, `db` a database.

/// Commands that store, move or return a value whole.
pub const WHOLE_VALUES: &str = "
    GET k; GET k; GET k; MGET k k k; EXISTS k k; STRLEN k; TYPE k; TTL k; PTTL k; GETRANGE k n n; DEL k;
    UNLINK k k; SET k v; SET k v EX s; SET k v PX ms; SETEX k s v; SETEX k s v; PSETEX k ms v; SET k v EXAT at;
    SET k v NX; SET k v NX EX s; SET k v XX PX ms; SET k v KEEPTTL; SET k v GET; SET k v EX s GET; SETNX k v;
    MSET k v k v; MSETNX k v k v; GETSET k v; GETDEL k; GETEX k; GETEX k EX s; GETEX k PERSIST;
    GETEX k PX ms; GETEX k EXAT at; SET k v PXAT msat; EXPIRE k s; PEXPIREAT k 1000; EXPIRE k s;
    PEXPIRE k ms; EXPIRE k s NX; EXPIRE k s XX; EXPIRE k s GT; PEXPIRE k ms LT; EXPIRE k 0; PEXPIRE k -1;
    EXPIREAT k at; PEXPIREAT k msat; EXPIREAT k 1; PERSIST k; EXPIRETIME k; PEXPIRETIME k; TOUCH k k;
    RENAME k k; RENAMENX k k; COPY k k; COPY k k REPLACE; COPY k k DB db; MOVE k db";

pub const PARTS_OF_VALUES: &str = "
    APPEND k v; SETRANGE k n v; SUBSTR k n n; LCS k k; INCR k; DECRBY k n; INCRBYFLOAT k 0.5; SETBIT k n 1;
    GETBIT k n; BITCOUNT k; BITPOS k 1; BITOP XOR k k k; BITFIELD k INCRBY u8 0 n; BITFIELD_RO k GET u8 0;
    DUMP k; RESTORE k 0 dump; RESTORE k ms dump REPLACE; PFADD k v; PFCOUNT k; PFMERGE k k";

pub const OTHER_TYPES: &str = "
    HSET k field v; HMSET k field v other v; HSETNX k other v; HDEL k field; HGETALL k; HGET k field;
    HMGET k field other; RPUSH k v; LPOP k; LRANGE k 0 -1; LMOVE k k LEFT RIGHT; LMPOP 2 k k LEFT;
    BLPOP k k 0.001; SADD k v; SCARD k; SINTERCARD 2 k k; SUNIONSTORE k k k; ZADD k n v; ZRANGE k 0 -1 WITHSCORES;
    ZUNIONSTORE k 2 k k; SORT k ALPHA STORE k; XLEN k";

pub const SCRIPTS: &str = r#"
    EVAL "return redis.call('get', KEYS[1])" 1 k;
    EVAL_RO "return {redis.call('strlen', KEYS[1]), redis.call('exists', KEYS[2])}" 2 k k;
    EVAL "return redis.call('get', KEYS[1]) == ARGV[1] and redis.call('del', KEYS[1])" 1 k v;
    EVAL "return redis.call('exists', KEYS[1]) < 1 and redis.call('setex', KEYS[1], ARGV[2], ARGV[1])" 1 k v s;
    EVAL "return math.min(redis.call('ttl', KEYS[1]), 1)" 1 k"#;

/// From Redis 8 and Valkey. A server that lacks one refuses it, and so must snowshed.
pub const NEWER: &str = "
    SET k v IFEQ v; SET k v IFNE v EX s; DELEX k; DELEX k IFEQ v; DELIFEQ k v; DIGEST k; MSETEX 2 k v k v EX s;
    MSETEX 2 k v k v PX ms; MSETEX 1 k v NX EX s; MSETEX 2 k v k v XX KEEPTTL; MSETEX 1 k v; MSETEX 2 k v; INCREX k";

pub const MISTAKES: &str = "
    GET; GET k k; MGET; SET k; SETEX k 0 v; SETEX k soon v; SET k v EX s PX ms; SET k v NX XX; SET k v EX;
    SET k v EX 9223372036854775807; MSET k v k; EXPIRE k; EXPIRE k soon; EXPIRE k s NX XX; EXPIRE k s SOON;
    EXPIRE k 9223372036854775807; GETEX k EX 0; GETEX k SOON; TTL k k; STRLEN; GETRANGE k n soon; DEL; EVAL return 5 k; FROBNICATE k";
