use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use crate::support::{Redis, Sidecar, TIMEOUT, until};

const READERS: usize = 100;

#[test]
fn busy_readers_see_no_error_as_redis_goes_and_returns() {
    let mut redis = Redis::start();
    let sidecar =
        Sidecar::to(redis.url()).set("outage_timeout=1m").rule("post:* on_outage=miss wait=0s").start();
    redis.client().ok("SET post:1 row");
    let (hits, misses, is_over) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let mut clients = [(); READERS].map(|()| sidecar.client());
    clients.iter_mut().for_each(|client| assert_eq!(client.call("GET post:1"), "row"));
    let give_up = Instant::now() + TIMEOUT * 2;
    thread::scope(|scope| {
        for mut client in clients {
            let (hits, misses, is_over) = (&hits, &misses, &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) && Instant::now() < give_up {
                    let reply = client.call("GET post:1");
                    assert!(!reply.is_error(), "{reply:?}");
                    misses.fetch_add(reply.is_nil().into(), Relaxed);
                    hits.fetch_add((reply == "back").into(), Relaxed);
                }
            });
        }
        redis.kill();
        until("the readers to miss", || misses.load(Relaxed) > READERS * 10);
        redis.restart();
        redis.client().ok("SET post:1 back");
        until("the readers to hit", || hits.load(Relaxed) > READERS);
        is_over.store(true, Relaxed);
    });
}
