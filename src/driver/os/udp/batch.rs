//! Linux's ways to move many datagrams at once.
//!
//! `recvmmsg` and `sendmmsg` save only the system calls. Segmentation offload saves far more: a
//! *burst* of datagrams with one peer and one length passes through the kernel as one packet.

use std::io::{self, IoSlice, IoSliceMut};
use std::iter::Peekable;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use nix::cmsg_space;
use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, MsgFlags, MultiHeaders, SockaddrStorage, getsockopt, recvmmsg, sendmmsg,
    setsockopt, sockopt,
};

use super::{CONTROL_BYTES, Udp, note, with_source};
use crate::driver::{DATAGRAM_SLOT, Received, Route};

/// The most datagrams in a burst that every kernel takes.
const MOST_SEGMENTS: usize = 64;
/// A burst must fit in one IPv4 packet.
const LONGEST_BURST: usize = 65_507;
/// The most bursts in one call.
const MOST_BURSTS: usize = 32;

/// Lets the kernel deliver a burst in one piece. One that cannot is only slower.
pub(super) fn accept_bursts(socket: &socket2::Socket) {
    let _ = setsockopt(socket, sockopt::UdpGroSegment, &true);
}

/// A kernel that lacks the option would send a burst as one long datagram. If the user has set
/// it, the socket splits datagrams in a way of its own.
pub(super) fn can_offload(socket: &UdpSocket) -> bool {
    getsockopt(socket, sockopt::UdpGsoSegment) == Ok(0)
}

/// One datagram, or several for one peer. All but the last have the same `length`.
struct Burst<'a> {
    bytes: &'a [u8],
    length: usize,
    count: usize,
    route: Route,
}

impl Udp {
    pub(super) fn receive_many(
        &self,
        buffer: &mut [u8],
        received: &mut Received,
    ) -> io::Result<bool> {
        let (slots, _) = buffer.as_chunks_mut::<DATAGRAM_SLOT>();
        let slots = slots.iter_mut().map(|slot| [IoSliceMut::new(slot)]);
        let mut slots: Vec<_> = slots.collect();
        let offered = slots.len();
        // Not kept for the next call: the kernel shortens their lengths, and nix leaves them so.
        let mut headers =
            MultiHeaders::preallocate(offered, Some(Vec::with_capacity(CONTROL_BYTES)));
        let socket = self.socket.as_raw_fd();
        let mut filled = 0;
        for message in recvmmsg(socket, &mut headers, &mut slots, MsgFlags::empty(), None)? {
            note(&message, filled * DATAGRAM_SLOT, received);
            filled += 1;
        }
        // Whatever arrives after a short read raises an event, and so does an error.
        Ok(filled == offered)
    }

    pub(super) fn send_many(
        &mut self,
        mut bytes: &[u8],
        datagrams: &mut dyn Iterator<Item = (usize, Route)>,
    ) -> usize {
        let mut datagrams = datagrams.peekable();
        let mut next = || Burst::take(&mut bytes, &mut datagrams, self.offload_below);
        let Some(first) = next() else { return 0 };
        let (head, length, route) = (&first.bytes[..first.length], first.segment(), first.route);
        // nix gives all the messages of a call the same control messages.
        let is_alike = |burst: &Burst| {
            let is_left_whole = length.is_some() && burst.bytes.len() <= head.len();
            burst.route.local == route.local
                && (burst.segment() == length || burst.count == 1 && is_left_whole)
        };
        let all = std::iter::once(first).chain(std::iter::from_fn(next).take_while(is_alike));
        let bursts: Vec<_> = all.take(MOST_BURSTS).collect();

        match self.send_bursts(&bursts) {
            Ok(sent) => bursts[..sent].iter().map(|burst| burst.count).sum(),
            // The route cannot offload, or its packets are too small. These errors have other
            // causes too, which would stop a lone datagram as well.
            Err(Errno::EIO | Errno::EINVAL | Errno::EMSGSIZE)
                if length.is_some() && self.send_from(head, route).is_ok() =>
            {
                self.offload_below = head.len();
                1
            }
            Err(_) => 0,
        }
    }

