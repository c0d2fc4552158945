//! Kernel pipes, through which Linux's `splice` moves bytes from a socket or a file to a socket
//! without copying them.
//!
//! A pipe only saves time. Whoever cannot have one, or cannot use it, copies instead.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::quota;
use crate::sync::Lock;

/// As much as an output takes by default before it pauses its source.
const CAPACITY: usize = 256 * 1024;
/// Half of the 64 MiB that Linux by default allows all the pipes of one user.
const MOST_OPEN: usize = 128;
/// Its two ends, and its `SigpipeFilter`.
const DESCRIPTORS_PER_PIPE: usize = 3;

/// Counts for the whole process, as the limit on descriptors does.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// One loop's empty pipes. Replacing it with the default closes them.
#[derive(Default)]
pub(crate) struct Pipes {
    spares: Option<Arc<Spares>>,
    /// Opening one has failed, so no more are tried until the next trim.
    is_short: bool,
}

/// Filled once and then emptied, on any threads. If it is empty when dropped, its loop reuses it.
pub(crate) struct Pipe {
    /// Taken only by the destructor.
    ends: Option<Ends>,
    loop_handle: Weak<Spares>,
    len: usize,
}

type Spares = Lock<Vec<Ends>>;

struct Ends {
    reader: PipeReader,
    writer: PipeWriter,
    sigpipe: sys::SigpipeFilter,
}

impl Pipes {
    pub fn take(&mut self) -> Option<Pipe> {
        let spares = self.spares.get_or_insert_default();
        let mut ends = spares.lock().pop();
        if ends.is_none() && !self.is_short {
            ends = Ends::open();
            self.is_short = ends.is_none();
        }
        ends.is_some().then(|| Pipe { ends, loop_handle: Arc::downgrade(spares), len: 0 })
    }

    #[inline]
    pub fn is_used(&self) -> bool {
        self.spares.is_some()
    }
}

impl Pipe {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Takes up to `most` bytes from a socket, or from a file at `offset`. Zero proves nothing:
    /// an ordinary read has to tell whether that is the end.
    pub fn fill(
        &mut self,
        from: BorrowedFd<'_>,
        offset: Option<u64>,
        most: usize,
    ) -> io::Result<usize> {
        let length = sys::splice(from, offset, self.ends().writer.as_fd(), most.min(CAPACITY))?;
        self.len += length;
        Ok(length)
    }

    /// Gives a socket as much as it takes. Zero means that it needs an ordinary write.
    pub fn send(&mut self, to: BorrowedFd<'_>) -> io::Result<usize> {
        let Ends { reader, sigpipe, .. } = self.ends();
        let length = sigpipe.splice(reader.as_fd(), to, self.len)?;
        self.len -= length;
        Ok(length)
    }

    /// Copies all that it has to the end of `buffer`, over what is there.
    pub fn empty_into(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let start = buffer.len() - self.len;
        (&self.ends().reader).read_exact(&mut buffer[start..])?;
        self.len = 0;
        Ok(())
    }

    fn ends(&self) -> &Ends {
        self.ends.as_ref().expect("a pipe has its ends until it is dropped")
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Some(spares) = self.loop_handle.upgrade().filter(|_| self.len == 0) {
            spares.lock().extend(self.ends.take());
        }
    }
}

impl Ends {
    /// Pipes take at most an eighth of the descriptors, and none of the last quarter.
    fn open() -> Option<Self> {
        let limit = quota::descriptors();
        let (reader, writer) = io::pipe().ok()?;
        let ends = Self { reader, writer, sigpipe: sys::SigpipeFilter::open()? };
        let others = OPEN.fetch_add(1, Relaxed);
        // A new descriptor is the lowest that is free, so it shows how many are taken.
        let has_room = others < MOST_OPEN.min(limit as usize / 8 / DESCRIPTORS_PER_PIPE)
            && ends.writer.as_raw_fd() < limit - limit / 4;
        (has_room && sys::resize(&ends.writer, CAPACITY)).then_some(ends)
    }
}

impl Drop for Ends {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

#[cfg(target_os = "linux")]
mod sys {
    use std::io::{self, PipeWriter};
    use std::os::fd::BorrowedFd;

    use nix::sys::signal::{SigSet, SigmaskHow, Signal};
    use nix::sys::signalfd::{SfdFlags, SignalFd};
    use rustix::io::Errno;
    use rustix::pipe::{self, SpliceFlags};

    pub fn resize(writer: &PipeWriter, capacity: usize) -> bool {
        pipe::fcntl_setpipe_size(writer, capacity).is_ok()
    }

    pub fn splice(
        from: BorrowedFd<'_>,
        mut offset: Option<u64>,
        to: BorrowedFd<'_>,
        most: usize,
    ) -> io::Result<usize> {
        match pipe::splice(from, offset.as_mut(), to, None, most, SpliceFlags::NONBLOCK) {
            // This kind of file or socket cannot splice, or a sandbox forbids it.
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP | Errno::PERM) => Ok(0),
            moved => Ok(moved?),
        }
    }

    /// `splice` has no `MSG_NOSIGNAL`, and a program may have undone Rust's ignoring of `SIGPIPE`.
    /// The signal goes to the thread that wrote, which can discard it through a `signalfd`.
    pub struct SigpipeFilter(SignalFd);

    impl SigpipeFilter {
        pub fn open() -> Option<Self> {
            let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
            SignalFd::with_flags(&Signal::SIGPIPE.into(), flags).ok().map(Self)
        }

        /// Blocks `SIGPIPE` only during the call, because child processes inherit the mask.
        pub fn splice(
            &self,
            from: BorrowedFd<'_>,
            to: BorrowedFd<'_>,
            length: usize,
        ) -> io::Result<usize> {
            let mask = SigSet::from(Signal::SIGPIPE).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
            let result = splice(from, None, to, length);
            // A partial write may have raised it too.
            if !result.as_ref().is_ok_and(|&sent| sent == length) {
                let _ = self.0.read_signal();
            }
            mask.thread_set_mask()?;
            result
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod sys {
    use std::io::{self, PipeWriter};
    use std::os::fd::BorrowedFd;

    pub fn resize(_: &PipeWriter, _: usize) -> bool {
        false
    }

    pub fn splice(
        _: BorrowedFd<'_>,
        _: Option<u64>,
        _: BorrowedFd<'_>,
        _: usize,
    ) -> io::Result<usize> {
        Ok(0)
    }

    pub enum SigpipeFilter {}

    impl SigpipeFilter {
        pub fn open() -> Option<Self> {
            None
        }

        pub fn splice(&self, _: BorrowedFd<'_>, _: BorrowedFd<'_>, _: usize) -> io::Result<usize> {
            match *self {}
        }
    }
}
