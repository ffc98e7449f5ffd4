//! The settings in force, which a reload replaces.

use std::{cell::RefCell, rc::Rc};

use crate::config::Settings;

/// Every clone sees the same settings.
#[derive(Clone)]
pub struct CurrentSettings(Rc<RefCell<Rc<Settings>>>);

impl CurrentSettings {
    pub fn new(settings: Settings) -> Self {
        Self(Rc::new(RefCell::new(settings.into())))
    }

    pub fn get(&self) -> Rc<Settings> {
        self.0.borrow().clone()
    }

    pub fn replace(&self, settings: Settings) {
        self.0.replace(settings.into());
    }
}
