//! tokio with a job for each line, and replies in request order. A flume pool does the jobs, or
//! one shared task.

use std::collections::VecDeque;
use std::{io, thread};

use anyhow::Result;
use bytes::BytesMut;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::FramedRead;

use super::lines::Codec;
use super::{configure_tokio, serve_on_runtime, serve_tokio};
use crate::common::{Options, WORKER_COUNT};

const QUEUE_CAPACITY: usize = 4096;
/// A connection with this many jobs in flight is not read.
const MAX_IN_FLIGHT: usize = 1024;

type Job = (BytesMut, oneshot::Sender<BytesMut>);

pub fn serve_offload(_: &Options) -> Result<()> {
    let (pool, jobs) = flume::bounded::<Job>(QUEUE_CAPACITY);
    for _ in 0..WORKER_COUNT {
        let jobs = jobs.clone();
        thread::spawn(move || {
            for (line, reply) in jobs {
                let _ = reply.send(line);
            }
        });
    }
    serve_tokio(|stream| run_session(stream, pool.clone()))
}

pub fn serve_ask(_: &Options) -> Result<()> {
    let (task, mut mailbox) = mpsc::channel::<Job>(QUEUE_CAPACITY);
    let runtime = configure_tokio().build()?;
    runtime.spawn(async move {
        let mut batch = Vec::new();
        while mailbox.recv_many(&mut batch, QUEUE_CAPACITY).await > 0 {
            for (line, reply) in batch.drain(..) {
                let _ = reply.send(line);
            }
        }
    });
    serve_on_runtime(runtime, |stream| run_session(stream, task.clone()))
}

trait Queue {
    fn submit(&self, job: Job) -> impl Future<Output = io::Result<()>> + Send;
}

impl Queue for flume::Sender<Job> {
    async fn submit(&self, job: Job) -> io::Result<()> {
        self.send_async(job).await.map_err(io::Error::other)
    }
}

impl Queue for mpsc::Sender<Job> {
    async fn submit(&self, job: Job) -> io::Result<()> {
        self.send(job).await.map_err(io::Error::other)
    }
}

async fn run_session(mut stream: TcpStream, queue: impl Queue) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = FramedRead::new(reader, Codec::default());
    let mut pending = VecDeque::<oneshot::Receiver<BytesMut>>::new();
    let mut output = Vec::new();
    let mut open = true;
    loop {
        tokio::select! {
            // Input first, so that all of a read is submitted before anything is flushed.
            biased;
            line = lines.next(), if open && pending.len() < MAX_IN_FLIGHT => match line {
                Some(line) => {
                    let (reply, outcome) = oneshot::channel();
                    queue.submit((line?, reply)).await?;
                    pending.push_back(outcome);
                }
                None => open = false,
            },
            Some(first) = async { pending.front_mut()?.await.ok() } => {
                let mut next = Some(first);
                while let Some(line) = next {
                    output.extend_from_slice(&line);
                    pending.pop_front();
                    next = pending.front_mut().and_then(|outcome| outcome.try_recv().ok());
                }
                writer.write_all(&output).await?;
                output.clear();
            }
            else => return Ok(()),
        }
    }
}
