//! The settings of a rule that the coordinator needs.

use std::time::Duration;

use crate::protect::rules::{Caps, Overflow, Priority, Rule};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub observe: bool,
    /// `None` stands for "auto", here and in `lease`.
    pub wait: Option<Duration>,
    pub lease: Option<Duration>,
    pub client_timeout: Option<Duration>,
    pub max_stall: Duration,
    pub max_held: Option<usize>,
    pub fence: bool,
    pub reload: bool,
    pub caps: Caps,
    pub overflow: Overflow,
    pub priority: Priority,
}

impl From<&Rule> for Settings {
    fn from(rule: &Rule) -> Self {
        let &Rule { wait, lease, client_timeout, max_stall, max_held, fence, caps, .. } = rule;
        let &Rule { observe, overflow, priority, .. } = rule;
        // Plain Redis keeps the first of two fills by `SET NX` too.
        let reload = rule.reload && !rule.fill_nx;
        Self {
            observe,
            wait,
            lease,
            client_timeout,
            max_stall,
            max_held,
            fence,
            reload,
            caps,
            overflow,
            priority,
        }
    }
}

impl Settings {
    pub(super) fn may_wait(&self) -> bool {
        self.wait != Some(Duration::ZERO)
    }

    /// No cap can affect a read that never waits and gets nil on overflow.
    pub(super) fn can_be_capped(&self) -> bool {
        self.may_wait() || self.overflow != Overflow::Miss
    }
}
