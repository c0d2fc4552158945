//! Echo on a bare mio loop: the lower bound, at one read and one write for each event.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use anyhow::Result;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

use super::bind_listener;
use super::lines::Splitter;
use crate::common::Options;
use crate::common::server::print_address;
use crate::load::ignore_would_block;

const LISTENER: Token = Token(usize::MAX);

pub fn serve_echo(_: &Options) -> Result<()> {
    let mut listener = TcpListener::from_std(bind_listener()?);
    print_address(listener.local_addr()?);
    let mut poll = Poll::new()?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let mut events = Events::with_capacity(1024);
    let mut connections = Slab::new();
    let mut input = vec![0; 64 * 1024];
    let mut output = Vec::new();
    // Connections that used up their share of a turn. No new event will come for them.
    let mut unfinished = Vec::new();
    let mut ready = Vec::new();
    loop {
        let timeout = (!unfinished.is_empty()).then_some(Duration::ZERO);
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            outcome => outcome?,
        }
        for event in &events {
            if event.token() == LISTENER {
                while let Some((mut stream, _)) = ignore_would_block(listener.accept())? {
                    let slot = connections.vacant_entry();
                    let interest = Interest::READABLE | Interest::WRITABLE;
                    poll.registry().register(&mut stream, Token(slot.key()), interest)?;
                    slot.insert(Connection::new(stream));
                }
            } else if let Some(connection) = connections.get_mut(event.token().0) {
                connection.peer_closed |= event.is_read_closed();
                // Otherwise it is in `unfinished` already.
                if !connection.readable || !connection.unsent.is_empty() {
                    ready.push(event.token().0);
                }
                connection.readable |= event.is_readable() || event.is_error();
            }
        }
        ready.append(&mut unfinished);
        for key in ready.drain(..) {
            match connections[key].serve(&mut input, &mut output) {
                Ok(true) => unfinished.push(key),
                Ok(false) => {}
                Err(_) => drop(connections.remove(key)),
            }
        }
    }
}

struct Connection {
    stream: TcpStream,
    lines: Splitter,
    /// What the socket would not take. Nothing is read until it has gone.
    unsent: Vec<u8>,
    readable: bool,
    peer_closed: bool,
}

impl Connection {
    fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            lines: Splitter::default(),
            unsent: Vec::new(),
            readable: false,
            peer_closed: false,
        }
    }

    /// Returns whether there is more to do without a new event. An error ends the connection.
    fn serve(&mut self, input: &mut [u8], output: &mut Vec<u8>) -> io::Result<bool> {
        let written = write_available(&self.stream, &self.unsent)?;
        self.unsent.drain(..written);
        if !self.readable || !self.unsent.is_empty() {
            return Ok(false);
        }
        let n = match ignore_would_block(self.stream.read(input))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            n => n.unwrap_or(0),
        };
        // A short read has drained the socket, unless an end of stream follows it.
        self.readable = n == input.len() || (n > 0 && self.peer_closed);
        output.clear();
        self.lines.split_lines(&input[..n], |line| output.extend_from_slice(line))?;
        let written = write_available(&self.stream, output)?;
        self.unsent.extend_from_slice(&output[written..]);
        Ok(self.readable && self.unsent.is_empty())
    }
}

fn write_available(mut stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    Ok(ignore_would_block(stream.write(bytes))?.unwrap_or(0))
}
