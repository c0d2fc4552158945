//! Making a socket, and TCP and Unix streams.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use socket2::{SockAddr, SockRef, TcpKeepalive, Type};

use super::unsent;
use crate::driver::{Address, OwnedStream, PortUse, Setup, Socket, SocketOptions, Stream};

/// The longest `TCP_KEEPIDLE` and `TCP_KEEPINTVL` that Linux accepts.
const MAX_KEEPALIVE: Duration = Duration::from_secs(32_767);
/// A larger buffer size would wrap around in the C `int` that carries it.
const MAX_BUFFER_SIZE: usize = i32::MAX as usize;

/// A TCP or Unix stream. A write to a closed peer fails with `EPIPE`, and raises no `SIGPIPE`.
pub(crate) struct KernelStream<P> {
    socket: socket2::Socket,
    peer: P,
}

/// What a stream stores about its peer.
trait Peer: Send {
    const SHORT_READ_DRAINS: bool;

    fn get_address(&self, socket: &socket2::Socket) -> io::Result<Address>;
}

struct UnixPeer;

pub(super) fn connect(address: &Address, setup: &Setup) -> io::Result<OwnedStream> {
    let (socket, to) = open(address, Type::STREAM, setup, |_| Ok(()))?;
    match socket.connect(&to) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(stream(socket.into(), to.as_socket())),
    }
}

pub(super) fn adopt(socket: socket2::Socket, setup: &Setup) -> io::Result<OwnedStream> {
    prepare_adopted(&socket, Type::STREAM, setup)?;
    let peer = socket.peer_addr()?.as_socket();
    Ok(stream(socket.into(), peer))
}

/// A peer with no IP address is that of a Unix socket.
pub(super) fn stream(socket: OwnedFd, peer: Option<SocketAddr>) -> OwnedStream {
    let socket = socket.into();
    match peer {
        Some(SocketAddr::V4(peer)) => OwnedStream::Tcp4(KernelStream { socket, peer }),
        Some(SocketAddr::V6(peer)) => OwnedStream::Tcp6(KernelStream { socket, peer }.into()),
        None => OwnedStream::boxed(KernelStream { socket, peer: UnixPeer }),
    }
}

/// A socket that is ready to bind or connect. `default` sets what the user's hook may override.
pub(super) fn open(
    address: &Address,
    kind: Type,
    setup: &Setup,
    default: impl FnOnce(&socket2::Socket) -> io::Result<()>,
) -> io::Result<(socket2::Socket, SockAddr)> {
    let address = match address {
        Address::Ip(address) => SockAddr::from(*address),
        Address::Unix(path) => SockAddr::unix(path)?,
        Address::Name(_) => return Err(ErrorKind::InvalidInput.into()),
    };
    let socket = socket2::Socket::new(address.domain(), kind, None)?;
    // The default differs between systems, and with their settings.
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    default(&socket)?;
    prepare(&socket, kind == Type::STREAM && !address.is_unix(), setup)?;
    Ok((socket, address))
}

pub(super) fn bind(socket: &socket2::Socket, at: &SockAddr, port: PortUse) -> io::Result<()> {
    let share_if = |when| if port == when { socket.set_reuse_port(true) } else { Ok(()) };
    share_if(PortUse::Joining)?;
    socket.bind(at)?;
    share_if(PortUse::First)
}

pub(super) fn prepare_adopted(
    socket: &socket2::Socket,
    kind: Type,
    setup: &Setup,
) -> io::Result<()> {
    let is_unix = socket.local_addr()?.is_unix();
    if socket.r#type()? != kind || is_unix && kind == Type::DGRAM {
        let expected = if kind == Type::STREAM { "a stream" } else { "a UDP socket" };
        return Err(io::Error::new(ErrorKind::InvalidInput, format!("it is not {expected}")));
    }
    // One that was inherited would pass on to every child process.
    socket.set_cloexec(true)?;
    prepare(socket, kind == Type::STREAM && !is_unix, setup)
}

