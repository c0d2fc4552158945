//! Throughput over TCP.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::client::{Clients, REPLY_TIMEOUT, Stream, connect};
use super::script::Script;
use super::{Generator, LINES, Protocol, Slice, Target, repeat_for};

/// The number of lines that the publisher of a fan-out sends at once.
const PUBLISH_WINDOW: u64 = 32;

pub fn start_requests(
    target: &Target,
    connections: usize,
    in_flight: u64,
    protocol: Protocol,
) -> Result<Generator> {
    let mut clients = Clients::connect(target, connections, protocol)?;
    Ok(Box::new(move |duration| {
        for index in 0..connections {
            clients.send(index, in_flight)?;
        }
        let count = repeat_for(duration, || clients.poll(Clients::send))?;
        Ok(Slice::Count(count + clients.drain()?))
    }))
}

pub fn start_accepts(target: &Target, connections: usize) -> Result<Generator> {
    let mut clients = Clients::new(LINES.build_script(target)?)?;
    let target = target.clone();
    let mut opened = 0;
    // On loopback a connect completes in the kernel, without waiting for the server.
    let mut reconnect = move |clients: &mut Clients, index: usize| {
        opened += 1;
        clients.insert(index, LINES.open_stream(&target)?, opened)?;
        clients.send(index, 1)
    };
    Ok(Box::new(move |duration| {
        for index in 0..connections {
            reconnect(&mut clients, index)?;
        }
        let poll = || clients.poll(|clients, index, _| reconnect(clients, index));
        let count = repeat_for(duration, poll)?;
        Ok(Slice::Count(count + clients.drain()?))
    }))
}

pub fn start_fan_out(target: &Target, subscribers: usize, length: usize) -> Result<Generator> {
    let streams = (0..=subscribers).map(|_| connect(target.address)).collect::<Result<Vec<_>>>()?;
    wait_until_subscribed(&streams)?;
    let mut clients = register_subscribers(streams, length)?;
    Ok(Box::new(move |duration| {
        // Whole windows, so that every contender can coalesce the same number of lines.
        let publish_window = || {
            clients.send(0, PUBLISH_WINDOW)?;
            for index in 1..=subscribers {
                clients.expect_lines(index, PUBLISH_WINDOW);
            }
            clients.drain()
        };
        Ok(Slice::Count(repeat_for(duration, publish_window)?))
    }))
}

/// Returns clients that all expect the same lines, of `length` bytes.
pub fn register_subscribers(streams: Vec<TcpStream>, length: usize) -> Result<Clients> {
    let mut clients = Clients::new(Script::from_line_length(length))?;
    for (index, stream) in streams.into_iter().enumerate() {
        clients.insert(index, Stream::new(stream, None)?, 0)?;
    }
    Ok(clients)
}

/// Waits until every stream receives what the first publishes, and has nothing left to read.
pub fn wait_until_subscribed(streams: &[TcpStream]) -> Result<()> {
    let mut publisher = &streams[0];
    // Only a received line shows that a client has subscribed. The last to connect is probed
    // first, with exponential backoff, since each probe goes to every subscriber.
    for stream in streams.iter().rev() {
        let mut timeout = Duration::from_millis(20);
        while stream.set_read_timeout(Some(timeout)).and_then(|()| stream.peek(&mut [0])).is_err() {
            ensure!(timeout < REPLY_TIMEOUT, "a subscriber got no line within {REPLY_TIMEOUT:?}");
            publisher.write_all(b"probe\n")?;
            timeout *= 2;
        }
    }
    publisher.write_all(b"start\n")?;
    for stream in streams {
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let mut reader = BufReader::new(stream);
        let mut text = String::new();
        while !text.ends_with("start\n") {
            ensure!(reader.read_line(&mut text)? > 0, "the server closed a subscriber");
        }
    }
    Ok(())
}
