//! `WATCH`, which ties a client to one connection until its transaction ends.

use std::{cell::RefCell, rc::Rc};

use crate::{
    cache::{CROSS_SLOT, Treatment, spans_slots},
    client::connection::{Client, Outcome},
    command::Command,
    resp::{encode, reply},
    upstream::{Batch, Link, slot_of},
};

pub struct Watch {
    client: Rc<Client>,
    watched: RefCell<Option<Watched>>,
}

#[derive(Clone)]
pub struct Watched {
    pub link: Rc<Link>,
    pub slot: u16,
    /// Whether the slot moved between two `WATCH`es, so that the transaction must fail.
    pub is_broken: bool,
}

impl Watch {
    pub fn new(client: Rc<Client>) -> Self {
        Self { client, watched: RefCell::default() }
    }

    #[inline]
    pub fn get(&self) -> Option<Watched> {
        self.watched.borrow().clone()
    }

    pub fn link(&self) -> Option<Rc<Link>> {
        self.get().map(|watched| watched.link)
    }

    pub async fn add(&self, command: &Command) -> Outcome {
        let (client, upstream) = (&self.client, self.client.upstream());
        let (keys, db) = (command.keys().collect::<Vec<_>>(), client.identity().db);
        let slot = slot_of(command.key());
        let is_elsewhere = upstream.is_cluster() && self.get().is_some_and(|watched| watched.slot != slot);
        if is_elsewhere || spans_slots(upstream, command) {
            return Ok(encode::error_reply(CROSS_SLOT));
        }
        // Any tidying of the keys is done first, since later it would look like somebody else's change.
        client.features.prepare_watch(command, db).await?;
        if keys.iter().any(|key| client.cache().rules().may_be_wrapped(db, key)) {
            // If this fails, so will any command that needs it to have worked.
            drop(client.caller.envelopes().clear(db, &keys, Treatment::Unwrap).await?);
        }
        client.session().dedicate();
        let batch = Batch::from(&command.request);
        let (reply, link) = client.session().exchange_via(keys.first().copied(), &batch, false).await?;
        if reply == reply::OK {
            let mut watched = self.watched.borrow_mut();
            let watched = watched.get_or_insert(Watched { link: link.clone(), slot, is_broken: false });
            if !Rc::ptr_eq(&watched.link, &link) {
                watched.is_broken = true;
                link.post(&Batch::of(&[b"UNWATCH"]));
            }
        }
        Ok(reply)
    }

    pub async fn unwatch(&self, command: &Command) -> Outcome {
        if command.request.arity() == 1 && self.get().is_some() {
            self.cancel().await
        } else {
            self.client.forward(command).await
        }
    }

    pub async fn cancel(&self) -> Outcome {
        let Some(link) = self.link() else { return Ok(reply::OK.into()) };
        let reply = link.call(&Batch::of(&[b"UNWATCH"])).await?;
        if reply == reply::OK {
            self.forget();
        }
        Ok(reply)
    }

    /// Forgets a watch that Redis has ended.
    pub fn forget(&self) {
        self.watched.take();
    }
}
