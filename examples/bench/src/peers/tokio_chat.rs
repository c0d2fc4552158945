//! Fan-out on tokio: one broadcast channel, and one write for all that a member has waiting.

use std::io;

use anyhow::Result;
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::broadcast::{self, Sender};
use tokio_util::codec::FramedRead;

use super::lines::Codec;
use super::serve_tokio;
use crate::common::Options;

/// What a member copies out of the channel for one write, and so holds if it stalls.
const BATCH_SIZE: usize = 64 * 1024;
/// A member that lags by this many lines is closed: 8 MiB of the 1 KiB lines, as in pinloop.
const CAPACITY: usize = 8192;

pub fn serve_chat(_: &Options) -> Result<()> {
    let (room, _) = broadcast::channel(CAPACITY);
    serve_tokio(|stream| run_session(stream, room.clone()))
}

async fn run_session(mut stream: TcpStream, room: Sender<Bytes>) -> io::Result<()> {
    let mut inbox = room.subscribe();
    let (reader, mut writer) = stream.split();
    let mut lines = FramedRead::new(reader, Codec::default());
    let mut output = Vec::new();
    loop {
        tokio::select! {
            biased;
            line = lines.next() => match line {
                Some(line) => drop(room.send(line?.freeze())),
                None => return Ok(()),
            },
            first = inbox.recv() => {
                output.extend_from_slice(&first.map_err(io::Error::other)?);
                while output.len() < BATCH_SIZE {
                    match inbox.try_recv() {
                        Ok(line) => output.extend_from_slice(&line),
                        Err(TryRecvError::Empty) => break,
                        Err(error) => return Err(io::Error::other(error)),
                    }
                }
                writer.write_all(&output).await?;
                output.clear();
            }
        }
    }
}
