//! Shares what sidecars have learned, as `operations/fill_times.rs` does. An exchange takes no time, and a
//! flush loses nothing, since the sidecars put it back.

use std::{collections::BTreeMap, time::Duration};

use snowshed::protect::coordinator::SharedTimes;

use crate::{
    env::Env,
    message::Message,
    setup::MS,
    sidecar::{Activity, Sidecar},
};

const TICK: Duration = Duration::from_millis(250);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const READ_EVERY: Duration = Duration::from_secs(2);

type Hash = BTreeMap<Vec<u8>, SharedTimes>;

#[derive(Default)]
struct Exchange {
    agreed: Hash,
    seen: Hash,
    read: Option<Duration>,
    looked: Duration,
    next: Option<Duration>,
}

#[derive(Default)]
pub struct Lessons {
    stored: Hash,
    exchanges: BTreeMap<usize, Exchange>,
}

impl Lessons {
    pub fn note_activity(&mut self, id: usize, activity: Activity, env: &mut Env) {
        let exchange = self.exchanges.entry(id).or_default();
        let at = match activity {
            Activity::Missed if exchange.next.is_some() => return,
            Activity::Missed => env.now + env.dice.up_to(TICK),
            Activity::Held => (env.now + MS).max(exchange.looked + SHORTEST_PAUSE),
        };
        if exchange.next.is_none_or(|next| at < next) {
            exchange.next = Some(at);
            env.send(at, Message::Share(id));
        }
    }

    /// A new sidecar reads the hash at once.
    pub fn join(&mut self, id: usize, sidecar: &mut Sidecar, env: &mut Env) {
        self.exchanges.entry(id).or_default().next = Some(env.now);
        self.share(id, sidecar, env);
    }

    pub fn share(&mut self, id: usize, sidecar: &mut Sidecar, env: &mut Env) {
        let exchange = self.exchanges.entry(id).or_default();
        if exchange.next.take_if(|next| *next <= env.now).is_none() {
            return;
        }
        exchange.looked = env.now;
        let own = |sidecar: &Sidecar| -> Hash {
            sidecar.coordinator.shared_times(sidecar.rule).map(|(name, times)| (name.into(), times)).collect()
        };
        let mut news = own(sidecar);
        news.retain(|name, times| times.differ_from(exchange.agreed.get(name).copied().unwrap_or_default()));
        if news.is_empty() && exchange.read.is_some_and(|read| env.now < read + READ_EVERY) {
            exchange.next = Some(env.now + TICK);
            return env.send(env.now + TICK, Message::Share(id));
        }
        let changed = self.stored.iter().filter(|it| exchange.seen.get(it.0) != Some(it.1));
        sidecar.learn(changed.map(|(topic, figures)| (topic.clone(), *figures)).collect(), env);
        exchange.agreed = own(sidecar);
        self.stored.extend(news.into_keys().filter_map(|topic| {
            let figures = *exchange.agreed.get(&topic)?;
            Some((topic, figures))
        }));
        (exchange.seen, exchange.read) = (self.stored.clone(), Some(env.now));
    }
}
