//! Options that a client sets on its connection, which a sidecar has to keep or to withhold.

use crate::support::{Cluster, Redis, Sidecar, until};

/// Whether the server has a connection of that name with `CLIENT NO-EVICT` on.
fn is_spared(server: &Redis, name: &str) -> bool {
    let list = server.client().call("CLIENT LIST").text();
    let has_flag = |field: &str| field.strip_prefix("flags=").is_some_and(|flags| flags.contains('e'));
    list.lines().any(|line| line.contains(&format!(" name={name} ")) && line.split(' ').any(has_flag))
}

#[test]
fn no_evict_holds_on_every_node_and_after_a_reconnect() {
    if !Redis::is_at_least(7) {
        return;
    }
    let cluster = Cluster::start();
    let sidecar = Sidecar::to(cluster.url()).start();
    let mut client = sidecar.client();
    client.ok("CLIENT SETNAME backup");
    client.ok("CLIENT NO-EVICT ON");
    let nodes = || cluster.nodes.iter().take(3).enumerate();
    for (index, node) in nodes() {
        assert!(client.call(["GET", &cluster.key_on(index, "key")]).is_nil());
        assert!(is_spared(node, "backup"));
    }

    let failures = sidecar.stat("upstream_failures");
    cluster.nodes[1].client().call("CLIENT KILL TYPE normal");
    until("the sidecar to notice", || sidecar.stat("upstream_failures") > failures);
    assert!(client.call(["GET", &cluster.key_on(1, "key")]).is_nil());
    assert!(is_spared(&cluster.nodes[1], "backup"));

    client.ok("CLIENT NO-EVICT OFF");
    assert!(nodes().all(|(_, node)| !is_spared(node, "backup")));
}

#[test]
fn no_client_is_redirected_past_the_sidecar() {
    let primary = Redis::start();
    let replica = primary.replica();
    let sidecar = Sidecar::start(&replica, "cache:*");
    let (mut direct, mut client) = (replica.client(), sidecar.client());
    // Only Valkey has the command, and other servers' refusal is passed on.
    let offered = direct.call("CLIENT CAPA redirect");
    assert_eq!(client.call("CLIENT CAPA redirect"), offered);
    assert_eq!(format!("{:?}", direct.call("SET k v")).contains("REDIRECT"), !offered.is_error());
    assert!(format!("{:?}", client.call("SET k v")).contains("READONLY"));
    assert!(client.call("GET k").is_nil());
}
