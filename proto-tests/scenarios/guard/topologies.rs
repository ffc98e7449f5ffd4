//! Filters on a Cluster and under Sentinel.

use super::*;
use crate::support::{Cluster, Sentinel};

#[test]
fn a_filter_covers_every_node_of_a_cluster() {
    let cluster = Cluster::start();
    let [a, b] = fleet(&cluster.url());
    let (mut writer, mut reader, ids) = (a.client(), b.client(), unseen(60));
    let keys = |ids: Range<u64>| ids.map(|id| format!(" post:{id}")).collect::<String>();
    assert_eq!(writer.call(format!("DEL{}", keys(ids.start..ids.end - 1))), 0);
    assert!(!writer.call(format!("BF.ADD ids {}", ids.end - 1)).is_error());
    assert_none_refused(&mut reader, ids.clone());
    until("an MGET to be refused", || {
        reader.call(format!("MGET{}", keys(unseen(20)))).items().iter().any(|reply| *reply == "NONE")
    });

    // The new owner cannot be told from a replica that was promoted.
    let (slot, from) = (cluster.slot(LEDGER), cluster.home(LEDGER));
    cluster.begin_move(slot, from, (from + 1) % 3);
    cluster.finish_move(slot, from, (from + 1) % 3);
    await_state(&b, "rolled_back");
    eventually(|| {
        let run = bloom(&cluster.url(), &["load", "ids", "-"], &lines(REAL));
        if run.status.success() { Ok(()) } else { Err(format!("{run:?}")) }
    });
    await_refusals(&mut reader);
    assert_none_refused(&mut reader, ids);
}

#[test]
fn a_failover_ends_refusals_until_the_next_load() {
    let servers = Sentinel::start();
    let [sidecar, _] = fleet(&servers.url());
    until("the replica to have the filter", || {
        servers.replica.client().call(["HEXISTS", LEDGER, "trusted"]) == 1
    });
    let mut sentinel = servers.sentinel.client();
    until("a failover", || sentinel.call(["SENTINEL", "FAILOVER", Sentinel::NAME]) == "OK");
    await_state(&sidecar, "rolled_back");
    let mut client = sidecar.client();
    assert_none_refused(&mut client, unseen(50));
    load(&servers.url(), REAL);
    await_refusals(&mut client);
}
