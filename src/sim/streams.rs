//! TCP and Unix streams, as Linux shows them to a program.
//!
//! Each direction is one queue. Its front is the reader's receive buffer, and the rest is the
//! writer's send buffer, which a reset loses.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use super::world::{BUFFER, Descriptor, Kind, Protocol, World};
use crate::driver::{Address, Ready, SocketOptions, Time};

/// The silence, and then nine probes that go unanswered.
const KEEPALIVE_PERIODS: u32 = 10;

pub(super) struct End {
    pub remote: Address,
    pub peer: Option<Descriptor>,
    pub inbound: VecDeque<u8>,
    pub error: Option<ErrorKind>,
    pub state: State,
    pub resets_on_close: bool,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    /// The end of the stream follows `inbound`.
    finished: bool,
    write_closed: bool,
    /// A write found no room, so room is news.
    pub blocked: bool,
    /// Room is news only when all has been sent.
    pub awaits_sent: bool,
    /// It stays in the table when it is closed, so that its peer notices nothing.
    pub vanished: bool,
    timer_id: Option<Time>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// Refused, reset or timed out.
    Broken,
}

impl End {
    /// How much can be read now.
    pub fn arrived(&self) -> usize {
        self.inbound.len().min(self.receive_buffer)
    }

    pub fn is_tcp(&self) -> bool {
        self.remote.socket_addr().is_some()
    }

    pub fn is_over(&self) -> bool {
        self.finished || self.state == State::Broken
    }

    fn end_has_arrived(&self) -> bool {
        self.finished && self.inbound.len() <= self.receive_buffer
    }
}

impl World {
    pub fn end(&mut self, socket: Descriptor) -> &mut End {
        match &mut self.sockets[socket].kind {
            Kind::Stream(end) => end,
            _ => unreachable!("only a stream has an end"),
        }
    }

    /// A stream that is yet to [`establish`](Self::establish) its connection.
    pub fn dial(&mut self, to: &Address, options: SocketOptions) -> io::Result<Descriptor> {
        let host: Option<IpAddr> = to.socket_addr().map(|to| match to.is_ipv4() {
            true => Ipv4Addr::LOCALHOST.into(),
            false => Ipv6Addr::LOCALHOST.into(),
        });
        let from = match host {
            Some(host) => self.free_address(Protocol::Stream, (host, 0).into())?,
            None => Address::Unix(PathBuf::new()),
        };
        Ok(self.open_stream(from, to.clone(), options))
    }

    /// Puts the other end in its listener's backlog.
    pub fn establish(&mut self, socket: Descriptor) -> Result<(), ErrorKind> {
        let to = self.end(socket).remote.clone();
        let nobody = if to.socket_addr().is_some() {
            ErrorKind::ConnectionRefused
        } else {
            ErrorKind::NotFound
        };
        let from = self.sockets[socket].address.clone();
        let listener = self.route(Protocol::Stream, &from, &to).ok_or(nobody)?;
        let accepted = self.open_stream(to, from, self.sockets[listener].options);
        for (one, other) in [(socket, accepted), (accepted, socket)] {
            let end = self.end(one);
            (end.peer, end.state) = (Some(other), State::Open);
        }
        self.backlog(listener).push_back(accepted);
        self.raise(listener);
        self.raise(socket);
        Ok(())
    }

    pub fn backlog(&mut self, listener: Descriptor) -> &mut VecDeque<Descriptor> {
        match &mut self.sockets[listener].kind {
            Kind::Listener(backlog) => backlog,
            _ => unreachable!("only a listener has a backlog"),
        }
    }

    pub fn set_timer(&mut self, socket: Descriptor, at: Option<Time>) {
        if let Some(old) = std::mem::replace(&mut self.end(socket).timer_id, at) {
            self.alarms.remove(&(old, socket));
        }
        self.alarms.extend(at.map(|at| (at, socket)));
    }

    pub fn ring_alarms(&mut self) {
        while let Some(&(_, socket)) = self.alarms.first().filter(|(at, _)| *at <= self.now) {
            self.set_timer(socket, None);
            let result = match self.end(socket).state {
                State::Connecting => self.establish(socket),
                _ => Err(ErrorKind::TimedOut),
            };
            result.unwrap_or_else(|error| self.fail(socket, error));
        }
    }

    /// Whether a stream is about to connect.
    pub fn is_connecting(&self) -> bool {
        self.alarms.iter().any(|&(_, socket)| {
            matches!(&self.sockets[socket].kind, Kind::Stream(end) if end.state == State::Connecting)
        })
    }

    /// The peer of `socket` will never hear from it again.
    pub fn vanish(&mut self, socket: Descriptor) {
        self.end(socket).vanished = true;
        let Some(peer) = self.end(socket).peer else { return };
        let silence = self.sockets[peer].options.keepalive;
        let at = silence.map(|silence| self.now + silence.saturating_mul(KEEPALIVE_PERIODS));
        self.set_timer(peer, at);
    }

    pub fn read(&mut self, socket: Descriptor, buffer: &mut [u8]) -> io::Result<usize> {
        let end = self.end(socket);
        if end.inbound.is_empty() {
            return match end.error.take_if(|_| !end.finished) {
                Some(error) => Err(error.into()),
                None if end.is_over() => Ok(0),
                None => Err(ErrorKind::WouldBlock.into()),
            };
        }
        let length = end.arrived().min(buffer.len());
        let (more_arrives, peer) = (end.inbound.len() > end.receive_buffer, end.peer);
        end.inbound.read_exact(&mut buffer[..length])?;
        if more_arrives {
            self.raise(socket);
        }
        if let Some(peer) = peer
            && self.end(peer).blocked
            && self.has_ample_room(peer)
            && !(self.end(peer).awaits_sent && self.unsent(peer) > 0)
        {
            self.end(peer).blocked = false;
            self.raise(peer);
        }
        Ok(length)
    }

