//! What snowshed adds to a command costs Redis little, and never makes the command fail.

use crate::support::{Client, Gateway, Profile, Redis, Relay, Reply, Sidecar, together, until};

const KEYS: usize = 2000;

fn for_each_key(templates: &str) -> Vec<String> {
    let fill = |n| templates.split("; ").map(move |it| it.replace(" k", &format!(" cache:{n:04}")));
    (0..KEYS).flat_map(fill).collect()
}

/// The bytes that Redis receives for a transaction on keys that hold values, and the memory that queuing it takes.
fn cost(redis: &Redis, client: &mut Client, templates: &str) -> [i64; 2] {
    let mut admin = redis.client();
    admin.ok("FLUSHALL");
    client.pipeline(for_each_key("SETEX k 1000 value"));
    client.ok("MULTI");
    let (bytes, memory) =
        (admin.count("stats", "total_net_input_bytes"), admin.count("memory", "used_memory"));
    // It runs first, when all the rest has been queued.
    assert_eq!(client.call("INFO memory"), "QUEUED");
    assert!(client.pipeline(for_each_key(templates)).iter().all(|reply| *reply == "QUEUED"));
    let results = client.call("EXEC");
    assert_eq!(results.items().len(), 1 + for_each_key(templates).len());
    let info = results.items()[0].text();
    let queued = info.lines().find_map(|line| line.strip_prefix("used_memory:")?.parse::<i64>().ok());
    [admin.count("stats", "total_net_input_bytes") - bytes, queued.unwrap() - memory]
}

#[test]
fn a_transaction_costs_at_most_three_times_what_it_does_direct() {
    const CONSTANT: i64 = 16 << 10;
    let redis = Redis::start();
    let sidecars = ["cache:*", "cache:* stale=60s"].map(|rule| Sidecar::start(&redis, rule));
    for templates in [
        "SETEX k 100 v",
        "SET k v; EXPIRE k 100",
        "EXPIRE k 100",
        "DEL k",
        "INCR k; EXPIRE k 100",
        "HSET k f v; EXPIRE k 100",
        "TTL k; GET k",
        "EXISTS k",
        "SETNX k v",
        "APPEND k v",
        "SETBIT k 1 1; EXPIRE k 100",
        "GETBIT k 1",
        "PERSIST k",
        "GETSET k v",
        "HDEL k f",
        "EVAL return 1 k",
    ] {
        let direct = cost(&redis, &mut redis.client(), templates);
        for proxied in sidecars.iter().map(|sidecar| cost(&redis, &mut sidecar.client(), templates)) {
            let is_within =
                direct.iter().zip(proxied).all(|(direct, proxied)| proxied <= 3 * direct + CONSTANT);
            assert!(is_within, "{templates}: bytes and memory are {proxied:?}, and direct {direct:?}");
        }
    }
}

#[test]
fn a_large_transaction_follows_its_selects_and_aborts_on_a_late_mistake() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    client.pipeline(["SELECT 1", "SETEX cache:k 100 one", "SELECT 0", "SETEX cache:k 100 zero"]);
    let mut exec = |rest: &[&str]| {
        client.ok("MULTI");
        client.pipeline(for_each_key("PERSIST k"));
        client.pipeline(rest.iter().copied());
        client.call("EXEC")
    };
    assert!(exec(&["APPEND cache:k !", "APPEND cache:k"]).is_error());
    let results = exec(&["APPEND cache:k !", "SELECT 1", "APPEND cache:k !", "GET cache:k"]);
    assert_eq!(results.items()[KEYS], 5);
    assert_eq!(results.items()[KEYS + 3], "one!");
}

#[test]
fn a_shared_script_goes_on_past_an_envelope_that_it_cannot_read() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    client.pipeline(["SETEX cache:later 100 ada", "SETEX cache:usual 100 ada"]);
    assert!(!redis.client().call("SETRANGE cache:later 8 9").is_error());
    client.ok("MULTI");
    client.pipeline(for_each_key("PERSIST k"));
    let replies =
        client.pipeline(["BITCOUNT cache:later", "APPEND cache:usual !", "EXEC", "GET cache:usual"]);
    assert!(replies[2].items()[KEYS].is_error());
    assert_eq!(replies[3], "ada!");
}

#[test]
fn a_transaction_sends_each_script_once_and_again_after_its_own_flush() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    client.pipeline(for_each_key("SETEX k 1000 ada"));
    let mut commands = for_each_key("APPEND k !");
    commands.insert(KEYS / 2, "SCRIPT FLUSH".into());
    let before = redis.calls("eval");
    client.ok("MULTI");
    client.pipeline(commands);
    assert_eq!(client.call("EXEC").items().iter().filter(|length| **length == 4).count(), KEYS);
    assert!(redis.calls("eval") - before <= 8, "{} whole scripts", redis.calls("eval") - before);
}

