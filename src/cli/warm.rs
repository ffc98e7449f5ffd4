//! `snowshed warm`: requests the pages of `[warm]` now. It needs neither Redis nor a sidecar.

use std::{
    io::{self, Write},
    ops::ControlFlow,
};

use super::{progress, runtime::Outcome};
use crate::{
    config::Settings,
    operations::warm::{self, Warmed},
};

pub async fn run(settings: Settings) -> Outcome {
    let warm = settings.warm.ok_or(warm::NOT_SET_UP)?;
    let (targets, bar) = (warm::targets(&warm).await?, progress::bar("{pos}/{len} pages"));
    bar.set_length(targets.len() as u64);
    let warmed = warm::request_all(&warm, &targets, |target, failure| {
        failure.inspect(|why| drop(bar.suspend(|| writeln!(io::stderr(), "{target}: {why}"))));
        bar.inc(1);
        ControlFlow::Continue(())
    });
    let Warmed { requested, failed } = warmed.await;
    bar.finish_and_clear();
    if failed == requested {
        return Err(format!("all {requested} requests to {} failed", warm.base).into());
    }
    Ok(writeln!(io::stdout(), "requested {requested} pages, of which {failed} failed")?)
}
