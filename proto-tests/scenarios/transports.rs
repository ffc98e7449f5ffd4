//! TLS and Unix sockets on both sides, and passwords from files.

use std::{fs, path::Path, process::Command};

use crate::support::{Authority, Client, Cluster, Launch, Port, Redis, Sentinel, Sidecar, stampede, until};

const RULE: &str = "cache:* wait=60s lease=60s";

fn over_tls(host: &str, port: &Port) -> Launch {
    Sidecar::to(format!("rediss://{host}:{port}")).rule(RULE)
}

/// Leases, shared and dedicated connections, and a value of many TLS records.
#[track_caller]
fn assert_serves(sidecar: Sidecar) {
    let (mut client, big) = (sidecar.client(), "r".repeat(3_000_000));
    client.ok(["SETEX", "cache:big", "600", &big]);
    assert!(client.call("GET cache:big") == big);
    assert_eq!(client.pipeline(["MULTI", "APPEND cache:big !", "EXEC"])[2].items(), [3_000_001]);
    assert_eq!(stampede(&[sidecar], 10, "cache:k"), 1);
}

/// As when Redis is absent: an error for each command, on a connection that stays open.
#[track_caller]
fn assert_unreachable(sidecar: &Sidecar) {
    assert!(sidecar.client().is_cut_off_by("SET k v") && sidecar.client().is_cut_off_by("GET cache:k"));
}

#[test]
fn tls_upstream_with_its_own_authority() {
    let authority = Authority::create();
    let (_redis, port) = authority.redis("127.0.0.1", false);
    assert_serves(over_tls("127.0.0.1", &port).set(&format!("upstream_ca={}", authority.root())).start());
}

#[test]
fn tls_upstream_by_name_with_the_roots_of_the_system() {
    let authority = Authority::create();
    let (_redis, port) = authority.redis("localhost", false);
    assert_serves(over_tls("localhost", &port).env("SSL_CERT_FILE", &authority.root()).start());
}

#[test]
fn tls_upstream_that_asks_for_a_client_certificate() {
    let authority = Authority::create();
    let (_redis, port) = authority.redis("127.0.0.1", true);
    let launch = over_tls("127.0.0.1", &port).set(&format!("upstream_ca={}", authority.root()));
    assert_unreachable(&launch.start());
    let (cert, key) = authority.issue("sidecar");
    assert_serves(launch.set(&format!("upstream_cert={cert} upstream_key={key}")).start());
}

#[test]
fn tls_upstream_that_fails_verification_is_never_used() {
    let (authority, unrelated) = (Authority::create(), Authority::create());
    for (name, trusted) in [("127.0.0.1", &unrelated), ("another.test", &authority)] {
        let (redis, port) = authority.redis(name, false);
        let sidecar = over_tls("127.0.0.1", &port).set(&format!("upstream_ca={}", trusted.root())).start();
        assert_unreachable(&sidecar);
        sidecar.await_log("certificate");
        assert_eq!(redis.client().call("DBSIZE"), 0);
    }
}

/// The paths of a self-signed X.509 version 1 certificate and its key. rcgen writes only version 3.
fn version_1_pair(folder: &Path, name: &str, algorithm: &str) -> (String, String) {
    let openssl =
        |line: &str| Command::new("openssl").args(line.split(' ')).current_dir(folder).output().unwrap();
    openssl(&format!("req -new -newkey {algorithm} -nodes -subj /CN={name} -keyout {name}.key -out request"));
    // OpenSSL 3.2 and later write version 1 only with this option, which earlier ones lack.
    if !openssl(&format!("req -x509v1 -in request -key {name}.key -out {name}.crt")).status.success() {
        openssl(&format!("x509 -req -in request -signkey {name}.key -out {name}.crt"));
    }
    let text = openssl(&format!("x509 -text -in {name}.crt")).stdout;
    assert!(String::from_utf8_lossy(&text).contains("Version: 1 "));
    ["crt", "key"].map(|ending| format!("{}/{name}.{ending}", folder.display())).into()
}

#[test]
fn tls_upstream_with_version_1_certificates() {
    let folder = tempfile::tempdir().unwrap();
    for algorithm in ["rsa:2048", "ec -pkeyopt ec_paramgen_curve:P-384"] {
        let [(cert, key), (own_cert, own_key)] =
            ["redis", "sidecar"].map(|name| version_1_pair(folder.path(), name, algorithm));
        for protocol in ["TLSv1.2", "TLSv1.3"] {
            let port = Port::reserve();
            let _redis = Redis::with(&format!(
                "--tls-port {port} --tls-protocols {protocol} --tls-cert-file {cert} --tls-key-file {key} \
                 --tls-ca-cert-file {own_cert}"
            ));
            let trusting = |ca: &str| {
                let settings = format!("upstream_ca={ca} upstream_cert={own_cert} upstream_key={own_key}");
                over_tls("127.0.0.1", &port).set(&settings).start()
            };
            trusting(&cert).client().ok("SET k v");
            let unpinned = trusting(&own_cert);
            assert_unreachable(&unpinned);
            unpinned.await_log("reissue it");
        }
    }
}