fn prepare(socket: &socket2::Socket, tcp: bool, setup: &Setup) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    set_options(socket, tcp, &setup.options)?;
    setup.hook.as_ref().map_or(Ok(()), |hook| hook(socket))
}

pub(super) fn set_options(
    socket: &socket2::Socket,
    tcp: bool,
    options: &SocketOptions,
) -> io::Result<()> {
    if let Some(size) = options.send_buffer {
        socket.set_send_buffer_size(size.min(MAX_BUFFER_SIZE))?;
    }
    if let Some(size) = options.receive_buffer {
        socket.set_recv_buffer_size(size.min(MAX_BUFFER_SIZE))?;
    }
    if !tcp {
        return Ok(());
    }
    unsent::limit(socket, unsent::LIMIT);
    socket.set_tcp_nodelay(options.no_delay)?;
    let Some(silence) = options.keepalive else { return socket.set_keepalive(false) };
    // The kernel counts whole seconds, and refuses zero.
    let silence = silence.clamp(Duration::from_secs(1), MAX_KEEPALIVE);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(silence).with_interval(silence))
}

fn address_of(address: SockAddr) -> Address {
    match address.as_socket() {
        Some(address) => Address::Ip(address),
        None => Address::Unix(address.as_pathname().map(PathBuf::from).unwrap_or_default()),
    }
}

impl<S: AsFd + Send> Socket for S {
    fn descriptor(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }

    fn local_address(&self) -> io::Result<Address> {
        SockRef::from(self).local_addr().map(address_of)
    }

    fn kernel(&self) -> io::Result<BorrowedFd<'_>> {
        Ok(self.as_fd())
    }
}

/// A TCP stream stores its peer's address, because the kernel forgets it at a reset.
impl<A: Into<SocketAddr> + Copy + Send> Peer for A {
    // Linux raises an event for each arrival. mio promises one only after `WouldBlock`.
    const SHORT_READ_DRAINS: bool = cfg!(target_os = "linux");

    fn get_address(&self, _: &socket2::Socket) -> io::Result<Address> {
        Ok(Address::Ip((*self).into()))
    }
}

impl Peer for UnixPeer {
    // A read also stops where the peer passed a descriptor.
    const SHORT_READ_DRAINS: bool = false;

    fn get_address(&self, socket: &socket2::Socket) -> io::Result<Address> {
        socket.peer_addr().map(address_of)
    }
}

impl<P: Peer> Stream for KernelStream<P> {
    fn is_connected(&mut self) -> io::Result<bool> {
        self.take_error().map_or(Ok(()), Err)?;
        let Ok(peer) = self.socket.peer_addr() else { return Ok(false) };
        // If nothing listens on a local port, the kernel may give that very port to this end.
        if !peer.is_unix() && peer.as_socket() == self.socket.local_addr()?.as_socket() {
            // A clean close would keep the port from its owner for a minute.
            self.reset();
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        Ok(true)
    }

    fn peer_address(&self) -> io::Result<Address> {
        self.peer.get_address(&self.socket)
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.socket.take_error().unwrap_or_else(Some)
    }

    fn has_unread_input(&mut self) -> bool {
        self.socket.peek(&mut [MaybeUninit::uninit()]).is_ok_and(|length| length > 0)
    }

    fn close_write(&mut self) -> io::Result<()> {
        self.socket.shutdown(Shutdown::Write)
    }

    fn unsent(&mut self) -> usize {
        unsent::measure(&self.socket)
    }

    fn signal_when_sent(&mut self) {
        unsent::limit(&self.socket, 1);
    }

    fn reset(&mut self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    fn short_read_drains(&self) -> bool {
        P::SHORT_READ_DRAINS
    }
}

impl<P> AsFd for KernelStream<P> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<P> Read for KernelStream<P> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer)
    }
}

impl<P> Write for KernelStream<P> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.socket.send_vectored_with_flags(slices, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
