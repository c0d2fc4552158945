//! Latency at a fixed rate. It counts from when each request was due, so a stall is charged to
//! every request that it delays.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use socket2::Socket;

use super::client::{Client, Clients, REPLY_TIMEOUT, connect, connect_with};
use super::tcp::{register_subscribers, wait_until_subscribed};
use super::{Generator, LINE_LENGTH, LINES, Slice, Target};

/// Requests a second.
const RATE: u32 = 4_000;
/// The lines that a flooder sends in one step: few, since the healthy client waits meanwhile.
const FLOOD_BURST: u64 = 512;
pub const FEED_LINE_LENGTH: usize = 1024;

pub fn start_paced(target: &Target) -> Result<Generator> {
    let mut clients = Clients::connect(target, 1, LINES)?;
    Ok(Box::new(move |duration| measure_latencies(&mut clients, 0, duration, || Ok(()))))
}

pub fn start_flood(target: &Target) -> Result<Generator> {
    let mut clients = Clients::connect(target, 1, LINES)?;
    let script = LINES.build_script(target)?;
    let target = target.clone();
    let mut buffer = vec![0; 2 * FLOOD_BURST as usize * LINE_LENGTH];
    Ok(Box::new(move |duration| {
        let mut flooder = Client::new(LINES.open_stream(&target)?, &script, 1);
        let mut stalled = Some(Client::new(LINES.open_stream(&target)?, &script, 2));
        let send_burst = |client: &mut Client| {
            let is_blocked = client.count_unsent_bytes(&script) > 0;
            client.send(&script, if is_blocked { 0 } else { FLOOD_BURST })
        };
        measure_latencies(&mut clients, 0, duration, || {
            // A server may close a client that never reads.
            stalled.take_if(|client| send_burst(client).is_err());
            send_burst(&mut flooder).context("the flooder")?;
            flooder.receive(&script, &mut buffer).context("the flooder")?;
            Ok(())
        })
    }))
}

pub fn start_feed(target: &Target, stalled_count: usize) -> Generator {
    let address = target.address;
    Box::new(move |duration| {
        let mut streams = vec![connect(address)?];
        for _ in 0..stalled_count {
            streams.push(connect_with(address, limit_receive_window)?);
        }
        // Last, so that a server that delivers in order of subscription serves it last.
        streams.push(connect(address)?);
        wait_until_subscribed(&streams)?;
        let _stalled: Vec<_> = streams.drain(1..=stalled_count).collect();
        let mut clients = register_subscribers(streams, FEED_LINE_LENGTH)?;
        measure_latencies(&mut clients, 1, duration, || Ok(()))
    })
}

/// With loopback's 64 KiB segments, the kernel would buffer megabytes for a stalled subscriber,
/// and so hide it from the server.
fn limit_receive_window(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_mss(1460)?;
    socket.set_recv_buffer_size(4096)
}

/// Client 0 sends at [`RATE`], and client `receiver` is timed. `run_others` is called on each step.
fn measure_latencies(
    clients: &mut Clients,
    receiver: usize,
    duration: Duration,
    mut run_others: impl FnMut() -> Result<()>,
) -> Result<Slice> {
    let count = (duration * RATE).as_secs() as usize;
    let get_due_time = |index: usize| Duration::from_secs(index as u64) / RATE;
    let mut latencies = Vec::with_capacity(count);
    let mut sent = 0;
    let start = Instant::now();
    while latencies.len() < count {
        let now = start.elapsed();
        ensure!(now < duration + REPLY_TIMEOUT, "replies were missing after {REPLY_TIMEOUT:?}");
        while sent < count && get_due_time(sent) <= now {
            clients.send(0, 1)?;
            if receiver != 0 {
                clients.expect_lines(receiver, 1);
            }
            sent += 1;
        }
        clients.poll(|_, index, reply_count| {
            if index == receiver {
                let now = start.elapsed();
                for _ in 0..reply_count {
                    latencies.push((now - get_due_time(latencies.len())).as_secs_f64());
                }
            }
            Ok(())
        })?;
        run_others()?;
    }
    clients.drain()?;
    Ok(Slice::Latencies(latencies))
}