    /// Returns how many it sent. All are sent with the source and the length of the first.
    fn send_bursts(&self, bursts: &[Burst]) -> nix::Result<usize> {
        let slices: Vec<_> = bursts.iter().map(|burst| [IoSlice::new(burst.bytes)]).collect();
        let peers: Vec<_> =
            bursts.iter().map(|burst| Some(SockaddrStorage::from(burst.route.peer))).collect();
        let length = bursts[0].segment();
        with_source(bursts[0].route.local, |source| {
            let segments = length.as_ref().map(ControlMessage::UdpGsoSegments);
            let controls: Vec<_> = source.into_iter().chain(segments).collect();
            // The kernel takes any room to spare for one more control message, and refuses it.
            let room: usize = controls.iter().map(space).sum();
            let room = (room > 0).then(|| Vec::with_capacity(room));
            let mut headers = MultiHeaders::preallocate(bursts.len(), room);
            let (socket, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
            Ok(sendmmsg(socket, &mut headers, &slices, &peers, &controls[..], flags)?.count())
        })
    }
}

impl<'a> Burst<'a> {
    /// Takes as many as can go together from the front of `datagrams`, and of their `bytes`.
    fn take(
        bytes: &mut &'a [u8],
        datagrams: &mut Peekable<impl Iterator<Item = (usize, Route)>>,
        offload_below: usize,
    ) -> Option<Self> {
        let (length, route) = datagrams.next()?;
        let (mut total, mut count) = (length, 1);
        while length < offload_below
            && count < MOST_SEGMENTS
            && total == count * length
            && let Some((next, _)) = datagrams.next_if(|&(next, to)| {
                to == route && (1..=length).contains(&next) && total + next <= LONGEST_BURST
            })
        {
            (total, count) = (total + next, count + 1);
        }
        Some(Self { bytes: bytes.split_off(..total)?, length, count, route })
    }

    /// The length that the kernel is to cut it into, unless it is one datagram.
    fn segment(&self) -> Option<u16> {
        (self.count > 1).then_some(self.length as u16)
    }
}

fn space(control: &ControlMessage) -> usize {
    match control {
        ControlMessage::Ipv4PacketInfo(_) => cmsg_space!(libc::in_pktinfo).len(),
        ControlMessage::Ipv6PacketInfo(_) => cmsg_space!(libc::in6_pktinfo).len(),
        _ => cmsg_space!(u16).len(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::driver::Datagrams;

    fn open() -> Udp {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Udp::new(socket)
    }

    fn send_all(sender: &mut Udp, mut rest: &[Vec<u8>], route: Route, in_batches: bool) {
        while !rest.is_empty() {
            let mut all = rest.iter().map(|datagram| (datagram.len(), route));
            let sent = match in_batches {
                true => sender.send_many(&rest.concat(), &mut all),
                false => sender.send(&rest[0], route).map_or(0, |()| 1),
            };
            assert!(sent > 0);
            rest = &rest[sent..];
        }
    }

    #[test]
    fn every_way_to_send_and_to_receive_gives_the_same_datagrams() {
        let lengths = [9, 9, 9, 4, 9, 0, 0, 9, 10, 10, 3, 3, 2000, 1].into_iter().chain([5; 70]);
        let sent: Vec<_> = lengths.zip(0..).map(|(length, n)| vec![n; length]).collect();
        for way in 0..32 {
            let [in_batches, offloads, has_source, reads_many, takes_bursts] =
                [1, 2, 4, 8, 16].map(|bit| way & bit != 0);
            let (mut sender, receiver) = (open(), open());
            sender.offload_below *= usize::from(offloads);
            if takes_bursts {
                accept_bursts(&socket2::SockRef::from(&receiver));
            }
            let [from, peer] = [&sender, &receiver].map(|it| it.socket.local_addr().unwrap());
            let route = Route { peer, local: has_source.then_some(from.ip()) };
            send_all(&mut sender, &sent, route, in_batches);

            // Or a batch would wait until it is full.
            receiver.socket.set_nonblocking(reads_many).unwrap();
            let receive = if reads_many { Udp::receive_many } else { Udp::receive_one };
            let (mut buffer, mut got) = (vec![0; 3 * DATAGRAM_SLOT], Vec::new());
            let start = std::time::Instant::now();
            while got.len() < sent.len() && start.elapsed().as_secs() < 60 {
                let mut received = Received::new();
                crate::driver::attempt(|| receive(&receiver, &mut buffer, &mut received)).unwrap();
                assert!(received.iter().all(|(_, route)| route.peer == from));
                got.extend(received.into_iter().map(|(range, _)| buffer[range].to_vec()));
            }
            assert_eq!(got, sent, "way {way}");
        }
    }
}
