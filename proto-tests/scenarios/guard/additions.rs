//! Once a write or a `BF.ADD` is acknowledged, no sidecar refuses its id.

use super::*;
use crate::support::Relay;

/// Each line is a pipeline, with `#` for an id.
fn perform(client: &mut Client, line: &str, id: u64) {
    let replies = client.pipeline(line.replace('#', &id.to_string()).split(" ; "));
    assert!(replies.iter().all(|reply| !reply.is_error()), "{line}: {replies:?}");
}

#[test]
fn every_kind_of_write_adds_its_id() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    let (mut writer, mut reader) = (a.client(), b.client());
    let large = format!("SET post:# {}", "x".repeat(600_000));
    for line in [
        "BF.ADD ids #",
        "bf.madd ids 1 #",
        "DEL post:#",
        "UNLINK other post:#",
        "GETDEL post:#",
        "EXPIRE post:# 0",
        "GETEX post:# EXAT 1",
        "SET post:# row EX 60",
        "SETNX post:# row",
        "MSET post:1 NONE post:# row",
        "INCR post:#",
        "HSET post:# title a",
        "SET other row ; RENAME other post:#",
        "EVAL \"return redis.call('del', KEYS[1])\" 1 post:#",
        "MULTI ; DEL post:# ; EXEC",
        "MULTI ; BF.ADD ids # ; EXEC",
        "WATCH post:# ; DEL post:# ; UNWATCH",
        &large,
    ] {
        let id = eventually(|| refused(&mut writer, unseen(5)).pop().ok_or("no refusal".into()));
        perform(&mut writer, line, id);
        redis.client().call(format!("DEL post:{id}"));
        assert!(reader.call(format!("GET post:{id}")).is_nil(), "{line:.60}");
    }
    await_refusals(&mut reader);
}

#[test]
fn a_write_from_another_database_counts_where_it_lands() {
    let redis = Redis::start();
    load(&redis.url(), REAL);
    let sidecar = Sidecar::to(redis.url()).rule(&format!("{RULE} db=0")).start();
    let (mut writer, mut reader) = (sidecar.client(), sidecar.client());
    writer.ok("SELECT 1");
    for line in ["SET post:# row ; MOVE post:# 0", "SET other row ; COPY other post:# DB 0"] {
        let id = eventually(|| refused(&mut reader, unseen(5)).pop().ok_or("no refusal".into()));
        perform(&mut writer, line, id);
        assert_eq!(redis.client().call(format!("DEL post:{id}")), 1);
        assert!(reader.call(format!("GET post:{id}")).is_nil(), "{line}");
    }
    perform(&mut writer, "SET post:# NONE ; MOVE post:# 0", 1);
    until("the marker to get a TTL", || redis.client().call("TTL post:1").int() > 0);
}

#[test]
fn a_marker_or_a_write_that_did_not_happen_adds_nothing() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let (mut client, fields) = (sidecar.client(), || redis.client().call(["HLEN", LEDGER]).int());
    let before = fields();
    for line in [
        "SET post:# NONE ; EXPIRE post:# 10 ; PERSIST post:# ; GETEX post:# EX 10",
        "MULTI ; MSET post:# NONE ; EXPIRE post:# 10 ; EXEC",
        "MULTI ; DEL post:# ; BF.ADD ids # ; DISCARD",
        "DEL other:#",
    ] {
        perform(&mut client, line, unseen(1).start);
    }
    assert!(client.call("SET post:1 row EX never").is_error());
    assert_eq!(fields(), before);
}

#[test]
fn a_pipeline_sees_its_own_additions_in_order() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let mut client = sidecar.client();
    let ids =
        eventually(|| Some(refused(&mut client, unseen(20))).filter(|ids| ids.len() > 2).ok_or("".into()));
    let mut run = |line: &str, id: u64| {
        format!("{:?}", client.pipeline(line.replace('#', &id.to_string()).split(" ; ")))
    };
    assert_eq!(
        run("BF.EXISTS ids # ; BF.ADD ids # ; BF.ADD ids # ; BF.EXISTS ids #", ids[0]),
        "[0, 1, 0, 1]"
    );
    assert_eq!(run("GET post:# ; DEL post:# ; GET post:#", ids[1]).rsplit(' ').next(), Some("nil]"));
    assert_eq!(
        run("MULTI ; BF.MEXISTS ids 1 # ; ECHO a ; BF.MADD ids 1 # ; BF.EXISTS ids # ; EXEC", ids[2]),
        "[+OK, +QUEUED, +QUEUED, +QUEUED, +QUEUED, [[1, 0], \"a\", [0, 1], 1]]"
    );
}

