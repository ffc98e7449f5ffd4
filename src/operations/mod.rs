//! Work on the whole cache or the whole fleet, for commands, buttons and subcommands alike.
//!
//! This module owns the settings in force and the operators' orders. It reaches Redis only on snowshed's own
//! connections, so none of it is on the data path. Errors are sentences for the operator.

mod expire;
mod fill_times;
mod leftovers;
mod losses;
mod orders;
mod settings;
pub mod sweep;
pub mod unwrap;
pub mod warm;

use std::rc::Rc;

use tokio::task::spawn_local;

pub use self::{
    expire::Expiry,
    orders::{Reach, Verb},
};
use self::{expire::SoftExpiries, losses::Losses, orders::Orders, settings::CurrentSettings, warm::Warmer};
use crate::{cache::Cache, config::Settings};

/// A running sidecar's part in that work.
pub struct Operations {
    pub orders: Rc<Orders>,
    pub expiries: Rc<SoftExpiries>,
    pub warmer: Rc<Warmer>,
    pub losses: Rc<Losses>,
    cache: Rc<Cache>,
    settings: CurrentSettings,
}

impl Operations {
    pub fn start(cache: Rc<Cache>, settings: Settings) -> Self {
        let settings = CurrentSettings::new(settings);
        let orders = Rc::new(Orders::new(cache.clone(), settings.clone()));
        let warmer = Rc::new(Warmer::new(cache.upstream.counters.clone(), settings.clone()));
        let losses = Rc::new(Losses::new(cache.clone(), warmer.clone()));
        spawn_local(orders.clone().follow());
        spawn_local(losses.clone().watch());
        spawn_local(leftovers::watch(cache.clone()));
        spawn_local(fill_times::share(cache.clone(), losses.clone()));
        Self { orders, expiries: Rc::new(SoftExpiries::new(cache.clone())), warmer, losses, cache, settings }
    }

    pub fn settings(&self) -> Rc<Settings> {
        self.settings.get()
    }

    /// Puts new settings in force, under the orders that stand.
    pub fn apply(&self, settings: Settings) {
        self.cache.apply(&settings);
        self.settings.replace(settings);
        self.orders.obey();
    }
}
