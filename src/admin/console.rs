//! What a client's connection may ask of the whole sidecar: its `INFO` section and the `SNOWSHED` command.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use super::{Sidecar, commands, info};
use crate::{cache::Caller, client::Console, resp::Request};

impl Console for Sidecar {
    fn info(&self) -> String {
        info::section(self)
    }

    fn max_memory(&self) -> Option<u64> {
        self.settings().max_memory
    }

    fn command<'a>(self: Rc<Self>, caller: &'a Caller, request: &'a Request) -> LocalBoxFuture<'a, Vec<u8>> {
        Box::pin(async move { commands::run(&self, caller, request).await })
    }
}
