//! UDP throughput. So few datagrams are in flight that the kernel has no cause to drop one.

use std::net::UdpSocket;
use std::time::Instant;

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use super::client::REPLY_TIMEOUT;
use super::script::{Script, Sequence};
use super::{Generator, LINE_LENGTH, Slice, Target, ignore_would_block, repeat_for};
use crate::common::server::LISTEN_ADDRESS;

const SOCKET_COUNT: u64 = 16;
const IN_FLIGHT: u64 = 4;

pub fn start_datagrams(target: &Target, segmented: bool) -> Result<Generator> {
    let datagrams = Script::from_line_length(LINE_LENGTH).requests;
    let mut clients = Vec::new();
    for first in 0..SOCKET_COUNT {
        let socket = UdpSocket::bind(LISTEN_ADDRESS)?;
        socket.connect(target.address)?;
        socket.set_nonblocking(true)?;
        if segmented {
            setsockopt(&socket, sockopt::UdpGsoSegment, &LINE_LENGTH.try_into()?)?;
        }
        clients.push(Client { socket, sent: first, received: first });
    }
    let burst_size = if segmented { IN_FLIGHT } else { 1 };
    Ok(Box::new(move |duration| {
        let mut count = repeat_for(duration, || {
            let mut count = 0;
            for client in &mut clients {
                count += client.receive(&datagrams)?;
                client.send(&datagrams, burst_size)?;
            }
            Ok(count)
        })?;
        let start = Instant::now();
        for client in &mut clients {
            while client.received < client.sent {
                ensure!(start.elapsed() < REPLY_TIMEOUT, "datagram {} was lost", client.received);
                count += client.receive(&datagrams)?;
            }
        }
        Ok(Slice::Count(count))
    }))
}

struct Client {
    socket: UdpSocket,
    // Positions in the sequence, in datagrams.
    sent: u64,
    received: u64,
}

impl Client {
    fn send(&mut self, datagrams: &Sequence, burst_size: u64) -> Result<()> {
        let length = datagrams.item_len;
        while self.sent - self.received + burst_size <= IN_FLIGHT {
            self.socket.send(datagrams.get_slice(self.sent * length, burst_size * length))?;
            self.sent += burst_size;
        }
        Ok(())
    }

    fn receive(&mut self, datagrams: &Sequence) -> Result<u64> {
        let mut buffer = [0; 2 * LINE_LENGTH];
        let before = self.received;
        while self.received < self.sent
            && let Some(length) = ignore_would_block(self.socket.recv(&mut buffer))?
        {
            let actual = &buffer[..length];
            let position = self.received * datagrams.item_len;
            let expected = datagrams.get_slice(position, datagrams.item_len);
            ensure!(actual == expected, "wrong reply `{}`", actual.escape_ascii());
            self.received += 1;
        }
        Ok(self.received - before)
    }
}
