//! The fence, where a key's mark has to share its slot and a command may be split.

use crate::support::{Cluster, Sidecar};

#[test]
fn a_fill_from_before_a_change_is_deleted_on_every_node() {
    let cluster = Cluster::start();
    let fleet =
        [(); 2].map(|()| Sidecar::to(cluster.url()).rule("cache:* wait=0s lease=60s fence=true").start());
    let [mut filler, mut updater] = fleet.each_ref().map(Sidecar::client);
    let changes: [&[&str]; 6] = [
        &["DEL $key"],
        &["DEL cache:a $key cache:b cache:c"],
        &["MSET cache:a 1 $key new cache:b 2"],
        &["MULTI", "DEL $key", "EXEC"],
        &["EVAL \"return redis.call('del', KEYS[1])\" 1 $key"],
        &["EVAL \"return redis.call('set', KEYS[1], 'new')\" 1 $key"],
    ];
    let fills: [&[&str]; 4] = [
        &["SETEX $key 600 $row"],
        &["MULTI", "SETEX $key 600 $row", "EXEC"],
        &["MULTI", "DEL $key", "SET $key $row", "EXEC"],
        &["MSET cache:d 1 $key $row cache:e 2"],
    ];
    for (number, (change, fill)) in
        changes.iter().flat_map(|change| fills.map(|fill| (change, fill))).enumerate()
    {
        let (node, case) = (number % 3, format!("{change:?} and {fill:?}"));
        let key = cluster.key_on(node, &format!("cache:{number}:"));
        let spell = |lines: &[&str], row| -> Vec<_> {
            lines.iter().map(|line| line.replace("$key", &key).replace("$row", row)).collect()
        };
        let stored = || cluster.nodes[node].client().call(["GET", &key]);
        assert!(filler.call(["GET", &key]).is_nil());
        let replies = [updater.pipeline(spell(change, "")), filler.pipeline(spell(fill, "old"))];
        let text = format!("{replies:?}");
        assert!(!text.contains('-') && !text.contains("FENCED"), "{case}: {text}");
        assert!(stored().is_nil(), "{case} left {:?}", stored());

        assert!(filler.call(["GET", &key]).is_nil());
        filler.pipeline(spell(fill, "new"));
        assert_eq!(stored(), "new", "{case}");
    }
}
