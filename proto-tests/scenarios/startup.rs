//! Wrong settings, who is let in, and what the log may say.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};

use crate::support::{Client, Port, Process, Redis, Sidecar, snowshed, together, until};

#[test]
fn a_wrong_flag_is_named_with_what_would_be_valid() {
    for (flags, expected) in [
        ("--protect cache:* --jitter lots", ["--jitter", "%"]),
        ("--protect cache:* --wait 800", ["--wait", "ms"]),
        ("--preset djnago", ["--preset", "django"]),
        ("--protcet cache:*", ["--protcet", "--protect"]),
        ("--config absent.toml", ["absent.toml", "No such file"]),
    ] {
        let log = refusal(&Port::reserve(), flags, "");
        assert!(expected.iter().all(|text| log.contains(text)), "{flags}: {log}");
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_line() {
    let log = refusal(&Port::reserve(), "--config file.toml", "[[rule]]\nmatch = 'cache:*'\nstael = '60s'\n");
    assert!(["file.toml", "line 3", "stael", "stale"].iter().all(|text| log.contains(text)), "{log}");
}

#[test]
fn an_address_in_use_is_named() {
    let occupant = Redis::start();
    let log = refusal(&occupant.port, "", "");
    assert!(log.contains(&occupant.port.address()) && log.contains("in use"), "{log}");
}

/// What snowshed says as it exits with a failure.
fn refusal(listen: &Port, flags: &str, file: &str) -> String {
    let (folder, upstream, mut command) = (tempfile::tempdir().unwrap(), Port::reserve(), snowshed());
    fs::write(folder.path().join("file.toml"), file).unwrap();
    command.args(["--listen", &listen.address(), "--upstream", &format!("redis://{}", upstream.address())]);
    command.args(flags.split_whitespace());
    let mut process = Process::spawn(command, folder);
    assert!(process.await_exit().code().is_some_and(|code| code != 0 && code != 101), "{flags}");
    process.log()
}

#[test]
fn passwords_never_reach_the_log() {
    let mut redis = Redis::with("--requirepass own-hunter2 --user app on >app-hunter2 ~* +@all");
    let url = format!("redis://:own-hunter2@{}", redis.port.address());
    let sidecars = [url.clone(), url.replace("own-", "outdated-")]
        .map(|url| Sidecar::to(url).rule("cache:*").env("RUST_LOG", "trace").start());
    let converse = |sidecar: &Sidecar| {
        let mut client = sidecar.client();
        client.pipeline(["AUTH wrong-hunter2", "HELLO 3 AUTH app app-hunter2", "GET cache:k"]);
        let info = format!("{:?}", client.call("INFO snowshed"));
        assert!(!info.contains("hunter2"), "{info}");
        client.pipeline(["ACL SETUSER other >new-hunter2", "AUTH app app-hunter2 extra"]);
        assert!(client.try_call(["AUTH", "app"]).is_ok());
        client.write(b"AUTH \"open-hunter2\r\n");
        assert!(client.read().is_error());
    };
    sidecars.iter().for_each(converse);
    redis.kill();
    for sidecar in &sidecars {
        assert!(sidecar.client().is_cut_off_by("AUTH wrong-hunter2"));
        let info = sidecar.client().pipeline(["HELLO 3 AUTH app app-hunter2", "INFO snowshed"]);
        assert!(!format!("{info:?}").contains("hunter2"), "{info:?}");
        let log = sidecar.log();
        assert!(log.contains(&redis.port.address()) && !log.contains("hunter2"), "{log}");
    }
}

#[test]
fn protected_mode_refuses_outsiders_until_redis_has_a_password() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "cache:*");
    let Some(mut refused) = outsider(&sidecar) else { return };
    let reply = refused.call("SET k v");
    assert!(reply.fails_with("DENIED") && format!("{reply:?}").contains("protected_mode"), "{reply:?}");
    assert!(refused.is_closed());
    // A login that Redis takes from anyone is no password.
    assert!(outsider(&sidecar).unwrap().call("AUTH default anything").fails_with("DENIED"));
    assert_eq!(sidecar.client().call("EXISTS k"), 0);

    redis.client().ok("CONFIG SET requirepass secret");
    until("an outsider to be let in", || outsider(&sidecar).unwrap().call("AUTH secret") == "OK");
    assert!(outsider(&sidecar).unwrap().call("GET k").fails_with("NOAUTH"));
}

#[test]
fn protected_mode_refuses_outsiders_that_came_during_an_outage() {
    let mut redis = Redis::start();
    redis.kill();
    let sidecar = Sidecar::start(&redis, "cache:* on_outage=miss");
    sidecar.await_log("is unavailable");
    let [Some(mut plain), Some(mut logging_in)] = [(); 2].map(|()| outsider(&sidecar)) else { return };
    assert!(plain.call("PING").is_error() && logging_in.call("PING").is_error());
    redis.restart();
    until("recovery", || sidecar.client().call("SET k v") == "OK");
    assert!(plain.call("GET k").fails_with("DENIED"));
    assert!(logging_in.call("AUTH default anything").fails_with("DENIED"));
}

#[test]
fn protected_mode_can_be_switched_off() {
    let redis = Redis::start();
    let sidecar = Sidecar::to(redis.url()).set("protected_mode=false").start();
    let Some(mut client) = outsider(&sidecar) else { return };
    client.ok("SET k v");
}

/// Reaches the sidecar's loopback port from this machine's own network address, if it has one.
fn outsider(sidecar: &Sidecar) -> Option<Client> {
    let addresses = if_addrs::get_if_addrs().unwrap().into_iter().map(|interface| interface.ip());
    let Some(own) = addresses.filter(IpAddr::is_ipv4).find(|ip| !ip.is_loopback()) else {
        eprintln!("skipped: this machine has only loopback addresses");
        return None;
    };
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from((own, 0)).into()).unwrap();
    socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, sidecar.port.number)).into()).unwrap();
    Some(Client::over(socket, |socket| socket))
}

#[test]
fn simultaneous_logins_each_get_their_own_verdict() {
    let redis = Redis::with("--requirepass secret");
    let sidecar = Sidecar::start(&redis, "cache:*");
    together(0..20, |caller| {
        for _ in 0..20 {
            let login = if caller % 2 == 0 { "AUTH secret" } else { "AUTH wrong" };
            let replies = sidecar.client().pipeline([login, "PING"]);
            let admitted = replies == ["OK", "PONG"];
            let refused = replies[0].fails_with("WRONGPASS") && replies[1].fails_with("NOAUTH");
            assert!(if caller % 2 == 0 { admitted } else { refused }, "{login}: {replies:?}");
        }
    });
}
