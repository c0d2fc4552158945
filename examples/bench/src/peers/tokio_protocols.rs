//! TLS, WebSocket, a TCP relay and a file server on tokio.

use std::future::ready;
use std::io;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use super::{serve_tokio, tokio_echo};
use crate::common::{Options, server};

// tokio's default for both is 8 KiB, which is several times slower.
const RELAY_BUFFER_SIZE: usize = 64 * 1024;
const FILE_BUFFER_SIZE: usize = 256 * 1024;

pub fn serve_tls(options: &Options) -> Result<()> {
    let acceptor = TlsAcceptor::from(server::load_tls_config(&options.directory)?);
    serve_tokio(|stream| {
        let handshake = acceptor.accept(stream);
        async { tokio_echo::echo_lines(handshake.await?).await }
    })
}

pub fn serve_websocket(_: &Options) -> Result<()> {
    // Each read first zeroes the buffer, which by default has 128 KiB.
    let config = WebSocketConfig::default().read_buffer_size(8 * 1024);
    serve_tokio(|stream| async move {
        let socket = tokio_tungstenite::accept_async_with_config(stream, Some(config)).await;
        let (writer, reader) = socket.map_err(io::Error::other)?.split();
        let texts = reader.try_filter(|message| ready(message.is_text()));
        texts.forward(writer).await.map_err(io::Error::other)
    })
}

pub fn serve_relay(options: &Options) -> Result<()> {
    let address = options.get_upstream()?;
    serve_tokio(|mut client| async move {
        let mut upstream = TcpStream::connect(address).await?;
        upstream.set_nodelay(true)?;
        let size = RELAY_BUFFER_SIZE;
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, size, size).await?;
        Ok(())
    })
}

pub fn serve_files(options: &Options) -> Result<()> {
    serve_tokio(|stream| {
        let directory = options.directory.clone();
        async move {
            let mut stream = BufReader::new(stream);
            let mut line = Vec::new();
            while stream.read_until(b'\n', &mut line).await? > 0 {
                if let Some(path) = server::parse_file_request(&directory, &line) {
                    // One blocking job, where `File::open` and `metadata` would take two.
                    let open = || {
                        let file = std::fs::File::open(path)?;
                        io::Result::Ok((file.metadata()?.len(), file))
                    };
                    let (length, file) = tokio::task::spawn_blocking(open).await??;
                    stream.write_all(server::format_response_head(length).as_bytes()).await?;
                    let size = FILE_BUFFER_SIZE.min(length as usize);
                    let mut file =
                        BufReader::with_capacity(size, File::from_std(file).take(length));
                    tokio::io::copy_buf(&mut file, &mut stream).await?;
                }
                line.clear();
            }
            Ok(())
        }
    })
}
