//! A fleet with its Redis, application and database, and the loop that delivers their messages.

use std::time::Duration;

use crate::{
    app::App,
    checks::{Breach, Promise},
    env::Env,
    lessons::Lessons,
    message::{Act, Message},
    redis::Redis,
    setup::{SECOND, Setup},
    sidecar::Sidecar,
    tally::Tally,
};

pub struct World {
    pub env: Env,
    pub redis: Redis,
    pub app: App,
    lessons: Lessons,
    setup: Setup,
    /// Every one that there has been, and the index of each instance's current one.
    sidecars: Vec<Option<Sidecar>>,
    current: Vec<usize>,
    acts_to_come: usize,
}

impl World {
    pub fn new(setup: Setup, seed: u64) -> Self {
        Self {
            env: Env::new(seed),
            redis: Redis::default(),
            app: App::new(setup),
            lessons: Lessons::default(),
            setup,
            sidecars: (0..setup.sidecars).map(|id| Some(Sidecar::new(id, &setup))).collect(),
            current: (0..setup.sidecars).collect(),
            acts_to_come: 0,
        }
    }

    pub fn new_tally(&mut self) -> usize {
        self.app.tallies.push(Tally::default());
        self.app.tallies.len() - 1
    }

    /// The shortest time that any sidecar takes for a typical fill. Plain Redis has none.
    pub fn shortest_fill_time(&self) -> Option<Duration> {
        self.setup.policy?;
        let learned = self.sidecars.iter().flatten().flat_map(|it| it.coordinator.shared_times(it.rule));
        learned.filter_map(|(_, times)| times.typical).min()
    }

    pub fn plan(&mut self, after: Duration, act: Act) {
        self.acts_to_come += 1;
        self.env.send(self.env.now + after, Message::Act(act));
    }

    /// Runs until all that was planned has happened, and every request has ended.
    pub fn run(&mut self) -> Result<(), Breach> {
        while self.acts_to_come + self.app.unfinished > 0 && self.step()? {}
        let unfinished = self.app.unfinished;
        self.env
            .checks
            .require(Promise::AnsweredOnce, unfinished == 0, || format!("{unfinished} requests hang"));
        self.env.checks.breach.clone().map_or(Ok(()), Err)
    }

    /// Runs on until no timer is left.
    pub fn run_out(&mut self) -> Result<(), Breach> {
        self.run()?;
        let deadline = self.env.now + SECOND * 900;
        while self.step()? {
            self.env
                .checks
                .require(Promise::NothingIsLeft, self.env.now < deadline, || "a timer keeps going".into());
        }
        for left in self.sidecars.iter().flatten().map(Sidecar::leftovers) {
            self.env.checks.require(Promise::NothingIsLeft, left == [0; 4], || format!("{left:?}"));
        }
        self.run()
    }

    /// Delivers the next message, and says whether there was one.
    fn step(&mut self) -> Result<bool, Breach> {
        let env = &mut self.env;
        let Some(message) = env.receive() else { return Ok(false) };
        env.trace(format_args!("{message:?}"));
        match message {
            Message::Act(act) => self.act(act),
            Message::App(message) => self.app.receive(message, env),
            Message::Redis(packet) => self.redis.serve(packet, env),
            Message::Database(message) => self.app.database.receive(message, env),
            Message::Sidecar(id, message) => {
                if let Some(sidecar) = &mut self.sidecars[id] {
                    sidecar.receive(message, env);
                    if let Some(activity) = sidecar.activity.take() {
                        self.lessons.note_activity(id, activity, env);
                    }
                }
            }
            Message::Share(id) => {
                if let Some(sidecar) = &mut self.sidecars[id] {
                    self.lessons.share(id, sidecar, env);
                }
            }
        }
        self.env.checks.breach.clone().map_or(Ok(true), Err)
    }

    fn act(&mut self, act: Act) {
        let env = &mut self.env;
        self.acts_to_come -= 1;
        match act {
            Act::Visit(at, visit) => self.app.visit(self.current[at], visit, env),
            Act::Edit(at, key) => self.app.edit(self.current[at], key, env),
            Act::WriteThrough(at, key) => self.app.write_through(self.current[at], key, env),
            Act::Purge(at, keys) => {
                let cached = keys.iter().copied().filter(|key| self.redis.value(*key, env.now).is_some());
                self.app.purge(self.current[at], &keys, cached.collect(), env);
            }
            Act::Flush(at) => self.app.flush(self.current[at], env),
            Act::Crash(at) => {
                let crashed = std::mem::replace(&mut self.current[at], self.sidecars.len());
                self.app.crash(crashed);
                self.sidecars[crashed] = None;
                let mut sidecar = Sidecar::new(self.current[at], &self.setup);
                self.lessons.join(self.current[at], &mut sidecar, env);
                self.sidecars.push(Some(sidecar));
            }
            Act::SlowDown(by) => self.app.database.slowness *= by,
        }
    }
}
