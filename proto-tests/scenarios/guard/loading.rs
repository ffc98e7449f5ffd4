//! `snowshed bloom load` and `snowshed bloom info`.

use std::thread;

use super::*;

fn said(run: &Output) -> String {
    String::from_utf8_lossy(&[&run.stdout[..], &run.stderr].concat()).into()
}

#[test]
fn a_load_keeps_the_ids_added_since_the_previous_one() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, RULE);
    let mut client = sidecar.client();
    let (before_any, added, listed) = (unseen(50), unseen(2500), unseen(2000));
    client.pipeline(before_any.clone().map(|id| format!("DEL post:{id}")));
    load(&redis.url(), REAL);
    await_refusals(&mut client);
    assert_none_refused(&mut client, before_any.clone());

    client.pipeline((1..51).chain(added.clone()).map(|id| format!("BF.ADD ids {id}")));
    load(&redis.url(), listed.clone());
    await_refusals(&mut client);
    [1..51, added, listed].into_iter().for_each(|ids| assert_none_refused(&mut client, ids));
    until("ids of the old list to go", || refused(&mut client, 1000..1100).len() > 70);
    assert_eq!(redis.client().call(["HLEN", LEDGER]), 2);
}

#[test]
fn no_id_is_refused_while_loads_and_additions_race() {
    let redis = Redis::start();
    let ([a, b], url) = (fleet(&redis.url()), redis.url());
    let (mut writer, mut reader) = (a.client(), b.client());
    for _ in 0..5 {
        let (ids, mut count) = (unseen(1_000_000), 0);
        thread::scope(|scope| {
            let loading = scope.spawn(|| load(&url, REAL));
            for id in ids.clone().take_while(|_| !loading.is_finished()) {
                assert!(!writer.call(format!("BF.ADD ids {id}")).is_error());
                assert_none_refused(&mut reader, ids.start.max(id - 10)..id + 1);
                count += 1;
            }
        });
        await_refusals(&mut reader);
        assert_none_refused(&mut reader, ids.start..ids.start + count);
    }
}

#[test]
fn a_load_during_which_an_id_is_lost_does_not_swap() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let relay = crate::support::Relay::to(&redis);
    // Only the reply to the load's HSCAN has this field's name.
    relay.delay_replies_with("$7\r\nloading\r\n");
    let url = relay.url();
    thread::scope(|scope| {
        let loading = scope.spawn(|| bloom(&url, &["load", "ids", "-"], "1\n"));
        until("the load to begin", || redis.client().call(["HEXISTS", LEDGER, "loading"]) == 1);
        redis.client().ok("CONFIG SET maxmemory 1");
        assert_eq!(sidecar.client().call("DEL post:new"), 0);
        redis.client().ok("CONFIG SET maxmemory 0");
        relay.release();
        let run = loading.join().unwrap();
        assert!(!run.status.success() && said(&run).contains("run it again"), "{run:?}");
    });
    await_state(&sidecar, "invalidated");
    assert_eq!(redis.client().keys().len(), 2);
}

#[test]
fn a_load_that_fails_leaves_the_filter_as_it_was() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let config = sidecar.path("snowshed.toml");
    let fails = |arguments: &[&str], input: &str, cause: &str| {
        let run = bloom(&redis.url(), arguments, input);
        assert!(!run.status.success() && said(&run).contains(cause), "{run:?}");
    };
    fails(&["load", "ids", "-"], " id \n----\n(0 rows)\n", "no ids");
    fails(&["load", "ids", "no-such-file"], "", "no-such-file");
    fails(&["load", "idz", "-", "--config", config.to_str().unwrap()], "1\n", "[\"ids\"]");
    redis.client().ok("CONFIG SET maxmemory 1");
    fails(&["load", "ids", "-"], "1\n", "maxmemory");
    await_refusals(&mut sidecar.client());
    assert_none_refused(&mut sidecar.client(), REAL);
}

#[test]
fn a_list_that_lacks_most_cached_rows_is_refused_unless_forced() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    sidecar.client().pipeline((1..21).map(|id| format!("SET post:{id} row EX 600")));
    sidecar.client().pipeline(unseen(50).map(|id| format!("SET post:{id} NONE")));
    let config = sidecar.path("snowshed.toml");
    let load = ["load", "ids", "-", "--config", config.to_str().unwrap()];
    let whole_keys: String = REAL.map(|id| format!("post:{id}\n")).collect();

    let run = bloom(&redis.url(), &load, &whole_keys);
    assert!(!run.status.success() && said(&run).contains("lacks 20 of 20"), "{run:?}");
    assert_none_refused(&mut sidecar.client(), REAL);
    assert!(bloom(&redis.url(), &load, &lines(REAL)).status.success());
    assert!(bloom(&redis.url(), &[&load[..], &["--force"]].concat(), &whole_keys).status.success());
}

#[test]
fn a_listed_id_that_was_also_added_takes_no_more_room() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    let size = redis.client().call(["STRLEN", SNAPSHOT]);
    sidecar.client().pipeline(REAL.map(|id| format!("DEL post:{id}")));
    load(&redis.url(), REAL);
    assert_eq!(redis.client().call(["STRLEN", SNAPSHOT]), size);
}

#[test]
fn info_shows_age_size_and_rate() {
    let redis = Redis::start();
    let [sidecar, _] = fleet(&redis.url());
    sidecar.client().call("BF.MADD ids a b c");
    let config = sidecar.path("snowshed.toml");
    let report = said(&bloom(&redis.url(), &["info", "--config", config.to_str().unwrap()], ""));
    let expected = r#"^filter "ids" is active\n +age +\d+\w.*\n +size +5.9 KiB\n +ids +5000 loaded, 3 added since\n +false-positive rate +(0\.[89]|1\.[01])\d%\n$"#;
    assert!(regex::Regex::new(expected).unwrap().is_match(&report), "{report}");
}
