//! `fleet_max_fills`, with the permits kept by the real script on each kind of server.

use crate::support::{Client, Cluster, Gateway, Profile, Redis, Sentinel, Sidecar, eventually, until};

const RULE: &str = "cache:* name=pages wait=60s lease=60s";
const PERMITS: &str = "snowshed:{budget:pages}:permits~snowshed~meta";

fn fleet<const N: usize>(upstream: &str, settings: &str) -> [Sidecar; N] {
    [(); N].map(|()| Sidecar::to(upstream).rule(&format!("{RULE} {settings}")).start())
}

/// A caller that has read a missing key.
struct Miss {
    client: Client,
    key: String,
}

impl Miss {
    fn send(sidecar: &Sidecar, key: &str) -> Self {
        let mut miss = Self { client: sidecar.client(), key: key.to_owned() };
        miss.client.send(["GET", key]);
        miss
    }

    #[track_caller]
    fn admitted(sidecar: &Sidecar, key: &str) -> Self {
        Self::send(sidecar, key).await_nil()
    }

    #[track_caller]
    fn queued(sidecar: &Sidecar, key: &str) -> Self {
        let before = sidecar.stat("reads_queued");
        let mut miss = Self::send(sidecar, key);
        sidecar.await_stat("reads_queued", before + 1);
        miss.assert_waiting();
        miss
    }

    #[track_caller]
    fn assert_waiting(&mut self) {
        assert!(self.client.is_quiet(), "{} went past the limit", self.key);
    }

    #[track_caller]
    fn await_nil(mut self) -> Self {
        assert!(self.client.read().is_nil(), "{}", self.key);
        self
    }

    #[track_caller]
    fn fill(mut self) {
        self.client.ok(["SETEX", &self.key, "600", "row"]);
    }
}

/// One figure of the first rule in `SNOWSHED RULES`, where nil counts as zero.
#[track_caller]
fn await_figure(sidecar: &Sidecar, name: &str, expected: i64) {
    eventually(|| {
        let rules = sidecar.client().call("SNOWSHED RULES");
        let found = &rules.items()[0].items().chunks(2).find(|pair| pair[0] == name).expect("the field")[1];
        let is_expected = *found == expected || found.is_nil() && expected == 0;
        is_expected.then_some(()).ok_or_else(|| format!("{name} is {found:?}, not {expected}"))
    });
}

#[track_caller]
fn await_permits(redis: &Redis, count: i64) {
    until("the permits to be in Redis", || redis.client().call(["ZCARD", PERMITS]) == count);
}

/// The fleet has a limit of two. Reads queue on every sidecar, and each fill admits the oldest.
#[track_caller]
fn assert_two_at_a_time(fleet: &[Sidecar; 3], prefixes: [&str; 2]) {
    let key = |number: usize| format!("{}{number}", prefixes[number % 2]);
    let [first, mut running] = [0, 1].map(|number| Miss::admitted(&fleet[number], &key(number)));
    let mut queue: Vec<_> =
        (2..).zip([2, 1, 2, 0]).map(|(number, at)| Miss::queued(&fleet[at], &key(number))).collect();
    while !queue.is_empty() {
        running.fill();
        running = queue.remove(0).await_nil();
        queue.iter_mut().take(1).for_each(Miss::assert_waiting);
    }
    [first, running].into_iter().for_each(Miss::fill);
}

#[test]
fn a_rules_limit_admits_the_fleets_reads_in_order_of_arrival() {
    let redis = Redis::start();
    let fleet = fleet(&redis.url(), "fleet_max_fills=2");
    assert_two_at_a_time(&fleet, ["cache:"; 2]);
    await_permits(&redis, 0);
}

#[test]
fn a_limit_at_top_level_is_shared_by_all_rules() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule(RULE).rule("feed:* wait=60s lease=60s");
    let [by_file, by_flag] = [launch.clone().set("fleet_max_fills=2"), launch.flags("--fleet-max-fills 2")];
    assert_two_at_a_time(&[by_file.start(), by_flag.start(), by_file.start()], ["cache:", "feed:"]);
}

#[test]
fn one_rules_queue_does_not_hold_up_another_rule() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url()).rule(&format!("{RULE} fleet_max_fills=1"));
    let sidecar = launch.rule("feed:* wait=60s lease=60s fleet_max_fills=1").start();
    let _page = (Miss::admitted(&sidecar, "cache:1"), Miss::queued(&sidecar, "cache:2"));
    Miss::admitted(&sidecar, "feed:1");
}

#[test]
fn the_limit_holds_on_a_cluster() {
    let cluster = Cluster::start();
    assert_two_at_a_time(&fleet(&cluster.url(), "fleet_max_fills=2"), ["cache:"; 2]);
}

#[test]
fn the_limit_holds_behind_each_hosted_service() {
    for profile in Profile::ALL {
        let redis = Redis::start();
        let gateway = Gateway::new(&redis, profile);
        assert_two_at_a_time(&fleet(&gateway.url(), "fleet_max_fills=2"), ["cache:"; 2]);
    }
}

