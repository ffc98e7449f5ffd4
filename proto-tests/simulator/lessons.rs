//! Shares what sidecars have learned, as `operations/lessons.rs` does. An exchange takes no time, and a
//! flush loses nothing, since the sidecars put it back.

use std::{collections::BTreeMap, time::Duration};

use snowshed::protect::coordinator::{Coordinator, Figures, RuleId, Topic};

use crate::env::{Env, Message};

const TICK: Duration = Duration::from_millis(250);
const READ_EVERY: Duration = Duration::from_secs(2);

type Hash = BTreeMap<Topic, Figures>;

#[derive(Default)]
struct Exchange {
    agreed: Hash,
    seen: Hash,
    read: Duration,
    is_awaited: bool,
}

#[derive(Default)]
pub struct Lessons {
    stored: Hash,
    exchanges: BTreeMap<usize, Exchange>,
}

impl Lessons {
    /// A new sidecar reads the hash at once.
    pub fn join(&mut self, sidecar: usize, coordinator: &mut Coordinator, rule: RuleId, env: &Env) {
        let now = env.instant(env.now);
        self.stored.iter().for_each(|(topic, figures)| coordinator.learn(rule, topic, *figures, now));
        let (agreed, seen) = (coordinator.lessons(rule, now).collect(), self.stored.clone());
        self.exchanges.insert(sidecar, Exchange { agreed, seen, read: env.now, is_awaited: false });
    }

    /// The sidecar has had a miss or a fill.
    pub fn note_activity(&mut self, sidecar: usize, env: &mut Env) {
        if !std::mem::replace(&mut self.exchanges.entry(sidecar).or_default().is_awaited, true) {
            let at = env.now + env.dice.up_to(TICK);
            env.send(at, Message::Share(sidecar));
        }
    }

    pub fn share(&mut self, sidecar: usize, coordinator: &mut Coordinator, rule: RuleId, env: &mut Env) {
        let (now, exchange) = (env.instant(env.now), self.exchanges.entry(sidecar).or_default());
        let is_news = |(topic, figures): &(Topic, Figures)| {
            figures.differ_from(exchange.agreed.get(topic).copied().unwrap_or_default())
        };
        let news: Vec<_> = coordinator.lessons(rule, now).filter(is_news).collect();
        if news.is_empty() && env.now < exchange.read + READ_EVERY {
            return env.send(env.now + TICK, Message::Share(sidecar));
        }
        for (topic, figures) in self.stored.iter().filter(|it| exchange.seen.get(it.0) != Some(it.1)) {
            coordinator.learn(rule, topic, *figures, now);
        }
        self.stored.extend(news);
        let (agreed, seen) = (coordinator.lessons(rule, now).collect(), self.stored.clone());
        *exchange = Exchange { agreed, seen, read: env.now, is_awaited: false };
    }
}
