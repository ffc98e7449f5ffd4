//! A client's task: reads its commands and starts each in turn.

use std::{
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::{Buf, BytesMut};
use futures_util::future::LocalBoxFuture;

use super::{
    connection::Client,
    dispatch::Dispatcher,
    lookahead::{self, Arrival, Lookahead},
    open_port,
    pipeline::barrier,
    shared::departure::Departure,
};
use crate::{
    command::{Class, Command},
    protect::coordinator::{Cancel, Origin},
    resp::{Limits, MAX_REQUEST, ProtocolError, RequestScanner, encode, reply},
    upstream::poll_fill,
};

const INBOX_STEP: usize = 64 << 10;
/// With this much waiting to be run, the socket is left unread, which slows the client down.
const MAX_BACKLOG: usize = 128 << 10;

/// A command that takes more than one step. No later one starts until it is done.
type Barrier = LocalBoxFuture<'static, ()>;

pub struct Reader {
    client: Rc<Client>,
    dispatcher: Rc<Dispatcher>,
    input: BytesMut,
    scanner: RequestScanner,
    /// The search for an `EXEC`, while a `MULTI` is at the front of the input.
    lookahead: Option<Box<Lookahead>>,
    barrier: Option<Barrier>,
    /// The command that the barrier runs, if it may write.
    barrier_write: Option<Box<Command>>,
    departure: Option<Box<Departure>>,
    /// How many times the socket has been read. Commands from one read were sent together.
    batch: u64,
    /// Whether every whole command in the input has been started.
    needs_input: bool,
    /// Whether the held reads have been told that the client has hung up.
    has_ended_holds: bool,
}

impl Reader {
    pub fn new(dispatcher: Rc<Dispatcher>) -> Self {
        let client = dispatcher.client.clone();
        client.all.0.borrow_mut().insert(client.caller.id, client.clone());
        Self {
            client,
            dispatcher,
            input: BytesMut::new(),
            scanner: RequestScanner::default(),
            lookahead: None,
            barrier: None,
            barrier_write: None,
            departure: None,
            batch: 0,
            needs_input: true,
            has_ended_holds: false,
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.client.waker.get_or_init(|| cx.waker().clone());
        self.dispatcher.subscriptions.has_fresh_reply.set(false);
        loop {
            if !self.needs_input || self.barrier.is_some() || self.client.replies.borrow().has_unfinished() {
                self.run_commands(cx);
            }
            while self.read(cx) {
                self.run_commands(cx);
            }
            let has_written = self.client.write(cx);
            if self.is_done() || self.is_abandoned(cx) {
                return Poll::Ready(());
            }
            let may_go_on = has_written && (!self.needs_input || self.barrier.is_some());
            if !may_go_on && !self.has_found_deadlock(cx) {
                self.client.bytes_held.input.set(self.input.len());
                self.watch_holds();
                if self.client.is_blocked.get() {
                    // A blocking command takes as long as its client asked for.
                    self.client.replies.borrow_mut().timed = None;
                }
                self.client.is_resting.set(self.needs_input && self.barrier.is_none());
                return Poll::Pending;
            }
        }
    }

    fn watch_holds(&mut self) {
        let Some(held) = self.dispatcher.sender.receiver.held() else { return };
        if self.client.caller.has_left.get() && !std::mem::replace(&mut self.has_ended_holds, true) {
            held.cancel_all(Cancel::HungUp);
        }
        if self.client.has_outage_to_check.take() {
            held.cancel_those_cut_off();
        }
        held.watch_blocked_replies(self.needs_input);
    }

    fn is_done(&self) -> bool {
        let client = &self.client;
        let is_finished = || {
            self.barrier.is_none()
                && (self.needs_input || client.is_closing.get())
                && client.replies.borrow().is_idle()
                && client.socket.borrow().as_ref().is_none_or(|socket| !socket.needs_flush)
        };
        client.caller.has_left.get() && (client.is_blocked.get() || client.is_evicted.get() || is_finished())
    }

    fn is_abandoned(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(departure) = &mut self.departure else { return false };
        if self.needs_input && self.barrier.is_none() {
            departure.note_all_sent();
        }
        departure.poll_abandoned(self.client.replies.borrow().sent(), cx).is_ready()
    }

    /// Whether so much input is waiting that the socket is left unread. A blocked client is still read, or
    /// its hanging up would go unseen.
    #[inline]
    fn is_backed_up(&self) -> bool {
        let is_unread = || self.client.socket.borrow().as_ref().is_some_and(|socket| socket.is_unread());
        let awaits_exec = || self.lookahead.as_ref().is_some_and(|it| it.is_waiting);
        let must_read_on =
            || self.client.is_blocked.get() || awaits_exec() || self.waits_for_client() && is_unread();
        !self.needs_input && self.input.len() >= MAX_BACKLOG && !must_read_on()
    }

    /// Whether nothing can move until the client takes its replies.
    fn waits_for_client(&self) -> bool {
        let replies = self.client.replies.borrow();
        replies.is_congested() && (replies.on_the_wire() == 0 || self.client.session().is_dedicated())
    }

    /// Whether the client has stopped taking replies while its socket is left unread. It may be writing a
    /// whole pipeline before it reads, and so the sidecar has to read on.
    #[inline]
    fn has_found_deadlock(&self, cx: &mut Context<'_>) -> bool {
        self.is_backed_up()
            && self.waits_for_client()
            && self
                .client
                .socket
                .borrow_mut()
                .as_mut()
                .is_some_and(|socket| socket.poll_unread(cx).is_ready())
    }

    /// How many more bytes of replies may wait for a client that does not read. Either its commands or their
    /// replies must be kept, and this picks the smaller.
    fn extra_room(&self) -> usize {
        let (client, socket) = (&self.client, self.client.socket.borrow());
        let Some(socket) = socket.as_ref().filter(|socket| socket.is_unread()) else { return 0 };
        let replied = socket.written + client.replies.borrow().unwritten().len() as u64;
        if replied * 2 < client.caller.received.get() - self.input.len() as u64 {
            self.input.len()
        } else {
            0
        }
    }

    fn read(&mut self, cx: &mut Context<'_>) -> bool {
        let client = &self.client;
        if client.caller.has_left.get() || self.is_backed_up() {
            return false;
        }
        let read = match client.socket.borrow_mut().as_mut() {
            None => return false,
            Some(socket) if self.input.len() >= INBOX_STEP => {
                poll_fill(&mut socket.stream, &mut self.input, INBOX_STEP, cx)
            }
            Some(socket) => {
                let mut inbox = client.shared.inbox.borrow_mut();
                let read = poll_fill(&mut socket.stream, &mut inbox, INBOX_STEP, cx);
                if !inbox.is_empty() {
                    self.input.unsplit(inbox.split());
                }
                read
            }
        };
        match read {
            Poll::Pending => return false,
            Poll::Ready(Ok(0) | Err(_)) => {
                client.stop_reading();
                if self.barrier.is_some() || !self.needs_input || !client.replies.borrow().is_idle() {
                    let (started, sent) = (self.barrier_write.as_deref(), client.replies.borrow().sent());
                    self.departure =
                        Some(client.shared.departures.add(started, &self.input, sent, cx.waker()).into());
                }
            }
            Poll::Ready(Ok(_)) if self.input.len() > MAX_REQUEST + (MAX_REQUEST >> 4) => {
                tracing::warn!("closing a client that has sent over 1 GiB without reading its replies");
                self.input = BytesMut::new();
                client.socket.take();
                client.is_evicted.set(true);
                client.close();
            }
            Poll::Ready(Ok(size)) => {
                client.caller.received.update(|received| received + size as u64);
                (self.batch, self.needs_input) = (self.batch + 1, false);
                let extra_room = if self.input.len() > MAX_BACKLOG { self.extra_room() } else { 0 };
                client.replies.borrow_mut().extra_room = extra_room;
                client.bytes_held.input.set(self.input.len());
                client.note_intake(size);
            }
        }
        true
    }

    fn run_commands(&mut self, cx: &mut Context<'_>) {
        let mut now = None;
        loop {
            if let Some(barrier) = &mut self.barrier {
                if barrier.as_mut().poll(cx).is_pending() {
                    return;
                }
                (self.barrier, self.barrier_write, now) = (None, None, None);
                self.client.bytes_held.barrier.set(0);
            }
            let (client, dispatcher) = (&self.client, &self.dispatcher);
            let (has_unfinished, has_room, seq) = {
                let replies = client.replies.borrow();
                (replies.has_unfinished(), replies.has_room(), replies.next_seq())
            };
            if has_unfinished {
                let dispatcher = dispatcher.clone();
                self.barrier = Some(Box::pin(async move { barrier::quiet(&dispatcher.sender).await }));
                continue;
            } else if self.needs_input || !has_room || client.is_closing.get() {
                return;
            } else if self.input.is_empty() {
                return self.await_input();
            }
            let now = *now.get_or_insert_with(Instant::now);
            if client.shared.cache.telemetry.command_times.is_due(client.upstream().counters.commands.get()) {
                client.replies.borrow_mut().time_next(now);
            }
            let is_admitted = dispatcher.login.is_admitted();
            if is_admitted
                && self.scanner.is_between_commands()
                && dispatcher.sender.send_gets(&mut self.input, self.batch, now)
            {
                continue;
            }
            let offset = client.caller.received.get() - self.input.len() as u64;
            let origin = Origin { connection: client.caller.id, batch: self.batch, offset, seq };
            if lookahead::starts_with_multi(&self.input) && dispatcher.may_look_for_exec() {
                match self.start_transaction(origin, now, cx) {
                    Poll::Ready(true) => continue,
                    Poll::Ready(false) => self.lookahead = None,
                    Poll::Pending => return,
                }
            }
            let limits = if is_admitted { Limits::AfterAuth } else { Limits::BeforeAuth };
            match self.scanner.next(&mut self.input, limits) {
                Ok(Some(request)) => self.start(Command::new(request), origin, now),
                Ok(None) => {
                    // The wait for the rest of a command is the client's own time.
                    self.client.replies.borrow_mut().timed.take_if(|(timed, _)| *timed == seq);
                    self.await_input();
                }
                Err(error) => self.barrier = Some(self.refuse(error)),
            }
        }
    }

    /// Starts the transaction at the front of the input as a whole, or a barrier that prepares for that. It is
    /// pending while the `EXEC` may be on its way, and false if the commands have to be taken one at a time.
    fn start_transaction(&mut self, origin: Origin, now: Instant, cx: &mut Context<'_>) -> Poll<bool> {
        let (client, dispatcher) = (&self.client, self.dispatcher.clone());
        let (lookahead, is_admitted) =
            (self.lookahead.get_or_insert_default(), dispatcher.login.is_admitted());
        let size = match lookahead.look(&self.input, client.replies.borrow().on_the_wire() > 0, cx) {
            Arrival::Whole(size) => size,
            Arrival::Incomplete if is_admitted && !client.caller.has_left.get() => return Poll::Pending,
            _ => return Poll::Ready(false),
        };
        let classify = |request| client.shared.unknown_commands.recall(Command::new(request));
        let Some((commands, exec)) = lookahead::commands_in(&self.input[..size], classify) else {
            return Poll::Ready(false);
        };
        let (departures, watched) = (&client.shared.departures, dispatcher.transactions.watch.link());
        let is_behind = |command| departures.ahead_of(command, self.departure.as_deref()).is_some();
        if !dispatcher.transactions.can_go_whole(&dispatcher.sender, &commands)
            || departures.have_unsent_writes() && commands.iter().any(is_behind)
        {
            return Poll::Ready(false);
        }
        if is_admitted && dispatcher.sender.send_transaction(&commands, &exec, origin, watched.as_ref(), now)
        {
            (0..commands.len() + 2).for_each(|_| client.upstream().counters.commands.add_one());
            self.input.advance(size);
            // The scanner may have stopped in the middle of the `MULTI`, if that came in two pieces.
            (self.scanner, self.lookahead) = Default::default();
            if watched.is_some() {
                self.barrier = Some(Box::pin(async move { dispatcher.end_watch().await }));
            }
        } else if std::mem::replace(&mut lookahead.is_second_try, true) {
            return Poll::Ready(false);
        } else {
            self.barrier = Some(Box::pin(async move { dispatcher.prepare_transaction(&commands).await }));
        }
        Poll::Ready(true)
    }

    #[inline(always)]
    fn start(&mut self, command: Command, origin: Origin, now: Instant) {
        let (client, departures) = (&self.client, &self.client.shared.departures);
        let command = client.shared.unknown_commands.recall(command);
        client.upstream().counters.commands.add_one();
        let ahead = match departures.have_unsent_writes() {
            true => departures.ahead_of(&command, self.departure.as_deref()).map(Box::pin),
            false => None,
        };
        let Some(command) =
            (if ahead.is_some() { Some(command) } else { self.dispatcher.pipeline(command, origin, now) })
        else {
            return;
        };
        if command.writes || command.class == Class::Unknown {
            self.barrier_write = Some(command.clone().into());
        }
        client.bytes_held.barrier.set(command.request.bytes().len());
        let must_wait = origin.seq == 0 && open_port::must_wait_for_redis(client, &command, &self.input);
        let dispatcher = self.dispatcher.clone();
        self.barrier = Some(Box::pin(async move {
            if must_wait {
                Box::pin(open_port::wait_for_redis(&dispatcher.client)).await;
            }
            if let Some(ahead) = ahead {
                ahead.await;
            }
            dispatcher.run_barrier(command, origin).await;
        }));
    }

    fn await_input(&mut self) {
        self.needs_input = true;
        if self.input.is_empty() {
            // Lets go of the shared buffer, or of one that a large value has grown.
            self.input = BytesMut::new();
        }
    }

    fn refuse(&self, error: ProtocolError) -> Barrier {
        let dispatcher = self.dispatcher.clone();
        Box::pin(async move {
            let client = &dispatcher.client;
            match if error.is_for_lack_of_auth() { Some(dispatcher.login.admit().await) } else { None } {
                Some(Ok(())) => return,
                Some(Err(refusal)) if !reply::has_code(&refusal, "NOAUTH") => client.answer_next(&refusal),
                _ => {
                    client.upstream().counters.protocol_errors.add_one();
                    client.answer_next(&encode::error_reply(error));
                }
            }
            client.close();
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.client.all.0.borrow_mut().remove(&self.client.caller.id);
        self.client.leave();
        if let Some(held) = self.dispatcher.sender.receiver.held() {
            held.cancel_all(Cancel::HungUp);
        }
    }
}
