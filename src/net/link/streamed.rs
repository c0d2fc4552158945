//! `write_from`: a write that is too long to hold in memory, such as a file.
//!
//! It leaves a marker in the output. When sending gets there, a worker reads one piece, the loop
//! sends it, and so on to the end. Later writes wait behind it.

use std::any::Any;
use std::io::{self, ErrorKind, Read};

use super::{Link, Marker, Output};
use crate::actor::{Context, InternalPool, State, System};
use crate::arena::Id;
use crate::driver::attempt;
use crate::driver::os::Pipe;
use crate::error::{Exit, Failure, Outcome};
use crate::event_loop::LoopLocal;
use crate::mail::{Notice, OutcomeSink};
use crate::net::{Connection, Extent, Segment};
use crate::pool::{Job, Order};

/// Large enough that the trip to the pool costs little beside the copy.
const PIECE: usize = 128 * 1024;

/// The one that the wire has reached.
pub(super) struct StreamedWrite {
    pub piece: Segment,
    sent: usize,
    /// Gets the buffer back when the piece has left. `None` while the next is being read.
    pub notice: Option<Id>,
}

enum Source {
    File(Extent),
    Reader(Box<dyn Read + Send>),
}

impl<C: Connection> Context<'_, C> {
    /// Writes all that `reader` gives, with no encoding. For a file, pass an [`Extent`], which is
    /// faster: on Linux, a large one is sent without being copied.
    ///
    /// It is one write: it keeps its place, and later writes wait behind it. A worker thread
    /// reads it as fast as the peer takes it, and each read is sent as it returns. If a read fails, the connection
    /// ends with that error, and the peer is reset.
    pub fn write_from(&mut self, reader: impl Read + Send + 'static) {
        let source = match (&reader as &dyn Any).downcast_ref::<Extent>() {
            Some(file) if self.write_if_cached(file) => return,
            Some(file) => Source::File(file.clone()),
            None => Source::Reader(Box::new(reader)),
        };
        if let Some(id) = self.expect(|_, buffer, cx| cx.read_piece(Some(source), buffer)) {
            self.link().output.mark(Marker::Streamed(id));
        }
    }

    /// Saves a small file its trip to the pool, and sends it together with the writes around it.
    fn write_if_cached(&mut self, file: &Extent) -> bool {
        let mut is_written = false;
        // A simulation has no socket, and must not depend on what the kernel has cached.
        if self.is_writable() && self.socket().is_ok() {
            self.append(|_, output| {
                is_written = file.append_if_cached(output);
                Ok(())
            });
        }
        is_written
    }

    /// The wire wants the next piece. With no source, there is none.
    fn read_piece(&mut self, source: Option<Source>, buffer: Outcome<Vec<u8>>) {
        let buffer = match buffer {
            Ok(buffer) => buffer,
            Err(Failure::Closed) => return,
            Err(_) => return self.state.end(Exit::Overflow),
        };
        let Some(source) = source else { return *self.link().output.streamed() = None };
        let is_long = matches!(&source, Source::File(file) if file.len() > PIECE as u64);
        let splices = is_long && self.link().transport.can_splice();
        let pipe = if splices { self.local.buffers.pipes.take() } else { None };
        let pool = match System::of(self.local).pool_for(source.choose_pool()) {
            Ok(pool) => pool,
            Err(error) => return self.state.end(io::Error::other(error)),
        };
        let read = move || source.read(pipe, buffer);
        let mut job = Job::new(read).order(Order::Unordered).cancel_on_stop();
        job.pool = Some(pool);
        self.offload_then(job, |_, read, cx| match read.map_err(io::Error::other).flatten() {
            Ok((piece, rest)) => {
                let notice = cx.expect(|_, buffer, cx| cx.read_piece(rest, buffer));
                *cx.link().output.streamed() = Some(StreamedWrite { piece, sent: 0, notice });
            }
            Err(error) => cx.state.end(error),
        });
    }
}

impl Source {
    fn choose_pool(&self) -> InternalPool {
        match self {
            Self::File(file) => InternalPool::File { device: file.device },
            Self::Reader(_) => InternalPool::Reader,
        }
    }

    /// The next piece, and the source again if it may have more. This blocks.
    fn read(
        mut self,
        pipe: Option<Pipe>,
        mut buffer: Vec<u8>,
    ) -> io::Result<(Segment, Option<Self>)> {
        let has_more = match &mut self {
            Self::File(file) => {
                if let Some(pipe) = pipe.and_then(|pipe| file.splice(pipe)) {
                    return Ok((Segment::kernel(pipe), (!file.is_empty()).then_some(self)));
                }
                buffer.resize(file.len().min(PIECE as u64) as usize, 0);
                file.read_exact(&mut buffer)?;
                !file.is_empty()
            }
            Self::Reader(reader) => {
                // Only one read, because a second could block with the first one's bytes unsent.
                buffer.resize(PIECE, 0);
                let length = attempt(|| reader.read(&mut buffer))?.ok_or(ErrorKind::WouldBlock)?;
                buffer.truncate(length);
                length > 0
            }
        };
        Ok((Segment::memory(buffer), has_more.then_some(self)))
    }
}

impl Output {
    pub(super) fn begin_streamed(&mut self, notice: Id) {
        let piece = Segment::memory(Vec::new());
        *self.streamed() = Some(StreamedWrite { piece, sent: 0, notice: Some(notice) });
    }

    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        self.current_stream().is_some()
    }

    /// Whether nothing can be sent until the pool has read the next piece.
    #[inline]
    pub(super) fn awaits_piece(&self) -> bool {
        self.current_stream().is_some_and(|streamed| streamed.notice.is_none())
    }
}

impl Link {
    pub(super) fn send_piece<C: Connection>(
        &mut self,
        state: &State<C>,
        local: &LoopLocal,
    ) -> io::Result<()> {
        while let Some(StreamedWrite { piece, sent, notice }) = self.output.streamed() {
            if *sent == piece.len() {
                if let Some(id) = notice.take() {
                    let buffer =
                        std::mem::replace(piece, Segment::memory(Vec::new())).into_buffer();
                    state.mail.mailbox.settle(id, Notice::boxed(buffer));
                    *sent = 0;
                }
                break;
            }
            let length = self.transport.write_segment(piece, *sent)?;
            if length == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            *sent += length;
            self.took(length, state, local);
            self.transport.flush()?;
        }
        Ok(())
    }
}
