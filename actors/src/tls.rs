//! TLS, on [`rustls`].

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use pinloop::{Below, Stage};
pub use rustls;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

/// More than the largest TLS record.
const RECORD: usize = 20 * 1024;

/// A stage that encrypts a connection. The actor above it is the same as without it.
///
/// Give it to a listener or an outbound connection, and `started` is called after the handshake.
/// Or add it mid-stream with [`add_stage`](pinloop::Context::add_stage); it then stays to the end.
/// A handshake must finish within [`Limits::handshake`](pinloop::Limits::handshake).
///
/// If the server's config accepts early data, that is the start of the stream. It is delivered
/// only after the handshake, so a replay of it is never served.
///
/// A close sends `close_notify`. A stream that ends without one may have been cut short, so that
/// is an [`Exit::Io`](pinloop::Exit::Io) of the kind [`ErrorKind::UnexpectedEof`].
///
/// ```
/// use std::sync::Arc;
/// use pinloop::Listen;
/// use pinloop_actors::tls::{Tls, rustls::ServerConfig};
///
/// fn secure(config: Arc<ServerConfig>) -> Listen {
///     Listen::new("127.0.0.1:8443").stage(move || Tls::server(config.clone()))
/// }
/// ```
#[derive(Debug)]
pub struct Tls {
    /// A config that rustls refuses fails the handshake, so that constructors need not fail.
    session: Result<Connection, rustls::Error>,
    /// Records that `below` has not taken.
    unsent: usize,
    /// A read's error, kept until the plaintext before it has been given.
    failure: Option<io::Error>,
    allow_bare_eof: bool,
}

impl Tls {
    /// The server's side.
    pub fn server(config: Arc<ServerConfig>) -> Self {
        Self::new(ServerConnection::new(config).map(Connection::from))
    }

    /// The client's side. The server must prove that it is `name`.
    pub fn client(config: Arc<ClientConfig>, name: ServerName<'static>) -> Self {
        Self::new(ClientConnection::new(config, name).map(Connection::from))
    }

    /// Takes a stream that ends without `close_notify` as complete. That is safe if the protocol
    /// marks its own ends.
    #[must_use]
    pub fn allow_bare_eof(self) -> Self {
        Self { allow_bare_eof: true, ..self }
    }

    /// The protocol that ALPN chose.
    pub fn protocol(&self) -> Option<&[u8]> {
        self.session()?.alpn_protocol()
    }

    /// The peer's certificate, then the rest of its chain. Empty if it showed none.
    pub fn peer_certificates(&self) -> &[CertificateDer<'static>] {
        self.session().and_then(|session| session.peer_certificates()).unwrap_or_default()
    }

    /// All that rustls knows, such as the version and the name that a client asked for.
    pub fn session(&self) -> Option<&Connection> {
        self.session.as_ref().ok()
    }

    fn new(session: Result<Connection, rustls::Error>) -> Self {
        Self { session, unsent: 0, failure: None, allow_bare_eof: false }
    }

    fn session_mut(&mut self) -> io::Result<&mut Connection> {
        self.session.as_mut().map_err(|error| failure(error.clone()))
    }

    /// Reads once from below, and decrypts. Zero is the end of that stream.
    fn receive(&mut self, below: &mut Below) -> io::Result<usize> {
        let length = self.session_mut()?.read_tls(below)?;
        self.decrypt(below).map(|()| length)
    }

    /// Reads once from below into `buffer`, and returns how much plaintext that puts at its front.
    /// By itself, rustls would make a system call for every 4 KiB.
    ///
    /// The records go after a gap as large as one that rustls may have begun, so the plaintext
    /// never catches up with them.
    fn receive_many(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        let end = RECORD + below.read(&mut buffer[RECORD..])?;
        let (mut filled, mut taken) = (0, RECORD);
        loop {
            let length = self.session_mut()?.read_tls(&mut &buffer[taken..end])?;
            taken += length;
            self.failure = self.decrypt(below).err();
            filled += self.session_mut()?.reader().read(&mut buffer[filled..taken]).unwrap_or(0);
            if taken == end || length == 0 || self.failure.is_some() {
                return Ok(filled);
            }
        }
    }

    fn decrypt(&mut self, below: &mut Below) -> io::Result<()> {
        let Err(error) = self.session_mut()?.process_new_packets() else { return Ok(()) };
        // The alert tells the peer why, if there is room for it.
        let _ = self.flush(below).and_then(|()| below.flush());
        Err(failure(error))
    }
}

impl Stage for Tls {
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        loop {
            self.flush(below)?;
            below.flush()?;
            if !self.session_mut()?.is_handshaking() {
                return Ok(());
            }
            if self.receive(below)? == 0 {
                let text = "the peer closed the connection during the TLS handshake";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, text));
            }
        }
    }

    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        if let Connection::Server(session) = self.session_mut()?
            && let Some(Ok(length @ 1..)) = session.early_data().map(|mut early| early.read(buffer))
        {
            return Ok(length);
        }
        loop {
            self.failure.take().map_or(Ok(()), Err)?;
            match self.session_mut()?.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof && self.allow_bare_eof => {
                    return Ok(0);
                }
                result => return result,
            }
            if buffer.len() < 2 * RECORD {
                self.receive(below)?;
            } else if let length @ 1.. = self.receive_many(below, buffer)? {
                return Ok(length);
            }
        }
    }

    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        // rustls takes 64 KiB at most, so that is all that ever waits here.
        self.flush(below)?;
        self.session_mut()?.writer().write(bytes).inspect(|length| self.unsent += length)
    }

    fn flush(&mut self, below: &mut Below) -> io::Result<()> {
        while self.session_mut()?.wants_write() {
            match self.session_mut()?.write_tls(below)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                length => self.unsent = self.unsent.saturating_sub(length),
            }
        }
        Ok(())
    }

    fn close(&mut self, below: &mut Below) -> io::Result<()> {
        self.session_mut()?.send_close_notify();
        self.flush(below)
    }

    fn buffered(&self) -> usize {
        self.unsent
    }
}

fn failure(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}
