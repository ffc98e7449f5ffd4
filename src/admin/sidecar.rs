//! The state of the running process, and the reloading of its settings.

use std::{cell::Cell, error::Error, rc::Rc, time::Instant};

use super::{membership::Membership, monitor::Monitor, secrets::Secrets};
use crate::{
    cache::Cache,
    config::{self, Flags, Settings},
    operations::Operations,
    protect::rules::Rule,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Redis has not answered yet.
    Starting,
    Ready,
    Draining,
}

/// The running process.
pub struct Sidecar {
    pub cache: Rc<Cache>,
    pub operations: Operations,
    pub started: Instant,
    pub stage: Cell<Stage>,
    pub clients: Cell<usize>,
    /// How many clients the limit on open files has room for.
    file_room: usize,
    pub secrets: Secrets,
    pub(super) membership: Membership,
    pub(super) monitor: Rc<Monitor>,
    pub(super) flags: Flags,
}

impl Sidecar {
    pub fn new(cache: Rc<Cache>, flags: Flags, settings: Settings) -> Rc<Self> {
        warn_of_cautions(&settings);
        let file_room = room_in_files(&settings);
        let membership = Membership::new(&settings);
        let operations = Operations::start(cache.clone(), settings);
        Rc::new(Self {
            membership,
            monitor: Monitor::start(cache.clone()),
            cache,
            operations,
            started: Instant::now(),
            stage: Stage::Starting.into(),
            clients: Cell::new(0),
            file_room,
            secrets: Default::default(),
            flags,
        })
    }

    pub fn settings(&self) -> Rc<Settings> {
        self.operations.settings()
    }

    pub fn max_clients(&self) -> usize {
        self.settings().max_clients.min(self.file_room)
    }

    /// Names the breaker's state, which is "off" unless a rule sets `on_outage`.
    pub(super) fn breaker(&self) -> &'static str {
        match self.cache.upstream.breaker.get() {
            None => "off",
            Some(_) if self.cache.upstream.is_any_down() => "open",
            Some(_) => "closed",
        }
    }

    /// Reads the settings again. Bad settings change nothing, and a bad certificate keeps the old one.
    pub fn reload(&self) -> Result<(), Box<dyn Error>> {
        self.note_reload(self.apply_new_settings())
    }

    pub(super) fn note_reload(&self, outcome: Result<(), Box<dyn Error>>) -> Result<(), Box<dyn Error>> {
        if outcome.is_err() {
            self.cache.upstream.counters.reloads_failed.add_one();
        }
        self.membership.note_reload(&self.settings(), outcome.as_ref().map_err(ToString::to_string).copied());
        outcome
    }

    fn apply_new_settings(&self) -> Result<(), Box<dyn Error>> {
        let new = config::load(&self.flags)
            .inspect_err(|error| tracing::error!("keeping the old rules: {error}"))?;
        let old = self.settings();
        let fixed = [
            ("listen", old.listen != new.listen || old.listen_tls.is_some() != new.listen_tls.is_some()),
            ("upstream", !old.upstream.has_same_servers(&new.upstream)),
            ("admin", old.admin != new.admin || old.admin_token.is_some() != new.admin_token.is_some()),
            ("history", old.history != new.history),
            ("log_format", old.log_format != new.log_format),
        ];
        for (name, _) in fixed.iter().filter(|(_, has_changed)| *has_changed) {
            tracing::warn!("the change to `{name}` takes effect at the next start");
        }
        let renewal = self.secrets.renew(&self.cache.upstream, &old, &new);
        let new = Settings {
            listen: old.listen.clone(),
            listen_tls: old.listen_tls.clone(),
            upstream: old.upstream.clone(),
            admin: old.admin.clone(),
            admin_token: old.admin_token.clone(),
            history: old.history.clone(),
            log_format: old.log_format,
            ..new
        };
        tracing::info!("reloaded; {}", coverage(&new));
        warn_of_cautions(&new);
        self.operations.apply(new);
        Ok(renewal.inspect_err(|error| tracing::error!("{error}"))?)
    }
}

fn warn_of_cautions(settings: &Settings) {
    config::cautions(settings).for_each(|text| tracing::warn!("{text}"));
}

/// Raises the limit on open files as far as it goes, and sets some aside for connections to Redis.
fn room_in_files(settings: &Settings) -> usize {
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    let room = files.saturating_sub((files / 8).max(40)).max(1).try_into().unwrap_or(usize::MAX);
    if room < settings.max_clients {
        tracing::warn!(
            "`max_clients` is cut to {room}, since only {files} files may be open; raise `ulimit -n`"
        );
    }
    room
}

/// Says what is protected, for the log.
pub fn coverage(settings: &Settings) -> String {
    const MAX_NAMED: usize = 8;
    let name =
        |rule: &Rc<Rule>| format!("{:?}{}", rule.name, if rule.observe { " (only observing)" } else { "" });
    let names: Vec<_> = settings.rules.iter().take(MAX_NAMED).map(name).collect();
    match settings.rules.len() {
        0 => {
            "no rule is set, so nothing is protected: add --protect 'cache:*', --preset NAME or --config FILE"
                .into()
        }
        1..=MAX_NAMED => format!("protecting {}", names.join(", ")),
        count => format!("protecting {} and {} more", names.join(", "), count - MAX_NAMED),
    }
}
