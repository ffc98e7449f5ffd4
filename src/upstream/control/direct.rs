//! Sends commands as one user to whichever server the caller names.

use std::{rc::Rc, time::Duration};

use redis::{Cmd, FromRedisValue, Pipeline, RedisResult, aio::MultiplexedConnection};

use super::pool::{ControlManager, ControlPools, Target};
use crate::{
    config::{Address, Credentials},
    upstream::link::Dialer,
};

/// The time for a reply to a question that another server could answer too.
pub const HURRIED_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct DirectClient {
    pub pools: Rc<ControlPools>,
    pub dialer: Dialer,
    pub credentials: Option<Credentials>,
    /// How long Redis has for each reply.
    pub timeout: Duration,
}

impl DirectClient {
    pub fn hurried(&self) -> Self {
        Self { timeout: HURRIED_TIMEOUT, ..self.clone() }
    }

    pub async fn query_on<T: FromRedisValue>(
        &self,
        node: &Address,
        db: u32,
        command: &Cmd,
    ) -> RedisResult<T> {
        self.with_connection(node, db, async |link| command.query_async(link).await).await
    }

    pub async fn pipeline_on<T: FromRedisValue>(
        &self,
        node: &Address,
        db: u32,
        commands: &Pipeline,
    ) -> RedisResult<T> {
        self.with_connection(node, db, async |link| commands.query_async(link).await).await
    }

    pub async fn with_connection<T>(
        &self,
        node: &Address,
        db: u32,
        work: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>,
    ) -> RedisResult<T> {
        self.manager(node, db).run(&self.pools, work).await
    }

    pub fn manager(&self, node: &Address, db: u32) -> ControlManager {
        let target = Target { server: node.clone(), db, credentials: self.credentials.clone() };
        ControlManager { dialer: self.dialer.clone(), target, timeout: self.timeout }
    }
}
