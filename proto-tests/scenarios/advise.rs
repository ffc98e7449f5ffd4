//! `snowshed advise`, against a running sidecar.

use std::{
    fs,
    process::{Child, Output, Stdio},
};

use rustix::process::{Pid, kill_process};

use crate::support::{Authority, Origin, Port, Redis, Sidecar, Signal, snowshed, until};

fn advise(listen: &str, flags: &[&str]) -> Child {
    let mut command = snowshed();
    command.args(["advise", "--listen", listen]).args(flags);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn printed(run: Output) -> String {
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    String::from_utf8(run.stdout).unwrap()
}

fn complaint(child: Child) -> String {
    let run = child.wait_with_output().unwrap();
    assert!(!run.status.success() && run.stdout.is_empty());
    String::from_utf8(run.stderr).unwrap()
}

/// The advice on exactly this traffic: the sample is ended with Ctrl-C.
fn advice_on(sidecar: &Sidecar, traffic: impl FnOnce()) -> String {
    let child = advise(&sidecar.port.address(), &["--for", "1m"]);
    sidecar.await_log("sampling keys");
    traffic();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    printed(child.wait_with_output().unwrap())
}

/// Two callers miss the key, and both fill it.
/// The last caller may be told to load the row again, so it takes three to be sure of a saving.
fn stampede(sidecar: &Sidecar, key: &str) {
    let mut callers = [(); 3].map(|()| sidecar.client());
    callers.iter_mut().for_each(|caller| assert!(caller.call(["GET", key]).is_nil()));
    callers.iter_mut().for_each(|caller| caller.ok(["SETEX", key, "60", "row"]));
}

fn row<'a>(advice: &'a str, shape: &str) -> Vec<&'a str> {
    let line = advice.lines().find(|line| line.ends_with(shape));
    line.unwrap_or_else(|| panic!("{advice}")).split_whitespace().skip(1).collect()
}

#[test]
fn the_printed_rules_protect_pages_and_leave_the_rest_alone() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).start();
    let advice = advice_on(&sidecar, || {
        let mut client = sidecar.client();
        for n in 0..5 {
            let commands = "GET page:N;GET page:N;SETEX page:N 60 row;SETEX page:N 60 row;GET page:N;\
                GET u:N;SETEX u:N 60 ada;GET u:N;SETEX u:N 60 ada;SET job:N me NX EX 9;\
                GET hits:N;SETEX hits:N 60 x;GET hits:N;MULTI;DEL hits:N;INCR hits:N;EXEC;RPUSH mail m";
            client.pipeline(commands.replace(":N", &format!(":{n}")).split(';'));
        }
    });
    let page = row(&advice, "page:{n}");
    assert_eq!([page[0], page[1], page[2], page[5], page[6], page[7]], ["15", "33%", "5", "5", "0", "1m"]);
    for reason in [
        "u:{n}: is written again after a hit",
        "job:{n}: is written with SET NX",
        "hits:{n}: is incremented",
        "mail: is used with list",
    ] {
        assert!(advice.contains(reason), "{advice}");
    }
    let protected = Sidecar::to(redis.url()).config(&advice).start();
    for key in ["page:77", "u:1", "job:1", "hits:1", "mail"] {
        let rule = protected.client().call(["SNOWSHED", "INSPECT", key]).items()[1].text();
        assert_eq!(rule.starts_with("none"), key != "page:77", "{key}: {rule}");
    }
}

#[test]
fn misses_under_a_rule_are_counted_and_a_covered_counter_is_pointed_out() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:* name=all");
    let advice = advice_on(&sidecar, || {
        let (mut client, origin) = (sidecar.client(), Origin::taking(0));
        (0..2).for_each(|_| drop(origin.fetch(&mut client, "cache:1")));
        stampede(&sidecar, "feed:1");
        client.call("INCR cache:visits");
    });
    assert_eq!(row(&advice, "cache:{n}")[..3], ["2", "50%", "1"]);
    let (before, after) = advice.split_once("WARNING").unwrap_or_else(|| panic!("{advice}"));
    assert!(
        before.contains("cache:{n}: rule \"all\"") && after.contains("cache:visits: rule \"all\""),
        "{advice}"
    );
    assert!(advice.matches("[[rule]]").count() == 1 && advice.contains("match = \"feed:"), "{advice}");
}

