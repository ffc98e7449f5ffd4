//! The reads that the coordinator has been told of, until each is answered.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use crate::protect::coordinator::{Outcomes, ReadId};

/// The tables keep this much room after a storm.
pub(super) const USUAL_CAPACITY: usize = 512;

/// A read's side of the coordinator's actions. It is never called while an event is being handled.
pub trait Waiter {
    fn reread(self: Rc<Self>);
    fn answer(self: Rc<Self>, outcomes: Outcomes);
}

enum Wake {
    Reread,
    Answer(Outcomes),
}

#[derive(Default)]
pub struct Waiters {
    by_id: RefCell<foldhash::HashMap<ReadId, Rc<dyn Waiter>>>,
    next_id: Cell<u64>,
    ready: RefCell<VecDeque<(Rc<dyn Waiter>, Wake)>>,
}

impl Waiters {
    pub fn next_id(&self) -> ReadId {
        ReadId(self.next_id.replace(self.next_id.get() + 1))
    }

    /// Adds a waiter, which is kept until it is answered.
    pub fn enrol(&self, read: ReadId, waiter: Rc<dyn Waiter>) {
        self.by_id.borrow_mut().insert(read, waiter);
    }

    pub(super) fn schedule_reread(&self, read: ReadId) {
        self.ready.borrow_mut().extend(self.by_id.borrow().get(&read).map(|it| (it.clone(), Wake::Reread)));
    }

    pub(super) fn schedule_answer(&self, read: ReadId, outcomes: Outcomes) {
        self.ready
            .borrow_mut()
            .extend(self.by_id.borrow_mut().remove(&read).map(|it| (it, Wake::Answer(outcomes))));
    }

    pub(super) fn has_scheduled(&self) -> bool {
        !self.ready.borrow().is_empty()
    }

    pub(super) fn wake_scheduled(&self) {
        while let Some((waiter, wake)) = { self.ready.borrow_mut().pop_front() } {
            match wake {
                Wake::Reread => waiter.reread(),
                Wake::Answer(outcomes) => waiter.answer(outcomes),
            }
        }
    }

    pub(super) fn sweep(&self) {
        if self.by_id.borrow().is_empty() {
            self.by_id.borrow_mut().shrink_to(USUAL_CAPACITY);
            self.ready.borrow_mut().shrink_to(USUAL_CAPACITY);
        }
    }
}
