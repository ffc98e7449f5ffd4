//! Remembers the upstream's features, and asks again when another server may have taken its place.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Instant,
};

use redis::RedisResult;
use tokio::sync::Mutex;

use super::{
    client::ControlClient,
    errors::is_refusal,
    features::{Feature, Features},
};
use crate::config::Address;

pub const IS_A_CLUSTER: &str = "the upstream is a Cluster node; give snowshed a redis+cluster:// URL";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Knowledge {
    #[default]
    None,
    Current,
    /// Another server may have taken the place of the one that was asked.
    Outdated,
}

#[derive(Default)]
pub struct KnownFeatures {
    features: RefCell<Rc<Features>>,
    knowledge: Cell<Knowledge>,
    /// This lock is held while the server is asked. It holds the time at which the last attempt ended.
    asking: Mutex<Option<Instant>>,
}

impl KnownFeatures {
    /// The features are known by the time that the first client is let in.
    pub fn get(&self) -> Rc<Features> {
        self.features.borrow().clone()
    }

    #[inline]
    pub fn lacks(&self, feature: Feature) -> bool {
        self.features.borrow().lacking.contains(&feature)
    }

    /// Has the server asked again at the next [`Self::refresh`].
    pub fn mark_outdated(&self) {
        self.knowledge.update(|it| if it == Knowledge::Current { Knowledge::Outdated } else { it });
    }

    /// Asks the server unless it has been asked before. `control` acts as a user that Redis has just
    /// accepted.
    pub async fn learn(&self, control: &ControlClient, node: &Address) {
        let is_known = || self.knowledge.get() != Knowledge::None;
        if !is_known() {
            let arrived = Instant::now();
            let mut ended = self.asking.lock().await;
            // A crowd must not wait for a slow server once for each of its members.
            if !is_known() && ended.is_none_or(|at| at < arrived) {
                // Unboxed, this large future would be a part of every client that waits to log in.
                drop(Box::pin(self.ask(control, node)).await);
                *ended = Some(Instant::now());
            }
        }
    }

    pub async fn refresh(&self, control: &ControlClient, node: &Address) {
        if self.knowledge.get() == Knowledge::Outdated
            && self.ask(control, node).await.is_err_and(|error| is_refusal(&error))
        {
            // The next login brings credentials that work.
            self.knowledge.set(Knowledge::None);
        }
    }

    async fn ask(&self, control: &ControlClient, node: &Address) -> RedisResult<()> {
        let mut features = control.hurried().features_of(node).await?;
        features.has_other_nodes &= !control.is_cluster();
        self.adopt(features);
        self.knowledge.set(Knowledge::Current);
        Ok(())
    }

    fn adopt(&self, features: Features) {
        if *self.get() != features {
            let version = features.version.as_deref().unwrap_or("of unknown version").escape_debug();
            features.losses().for_each(|loss| tracing::warn!("Redis {version}: {loss}"));
            if let Some(workarounds) = features.workarounds() {
                tracing::info!("Redis {version}: {workarounds}");
            }
            if features.has_other_nodes {
                tracing::error!("{IS_A_CLUSTER}");
            }
            self.features.replace(features.into());
        }
    }
}
