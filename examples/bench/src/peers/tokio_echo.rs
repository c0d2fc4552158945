//! Echo on tokio. Lines are split by hand, which is faster than `Framed`.

use anyhow::Result;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::lines::Splitter;
use super::serve_tokio;
use crate::common::{Options, server};

const INITIAL_READ_SIZE: usize = 4 * 1024;
const MAX_READ_SIZE: usize = 64 * 1024;

pub fn serve_echo(_: &Options) -> Result<()> {
    serve_tokio(echo_lines)
}

pub fn serve_stream(_: &Options) -> Result<()> {
    serve_tokio(server::echo_bytes)
}

pub async fn echo_lines(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut input = Vec::with_capacity(INITIAL_READ_SIZE);
    let mut output = Vec::new();
    let mut lines = Splitter::default();
    while stream.read_buf(&mut input).await? > 0 {
        lines.split_lines(&input, |line| output.extend_from_slice(line))?;
        stream.write_all(&output).await?;
        stream.flush().await?;
        // A read that fills the buffer costs another to learn that the socket is empty.
        if input.len() == input.capacity() && input.len() < MAX_READ_SIZE {
            input.reserve(input.len());
        }
        input.clear();
        output.clear();
    }
    Ok(())
}
