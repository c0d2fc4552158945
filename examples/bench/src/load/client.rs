//! TCP connections that send a script's requests and check its replies.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use socket2::{Domain, Socket, Type};
use tokio_rustls::rustls::{self, ClientConnection};

use super::script::Script;
use super::{Protocol, Target, ignore_would_block};

/// How long the generator waits for a reply.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens a blocking socket.
pub fn connect(addr: SocketAddr) -> Result<net::TcpStream> {
    connect_with(addr, |_| Ok(()))
}

pub fn connect_with(
    addr: SocketAddr,
    prepare: impl FnOnce(&Socket) -> io::Result<()>,
) -> Result<net::TcpStream> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    prepare(&socket)?;
    socket.set_tcp_nodelay(true)?;
    // Close by reset. Otherwise TIME_WAIT uses up the ports and slows every later connect.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
    socket.connect(&addr.into()).context("connecting")?;
    Ok(socket.into())
}

/// A non-blocking socket, with an optional TLS session.
pub struct Stream {
    socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
}

impl Stream {
    pub fn new(socket: net::TcpStream, tls: Option<Box<ClientConnection>>) -> Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: TcpStream::from_std(socket), tls })
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).write(bytes),
            None => self.socket.write(bytes),
        }
    }
}

pub struct Client {
    stream: Stream,
    // Positions in the script: `start` and `queued` in requests, the others in bytes.
    start: u64,
    queued: u64,
    sent: u64,
    received: u64,
}

impl Client {
    /// Starts at request `first`, so that a reply meant for another client does not match.
    pub fn new(stream: Stream, script: &Script, first: usize) -> Self {
        let start = first as u64;
        let sent = start * script.requests.item_len;
        let received = start * script.replies.item_len;
        Self { stream, start, queued: start, sent, received }
    }

    /// Sends `count` more requests, as far as the socket takes them.
    pub fn send(&mut self, script: &Script, count: u64) -> Result<()> {
        self.queued += count;
        while let unsent @ 1.. = self.count_unsent_bytes(script) {
            let written = self.stream.write(script.requests.get_slice(self.sent, unsent));
            let Some(length) = ignore_would_block(written).context("sending")? else { break };
            self.sent += length as u64;
        }
        Ok(())
    }

    pub fn count_unsent_bytes(&self, script: &Script) -> u64 {
        self.queued * script.requests.item_len - self.sent
    }

    /// Reads once and checks it. Returns whether there may be more.
    pub fn receive(&mut self, script: &Script, buffer: &mut [u8]) -> Result<bool> {
        let read = ignore_would_block(self.stream.read(buffer)).context("receiving")?;
        let Some(n) = read else { return Ok(false) };
        ensure!(n > 0, "the server closed a connection");
        ensure!(
            (self.received + n as u64) * script.requests.item_len
                <= self.sent * script.replies.item_len,
            "received more replies than requests"
        );
        ensure!(
            script.replies.matches(self.received, &buffer[..n]),
            "wrong reply, in a read that begins `{}`",
            buffer[..n.min(64)].escape_ascii()
        );
        self.received += n as u64;
        Ok(n == buffer.len() || self.stream.tls.is_some())
    }

    fn count_replies(&self, script: &Script) -> u64 {
        self.received / script.replies.item_len - self.start
    }
}

/// Clients on one poller.
pub struct Clients {
    script: Script,
    clients: Vec<Client>,
    poll: Poll,
    events: Events,
    buffer: Vec<u8>,
    /// The clients that the last poll brought whole replies for, and how many.
    completed: Vec<(usize, u64)>,
}

impl Clients {
    pub fn new(script: Script) -> Result<Self> {
        Ok(Self {
            script,
            clients: Vec::new(),
            poll: Poll::new()?,
            // Few, so that the server gets new requests while other replies are still unread.
            events: Events::with_capacity(16),
            buffer: vec![0; 256 * 1024],
            completed: Vec::new(),
        })
    }

    /// Opens connections and exchanges one request on each, so the server has accepted them all.
    pub fn connect(target: &Target, count: usize, protocol: Protocol) -> Result<Self> {
        let mut clients = Self::new(protocol.build_script(target)?)?;
        for index in 0..count {
            clients.insert(index, protocol.open_stream(target)?, index)?;
            clients.send(index, 1)?;
            // Well within any listener's backlog.
            if index % 64 == 63 {
                clients.drain()?;
            }
        }
        clients.drain()?;
        for client in &mut clients.clients {
            client.start = client.queued;
        }
        Ok(clients)
    }

    /// Appends a client, or replaces the one at `index`. It starts at request `first`.
    pub fn insert(&mut self, index: usize, stream: Stream, first: usize) -> Result<()> {
        let mut client = Client::new(stream, &self.script, first);
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut client.stream.socket, Token(index), interest)?;
        match self.clients.get_mut(index) {
            Some(old) => *old = client,
            None => self.clients.push(client),
        }
        Ok(())
    }

    pub fn send(&mut self, index: usize, count: u64) -> Result<()> {
        self.clients[index].send(&self.script, count)
    }

    /// Lets a client receive lines that another has sent.
    pub fn expect_lines(&mut self, index: usize, count: u64) {
        let client = &mut self.clients[index];
        client.queued += count;
        client.sent = client.queued * self.script.requests.item_len;
    }

    /// Serves ready sockets without waiting. Calls `on_replies` with each client that got whole
    /// replies and their number, and returns the total.
    pub fn poll(
        &mut self,
        mut on_replies: impl FnMut(&mut Self, usize, u64) -> Result<()>,
    ) -> Result<u64> {
        match self.poll.poll(&mut self.events, Some(Duration::ZERO)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(0),
            outcome => outcome?,
        }
        for event in &self.events {
            let index = event.token().0;
            let client = &mut self.clients[index];
            let before = client.count_replies(&self.script);
            if event.is_readable() {
                while client.receive(&self.script, &mut self.buffer)? {}
            }
            // `receive` treats a short read as a drained socket, so it can miss the end of stream.
            ensure!(!event.is_read_closed(), "the server closed a connection");
            client.send(&self.script, 0)?;
            let new = client.count_replies(&self.script) - before;
            if new > 0 {
                self.completed.push((index, new));
            }
        }
        let mut total = 0;
        while let Some((index, replies)) = self.completed.pop() {
            total += replies;
            on_replies(self, index, replies)?;
        }
        Ok(total)
    }

    /// Waits for every outstanding reply, and returns their number.
    pub fn drain(&mut self) -> Result<u64> {
        let mut total = 0;
        let start = Instant::now();
        for index in 0..self.clients.len() {
            while self.clients[index].received
                < self.clients[index].queued * self.script.replies.item_len
            {
                ensure!(
                    start.elapsed() < REPLY_TIMEOUT,
                    "replies were missing after {REPLY_TIMEOUT:?}"
                );
                total += self.poll(|_, _, _| Ok(()))?;
            }
        }
        Ok(total)
    }
}