#[test]
fn a_write_is_not_acknowledged_before_its_id_is_added() {
    let redis = Redis::start();
    let relay = Relay::to(&redis);
    let [sidecar, _] = fleet(&relay.url());
    let mut client = sidecar.client();
    client.ok("SET post:1 row");
    relay.delay_replies_with(":1\r\n");
    let sent = std::time::Instant::now();
    client.ok("SET post:2 row");
    // Without the ledger's reply, only the sidecar's patience can have ended the wait.
    assert!(sent.elapsed().as_secs() >= 2);
    relay.release();
}

#[test]
fn a_full_redis_keeps_the_write_and_ends_all_refusals() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    for line in ["DEL post:#", "BF.ADD ids #"] {
        redis.client().ok("CONFIG SET maxmemory 1");
        perform(&mut a.client(), line, unseen(1).start);
        assert_none_refused(&mut b.client(), unseen(50));
        redis.client().ok("CONFIG SET maxmemory 0");
        await_state(&b, "invalidated");
        b.await_log("was invalidated");
        assert_none_refused(&mut a.client(), unseen(50));

        load(&redis.url(), REAL);
        [&a, &b].into_iter().for_each(|sidecar| await_refusals(&mut sidecar.client()));
    }
}

#[test]
fn a_fill_during_an_outage_invalidates_the_filter() {
    let redis = Redis::start();
    let [other, _] = fleet(&redis.url());
    let relay = Relay::to(&redis);
    let sidecar = Sidecar::to(relay.url()).rule(&format!("{RULE} on_outage=miss lease=60s")).start();
    let mut client = sidecar.client();
    await_refusals(&mut client);
    relay.delay_replies_with("\r\n");
    let id = unseen(1).start;
    until("the breaker to open", || client.call(format!("GET post:{id}")).is_nil());
    client.ok(format!("SET post:{id} row EX 60"));
    relay.release();
    await_state(&other, "invalidated");
}

#[test]
fn filter_commands_need_the_callers_own_permission() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    let log_in = |user: &str, rights: &str| {
        redis.client().ok(format!("ACL SETUSER {user} on >secret {rights}"));
        let mut client = a.client();
        client.ok(format!("AUTH {user} secret"));
        client
    };
    let mut reader = log_in("reader", "~* +@read");
    let mut feeder = log_in("feeder", "~ids +@write");
    let mut app = log_in("app", "~post:* +@read +@write");
    let ids = eventually(|| Some(refused(&mut app, unseen(20))).filter(|ids| ids.len() > 2).ok_or("".into()));

    assert!(reader.call(format!("BF.ADD ids {}", ids[0])).fails_with("NOPERM"));
    assert!(reader.call(format!("DEL post:{}", ids[0])).fails_with("NOPERM"));
    assert!(app.call(format!("BF.ADD ids {}", ids[0])).fails_with("NOPERM"));
    assert!(app.call("BF.EXISTS ids 1").fails_with("NOPERM"));
    assert_eq!(feeder.call(format!("BF.ADD ids {}", ids[1])), 1);
    assert_eq!(app.call(format!("DEL post:{}", ids[2])), 0);
    let found = reader.call(format!("BF.MEXISTS ids {} {} {}", ids[0], ids[1], ids[2]));
    assert_eq!(found.items(), [0, 1, 1]);
    assert!(b.client().call(format!("GET post:{}", ids[2])).is_nil());
}

#[test]
fn a_sidecar_that_may_not_read_the_filter_refuses_nothing() {
    let redis = Redis::start();
    load(&redis.url(), REAL);
    let mut admin = redis.client();
    admin.ok("ACL SETUSER app on >secret ~post:* +@all");
    admin.ok(
        "ACL SETUSER own on >secret ~snowshed:* +info +hmget +hlen +hsetnx +hdel +strlen +getrange +hget",
    );
    admin.ok("ACL SETUSER default off");
    let start = |url: String| {
        let sidecar = Sidecar::to(url).rule(RULE).start();
        let mut client = sidecar.client();
        client.ok("AUTH app secret");
        (sidecar, client)
    };

    let (_equipped, mut client) = start(redis.url().replace("//", "//own:secret@"));
    await_refusals(&mut client);
    let id = unseen(1).start;
    assert_eq!(client.call(format!("DEL post:{id}")), 0);
    assert_none_refused(&mut client, id..id + 1);
    await_refusals(&mut client);

    let (limited, mut client) = start(redis.url());
    limited.await_log("cannot be read from Redis");
    assert_none_refused(&mut client, unseen(50));
    client.ok("SET post:1 row EX 60");
}
