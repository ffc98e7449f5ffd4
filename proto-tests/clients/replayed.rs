//! Libraries of NuGet, Maven and Packagist, played by the commands that their sources send.

use std::{sync::Barrier, thread, time::Duration};

use crate::{
    CALLERS,
    support::{Client, Port, Redis, Reply, Sidecar},
};

/// A pipeline, with `KEY` for the key.
type Commands = &'static [&'static str];

fn has_row(reply: &Reply) -> bool {
    match reply {
        Reply::Array(items) => items.iter().any(has_row),
        Reply::Bulk(bytes) => bytes == b"row",
        _ => false,
    }
}

fn origin_calls(port: &Port, key: &str, read: Commands, fill: &[Commands]) -> usize {
    let gate = Barrier::new(CALLERS);
    let caller = || {
        let mut client = Client::connect(port.number);
        let mut send = |commands: Commands| {
            let replies = client.pipeline(commands.iter().map(|command| command.replace("KEY", key)));
            assert!(!replies.iter().any(Reply::is_error), "{replies:?}");
            replies
        };
        gate.wait();
        let is_miss = !send(read).iter().any(has_row);
        if is_miss {
            thread::sleep(Duration::from_millis(100));
            for commands in fill {
                send(commands);
            }
        }
        usize::from(is_miss)
    };
    thread::scope(|scope| {
        let callers = [(); CALLERS].map(|()| scope.spawn(caller));
        callers.map(|caller| caller.join().expect("a caller without errors")).iter().sum()
    })
}

#[track_caller]
fn check(preset: &str, key: &str, read: Commands, fill: &[Commands]) {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).flags(&format!("--preset {preset}")).start();
    let rounds = |port, name| [1, 2, 3].map(|id| origin_calls(port, &format!("{key}{name}{id}"), read, fill));
    let (plain, ours) = (rounds(&redis.port, "a_"), rounds(&sidecar.port, "b_"));
    println!("plain {plain:?}, advised {ours:?}");
    assert!(plain.iter().all(|&calls| calls > 10), "there was no stampede to prevent");
    assert!(ours.iter().all(|calls| (1..=2).contains(calls)), "the preset let callers through");
}

#[test]
fn aspnet() {
    let fill: Commands = &["HMSET KEY absexp -1 sldexp -1 data row", "EXPIRE KEY 60"];
    check("aspnet:prefix=Shop", "Shoppost:", &["HMGET KEY absexp sldexp data"], &[fill]);
}

#[test]
fn drupal() {
    let fill: Commands = &["HMSET KEY cid node valid 1 checksum 0 data row", "EXPIRE KEY 31536000"];
    check("drupal:prefix=site", "site:render:node:", &["HGETALL KEY"], &[fill]);
}

#[test]
fn drupal_dynamic_page() {
    let (key, fill): (_, Commands) =
        ("site:dynamic_page_cache:[session.exists]=0:", &["HMSET KEY valid 1 data row"]);
    check("drupal:prefix=site", key, &["HGETALL KEY"], &[fill]);
}

#[test]
fn magento_2_4_9() {
    // Its `save` fetches the item again before it writes.
    check("magento", "69d_:BLOCK_", &["MGET KEY"], &[&["MGET KEY"], &["SETEX KEY 7200 row"]]);
}

#[test]
fn magento() {
    let save: Commands =
        &["MULTI", "HMSET KEY d row t BLOCK m 1 i 0", "EXPIRE KEY 7200", "SADD zc:ti:BLOCK KEY", "EXEC"];
    check("magento", "zc:k:69d_BLOCK_", &["HGET KEY d"], &[&["HGET KEY t"], save]);
}

#[test]
fn spring() {
    check("spring", "posts::", &["GET KEY"], &[&["SET KEY row"]]);
}

#[test]
fn spring_with_time_to_idle() {
    check("spring", "posts::", &["GETEX KEY PX 60000"], &[&["SET KEY row PX 60000"]]);
}