#[test]
fn permits_are_put_back_after_a_flush() {
    let redis = Redis::start();
    let [busy, other] = fleet(&redis.url(), "fleet_max_fills=1");
    let running = Miss::admitted(&busy, "cache:1");
    assert_eq!(redis.client().pipeline(["FLUSHALL", "SCRIPT FLUSH"]), ["OK"; 2]);
    await_permits(&redis, 1);
    let next = Miss::queued(&other, "cache:2");
    running.fill();
    next.await_nil();
}

#[test]
fn a_queued_read_outlives_a_flush() {
    let redis = Redis::start();
    let [busy, other] = fleet(&redis.url(), "fleet_max_fills=1");
    let (running, next) = (Miss::admitted(&busy, "cache:1"), Miss::queued(&other, "cache:2"));
    redis.client().ok("FLUSHALL");
    running.fill();
    next.await_nil().fill();
    await_permits(&redis, 0);
}

#[test]
fn permits_are_put_back_after_a_failover() {
    let mut group = Sentinel::start();
    let [busy, other] = fleet(&group.url(), "fleet_max_fills=1");
    let running = Miss::admitted(&busy, "cache:1");
    // The replica loses the permit, as one that lagged would.
    await_permits(&group.replica, 1);
    group.primary.kill();
    let lose = ["CONFIG SET replica-read-only no", "FLUSHALL"];
    assert_eq!(group.replica.client().pipeline(lose), ["OK"; 2]);
    for sidecar in [&busy, &other] {
        sidecar.await_log(&format!("the primary is {}", group.replica.port.address()));
        await_figure(sidecar, "own_share", 0);
    }
    await_permits(&group.replica, 1);
    let next = Miss::queued(&other, "cache:2");
    Miss { client: busy.client(), ..running }.fill();
    next.await_nil();
}

#[test]
fn a_permit_whose_fill_ends_while_redis_refuses_is_not_lost() {
    let redis = Redis::start();
    let [busy, other] = fleet(&redis.url(), "fleet_max_fills=1");
    let running = Miss::admitted(&busy, "cache:1");
    redis.client().ok("ACL SETUSER default -@scripting");
    running.fill();
    await_figure(&busy, "own_share", 1);
    redis.client().ok("ACL SETUSER default +@scripting");
    await_permits(&redis, 0);
    Miss::admitted(&other, "cache:2");
}

#[test]
fn a_killed_sidecars_permit_and_place_in_the_queue_are_freed() {
    let redis = Redis::start();
    let launch = Sidecar::to(redis.url());
    let mut doomed = launch.rule("cache:* name=pages wait=60s lease=3s fleet_max_fills=1").start();
    let [survivor] = fleet(&redis.url(), "fleet_max_fills=1");
    let _callers = (Miss::admitted(&doomed, "cache:1"), Miss::send(&doomed, "cache:2"));
    until("the second read to queue or run", || doomed.stat("reads_queued") + doomed.stat("misses") > 1);
    doomed.kill();
    Miss::admitted(&survivor, "cache:3").fill();
    await_permits(&redis, 0);
}

#[test]
fn where_redis_refuses_each_sidecar_keeps_to_its_share_and_says_so() {
    let redis = Redis::start();
    let fleet: [_; 2] = fleet(&redis.url(), "fleet_max_fills=4");
    for (number, at) in [0, 1, 0].into_iter().enumerate() {
        Miss::admitted(&fleet[at], &format!("cache:warm:{number}")).fill();
    }
    await_permits(&redis, 0);
    redis.client().ok("ACL SETUSER default -@scripting");
    for (at, sidecar) in fleet.iter().enumerate() {
        let [first, _second] = [1, 2].map(|number| Miss::admitted(sidecar, &format!("cache:{at}:{number}")));
        let third = Miss::queued(sidecar, &format!("cache:{at}:3"));
        await_figure(sidecar, "own_share", 2);
        sidecar.await_log("keeps to its share");
        first.fill();
        third.await_nil();
    }
    redis.client().ok("ACL SETUSER default +@scripting");
    await_permits(&redis, 4);
    fleet.iter().for_each(|sidecar| await_figure(sidecar, "own_share", 0));
}

#[test]
fn rules_shows_the_fleets_figures_on_each_sidecar_that_takes_part() {
    let redis = Redis::start();
    let fleet: [_; 3] = fleet(&redis.url(), "fleet_max_fills=2");
    let _running = [0, 1].map(|at| Miss::admitted(&fleet[at], &format!("cache:{at}")));
    let _queued = [3, 4].map(|number| Miss::queued(&fleet[2], &format!("cache:{number}")));
    for sidecar in &fleet {
        for name in ["fleet_limit", "permits_in_use", "permits_wanted"] {
            await_figure(sidecar, name, 2);
        }
    }
}

#[test]
fn a_quiet_day_writes_no_budget() {
    // A busy machine can make a fill late, and the fleet is rightly told of that, so one quiet run will do.
    until("a run that leaves the budget alone", || {
        let redis = Redis::start();
        let fleet: [_; 2] = fleet(&redis.url(), "");
        (0..10).for_each(|number| Miss::admitted(&fleet[number % 2], &format!("cache:{number}")).fill());
        redis.client().call("KEYS *budget*").items().is_empty() && redis.calls("zadd") == 0
    });
}
