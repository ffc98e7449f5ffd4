//! Looks ahead from a `MULTI` for its `EXEC`. A transaction that has arrived whole can be written to a shared
//! connection in one piece, so that no other client's command falls inside it.

use std::{pin::Pin, task::Context, time::Duration};

use bytes::BytesMut;
use tokio::time::{Sleep, sleep};

use super::pipeline::{LARGEST_SHARED, MULTI};
use crate::{
    command::Command,
    resp::{Limits, ReplyScanner, Request, RequestScanner},
};

const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
/// How long the rest of a half-written command is waited for, before the `MULTI` gets its reply.
const PATIENCE: Duration = Duration::from_millis(50);

#[inline(always)]
pub fn starts_with_multi(input: &[u8]) -> bool {
    input.starts_with(&MULTI[..8])
        && input.get(..MULTI.len()).is_some_and(|it| it.eq_ignore_ascii_case(MULTI))
}

pub enum Arrival {
    /// The transaction takes this many bytes.
    Whole(usize),
    /// Its `EXEC` may be on its way.
    Incomplete,
    /// Its commands have to be taken one at a time.
    Piecemeal,
}

/// The search for the `EXEC` of the `MULTI` at the front of a client's input.
#[derive(Default)]
pub struct Lookahead {
    /// How many bytes after the `MULTI` are whole commands other than `EXEC`.
    scanned: usize,
    scanner: ReplyScanner,
    patience: Option<Pin<Box<Sleep>>>,
    /// Whether the last look found the transaction incomplete.
    pub is_waiting: bool,
    /// Whether the transaction could not be sent at first, and a barrier has since prepared for it.
    pub is_second_try: bool,
}

impl Lookahead {
    /// Waiting for more input is free while the client `has_replies_due`, since the `MULTI` would have to wait
    /// for those. Otherwise a client that has stopped between two commands is waiting for their replies.
    pub fn look(&mut self, input: &[u8], has_replies_due: bool, cx: &mut Context<'_>) -> Arrival {
        self.is_waiting = false;
        let input = &input[..input.len().min(LARGEST_SHARED)];
        loop {
            let rest = &input[MULTI.len() + self.scanned..];
            let command = match self.scanner.scan(rest, 1) {
                _ if rest.first().is_some_and(|kind| *kind != b'*') => return Arrival::Piecemeal,
                Ok(Some(size)) => &rest[..size],
                Ok(None) if input.len() < LARGEST_SHARED => {
                    self.is_waiting = has_replies_due || !rest.is_empty() && self.is_patient(cx);
                    return if self.is_waiting { Arrival::Incomplete } else { Arrival::Piecemeal };
                }
                _ => return Arrival::Piecemeal,
            };
            if command.eq_ignore_ascii_case(EXEC) {
                return Arrival::Whole(MULTI.len() + self.scanned + EXEC.len());
            } else if command.eq_ignore_ascii_case(MULTI) {
                return Arrival::Piecemeal;
            }
            self.scanned += command.len();
        }
    }

    fn is_patient(&mut self, cx: &mut Context<'_>) -> bool {
        self.patience.get_or_insert_with(|| Box::pin(sleep(PATIENCE))).as_mut().poll(cx).is_pending()
    }
}

/// The commands that a whole transaction queues, and its `EXEC`. `None` if any of them is malformed.
pub fn commands_in(
    transaction: &[u8],
    classify: impl Fn(Request) -> Command,
) -> Option<(Vec<Command>, Command)> {
    let (mut input, mut scanner) = (BytesMut::from(&transaction[MULTI.len()..]), RequestScanner::default());
    let mut commands = Vec::new();
    loop {
        let command = classify(scanner.next(&mut input, Limits::AfterAuth).ok()??);
        if input.is_empty() {
            return Some((commands, command));
        }
        commands.push(command);
    }
}
