//! Work on the whole cache or the whole fleet, for commands, buttons and subcommands alike.

mod degrade;
mod expire;
mod lessons;
mod losses;
pub mod sweep;
pub mod unwrap;
pub mod warm;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

pub use degrade::Reach;
pub use expire::Expiry;
use tokio::task::spawn_local;

use crate::{
    cache::Cache,
    config::{Settings, Warm},
};

/// A sidecar's part in them. Errors are sentences for the operator.
pub struct Operations {
    cache: Rc<Cache>,
    orders: degrade::Orders,
    expiries_running: Cell<usize>,
    warm: RefCell<Option<Rc<Warm>>>,
    /// The latest that this sidecar began.
    warm_up: RefCell<Option<Rc<RefCell<warm::WarmUp>>>>,
    is_leaving: Cell<bool>,
    /// How many flushes and restarts have been noticed.
    losses: Rc<Cell<u64>>,
}

impl Operations {
    pub fn start(cache: Rc<Cache>, settings: &Settings) -> Rc<Self> {
        let operations = Rc::new(Self {
            cache,
            orders: Default::default(),
            expiries_running: Cell::new(0),
            warm: RefCell::default(),
            warm_up: RefCell::default(),
            is_leaving: Cell::new(false),
            losses: Rc::default(),
        });
        operations.apply(settings);
        spawn_local(operations.clone().follow_orders());
        spawn_local(operations.clone().watch_for_losses());
        spawn_local(lessons::share(operations.cache.clone(), operations.losses.clone()));
        operations
    }

    /// To be called once the cache has the new rules.
    pub fn apply(&self, settings: &Settings) {
        self.warm.replace(settings.warm.clone().map(Rc::new));
        self.obey_orders();
    }

    /// A sidecar that is about to stop leaves warming to the others.
    pub fn stand_down(&self) {
        self.is_leaving.set(true);
    }
}
