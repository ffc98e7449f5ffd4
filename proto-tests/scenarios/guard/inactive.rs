//! A filter that may lack an id refuses nothing until the next load.

use super::*;

#[test]
fn a_damaged_filter_fails_open_until_it_is_loaded_again() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let (mut client, zeros) = (sidecar.client(), "\0".repeat(1000));
    let damages: [(&[&str], _); 7] = [
        (&["DEL", LEDGER], "missing"),
        (&["DEL", SNAPSHOT], "missing"),
        (&["SETRANGE", SNAPSHOT, "2000", &zeros], "corrupt"),
        (&["SET", SNAPSHOT, "short"], "corrupt"),
        (&["SET", LEDGER, "not a hash"], "corrupt"),
        (&["HSET", LEDGER, "manifest", "{"], "corrupt"),
        (&["HSET", LEDGER, "manifest", "{\"format\":2}"], "later_format"),
    ];
    for (damage, state) in damages {
        assert!(!redis.client().call(damage).is_error());
        assert_none_refused(&mut client, 1..500);
        await_state(&sidecar, state);
        assert_none_refused(&mut client, unseen(50));
        assert_eq!(client.call("BF.EXISTS ids 0"), 1);
        let report = bloom(&redis.url(), &["info", "ids"], "");
        assert!(String::from_utf8_lossy(&report.stdout).contains("refuses nothing"), "{report:?}");

        load(&redis.url(), REAL);
        await_refusals(&mut client);
    }
    sidecar.await_log("is corrupt; it refuses nothing");
}

#[test]
fn a_new_sidecar_does_not_believe_damaged_bits() {
    let redis = Redis::start();
    load(&redis.url(), REAL);
    redis.client().call(["SETRANGE", SNAPSHOT, "2000", &"\0".repeat(1000)]);
    let sidecar = Sidecar::start(&redis, RULE);
    await_state(&sidecar, "corrupt");
    assert_none_refused(&mut sidecar.client(), REAL);
}

#[test]
fn an_evicted_ledger_is_not_revived_by_the_next_addition() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    let ids = unseen(50);
    a.client().pipeline(ids.clone().map(|id| format!("BF.ADD ids {id}")));
    redis.client().call(["DEL", LEDGER]);
    a.client().call("BF.ADD ids new");
    assert_none_refused(&mut b.client(), ids);
}

#[test]
fn a_restart_from_an_old_save_refuses_no_id_that_it_lost() {
    let mut redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    redis.client().ok("SAVE");
    let ids = unseen(50);
    a.client().pipeline(ids.clone().map(|id| format!("BF.ADD ids {id}")));
    redis.restart();
    let mut client = b.client();
    until("Redis to be back", || client.call("PING") == "PONG");
    assert_none_refused(&mut client, ids.clone());
    await_state(&b, "rolled_back");
    b.await_log("rolled back");

    let newcomer = Sidecar::start(&redis, RULE);
    await_state(&newcomer, "rolled_back");
    assert_none_refused(&mut newcomer.client(), ids);
}

#[test]
fn a_filter_that_was_seen_missing_is_not_believed_when_it_returns() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    redis.client().ok("SWAPDB 0 1");
    [&a, &b].into_iter().for_each(|sidecar| await_state(sidecar, "missing"));
    let ids = unseen(50);
    a.client().pipeline(ids.clone().map(|id| format!("BF.ADD ids {id}")));
    redis.client().ok("SWAPDB 0 1");
    await_state(&b, "invalidated");
    assert_none_refused(&mut b.client(), ids);
}

#[test]
fn a_broken_connection_is_no_reason_to_load_again() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    assert!(redis.client().call("CLIENT KILL TYPE normal").int() > 0);
    let mut client = sidecar.client();
    until("a new connection", || client.call("PING") == "PONG");
    await_refusals(&mut client);
}
