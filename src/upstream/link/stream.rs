//! A byte stream of any kind.

use std::{
    io,
    pin::pin,
    task::{Context, Poll},
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

const LEAST_ROOM: usize = 4 << 10;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

pub fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Reads onto the end of `buffer`, which grows by `step` or by doubling, never by a declared length.
#[inline]
pub fn poll_fill(
    stream: &mut Stream,
    buffer: &mut BytesMut,
    step: usize,
    cx: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    // Starting over at the front keeps to memory that is in the CPU's cache.
    let is_rewound = buffer.is_empty() && buffer.try_reclaim(step);
    if !is_rewound && buffer.capacity() - buffer.len() < LEAST_ROOM.max(step / 4) {
        buffer.reserve(step.max(buffer.len()));
    }
    pin!(stream.read_buf(buffer)).poll(cx)
}
