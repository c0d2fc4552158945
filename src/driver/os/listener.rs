//! TCP and Unix listeners, and the file of a Unix one.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mio::net::{TcpListener, UnixListener, UnixStream};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, Type};

use super::sockets;
use crate::driver::{Address, Duplicator, ListenSocket, OwnedStream, Setup, SocketOptions};

pub(super) fn listen(address: &Address, setup: &Setup) -> io::Result<Box<dyn ListenSocket>> {
    let is_tcp = address.socket_addr().is_some();
    let reuse = |socket: &socket2::Socket| socket.set_reuse_address(is_tcp);
    let (socket, at) = sockets::open(address, Type::STREAM, setup, reuse)?;
    at.as_pathname().map_or(Ok(()), remove_if_stale)?;
    sockets::bind(&socket, &at, setup.port)?;
    let file = at.as_pathname().map(SocketFile::new).transpose()?;
    // The kernel lowers this to its own limit.
    socket.listen(i32::MAX)?;
    Listener::boxed(socket, file, setup.options, false)
}

pub(super) fn adopt(socket: socket2::Socket, setup: &Setup) -> io::Result<Box<dyn ListenSocket>> {
    #[cfg(target_os = "linux")]
    if !socket.is_listener()? {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the socket is not listening"));
    }
    sockets::prepare_adopted(&socket, Type::STREAM, setup)?;
    Listener::boxed(socket, None, setup.options, true)
}

struct Listener {
    shared: Arc<Shared>,
    options: SocketOptions,
    /// Clients may wait that came before the options were set, and so have not inherited them.
    has_early_clients: bool,
    has_just_accepted: bool,
}

struct Shared {
    // Removed before the socket closes, or a successor might take it for stale and replace it.
    file: Option<SocketFile>,
    socket: Kind,
}

enum Kind {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    fn boxed(
        socket: socket2::Socket,
        file: Option<SocketFile>,
        options: SocketOptions,
        has_early_clients: bool,
    ) -> io::Result<Box<dyn ListenSocket>> {
        let socket = match socket.local_addr()?.is_unix() {
            true => Kind::Unix(OwnedFd::from(socket).into()),
            false => Kind::Tcp(OwnedFd::from(socket).into()),
        };
        let shared = Arc::new(Shared { file, socket });
        Ok(Box::new(Self { shared, options, has_early_clients, has_just_accepted: false }))
    }

    /// Linux builds and frees a whole socket before `accept` says so, which costs far more than this.
    fn is_empty(&self) -> bool {
        let mut asked = [PollFd::new(self.as_fd(), PollFlags::POLLIN)];
        cfg!(target_os = "linux") && poll(&mut asked, PollTimeout::ZERO) == Ok(0)
    }
}

impl ListenSocket for Listener {
    fn accept(&mut self) -> io::Result<OwnedStream> {
        let is_empty = std::mem::take(&mut self.has_just_accepted) && self.is_empty();
        let accepted = match &self.shared.socket {
            _ if is_empty => Err(ErrorKind::WouldBlock.into()),
            Kind::Tcp(tcp) => tcp.accept().map(|(stream, peer)| (stream.into(), Some(peer))),
            Kind::Unix(unix) => unix.accept().map(|(stream, _)| (OwnedFd::from(stream), None)),
        };
        let (socket, peer) = accepted
            .inspect_err(|error| self.has_early_clients &= error.kind() != ErrorKind::WouldBlock)?;
        self.has_just_accepted = true;
        // A TCP socket inherits its listener's options, which saves system calls.
        if self.has_early_clients || peer.is_none() {
            sockets::set_options(&SockRef::from(&socket), peer.is_some(), &self.options)
                .map_err(|error| io::Error::new(ErrorKind::ConnectionAborted, error))?;
        }
        Ok(sockets::stream(socket, peer))
    }

    fn duplicator(&self) -> Duplicator {
        let shared = Arc::downgrade(&self.shared);
        Arc::new(move || {
            let closed = || io::Error::new(ErrorKind::NotConnected, "the listener has closed");
            let shared = shared.upgrade().ok_or_else(closed)?;
            let duplicate = shared.socket.as_fd().try_clone_to_owned()?;
            shared.file.iter().for_each(|file| file.is_shared.store(true, Relaxed));
            Ok(duplicate)
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.socket.as_fd()
    }
}

impl AsFd for Kind {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(tcp) => tcp.as_fd(),
            Self::Unix(unix) => unix.as_fd(),
        }
    }
}

/// Removes the file when it is dropped, unless a successor uses the path by then.
struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
    /// A duplicate of the socket may go on listening there.
    is_shared: AtomicBool,
}

impl SocketFile {
    fn new(path: &Path) -> io::Result<Self> {
        // The working directory may change.
        let path = std::path::absolute(path)?;
        Ok(Self { identity: identity(&path)?, path, is_shared: false.into() })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if !*self.is_shared.get_mut() && identity(&self.path).is_ok_and(|it| it == self.identity) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|file| (file.dev(), file.ino()))
}

/// A process that was killed leaves its socket file behind.
fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let refuses =
        || UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused);
    if is_socket && refuses() { std::fs::remove_file(path) } else { Ok(()) }
}
