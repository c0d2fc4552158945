//! Simulated UDP. A datagram is lost only if nothing is bound, or the receiver's buffer is full.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use super::world::{BUFFER, Descriptor, Kind, Protocol, World};
use crate::driver::{DATAGRAM_SLOT, Received, Route};

/// What fits in an IPv4 packet.
pub(super) const LONGEST: usize = 65_507;
/// A datagram takes room in a buffer even if it is empty.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub(super) struct DatagramQueue {
    inbound: VecDeque<(Vec<u8>, SocketAddr)>,
    bytes: usize,
    pub hides_room: bool,
}

impl DatagramQueue {
    pub fn has_any(&self) -> bool {
        !self.inbound.is_empty()
    }
}

impl World {
    pub fn send_to(&mut self, socket: Descriptor, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
        if bytes.len() > LONGEST {
            return Err(io::Error::from_raw_os_error(libc::EMSGSIZE));
        }
        let mut from = self.sockets[socket].address.socket_addr().ok_or(ErrorKind::InvalidInput)?;
        if from.ip().is_unspecified() {
            from.set_ip(to.ip());
        }
        let Some(receiver) = self.route(Protocol::Datagram, &from.into(), &to.into()) else {
            return Ok(());
        };
        let room = self.sockets[receiver].options.receive_buffer.unwrap_or(BUFFER);
        let port = self.port(receiver);
        if port.bytes <= room {
            port.bytes += bytes.len() + OVERHEAD;
            port.inbound.push_back((bytes.into(), from));
            self.raise(receiver);
        }
        Ok(())
    }

    pub fn receive_from(&mut self, socket: Descriptor) -> Option<(Vec<u8>, SocketAddr)> {
        let port = self.port(socket);
        let (bytes, from) = port.inbound.pop_front()?;
        port.bytes -= bytes.len() + OVERHEAD;
        Some((bytes, from))
    }

    /// Returns whether it may have left some. By chance it reads only one, as other systems do.
    pub fn receive_batch(
        &mut self,
        socket: Descriptor,
        buffer: &mut [u8],
        received: &mut Received,
    ) -> io::Result<bool> {
        let slots =
            if self.chance(self.faults.short_io) { 1 } else { buffer.len() / DATAGRAM_SLOT };
        for slot in 0..slots {
            let Some((bytes, peer)) = self.receive_from(socket) else {
                return if slot == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(false) };
            };
            let range = slot * DATAGRAM_SLOT..slot * DATAGRAM_SLOT + bytes.len();
            buffer[range.clone()].copy_from_slice(&bytes);
            received.push((range, Route { peer, local: None }));
        }
        Ok(true)
    }

    pub fn watch_room(&mut self, socket: Descriptor, watch: bool) {
        self.port(socket).hides_room = !watch;
        self.raise(socket);
    }

    fn port(&mut self, socket: Descriptor) -> &mut DatagramQueue {
        match &mut self.sockets[socket].kind {
            Kind::Datagrams(port) => port,
            _ => unreachable!("only a UDP socket has datagrams"),
        }
    }
}
