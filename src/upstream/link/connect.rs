//! Gets a link its connection: from the pool, or by dialling and logging in.

use std::{
    io,
    rc::Rc,
    time::{Duration, Instant},
};

use bb8::ManageConnection;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{
    batch::Batch,
    clock,
    failure::Failure,
    node::Node,
    pipe::{Opening, Pipe, Purpose},
    pool::{Connection, Mode, Pool},
    stream::{Stream, lacks_descriptors},
};
use crate::resp::{Malformed, ReplyScanner, reply};

/// What `CLIENT LIST` shows for a connection that is no client's own.
pub const CONNECTION_NAME: &str = "snowshed";

const LONGEST_REPLY: usize = 8 << 10;
/// How long to wait for another client to finish with a connection, when Redis lets no new one in.
const TURN_TIMEOUT: Duration = Duration::from_secs(1);

/// The command that names a connection. Unlike `CLIENT SETNAME`, it needs no permission.
pub fn naming(resp3: bool) -> [&'static [u8]; 4] {
    [b"HELLO", if resp3 { b"3" } else { b"2" }, b"SETNAME", CONNECTION_NAME.as_bytes()]
}

pub async fn connect(node: &Node, pipe: &Pipe, mut opening: Opening) -> Result<Connection, Failure> {
    if node.has_failed() && pipe.purpose != Purpose::HealthCheck {
        return Err(Failure::not_sent(format_args!("the Cluster has declared {} failed", node.address)));
    } else if let Some(connection) = opening.connection.take() {
        return Ok(connection);
    }
    let Some(pool) = pipe.pool.as_deref().filter(|_| pipe.purpose != Purpose::AuthCheck) else {
        return dial(node, pipe).await;
    };
    let idle = if pipe.purpose == Purpose::Dedicated { pool.take(opening.mode) } else { None };
    let connection = match idle {
        Some(connection) => connection,
        None => match log_in(node, pipe, pool, &opening).await {
            Err(refusal) if refusal.locks_out() && pipe.fallback().is_none() => {
                timeout(TURN_TIMEOUT, logged_in(node, pool, opening.mode))
                    .await
                    .ok()
                    .flatten()
                    .ok_or(refusal)?
            }
            outcome => return outcome,
        },
    };
    change_mode(node, pool, connection, opening.mode).await
}

async fn dial(node: &Node, pipe: &Pipe) -> Result<Connection, Failure> {
    node.may_dial()?;
    let connection = node.manager.connect().await.map_err(|error| fail(node, error))?;
    node.counters.upstream_connections_opened.add_one();
    pipe.is_unproven.set(true);
    Ok(connection)
}

fn fail(node: &Node, error: io::Error) -> Failure {
    let failure = Failure::not_sent(format_args!("{}: {error}", node.address));
    node.counters.upstream_failures.add_one();
    if lacks_descriptors(&error) {
        // Running out of file descriptors here says nothing about Redis.
        return failure;
    }
    node.mark_lost(&error);
    // A closed port costs nobody anything, and says at once when it is open again.
    match error.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => node.end_backoff(),
        _ => node.back_off(&failure),
    }
    failure
}

async fn log_in(node: &Node, pipe: &Pipe, pool: &Pool, opening: &Opening) -> Result<Connection, Failure> {
    if let Some(refusal) = pool.recent_refusal() {
        return Err(refusal);
    }
    let mut stream = dial(node, pipe).await?.stream;
    // These must succeed before anything else is sent, or commands could run as the wrong user.
    let login = opening.credentials.iter().fold(Batch::default(), |it, login| it.and(&login.auth_command()));
    let required = with_change(login, Mode::default(), opening.mode);
    let (count, asked) = (required.frames as usize, Instant::now());
    let batch = if opening.asks_time { required.and(&[b"TIME"]) } else { required };
    let replies = call(&mut stream, &batch.and(&naming(opening.mode.resp3))).await;
    let mut replies = replies.map_err(|error| fail(node, error))?;
    let optional = replies.split_off(count.min(replies.len()));
    let mut refusals = replies
        .iter()
        .filter(|it| reply::is_error(it))
        .chain(optional.iter().filter(|it| Failure::turns_away(it)));
    let refusal = refusals.next().map(|frame| Failure::Refused(frame[..].into()));
    pool.note_login(refusal.as_ref().filter(|refusal| refusal.locks_out()));
    match &refusal {
        Some(full @ Failure::Refused(frame)) if Failure::is_full(frame) => node.back_off(full),
        _ => node.note_heard_on(pipe, Instant::now()),
    }
    if let Some(told) = optional.first().and_then(|frame| clock::told_by_time(frame)) {
        node.clock.set(told, asked, Instant::now());
    }
    refusal.map_or(Ok(Connection { stream, mode: opening.mode }), Err)
}

