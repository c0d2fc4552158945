//! A range of an open file, to send with `write_from`.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use crate::driver::os::{Pipe, read_cached};

/// A loop may read and close a file of up to this size itself. For a larger one, finding its blocks
/// or freeing them can wait for the disk.
const SMALL: u64 = 64 * 1024;

/// Part of a file, for [`write_from`](crate::Context::write_from), that gives exactly
/// [`len`](Self::len) bytes.
///
/// What is added to the file later is left out, and a file that shrinks is an error. So the peer
/// never takes the next reply for part of the file. Clones share the open file, and each has its
/// own position.
///
/// As with `sendfile`, the kernel may send from the file's own pages. So overwriting or cutting
/// the file can still change bytes that are on their way. Replace it by renaming another over it.
///
/// ```
/// use std::io;
/// use pinloop::{Connection, Context, Extent, Outcome, codec::Lines};
///
/// struct Download;
///
/// impl Connection for Download {
///     type Codec = Lines;
///     type Message = Outcome<io::Result<Extent>>;
///
///     fn frame(&mut self, _: &[u8], cx: &mut Context<Self>) {
///         cx.offload(|| Extent::open("release.tar"));
///     }
///
///     fn message(&mut self, opened: Self::Message, cx: &mut Context<Self>) {
///         let Ok(Ok(file)) = opened else { return cx.write("error") };
///         cx.write(format!("{} bytes follow", file.len()));
///         cx.write_from(file);
///     }
/// }
/// ```
#[derive(Clone, Debug)]
#[doc(alias("FileRegion", "sendfile"))]
pub struct Extent {
    file: Arc<File>,
    left: Range<u64>,
    is_small_file: bool,
    /// Identifies its file system.
    pub(super) device: u64,
}

impl Extent {
    /// The whole of a regular file. Opening can block, so do it in a job.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        // Before opening, which for a named pipe would hold the worker until a writer comes.
        if !path.as_ref().metadata()?.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let (length, device) = (metadata.len(), metadata.dev());
        Ok(Self { file: Arc::new(file), left: 0..length, is_small_file: length <= SMALL, device })
    }

    /// These bytes of it, or `None` if they are not all there.
    pub fn slice(&self, range: Range<u64>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.len()).then(|| Self {
            left: self.left.start + range.start..self.left.start + range.end,
            ..self.clone()
        })
    }

    /// How many bytes it has yet to give.
    pub fn len(&self) -> u64 {
        self.left.end - self.left.start
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.left.is_empty()
    }

    /// Appends all of it to `output` if the file is small and in the kernel's cache, and says
    /// whether it did. This does not block.
    pub(super) fn append_if_cached(&self, output: &mut Vec<u8>) -> bool {
        if !self.is_small_file {
            return false;
        }
        let start = output.len();
        output.resize(start + self.len() as usize, 0);
        let is_read = read_cached(&self.file, &mut output[start..], self.left.start);
        if !is_read {
            output.truncate(start);
        }
        is_read
    }

    /// Reads its next bytes into `pipe`. After `None`, a plain read goes on or tells what is wrong.
    pub(super) fn splice(&mut self, mut pipe: Pipe) -> Option<Pipe> {
        let most = self.len() as usize;
        let length = pipe.fill(self.file.as_fd(), Some(self.left.start), most).ok()?;
        self.left.start += length as u64;
        (length > 0).then_some(pipe)
    }
}

impl Read for Extent {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let requested = self.len().min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..requested], self.left.start)?;
        if length == 0 && requested > 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the file has shrunk"));
        }
        self.left.start += length as u64;
        Ok(length)
    }
}
