//! Work on the whole cache or the whole fleet, for commands, buttons and subcommands alike.

mod expire;
mod leftovers;
mod lessons;
mod losses;
mod orders;
pub mod sweep;
pub mod unwrap;
pub mod warm;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

pub use expire::Expiry;
pub use orders::{Reach, Verb};
use tokio::task::spawn_local;

use crate::{cache::Cache, config::Settings};

/// A sidecar's part in them. Errors are sentences for the operator.
pub struct Operations {
    cache: Rc<Cache>,
    orders: orders::Orders,
    expiries_running: Cell<usize>,
    settings: RefCell<Rc<Settings>>,
    /// The latest that this sidecar began.
    warm_up: RefCell<Option<Rc<RefCell<warm::WarmUp>>>>,
    is_leaving: Cell<bool>,
    suspects_loss: Cell<bool>,
    /// How many flushes and restarts have been noticed.
    losses: Rc<Cell<u64>>,
}

impl Operations {
    pub fn start(cache: Rc<Cache>, settings: Rc<Settings>) -> Rc<Self> {
        let operations = Rc::new(Self {
            cache,
            orders: Default::default(),
            expiries_running: Cell::new(0),
            settings: settings.into(),
            warm_up: RefCell::default(),
            is_leaving: Cell::new(false),
            suspects_loss: Cell::new(false),
            losses: Rc::default(),
        });
        spawn_local(operations.clone().follow_orders());
        spawn_local(operations.clone().watch_for_losses());
        spawn_local(leftovers::watch(operations.cache.clone()));
        spawn_local(lessons::share(operations.cache.clone(), operations.losses.clone()));
        operations
    }

    pub fn settings(&self) -> Rc<Settings> {
        self.settings.borrow().clone()
    }

    /// Puts new settings in force, under the orders that stand.
    pub fn apply(&self, settings: Settings) {
        self.cache.apply(&settings);
        self.settings.replace(settings.into());
        self.obey_orders();
    }

    /// One of snowshed's own keys has vanished, so Redis is asked what has happened.
    pub fn suspect_loss(&self) {
        self.suspects_loss.set(true);
    }

    /// A sidecar that is about to stop leaves warming to the others.
    pub fn stand_down(&self) {
        self.is_leaving.set(true);
    }
}
