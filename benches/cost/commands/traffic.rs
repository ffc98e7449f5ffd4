//! The operations that are measured. Each function adds one to a script.
//!
//! A function that never waits for a reply can be repeated to make one long pipeline.

use super::script::Script;
use crate::workload::{SMALL, TTL, value};

const OK: &str = "+OK\r\n";
const NIL: &str = "$-1\r\n";
const ONE: &str = ":1\r\n";
/// What is left of `TTL` has four digits, whatever the jitter.
const TIME_LEFT: &str = ":####\r\n";
/// The number of keys in a command that takes many.
const BATCH: usize = 100;

pub fn get<const BYTES: usize>(script: &mut Script) {
    let key = cached(script, "cache", BYTES);
    script.send(&["GET", &key], &bulk(&value(BYTES)));
}

pub fn set<const BYTES: usize>(script: &mut Script) {
    let key = script.key();
    script.send(&["SET", &key, &value(BYTES), "EX", TTL], OK);
}

pub fn mget(script: &mut Script) {
    let keys = cached_batch(script);
    script.send(&with_keys("MGET", &keys), &array(&vec![bulk(&value(SMALL)); BATCH]));
}

pub fn exists(script: &mut Script) {
    let keys = cached_batch(script);
    script.send(&with_keys("EXISTS", &keys), &format!(":{BATCH}\r\n"));
}

pub fn del(script: &mut Script) {
    let keys = cached_batch(script);
    script.send(&with_keys("DEL", &keys), &format!(":{BATCH}\r\n"));
}

pub fn incr_and_expire(script: &mut Script) {
    let key = script.key();
    // The counter starts high, so that its replies keep their length.
    script.prepare(&["SET", &key, "100000000", "EX", TTL]);
    script.send(&["INCR", &key], ":1########\r\n");
    script.send(&["EXPIRE", &key, TTL], ONE);
}

pub fn set_in_transaction(script: &mut Script) {
    set_in_transaction_under(script, "cache");
}

pub fn unprotected_transaction(script: &mut Script) {
    set_in_transaction_under(script, "other");
}

fn set_in_transaction_under(script: &mut Script, prefix: &str) {
    let key = script.key_under(prefix);
    transaction(script, &[(vec!["SET", &key, &value(SMALL)], OK), (vec!["EXPIRE", &key, TTL], ONE)]);
}

pub fn hset_in_transaction(script: &mut Script) {
    let (key, value) = (script.key(), value(SMALL));
    script.prepare(&["HSET", &key, "data", &value]);
    transaction(script, &[(vec!["HSET", &key, "data", &value], ":0\r\n"), (vec!["EXPIRE", &key, TTL], ONE)]);
}

pub fn miss(script: &mut Script) {
    let key = script.key();
    script.send(&["GET", &key], NIL);
}

pub fn hit_and_miss(script: &mut Script) {
    get::<SMALL>(script);
    miss(script);
}

pub fn miss_and_fill(script: &mut Script) {
    let key = script.key();
    script.call(&["GET", &key], NIL);
    script.send(&["SET", &key, &value(SMALL), "EX", TTL], OK);
}

pub fn mget_of_missing_keys(script: &mut Script) {
    // An empty Redis would answer without even hashing the names.
    cached(script, "other", SMALL);
    let keys = script.keys(BATCH);
    script.send(&with_keys("MGET", &keys), &array(&[NIL; BATCH]));
}

pub fn mget_and_fills(script: &mut Script) {
    let (keys, value) = (script.keys(BATCH), value(SMALL));
    script.call(&with_keys("MGET", &keys), &array(&[NIL; BATCH]));
    for key in &keys {
        script.send(&["SET", key, &value, "EX", TTL], OK);
    }
}

pub fn set_nx_and_get(script: &mut Script) {
    let (key, value) = (script.key(), value(SMALL));
    script.send(&["SET", &key, &value, "NX", "EX", TTL], OK);
    script.send(&["GET", &key], &bulk(&value));
}

pub fn del_and_set(script: &mut Script) {
    let key = cached(script, "cache", SMALL);
    script.send(&["DEL", &key], ONE);
    script.send(&["SET", &key, &value(SMALL), "EX", TTL], OK);
}

/// Django's `get_or_set` adds the value, and reads the key again in case another caller was quicker.
pub fn django_get_or_set(script: &mut Script) {
    let (key, value) = (script.key(), value(SMALL));
    script.call(&["GET", &key], NIL);
    script.call(&["SET", &key, &value, "NX", "EX", TTL], OK);
    script.call(&["GET", &key], &bulk(&value));
}

