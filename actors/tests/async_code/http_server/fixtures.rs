//! An axum app, and clients that speak raw HTTP/1.1 and HTTP/2 to it.

use std::io::Read;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::routing::get;
use futures_util::stream::{self, StreamExt};
use pinloop::sim::{Peer, Sim};
use pinloop::task;
use pinloop_actors::hyper::Server;

use crate::{AT, SECOND};

/// With an empty SETTINGS frame.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const CHUNK_LENGTH: usize = 1000;

/// A running handler and an unsent chunk each hold a clone of the value that this returns.
pub fn start_server(sim: &Sim, server: Server) -> Arc<()> {
    let running = Arc::new(());
    let weak = Arc::downgrade(&running);
    let make_chunk = {
        let weak = weak.clone();
        move || Bytes::from_owner(CountedChunk { _running: weak.upgrade() })
    };
    let (first, next) = (make_chunk.clone(), make_chunk.clone());
    let whole = async move || make_chunk();
    let silent = async move || {
        Body::from_stream(stream::iter([Ok::<_, !>(first())]).chain(stream::pending()))
    };
    let endless = async move || Body::from_stream(stream::repeat_with(next).map(Ok::<_, !>));
    let sleep = async move |Path(seconds): Path<u32>| {
        let _running = weak.upgrade();
        task::sleep(seconds * SECOND).await;
        format!("slept {seconds}\n")
    };
    let app = Router::new()
        .route("/{seconds}", get(sleep))
        .route("/whole", get(whole))
        .route("/silent", get(silent))
        .route("/endless", get(endless))
        .route("/bytes/{length}", get(async |Path(length)| vec![0_u8; length]))
        .route("/trickle", get(async || make_trickle(usize::MAX, 1)));
    server.listen(sim, AT, app).unwrap();
    running
}

/// A body of `length` bytes, one in each `seconds`.
pub fn make_trickle(length: usize, seconds: u32) -> Body {
    let delay = move |text| async move {
        task::sleep(seconds * SECOND).await;
        Ok::<_, !>(text)
    };
    Body::from_stream(stream::repeat("a").take(length).then(delay))
}

struct CountedChunk {
    _running: Option<Arc<()>>,
}

impl AsRef<[u8]> for CountedChunk {
    fn as_ref(&self) -> &[u8] {
        &[b'a'; CHUNK_LENGTH]
    }
}

pub fn connect(sim: &Sim, bytes: impl AsRef<[u8]>) -> Peer {
    let mut client = sim.client(AT).unwrap();
    client.send(bytes);
    client
}

pub fn format_request(seconds: u32) -> String {
    format!("GET /{seconds} HTTP/1.1\r\nHost: test\r\n\r\n")
}

/// Returns the start line and the headers of an HTTP/1.1 message.
pub fn read_head(peer: &mut Peer) -> Vec<String> {
    std::iter::repeat_with(|| peer.line()).take_while(|line| !line.is_empty()).collect()
}

pub fn read_body_line(client: &mut Peer) -> String {
    read_head(client);
    client.line()
}

/// Reads HTTP/2 frames up to one of this type, and returns its payload.
pub fn read_frame(peer: &mut Peer, kind: u8) -> Vec<u8> {
    loop {
        let mut head = [0; 9];
        peer.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        peer.read_exact(&mut payload).unwrap();
        if head[3] == kind {
            return payload;
        }
    }
}

pub fn encode_frame(kind: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// An HTTP/2 client that answers pings, and opens a stream's window only on request.
pub struct Http2Peer {
    pub peer: Peer,
    unparsed: Vec<u8>,
    next_stream_id: u32,
    pub bytes_per_second: usize,
    pub data_bytes: usize,
    pub ended_streams: usize,
    pub has_goaway: bool,
    /// hyper accepts requests until the ping that follows its GOAWAY is answered.
    pub ignores_goaway: bool,
    pub ignores_pings: bool,
}

impl Http2Peer {
    /// Each stream's window starts at `window` bytes.
    pub fn new(sim: &Sim, window: u32) -> Self {
        let mut client = Self {
            peer: connect(sim, PREFACE),
            unparsed: Vec::new(),
            next_stream_id: 1,
            bytes_per_second: usize::MAX,
            data_bytes: 0,
            ended_streams: 0,
            has_goaway: false,
            ignores_goaway: false,
            ignores_pings: false,
        };
        client.send_frame(SETTINGS, 0, 0, &[&[0, 4][..], &window.to_be_bytes()].concat());
        client.send_window_update(0, 1 << 30);
        client
    }

    pub fn send_frame(&mut self, kind: u8, flags: u8, stream_id: u32, payload: &[u8]) {
        self.peer.send(encode_frame(kind, flags, stream_id, payload));
    }

    /// Encodes each field as an HPACK literal, and returns the stream's id.
    pub fn send_head(
        &mut self,
        method: &str,
        path: &str,
        extra: &[(&str, &str)],
        flags: u8,
    ) -> u32 {
        let mut block = Vec::new();
        for (name, value) in
            [&[(":method", method), (":scheme", "http"), (":path", path)], extra].concat()
        {
            block.extend([0, name.len() as u8].into_iter().chain(name.bytes()));
            block.extend([value.len() as u8].into_iter().chain(value.bytes()));
        }
        let stream_id = self.next_stream_id;
        self.next_stream_id += 2;
        self.send_frame(HEADERS, flags, stream_id, &block);
        stream_id
    }

    pub fn send_get(&mut self, path: &str) -> u32 {
        self.send_head("GET", path, &[], END_HEADERS | END_STREAM)
    }

    pub fn send_window_update(&mut self, stream_id: u32, bytes: usize) {
        self.send_frame(WINDOW_UPDATE, 0, stream_id, &(bytes as u32).to_be_bytes());
    }

    /// Calls `act` once a second. Returns after how many seconds the server closed, if it did.
    pub fn run_for(
        &mut self,
        sim: &Sim,
        seconds: u32,
        mut act: impl FnMut(&mut Self),
    ) -> Option<u32> {
        (1..=seconds).find(|_| {
            act(self);
            sim.advance(SECOND);
            let mut remaining = self.bytes_per_second;
            while let bytes = self.peer.received_up_to(remaining)
                && !bytes.is_empty()
            {
                remaining -= bytes.len();
                self.unparsed.extend(bytes);
                sim.settle();
            }
            let is_closed = self.peer.is_closed();
            if is_closed {
                self.unparsed.extend(self.peer.received());
            }
            self.handle_frames();
            is_closed
        })
    }

    fn handle_frames(&mut self) {
        while let [a, b, c, kind, flags, ..] = self.unparsed[..]
            && let end = 9 + u32::from_be_bytes([0, a, b, c]) as usize
            && end <= self.unparsed.len()
        {
            let payload = self.unparsed[9..end].to_vec();
            self.unparsed.drain(..end);
            self.ended_streams += usize::from(kind <= HEADERS && flags & END_STREAM != 0);
            let ignores_ping = self.ignores_pings || (self.has_goaway && self.ignores_goaway);
            match (kind, flags) {
                (DATA, _) => self.data_bytes += payload.len(),
                (GOAWAY, _) => self.has_goaway = true,
                (PING, 0) if !ignores_ping => self.send_frame(PING, 1, 0, &payload),
                _ => {}
            }
        }
    }
}
