//! Shares what each rule has learned through a hash in Redis, so that a new sidecar starts with it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use redis::{Cmd, RedisResult};
use tokio::time::{sleep, timeout};

use crate::{
    cache::{ActiveRule, Cache},
    protect::{
        coordinator::{Event, Figures, Library, Topic},
        own_keys,
    },
    upstream::{Activity, BorrowedCredentials, ControlClient, is_refusal},
};

const TICK: Duration = Duration::from_millis(200);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// A rule with misses reads its hash this often, and less often the larger that is.
const READ_EVERY: Duration = Duration::from_secs(2);
const READ_LATER_PER_FIELD: Duration = Duration::from_millis(20);
const MAX_FIELDS: usize = 1024;
/// The hash is then built anew, without the shapes that nobody uses any more.
const LIFESPAN_SECONDS: i64 = 24 * 3600;

type Stored = BTreeMap<Vec<u8>, Vec<u8>>;

/// One rule's dealings with its hash.
#[derive(Default)]
struct Exchange {
    /// This sidecar's figures when it last agreed with Redis.
    agreed: BTreeMap<Topic, Figures>,
    stored: Stored,
    /// When the hash was read, and the rule's activity and Redis's losses until then.
    read: Option<(Instant, u64, u64)>,
}

pub(super) async fn share(cache: Rc<Cache>, noticed: Rc<Cell<u64>>) {
    let losses = || noticed.get() + cache.upstream.counters.flushes.get();
    let (mut exchanges, mut activity) = (BTreeMap::<String, Exchange>::new(), Activity::of(&cache.upstream));
    let [reader, writer] = [(); 2].map(|()| BorrowedCredentials::resting(REST_AFTER_REFUSAL));
    loop {
        let (rules, mut is_refused) = (cache.rules().clone(), false);
        exchanges.retain(|name, _| rules.named(name).is_some());
        for rule in rules.iter().filter(|_| !cache.upstream.is_any_down()) {
            let exchange = exchanges.entry(rule.name.clone()).or_default();
            if exchange.is_due(&cache, rule, losses())
                && exchange
                    .run(&cache, rule, losses(), [&reader, &writer])
                    .await
                    .is_err_and(|it| is_refusal(&it))
            {
                is_refused = true;
                break;
            }
        }
        sleep(SHORTEST_PAUSE).await;
        if is_refused {
            activity.next().await;
        } else {
            drop(timeout(TICK, cache.misses.next_hold()).await);
        }
    }
}

impl Exchange {
    fn is_due(&self, cache: &Cache, rule: &ActiveRule, losses: u64) -> bool {
        let Some((at, misses, lost)) = self.read else { return true };
        let has_rested = at.elapsed() >= READ_EVERY + READ_LATER_PER_FIELD * self.stored.len() as u32;
        let has_news =
            || own_lessons(cache, rule).iter().any(|(topic, figures)| self.is_news(topic, *figures));
        lost != losses || misses != activity_of(rule) && (has_rested || has_news())
    }

    fn is_news(&self, topic: &Topic, figures: Figures) -> bool {
        figures.differ_from(self.agreed.get(topic).copied().unwrap_or_default())
    }

    async fn run(
        &mut self,
        cache: &Cache,
        rule: &ActiveRule,
        losses: u64,
        [reader, writer]: [&BorrowedCredentials; 2],
    ) -> RedisResult<()> {
        let (key, upstream) = (own_keys::fleet_name(&format!("learned:{}", rule.name)), &cache.upstream);
        let read = async |control: ControlClient| {
            control.hurried().query(0, key.as_bytes(), &Cmd::hgetall(&key)).await
        };
        let stored = reader.run(upstream, read).await;
        if !stored.as_ref().is_err_and(is_refusal) {
            self.read = Some((Instant::now(), activity_of(rule), losses));
        }
        let stored: Stored = stored?;
        let is_news = |(topic, figures): &(Topic, Figures)| {
            let is_stored = stored.contains_key(&field_of(topic));
            (self.is_news(topic, *figures) || !is_stored && *figures != Figures::default())
                && (is_stored || stored.len() < MAX_FIELDS)
        };
        let news: Vec<_> =
            own_lessons(cache, rule).into_iter().filter(is_news).map(|(topic, _)| topic).collect();
        let changed = stored.iter().filter(|(field, value)| self.stored.get(*field) != Some(value));
        let lessons: Vec<_> =
            changed.filter_map(|(field, value)| topic_of(field).zip(decode(value))).collect();
        if !lessons.is_empty() {
            cache.misses.handle(Event::Learned { rule: rule.state.id.get(), lessons }, Instant::now());
        }
        // Taken after learning, or news of one figure would undo another sidecar's news of the next.
        self.agreed = own_lessons(cache, rule).into_iter().collect();
        let fields: Vec<_> = news
            .iter()
            .filter_map(|topic| Some((field_of(topic), encode(*self.agreed.get(topic)?))))
            .collect();
        self.stored = stored;
        self.stored.extend(fields.iter().cloned());
        let write = async |control: ControlClient| {
            control.query::<()>(0, key.as_bytes(), &Cmd::hset_multiple(&key, &fields)).await?;
            // The hash may have expired or been flushed since it was read.
            if control.query::<i64>(0, key.as_bytes(), &Cmd::ttl(&key)).await? == -1 {
                control.query(0, key.as_bytes(), &Cmd::expire(&key, LIFESPAN_SECONDS)).await
            } else {
                Ok(())
            }
        };
        if !fields.is_empty() {
            // It is only a hint, so a full Redis or a replica is not asked again until there is more news.
            drop(writer.run(upstream, write).await);
        }
        Ok(())
    }
}

/// What is known of a library counts for the rules that it has missed under.
fn own_lessons(cache: &Cache, rule: &ActiveRule) -> Vec<(Topic, Figures)> {
    let is_relevant = |topic: &Topic| match topic {
        Topic::Library(library) => rule.state.libraries.borrow().contains(library),
        Topic::Shape(_) => true,
    };
    let coordinator = cache.misses.coordinator();
    coordinator.lessons(rule.state.id.get(), Instant::now()).filter(|(topic, _)| is_relevant(topic)).collect()
}

fn field_of(topic: &Topic) -> Vec<u8> {
    match topic {
        Topic::Shape(name) => [b"shape:", &name[..]].concat(),
        Topic::Library(library) => format!("library:{}", library.name()).into(),
    }
}

fn topic_of(field: &[u8]) -> Option<Topic> {
    let library = |name: &[u8]| Library::all().find(|library| library.name().as_bytes() == name);
    let shape = field.strip_prefix(b"shape:").map(|name| Topic::Shape(name.into()));
    shape.or_else(|| field.strip_prefix(b"library:").and_then(library).map(Topic::Library))
}

fn encode(Figures([a, b, c, d, e]): Figures) -> Vec<u8> {
    format!("1:{a}:{b}:{c}:{d}:{e}").into()
}

fn decode(value: &[u8]) -> Option<Figures> {
    let numbers =
        str::from_utf8(value).ok()?.strip_prefix("1:")?.split(':').map(|number| number.parse().ok());
    Some(Figures(numbers.take(5).collect::<Option<Vec<_>>>()?.try_into().ok()?))
}

/// Changes whenever the rule may have learned something.
fn activity_of(rule: &ActiveRule) -> u64 {
    let counters = rule.counters();
    [
        &counters.misses,
        &counters.reads_held,
        &counters.fills,
        &counters.duplicate_fills,
        &counters.origin_calls_saved,
    ]
    .map(|it| it.get())
    .iter()
    .sum()
}