/// A connection from before the credentials were refused, if one is idle or may soon be.
async fn logged_in(node: &Node, pool: &Pool, mode: Mode) -> Option<Connection> {
    let may_return = |other: &Rc<Pipe>| {
        other.pool.as_deref().is_some_and(|its| std::ptr::eq(its, pool))
            && other.is_reusable.get()
            && other.is_connected.get()
    };
    loop {
        if let Some(connection) = pool.take_even_the_reserve(mode) {
            return Some(connection);
        }
        let mut lent = node.pipes();
        lent.retain(may_return);
        lent.first()?;
        lent.iter().filter(|other| other.parked_since.get().is_some()).for_each(|other| other.release());
        pool.returned.notified().await;
    }
}

fn with_change(mut batch: Batch, from: Mode, to: Mode) -> Batch {
    if from.resp3 != to.resp3 {
        batch = batch.and(&[b"HELLO", if to.resp3 { b"3" } else { b"2" }]);
    }
    if from.db != to.db {
        batch = batch.and(&[b"SELECT", to.db.to_string().as_bytes()]);
    }
    batch
}

/// Changes the database and the protocol one at a time. If Redis refuses either, the connection's mode is
/// then still known, and it can go back to the pool.
async fn change_mode(
    node: &Node,
    pool: &Pool,
    mut connection: Connection,
    wanted: Mode,
) -> Result<Connection, Failure> {
    for next in [Mode { db: wanted.db, ..connection.mode }, wanted] {
        let replies =
            call(&mut connection.stream, &with_change(Batch::default(), connection.mode, next)).await;
        let lost = |error| Failure::not_sent(format_args!("{}: {error}", node.address));
        if let Some(refusal) = replies.map_err(lost)?.pop().filter(|frame| reply::is_error(frame)) {
            pool.put(connection);
            return Err(Failure::Refused(refusal.into()));
        }
        connection.mode = next;
    }
    Ok(connection)
}

/// Sends a batch and reads its replies, up to any reply after which Redis may hang up.
async fn call(stream: &mut Stream, batch: &Batch) -> io::Result<Vec<Vec<u8>>> {
    stream.write_all(&batch.bytes).await?;
    stream.flush().await?;
    let (mut replies, mut input, mut scanner) = (Vec::<Vec<u8>>::new(), Vec::new(), ReplyScanner::default());
    let is_final = |frame: &Vec<u8>| Failure::turns_away(frame) || reply::has_code(frame, "WRONGPASS");
    while replies.len() < batch.frames as usize && !replies.last().is_some_and(is_final) {
        if let Some(size) = scanner.scan(&input, 1).map_err(not_redis)? {
            let frame: Vec<_> = input.drain(..size).collect();
            if frame[0] != b'>' {
                replies.push(frame);
            }
        } else if input.len() > LONGEST_REPLY {
            return Err(not_redis(Malformed));
        } else if stream.read_buf(&mut input).await? == 0 {
            return Err(hung_up());
        }
    }
    Ok(replies)
}

pub fn not_redis(_: Malformed) -> io::Error {
    io::Error::other("its reply is not RESP")
}

pub fn hung_up() -> io::Error {
    io::Error::other("it hung up")
}
