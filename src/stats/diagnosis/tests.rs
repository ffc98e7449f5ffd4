use super::{Trouble::*, *};

/// Runs `seconds` of the same traffic, and returns what stands at the end.
fn run(trend: &mut Trend, seconds: u32, traffic: [u64; 3]) -> Option<Trouble> {
    run_after(&[], trend, seconds, traffic)
}

fn run_after(
    causes: &[RedisEvent],
    trend: &mut Trend,
    seconds: u32,
    [hits, misses, fills]: [u64; 3],
) -> Option<Trouble> {
    let (second, redis_events) =
        (Tally { hits, misses, fills, fills_awaited: misses, ..Tally::default() }, RedisEvents::default());
    causes.iter().for_each(|event| redis_events.note(*event));
    for _ in 0..seconds {
        trend.end_second(trend.total.plus(second), &Rule::with_defaults("*"), &redis_events);
        redis_events.end_second();
    }
    trend.trouble()
}

fn healthy() -> Trend {
    let mut trend = Trend::default();
    assert_eq!(run(&mut trend, 600, [950, 50, 50]), None);
    trend
}

#[test]
fn an_avalanche_is_named_in_its_first_second_and_lingers() {
    let mut trend = healthy();
    assert_eq!(run(&mut trend, 1, [100, 900, 300]), Some(Avalanche));
    let evidence = &trend.finding.as_ref().unwrap().evidence;
    assert_eq!(evidence, "the hit rate is 10%, with 900 misses a second against a usual 50");
    assert_eq!(run(&mut trend, LINGER_SECONDS - 1, [950, 50, 50]), Some(Avalanche));
    assert_eq!(run(&mut trend, 1, [950, 50, 50]), None);
}

#[test]
fn an_avalanche_needs_double_the_usual_misses() {
    assert_eq!(run(&mut healthy(), 1, [10, 99, 99]), None);
    assert_eq!(run(&mut healthy(), 1, [10, 101, 101]), Some(Avalanche));
    assert_eq!(run(&mut Trend::default(), 5, [100, 900, 900]), Some(LowHitRate));
}

#[test]
fn a_baseline_from_history_serves_from_the_first_second() {
    let mut trend = Trend::default();
    trend.baseline.merge(healthy().baseline);
    assert_eq!(run(&mut trend, 1, [100, 900, 900]), Some(Avalanche));
}

#[test]
fn a_scanner_is_penetration_and_never_an_avalanche() {
    let mut trend = healthy();
    assert_eq!(run(&mut trend, 5, [950, 9000, 50]), Some(LowHitRate));
    assert_eq!(run(&mut trend, 1, [950, 9000, 50]), Some(Penetration));
}

#[test]
fn slow_fills_are_not_penetration() {
    let mut trend = Trend::default();
    run(&mut trend, 4, [9000, 500, 0]);
    assert_eq!(run(&mut trend, 30, [9000, 500, 500]), None);
}

#[test]
fn a_small_sample_names_nothing() {
    assert_eq!(run(&mut Trend::default(), 60, [0, 6, 0]), None);
}

#[test]
fn a_hit_rate_is_low_under_80_percent() {
    assert_eq!(run(&mut healthy(), 30, [800, 200, 200]), None);
    assert_eq!(run(&mut healthy(), 30, [799, 201, 201]), Some(LowHitRate));
}

#[test]
fn breakdown_names_the_most_crowded_key() {
    let mut trend = healthy();
    trend.note_waiters(MANY_WAITERS - 1, b"quiet");
    assert_eq!(run(&mut trend, 1, [950, 50, 50]), None);
    trend.note_waiters(70, b"home\n");
    trend.note_waiters(30, b"about");
    assert_eq!(run(&mut trend, 1, [950, 50, 50]), Some(Breakdown));
    assert_eq!(trend.finding.unwrap().evidence, r"70 reads waited at once for the key home\n");
}

#[test]
fn an_event_in_redis_is_the_cause_only_of_misses_that_soon_follow_it() {
    for (event, trouble) in [
        (RedisEvent::Flush, Flush),
        (RedisEvent::Restart, Restart),
        (RedisEvent::Full, RedisFull),
        (RedisEvent::Refusing, WritesRefused),
    ] {
        assert_eq!(run_after(&[event], &mut healthy(), 5, [950, 50, 50]), None);
        assert_eq!(run_after(&[event], &mut healthy(), 1, [30, 120, 0]), Some(trouble));
        assert_eq!(run_after(&[event], &mut healthy(), 200, [30, 120, 0]), Some(Penetration));
    }
}

#[test]
fn a_flush_is_named_on_a_quiet_site_too() {
    assert_eq!(run_after(&[RedisEvent::Flush], &mut Trend::default(), 1, [0, 2, 2]), Some(Flush));
}

#[test]
fn reads_that_are_turned_away_are_trouble_with_a_cause() {
    let diagnose = |second: Tally| {
        let mut trend = Trend::default();
        trend.end_second(second, &Rule::with_defaults("*"), &RedisEvents::default());
        trend.finding.filter(|finding| finding.trouble == TurningAway).map(|finding| finding.to_string())
    };
    let failing = Tally { hits: 2, reads_failed: 48, ..Tally::default() };
    assert!(diagnose(failing).unwrap().contains("48 of 50 recent reads"));
    assert!(diagnose(Tally { overflows: 48, ..failing }).unwrap().contains("`max_miss_rate`"));
    assert!(diagnose(Tally { degraded_reads: 48, ..failing }).unwrap().contains("`slow_fill`"));
    assert!(diagnose(Tally { reads_failed: 0, fallbacks_served: 48, ..failing }).is_some());
    assert!(diagnose(Tally { hits: 10_000, ..failing }).is_none());
}

#[test]
fn holds_are_trouble_while_they_waste_more_time_than_they_spare() {
    for (saved, trouble) in [(0, Some(WastedHolds)), (500, None)] {
        let mut trend = healthy();
        trend.note_fill(Duration::from_millis(100));
        trend.note_wasted(Duration::from_secs(47));
        let total = trend.total.plus(Tally { origin_calls_saved: saved, ..Tally::default() });
        trend.end_second(total, &Rule::with_defaults("*"), &RedisEvents::default());
        assert_eq!(run(&mut trend, 300, [950, 50, 50]), trouble);
        assert_eq!(run(&mut trend, 900, [950, 50, 50]), None);
    }
}

#[test]
fn memory_is_the_cure_only_while_redis_evicts() {
    for (causes, cure) in [(&[RedisEvent::Evictions][..], "`maxmemory`"), (&[], "Longer TTLs")] {
        let mut trend = healthy();
        assert_eq!(run_after(causes, &mut trend, 10, [500, 500, 500]), Some(LowHitRate));
        assert!(trend.finding.unwrap().remedy.contains(cure));
    }
}
