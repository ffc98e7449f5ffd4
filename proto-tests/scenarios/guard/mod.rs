//! Bloom filters: what they refuse, how they learn of new ids, and how they fail open.

mod additions;
mod inactive;
mod loading;
mod topologies;

use std::{
    io::Write,
    ops::Range,
    process::{Output, Stdio},
    sync::atomic::{AtomicU64, Ordering},
};

use crate::support::{Client, Redis, Sidecar, eventually, snowshed, until};

const RULE: &str = "post:* absent=NONE bloom=ids wait=0s";
const LEDGER: &str = "snowshed:{bloom:ids}:ledger~snowshed~meta";
const SNAPSHOT: &str = "snowshed:{bloom:ids}:snapshot~snowshed~meta";
const REAL: Range<u64> = 1..5001;

/// Ids that no sidecar has been asked for, so that none is due a second chance.
fn unseen(count: u64) -> Range<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1_000_000);
    let first = NEXT.fetch_add(count, Ordering::Relaxed);
    first..first + count
}

fn lines(ids: Range<u64>) -> String {
    ids.map(|id| format!("{id}\n")).collect()
}

fn bloom(url: &str, arguments: &[&str], input: &str) -> Output {
    let mut command = snowshed();
    command.arg("bloom").args(arguments).args(["--upstream", url]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that fails early does not read its input.
    drop(child.stdin.take().unwrap().write_all(input.as_bytes()));
    child.wait_with_output().unwrap()
}

#[track_caller]
fn load(url: &str, ids: Range<u64>) {
    let run = bloom(url, &["load", "ids", "-"], &lines(ids));
    assert!(run.status.success(), "{run:?}");
}

fn refused(client: &mut Client, ids: Range<u64>) -> Vec<u64> {
    let replies = client.pipeline(ids.clone().map(|id| format!("GET post:{id}")));
    assert!(replies.iter().all(|reply| !reply.is_error()), "{replies:?}");
    ids.zip(replies).filter(|(_, reply)| *reply == "NONE").map(|(id, _)| id).collect()
}

#[track_caller]
fn assert_none_refused(client: &mut Client, ids: Range<u64>) {
    assert_eq!(refused(client, ids), [0; 0]);
}

#[track_caller]
fn await_refusals(client: &mut Client) {
    until("the filter to refuse", || refused(client, unseen(20)).len() > 15);
}

#[track_caller]
fn await_state(sidecar: &Sidecar, state: &str) {
    let mut client = sidecar.client();
    eventually(|| {
        let line = client.info("snowshed", "snowshed_bloom0").unwrap_or_default();
        if line.contains(&format!("state={state},")) { Ok(()) } else { Err(line) }
    });
}

/// Two sidecars that refuse all but the real ids.
fn fleet(url: &str) -> [Sidecar; 2] {
    load(url, REAL);
    let sidecars = [(); 2].map(|()| Sidecar::to(url).rule(RULE).start());
    sidecars.iter().for_each(|sidecar| await_refusals(&mut sidecar.client()));
    sidecars
}

#[test]
fn a_scan_is_stopped_and_no_real_id_is() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let mut client = sidecar.client();
    assert_none_refused(&mut client, REAL);
    // A check that a busy machine delays ends in nil, so few are asked for at once, and one clean scan will do.
    until("98.5% to be refused", || {
        (0..200).map(|_| refused(&mut client, unseen(50)).len()).sum::<usize>() >= 9850
    });
    assert_eq!(redis.client().keys().len(), 2);
    assert_eq!(client.call("KEYS *").items().len(), 0);
}

#[test]
fn hits_and_listed_ids_never_ask_the_ledger() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let (mut client, mut monitor) = (sidecar.client(), redis.client());
    redis.client().ok("SET post:unlisted row");
    monitor.ok("MONITOR");
    assert_eq!(client.call("MGET post:unlisted post:1").items()[0], "row");
    let last = refused(&mut client, unseen(20))[0];
    let asked = std::iter::repeat_with(|| monitor.read().text()).find(|line| line.contains("\"+"));
    assert!(asked.as_ref().is_some_and(|line| line.contains(&format!("\"+{last}\""))), "{asked:?}");
}

#[test]
fn an_unannounced_row_heals_for_every_sidecar() {
    let redis = Redis::start();
    let [a, b] = fleet(&redis.url());
    let (mut client, mut other) = (a.client(), b.client());
    let id = refused(&mut client, unseen(20))[0];
    until("a second chance", || {
        client.call(format!("GET post:{id}")).is_nil() && a.stat("refusals_lifted") > 0
    });
    client.ok(format!("SET post:{id} row EX 60"));
    assert!(a.stat("refusals_wrong") >= 1);
    redis.client().call(format!("DEL post:{id}"));
    assert_none_refused(&mut other, id..id + 1);
}

#[test]
fn a_reload_keeps_the_filter_and_follows_its_rule() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let mut client = sidecar.client();
    let reload = |client: &mut Client, rule: &str| {
        sidecar.rewrite_config(&crate::support::rule(rule));
        client.ok("SNOWSHED RELOAD");
    };
    reload(&mut client, &format!("{RULE} absent_ttl=5s"));
    await_refusals(&mut client);
    assert_eq!(sidecar.log().matches("is active").count(), 1);

    reload(&mut client, "post:* absent=NONE wait=0s");
    assert_none_refused(&mut client, unseen(20));
    assert_eq!(client.call("BF.EXISTS ids 1"), redis.client().call("BF.EXISTS ids 1"));
    reload(&mut client, RULE);
    await_refusals(&mut client);
}

#[test]
fn a_filter_command_that_outlives_its_filter_gets_an_error() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let mut client = sidecar.client();
    client.pipeline(["MULTI", "BF.EXISTS ids 1", "BF.MADD ids 7 8"]);
    sidecar.rewrite_config(&crate::support::rule("post:*"));
    sidecar.client().ok("SNOWSHED RELOAD");
    let replies = client.call("EXEC");
    assert_eq!(replies.items().iter().filter(|reply| reply.is_error()).count(), 2, "{replies:?}");
}