#[test]
fn expire_calls_its_script_by_hash_and_survives_a_script_flush() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    let mut scripts_for = |templates| {
        let before = [redis.calls("eval"), redis.calls("evalsha")];
        assert!(for_each_key(templates).iter().take(100).all(|command| !client.call(command).is_nil()));
        [redis.calls("eval") - before[0], redis.calls("evalsha") - before[1]]
    };
    scripts_for("SETEX k 1000 ada");
    let [whole, by_hash] = scripts_for("EXPIRE k 5000");
    assert!(whole <= 10 && by_hash >= 90, "{whole} whole and {by_hash} by hash");
    redis.client().ok("SCRIPT FLUSH");
    let replies = client.pipeline(["EXPIRE cache:0001 9000", "TTL cache:0001"]);
    assert!(matches!(replies[..], [Reply::Int(1), Reply::Int(8900..=10_350)]), "{replies:?}");
}

#[test]
fn a_pipeline_of_expires_that_meets_envelopes_calls_its_script_by_hash() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
    let mut client = sidecar.client();
    client.pipeline(for_each_key("SETEX k 1000 ada"));
    assert!(client.pipeline(for_each_key("EXPIRE k 5000")).iter().all(|reply| *reply == 1));
    assert!(redis.calls("eval") <= 10, "{} whole scripts", redis.calls("eval"));
    assert_eq!(redis.calls("setrange"), KEYS as i64);
}

#[test]
fn leases_are_released_by_hash_and_after_a_script_flush() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* lease=60s");
    let (mut client, mut admin) = (sidecar.client(), redis.client());
    for n in 0..100 {
        if n == 50 {
            admin.ok("SCRIPT FLUSH");
        }
        let lease = format!("EXISTS cache:{n}~snowshed~fill");
        assert!(client.call(format!("GET cache:{n}")).is_nil());
        client.ok(format!("SETEX cache:{n} 100 row"));
        until("the release", || admin.call(&lease) == 0);
    }
    assert!((2..=10).contains(&redis.calls("eval")), "{} whole scripts", redis.calls("eval"));
}

#[test]
fn a_crowd_of_writers_shares_one_probe_whatever_comes_of_it() {
    for (rules, warnings) in [("+@all", 0), ("+@all -pexpireat", 1)] {
        let redis = Redis::start();
        redis.client().ok(format!("ACL SETUSER app on >pw ~* {rules}"));
        let sidecar = Sidecar::start(&redis, "cache:* stale=60s");
        let mut clients: Vec<_> = (0..50).map(|_| sidecar.client()).collect();
        clients.iter_mut().for_each(|client| client.ok("AUTH app pw"));
        together(clients, |mut client| (0..4).for_each(|_| client.ok("SET cache:k ada EX 100")));
        assert!((1..=2).contains(&redis.calls("eval")), "{} probes", redis.calls("eval"));
        assert_eq!(sidecar.log().matches("user \"app\" cannot run snowshed's scripts").count(), warnings);
    }
}

#[test]
fn a_user_without_scripts_is_not_shown_an_envelope_that_comes_after_the_check() {
    let redis = Redis::start();
    redis.client().ok("ACL SETUSER reader on >pw ~* +@all -@scripting");
    let (writer, relay) = (Sidecar::start(&redis, "cache:* stale=60s"), Relay::to(&redis));
    let sidecar = Sidecar::to(relay.url()).rule("cache:* stale=60s").start();
    let mut reader = sidecar.client();
    reader.pipeline(["AUTH reader pw", "SET cache:k check", "MULTI", "DUMP cache:k"]);
    // The check's reply is kept back while the envelope is written.
    relay.delay_replies_with("check");
    let peeks = redis.calls("getrange");
    reader.send("EXEC");
    until("the check", || redis.calls("getrange") > peeks);
    writer.client().ok("SET cache:k value EX 100");
    relay.release();
    let reply = reader.read();
    assert!(reply.is_error(), "{reply:?}");
}

#[test]
fn every_service_keeps_old_values_and_deletes_in_a_transaction() {
    for profile in Profile::ALL {
        let redis = Redis::start();
        let gateway = Gateway::new(&redis, profile);
        let sidecar = Sidecar::to(gateway.url()).rule("cache:* stale=600s lease=60s").start();
        let [mut first, mut second] = [(); 2].map(|()| sidecar.client());
        first.ok("SET cache:k old PX 1");
        until("the expiry", || first.call("EXISTS cache:k") == 0);
        assert!(first.call("GET cache:k").is_nil(), "{profile:?}");
        assert_eq!(second.call("GET cache:k"), "old", "{profile:?}");
        first.ok("SETEX cache:k 100 new");
        let replies = first.pipeline([
            "MULTI",
            "EXPIRE cache:k 200",
            "APPEND cache:k !",
            "DEL cache:k",
            "EXEC",
            "EXISTS cache:k",
        ]);
        assert!(
            matches!(replies[4].items(), [Reply::Int(1), Reply::Int(4), Reply::Int(1)]),
            "{profile:?}: {replies:?}"
        );
        assert_eq!(replies[5], 0, "{profile:?}");
    }
}
