//! Starts work in the order of a client's commands.

use futures_util::FutureExt;

/// Runs `work` up to its first wait before it becomes a task. Whatever it sends by then reaches Redis ahead of
/// the client's next command.
pub fn start_now(work: impl Future<Output = ()> + 'static) {
    let mut work = Box::pin(work);
    if (&mut work).now_or_never().is_none() {
        tokio::task::spawn_local(work);
    }
}