#[test]
fn a_transaction_gets_a_rule_if_it_only_reads() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).start();
    let advice = advice_on(&sidecar, || {
        let mut callers = [(); 3].map(|()| sidecar.client());
        for (key, other) in [("page:1", "TTL page:1"), ("feed:1", "INCR visits")] {
            let read = ["MULTI", other, &format!("GET {key}"), "EXEC"];
            callers.iter_mut().for_each(|caller| drop(caller.pipeline(read)));
            callers.iter_mut().for_each(|caller| caller.ok(["SETEX", key, "60", "row"]));
        }
    });
    assert!(advice.matches("[[rule]]").count() == 1 && advice.contains("match = \"page:"), "{advice}");
    assert!(advice.contains("not protected"), "{advice}");
}

#[test]
fn it_logs_in_over_a_unix_socket() {
    let (redis, folder) = (Redis::with("--requirepass hunter2"), tempfile::tempdir().unwrap());
    let _sidecar = Sidecar::to(redis.url()).listen_on(folder.path().join("s")).start();
    let listen = format!("unix://{}/s", folder.path().display());
    let with = |password: &str| {
        advise(
            &listen,
            &["--for", "100ms", "--upstream", &format!("redis://:{password}@{}", redis.port.address())],
        )
    };
    assert!(complaint(advise(&listen, &[])).contains("asks for Redis's password"));
    let refusal = complaint(with("hunter3"));
    assert!(refusal.contains("WRONGPASS") && !refusal.contains("hunter"), "{refusal}");
    assert!(printed(with("hunter2").wait_with_output().unwrap()).contains("No command on a key"));
}

#[test]
fn over_tls_it_trusts_only_the_listeners_certificate() {
    let (redis, authority) = (Redis::start(), Authority::create());
    let [own, other] = ["cache.example", "other.example"].map(|name| authority.issue(name));
    let sidecar =
        Sidecar::to(redis.url()).flags(&format!("--listen-cert {} --listen-key {}", own.0, own.1)).start();
    let with = |(cert, key): &(String, String)| {
        advise(&sidecar.port.address(), &["--for", "100ms", "--listen-cert", cert, "--listen-key", key])
    };
    assert!(printed(with(&own).wait_with_output().unwrap()).contains("No command on a key"));
    assert!(complaint(with(&other)).contains("certificate"));
    assert!(complaint(advise(&sidecar.port.address(), &[])).contains("--listen-cert"));
}

#[test]
fn a_wrong_address_or_length_is_explained() {
    let (redis, unused) = (Redis::start(), Port::reserve());
    assert!(complaint(advise(&unused.address(), &[])).contains("no sidecar answers"));
    assert!(complaint(advise(&redis.port.address(), &[])).contains("not a snowshed sidecar"));
    assert!(complaint(advise(&unused.address(), &["--for", "2h"])).contains("100ms to 1h"));
}

#[test]
fn samples_are_few_and_end_with_their_client() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).start();
    let mut clients: Vec<_> = (0..4).map(|_| sidecar.client()).collect();
    clients.iter_mut().for_each(|client| client.send("SNOWSHED SAMPLE 3600000"));
    until("four samples", || sidecar.log().matches("sampling keys").count() == 4);
    assert!(sidecar.client().call("SNOWSHED SAMPLE 0").fails_with("ERR too many"));
    assert!(sidecar.client().call("SNOWSHED SAMPLE 3600001").fails_with("ERR expected"));
    clients.pop();
    until("a free seat", || !sidecar.client().call("SNOWSHED SAMPLE 0").is_error());
}

#[test]
fn advice_can_be_appended_to_the_file_that_it_was_taken_under() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "post:[0-9]* db=1");
    let advice = advice_on(&sidecar, || stampede(&sidecar, "post:1"));
    let file = sidecar.path("snowshed.toml");
    sidecar.rewrite_config(&(fs::read_to_string(&file).unwrap() + &advice));
    let checked = printed(snowshed().arg("check").arg("--config").arg(file).output().unwrap());
    assert_eq!(checked.matches("[[rule]]").count(), 2);
}
