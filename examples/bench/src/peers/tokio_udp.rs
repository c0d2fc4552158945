//! UDP echo on tokio: one call for each datagram, and in batches as QUIC servers do it.

use std::io::{self, IoSliceMut};

use anyhow::Result;
use quinn_udp::{BATCH_SIZE, RecvMeta, Transmit, UdpSocketState};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::configure_tokio;
use crate::common::Options;
use crate::common::server::{LISTEN_ADDRESS, print_address};

const MAX_DATAGRAM_SIZE: usize = 1 << 16;

pub fn serve_single(_: &Options) -> Result<()> {
    serve_socket(|socket| async move {
        let mut buffer = vec![0; MAX_DATAGRAM_SIZE];
        loop {
            let (len, from) = socket.recv_from(&mut buffer).await?;
            socket.send_to(&buffer[..len], from).await?;
        }
    })
}

/// Returns a burst that the kernel delivered in one piece without taking it apart.
pub fn serve_batched(_: &Options) -> Result<()> {
    serve_socket(|socket| async move {
        let state = UdpSocketState::new((&socket).into())?;
        let mut buffer = vec![0; BATCH_SIZE * MAX_DATAGRAM_SIZE];
        let mut slots: Vec<_> = buffer.chunks_mut(MAX_DATAGRAM_SIZE).map(IoSliceMut::new).collect();
        let mut metas = [RecvMeta::default(); BATCH_SIZE];
        loop {
            let receive = || state.recv((&socket).into(), &mut slots, &mut metas);
            let count = socket.async_io(Interest::READABLE, receive).await?;
            for (slot, meta) in slots.iter().zip(&metas[..count]) {
                let reply = Transmit {
                    destination: meta.addr,
                    ecn: None,
                    contents: &slot[..meta.len],
                    segment_size: (meta.stride < meta.len).then_some(meta.stride),
                    src_ip: None,
                };
                let send = || state.try_send((&socket).into(), &reply);
                socket.async_io(Interest::WRITABLE, send).await?;
            }
        }
    })
}

fn serve_socket<F: Future<Output = io::Result<()>> + Send + 'static>(
    serve: fn(UdpSocket) -> F,
) -> Result<()> {
    configure_tokio().build()?.block_on(async {
        let socket = UdpSocket::bind(LISTEN_ADDRESS).await?;
        print_address(socket.local_addr()?);
        Ok(tokio::spawn(serve(socket)).await??)
    })
}