pub fn django_set_many(script: &mut Script) {
    let (keys, value) = (script.keys(20), value(SMALL));
    let mset = ["MSET"].into_iter().chain(keys.iter().flat_map(|key| [key.as_str(), &value]));
    let expires = keys.iter().map(|key| (vec!["EXPIRE", key, TTL], ONE));
    transaction(script, &[(mset.collect(), OK)].into_iter().chain(expires).collect::<Vec<_>>());
}

/// fastapi-cache2 reads a value together with its TTL.
pub fn ttl_and_get_in_transaction(script: &mut Script) {
    let key = cached(script, "cache", SMALL);
    transaction(script, &[(vec!["TTL", &key], TIME_LEFT), (vec!["GET", &key], &bulk(&value(SMALL)))]);
}

/// Spring renews a value's TTL with each read, if the cache has a time to idle.
pub fn getex(script: &mut Script) {
    let key = cached(script, "cache", SMALL);
    script.send(&["GETEX", &key, "EX", TTL], &bulk(&value(SMALL)));
}

/// Laravel's `add` is a script that stores a value unless the key exists.
pub fn add_by_script(script: &mut Script) {
    const ADD: &str = "if redis.call('exists', KEYS[1]) == 1 then return 0 end \
                       redis.call('setex', KEYS[1], ARGV[2], ARGV[1]) return 1";
    let key = script.key();
    script.send(&["EVAL", ADD, "1", &key, &value(SMALL), TTL], ONE);
}

/// Drupal keeps each entry in a hash, and pipelines the reads of several.
pub fn hgetall(script: &mut Script) {
    // Redis keeps the order of a hash's fields only while their values are short.
    let (key, data) = (script.key(), value(60));
    let fields = ["valid", "1", "checksum", "0", "data", &data];
    script.prepare(&[&["HSET", &key], &fields[..]].concat());
    script.prepare(&["EXPIRE", &key, TTL]);
    script.send(&["HGETALL", &key], &array(&fields.map(bulk)));
}

pub fn aspnet_miss_and_fill(script: &mut Script) {
    let key = script.key();
    script.call(&["HMGET", &key, "absexp", "sldexp", "data"], &array(&[NIL; 3]));
    script.send(&["HMSET", &key, "absexp", "-1", "sldexp", "-1", "data", &value(4096)], OK);
    script.send(&["EXPIRE", &key, TTL], ONE);
}

/// A warm page in the manner of WordPress: a new connection, and 88 commands, one at a time. Ten of the
/// page's images do not exist. WordPress asks twice for each, and never caches that it is missing.
pub fn wordpress_page(script: &mut Script) {
    let read = |script: &mut Script, group, bytes| {
        let key = cached(script, group, bytes);
        script.call(&["GET", &key], &bulk(&value(bytes)));
    };
    script.reconnect();
    read(script, "wp:options", 30_000);
    for _ in 0..17 {
        read(script, "wp:options", SMALL);
    }
    for _ in 0..10 {
        for group in ["wp:posts", "wp:post_meta", "wp:terms", "wp:category_relationships"] {
            read(script, group, 1000);
        }
        let keys: Vec<String> = (0..10).map(|_| cached(script, "wp:post_meta", SMALL)).collect();
        script.call(&with_keys("MGET", &keys), &array(&vec![bulk(&value(SMALL)); keys.len()]));
        let image = script.key_under("wp:posts");
        script.call(&["GET", &image], NIL);
        script.call(&["GET", &image], NIL);
    }
}

/// A new key, which holds a value of this size by the time that the clock starts.
fn cached(script: &mut Script, prefix: &str, bytes: usize) -> String {
    let key = script.key_under(prefix);
    script.prepare(&["SET", &key, &value(bytes), "EX", TTL]);
    key
}

fn cached_batch(script: &mut Script) -> Vec<String> {
    (0..BATCH).map(|_| cached(script, "cache", SMALL)).collect()
}

/// Sends the commands between `MULTI` and `EXEC`, all in one write.
fn transaction(script: &mut Script, commands: &[(Vec<&str>, &str)]) {
    script.send(&["MULTI"], OK);
    for (command, _) in commands {
        script.send(command, "+QUEUED\r\n");
    }
    script.send(&["EXEC"], &array(&commands.iter().map(|(_, reply)| reply).collect::<Vec<_>>()));
}

fn with_keys<'a>(command: &'a str, keys: &'a [String]) -> Vec<&'a str> {
    [command].into_iter().chain(keys.iter().map(String::as_str)).collect()
}

fn bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

fn array(items: &[impl AsRef<str>]) -> String {
    format!("*{}\r\n{}", items.len(), items.iter().map(AsRef::as_ref).collect::<String>())
}
