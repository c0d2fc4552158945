//! UDP sockets, with one system call for each datagram. On Linux, `batch` does better when it can.

#[cfg(target_os = "linux")]
mod batch;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, RecvMsg, SockaddrStorage, recvmsg, sendmsg,
    setsockopt, sockopt,
};
use socket2::Type;

use super::sockets;
use crate::driver::{DATAGRAM_SLOT, Datagrams, Received, Route, Setup};

/// Room for what the kernel says about a datagram, with what the user's own options add.
const CONTROL_BYTES: usize = 512;

pub(super) fn bind(address: SocketAddr, setup: &Setup) -> io::Result<Box<dyn Datagrams>> {
    // Before the bind, since the kernel looks at these as each datagram arrives.
    let defaults = |socket: &socket2::Socket| {
        #[cfg(target_os = "linux")]
        batch::accept_bursts(socket);
        report_destinations(socket, address)
    };
    let (socket, at) = sockets::open(&address.into(), Type::DGRAM, setup, defaults)?;
    sockets::bind(&socket, &at, setup.port)?;
    Ok(Box::new(Udp::new(socket.into())))
}

/// It is not sent bursts in one piece, since whoever else holds it might take one for a datagram.
pub(super) fn adopt(socket: socket2::Socket, setup: &Setup) -> io::Result<Box<dyn Datagrams>> {
    sockets::prepare_adopted(&socket, Type::DGRAM, setup)?;
    let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?;
    report_destinations(&socket, address)?;
    Ok(Box::new(Udp::new(socket.into())))
}

struct Udp {
    socket: UdpSocket,
    /// Only shorter datagrams are sent with segmentation offload.
    #[cfg(target_os = "linux")]
    offload_below: usize,
}

impl Datagrams for Udp {
    fn receive(&mut self, buffer: &mut [u8], received: &mut Received) -> io::Result<bool> {
        #[cfg(target_os = "linux")]
        match self.receive_many(buffer, received) {
            // A sandbox may lack the call.
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            result => return result,
        }
        self.receive_one(buffer, received)
    }

    fn send(&mut self, datagram: &[u8], route: Route) -> io::Result<()> {
        match route.local.map(|_| self.send_from(datagram, route)) {
            Some(Ok(())) => Ok(()),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Err(error),
            // A broadcast or multicast address cannot be a source, nor one that has been removed.
            _ => self.socket.send_to(datagram, route.peer).map(drop),
        }
    }

    #[cfg(target_os = "linux")]
    fn send_batch(&mut self, bytes: &[u8], all: &mut dyn Iterator<Item = (usize, Route)>) -> usize {
        self.send_many(bytes, all)
    }
}

impl Udp {
    fn new(socket: UdpSocket) -> Self {
        Self {
            #[cfg(target_os = "linux")]
            offload_below: if batch::can_offload(&socket) { usize::MAX } else { 0 },
            socket,
        }
    }

    fn receive_one(&self, buffer: &mut [u8], received: &mut Received) -> io::Result<bool> {
        let mut slices = [IoSliceMut::new(&mut buffer[..DATAGRAM_SLOT])];
        let (socket, control) = (self.socket.as_raw_fd(), &mut vec![0; CONTROL_BYTES]);
        note(&recvmsg(socket, &mut slices, Some(control), MsgFlags::empty())?, 0, received);
        Ok(true)
    }

    fn send_from(&self, datagram: &[u8], route: Route) -> io::Result<()> {
        let (slices, to) = ([IoSlice::new(datagram)], SockaddrStorage::from(route.peer));
        with_source(route.local, |source| {
            let socket = self.socket.as_raw_fd();
            sendmsg(socket, &slices, source.as_slice(), MsgFlags::empty(), Some(&to))
        })?;
        Ok(())
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Lists the datagrams of a message that was read to `start`: one, or a burst of one length, of
/// which the last may be shorter.
fn note(message: &RecvMsg<'_, '_, SockaddrStorage>, start: usize, received: &mut Received) {
    let Some(peer) = message.address.and_then(ip_address) else { return };
    let (mut route, mut length) = (Route { peer, local: None }, None);
    for control in message.cmsgs().into_iter().flatten() {
        route.local = destination(&control).or(route.local);
        length = segment_length(&control).or(length);
    }
    let end = start + message.bytes;
    match length {
        Some(length) => received
            .extend((start..end).step_by(length).map(|at| (at..end.min(at + length), route))),
        None => received.push((start..end, route)),
    }
}

/// Calls `send` with the control message that sets a datagram's source, if it has one.
fn with_source<R>(source: Option<IpAddr>, send: impl FnOnce(Option<ControlMessage>) -> R) -> R {
    let to_c = |octets| libc::in_addr { s_addr: u32::from_ne_bytes(octets) };
    match source {
        None => send(None),
        #[cfg(target_os = "freebsd")]
        Some(IpAddr::V4(ip)) => send(Some(ControlMessage::Ipv4SendSrcAddr(&to_c(ip.octets())))),
        #[cfg(not(target_os = "freebsd"))]
        Some(IpAddr::V4(ip)) => send(Some(ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
            ipi_ifindex: 0,
            ipi_spec_dst: to_c(ip.octets()),
            ipi_addr: to_c([0; 4]),
        }))),
        Some(IpAddr::V6(ip)) => send(Some(ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
            ipi6_addr: libc::in6_addr { s6_addr: ip.octets() },
            ipi6_ifindex: 0,
        }))),
    }
}

fn report_destinations(socket: &socket2::Socket, address: SocketAddr) -> io::Result<()> {
    Ok(match address.ip() {
        ip if !ip.is_unspecified() => Ok(()),
        #[cfg(target_os = "freebsd")]
        IpAddr::V4(_) => setsockopt(socket, sockopt::Ipv4RecvDstAddr, &true),
        #[cfg(not(target_os = "freebsd"))]
        IpAddr::V4(_) => setsockopt(socket, sockopt::Ipv4PacketInfo, &true),
        IpAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true),
    }?)
}

fn destination(message: &ControlMessageOwned) -> Option<IpAddr> {
    match message {
        #[cfg(target_os = "freebsd")]
        ControlMessageOwned::Ipv4RecvDstAddr(address) => Some(address.s_addr.to_ne_bytes().into()),
        #[cfg(not(target_os = "freebsd"))]
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(info.ipi_addr.s_addr.to_ne_bytes().into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_addr.s6_addr.into()),
        _ => None,
    }
}

fn segment_length(message: &ControlMessageOwned) -> Option<usize> {
    match *message {
        #[cfg(target_os = "linux")]
        ControlMessageOwned::UdpGroSegments(length @ 1..) => Some(length as usize),
        _ => None,
    }
}

fn ip_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|&address| address.into());
    v4.or_else(|| address.as_sockaddr_in6().map(|&address| address.into()))
}