    pub fn write(&mut self, socket: Descriptor, bytes: &[u8]) -> io::Result<usize> {
        let end = self.end(socket);
        match (end.state, end.peer) {
            (State::Connecting, _) => Err(ErrorKind::WouldBlock.into()),
            (State::Broken, _) => Err(end.error.take().unwrap_or(ErrorKind::BrokenPipe).into()),
            _ if end.write_closed => Err(ErrorKind::BrokenPipe.into()),
            (_, None) if !end.is_tcp() => Err(ErrorKind::BrokenPipe.into()),
            // A peer that has closed answers with a reset.
            (_, None) => {
                self.reset(socket);
                Ok(bytes.len())
            }
            (_, Some(peer)) => {
                let room = end.send_buffer;
                let other = self.end(peer);
                let room =
                    room.saturating_add(other.receive_buffer).saturating_sub(other.inbound.len());
                if room == 0 {
                    self.end(socket).blocked = true;
                    return Err(ErrorKind::WouldBlock.into());
                }
                let (length, before) = (room.min(bytes.len()), other.arrived());
                other.inbound.extend(&bytes[..length]);
                if other.arrived() > before {
                    self.raise(peer);
                }
                Ok(length)
            }
        }
    }

    /// What is still in its send buffer. A Unix socket has none: its peer gets all at once.
    pub fn unsent(&mut self, socket: Descriptor) -> usize {
        let end = self.end(socket);
        let Some(peer) = end.peer.filter(|_| end.is_tcp()) else { return 0 };
        let other = self.end(peer);
        other.inbound.len() - other.arrived()
    }

    pub fn close_write(&mut self, socket: Descriptor) -> io::Result<()> {
        let end = self.end(socket);
        if end.state != State::Open {
            return Err(ErrorKind::NotConnected.into());
        }
        if let (false, Some(peer)) = (std::mem::replace(&mut end.write_closed, true), end.peer) {
            self.end(peer).finished = true;
            self.raise(peer);
        }
        Ok(())
    }

    /// Makes it so that the peer had ended its stream somewhere in what is still unread.
    pub fn cut_short(&mut self, socket: Descriptor) {
        let end = self.end(socket);
        if let (Some(peer), false, unread) = (end.peer, end.finished, end.inbound.len()) {
            let kept = self.rng.usize(..=unread);
            self.end(socket).inbound.truncate(kept);
            let _ = self.close_write(peer);
            self.raise(peer);
        }
    }

    /// A reset reaches both ends.
    pub fn sever(&mut self, socket: Descriptor) {
        if let Some(peer) = self.end(socket).peer {
            self.reset(peer);
            self.reset(socket);
        }
    }

    /// Tells the peer that `socket` is closing.
    pub fn hang_up(&mut self, socket: Descriptor) {
        self.set_timer(socket, None);
        let end = self.end(socket);
        let Some(peer) = end.peer else { return };
        let resets = end.resets_on_close && end.is_tcp() || !end.inbound.is_empty();
        if resets {
            self.reset(peer);
        } else {
            let _ = self.close_write(socket);
            self.end(peer).peer = None;
            self.raise(peer);
        }
    }

    pub fn readiness(&self, end: &End) -> Ready {
        let (broken, failed) = (end.state == State::Broken, end.error.is_some());
        let saw_hangup_or_urgent = broken || end.end_has_arrived();
        let writable = broken || end.state == State::Open && self.is_ample(end);
        Ready {
            readable: saw_hangup_or_urgent || !end.inbound.is_empty(),
            writable,
            saw_hangup_or_urgent,
            hung_up: saw_hangup_or_urgent,
            failed,
        }
    }

    fn has_ample_room(&self, socket: Descriptor) -> bool {
        matches!(&self.sockets[socket].kind, Kind::Stream(end) if self.is_ample(end))
    }

    /// The kernel calls a socket writable only when a third of its buffer is free.
    fn is_ample(&self, end: &End) -> bool {
        match end.peer.map(|peer| &self.sockets[peer].kind) {
            Some(Kind::Stream(other)) => {
                other.inbound.len() - other.arrived() <= end.send_buffer / 3 * 2
            }
            _ => true,
        }
    }

    /// A reset reaches `socket`. After a clean end of the stream it reads as a broken pipe.
    fn reset(&mut self, socket: Descriptor) {
        let end = self.end(socket);
        let clean = end.end_has_arrived() && end.is_tcp();
        self.fail(socket, if clean { ErrorKind::BrokenPipe } else { ErrorKind::ConnectionReset });
    }

    fn fail(&mut self, socket: Descriptor, error: ErrorKind) {
        self.set_timer(socket, None);
        let end = self.end(socket);
        end.finished = error == ErrorKind::BrokenPipe;
        if end.is_tcp() {
            end.inbound.truncate(end.receive_buffer);
        }
        (end.state, end.error) = (State::Broken, Some(error));
        if let Some(peer) = end.peer.take() {
            self.end(peer).peer = None;
        }
        self.raise(socket);
    }

    fn open_stream(&mut self, at: Address, remote: Address, options: SocketOptions) -> Descriptor {
        let end = End {
            remote,
            peer: None,
            inbound: VecDeque::new(),
            error: None,
            state: State::Connecting,
            resets_on_close: false,
            send_buffer: options.send_buffer.unwrap_or(BUFFER).max(1),
            receive_buffer: options.receive_buffer.unwrap_or(BUFFER).max(1),
            finished: false,
            write_closed: false,
            blocked: false,
            awaits_sent: false,
            vanished: false,
            timer_id: None,
        };
        self.open(at, options, Kind::Stream(end))
    }
}