#[test]
fn tls_cluster() {
    let authority = Authority::create();
    let cluster = Cluster::over_tls(&authority, "127.0.0.1");
    let launch = Sidecar::to(format!("rediss+cluster://{}", cluster.tls_ports[0].address())).rule(RULE);
    let sidecar = launch.set(&format!("upstream_ca={}", authority.root())).start();
    let keys = [0, 1, 2].map(|node| cluster.key_on(node, "key"));
    assert_eq!(sidecar.client().pipeline(keys.iter().map(|key| ["SET", key, "v"])), ["OK"; 3]);
    assert_eq!(sidecar.client().keys().len(), 3);
    assert_serves(sidecar);
}

#[test]
fn tls_sentinel() {
    let (authority, port) = (Authority::create(), Port::reserve());
    let (_primary, primary_port) = authority.redis("127.0.0.1", false);
    let options =
        format!("--tls-replication yes --tls-port {port} {}", authority.options("127.0.0.1", false));
    let _sentinel = Sentinel::watching_port(&primary_port, &options);
    let launch = Sidecar::to(format!("rediss+sentinel://{}/{}", port.address(), Sentinel::NAME)).rule(RULE);
    assert_serves(launch.set(&format!("upstream_ca={}", authority.root())).start());
}

#[test]
fn tls_listener_serves_only_tls() {
    let (redis, authority) = (Redis::start(), Authority::create());
    let (cert, key) = authority.issue("127.0.0.1");
    let sidecar =
        Sidecar::to(redis.url()).rule(RULE).set(&format!("listen_cert={cert} listen_key={key}")).start();
    let _never_shakes_hands = sidecar.client();
    let [mut winner, mut waiter] = [(); 2].map(|()| authority.client(sidecar.port.number));
    assert!(winner.call("GET cache:k").is_nil());
    waiter.send("GET cache:k");
    until("a held read", || winner.count("snowshed", "snowshed_reads_held") == 1);
    let big = "r".repeat(3_000_000);
    winner.ok(["SETEX", "cache:k", "600", &big]);
    assert!(waiter.read() == big);

    assert!(sidecar.client().try_call("SET plain v").is_err());
    assert_eq!(winner.call("EXISTS plain"), 0);
}

#[test]
fn unix_sockets_on_both_sides() {
    let folder = tempfile::tempdir().unwrap();
    let (upstream, listen) = (folder.path().join("redis.sock"), folder.path().join("snowshed.sock"));
    let _redis = Redis::with(&format!("--unixsocket {upstream:?}"));
    until("Redis's socket", || Client::try_connect_unix(&upstream).is_ok());
    let mut sidecar =
        Sidecar::to(format!("unix://{}", upstream.display())).rule(RULE).listen_on(listen).start();
    // A killed process leaves its socket file behind.
    sidecar.restart();
    assert_serves(sidecar);
}

#[test]
fn a_password_file_is_for_snowshed_alone() {
    let redis = Redis::with("--requirepass other --user sidecar on \">two words\" ~* &* +@all");
    let file = redis.path("password");
    fs::write(&file, "two words\r\n").unwrap();
    let settings = format!("upstream_user=sidecar upstream_password_file={}", file.display());
    let sidecar = Sidecar::to(redis.url()).rule(RULE).set(&settings).start();
    let (mut client, mut direct) = (sidecar.client(), redis.client());
    direct.ok("AUTH other");
    until("snowshed to log in", || direct.call("CLIENT LIST").text().contains("user=sidecar"));
    assert!(client.call("GET cache:k").fails_with("NOAUTH"));
    assert_eq!(client.pipeline(["AUTH other", "ACL WHOAMI"]), ["OK", "default"]);
}

#[test]
fn tls_cluster_that_announces_addresses_which_its_certificate_lacks() {
    let authority = Authority::create();
    let cluster = Cluster::over_tls(&authority, "cache.test");
    let launch = Sidecar::to(format!("rediss+cluster://{}", cluster.tls_ports[0].address())).rule(RULE);
    let launch = launch.set(&format!("upstream_ca={}", authority.root()));
    assert_unreachable(&launch.clone().set("upstream_tls_name=other.test").start());
    let sidecar = launch.set("upstream_tls_name=cache.test").start();
    assert_eq!(sidecar.client().keys().len(), 0);
    assert_serves(sidecar);
}

#[test]
fn a_self_signed_certificate_is_accepted_only_if_it_is_the_very_one() {
    // As `openssl req -x509` makes them: marked as an authority, and naming no host.
    let [(cert, key), (lookalike, _)] = [&Authority::create(), &Authority::create()].map(Authority::own_pair);
    let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    let save = |name: &str, pem: &str| {
        fs::write(folder.path().join(name), pem).unwrap();
        folder.path().join(name).display().to_string()
    };
    let (cert, key, lookalike) = (save("cert", &cert), save("key", &key), save("lookalike", &lookalike));
    let _redis = Redis::with(&format!(
        "--tls-port {port} --tls-cert-file {cert} --tls-key-file {key} --tls-auth-clients no"
    ));
    assert_unreachable(&over_tls("127.0.0.1", &port).set(&format!("upstream_ca={lookalike}")).start());
    assert_serves(over_tls("127.0.0.1", &port).set(&format!("upstream_ca={cert}")).start());
}
