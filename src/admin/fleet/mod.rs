//! Keeps this sidecar's record in Redis, and reads those of the others.
//!
//! This folder owns the hashes `snowshed:fleet:*`, and writes no other key.

mod record;
mod view;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};
use tokio::time::{sleep, timeout};

use self::record::{GENERATION_SECONDS, Record};
pub use self::view::{Member, View, Viewer};
use super::{Sidecar, Stage, membership::Membership, monitor};
use crate::upstream::{BorrowedCredentials, ControlClient};

/// The record is written more often than Redis is pinged, so an idle sidecar needs no separate heartbeat.
const PERIOD: Duration = Duration::from_secs(10);
/// The first record waits this long, so that a sidecar which crashes at every start leaves none.
const FIRST_AFTER: Duration = Duration::from_secs(8);
/// A new diagnosis or a reload is announced this soon.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
/// These two limits keep a record within a few kilobytes.
const MAX_RULES: usize = 16;
const LONGEST_RELOAD_ERROR: usize = 300;

/// Returns the Unix time in seconds on Redis's clock, which all sidecars share, or else on this host's.
fn time(sidecar: &Sidecar) -> u64 {
    let on_redis = sidecar.cache.upstream.time_at(b"", Instant::now()).0 / 1000;
    if on_redis > 0 { on_redis } else { monitor::unix_seconds() }
}

fn own_record(sidecar: &Sidecar) -> Record {
    let (cache, rules, now) = (&sidecar.cache, sidecar.cache.rules(), Instant::now());
    let figures = rules.iter().flat_map(|rule| rule.counters().figures());
    let mut counters = BTreeMap::new();
    for figure in figures.chain(cache.upstream.counters.figures()).filter(|figure| figure.value > 0) {
        *counters.entry(figure.name.into()).or_default() += figure.value;
    }
    let mut periods: Vec<_> = rules.iter().map(|rule| (rule.name.clone(), rule.periods(now))).collect();
    periods.sort_by_key(|(_, periods)| Reverse(periods.on.reads + periods.off.reads));
    let troubled = rules.iter().filter(|rule| rule.trouble().is_some()).max_by_key(|rule| rule.trouble());
    Record {
        name: sidecar.membership.name.clone(),
        time: time(sidecar),
        version: env!("CARGO_PKG_VERSION").into(),
        config: sidecar.membership.config.borrow().clone(),
        reload: match &*sidecar.membership.last_reload.borrow() {
            None => "none".into(),
            Some(Ok(())) => "ok".into(),
            Some(Err(error)) => error.chars().take(LONGEST_RELOAD_ERROR).collect(),
        },
        diagnosis: monitor::diagnosis(cache).into(),
        troubled_rule: troubled.map(|rule| rule.name.clone()),
        uptime_seconds: (now - sidecar.started).as_secs(),
        clients: sidecar.clients.get() as u64,
        counters,
        periods: periods.into_iter().take(MAX_RULES).collect(),
    }
}

/// Reads the fleet's records, and puts in a fresh one for this sidecar.
pub async fn view(sidecar: &Sidecar) -> RedisResult<View> {
    let read = async |control| View::read(&control, time(sidecar), viewer(sidecar)).await;
    BorrowedCredentials::default().run(&sidecar.cache.upstream, read).await
}

/// Returns a view of this sidecar alone, for when Redis cannot be asked.
pub fn view_of_itself(sidecar: &Sidecar) -> View {
    View::of([], time(sidecar), viewer(sidecar))
}

fn viewer(sidecar: &Sidecar) -> Viewer {
    let own = (!sidecar.cache.rules().set.is_empty()).then(|| own_record(sidecar));
    Viewer { own, last_failure: sidecar.membership.last_failure.get() }
}

/// Writes this sidecar's record every period, and as soon as its diagnosis or its rules change.
pub async fn announce(sidecar: Rc<Sidecar>) {
    let (membership, cache) = (&sidecar.membership, &sidecar.cache);
    let (mut due, mut announced) = (Instant::now(), None);
    sleep(FIRST_AFTER).await;
    while sidecar.stage.get() != Stage::Draining {
        let (config, reload) = (membership.config.borrow().clone(), membership.last_reload.borrow().clone());
        let news = Some((monitor::diagnosis(cache), config, reload));
        if cache.rules().set.is_empty() {
            leave(&sidecar).await;
        } else if Instant::now() >= due || news != announced {
            (due, announced) = (Instant::now() + PERIOD - CHECK_INTERVAL / 2, news);
            let problem = write(&sidecar).await.err().map(|error| error.to_string());
            if problem.is_some() {
                membership.last_failure.set(time(&sidecar));
            }
            membership.problem.replace(problem);
        }
        sleep(CHECK_INTERVAL).await;
    }
}

async fn write(sidecar: &Sidecar) -> RedisResult<()> {
    let (Membership { name, writer, written_to, .. }, upstream) =
        (&sidecar.membership, &sidecar.cache.upstream);
    let record = own_record(sidecar);
    let ([key, _], value) = (record::keys(record.time), record.encode());
    let node = upstream.node_for(Some(key.as_bytes())).filter(|node| !node.is_down());
    let node = node.ok_or_else(|| io::Error::other("Redis is down"))?;
    if sidecar.operations.orders.is_shut_out() {
        return Err(io::Error::other("no user of this sidecar may use the keys snowshed:*").into());
    }
    let was_there = written_to.borrow().as_ref() == Some(&key);
    let work = async |control: ControlClient| {
        let control = control.hurried();
        let is_new: bool = control.query(0, key.as_bytes(), &Cmd::hset(&key, name, &value)).await?;
        if is_new && was_there {
            sidecar.operations.losses.check_soon();
        }
        if is_new || !was_there {
            written_to.take();
            control.query::<()>(0, key.as_bytes(), &Cmd::expire(&key, 2 * GENERATION_SECONDS as i64)).await?;
        }
        Ok(())
    };
    writer.run(upstream, work).await?;
    node.note_heard(Instant::now());
    written_to.replace(Some(key));
    Ok(())
}

/// Removes the record, so that a sidecar which was stopped on purpose is not reported as gone.
pub async fn leave(sidecar: &Sidecar) {
    let Membership { name, writer, written_to, .. } = &sidecar.membership;
    if written_to.take().is_none() {
        return;
    }
    let remove = async |control: ControlClient| {
        for key in record::keys(time(sidecar)) {
            control.query::<()>(0, key.as_bytes(), &Cmd::hdel(&key, name)).await?;
        }
        Ok(())
    };
    drop(timeout(LEAVE_TIMEOUT, writer.run(&sidecar.cache.upstream, remove)).await);
}
